//===- FreezeExtremes.cpp - Turns a running maximum or minimum into a sum -===//
//
//   for { %m = maximum %m, (reduce max %x) }
//   =>
//   %top, %first, %ties = the same loop, which also finds where and how often
//   %m = detach %top like (for { sum of %x at %first }) / %ties
//
// So the blocks need no order. Another kernel may round %x differently, which
// is why the position is kept, and no later loop looks for %top itself.
//
//===----------------------------------------------------------------------===//

#include "Weights.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Ties share the gradient, as in PyTorch's amax. Where there are some, they
/// are found again as what lies this near the extreme, relative to its size.
constexpr double kTieDistance = 0x1p-16;
/// The position of the value that the loop starts with, and that of ties.
constexpr int64_t kBeforeAll = -(int64_t{1} << 62), kNowhere = -kBeforeAll;
/// Each extreme of a block counts so much, plus its distance from the first.
constexpr int64_t kMark = kMaxTileSide * kMaxTileSide;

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

namespace {
/// What each iteration of a loop offers to its running extreme.
struct Candidates {
  Candidates(ForOp loop, size_t carried);

  /// Their numbers from `from` on, as a row of f32, and the first one's
  /// position.
  std::pair<Value, Value> getPositions(TileBuilder &b, int64_t from) const;
  /// With the mask outermost, the blocks that it hides can still be skipped.
  Value hide(TileBuilder &b, Value x) const {
    return mask ? b.where(mask, x, 0.0) : x;
  }

  Operation *update;
  Value item, values, mask;
  bool isMaximum, isReduced = false, isAlongItem = false;
};
} // namespace

Candidates::Candidates(ForOp loop, size_t carried)
    : update(findUpdate(loop, carried)), item(loop.getItems()[0]),
      values(update->getOperand(
          update->getOperand(0) == loop.getCarried()[carried] ? 1 : 0)),
      isMaximum(isa<arith::MaximumFOp>(update)) {
  Combiner kind = isMaximum ? Combiner::Max : Combiner::Min;
  if (auto reduce = values.getDefiningOp<ReduceOp>();
      reduce && reduce.getCombiner() == kind) {
    values = reduce.getSource();
    StringAttr axis = getSide(values.getType(), 1).axis;
    isReduced = true;
    isAlongItem = axis && axis == getAxis(item);
  }
  if (auto select = values.getDefiningOp<arith::SelectOp>();
      select &&
      getConstantNumber(select.getFalseValue()) == getIdentity(kind)) {
    mask = select.getCondition();
    values = select.getTrueValue();
  }
}

std::pair<Value, Value> Candidates::getPositions(TileBuilder &b,
                                                 int64_t from) const {
  Side side = isReduced ? getSide(values.getType(), 1) : Side();
  Value range = side.axis ? findRange(update, side.axis)
                          : b.wholeRange(b.i64(0), side.size);
  Value row = b.positions(range, /*isRow=*/true);
  Value start = side.axis ? EndsOp::create(b, range).getStart() : b.i64(0);
  return {b.emit<arith::SIToFPOp>(
              withElement(row.getType(), b.getF32Type()),
              b.sub(row, b.spread(b.sub(start, from), row.getType()))),
          isAlongItem ? start : b.mul(getOrdinal(b, item), kMaxTileSide)};
}

