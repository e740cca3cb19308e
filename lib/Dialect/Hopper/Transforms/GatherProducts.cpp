//===- GatherProducts.cpp - Gives stored products to the gatherer ---------===//
//
//   %x = stage %ring, %ds                %x = stage %ring, %ds
//   %f = mma %x transpose, %k       =>   %f = mma %x transpose, %k {gathered}
//   store (await %f) adds, %output       store (await %f) adds, %sum
//
// Consumers are bound by the latency of their own steps. A further warpgroup
// takes the longest off them, and needs its own buffer to store through.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Hopper/Transforms/Passes.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_GATHERPRODUCTSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

/// The dot whose product `op` adds to memory, if that needs nothing from the
/// consumers' registers, and few of its own.
static MmaOp findGatherable(Operation *op) {
  auto store = dyn_cast<StoreOp>(op);
  auto await = store ? store.getTile().getDefiningOp<AwaitOp>() : nullptr;
  auto dot = await ? await.getPending().getDefiningOp<MmaOp>() : nullptr;
  if (!dot || !await->hasOneUse() || dot->getBlock() != store->getBlock() ||
      dot.getAcc())
    return {};
  auto stage = dot.getLhs().getDefiningOp<StageOp>();
  bool isApart = stage &&
                 llvm::count_if(stage->getUsers(),
                                std::not_fn(llvm::IsaPred<ReleaseOp>)) == 1 &&
                 dot.getRhs().getDefiningOp<FetchOp>();
  int64_t rows = attn::getRows(await.getType()),
          cols = attn::getCols(await.getType());
  return isApart && (cols <= 64 || (rows == kWarpgroupRows && cols == 128))
             ? dot
             : MmaOp();
}

/// A ring has the same readers throughout, and a queue or a drain covers only
/// the stores of its own role.
static bool canGatherAll(attn::KernelOp kernel,
                         const DenseSet<Operation *> &stages) {
  auto isListed = [&](Operation *stage) { return stages.contains(stage); };
  auto sharesRing = [&](Operation *stage) {
    return !llvm::all_of(stage->getOperand(0).getUsers(), isListed);
  };
  for (attn::QueueOp queue : attn::listOps<attn::QueueOp>(kernel))
    for (Operation &op : *queue->getBlock())
      if (queue.getStep() && op.getParentOfType<scf::ForOp>() &&
          isa<attn::StoreOp, StoreOp>(op) && !findGatherable(&op))
        return false;
  return llvm::none_of(stages, sharesRing) &&
         !attn::containsOp<DrainOp>(kernel);
}

namespace {
struct GatherProducts : hopper::impl::GatherProductsPassBase<GatherProducts> {
  void runOnKernel(attn::KernelOp kernel) override {
    attn::Schedule schedule = attn::Schedule::of(kernel);
    SmallVector<StoreOp> stores;
    DenseSet<Operation *> stages;
    kernel.walk([&](StoreOp store) {
      if (MmaOp dot = findGatherable(store); dot && !dot.getGathered()) {
        stores.push_back(store);
        stages.insert(dot.getLhs().getDefiningOp());
      }
    });
    if (!schedule.gatherer || schedule.consumers != 2 || stores.empty() ||
        !canGatherAll(kernel, stages))
      return;
    OpBuilder b(stores[0]);
    Value shared = stores[0].getRing();
    auto getType = [&](int64_t cols) {
      return RankedTensorType::get({schedule.getRows(), cols}, b.getF16Type());
    };
    int64_t panels = std::min<int64_t>(
        SharedLayout(stores[0].getTile().getType()).panels, 2);
    RingOp own = createRing(b, stores[0].getLoc(), "sum", 1,
                            getType(panels * kPanelBytes / 2));
    for (StoreOp store : stores) {
      findGatherable(store).setGathered(true);
      store.getRingMutable().assign(own);
    }
    // The other stores may now do with a narrower buffer.
    if (shared.use_empty())
      shared.getDefiningOp()->erase();
    else if (schedule.storeCols < attn::getCols(getTileType(shared.getType())))
      shared.setType(
          RingType::get(b.getContext(), 1, getType(schedule.storeCols)));
  }
};
} // namespace
