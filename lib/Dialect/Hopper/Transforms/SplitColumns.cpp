//===- SplitColumns.cpp - Decides which consumers hold which tiles --------===//
//
//   %f = mma %ds transpose, %k -> 64 x 128          ... -> 64 x 128, by_columns
//   %dq = await %f                             =>   %dq = await %f
//   store %dq                                       store %dq
//
// Tiles that meet in an op must have their rows in the same threads. If those
// rows fit one consumer, all consumers can hold them instead, and share the
// columns of each group of tiles that never mixes its columns.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "llvm/ADT/EquivalenceClasses.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SPLITCOLUMNSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

using attn::getCols;
using attn::getRows;
using attn::Values;
using TileGroups = llvm::EquivalenceClasses<Value>;

/// The tile that a value has in registers, or null. A row is the same in every
/// warp, and does not count.
static RankedTensorType getHeldTile(Value value) {
  Type type = attn::getShapeOf(value.getType());
  RankedTensorType tile =
      isa<RankedTensorType, PendingType>(type) ? getTileType(type) : nullptr;
  return tile && getRows(tile) > 1 ? tile : nullptr;
}

static bool hasColumns(Value value) {
  return getHeldTile(value) && getCols(getHeldTile(value)) > 1;
}

/// Whether each consumer can do `op`'s work on its own share of `tile`'s
/// columns.
static bool keepsColumnsApart(Operation *op, Value tile) {
  attn::Schedule schedule = attn::Schedule::of(op);
  int64_t cols = getCols(getHeldTile(tile));
  auto hasSharesOf = [&](int64_t unit) {
    return cols % (unit * schedule.consumers) == 0;
  };
  // ldmatrix can also take half a panel.
  bool halvesPanel =
      !attn::getChip(op).hasWgmma && schedule.consumers == 2 && cols == 64;
  if (auto dot = dyn_cast<MmaOp>(op))
    return tile != dot.getLhs() &&
           (halvesPanel || hasSharesOf(dot.getTranspose() ? 8 : 64));
  if (auto store = dyn_cast<StoreOp>(op))
    return hasSharesOf(SharedLayout(store.getTile().getType()).panelCols);
  if (isa<StageOp, ReadOp>(op))
    return hasSharesOf(
        std::max<int64_t>(SharedLayout(getHeldTile(tile)).panelCols, 16));
  if (isa<ReduceDownOp, ScanDownOp>(op))
    return hasSharesOf(16);
  // After a join, warps go their own ways, and cannot meet.
  if (isa<attn::ReduceOp>(op))
    return hasSharesOf(8) && schedule.stages > 0 &&
           !attn::containsOp<attn::JoinOp>(
               op->getParentOfType<attn::KernelOp>());
  return op->hasTrait<OpTrait::Elementwise>() ||
         isa<AwaitOp, arith::ConstantOp, attn::BroadcastOp,
             attn::SoftmaxRescaleOp, attn::SoftmaxNormalizeOp, attn::JoinOp,
             attn::LoadOp, attn::GatherOp, attn::RecallOp, attn::StoreOp,
             attn::ScatterOp, attn::PrintOp>(op);
}

/// Groups the tiles that meet in `op`. Those whose columns must stay with one
/// consumer go to `mixed`.
static void connect(Operation *op, TileGroups &sameRows,
                    TileGroups &sameColumns, Values &mixed) {
  Values tiles = llvm::filter_to_vector<6>(
      attn::join(op->getOperands(), op->getResults()), getHeldTile);
  Values wide;
  // Its result may be a column, whose rows were the source's columns.
  if (isa<ReduceDownOp>(op))
    tiles.truncate(1);
  for (Value tile : tiles) {
    sameRows.unionSets(tiles[0], tile);
    if (hasColumns(tile))
      (keepsColumnsApart(op, tile) ? wide : mixed).push_back(tile);
  }
  if (auto merge = dyn_cast<attn::JoinOp>(op)) {
    for (auto [part, merged] : llvm::zip(merge.getValues(), merge.getMerged()))
      sameColumns.unionSets(part, merged);
    return;
  }
  for (Value tile : wide)
    sameColumns.unionSets(wide[0], tile);
}

