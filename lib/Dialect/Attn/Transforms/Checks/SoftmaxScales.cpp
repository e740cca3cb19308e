//===- SoftmaxScales.cpp - Checks the use of softmax weights --------------===//
//
// Weights are exp(score - r), for an r that differs by row and changes with
// every step. A result is defined only if that factor passes through each op
// unchanged, until `normalize` or a ratio removes it.
//
//===----------------------------------------------------------------------===//

#include "SoftmaxScales.h"

#include "attn/Dialect/Attn/IR/Flow.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
/// The factor that a tile has.
struct Scale {
  explicit operator bool() const { return !!state; }

  Value state;
  /// The side of the tile that runs over the softmax's rows.
  unsigned side = 0;
};

class ScaleChecker {
public:
  void check(Block &block);

  bool hasFailed = false;

private:
  void check(Operation *op);
  void checkLoop(ForOp loop);
  void checkArithmetic(Operation *op);
  bool keepsZero(Operation *op);
  bool keepsScale(Operation *op);
  void checkAccumulator(Operation *user, Value tile, Value state);
  void passOn(ValueRange from, ValueRange to);
  void expect(Operation *user, Value tile, Value state);
  void fail(Operation *op, const Twine &message) {
    if (!std::exchange(hasFailed, true))
      emitError(op->getLoc(), message);
  }
  /// Whether `value` can stand beside scaled ones.
  bool fits(Value value) const {
    return scales.contains(value) || isZero.lookup(value) ||
           getConstantNumber(value) == 0;
  }
  bool allFit(ValueRange values) const {
    return llvm::all_of(values, [&](Value value) { return fits(value); });
  }

  DenseMap<Value, Scale> scales;
  /// What is zero for as long as it has no scale.
  DenseMap<Value, bool> isZero;
  bool isQuiet = false;
};
} // namespace

/// The `attn.softmax.init` that a state comes from.
static Value getRoot(Value state) {
  while (true) {
    SmallVector<Value> incoming = getIncomingValues(state);
    auto step = state.getDefiningOp<SoftmaxStepOp>();
    if (!step && incoming.empty())
      return state;
    state = step ? step.getState() : incoming[0];
  }
}

/// The same state, where loops and branches only hand it through.
static Value skipUnchanged(Value state) {
  SmallVector<Value> incoming = getIncomingValues(state);
  if (incoming.empty())
    return state;
  auto isApart = [&](Value source) {
    return !isDefinedIn(source, getOwner(state)) ||
           !isa<SoftmaxType>(source.getType());
  };
  for (Value source : getSources(incoming, isApart))
    if (!isApart(source) && source.getDefiningOp<SoftmaxStepOp>())
      return state;
  return skipUnchanged(incoming[0]);
}

void ScaleChecker::expect(Operation *user, Value tile, Value state) {
  Value scale = scales.lookup(tile).state;
  if (!scale || skipUnchanged(scale) == skipUnchanged(state) ||
      std::exchange(isQuiet, true))
    return;
  emitWarning(user->getLoc(),
              getRoot(scale) == getRoot(state)
                  ? "this uses a sum of softmax weights that a later step did "
                    "not rescale, so it is wrong for more than one block; "
                    "write 'weights, acc = softmax.step(scores, acc)'"
                  : "this mixes one softmax's weights with another softmax, "
                    "whose scale is unrelated; normalize() each with its own");
}

void ScaleChecker::checkAccumulator(Operation *user, Value tile, Value state) {
  if (!fits(tile) || scales.lookup(tile).side != 0)
    fail(user, "an accumulator of a softmax must start at zero, and hold only "
               "terms that have its row's weights as a factor; add anything "
               "else after normalize(), or give it a step of its own");
  expect(user, tile, state);
}

/// Tiles that go along with their state stay scaled to it.
void ScaleChecker::passOn(ValueRange from, ValueRange to) {
  for (auto [tile, next] : llvm::zip(from, to))
    if (Scale scale = scales.lookup(tile)) {
      size_t state = llvm::find(from, scale.state) - from.begin();
      scales[next] = {state < from.size() ? to[state] : scale.state,
                      scale.side};
    }
}

void ScaleChecker::checkLoop(ForOp loop) {
  passOn(loop.getInits(), loop.getCarried());
  for (auto [init, carried] : llvm::zip(loop.getInits(), loop.getCarried()))
    isZero[carried] |= fits(init);
  // The first round finds what the second is handed.
  for (int round = 0; round < 2; ++round) {
    check(*loop.getBody());
    passOn(loop.getYielded(),
           round == 0 ? ValueRange(loop.getCarried()) : loop.getResults());
    for (auto [next, carried] : llvm::zip(loop.getYielded(), loop.getCarried()))
      isZero[carried] &= fits(next);
  }
}

/// Whether `op`, which has no scaled operand, gives zero.
bool ScaleChecker::keepsZero(Operation *op) {
  if (isa<arith::MulFOp, DotOp>(op))
    return llvm::any_of(op->getOperands(), [&](Value x) { return fits(x); });
  if (isa<arith::AddFOp, arith::SubFOp, arith::SelectOp, ConcatOp>(op))
    return allFit(op->getOperands().take_back(2));
  return isa<arith::DivFOp, arith::NegFOp, arith::ExtFOp, arith::TruncFOp,
             BroadcastOp, TransposeOp, SliceOp, PermuteOp, ReduceOp>(op) &&
         fits(op->getOperand(0));
}

