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

#include "SkipBlocks.h"
#include "attn/Dialect/Attn/Analysis/Masks.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_SKIPBLOCKSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// The ops of `block`, and of the branches by which it skips work.
static SmallVector<Operation *> listWork(Block &block) {
  SmallVector<Operation *> ops;
  for (Operation &op : block) {
    ops.push_back(&op);
    if (isVoted(&op))
      for (Region &region : op.getRegions())
        for (Block &side : region)
          ops.append(listWork(side));
  }
  return ops;
}

static bool isInSummary(Operation *op) {
  return op->getParentOfType<KernelOp>().getSummarizes();
}

static bool isTail(Value mask) {
  return !!getUnrepeated(mask).getDefiningOp<ExistsOp>();
}

/// Such a choice, as within a power, is arithmetic and not meant to hide
/// blocks.
static bool comparesFloats(Value mask) {
  return llvm::any_of(getSources(mask, llvm::IsaPred<BlockArgument>),
                      [](Value source) {
                        return isMatrix(source.getType()) &&
                               source.getDefiningOp<arith::CmpFOp>();
                      });
}

/// Whether `mask` relates the positions of one range to each other, and so is
/// alike in all blocks.
static bool staysWithinBlock(Value mask) {
  ValueSet ranges[2];
  for (Value source : getSources(mask, llvm::IsaPred<BlockArgument>))
    if (auto iota = source.getDefiningOp<IotaOp>())
      ranges[getCols(iota.getType()) > 1].insert(iota.getRange());
  return ranges[0].size() == 1 && ranges[0] == ranges[1];
}

static bool takesLoadedTile(DotOp dot) {
  auto flipped = dot.getRhs().getDefiningOp<TransposeOp>();
  return isResultOf<LoadOp>(flipped ? flipped.getSource() : dot.getRhs());
}

