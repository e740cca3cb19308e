//===- MakePersistent.cpp - One thread block takes tile after tile --------===//
//
//   parallel %h, %i in %H, %T {        %more, %h, %i = plan { claim first }
//     body                             while %more {
//   }                             =>     body
//                                        %more, %h, %i = plan { claim }
//                                      }
//                                      retire
//
// A nested parallel loop has a different length in each outer iteration. Claims
// only grow, so the plan keeps its place in the outer loop and walks forward.
//
//===----------------------------------------------------------------------===//

#include "Loops.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_MAKEPERSISTENTPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// For how many tiles the L2 cache holds what their groups read and add to in
/// inner loops. A group's blocks are taken to be as long together as its tiles,
/// and half of them to be in use. About two tiles for each SM are the least.
static int64_t countCachedTiles(ParallelOp loop) {
  int64_t rowBytes = 0;
  for (Operation *op : listOps(loop)) {
    auto store = dyn_cast<StoreOp>(op);
    Value tile = isa<LoadOp>(op)            ? op->getResult(0)
                 : store && store.getAdds() ? store.getValue()
                                            : Value();
    if (tile && isMatrix(tile.getType()) && op->getParentOfType<SweepOp>())
      rowBytes += countBytes(tile.getType()) / getRows(tile.getType());
  }
  int64_t tileBytes = rowBytes * Schedule::of(loop).getRows() / 2;
  return std::max<int64_t>(
      getChip(loop).usableCacheBytes / std::max<int64_t>(tileBytes, 1024), 256);
}

/// The last tiles are sorted by cost, so that all SMs finish together. They are
/// as many as the cache holds, but four for each SM are enough. Short sequences
/// balance easily, and need fewer.
static Value countSortedTiles(ScalarBuilder &b, ParallelOp loop,
                              Value tilesInGroup) {
  return b.min(b.add(b.mul(b.min(tilesInGroup, 24), 16), 128),
               countCachedTiles(loop));
}

/// Groups may share what an inner loop loads at a tile's own rows, as heads
/// share a bias. Running them together then keeps it in the L2 cache.
static Value chooseBundle(ScalarBuilder &b, ParallelOp loop,
                          Value tilesInGroup) {
  // In a queue, a tile must start well after the one that it waits for, which
  // is worth more than the cache. 32 groups are enough for that.
  if (containsOp<QueueOp>(loop))
    return b.min(
        b.add(b.udiv(b.i32(2 * countCachedTiles(loop) - 1), tilesInGroup), 1),
        32);

  Block *body = loop.getBody();
  auto isOwnRange = [&](Value index) {
    auto range = index.getDefiningOp<RangeOp>();
    return range && range->getBlock() == body &&
           !getConstantNumber(range.getFirst());
  };
  for (LoadOp load : listOps<LoadOp>(loop))
    if (isMatrix(load.getType()) && load->getBlock() != body &&
        llvm::any_of(load.getIndices(), isOwnRange))
      return b.i32(8);
  return b.i32(1);
}

/// A group is all tiles with the same leading indices. Within a bundle of
/// groups, tiles go in order of their last index, highest first.
static Values toIndices(ScalarBuilder &b, ParallelOp loop, Value number,
                        ValueRange counts) {
  Value groups = b.max(multiply(b, counts.drop_back()), 1);
  Value tiles = b.max(counts.back(), 1);
  Value bundle = chooseBundle(b, loop, tiles);
  Value sortedGroups = b.min(
      groups,
      b.add(b.udiv(b.sub(countSortedTiles(b, loop, tiles), 1), tiles), 1));
  Value bundles = b.udiv(b.sub(groups, sortedGroups), bundle);
  // The last bundle takes all the groups that are left.
  Value own = b.min(b.udiv(b.udiv(number, bundle), tiles), bundles);
  Value firstGroup = b.mul(own, bundle);
  Value size = b.select(b.eq(own, bundles), b.sub(groups, firstGroup), bundle);
  Value within = b.sub(number, b.mul(firstGroup, tiles));
  Values indices =
      toDigits(b, b.add(firstGroup, b.urem(within, size)), counts.drop_back());
  indices.push_back(b.sub(b.sub(tiles, 1), b.udiv(within, size)));
  return indices;
}