/// Whether multiplying the scaled operands of `op` by a positive number does
/// the same to its result.
bool ScaleChecker::keepsScale(Operation *op) {
  Scale first = scales.lookup(op->getOperand(0));
  if (isa<arith::AddFOp, arith::SubFOp, arith::MaximumFOp, arith::MinimumFOp,
          arith::CmpFOp, ConcatOp>(op))
    return allFit(op->getOperands());
  if (auto select = dyn_cast<arith::SelectOp>(op)) {
    // A stand-in for an empty row's sum, as in `where(sum == 0, 1, sum)`.
    auto test =
        getUnrepeated(select.getCondition()).getDefiningOp<arith::CmpFOp>();
    return allFit(op->getOperands().drop_front()) ||
           (test && getConstantNumber(test.getRhs()) == 0 &&
            scales.contains(test.getLhs()) &&
            llvm::is_contained(op->getOperands(), test.getLhs()));
  }
  if (isa<arith::MulFOp, DotOp>(op)) {
    Scale second = scales.lookup(op->getOperand(1));
    return !(first && second) &&
           (!isa<DotOp>(op) || (first ? first.side == 0 : second.side == 1));
  }
  if (isa<ReduceOp, ScanOp>(op))
    return first.side == 0 &&
           op->getAttrOfType<CombinerAttr>("combiner").getValue() !=
               Combiner::Product;
  if (isa<SliceOp, PermuteOp, PickOp>(op))
    return first.side == 0;
  return first &&
         isa<arith::DivFOp, arith::NegFOp, arith::ExtFOp, arith::TruncFOp,
             math::AbsFOp, BroadcastOp, TransposeOp>(op);
}

void ScaleChecker::checkArithmetic(Operation *op) {
  Value result = op->getResult(0);
  auto scaled = llvm::filter_to_vector(
      op->getOperands(), [&](Value value) { return scales.contains(value); });
  if (scaled.empty()) {
    isZero[result] = isReal(result) && keepsZero(op);
    return;
  }
  if (auto detach = dyn_cast<DetachOp>(op); detach && !detach.getStandIn())
    return fail(op, "stop_gradient() cannot take softmax weights or a sum of "
                    "them, whose scale the compiler picks; apply it to the "
                    "scores, or after normalize()");
  Scale scale = scales[scaled[0]];
  if (!keepsScale(op) || llvm::any_of(scaled, [&](Value operand) {
        return scales[operand].side != scale.side;
      }))
    return fail(op, "this is not linear in one row's softmax weights, so it "
                    "would depend on their scale, which the compiler picks; "
                    "for true weights, use exp(scores - softmax.lse()) in a "
                    "second loop. A sum of them must start at zero");
  for (Value operand : scaled)
    expect(op, operand, scale.state);
  // The scale cancels in a ratio and in a comparison.
  if (!isa<arith::CmpFOp>(op) &&
      !(isa<arith::DivFOp>(op) && scaled.size() == 2))
    scales[result] = {scale.state, scale.side ^ isa<TransposeOp>(op)};
}

void ScaleChecker::check(Operation *op) {
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    if (scales.contains(step.getScores()))
      checkArithmetic(op);
    scales[step.getWeights()] = {step.getNext()};
  } else if (auto rescale = dyn_cast<SoftmaxRescaleOp>(op)) {
    if (auto step = rescale.getFactor().getDefiningOp<SoftmaxStepOp>()) {
      checkAccumulator(op, rescale.getSource(), step.getState());
      scales[rescale] = {step.getNext()};
    }
  } else if (auto normalize = dyn_cast<SoftmaxNormalizeOp>(op)) {
    checkAccumulator(op, normalize.getSource(), normalize.getState());
  } else if (op->getNumRegions() > 0) {
    if (auto loop = dyn_cast<ForOp>(op))
      checkLoop(loop);
    else
      for (Region &region : op->getRegions())
        for (Block &block : region) {
          check(block);
          passOn(block.getTerminator()->getOperands(), op->getResults());
        }
    for (Value result : op->getResults()) {
      isZero[result] = allFit(getIncomingValues(result));
      if (!isZero[result] && scales.contains(result))
        fail(op, "a variable that holds softmax weights, or a sum of them, on "
                 "one way through this must hold those or zeros on the other");
    }
  } else if (auto store = dyn_cast<StoreOp>(op)) {
    if (scales.contains(store.getValue()) && !std::exchange(isQuiet, true))
      emitWarning(op->getLoc(),
                  "this stores softmax weights, or a sum of them, whose scale "
                  "the compiler picks; use normalize() first");
  } else if (op->getNumResults() == 1) {
    checkArithmetic(op);
  }
}

void ScaleChecker::check(Block &block) {
  for (Operation &op : block.without_terminator())
    check(&op);
}

LogicalResult attn::checkSoftmaxScales(KernelOp kernel) {
  ScaleChecker checker;
  if (containsOp<SoftmaxStepOp>(kernel))
    checker.check(*kernel.getBody());
  return failure(checker.hasFailed);
}
