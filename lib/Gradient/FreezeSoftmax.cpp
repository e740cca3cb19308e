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
// A row of the scores' gradient sums to 0, but for the rounding of n. The
// gradient of a learned factor multiplies that rest by the scores themselves,
// and adds it up. So there n is acc / total, from the very weights of the
// slope.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

using llvm::numbers::log2e;

/// Beyond this reference, folding it into one offset would round the weights
/// too much.
constexpr double kLargestFoldedReference = 512;

namespace {
/// A weight is 2 ^ ((score - reference) * log2e + offset).
struct Form {
  Value reference, offset;
};

/// What a softmax ends with, as the columns that its weights are made from.
struct Ending {
  /// The folded form has a reference of 0, unless that of its row is large.
  Form exact, folded;
  Value hasLarge;
};

/// Scores as `mask ? x * scale : -inf`. The mask and the scale may be null.
struct Scores {
  Scores(TileBuilder &b, SoftmaxStepOp step);

  Value getScaled(TileBuilder &b) const {
    return scale ? b.times(x, scale) : x;
  }
  Value hide(TileBuilder &b, Value y, double fill = 0) const {
    return mask ? b.where(mask, y, fill) : y;
  }

  Value x, scale, mask;
};

class Freezer {
public:
  Freezer(KernelOp kernel, const Gradients &wanted, bool holdsRounded)
      : kernel(kernel), wanted(wanted), holdsRounded(holdsRounded),
        b(kernel.getLoc(), kernel) {}

  /// False if some state is read before its last step or in a nested block, or
  /// has no single last step.
  bool findEndings();
  void freeze();
  void spellOut();

private:
  void moveTo(Operation *op) {
    b.setInsertionPoint(op);
    b.setLoc(op->getLoc());
  }
  Value getTruth(Value value);
  void examine(SoftmaxStepOp step, const ValueSet &varying);
  void computeEnding(Value state);
  Value getWeights(const Scores &scores, const Ending &ending);
  void freeze(Operation *op);
  void spellOut(Operation *op);
  /// Lets `rewrite` replace each softmax op, once the states are tiles of so
  /// many columns.
  void replaceStates(int64_t cols, function_ref<Value(Type)> makeEmpty,
                     function_ref<void(Operation *)> rewrite);

  KernelOp kernel;
  const Gradients &wanted;
  bool holdsRounded;
  TileBuilder b;
  /// Those of the kernel as it came, in order.
  SmallVector<Operation *> ops;
  Values states;
  /// From each step to the last state of its softmax.
  llvm::MapVector<Operation *, Value> lastStates;
  DenseMap<Value, Ending> endings;
  /// For each step, the type of 16 bits to which its weights are cast, and
  /// whether that is all that happens to them.
  DenseMap<Operation *, std::pair<Type, bool>> casts;
  /// The last states of the softmaxes whose n is computed again, and the ops
  /// that normalise by those.
  DenseSet<Value> balanced;
  DenseSet<Operation *> balancing;
  /// For each block in which a softmax ends, a copy that runs first and gives
  /// the true values.
  DenseMap<Block *, IRMapping> truths;
};
} // namespace

static bool isState(Value value) { return isa<SoftmaxType>(value.getType()); }

