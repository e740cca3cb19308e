//===- SkipBlocks.h - What tells which blocks a mask hides ------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_MASKS_SKIPBLOCKS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_MASKS_SKIPBLOCKS_H

#include "attn/Dialect/Attn/IR/IntegerRanges.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

/// Scalars that bound every element of a value, at the positions that exist.
/// For a mask, `low` says that all are true and `high` that some may be.
struct Interval {
  explicit operator bool() const { return static_cast<bool>(low); }
  bool isPoint() const { return low && low == high; }

  Value low, high;
};

/// Emits the scalar code that bounds values of a loop's body, one rule per op.
class IntervalEvaluator {
public:
  IntervalEvaluator(ScalarBuilder &b, scf::ForOp loop, Interval index)
      : b(b), loop(loop) {
    known[loop.getInductionVar()] = index;
  }

  /// Null if there is no rule for something that `value` depends on.
  Interval evaluate(Value value);

  /// If set, bounds need only hold where this does, which saves reading memory.
  Value isNeeded;

private:
  Interval evaluateOp(Operation *op);
  Value mayWrap(Operation *op, Interval x, Interval y);
  Interval evaluateArithmetic(Operation *op, Interval x, Interval y);
  Value passesTheEnd(RangeOp range, Interval first);
  Interval evaluatePositions(RangeOp range);
  Interval evaluateExists(RangeOp range);
  Interval evaluateLoad(LoadOp load);
  Interval evaluateGather(GatherOp gather);
  Interval evaluateSummary(SummaryOp summary);

  ScalarBuilder &b;
  scf::ForOp loop;
  DenseMap<Value, Interval> known;
  IntegerRanges ranges;
  bool hasUsedNeed = false;
};

/// Whether a block in which `mask` is false everywhere leaves all that `loop`
/// carries and writes as it is. If so, gives the scalars from outside the loop
/// that must be positive for that.
std::optional<Values> proveHiddenBlocksIdle(scf::ForOp loop, Value mask);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_MASKS_SKIPBLOCKS_H
