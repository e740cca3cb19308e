//===- GatherProducts.cpp - Gives stored products to a partner ------------===//
//
//   %x = stage %ring, %ds               %x = stage %ring, %ds
//   %f = mma %x transpose, %k      =>   %f = mma %x transpose, %k
//   store (await %f) adds, %output      store (await %f) adds, %sum {partner}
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

/// Whether `op` is a dot that is only stored, and needs nothing from the
/// consumers' registers.
static bool isStoredProduct(Operation *op) {
  auto dot = dyn_cast<MmaOp>(op);
  auto await = dot ? dyn_cast<AwaitOp>(*dot->user_begin()) : nullptr;
  return await && await->hasOneUse() && isa<StoreOp>(*await->user_begin()) &&
         await->user_begin()->getBlock() == dot->getBlock() && !dot.getAcc() &&
         !(dot.getTranspose() &&
           attn::getCols(await.getType()) > kWarpgroupRows) &&
         dot.getRhs().getDefiningOp<FetchOp>();
}

/// The staged left operand of the product that `op` adds to memory, if only
/// such products read it.
static StageOp findGatherable(Operation *op) {
  auto store = dyn_cast<StoreOp>(op);
  auto await = store ? store.getTile().getDefiningOp<AwaitOp>() : nullptr;
  auto dot = await ? await.getPending().getDefiningOp<MmaOp>() : nullptr;
  auto stage = dot ? dot.getLhs().getDefiningOp<StageOp>() : nullptr;
  auto isApart = [](Operation *user) {
    return isa<ReleaseOp>(user) || isStoredProduct(user);
  };
  return stage && llvm::all_of(stage->getUsers(), isApart) ? stage : StageOp();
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
      if (StageOp stage = findGatherable(store)) {
        stores.push_back(store);
        stages.insert(stage);
      }
    });
    if (!schedule.gatherer || schedule.consumers != 2 || stores.empty() ||
        hasPartner(kernel) || !canGatherAll(kernel, stages))
      return;
    OpBuilder b(stores[0]);
    Value shared = stores[0].getRing();
    auto getType = [&](int64_t rows, int64_t cols) {
      return RankedTensorType::get({rows, cols}, b.getF16Type());
    };
    int64_t panels = 1;
    for (StoreOp store : stores)
      panels = std::clamp<int64_t>(
          SharedLayout(store.getTile().getType()).panels, panels, 2);
    RingOp own = createRing(b, stores[0].getLoc(), "sum", 1,
                            getType(kWarpgroupRows, panels * kPanelBytes / 2));
    for (StoreOp store : stores) {
      store->setAttr(kPartnerAttribute, b.getUnitAttr());
      store.getRingMutable().assign(own);
    }
    for (attn::QueueOp queue : attn::listOps<attn::QueueOp>(kernel))
      queue->setAttr(kPartnerAttribute, b.getUnitAttr());
    // The other stores may now do with a narrower buffer.
    if (shared.use_empty())
      shared.getDefiningOp()->erase();
    else if (schedule.storeCols < attn::getCols(getTileType(shared.getType())))
      shared.setType(RingType::get(
          b.getContext(), 1, getType(schedule.getRows(), schedule.storeCols)));
  }
};
} // namespace
