//===- IntegerRanges.h - What integers can be -------------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_INTEGERRANGES_H
#define ATTN_DIALECT_ATTN_IR_INTEGERRANGES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "llvm/IR/ConstantRange.h"

namespace mlir::attn {

/// Bounds integer scalars, and tiles at the positions that exist, at compile
/// time. Values must not change or die while it lives.
class IntegerRanges {
public:
  llvm::ConstantRange get(Value value);

  /// Whether the signed sum, difference or product that `op` makes is always
  /// the true one.
  bool neverWraps(Operation *op);
  bool fitsI32(Value value) { return get(value).getMinSignedBits() <= 32; }

private:
  llvm::ConstantRange compute(Operation *op, unsigned bits);
  llvm::ConstantRange computePositions(RangeOp range);
  llvm::ConstantRange computeDifference(Value x, Value y);
  llvm::ConstantRange computeCarried(Value value, unsigned bits);

  DenseMap<Value, llvm::ConstantRange> known;
};

/// Whether `op` is the maximum of an integer and its negation.
bool isMagnitude(Operation *op);

/// Whether the way that a scalar is computed proves this.
bool isMultipleOf(Value value, int64_t divisor);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_IR_INTEGERRANGES_H
