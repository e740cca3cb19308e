//===- FreezeExtremes.cpp - Turns a running maximum or minimum into a sum -===//
//
//   for { %m = maximum %m, (reduce max %x) }
//   =>
//   %top = the same loop;  %ties = for { count of %x == %top }
//   %m = detach %top like (for { sum of %x where %x == %top }) / %ties
//
// So ties share the gradient, as in PyTorch's amax, and the blocks need no
// order.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// The op that alone updates this carried value, if that takes a maximum or a
/// minimum.
static Operation *findUpdate(ForOp loop, size_t carried) {
  Value own = loop.getCarried()[carried];
  Operation *update = loop.getYielded()[carried].getDefiningOp();
  bool isAlone =
      isa_and_nonnull<arith::MaximumFOp, arith::MinimumFOp>(update) &&
      update->hasOneUse() && own.hasOneUse() && *own.user_begin() == update &&
      isTile(own.getType()) && getElementTypeOrSelf(own).isF32();
  return isAlone ? update : nullptr;
}

/// Makes the loop sum the elements that equal `extreme`, or with `counts` count
/// them.
static void sumTies(ForOp loop, size_t carried, Value extreme, bool counts) {
  Operation *update = findUpdate(loop, carried);
  Value own = loop.getCarried()[carried];
  Value leaf = update->getOperand(update->getOperand(0) == own ? 1 : 0), mask;
  Combiner kind =
      isa<arith::MaximumFOp>(update) ? Combiner::Max : Combiner::Min;
  if (auto reduce = leaf.getDefiningOp<ReduceOp>();
      reduce && reduce.getCombiner() == kind)
    leaf = reduce.getSource();
  // With the mask outermost, the blocks that it hides can still be skipped.
  if (auto select = leaf.getDefiningOp<arith::SelectOp>();
      select &&
      getConstantNumber(select.getFalseValue()) == getIdentity(kind)) {
    mask = select.getCondition();
    leaf = select.getTrueValue();
  }

  TileBuilder b(update->getLoc(), loop);
  auto pick = [&](Value x) {
    return b.where(b.equal(x, extreme), counts ? b.f32(1) : x, 0.0);
  };
  loop.getInitsMutable()[carried].set(pick(loop.getInits()[carried]));
  b.setInsertionPoint(update);
  Value ties = mask ? b.where(mask, pick(leaf), 0.0) : pick(leaf);
  update->replaceAllUsesWith(
      ValueRange(b.plus(own, b.sumTo(ties, own.getType()))));
  update->erase();
}

static void freeze(ForOp loop, size_t carried) {
  // Equality must mean the same in each copy of the loop, whatever else that
  // keeps.
  for (Value source : getSources(loop.getYielded()[carried]))
    if (auto product = source.getDefiningOp<arith::MulFOp>())
      product->setAttr(kRoundedAttribute, UnitAttr::get(loop.getContext()));
  TileBuilder b(loop.getLoc(), loop);
  auto copy = [&] {
    auto again = cast<ForOp>(b.clone(*loop));
    eraseWrites(again, [](Operation *) { return true; });
    return again;
  };
  Value extreme = b.detach(copy().getResult(carried));
  ForOp counter = copy();
  sumTies(counter, carried, extreme, /*counts=*/true);
  Value share =
      b.detach(b.over(1.0, b.larger(counter.getResult(carried), 1.0)));
  sumTies(loop, carried, extreme, /*counts=*/false);

  b.setInsertionPointAfter(loop);
  Value sum = loop.getResult(carried), mean = b.times(sum, share);
  sum.replaceAllUsesExcept(b.detach(extreme, mean), mean.getDefiningOp());
}

void gradient::freezeExtremes(KernelOp kernel, const Gradients &wanted) {
  ValueSet varying = findVarying(kernel, wanted);
  for (ForOp loop : listOps<ForOp>(kernel))
    for (auto [i, carried] : llvm::enumerate(loop.getCarried()))
      if (varying.contains(carried) && findUpdate(loop, i))
        freeze(loop, i);
}
