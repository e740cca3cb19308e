//===- FalseMask.cpp - Runs a loop's body on a false mask -----------------===//
//
// Zero times anything is zero here, and -inf plus anything is -inf: the manual
// lets a NaN that is masked go either way.
//
//===----------------------------------------------------------------------===//

#include "SkipBlocks.h"

#include "attn/Dialect/Attn/Transforms/Utils.h"

using namespace mlir;
using namespace mlir::attn;

/// Whether `x` is computed as the transpose of `y`, as a mask is that a scan
/// down the columns needs too.
static bool isMirror(Value x, Value y, int depth = 6) {
  std::tie(x, y) = std::pair(getUnrepeated(x), getUnrepeated(y));
  Operation *first = x.getDefiningOp(), *second = y.getDefiningOp();
  if (!isTile(x.getType()) || !isTile(y.getType()) || !first || !second)
    return x == y && !isTile(x.getType());
  if (getConstantNumber(x))
    return std::abs(*getConstantNumber(x)) <= INT32_MAX &&
           getConstantNumber(x) == getConstantNumber(y);
  if (first->getName() != second->getName() ||
      first->getAttrDictionary() != second->getAttrDictionary() ||
      x.getType() != getTransposedType(y.getType()))
    return false;
  if (isa<IotaOp>(first))
    return first->getOperand(0) == second->getOperand(0);
  return depth > 0 && first->hasTrait<OpTrait::Elementwise>() &&
         llvm::equal(
             first->getOperands(), second->getOperands(),
             [&](Value a, Value b) { return isMirror(a, b, depth - 1); });
}

namespace {
/// Runs a loop's body on what follows from one mask being false everywhere.
class FalseMask {
public:
  FalseMask(Operation *loop, Value mask, bool truth = false) : loop(loop) {
    numbers[mask] = truth;
    for (Operation *op : listOps(loop))
      if (isa<arith::CmpIOp>(op) && isMirror(op->getResult(0), mask))
        numbers[op->getResult(0)] = truth;
      else if (op != loop && op->getNumResults() > 0 &&
               op->getResult(0) != mask)
        visit(op);
  }

  Value simplify(Value value) const { return aliases.lookup_or(value, value); }

  std::optional<double> getNumber(Value value) const {
    auto found = numbers.find(simplify(value));
    return found == numbers.end() ? getConstantNumber(simplify(value))
                                  : found->second;
  }

  Values positives;

private:
  void alias(Value value, Value same) { aliases[value] = simplify(same); }
  void visit(Operation *op);
  void visitBinary(Operation *op);
  void choose(Value result, std::optional<double> condition, Value first,
              Value second);
  bool assumePositive(Value factor);

  Operation *loop;
  DenseMap<Value, double> numbers;
  DenseMap<Value, Value> aliases;
};
} // namespace

bool FalseMask::assumePositive(Value factor) {
  if (std::optional<double> number = getNumber(factor))
    return *number > 0;
  factor = getUnrepeated(factor);
  if (isTile(factor.getType()) || isDefinedIn(factor, loop))
    return false;
  positives.push_back(factor);
  return true;
}

void FalseMask::choose(Value result, std::optional<double> condition,
                       Value first, Value second) {
  if (condition)
    alias(result, *condition != 0 ? first : second);
  else if (simplify(first) == simplify(second) ||
           (getNumber(first) && getNumber(first) == getNumber(second)))
    alias(result, second);
}

/// Whether `op` gives `number` everywhere, if its operand is that everywhere.
static bool keepsNumber(Operation *op, double number) {
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return number == 0 || number == getIdentity(reduce.getCombiner());
  if (auto cast = dyn_cast<arith::TruncFOp>(op))
    return number == 0 || (number == -INFINITY && !isEightBit(cast.getType()));
  return isa<BroadcastOp, TransposeOp, SliceOp, arith::ExtFOp>(op) ||
         (number == 0 && isa<arith::UIToFPOp, arith::NegFOp, math::AbsFOp,
                             math::FloorOp, ScanOp, PermuteOp, AnyOp>(op));
}