static void setHolders(Value value, bool isByColumns) {
  MLIRContext *context = value.getContext();
  RankedTensorType tile = getHeldTile(value).cloneWithEncoding(
      attn::HeldAttr::get(context, isByColumns));
  attn::retype(value, isa<PendingType>(value.getType())
                          ? Type(PendingType::get(context, tile))
                      : isa<attn::SoftmaxType>(value.getType())
                          ? Type(attn::SoftmaxType::getFor(tile))
                          : tile);
}

static void mergeShares(attn::ReduceOp reduce, int64_t consumers) {
  if (!attn::Holding(reduce.getSource().getType(), consumers).isByColumns ||
      llvm::any_of(reduce->getUsers(), llvm::IsaPred<MergeSharesOp>))
    return;
  ImplicitLocOpBuilder b(reduce.getLoc(), reduce->getNextNode());
  auto merge = MergeSharesOp::create(
      b, reduce.getType(),
      getExchangeRing(b, b.getLoc(), consumers * kWarpgroupRows), reduce,
      reduce.getCombiner());
  reduce.getResult().replaceAllUsesExcept(merge, merge);
}

static void splitColumns(attn::KernelOp kernel, int64_t consumers) {
  // A constant or a repeated vector may serve tiles that have nothing else in
  // common.
  kernel.walk([](Operation *op) {
    if (isa<arith::ConstantOp, attn::BroadcastOp>(op) &&
        getHeldTile(op->getResult(0)) &&
        getRows(op->getResult(0).getType()) <= kWarpgroupRows)
      while (!op->use_empty() && !op->hasOneUse())
        op->use_begin()->set(OpBuilder(op).clone(*op)->getResult(0));
  });
  Values tiles =
      llvm::filter_to_vector<6>(attn::listValues(kernel), getHeldTile);
  TileGroups sameRows, sameColumns;
  Values mixed;
  for (Value tile : tiles) {
    sameRows.insert(tile);
    sameColumns.insert(tile);
    for (Value incoming : attn::getIncomingValues(tile)) {
      sameRows.unionSets(tile, incoming);
      sameColumns.unionSets(tile, incoming);
    }
  }
  kernel.walk([&](Operation *op) {
    if (!isa<scf::SCFDialect>(op->getDialect()))
      connect(op, sameRows, sameColumns, mixed);
  });

  DenseSet<Value> unsplittable, split, shared;
  for (Value tile : mixed)
    unsplittable.insert(sameColumns.getLeaderValue(tile));
  for (Value tile : llvm::make_filter_range(tiles, hasColumns)) {
    Value group = sameColumns.getLeaderValue(tile);
    if (unsplittable.contains(group))
      continue;
    bool leads = getRows(getHeldTile(tile)) <= kWarpgroupRows &&
                 (tile.getDefiningOp<MmaOp>() ||
                  llvm::any_of(tile.getUsers(), llvm::IsaPred<StageOp>));
    if (leads)
      shared.insert(sameRows.getLeaderValue(tile));
    // Tiles that no dot makes follow suit.
    if (leads || getCols(getHeldTile(tile)) % (64 * consumers) == 0)
      split.insert(group);
  }
  for (Value tile : tiles)
    if (shared.contains(sameRows.getLeaderValue(tile)))
      setHolders(tile, split.contains(sameColumns.getLeaderValue(tile)));
  kernel.walk([&](attn::ReduceOp reduce) { mergeShares(reduce, consumers); });
}

namespace {
struct SplitColumns : hopper::impl::SplitColumnsPassBase<SplitColumns> {
  void runOnKernel(attn::KernelOp kernel) override {
    int64_t consumers = attn::Schedule::of(kernel).consumers;
    if (consumers > 1 &&
        !attn::containsOp<attn::DotOp, attn::TransposeOp, attn::SweepOp>(
            kernel))
      splitColumns(kernel, consumers);
  }
};
} // namespace
