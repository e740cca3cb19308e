//===- ScheduleAsync.cpp - Delays awaits so that dots overlap -------------===//
//
//   %f = mma %q, %k                      %f = mma %q, %k
//   %s = await %f; release %k            %g = mma %w, %v plus %acc
//   %g = mma %w, %v plus %acc      =>    %s = await %f; release %k
//   %o = await %g; release %v            softmax.step %s
//   softmax.step %s                      %o = await %g; release %v
//
// Without `overlap`, the second await stays before the softmax. That frees the
// registers of %w sooner, and other warpgroups keep the tensor cores busy.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SCHEDULEASYNCPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

/// Whether `op` cannot run until `delayed`, an await or a release, has.
static bool mustFollow(Operation *op, Operation *delayed) {
  bool hasControlFlow =
      op->getNumRegions() > 0 && !isa<ColumnsOp>(op) && !isQuietBranch(op);
  if (hasControlFlow || op->hasTrait<OpTrait::IsTerminator>() ||
      isa<DrainOp>(op))
    return true;
  if (auto release = dyn_cast<ReleaseOp>(delayed))
    return fillsSlot(op) &&
           op->getOperand(0).getDefiningOp<RingOp>().sharesBuffers(
               getRingOf(release.getSlot()));
  return attn::getInputs(op).contains(delayed->getResult(0));
}

/// A dot need not wait for one that only starts its sum. But a lone buffer in a
/// loop must be released early, and each of a pair has its own dots. Beside a
/// gatherer, the consumers lack the registers for both dots' operands.
static void continueSum(MmaOp dot, ArrayRef<Operation *> delayed) {
  auto await = dot.getAcc() ? dot.getAcc().getDefiningOp<AwaitOp>() : nullptr;
  if (!await || !await->hasOneUse() || !llvm::is_contained(delayed, await))
    return;
  auto earlier = await.getPending().getDefiningOp<MmaOp>();
  attn::Schedule schedule = attn::Schedule::of(dot);
  if (schedule.paired || schedule.gatherer || schedule.stages < 2 ||
      llvm::any_of(
          ArrayRef{earlier, dot},
          [](MmaOp each) { return attn::isEightBit(each.getLeftTile()); }))
    return;
  dot.getAccMutable().clear();
  dot.getEarlierMutable().assign(earlier);
}

/// Each correctly rounded quotient has a branch. With many of those beside dots
/// that continue a sum, ptxas takes minutes.
static bool dividesExactly(Block &block) {
  return llvm::any_of(block.getOps<arith::DivFOp>(), [](arith::DivFOp op) {
    return op.getFastmath() == arith::FastMathFlags::none &&
           attn::isMatrix(op.getType());
  });
}

static void delayAwaits(Block &block, bool overlap, bool continuesSums) {
  // Awaits in issue order, each followed by the releases that came after it.
  SmallVector<Operation *> delayed;
  // Once one dot of a group is awaited, the others give their operands'
  // registers to the next group.
  bool isGroupOver = false;
  for (Operation &op : llvm::make_early_inc_range(block)) {
    if (isa<AwaitOp>(op) || (isa<ReleaseOp>(op) && !delayed.empty())) {
      delayed.push_back(&op);
      continue;
    }
    if (auto dot = dyn_cast<MmaOp>(op); dot && continuesSums && !isGroupOver)
      continueSum(dot, delayed);
    size_t due = 0;
    for (auto [i, waiting] : llvm::enumerate(delayed))
      if (mustFollow(&op, waiting))
        due = i + 1;
    if (isa<MmaOp>(op) ? std::exchange(isGroupOver, false)
                       : due > 0 && !overlap)
      due = delayed.size();
    isGroupOver |= due > 0 && !isa<MmaOp>(op);
    while (due > 0 && due < delayed.size() && isa<ReleaseOp>(delayed[due]))
      ++due;
    for (Operation *waiting : ArrayRef(delayed).take_front(due))
      waiting->moveBefore(&op);
    delayed.erase(delayed.begin(), delayed.begin() + due);
  }
}

/// Vectors and the elements under way take about so many registers.
constexpr int64_t kWorkingRegisters = 16;

/// The work between two awaits of a group may leave more tiles than it found.
/// If those do not fit, the second await moves up to where they do.
static void waitSooner(AwaitOp await, const Resources &needs) {
  auto getExcess = [&](Operation *op) {
    return std::max<int64_t>(needs.registersBefore.lookup(op) +
                                 kWorkingRegisters - needs.availableRegisters,
                             0);
  };
  Operation *best = await, *op = await->getPrevNode();
  for (; op && !isa<AwaitOp, MmaOp>(op); op = op->getPrevNode())
    if (getExcess(op) < getExcess(best))
      best = op;
  if (best != await)
    await->moveBefore(best);
}

namespace {
struct ScheduleAsync : hopper::impl::ScheduleAsyncPassBase<ScheduleAsync> {
  void runOnKernel(attn::KernelOp kernel) override {
    if (!attn::getChip(kernel).hasWgmma)
      return;
    bool overlap = attn::Schedule::of(kernel).overlap;
    kernel.walk([&](Block *block) {
      delayAwaits(*block, overlap, !dividesExactly(*block));
    });
    if (isPaired(kernel))
      return;
    Resources needs(kernel);
    for (AwaitOp await : attn::listOps<AwaitOp>(kernel))
      waitSooner(await, needs);
  }
};
} // namespace
