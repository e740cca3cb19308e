//===- Sweeps.h - What rotating and splitting a sweep share -----*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_SWEEPS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_SWEEPS_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

#include "mlir/IR/IRMapping.h"

namespace mlir::attn {

/// The results of `attn.find_run`.
struct Run {
  static Run take(ValueRange &values) {
    ValueRange four = takeFront(values, 4);
    return {four[0], four[1], four[2], four[3]};
  }
  Values flatten() const { return {begin, middle, end, next}; }

  Value begin, middle, end, next;
};

/// Plans an `attn.find_run` with `sweep`'s classifier.
inline Run planRun(ScalarBuilder &b, SweepOp sweep, Value from,
                   IRMapping mapping) {
  Values planned = b.plan([&] {
    bool takesSpans = !sweep.getClassify().getArgument(1).use_empty();
    auto search = FindRunOp::create(
        b, from, mapping.lookupOrDefault(sweep.getCount()), takesSpans);
    sweep.getClassify().cloneInto(&search.getClassify(), mapping);
    return Values(search.getResults());
  });
  ValueRange values = planned;
  return Run::take(values);
}

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_SWEEPS_H