void FalseMask::visit(Operation *op) {
  Value result = op->getResult(0);
  std::optional<double> first =
      op->getNumOperands() ? getNumber(op->getOperand(0)) : std::nullopt;
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    if ((step.getMask() && getNumber(step.getMask()) == 0) ||
        (getNumber(step.getScores()) == -INFINITY &&
         (!step.getScale() || assumePositive(step.getScale())))) {
      alias(step.getNext(), step.getState());
      numbers[step.getWeights()] = 0;
      numbers[step.getFactor()] = 1;
    }
  } else if (auto dot = dyn_cast<DotOp>(op)) {
    if (first != 0 && getNumber(dot.getRhs()) != 0)
      return;
    if (dot.getAcc())
      alias(result, dot.getAcc());
    else
      numbers[result] = 0;
  } else if (isa<arith::SelectOp>(op)) {
    choose(result, first, op->getOperand(1), op->getOperand(2));
  } else if (isa<scf::IfOp>(op)) {
    for (Value each : op->getResults()) {
      SmallVector<Value> choices = getIncomingValues(each);
      choose(each, first, choices[0], choices[1]);
    }
  } else if (isa<scf::ForOp, SweepOp>(op)) {
    Block &body = op->getRegions().back().front();
    unsigned count = op->getNumResults();
    for (auto [each, init, carried, next] :
         llvm::zip(op->getResults(), op->getOperands().take_back(count),
                   body.getArguments().take_back(count),
                   body.getTerminator()->getOperands()))
      if (simplify(next) == carried)
        alias(each, init);
  } else if (auto test = dyn_cast<arith::CmpFOp>(op)) {
    // Whatever stands in for a maximum of -inf, it only scales zeros.
    if (op->hasAttr(kGuardAttribute))
      numbers[result] = test.getPredicate() != arith::CmpFPredicate::OEQ;
    else if (llvm::is_contained(
                 {arith::CmpFPredicate::OGT, arith::CmpFPredicate::OLT},
                 test.getPredicate()) &&
             simplify(test.getLhs()) == simplify(test.getRhs()))
      numbers[result] = 0;
  } else if (auto negation = dyn_cast<arith::CmpIOp>(op);
             negation && first == 0 &&
             negation.getPredicate() == arith::CmpIPredicate::ult) {
    if (getNumber(negation.getRhs()).value_or(0) != 0)
      numbers[result] = 1;
  } else if (isa<PutOp>(op) && first == 0) {
    numbers[result] = 0;
  } else if (op->getNumOperands() == 2 && op->getNumRegions() == 0) {
    visitBinary(op);
  } else if (first && keepsNumber(op, *first)) {
    numbers[result] = *first;
  } else if (first && (std::isinf(*first) || first == 0) &&
             isa<math::ExpOp, math::Exp2Op>(op)) {
    numbers[result] = std::exp(*first);
  }
}

void FalseMask::visitBinary(Operation *op) {
  std::optional<double> identity;
  if (isa<arith::AddFOp, arith::SubFOp, arith::AddIOp, arith::OrIOp>(op))
    identity = 0;
  else if (isa<arith::MulFOp, SoftmaxRescaleOp>(op))
    identity = 1;
  else if (isa<arith::MaximumFOp, arith::MinimumFOp>(op))
    identity = isa<arith::MaximumFOp>(op) ? -INFINITY : INFINITY;
  Value result = op->getResult(0);
  // So nothing is rescaled where a running maximum stays as it is.
  if (isa<arith::SubFOp, arith::DivFOp>(op) &&
      simplify(op->getOperand(0)) == simplify(op->getOperand(1))) {
    numbers[result] = isa<arith::DivFOp>(op);
    return;
  }
  bool scales = isa<arith::MulFOp, arith::DivFOp>(op);
  for (unsigned i : {0, 1}) {
    Value other = op->getOperand(1 - i);
    std::optional<double> number = getNumber(op->getOperand(i));
    bool commutes = op->hasTrait<OpTrait::IsCommutative>();
    if (!number)
      continue;
    if (number == identity && (i == 1 || commutes))
      alias(result, other);
    else if (getNumber(other) && isa<arith::MulFOp>(op))
      numbers[result] = *number * *getNumber(other);
    else if (getNumber(other) == number &&
             isa<arith::MaximumFOp, arith::MinimumFOp>(op))
      numbers[result] = *number;
    else if (i == 1 && !commutes)
      continue;
    else if (number == 0
                 ? isa<arith::AndIOp>(op) || (scales && getNumber(other) != 0)
                 : number == -INFINITY &&
                       (isa<arith::AddFOp, arith::SubFOp>(op)
                            ? getNumber(other) != -INFINITY || commutes
                            : scales && assumePositive(other)))
      numbers[result] = *number;
  }
}

bool attn::isZeroWhere(Operation *loop, Value mask, bool truth, Value value) {
  FalseMask hidden(loop, mask, truth);
  return hidden.getNumber(value) == 0 && hidden.positives.empty();
}

std::optional<Values> attn::proveHiddenBlocksIdle(scf::ForOp loop, Value mask) {
  FalseMask empty(loop, mask);
  auto isHarmless = [&](Operation *op) {
    if (auto store = dyn_cast<StoreOp>(op); store && store.getSparse())
      return std::isnan(empty.getNumber(store.getValue()).value_or(0));
    bool ignoresZeros =
        isAdding(op) || (isa<StoreOp>(op) && cast<StoreOp>(op).getOntoZeros());
    return ignoresZeros
               ? empty.getNumber(op->getOperand(0)) == 0
               : isa<QueueOp, SkipOp, SweepOp, scf::IfOp, scf::ForOp>(op) ||
                     isMemoryEffectFree(op);
  };
  if (!llvm::all_of(listOps(loop), isHarmless))
    return std::nullopt;
  for (auto [next, carried] :
       llvm::zip(loop.getYieldedValues(), loop.getRegionIterArgs()))
    if (empty.simplify(next) != carried)
      return std::nullopt;
  return empty.positives;
}