Scores::Scores(TileBuilder &b, SoftmaxStepOp step)
    : x(step.getScores()), scale(step.getScale()), mask(step.getMask()) {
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

bool Freezer::findEndings() {
  states = llvm::filter_to_vector<6>(listValues(kernel), isState);
  ValueSet read;
  kernel.walk([&](Operation *op) {
    if (isa<SoftmaxStepOp, SoftmaxRescaleOp, SoftmaxNormalizeOp, SoftmaxLseOp,
            SoftmaxPartsOp>(op))
      ops.push_back(op);
    if (isa<SoftmaxNormalizeOp, SoftmaxLseOp, SoftmaxPartsOp>(op))
      read.insert(op->getOperand(0));
  });
  for (Value last : read) {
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
  Value isLarge =
      b.above(b.emit<math::AbsFOp>(reference), kLargestFoldedReference);
  endings[state] = {
      {reference, offset},
      {b.where(isLarge, reference, 0.0),
       b.where(isLarge, offset, b.minus(offset, b.times(reference, log2e)))},
      AnywhereOp::create(b, isLarge)};
}

/// Each score's share of its row, before the mask.
Value Freezer::getWeights(const Scores &scores, const Ending &ending) {
  auto getLessReference = [&](Form form) {
    Value x = scores.getScaled(b);
    // The forward pass took its reference from the rounded product.
    if (auto product = x.getDefiningOp<arith::MulFOp>())
      product->setAttr(kRoundedAttribute, b.getUnitAttr());
    return b.minus(x, form.reference);
  };
  if (!scores.scale)
    return b.emit<math::Exp2Op>(b.plus(
        b.times(getLessReference(ending.exact), log2e), ending.exact.offset));

  // The usual path only jumps over a branch, and shares all that follows.
  Value factor = b.times(b.where(ending.hasLarge, 1.0, scores.scale), log2e);
  Values x = b.choose(
      ending.hasLarge, [&] { return Values{getLessReference(ending.folded)}; },
      [&] { return Values{scores.x}; });
  return b.emit<math::Exp2Op>(
      b.plus(b.times(x[0], factor), ending.folded.offset));
}

/// A state is now the sum of the weights so far, which ends as 1.
void Freezer::freeze(Operation *op) {
  Value state = op->getOperand(0);
  Values results;
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    Scores scores(b, step);
    Value share = b.detach(getWeights(scores, endings.at(lastStates[op])));
    auto [narrow, isOnlyCast] = casts.lookup(op);
    bool isBalanced = balanced.contains(lastStates[op]);
    Value held = narrow && (isBalanced || (isOnlyCast && holdsRounded))
                     ? b.convert(scores.hide(b, share), narrow)
                     : share;
    Value slope = b.times(held, scores.getScaled(b));
    Value weights =
        b.detach(narrow && isBalanced ? b.convert(held, b.getF32Type())
                                      : scores.hide(b, share),
                 scores.hide(b, slope));
    results = {b.plus(state, b.reduce(Combiner::Sum, weights)),
               b.convert(weights, step.getWeights().getType().getElementType()),
               b.splat(step.getFactor().getType(), 1)};
  } else if (auto normalize = dyn_cast<SoftmaxNormalizeOp>(op)) {
    Value truth = b.detach(getTruth(op->getResult(0)));
    Value sum = op->getOperand(1), mean = truth;
    if (balancing.contains(op))
      mean = b.detach(
          b.times(sum, b.where(b.equal(state, 0.0), 0.0, b.over(1.0, state))));
    results = {b.detach(truth, b.minus(sum, b.times(mean, state)))};
  } else if (isa<SoftmaxLseOp>(op)) {
    results = {b.detach(getTruth(op->getResult(0)), state)};
  } else {
    results.assign(op->getNumResults(), state);
  }
  op->replaceAllUsesWith(results);
}

/// A state is now two columns: the maximum and the sum so far.
void Freezer::spellOut(Operation *op) {
  if (isa<SoftmaxRescaleOp>(op))
    return op->replaceAllUsesWith(
        ValueRange(b.times(op->getOperand(0), op->getOperand(1))));
  Value top = b.detach(b.columns(op->getOperand(0), 0, 1)),
        sum = b.columns(op->getOperand(0), 1, 1);
  Values results{top, sum};
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    Scores scores(b, step);
    Value x = scores.getScaled(b);
    Value next = b.detach(
        b.larger(top, b.reduce(Combiner::Max, scores.hide(b, x, -HUGE_VAL))));
    Value reference = b.where(b.equal(next, -HUGE_VAL), 0.0, next);
    Value weights =
        scores.hide(b, b.emit<math::ExpOp>(b.minus(x, reference)), 0);
    Value factor = b.emit<math::ExpOp>(b.minus(top, reference));
    results = {b.sideBySide(next, b.plus(b.times(sum, factor),
                                         b.reduce(Combiner::Sum, weights))),
               b.convert(weights, step.getWeights().getType().getElementType()),
               factor};
  } else if (isa<SoftmaxNormalizeOp>(op)) {
    results = {b.times(op->getOperand(1),
                       b.where(b.equal(sum, 0.0), 0.0, b.over(1.0, sum)))};
  } else if (isa<SoftmaxLseOp>(op)) {
    results = {b.where(b.equal(sum, 0.0), -HUGE_VAL,
                       b.plus(top, b.emit<math::LogOp>(sum)))};
  }
  op->replaceAllUsesWith(results);
}

