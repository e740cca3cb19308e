//===- SizeRings.cpp - Gives each ring the buffers that it needs ----------===//
//
//   %ring = ring : <1, ...>            %ring = ring : <2, ...>
//   %a = fetch %ring             =>    %a = fetch %ring
//   %b = fetch %ring                   %b = fetch %ring
//
// A rotated loop may hold one block's tile while it fetches the next, whatever
// `stages` says.
//
//===----------------------------------------------------------------------===//

#include "Ownership.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SIZERINGSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

namespace {
struct SizeRings : hopper::impl::SizeRingsPassBase<SizeRings> {
  void runOnKernel(attn::KernelOp kernel) override {
    auto deepen = [](Operation *, RingOp ring, int64_t held) {
      if (held > ring.getType().getDepth() && held <= kMaxRingDepth &&
          !ring.getOverlaid())
        ring.getResult().setType(
            RingType::get(ring.getContext(), held, ring.getType().getTile()));
      return success();
    };
    if (failed(traceOwnership(kernel, deepen)))
      signalPassFailure();
  }
};
} // namespace