/// Gives whether there is a tile, then its indices. For nested loops there
/// follows the place: the outer iteration, and the claims that came before it.
static Values planTile(ScalarBuilder &b, ParallelOp outer, ParallelOp inner,
                       ValueRange previous) {
  Value claim = ClaimOp::create(b, previous.empty());
  Value total = multiply(b, outer.getCounts());
  if (!inner)
    return join(b.toWord(b.below(claim, total)),
                toIndices(b, outer, claim, outer.getCounts()));

  auto getCounts = [&](Value iteration) {
    LazyCopy leadIn{b, [&](Operation *op) { return outer->isAncestor(op); }};
    leadIn.mapping.map(outer.getBody()->getArguments(),
                       toDigits(b, iteration, outer.getCounts()));
    return leadIn.get(inner.getCounts());
  };
  Values place =
      previous.empty() ? Values(2, b.i32(0)) : join(previous.take_back(2));
  Values found = findOwner(b, claim, place, total, [&](Value iteration) {
    return multiply(b, getCounts(iteration));
  });
  Value flag = b.toWord(b.below(found[0], total));
  Values outerIndices = toDigits(b, found[0], outer.getCounts());
  // Past the end, the lead-in must still not read outside its inputs.
  Values counts = getCounts(b.max(b.min(found[0], b.sub(total, 1)), 0));
  return join(flag, outerIndices,
              toIndices(b, inner, b.sub(claim, found[1]), counts), found);
}

static void assertTilesAreCountable(ScalarBuilder &b, ParallelOp loop) {
  bool dependsOnMemory = llvm::any_of(
      *loop->getBlock(),
      llvm::IsaPred<LoadOp, RepeatsOp, RunOp, scf::ForOp, scf::IfOp>);
  if (dependsOnMemory || loop.getCounts().size() == 1)
    return;
  AssertOp::create(b, b.lt(multiplyWide(b, loop.getCounts()), INT32_MAX),
                   "the parallel loop must have fewer than 2^31 iterations");
}

/// A mask that is the same for all tiles takes a register or two, and many
/// instructions to make.
static void hoistFixedMasks(ScalarBuilder &b, ParallelOp loop) {
  auto isFixed = [](Value source) {
    Operation *op = source.getDefiningOp();
    return op && (op->hasTrait<OpTrait::Elementwise>() ||
                  isa<arith::ConstantOp, RangeOp, IotaOp, BroadcastOp>(op));
  };
  LazyCopy copy{b, [&](Operation *op) { return loop->isAncestor(op); }};
  for (arith::CmpIOp mask : listOps<arith::CmpIOp>(loop))
    if (isMatrix(mask.getType()) &&
        llvm::all_of(getSources(mask.getResult()), isFixed))
      mask.replaceAllUsesWith(copy.get(mask.getResult()));
}

static LogicalResult makePersistent(ParallelOp outer) {
  ParallelOp inner;
  if (auto nested = outer.getOps<ParallelOp>(); !nested.empty()) {
    inner = *nested.begin();
    auto leadIn =
        llvm::make_range(outer.getBody()->begin(), inner->getIterator());
    if (!isa<YieldOp>(inner->getNextNode()) ||
        !inner.getOps<ParallelOp>().empty() ||
        !llvm::all_of(leadIn,
                      [](Operation &op) { return isMemoryEffectFree(&op); }))
      return inner.emitError("a nested parallel loop must be the only part of "
                             "its parent that writes, and cannot nest further");
  }
  ScalarBuilder b(outer.getLoc(), outer);
  assertTilesAreCountable(b, outer);
  hoistFixedMasks(b, outer);
  ValueRange indices = loopOverTiles(b, outer, [&](ValueRange previous) {
    return planTile(b, outer, inner, previous);
  });
  if (inner)
    inlineBody(inner, indices.drop_front(outer.getNumOperands()));
  inlineBody(outer, indices);
  return success();
}

namespace {
struct MakePersistent : attn::impl::MakePersistentPassBase<MakePersistent> {
  void runOnKernel(KernelOp kernel) override {
    auto loops = llvm::to_vector(kernel.getOps<ParallelOp>());
    if (loops.size() > 1)
      loops[1].emitError("a kernel has one outermost parallel loop");
    if (loops.size() > 1 ||
        (loops.size() == 1 && failed(makePersistent(loops[0]))))
      signalPassFailure();
  }
};
} // namespace