void Freezer::replaceStates(int64_t cols, function_ref<Value(Type)> makeEmpty,
                            function_ref<void(Operation *)> rewrite) {
  DenseSet<Value> own(states.begin(), states.end());
  for (Value state : states) {
    Type column = cast<SoftmaxType>(state.getType()).getColumn();
    if (!state.getDefiningOp<SoftmaxInitOp>()) {
      state.setType(makeTileType(getSide(column, 0), {cols}, b.getF32Type()));
      continue;
    }
    // The copies that give the true values keep their empty states.
    moveTo(state.getDefiningOp());
    state.replaceUsesWithIf(makeEmpty(column), [&](OpOperand &use) {
      return llvm::is_contained(ops, use.getOwner()) ||
             llvm::any_of(getReceivingValues(use),
                          [&](Value next) { return own.contains(next); });
    });
  }
  for (Operation *op : ops) {
    moveTo(op);
    rewrite(op);
  }
  for (Operation *op : ops)
    op->erase();
}

/// Weights may pass through these on the way to their cast.
static bool keepsWeights(Operation *op) {
  return isa<arith::SelectOp, arith::MulFOp>(op);
}

void Freezer::examine(SoftmaxStepOp step, const ValueSet &varying) {
  for (Operation *user : getUsersThrough(step.getWeights(), keepsWeights))
    if (auto cast = dyn_cast<arith::TruncFOp>(user);
        cast && !isEightBit(cast.getType()))
      casts[step] = {getElementTypeOrSelf(cast.getType()),
                     step.getWeights().hasOneUse() &&
                         cast.getIn() == step.getWeights()};
  if (!casts.contains(step))
    return;
  // A factor for each key has a gradient like the key's own.
  StringAttr keys = getSide(step.getScores().getType(), 1).axis;
  auto isLearned = [&](Value factor) {
    factor = getUnrepeated(factor);
    return varying.contains(factor) && !isMatrix(factor.getType()) &&
           !hasAxis(factor.getType(), keys) &&
           llvm::any_of(getSources(factor), [&](Value source) {
             return source.getDefiningOp<LoadOp>() &&
                    varying.contains(source) && !isMatrix(source.getType());
           });
  };
  for (Value source : getSources(step->getOperands().drop_front()))
    if (Operation *op = source.getDefiningOp();
        isa_and_nonnull<arith::MulFOp, arith::DivFOp>(op) &&
        isMatrix(source.getType()) &&
        llvm::any_of(op->getOperands(), isLearned) &&
        balanced.insert(lastStates[step]).second)
      emitRemark(op->getLoc(), Cost::Fraction)
          << "the gradient of this factor needs the softmax's result "
             "unrounded, so the backward pass runs its loop once more";
}

void Freezer::freeze() {
  ValueSet varying = findVarying(kernel, wanted);
  for (Operation *step : llvm::make_first_range(lastStates))
    examine(cast<SoftmaxStepOp>(step), varying);
  for (Operation *op : ops)
    if (balanced.contains(op->getOperand(0)))
      balancing.insert(op);
  ValueSet lasts;
  for (Operation *op : ops)
    if (!isa<SoftmaxStepOp, SoftmaxRescaleOp>(op))
      lasts.insert(op->getOperand(0));
  DenseMap<Block *, Operation *> starts;
  for (Value last : lasts) {
    Block *block = last.getParentBlock();
    bool isNew = starts.try_emplace(block, &block->front()).second;
    moveTo(starts[block]);
    for (Operation &op :
         llvm::make_range(starts[block]->getIterator(),
                          block->getTerminator()->getIterator()))
      if (isNew && !isWrite(&op))
        eraseWrites(b.clone(op, truths[block]));
    b.setLoc(last.getLoc());
    computeEnding(last);
  }
  replaceStates(
      1, [&](Type column) { return b.splat(column, 0); },
      [&](Operation *op) { freeze(op); });
}

void Freezer::spellOut() {
  replaceStates(
      2,
      [&](Type column) {
        return b.sideBySide(b.splat(column, -HUGE_VAL), b.splat(column, 0));
      },
      [&](Operation *op) { spellOut(op); });
}

void gradient::freezeSoftmax(KernelOp kernel, const Gradients &wanted,
                             bool holdsRounded) {
  kernel.walk([&](SoftmaxStepOp step) {
    for (Operation *user : getUsersThrough(step.getWeights(), keepsWeights))
      if (isa<arith::TruncFOp>(user) &&
          isEightBit(user->getResult(0).getType()))
        user->setAttr(kUnroundedAttribute, UnitAttr::get(user->getContext()));
  });
  Freezer freezer(kernel, wanted, holdsRounded);
  freezer.findEndings() ? freezer.freeze() : freezer.spellOut();
}