static SmallVector<OpOperand *> findMaskTerms(scf::ForOp loop) {
  llvm::SetVector<OpOperand *> terms;
  for (Operation *op : listWork(*loop.getBody())) {
    if (auto step = dyn_cast<SoftmaxStepOp>(op); step && step.getMask())
      terms.insert_range(listTermUses(step.getMaskMutable()[0], loop));
    if (auto any = dyn_cast<AnyOp>(op); any && isInSummary(loop))
      terms.insert_range(listTermUses(any.getMaskMutable(), loop));
    if (auto select = dyn_cast<arith::SelectOp>(op);
        select && isMasking(select) &&
        (getConstantNumber(select.getFalseValue()) ||
         select.getCondition().getDefiningOp<SummaryOp>()))
      terms.insert_range(listTermUses(select.getConditionMutable(), loop));
  }
  terms.remove_if(
      [](OpOperand *term) { return staysWithinBlock(term->get()); });
  // A whole recurrence is too long to be copied for masks that skip nothing.
  if (llvm::any_of(loop.getOps<DotOp>(), multipliesState) &&
      !llvm::all_of(loop.getOps<DotOp>(), takesLoadedTile) &&
      llvm::all_of(terms, [&](OpOperand *term) {
        return isTail(term->get()) || !proveHiddenBlocksIdle(loop, term->get());
      }))
    return {};
  return terms.takeVector();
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

/// A mask that only edits scores, beside one that skips, is not meant to.
static void remarkOnComputed(scf::ForOp loop, Value mask, bool anotherSkips) {
  auto isHidden = [&](DotOp dot) {
    return isZeroWhere(loop, mask, false, dot.getLhs());
  };
  // Bounds that follow the tile's own rows are as narrow as they get.
  bool isNarrowed = llvm::any_of(
      getSources(loop.getUpperBound(), llvm::IsaPred<BlockArgument>),
      [](Value source) {
        auto parallel = dyn_cast<ParallelOp>(getOwner(source));
        return parallel && source == parallel.getBody()->getArguments().back();
      });
  if (!isNarrowed &&
      (!anotherSkips || llvm::any_of(listOps<DotOp>(loop), isHidden)))
    emitRemark(mask.getLoc(), Cost::Multiple)
        << "blocks that this mask hides are still computed, because they might "
           "change a carried value or an output; narrow the loop's bounds to "
           "skip them";
}

/// Fills `sweep`'s classifier, and returns the terms that hold in a full block.
static SmallVector<OpOperand *> buildClassifier(ScalarBuilder &b, SweepOp sweep,
                                                scf::ForOp loop) {
  ValueRange span =
      b.enter(sweep.getClassify(), {b.getI32Type(), b.getI32Type()});
  Value visible = b.i1(true), full = b.i1(true);
  LazyCopy ahead{b, [&](Operation *op) { return loop->isAncestor(op); }};
  ahead.mapping.map(loop.getInductionVar(), span[0]);
  auto skips = llvm::to_vector(loop.getOps<SkipOp>());
  for (SkipOp skip : skips) {
    visible = b.andi(visible, b.invert(ahead.get(skip.getCondition())));
    skip.erase();
  }

  SmallVector<OpOperand *> terms;
  if (Schedule::of(loop).skip)
    terms = findMaskTerms(loop);
  auto readsMemory = [&](OpOperand *term) {
    return readsMemoryIn(loop, term->get());
  };
  bool isPerBlock = !skips.empty() || llvm::any_of(terms, readsMemory);
  IntervalEvaluator evaluator(b, loop, {span[0], span[isPerBlock ? 0 : 1]});

  SmallVector<OpOperand *> folded;
  ValueSet computed;
  bool anySkips = false;
  // Memory is read last, and only for blocks that are still in question.
  auto inOrder = llvm::filter_to_vector(terms, std::not_fn(readsMemory));
  llvm::append_range(inOrder, llvm::make_filter_range(terms, readsMemory));
  for (OpOperand *term : inOrder) {
    Value mask = term->get();
    b.setLoc(mask.getLoc());
    evaluator.isNeeded = visible;
    Interval interval = evaluator.evaluate(mask);
    std::optional<Values> positives = proveHiddenBlocksIdle(loop, mask);
    auto select = dyn_cast<arith::SelectOp>(term->getOwner());
    bool hides = !isTail(mask) && !isInSummary(loop) &&
                 (!select || getConstantNumber(select.getFalseValue()));
    if (hides && !interval && positives)
      emitRemark(mask.getLoc(), Cost::Multiple)
          << "this mask is computed for every block, and skips none: it cannot "
             "be bounded from indices, scalars and loaded vectors, and is not "
             "one that a first kernel can sum up; narrow the loop's bounds to "
             "skip blocks";
    // Hardly any block would be full, and none is skipped.
    if (!interval || (!positives && comparesFloats(mask)))
      continue;
    // No block of a loop lies wholly beyond its end, but a range from loaded
    // bounds may.
    if (positives && (!isTail(mask) || isPerBlock)) {
      Value matters = interval.high;
      for (Value factor : *positives)
        matters = b.ori(
            matters, b.fcompare(arith::CmpFPredicate::ULE, factor, b.f32(0)));
      visible = b.andi(visible, matters);
      anySkips |= hides;
    } else if (hides && isDefinedIn(mask, loop)) {
      computed.insert(mask);
    }
    full = b.andi(full, interval.low);
    folded.push_back(term);
  }
  for (Value mask : computed)
    remarkOnComputed(loop, mask, anySkips);
  YieldOp::create(b, ValueRange{visible, b.andi(full, visible)});
  return folded;
}

static void convertToSweep(scf::ForOp loop) {
  ScalarBuilder b(loop.getLoc(), loop);
  auto sweep =
      SweepOp::create(b, loop.getResultTypes(), loop.getLowerBound(),
                      loop.getUpperBound(), ValueRange(), loop.getInitArgs());
  SmallVector<OpOperand *> folded = buildClassifier(b, sweep, loop);
  for (Operation &op : llvm::make_early_inc_range(
           sweep.getClassify().front().without_terminator()))
    if (isPure(&op) && llvm::none_of(op.getOperands(), [&](Value operand) {
          return isDefinedIn(operand, sweep);
        }))
      op.moveBefore(sweep);

  sweep.getBody().takeBody(loop.getRegion());
  Value isFull =
      sweep.getBody().insertArgument(1, b.getI1Type(), loop.getLoc());
  for (OpOperand *term : folded) {
    b.setInsertionPoint(term->getOwner());
    b.setLoc(term->get().getLoc());
    term->set(b.ori(term->get(), b.spread(isFull, term->get().getType())));
  }
  Operation *yield = sweep.getBody().front().getTerminator();
  IRRewriter(yield).replaceOpWithNewOp<YieldOp>(yield, yield->getOperands());
  loop.replaceAllUsesWith(sweep.getResults());
  loop.erase();
}

/// Whether `op` reduces a tile under a mask that relates its rows and columns.
static bool reducesScores(Operation *op) {
  auto select = isa<ReduceOp>(op)
                    ? op->getOperand(0).getDefiningOp<arith::SelectOp>()
                    : nullptr;
  return select && isMasking(select) &&
         llvm::any_of(listTermUses(select.getConditionMutable(),
                                   op->getParentOfType<scf::ForOp>()),
                      [](OpOperand *term) {
                        return isMatrix(getUnrepeated(term->get()).getType());
                      });
}

namespace {
struct SkipBlocks : attn::impl::SkipBlocksPassBase<SkipBlocks> {
  void runOnKernel(KernelOp kernel) override {
    kernel.walk([](scf::ForOp loop) {
      bool countsBlocks = loop.getInductionVar().getType().isInteger(32) &&
                          getConstantNumber(loop.getStep()) == 1 &&
                          getConstantNumber(loop.getLowerBound()) == 0;
      bool worksOnTiles =
          isInSummary(loop) ||
          llvm::any_of(listWork(*loop.getBody()), [](Operation *op) {
            return isa<DotOp, SoftmaxStepOp, SkipOp>(op) || reducesScores(op);
          });
      if (countsBlocks &&
          (worksOnTiles || loop.getUpperBound().getDefiningOp<SplitOp>()))
        convertToSweep(loop);
    });
    kernel.walk([](SummaryOp summary) {
      summary.replaceAllUsesWith(summary.getMask());
      summary.erase();
    });
  }
};
} // namespace
