//===- SkipBlocks.cpp - Derives empty and full blocks from masks ----------===//
//
//   for %j in 0 to %n {                  sweep 0 to %n classify (%lo, %hi) {
//     %m = %cols <= %rows                  yield lowest col <= highest row,
//     ... select %m, %x, 0 ...      =>           highest col <= lowest row
//   }                                    } do (%j, %full) {
//                                          ... select (%m | %full), %x, 0 ...
//                                        }
//
//===----------------------------------------------------------------------===//

#include "Intervals.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Attn/Transforms/Closing.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

#include "mlir/Transforms/LoopInvariantCodeMotionUtils.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::attn {
#define GEN_PASS_DEF_SKIPBLOCKSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

namespace {
/// Runs a loop's body on what follows from one mask being false everywhere.
class FalseMask {
public:
  FalseMask(scf::ForOp loop, Value mask) {
    numbers[mask] = 0;
    for (Operation &op : loop.getBody()->without_terminator())
      if (op.getNumResults() > 0 && op.getResult(0) != mask)
        visit(&op);
  }

  Value simplify(Value value) const { return aliases.lookup_or(value, value); }

  std::optional<double> getNumber(Value value) const {
    auto found = numbers.find(simplify(value));
    return found == numbers.end() ? getConstantNumber(simplify(value))
                                  : found->second;
  }

private:
  void alias(Value value, Value same) { aliases[value] = simplify(same); }
  void visit(Operation *op);
  void visitBinary(Operation *op);

  DenseMap<Value, double> numbers;
  DenseMap<Value, Value> aliases;
};
} // namespace

void FalseMask::visit(Operation *op) {
  Value result = op->getResult(0);
  std::optional<double> first =
      op->getNumOperands() ? getNumber(op->getOperand(0)) : std::nullopt;
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    if ((step.getMask() && getNumber(step.getMask()) == 0) ||
        (!step.getScale() && getNumber(step.getScores()) == -INFINITY)) {
      alias(step.getNext(), step.getState());
      numbers[step.getWeights()] = 0;
      numbers[step.getFactor()] = 1;
    }
  } else if (auto dot = dyn_cast<DotOp>(op)) {
    // The contract lets a NaN that is masked but in range go either way.
    if (first != 0 && getNumber(dot.getRhs()) != 0)
      return;
    if (dot.getAcc())
      alias(result, dot.getAcc());
    else
      numbers[result] = 0;
  } else if (isa<arith::SelectOp>(op)) {
    if (first)
      alias(result, op->getOperand(*first != 0 ? 1 : 2));
    else if (getNumber(op->getOperand(1)) &&
             getNumber(op->getOperand(1)) == getNumber(op->getOperand(2)))
      alias(result, op->getOperand(2));
  } else if (op->getNumOperands() == 2) {
    visitBinary(op);
  } else if (first &&
             isa<BroadcastOp, TransposeOp, SliceOp, arith::ExtFOp>(op)) {
    numbers[result] = *first;
  } else if (first == 0 &&
             isa<arith::TruncFOp, arith::UIToFPOp, ReduceOp, ScanOp>(op)) {
    numbers[result] = 0;
  } else if (first && std::isinf(*first) &&
             isa<math::ExpOp, math::Exp2Op>(op)) {
    numbers[result] = std::exp(*first);
  } else if (auto reduce = dyn_cast<ReduceOp>(op);
             reduce && first == getIdentity(reduce.getCombiner())) {
    numbers[result] = *first;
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
  for (unsigned i : {0, 1}) {
    std::optional<double> number = getNumber(op->getOperand(i));
    std::optional<double> other = getNumber(op->getOperand(1 - i));
    if (number && number == identity &&
        (i == 1 || op->hasTrait<OpTrait::IsCommutative>()))
      alias(op->getResult(0), op->getOperand(1 - i));
    else if (number == 0 && isa<arith::AndIOp>(op))
      numbers[op->getResult(0)] = 0;
    else if (number && other && isa<arith::MulFOp>(op))
      numbers[op->getResult(0)] = *number * *other;
    // A scale that is not finite spoils the visible blocks too.
    else if (auto scale = op->getOperand(1 - i).getDefiningOp<BroadcastOp>();
             number == 0 && isa<arith::MulFOp>(op) && scale &&
             !isTile(scale.getSource().getType()))
      numbers[op->getResult(0)] = 0;
  }
}

static bool changesNothingWithout(scf::ForOp loop, Value mask) {
  FalseMask empty(loop, mask);
  auto hasNoEffect = [&](Operation &op) {
    auto store = dyn_cast<StoreOp>(op);
    bool adds = isa<ScatterOp>(op) || (store && store.getAdds());
    return adds ? empty.getNumber(op.getOperand(0)) == 0
                : isa<QueueOp>(op) || isMemoryEffectFree(&op);
  };
  return llvm::all_of(*loop.getBody(), hasNoEffect) &&
         llvm::all_of(
             llvm::zip(loop.getYieldedValues(), loop.getRegionIterArgs()),
             [&](auto pair) {
               return empty.simplify(std::get<0>(pair)) == std::get<1>(pair);
             });
}

/// Collects the uses of the terms whose conjunction is the mask in `use`.
static void collectTerms(OpOperand &use, scf::ForOp loop,
                         llvm::SetVector<OpOperand *> &terms) {
  auto conjunction = use.get().getDefiningOp<arith::AndIOp>();
  if (!conjunction || loop.isDefinedOutsideOfLoop(conjunction)) {
    terms.insert(&use);
    return;
  }
  for (OpOperand &operand : conjunction->getOpOperands())
    if (!terms.contains(&operand))
      collectTerms(operand, loop, terms);
}

