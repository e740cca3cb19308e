//===- SpreadGroups.cpp - Shares a group's sum among several SMs ----------===//
//
//   forall %g, %cols {                 forall %part, %cols {
//     %dk = for %rows, %h in %g          %dk = for %rows, %h in %part
//     store f16(%dk), %d_k[%g]    =>     if parts > 1: %sum[%g] += %dk
//   }                                    else: store f16(%dk), %d_k[%g]
//                                      }
//                                      if parts > 1: round %sum into %d_k
//
// Grouped heads leave few tiles of keys, each with much work. The number of
// parts follows from the call's sizes.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Under a causal mask, two tiles for each SM even out, if they start in order
/// of their work. A tile is counted as a consumer's rows.
constexpr double kEvenTilesPerSm = 1.75;
/// Tiles that start in that order keep many groups in the L2 cache at once. If
/// they add to memory, only a small part of a kernel's tiles should. But each
/// part has sums to add and round, which only a long loop pays for: a tile for
/// each SM is wanted for so many rows of the sequence.
constexpr int64_t kMostAddingTilesPerSm = 48, kRowsForEachTile = 128;

DomainOp gradient::findGroupDomain(ForallOp work) {
  for (ForOp loop : work.getOps<ForOp>())
    for (Value item : loop.getItems())
      if (getDomain(item).getLongest())
        return getDomain(item);
  return {};
}

/// How many parts each group of `size` gets: 1, 2, 4 or `size`.
static Value countParts(Draft &draft, TileBuilder &b, ForallOp work, Value size,
                        StoreOp first) {
  auto kernel = work->getParentOfType<KernelOp>();
  // The rows of all sums, of which a piece has only some.
  Value rows = b.i64(1);
  ArrayRef<Attribute> extents = first.getView().getType().getExtents();
  for (Attribute extent : extents.drop_back())
    rows = b.min(b.mul(rows, b.getExtent(extent)), INT32_MAX);
  StoreOp keeping = findKeepingStore(kernel);
  bool adds = llvm::any_of(listWrites(work), [&](Operation *write) {
    return write->getParentOp() != work && isAdding(write);
  });
  int64_t wave = getChip(kernel).sms * kConsumerRows;
  Value length = b.getExtent(extents[getRangeAxes(first.getIndices())[0]]),
        wanted = adds ? b.mul(b.clamp(b.udiv(length, kRowsForEachTile), 4,
                                      kMostAddingTilesPerSm),
                              wave)
                      : b.i64(std::lround(kEvenTilesPerSm * wave));
  auto isEnough = [&](int64_t parts) {
    Value enough = b.ge(b.mul(rows, parts), wanted);
    if (keeping) {
      Value room = countKeptItems(draft, b, keeping),
            inPiece = b.udiv(room, b.max(b.udiv(size, parts), 1));
      enough = b.andi(
          enough, b.ori(b.eq(room, 0), b.ge(b.mul(inPiece, length), wanted)));
    }
    return b.andi(enough, b.eq(b.urem(size, parts), 0));
  };
  // Two terms have the same sum in either order.
  Value parts = draft.options.isDeterministic
                    ? b.select(b.eq(b.urem(size, 2), 0), b.i64(2), 1)
                    : b.select(isEnough(2), b.i64(2),
                               b.select(isEnough(4), b.i64(4), size));
  return b.select(b.ori(isEnough(1), b.le(size, 1)), b.i64(1), parts);
}