/// Runs `loop` again, for its extreme, the position of that, and how often it
/// occurs.
static Values search(TileBuilder &b, ForOp loop, size_t carried) {
  auto original = cast<ForOp>(b.clone(*loop));
  eraseWrites(original);
  Candidates candidates(original, carried);
  Value top = original.getCarried()[carried];
  // With a gradient, this loop would seem to need a tape, and fixed cuts.
  b.setInsertionPoint(candidates.update);
  for (OpOperand &operand : candidates.update->getOpOperands())
    if (operand.get() != top)
      operand.set(b.detach(operand.get()));
  b.setInsertionPoint(original);
  original.getInitsMutable()[carried].set(
      b.detach(original.getInits()[carried]));
  auto carry = [&](Value init) -> Value {
    original.getInitsMutable().append(init);
    return original.getBody()->addArgument(init.getType(), loop.getLoc());
  };
  Value first = carry(b.spread(b.i64(kBeforeAll), top.getType())),
        ties = carry(b.splat(top.getType(), 1));
  Operation *yield = original.getBody()->getTerminator();
  b.setInsertionPoint(yield);
  Value next = candidates.update->getResult(0);
  Value wins = candidates.isMaximum ? b.above(next, top) : b.above(top, next);
  Value isExtreme = b.equal(candidates.values, next);
  auto [numbers, least] = candidates.getPositions(b, kMark);
  // One sum gives both the count and, if that is 1, the distance.
  Value marks = b.sumTo(candidates.hide(b, b.where(isExtreme, numbers, 0.0)),
                        top.getType());
  Value count = b.emit<math::FloorOp>(b.times(marks, 1.0 / kMark));
  Value distance = b.sub(b.emit<arith::FPToSIOp>(first.getType(), marks),
                         b.spread(b.i64(kMark), first.getType()));
  Value position =
      b.select(b.above(count, 1.0), b.spread(b.i64(kNowhere), top.getType()),
               b.add(b.spread(least, top.getType()), distance));
  yield->insertOperands(yield->getNumOperands(),
                        {b.select(wins, position, first),
                         b.plus(b.where(wins, 0.0, ties), count)});
  ValueRange results = b.finish(original, yield->getOperands())->getResults();
  return join(results[carried], results.take_back(2));
}

static void freeze(Draft &draft, ForOp loop, size_t carried) {
  Candidates candidates(loop, carried);
  // Positions that count blocks must mean the same in each kernel.
  if (!candidates.isAlongItem)
    draft.pin(candidates.item);
  TileBuilder b(candidates.update->getLoc(), loop);
  Values found = search(b, loop, carried);
  Value extreme = b.detach(found[0]), first = found[1],
        ties = b.detach(found[2]);
  double step = candidates.isMaximum ? -kTieDistance : kTieDistance;
  Value near =
      b.times(extreme, b.where(b.above(extreme, 0.0), 1 + step, 1 - step));
  Value limit = b.where(b.above(ties, 1.0), near,
                        candidates.isMaximum ? HUGE_VAL : -HUGE_VAL);
  auto pick = [&](Value x, Value distances, Value least) {
    // With a scale of its own, the test keeps no scaled tile alive.
    Scores scores(b, x);
    Value excess =
        scores.scale && !scores.mask
            ? b.emit<math::FmaOp>(
                  scores.x, b.spread(scores.scale, x.getType()),
                  b.spread(b.emit<arith::NegFOp>(limit), x.getType()))
            : b.minus(x, limit);
    Value isTie = b.fcompare(candidates.isMaximum ? arith::CmpFPredicate::UGE
                                                  : arith::CmpFPredicate::ULE,
                             excess, b.splat(x.getType(), 0));
    Value own = b.emit<arith::SIToFPOp>(
        limit.getType(), b.sub(first, b.spread(least, first.getType())));
    return b.where(b.ori(b.spread(b.equal(distances, own), x.getType()), isTie),
                   x, 0.0);
  };
  loop.getInitsMutable()[carried].set(
      pick(loop.getInits()[carried], b.f32(0), b.i64(kBeforeAll)));
  b.setInsertionPoint(candidates.update);
  Value own = loop.getCarried()[carried];
  auto [distances, least] = candidates.getPositions(b, 0);
  Value chosen = candidates.hide(b, pick(candidates.values, distances, least));
  candidates.update->replaceAllUsesWith(
      ValueRange(b.plus(own, b.sumTo(chosen, own.getType()))));
  candidates.update->erase();

  b.setInsertionPointAfter(loop);
  Value sum = loop.getResult(carried),
        mean = b.times(sum, b.over(1.0, b.larger(ties, 1.0)));
  sum.replaceAllUsesExcept(b.detach(extreme, mean), mean.getDefiningOp());
}

void gradient::freezeExtremes(Draft &draft, KernelOp kernel) {
  ValueSet varying = findVarying(kernel, draft.wanted);
  for (ForOp loop : listOps<ForOp>(kernel))
    for (auto [i, carried] : llvm::enumerate(loop.getCarried()))
      if (varying.contains(carried) && findUpdate(loop, i))
        freeze(draft, loop, i);
  tidy(kernel);
}

Value gradient::findSearchedPosition(ForOp loop) {
  for (auto [init, next] : llvm::zip(loop.getInits(), loop.getYielded()))
    if (getConstantNumber(init) == kBeforeAll)
      return next;
  return {};
}
