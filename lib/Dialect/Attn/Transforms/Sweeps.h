//===- Sweeps.h - What rotating and splitting a sweep share -----*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_SWEEPS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_SWEEPS_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

#include "mlir/IR/IRMapping.h"

namespace mlir::attn {

/// Plans an `attn.find_run` with `sweep`'s classifier, and returns its results.
inline Values planRun(ScalarBuilder &b, SweepOp sweep, Value from,
                      IRMapping mapping) {
  return b.plan([&] {
    bool takesSpans = !sweep.getClassify().getArgument(1).use_empty();
    auto search = FindRunOp::create(
        b, from, mapping.lookupOrDefault(sweep.getCount()), takesSpans);
    sweep.getClassify().cloneInto(&search.getClassify(), mapping);
    return Values(search.getResults());
  });
}

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_SWEEPS_H