/// Has `store` add to a temporary while `isSpread`, and gives that.
static StringRef addWhenSpread(Draft &draft, TileBuilder &b, StoreOp store,
                               Value isSpread) {
  auto kernel = store->getParentOfType<KernelOp>();
  auto extents = llvm::to_vector(store.getView().getType().getExtents());
  b.setInsertionPointAfterValue(isSpread);
  extents[0] = draft.getExtent(b.select(isSpread, b.getExtent(extents[0]), 0));
  StringRef sum = draft.addTensor("attn_sum", b.getF32Type(), extents);
  draft.zeroed.insert(sum);
  b.setInsertionPoint(store);
  b.setLoc(store.getLoc());
  auto rounded = store.getValue().getDefiningOp<arith::TruncFOp>();
  auto branch = scf::IfOp::create(b, b.gt(b.getExtent(extents[0]), 0),
                                  /*withElseRegion=*/true);
  b.setInsertionPointToStart(branch.thenBlock());
  StoreOp::create(b, rounded ? rounded.getIn() : store.getValue(),
                  draft.getTensor(kernel, sum), store.getIndices(),
                  /*adds=*/true);
  store->moveBefore(branch.elseYield());
  if (rounded && rounded->hasOneUse())
    rounded->moveBefore(store);
  return sum;
}

static void spread(Draft &draft, ForallOp work, DomainOp heads) {
  auto stores = llvm::to_vector(work.getOps<StoreOp>());
  Values groups =
      findItems(heads.getStart(), join(work.getBody()->getArguments()));
  // A queue and an ordered store each stand for a fixed order.
  if (stores.empty() || groups.size() != 1 || containsOp<QueueOp>(work) ||
      llvm::any_of(stores, [&](StoreOp store) {
        return store.getView().getDefiningOp() ||
               getRangeAxes(store.getIndices()).empty() ||
               (draft.options.isDeterministic && store.getAdds());
      }))
    return;
  auto kernel = work->getParentOfType<KernelOp>();
  TileBuilder b(heads.getLoc(), *kernel.getOps<ForallOp>().begin());
  Value size = b.getExtent(heads.getLongestAttr()),
        parts = countParts(draft, b, work, size, stores[0]),
        isSpread = b.gt(parts, 1);
  Attribute partsName = draft.getExtent(parts),
            share = draft.getExtent(b.udiv(size, parts));
  StringAttr roundings = draft.nameSize(b.select(isSpread, b.i64(1), 0));

  Value item = groups[0];
  b.setInsertionPoint(work);
  parts = b.getExtent(partsName);
  work.setOperand(cast<BlockArgument>(item).getArgNumber(),
                  b.domain(b.i64(0), b.mul(getDomain(item).getStop(), parts)));
  b.setInsertionPointToStart(work.getBody());
  auto uses = llvm::to_vector(llvm::make_pointer_range(item.getUses()));
  Value group = b.widen(b.udiv(b.narrow(item), b.max(b.narrow(parts), 1)));
  for (OpOperand *use : uses)
    use->set(group);
  b.setInsertionPoint(heads);
  // Of the group's own bounds, only the end of all heads is still needed.
  Value stop = heads.getStop();
  if (auto least = stop.getDefiningOp<arith::MinSIOp>();
      least && isKnownToHost(least.getRhs()))
    stop = least.getRhs();
  Value length = b.getExtent(share);
  length = b.select(b.eq(length, 0), stop, length);
  heads.getStartMutable().assign(b.mul(item, length));
  heads.getStopMutable().assign(b.min(b.add(heads.getStart(), length), stop));
  heads.setLongestAttr(share);

  SmallVector<Rounding> sums;
  for (StoreOp store : stores)
    if (!store.getAdds())
      sums.push_back({addWhenSpread(draft, b, store, isSpread),
                      getTarget(store),
                      getRangeAxes(store.getIndices()).front()});
  for (KernelOp rounding : addRoundings(draft, sums))
    rounding.setRunsAttr(roundings);
}

void gradient::spreadGroups(Draft &draft, KernelOp) {
  SmallVector<KernelOp> kernels = draft.getKernels();
  for (KernelOp kernel : llvm::drop_begin(kernels))
    if (ForallOp work = getWork(kernel))
      if (DomainOp heads = findGroupDomain(work))
        spread(draft, work, heads);
}
