//===- FreezeSoftmax.cpp - Replaces softmax states by sums ----------------===//
//
// A step may use any reference. Take the one that makes the final sum of
// weights 1, as a constant. Then nothing is rescaled, and the loop that held
// the softmax only adds:
//
//                   its value             has the slope of
//   step            w = exp(x - r) / l    w * x, and total += sum w
//   normalize acc   the true one, n       acc - n * total
//   lse             the true one          total
//
// Differentiating that gives the familiar w * (d_w - sum(d_n * n)), and sinks
// or several accumulators need no further rule. A softmax that is read on the
// way has no such reference, and is spelled out as plain arithmetic.
//
// A row of the scores' gradient sums to 0, but for the rounding of n, which the
// gradient of a learned factor magnifies. For weights of bf16, balance-means
// would leave an error of 3% on sharp scores. So there n is acc / total, from
// the very weights of the slope.
//
//===----------------------------------------------------------------------===//

#include "Weights.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

namespace {
class Freezer {
public:
  Freezer(Draft &draft, KernelOp kernel)
      : draft(draft), kernel(kernel), b(kernel.getLoc(), kernel) {}

  void run();

private:
  void moveTo(Operation *op) {
    b.setInsertionPoint(op);
    b.setLoc(op->getLoc());
  }
  void findCasts(SoftmaxStepOp step);
  bool findLastStates();
  void examine(SoftmaxStepOp step, const ValueSet &varying);
  Value getTruth(Value value);
  void computeEnding(Value state);
  void prepareToFreeze();
  Values freeze(Operation *op);
  void retypeState(Value state, bool isFrozen);

  Draft &draft;
  KernelOp kernel;
  TileBuilder b;
  /// Those of the kernel as it came, in order. The last states are those that
  /// are read.
  SmallVector<Operation *> ops;
  ValueSet states, lasts;
  /// From each step, and each op that reads a softmax, to its last state.
  DenseMap<Operation *, Value> lastStates;
  DenseMap<Value, Reference> endings;
  /// From each step to the cast of its weights to 16 bits.
  llvm::MapVector<Operation *, arith::TruncFOp> casts;
  /// The last states of the softmaxes whose n is computed again.
  DenseSet<Value> balanced;
  /// For each block in which a softmax ends, a copy that runs first and gives
  /// the true values.
  DenseMap<Block *, IRMapping> truths;
};
} // namespace

static bool isState(Value value) { return isa<SoftmaxType>(value.getType()); }

void Freezer::findCasts(SoftmaxStepOp step) {
  for (arith::TruncFOp cast : listCasts(step))
    if (isEightBit(cast.getType()))
      cast->setAttr(kUnroundedAttribute, b.getUnitAttr());
    else
      casts[step] = cast;
}

/// False if some state is read before its last step or in a nested block, or
/// has no single last step.
bool Freezer::findLastStates() {
  for (Operation *op : ops)
    if (!isa<SoftmaxStepOp, SoftmaxRescaleOp>(op))
      lasts.insert(lastStates[op] = op->getOperand(0));
  for (Value last : lasts) {
    auto isReadWithin = [&](Operation *user) {
      return user->getBlock() != last.getParentBlock() &&
             isa<SoftmaxNormalizeOp, SoftmaxLseOp>(user);
    };
    if (!last.getDefiningOp() || last.getDefiningOp<SoftmaxInitOp>() ||
        llvm::any_of(last.getUsers(), isReadWithin))
      return false;
    for (Value state : getSources(last, std::not_fn(isState))) {
      if (!isState(state) || state.getDefiningOp<SoftmaxInitOp>())
        continue;
      auto step = state.getDefiningOp<SoftmaxStepOp>();
      if (!last.getParentRegion()->isAncestor(state.getParentRegion()) ||
          (isa<BlockArgument>(state) &&
           state.getParentBlock() == last.getParentBlock()) ||
          (step && !lastStates.insert({step, last}).second))
        return false;
    }
  }
  return llvm::all_of(ops, [&](Operation *op) {
    return !isa<SoftmaxStepOp>(op) || lastStates.contains(op);
  });
}

