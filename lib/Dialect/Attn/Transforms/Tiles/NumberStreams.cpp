//===- NumberStreams.cpp - Names loads and dots before they are copied ----===//
//
//   parallel %h, %i {              parallel %h, %i {
//     load %q[%h, rows(%i)]    =>    load %q[...] {stream = 0, read_once}
//     sweep %j {                     sweep %j {
//       load %k[%h, cols(%j)]          load %k[...] {stream = 1}
//
// Later passes copy a loop's body several times. The copies of one load must
// take their turns in one ring of buffers.
//
// A stream that is read once would push out of the L2 cache what is used again,
// and wait while that is written back. A wrong mark costs only time.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_NUMBERSTREAMSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// The one loop index that `index` follows, or null. A quotient or a loaded
/// number may be the same for many iterations, so it follows none.
static Value findLeader(Value index) {
  if (auto range = index.getDefiningOp<RangeOp>())
    index = range.getFirst();
  auto isLeaf = [](Value value) {
    return isa<BlockArgument>(value) ||
           isa<LoadOp, GatherOp, DivOp, ModOp>(value.getDefiningOp());
  };
  auto leaders =
      llvm::filter_to_vector(getSources(index, isLeaf), [](Value source) {
        return isa<BlockArgument>(source) &&
               !isa<KernelOp>(source.getParentBlock()->getParentOp());
      });
  return leaders.size() == 1 ? leaders[0] : Value();
}

static bool differsInEachIteration(LoadOp load) {
  auto leaders = llvm::map_to_vector(load.getIndices(), findLeader);
  auto isFollowed = [&](Value index) {
    // A split loop is bound by memory, and the hint costs it 5% of that.
    auto sweep = dyn_cast<SweepOp>(getOwner(index));
    return llvm::is_contained(leaders, index) &&
           !(sweep && sweep.getCount().getDefiningOp<SplitOp>());
  };
  return !load->getParentOfType<scf::WhileOp>() &&
         llvm::all_of(getLoopIndices(load, /*parallel=*/true), isFollowed) &&
         llvm::all_of(getLoopIndices(load, /*parallel=*/false), isFollowed);
}

static void markReadOnce(KernelOp kernel) {
  // The kernels of a program share their names.
  DenseSet<StringRef> usedLater;
  for (Operation *op = kernel->getNextNode(); op; op = op->getNextNode())
    if (auto later = dyn_cast<KernelOp>(op))
      usedLater.insert_range(later.getNames().getAsValueRange<StringAttr>());
  for (LoadOp load : listOps<LoadOp>(kernel))
    load.setReadOnce(
        isMatrix(load.getType()) && differsInEachIteration(load) &&
        !usedLater.contains(kernel.getArgumentName(load.getView())));
}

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
    markReadOnce(kernel);
    number<LoadOp>(kernel);
    number<DotOp>(kernel);
  }
};
} // namespace
