//===- BalanceMeans.cpp - Sums a softmax's weights as a dot sees them -----===//
//
//   for { %w = softmax.step ...           for { ...
//         %acc += dot f16(%w), %v }  =>         %total += sum f16(%w) }
//   %n = normalize %acc                   %mean = %n / normalize %total
//
// A row of the scores' gradient, w * (d_w - sum(d_n * n)), sums to 0 only if n
// is a true mean of the values. The gradient of a learned factor multiplies the
// rest by the scores themselves, and adds it up. So there the slope takes the
// mean in place of n, and the forward pass saves it unrounded. That is enough
// for weights of f16, and freeze-softmax deals with those of bf16.
//
//===----------------------------------------------------------------------===//

#include "Weights.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

static bool isSoftmax(Value value) { return isa<SoftmaxType>(value.getType()); }

namespace {
/// Gives each state of a softmax a sum of its rounded weights.
class Totals {
public:
  explicit Totals(KernelOp kernel);
  Value get(Value state);

private:
  void addBesideStates(Operation *op);
  Value getZeros(Value state) {
    return b.splat(getShapeOf(state.getType()), 0);
  }

  TileBuilder b;
  llvm::MapVector<Value, Value> known;
};
} // namespace

/// Has a loop or a branch pass on a column of zeros for each state.
void Totals::addBesideStates(Operation *op) {
  auto loop = dyn_cast<ForOp>(op);
  b.setInsertionPoint(op);
  SmallVector<unsigned> places;
  for (OpResult state : llvm::make_filter_range(op->getResults(), isSoftmax)) {
    Value zeros = getZeros(state);
    places.push_back(state.getResultNumber());
    for (Region &region : op->getRegions())
      region.front().back().insertOperands(
          region.front().back().getNumOperands(), zeros);
    if (!loop)
      continue;
    loop.getInitsMutable().append(zeros);
    Value total = loop.getBody()->addArgument(zeros.getType(), op->getLoc());
    known[loop.getCarried()[places.back()]] = total;
  }
  ValueRange results =
      b.finish(op, op->getRegion(0).front().back().getOperands())->getResults();
  for (auto [i, total] : llvm::zip(places, results.take_back(places.size())))
    known[results[i]] = total;
}

Totals::Totals(KernelOp kernel) : b(kernel.getLoc(), kernel) {
  for (Operation *op : listOps(kernel))
    if (op->getNumRegions() > 0 && llvm::any_of(op->getResults(), isSoftmax))
      addBesideStates(op);
  for (auto [state, total] : llvm::to_vector(known))
    for (auto [from, to] : llvm::zip(getIncoming(state), getIncoming(total)))
      to->set(get(from->get()));
}

static bool roundsToF16(SoftmaxStepOp step) {
  return llvm::any_of(listCasts(step), [](arith::TruncFOp cast) {
    return getElementTypeOrSelf(cast.getType()).isF16();
  });
}

Value Totals::get(Value state) {
  if (known.contains(state))
    return known[state];
  auto step = state.getDefiningOp<SoftmaxStepOp>();
  Value before = step ? get(step.getState()) : Value();
  b.setInsertionPointAfterValue(state);
  b.setLoc(state.getLoc());
  if (!step)
    return known[state] = getZeros(state);
  Value weights = step.getWeights();
  if (roundsToF16(step))
    weights = b.convert(b.convert(weights, b.getF16Type()), b.getF32Type());
  Value rescaled = b.emit<SoftmaxRescaleOp>(before, step.getFactor());
  return known[state] = b.plus(rescaled, b.reduce(Combiner::Sum, weights));
}

void gradient::balanceMeans(Draft &draft, KernelOp kernel) {
  ValueSet varying = findVarying(kernel, draft.wanted);
  auto learnsFactor = [&](Value state) {
    auto step = state.getDefiningOp<SoftmaxStepOp>();
    return step && roundsToF16(step) &&
           findLearnedFactor(step->getOperands().drop_front(), varying);
  };
  auto means = llvm::filter_to_vector(
      listOps<SoftmaxNormalizeOp>(kernel), [&](SoftmaxNormalizeOp mean) {
        return llvm::any_of(getSources(mean.getState(), std::not_fn(isSoftmax)),
                            learnsFactor);
      });
  if (means.empty())
    return;
  Totals totals(kernel);
  for (SoftmaxNormalizeOp mean : means) {
    auto uses = llvm::to_vector(llvm::make_pointer_range(mean->getUses()));
    Value n = mean, state = mean.getState(), total = totals.get(state);
    TileBuilder b(mean.getLoc(), mean->getNextNode());
    Value share = b.emit<SoftmaxNormalizeOp>(state, total),
          lse = b.emit<SoftmaxLseOp>(total.getType(), state);
    // The slope of the log-sum-exp is that of the sum of weights.
    Value missing = b.detach(b.minus(divideRows(b, n, share), n));
    Value balanced = b.detach(n, b.minus(n, b.times(missing, lse)));
    for (OpOperand *use : uses)
      use->set(balanced);
  }
}
