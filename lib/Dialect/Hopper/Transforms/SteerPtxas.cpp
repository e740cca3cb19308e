//===- SteerPtxas.cpp - Shapes loops for ptxas ----------------------------===//
//
//   %s = await %f                        %s = await %f
//   %o = await %g                  =>    %o = await %g {maxima_first}
//   %w = softmax.step %s                 %w = softmax.step %s {hopper.forks}
//
// Each choice here was measured with ptxas 13.0; docs/ptxas.md lists them.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "mlir/IR/Dominance.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_STEERPTXASPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

/// Lets each common path of a loop's last step have its own copy of the loop's
/// end, in which there is no rescale to jump over.
static void forkClosingStep(scf::ForOp loop) {
  for (Operation &op : llvm::reverse(loop.getBody()->without_terminator())) {
    // Narrow blocks go with accumulators that leave no registers for copies.
    if (auto step = dyn_cast<attn::SoftmaxStepOp>(op);
        step && !step.getMask() &&
        attn::getCols(step.getScores().getType()) > 64)
      step.setForks(true);
    if (!attn::isScalarWork(&op) &&
        !isa<AwaitOp, ReleaseOp, CopyRegistersOp, attn::SoftmaxRescaleOp>(op))
      return;
  }
}

/// A recurrence stages many more tiles than attention or its gradient does.
static void markHighPressure(scf::ForOp loop) {
  if (llvm::hasNItemsOrMore(loop.getOps<PublishOp>(), 3))
    loop->setAttr(kHighPressureAttribute, UnitAttr::get(loop.getContext()));
}

/// A maximum takes no registers, so it can run under the dot that the
/// exponentials must wait for.
static void takeMaximaFirst(AwaitOp await) {
  await.setMaximaFirst(static_cast<bool>(await.getWaitingStep()));
}

/// What does not depend on a dot is best done while it runs.
static void finishMasksFirst(MmaOp dot) {
  Operation *op = dot->getNextNode();
  bool hasIntegers = false, makesMask = false;
  for (; op && !isa<AwaitOp, MmaOp>(op); op = op->getNextNode()) {
    hasIntegers |=
        isa<DiagonalsOp, ReadVectorOp, ReadOp>(op) &&
        getElementTypeOrSelf(op->getResult(0)).isInteger() &&
        llvm::none_of(op->getUsers(), llvm::IsaPred<arith::BitcastOp>);
    makesMask |= op->getNumResults() == 1 &&
                 attn::isMatrix(op->getResult(0).getType()) &&
                 getElementTypeOrSelf(op->getResult(0)).isInteger(1);
  }
  auto await = dyn_cast_or_null<AwaitOp>(op);
  if (!await)
    return;
  auto isReady = [&](Value input) {
    return DominanceInfo().properlyDominates(input, await);
  };
  // A vector of floats would only take registers.
  bool hasWork = hasIntegers && makesMask;
  for (Operation &later : llvm::make_early_inc_range(
           llvm::make_range(await->getIterator(), await->getBlock()->end())))
    if (auto work = dyn_cast<DiagonalsOp>(later);
        work && work.getType().getElementType().isInteger(1) &&
        llvm::all_of(attn::getInputs(work), isReady)) {
      work->moveBefore(await);
      hasWork = true;
    }
  await.setMasksFirst(hasWork);
}

/// The instruction that adds an 8-bit dot to its accumulator can rescale that
/// too, with no branch.
static void fuseRescale(MmaOp dot) {
  auto rescale = dot.addsAfterwards() && !dot.getFactor()
                     ? dot.getAcc().getDefiningOp<attn::SoftmaxRescaleOp>()
                     : nullptr;
  if (!rescale)
    return;
  dot.getAccMutable().assign(rescale.getSource());
  dot.getFactorMutable().assign(rescale.getFactor());
  if (rescale->use_empty())
    rescale.erase();
}

/// If the next left operand was computed while a dot ran, ptxas would build it
/// in the registers that the dot reads, and then serialise. A real instruction
/// after the wait keeps them apart.
static void copyOperands(AwaitOp await) {
  auto dot = await.getPending().getDefiningOp<MmaOp>();
  if (!dot || dot->getBlock() != await->getBlock() ||
      !attn::isTile(dot.getLhs().getType()))
    return;
  OpBuilder b(await->getNextNode());
  auto isLater = [&](OpOperand &use) {
    return await->isBeforeInBlock(
               await->getBlock()->findAncestorOpInBlock(*use.getOwner())) &&
           !isa<CopyRegistersOp>(use.getOwner());
  };
  for (Operation &other :
       llvm::make_range(std::next(dot->getIterator()), await->getIterator()))
    for (Value value : other.getResults())
      if (value.getType() == dot.getLhs().getType() &&
          llvm::any_of(value.getUses(), isLater))
        value.replaceUsesWithIf(
            CopyRegistersOp::create(b, await.getLoc(), value), isLater);
}

/// Dots starve ordinary loads from shared memory. So a row that is combined
/// with a product is read before its dot starts.
static void readEarly(ReadVectorOp read) {
  auto consume = read.getSlot().getDefiningOp<ConsumeOp>();
  if (!consume || consume->getBlock() != read->getBlock() || read.getFirst() ||
      !llvm::all_of(read->getUsers(), llvm::IsaPred<arith::BitcastOp>))
    return;
  Operation *place = nullptr;
  for (Operation *op = read->getPrevNode(); op && !(place && isa<AwaitOp>(op));
       op = op->getPrevNode())
    if (isa<MmaOp, TakeTurnOp>(op))
      place = op;
  if (!place)
    return;
  if (place->isBeforeInBlock(consume))
    consume->moveBefore(place);
  read->moveBefore(place);
}

namespace {
struct SteerPtxas : hopper::impl::SteerPtxasPassBase<SteerPtxas> {
  void runOnKernel(attn::KernelOp kernel) override {
    for (RoleOp role : kernel.getOps<RoleOp>()) {
      role.walk(forkClosingStep);
      role.walk(markHighPressure);
      if (!attn::getChip(kernel).hasWgmma) {
        role.walk(fuseRescale);
        continue;
      }
      // A partner of two consumers leaves no registers for that.
      if (!attn::Schedule::of(kernel).gatherer)
        llvm::for_each(attn::listOps<MmaOp>(role), finishMasksFirst);
      if (isPaired(kernel))
        llvm::for_each(attn::listOps<ReadVectorOp>(role), readEarly);
      role.walk(takeMaximaFirst);
      role.walk(fuseRescale);
      role.walk(copyOperands);
    }
  }
};
} // namespace
