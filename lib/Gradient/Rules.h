//===- Rules.h - The gradient of each op ------------------------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_RULES_H
#define ATTN_LIB_GRADIENT_RULES_H

#include "Steps.h"

namespace mlir::attn::gradient {

/// A gradient, as `mask ? value * factor : 0`. The mask and the scalar factor
/// may be null.
///
/// The mask is applied as late as possible: so the blocks that it hides can be
/// skipped, and an infinite slope at a hidden place does no harm. The factor
/// can pass through dots and sums.
struct Cotangent {
  explicit operator bool() const { return !!value; }
  /// The same mask and factor on another value.
  Cotangent with(Value other) const {
    return {other, mask, factor, mayBeUnused};
  }
  Cotangent applyMask(TileBuilder &b) const {
    return {mask ? b.where(mask, value, 0.0) : value, {}, factor, mayBeUnused};
  }
  Value apply(TileBuilder &b) const {
    return factor ? b.times(applyMask(b).value, factor) : applyMask(b).value;
  }

  Value value, mask, factor;
  /// It comes from a loop, a branch or a sum, which may have had no terms. Its
  /// zeros then stay zero at an infinite slope.
  bool mayBeUnused = false;
};

/// One run through a block in reverse.
struct Scope {
  /// This run's copy of a value of the forward pass.
  Value get(Value value) const { return primal.lookupOrDefault(value); }
  Values getAll(ValueRange values) const {
    return llvm::map_to_vector<6>(values,
                                  [&](Value value) { return get(value); });
  }
  /// Adds to the gradient of `value`.
  void give(Value value, Cotangent term);
  /// That gradient as one value, which is zero if nothing was given.
  Value getGradient(Value value) {
    Cotangent d = cotangents.lookup(value);
    return d ? d.apply(b) : b.splat(getGradientType(value.getType()), 0);
  }

  Draft &draft;
  TileBuilder &b;
  const ValueSet &varying;
  IRMapping primal;
  llvm::MapVector<Value, Cotangent> cotangents;
  /// The stores that could lend their places before the block was reversed.
  SmallVector<StoreOp> lenders;
};

/// Passes the gradient of an op's one result on to its operands. False if it
/// has no rule.
bool applyRule(Scope &scope, Operation *op);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_RULES_H