/// The value that was saved for this one, or else its copy.
Value Freezer::getTruth(Value value) {
  for (Operation *user : value.getUsers())
    if (auto saved = dyn_cast<DetachOp>(user);
        saved && saved.getStandIn() == value)
      return truths.at(saved->getBlock()).lookupOrDefault(saved.getValue());
  for (Operation *op = value.getDefiningOp();; op = op->getParentOp())
    if (auto truth = truths.find(op->getBlock()); truth != truths.end())
      return truth->second.lookup(value);
}

void Freezer::computeEnding(Value state) {
  IRMapping &truth = truths[state.getParentBlock()];
  auto isParts = llvm::find_if(state.getUsers(), llvm::IsaPred<SoftmaxPartsOp>);
  Type column = cast<SoftmaxType>(state.getType()).getColumn();
  Values parts =
      isParts == state.user_end()
          ? join(SoftmaxPartsOp::create(b, column, column, truth.lookup(state))
                     .getResults())
          : Values{getTruth(isParts->getResult(0)),
                   getTruth(isParts->getResult(1))};
  Value isEmpty = b.equal(parts[1], 0.0);

  Value reference = b.detach(b.where(isEmpty, 0.0, parts[0]));
  Value offset =
      b.detach(b.where(isEmpty, -HUGE_VAL,
                       b.emit<arith::NegFOp>(b.emit<math::Log2Op>(parts[1]))));
  endings.try_emplace(state, b, reference, offset,
                      b.f32(llvm::numbers::log2ef));
}

/// A state is now the sum of the weights so far, which ends as 1.
Values Freezer::freeze(Operation *op) {
  Value state = op->getOperand(0), last = lastStates.lookup(op);
  bool isBalanced = balanced.contains(last);
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    Scores scores(b, step.getScores(), step.getScale(), step.getMask());
    Value share = b.detach(endings.at(last).getWeights(b, scores));
    arith::TruncFOp cast = casts.lookup(op);
    // In a merged loop, taking the slope from the cast saves registers.
    bool holdsRounded =
        cast && (isBalanced || (draft.options.sharing != Sharing::None &&
                                step.getWeights().hasOneUse() &&
                                cast.getIn() == step.getWeights()));
    Value held = holdsRounded ? b.convert(scores.hide(b, share),
                                          getElementTypeOrSelf(cast.getType()))
                              : share;
    Value slope = b.times(held, scores.getScaled(b));
    Value weights =
        b.detach(cast && isBalanced ? b.convert(held, b.getF32Type())
                                    : scores.hide(b, share),
                 scores.hide(b, slope));
    return {b.plus(state, b.reduce(Combiner::Sum, weights)),
            b.convert(weights, step.getWeights().getType().getElementType()),
            b.splat(step.getFactor().getType(), 1)};
  }
  if (isa<SoftmaxNormalizeOp>(op)) {
    Value truth = b.detach(getTruth(op->getResult(0))), sum = op->getOperand(1);
    Value mean = isBalanced ? b.detach(divideRows(b, sum, state)) : truth;
    return {b.detach(truth, b.minus(sum, b.times(mean, state)))};
  }
  if (isa<SoftmaxLseOp>(op))
    return {b.detach(getTruth(op->getResult(0)), state)};
  return Values(op->getNumResults(), state);
}

