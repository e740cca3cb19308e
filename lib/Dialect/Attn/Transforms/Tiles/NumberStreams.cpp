//===- NumberStreams.cpp - Names loads and dots before they are copied ----===//
//
//   %k = load %view[...]     =>     %k = load %view[...] {stream = 1}
//
// Later passes copy a loop's body several times. The copies of one load must
// take their turns in one ring of buffers.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_NUMBERSTREAMSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

template <typename Op>
static void number(KernelOp kernel) {
  unsigned streams = 0;
  kernel.walk([&](Op op) {
    if (op.getStream())
      streams = std::max(streams, *op.getStream() + 1);
  });
  kernel.walk([&](Op op) {
    if (!op.getStream() && (isa<DotOp>(op) || isMatrix(op.getType())))
      op.setStream(streams++);
  });
}

namespace {
struct NumberStreams : attn::impl::NumberStreamsPassBase<NumberStreams> {
  void runOnKernel(KernelOp kernel) override {
    number<LoadOp>(kernel);
    number<DotOp>(kernel);
  }
};
} // namespace
