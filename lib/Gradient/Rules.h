//===- Rules.h - The gradient of each op ------------------------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_RULES_H
#define ATTN_LIB_GRADIENT_RULES_H

#include "Editing.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::attn::gradient {

/// A gradient, as `mask ? value * factor : 0`. The mask and the scalar factor
/// may be null.
///
/// The mask is applied as late as possible: so the blocks that it hides can be
/// skipped, and an infinite slope at a hidden place does no harm. The factor
/// can pass through dots and sums. `isUsed` is a scalar, or null for true. It
/// passes through everything, so that no slope can spoil the zero gradient of
/// what only an empty loop or a branch not taken uses.
struct Cotangent {
  explicit operator bool() const { return !!value; }
  /// The same mask and factor on another value.
  Cotangent with(Value other) const { return {other, mask, factor, isUsed}; }
  Cotangent applyMask(TileBuilder &b) const {
    return {mask ? b.where(mask, value, 0.0) : value, {}, factor, isUsed};
  }
  Value apply(TileBuilder &b) const {
    Value x = factor ? b.times(applyMask(b).value, factor) : applyMask(b).value;
    return isUsed ? b.where(isUsed, x, 0.0) : x;
  }

  Value value, mask, factor, isUsed;
};

/// One run through a block in reverse.
struct Scope {
  /// This run's copy of a value of the forward pass.
  Value get(Value value) const { return primal.lookupOrDefault(value); }
  /// Adds to the gradient of `value`.
  void give(Value value, Cotangent term);
  /// The same, but computes the term only if `value` has a gradient.
  void give(Value value, function_ref<Cotangent()> makeTerm) {
    if (varying.contains(value))
      give(value, makeTerm());
  }

  TileBuilder &b;
  const ValueSet &varying;
  IRMapping primal;
  llvm::MapVector<Value, Cotangent> cotangents;
  /// That of the gradient which a rule is passing on.
  Value isUsed;
};

/// Passes the gradient of an op's one result on to its operands. False if it
/// has no rule.
bool applyRule(Scope &scope, Operation *op, Cotangent result);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_RULES_H
