//===- Weights.cpp - The exp of scores less a known reference -------------===//

#include "Weights.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Beyond this reference, folding it into one offset would round the weights
/// too much.
constexpr double kLargestFoldedReference = 512;

Scores::Scores(TileBuilder &b, Value scores, Value givenScale, Value givenMask)
    : x(scores), scale(givenScale), mask(givenMask) {
  while (auto select = scale ? nullptr : x.getDefiningOp<arith::SelectOp>()) {
    bool hidesTrue = getConstantNumber(select.getTrueValue()) == -INFINITY;
    if (!hidesTrue && getConstantNumber(select.getFalseValue()) != -INFINITY)
      break;
    mask = b.meet(mask, hidesTrue ? b.negate(select.getCondition())
                                  : select.getCondition());
    x = hidesTrue ? select.getFalseValue() : select.getTrueValue();
  }
  auto product = x.getDefiningOp<arith::MulFOp>();
  for (unsigned i : {1, 0})
    if (product && !scale && (scale = getRepeated(b, product.getOperand(i))))
      x = product.getOperand(1 - i);
}

Reference::Reference(TileBuilder &b, Value reference, Value offset, Value rate)
    : reference(reference), offset(offset), rate(rate) {
  Value isLarge =
      b.above(b.emit<math::AbsFOp>(reference), kLargestFoldedReference);
  foldedReference = b.where(isLarge, reference, 0.0);
  foldedOffset =
      b.where(isLarge, offset, b.minus(offset, b.times(reference, rate)));
  hasLarge = AnywhereOp::create(b, isLarge);
}

Value Reference::getWeights(TileBuilder &b, const Scores &scores) const {
  auto getLess = [&](Value column) {
    Value x = scores.getScaled(b);
    // The forward pass took its reference from the rounded product.
    if (auto product = x.getDefiningOp<arith::MulFOp>())
      product->setAttr(kRoundedAttribute, b.getUnitAttr());
    return b.minus(x, column);
  };
  if (!scores.scale)
    return b.emit<math::Exp2Op>(
        b.plus(b.times(getLess(reference), rate), offset));

  // The usual path only jumps over a branch, and shares all that follows.
  Value factor = b.times(b.where(hasLarge, 1.0, scores.scale), rate);
  Values x = b.choose(
      hasLarge, [&] { return Values{getLess(foldedReference)}; },
      [&] { return Values{scores.x}; });
  return b.emit<math::Exp2Op>(b.plus(b.times(x[0], factor), foldedOffset));
}

SmallVector<arith::TruncFOp> gradient::listCasts(SoftmaxStepOp step) {
  SmallVector<arith::TruncFOp> casts;
  for (Operation *user : getUsersThrough(
           step.getWeights(), llvm::IsaPred<arith::SelectOp, arith::MulFOp>))
    if (auto cast = dyn_cast<arith::TruncFOp>(user))
      casts.push_back(cast);
  return casts;
}

Operation *gradient::findLearnedFactor(ValueRange scores,
                                       const ValueSet &varying) {
  // A factor for each key has a gradient like the key's own.
  StringAttr keys = getSide(scores[0].getType(), 1).axis;
  auto isLearned = [&](Value factor) {
    factor = getUnrepeated(factor);
    return varying.contains(factor) && !isMatrix(factor.getType()) &&
           !hasAxis(factor.getType(), keys) &&
           llvm::any_of(getSources(factor), [&](Value source) {
             return source.getDefiningOp<LoadOp>() &&
                    varying.contains(source) && !isMatrix(source.getType());
           });
  };
  for (Value source : getSources(scores))
    if (Operation *op = source.getDefiningOp();
        isa_and_nonnull<arith::MulFOp, arith::DivFOp>(op) &&
        isMatrix(source.getType()) &&
        llvm::any_of(op->getOperands(), isLearned))
      return op;
  return nullptr;
}

/// Puts the mask last, and takes the slope from the cast that a dot takes.
static void fold(Draft &draft, ForOp loop, Operation *exp) {
  TileBuilder b(exp->getLoc(), loop);
  Value exponent = exp->getOperand(0), weights = exp->getResult(0),
        rate = b.f32(isa<math::ExpOp>(exp) ? llvm::numbers::log2ef : 1);
  if (auto product = exponent.getDefiningOp<arith::MulFOp>();
      product && getConstantNumber(product.getRhs()) > 0) {
    rate = b.times(rate, getRepeated(b, product.getRhs()));
    exponent = product.getLhs();
  }
  auto less = exponent.getDefiningOp<arith::SubFOp>();
  Value column = less ? getUnrepeated(less.getRhs()) : Value();
  if (!column || !isMatrix(weights.getType()) || isDefinedIn(column, loop) ||
      column.getType() != getColumnType(weights.getType()))
    return;
  Reference reference(b, b.detach(column), b.splat(column.getType(), -0.0),
                      rate);
  b.setInsertionPoint(exp);
  Scores scores(b, less.getLhs());
  Value share = b.detach(reference.getWeights(b, scores)), held = share;
  for (Operation *user : exp->getUsers())
    if (isa<arith::TruncFOp>(user) && !isEightBit(user->getResultTypes()[0]) &&
        draft.options.sharing != Sharing::None)
      held = b.convert(scores.hide(b, share),
                       getElementTypeOrSelf(user->getResult(0)));
  Value slope = b.times(held, b.times(b.minus(scores.getScaled(b), column),
                                      b.times(rate, llvm::numbers::ln2)));
  weights.replaceAllUsesWith(
      b.detach(scores.hide(b, share), scores.hide(b, slope)));
}

void gradient::foldWeights(Draft &draft, KernelOp kernel) {
  for (Operation *op : listOps(kernel))
    if (auto loop = dyn_cast<ForOp>(op->getParentOp());
        loop && isa<math::ExpOp, math::Exp2Op>(op) && containsOp<DotOp>(loop))
      fold(draft, loop, op);
  tidy(kernel);
}
