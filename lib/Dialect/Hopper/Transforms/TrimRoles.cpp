//===- TrimRoles.cpp - Tidies the roles that hold tiles -------------------===//
//
//   %q = consume; %do = consume          %q = consume
//   %s = await (mma %k, %q)              %s = await (mma %k, %q); release %q
//   await (mma f(%s), %do)         =>    %do = consume
//   release %q; release %do              await (mma f(%s), %do); release %do
//
// A role's waits and releases stand where the whole program needed them. With
// other roles' dots gone, it can hold each slot for a shorter time.
//
//===----------------------------------------------------------------------===//

#include "TrimRoles.h"

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

using namespace mlir;
using namespace mlir::hopper;

static void consumeLate(ConsumeOp consume) {
  auto needsSlot = [&](Operation *op) {
    attn::ValueSet inputs = attn::getInputs(op);
    return op->hasTrait<OpTrait::IsTerminator>() || inputs.contains(consume) ||
           inputs.contains(consume.getRing());
  };
  Operation *due = consume->getNextNode();
  while (!needsSlot(due))
    due = due->getNextNode();
  consume->moveBefore(due);
}

static void releaseEarly(ReleaseOp release) {
  RingOp ring = getRingOf(release.getSlot());
  auto touchesRing = [&](Value value) {
    if (auto dot = value.getDefiningOp<MmaOp>())
      return llvm::is_contained(dot->getOperands(), release.getSlot());
    return value == ring.getResult() ||
           (isa<SlotType>(value.getType()) && getRingOf(value) == ring);
  };
  Operation *last = release->getPrevNode();
  while (last && llvm::none_of(attn::getInputs(last), touchesRing))
    last = last->getPrevNode();
  if (last)
    release->moveAfter(last);
}

/// A partner with few registers computes a product 64 x 64 at a time.
static void cutProduct(StoreOp store) {
  auto await = store.getTile().getDefiningOp<AwaitOp>();
  auto dot = await.getPending().getDefiningOp<MmaOp>();
  int64_t rows = attn::getRows(await.getType()),
          cols = attn::getCols(await.getType());
  attn::ScalarBuilder b(store.getLoc(), store);
  Operation *lastAwait = nullptr, *turn = nullptr;
  for (Operation *op = dot; op != store; op = op->getNextNode())
    turn = isa<attn::QueueOp>(op) ? op : turn;
  for (int64_t row = 0; row < rows; row += kWarpgroupRows)
    for (int64_t col = 0; col < cols; col += kWarpgroupRows) {
      auto type = RankedTensorType::get(
          {kWarpgroupRows, std::min(cols - col, kWarpgroupRows)},
          b.getF32Type());
      auto piece = cast<MmaOp>(b.clone(*dot));
      piece.getPending().setType(PendingType::get(b.getContext(), type));
      if (rows > kWarpgroupRows)
        piece.setFirstRow(row);
      if (cols > kWarpgroupRows)
        piece.setFirstCol(dot.getFirstCol().value_or(0) + col);
      lastAwait = AwaitOp::create(b, piece);
      // A turn in a queue is awaited under the first piece.
      if (turn && row + col == 0)
        turn->moveAfter(piece);
      attn::Values indices = store.getIndices();
      for (auto [axis, offset, size] :
           llvm::zip(attn::getRangeAxes(indices), std::array{row, col},
                     type.getShape())) {
        auto range = indices[axis].getDefiningOp<attn::RangeOp>();
        indices[axis] = attn::RangeOp::create(
            b, attn::RangeType::get(b.getContext(), size),
            b.add(range.getFirst(), offset), range.getStop(), range.getStart());
      }
      StoreOp::create(b, lastAwait->getResult(0), store.getRing(),
                      store.getView(), indices, store.getAdds());
    }
  for (Operation &op : llvm::make_early_inc_range(
           llvm::make_range(dot->getIterator(), store->getIterator())))
    if (isa<ReleaseOp>(op))
      op.moveBefore(lastAwait->getNextNode());
  for (Operation *op : {store.getOperation(), &*await, &*dot})
    op->erase();
}

void hopper::trimRole(RoleOp role) {
  auto kernel = role->getParentOfType<attn::KernelOp>();
  bool isPair = isPaired(kernel);
  if (role.getKind() == RoleKind::Partner && !isPair)
    llvm::for_each(attn::listOps<StoreOp>(role), cutProduct);
  // A warp writes its part of a staged tile at once, but waits for the others'
  // only when it needs them.
  for (ConsumeOp consume : attn::listOps<ConsumeOp>(role))
    if (auto publish = dyn_cast_or_null<PublishOp>(consume->getPrevNode());
        isPair || (publish && publish.getRing() == consume.getRing()))
      consumeLate(consume);
  if (isPair)
    llvm::for_each(attn::listOps<ReleaseOp>(role), releaseEarly);
}
