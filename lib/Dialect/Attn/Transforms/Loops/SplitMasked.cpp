//===- SplitMasked.cpp - Separate loops for masked and full blocks --------===//
//
//   sweep 0 to %n ...           %begin, %middle, %end, %next = find_run 0
//   do (%j, %full) {            do {
//     body                =>      for %j in %begin to %middle { body, false }
//   }                             for %j in %middle to %end { body, true }
//                               } while %next < %n, with find_run %next
//
//===----------------------------------------------------------------------===//

#include "Loops.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_SPLITMASKEDPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

static Values emitLoop(ScalarBuilder &b, SweepOp sweep, Value begin, Value end,
                       bool isFull, ValueRange carried) {
  return b.repeat(begin, end, carried, [&](Value block, ValueRange values) {
    return cloneBody(b, sweep.getBody().front(),
                     join(block, b.i1(isFull), values));
  });
}

static Values expand(ScalarBuilder &b, SweepOp sweep) {
  bool hasMasks = !sweep.getIsFull().use_empty();
  if (!hasMasks &&
      getConstantNumber(sweep.getClassify().front().back().getOperand(0)) == 1)
    return emitLoop(b, sweep, sweep.getBegin(), sweep.getCount(), false,
                    sweep.getInits());

  Values run = sweep.getRun().empty()
                   ? planRun(b, sweep, sweep.getBegin(), {}).flatten()
                   : join(sweep.getBegin(), sweep.getRun());
  Values results = b.loop(
      join(run, sweep.getInits()),
      [&](ValueRange state) {
        auto [begin, middle, end, next] = Run::take(state);
        Values carried =
            emitLoop(b, sweep, begin, hasMasks ? middle : end, false, state);
        if (hasMasks)
          carried = emitLoop(b, sweep, middle, end, true, carried);
        return join(b.lt(next, sweep.getCount()), next, carried);
      },
      [&](ValueRange state) {
        return join(planRun(b, sweep, state[0], {}).flatten(),
                    state.drop_front());
      });
  return join(ValueRange(results).drop_front());
}

namespace {
struct SplitMasked : attn::impl::SplitMaskedPassBase<SplitMasked> {
  void runOnKernel(KernelOp kernel) override {
    kernel.walk([](SweepOp sweep) {
      ScalarBuilder b(sweep.getLoc(), sweep);
      sweep.replaceAllUsesWith(expand(b, sweep));
      sweep.erase();
    });
  }
};
} // namespace