/// A state is now two columns: the maximum and the sum so far.
static Values spellOut(TileBuilder &b, Operation *op) {
  if (isa<SoftmaxRescaleOp>(op))
    return {b.times(op->getOperand(0), op->getOperand(1))};
  Value top = b.detach(b.columns(op->getOperand(0), 0, 1)),
        sum = b.columns(op->getOperand(0), 1, 1);
  if (isa<SoftmaxPartsOp>(op))
    return {top, sum};
  if (isa<SoftmaxNormalizeOp>(op))
    return {divideRows(b, op->getOperand(1), sum)};
  if (isa<SoftmaxLseOp>(op))
    return {b.where(b.equal(sum, 0.0), -HUGE_VAL,
                    b.plus(top, b.emit<math::LogOp>(sum)))};
  auto step = cast<SoftmaxStepOp>(op);
  Scores scores(b, step.getScores(), step.getScale(), step.getMask());
  Value x = scores.getScaled(b);
  Value next = b.detach(
      b.larger(top, b.reduce(Combiner::Max, scores.hide(b, x, -HUGE_VAL))));
  Value reference = b.where(b.equal(next, -HUGE_VAL), 0.0, next);
  Value weights = scores.hide(b, b.emit<math::ExpOp>(b.minus(x, reference)));
  Value factor = b.emit<math::ExpOp>(b.minus(top, reference));
  return {b.sideBySide(next, b.plus(b.times(sum, factor),
                                    b.reduce(Combiner::Sum, weights))),
          b.convert(weights, step.getWeights().getType().getElementType()),
          factor};
}

/// Makes a state the tile that `freeze` or `spellOut` takes.
void Freezer::retypeState(Value state, bool isFrozen) {
  Type column = cast<SoftmaxType>(state.getType()).getColumn();
  if (!state.getDefiningOp<SoftmaxInitOp>())
    return state.setType(
        makeTileType(getSide(column, 0), {isFrozen ? 1 : 2}, b.getF32Type()));
  moveTo(state.getDefiningOp());
  Value empty =
      isFrozen ? b.splat(column, 0)
               : b.sideBySide(b.splat(column, -HUGE_VAL), b.splat(column, 0));
  // The copies that give the true values keep their empty states.
  state.replaceUsesWithIf(empty, [&](OpOperand &use) {
    return llvm::is_contained(ops, use.getOwner()) ||
           llvm::any_of(getReceivingValues(use),
                        [&](Value next) { return states.contains(next); });
  });
}

/// Finds out whether a learned factor needs the step's softmax balanced.
void Freezer::examine(SoftmaxStepOp step, const ValueSet &varying) {
  Operation *factor =
      findLearnedFactor(step->getOperands().drop_front(), varying);
  if (factor && balanced.insert(lastStates[step]).second)
    emitRemark(factor->getLoc(), Cost::Fraction)
        << "the gradient of this factor needs the softmax's result "
           "unrounded, so the backward pass runs its loop once more; in f16 it "
           "need not";
}

void Freezer::prepareToFreeze() {
  ValueSet varying = findVarying(kernel, draft.wanted);
  for (auto [step, rounded] : casts)
    if (getElementTypeOrSelf(rounded.getType()).isBF16())
      examine(cast<SoftmaxStepOp>(step), varying);
  DenseMap<Block *, Operation *> starts;
  for (Value last : lasts) {
    Block *block = last.getParentBlock();
    bool isNew = starts.try_emplace(block, &block->front()).second;
    moveTo(starts[block]);
    if (isNew)
      for (Operation &op : block->without_terminator())
        eraseWrites(b.clone(op, truths[block]));
    b.setLoc(last.getLoc());
    computeEnding(last);
  }
}

void Freezer::run() {
  states.insert_range(llvm::filter_to_vector(listValues(kernel), isState));
  ops = llvm::filter_to_vector(
      listOps(kernel),
      llvm::IsaPred<SoftmaxStepOp, SoftmaxRescaleOp, SoftmaxNormalizeOp,
                    SoftmaxLseOp, SoftmaxPartsOp>);
  kernel.walk([&](SoftmaxStepOp step) { findCasts(step); });
  bool isFrozen = findLastStates();
  if (isFrozen)
    prepareToFreeze();
  for (Value state : states)
    retypeState(state, isFrozen);
  for (Operation *op : ops) {
    moveTo(op);
    op->replaceAllUsesWith(isFrozen ? freeze(op) : spellOut(b, op));
  }
  for (Operation *op : ops)
    op->erase();
}

void gradient::freezeSoftmax(Draft &draft, KernelOp kernel) {
  Freezer(draft, kernel).run();
  // These stores only kept the loaded parts of a softmax alive until now.
  eraseWrites(kernel, [&](Operation *write) {
    return !isTape(write) && llvm::is_contained(draft.saved, getTarget(write));
  });
  tidy(kernel);
}