static llvm::SetVector<OpOperand *> findMaskTerms(scf::ForOp loop) {
  llvm::SetVector<OpOperand *> terms;
  for (Operation &op : *loop.getBody()) {
    if (auto step = dyn_cast<SoftmaxStepOp>(op); step && step.getMask())
      collectTerms(*step.getMaskMutable().begin(), loop, terms);
    auto select = dyn_cast<arith::SelectOp>(op);
    if (select && isTile(select.getCondition().getType()) &&
        isa<FloatType>(getElementTypeOrSelf(select.getType())) &&
        getConstantNumber(select.getFalseValue()))
      collectTerms(select.getConditionMutable(), loop, terms);
  }
  return terms;
}

/// Whether `value` depends on memory that `loop` reads.
static bool readsMemoryIn(scf::ForOp loop, Value value) {
  ValueSet sources = getSources(
      value, [&](Value source) { return !isDefinedIn(source, loop); });
  return llvm::any_of(sources, [&](Value source) {
    return isDefinedIn(source, loop) &&
           isa_and_nonnull<LoadOp, GatherOp>(source.getDefiningOp());
  });
}

/// Fills `sweep`'s classifier, and returns the terms that hold in a full block.
static SmallVector<OpOperand *> buildClassifier(ScalarBuilder &b, SweepOp sweep,
                                                scf::ForOp loop) {
  llvm::SetVector<OpOperand *> terms;
  if (Schedule::of(loop).skip)
    terms = findMaskTerms(loop);
  Block *block =
      b.createBlock(&sweep.getClassify(), {}, {b.getI32Type(), b.getI32Type()},
                    {b.getLoc(), b.getLoc()});
  auto readsMemory = [&](OpOperand *term) {
    return readsMemoryIn(loop, term->get());
  };
  bool isPerBlock = llvm::any_of(terms, readsMemory);
  IntervalEvaluator evaluator(
      b, loop, {block->getArgument(0), block->getArgument(isPerBlock ? 0 : 1)});

  SmallVector<OpOperand *> folded;
  Value visible = b.i1(true), full = b.i1(true);
  // Memory is read last, and only for blocks that are still in question.
  SmallVector<OpOperand *> inOrder =
      llvm::filter_to_vector(terms, std::not_fn(readsMemory));
  llvm::append_range(inOrder, llvm::make_filter_range(terms, readsMemory));
  for (OpOperand *term : inOrder) {
    Value mask = term->get();
    b.setLoc(mask.getLoc());
    evaluator.isNeeded = visible;
    Interval interval = evaluator.evaluate(mask);
    auto repeated = mask.getDefiningOp<BroadcastOp>();
    bool isTail = isa_and_nonnull<ExistsOp>(
        (repeated ? repeated.getSource() : mask).getDefiningOp());
    if (!interval) {
      emitRemark(
          mask.getLoc(),
          "this mask is computed for every block, and skips none: it "
          "cannot be bounded "
          "from indices, scalars and loaded vectors of i32, i64 or bool that "
          "are not paged");
      continue;
    }
    // No block of a loop lies wholly beyond its end, but a range from loaded
    // bounds may.
    if (changesNothingWithout(loop, mask) && (!isTail || isPerBlock))
      visible = b.both(visible, interval.high);
    else if (!isTail)
      emitRemark(
          mask.getLoc(),
          "blocks that this mask hides are still computed, because they might "
          "change a "
          "carried value or an output; narrow the loop's bounds to skip them");
    full = b.both(full, interval.low);
    folded.push_back(term);
  }
  YieldOp::create(b, ValueRange{visible, b.both(full, visible)});
  return folded;
}

static void convertToSweep(scf::ForOp loop) {
  ScalarBuilder b(loop.getLoc(), loop);
  auto sweep =
      SweepOp::create(b, loop.getResultTypes(), loop.getLowerBound(),
                      loop.getUpperBound(), ValueRange(), loop.getInitArgs());
  SmallVector<OpOperand *> folded = buildClassifier(b, sweep, loop);
  Region &classify = sweep.getClassify();
  moveLoopInvariantCode(
      &classify,
      [&](Value value, Region *) {
        return !classify.isAncestor(value.getParentRegion());
      },
      [](Operation *op, Region *) { return isPure(op); },
      [&](Operation *op, Region *) { op->moveBefore(sweep); });

  sweep.getBody().takeBody(loop.getRegion());
  Value isFull =
      sweep.getBody().insertArgument(1, b.getI1Type(), loop.getLoc());
  for (OpOperand *term : folded) {
    b.setInsertionPoint(term->getOwner());
    b.setLoc(term->get().getLoc());
    term->set(b.either(term->get(),
                       b.emit<BroadcastOp>(term->get().getType(), isFull)));
  }
  Operation *yield = sweep.getBody().front().getTerminator();
  b.setInsertionPoint(yield);
  YieldOp::create(b, yield->getLoc(), yield->getOperands());
  yield->erase();
  loop.replaceAllUsesWith(sweep.getResults());
  loop.erase();
}

namespace {
struct SkipBlocks : attn::impl::SkipBlocksPassBase<SkipBlocks> {
  void runOnOperation() override {
    if (failed(ensureClosed(getOperation())))
      return signalPassFailure();
    getOperation().walk([](scf::ForOp loop) {
      bool countsBlocks = loop.getInductionVar().getType().isInteger(32) &&
                          getConstantNumber(loop.getStep()) == 1 &&
                          getConstantNumber(loop.getLowerBound()) == 0;
      bool worksOnTiles =
          llvm::any_of(*loop.getBody(), llvm::IsaPred<DotOp, SoftmaxStepOp>);
      if (countsBlocks &&
          (worksOnTiles || loop.getUpperBound().getDefiningOp<SplitOp>()))
        convertToSweep(loop);
    });
  }
};
} // namespace
