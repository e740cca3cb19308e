//===- HandOver.cpp - Has one consumer compute a softmax for both ---------===//
//
//   %s = await (mma %q, %k)              %s = await (mma %q, %k)
//   %w = softmax.step %s           =>    %w = hand_over (softmax.step %s)
//   mma %w, %v, by_columns               mma %w, %v, by_columns
//
// Side by side, each consumer would compute all scores. A thread of the second
// needs just the registers of the same thread of the first, so those are copied
// as they are.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_HANDOVERPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

/// Whether the first consumer can do `op` for both.
static bool isRepeated(Operation *op) {
  return op->getNumRegions() == 0 && op->getNumResults() > 0 &&
         (isPure(op) || isa<MmaOp, AwaitOp>(op)) &&
         llvm::all_of(op->getResultTypes(), isHeldWhole);
}

static bool isNeededByBoth(OpOperand &use) {
  return !isRepeated(use.getOwner()) && attn::getReceivingValues(use).empty();
}

namespace {
struct HandOver : hopper::impl::HandOverPassBase<HandOver> {
  void runOnKernel(attn::KernelOp kernel) override;
};
} // namespace

void HandOver::runOnKernel(attn::KernelOp kernel) {
  attn::Schedule schedule = attn::Schedule::of(kernel);
  // A lone warp cannot keep the tensor cores busy with mma.sync.
  if (!schedule.sideBySide || schedule.consumers != 2 || schedule.pingPong ||
      !attn::getChip(kernel).hasWgmma || hasPartner(kernel) ||
      attn::containsOp<HandOverOp, attn::QueueOp>(kernel))
    return;
  SmallVector<Value> products;
  for (MmaOp dot : attn::listOps<MmaOp>(kernel))
    if (isRepeated(dot))
      products.push_back(dot);
  attn::ValueSet spared = attn::getDependents(
      products, [](OpOperand &use) { return isRepeated(use.getOwner()); });
  if (llvm::none_of(spared, attn::isResultOf<attn::SoftmaxStepOp>))
    return;

  // What one op makes goes over together.
  llvm::MapVector<Operation *, SmallVector<Value>> groups;
  int64_t words = 0;
  for (Value value : spared) {
    if (llvm::none_of(value.getUses(), isNeededByBoth))
      continue;
    if (!value.getDefiningOp() || !HandOverOp::canTake(value.getType()))
      return;
    SmallVector<Value> &group = groups[value.getDefiningOp()];
    group.push_back(value);
    words = std::max(words, HandOverOp::countWords(ValueRange(group)));
  }
  if (groups.empty())
    return;

  auto b = OpBuilder::atBlockBegin(kernel.getBody());
  RingOp ring = createRing(b, groups.front().first->getLoc(), "weights", 1,
                           RankedTensorType::get({words, 128}, b.getI32Type()));
  ring.setVectors(true);
  if (!Resources(kernel).fitsShared())
    return ring.erase();
  for (auto &[op, group] : groups) {
    b.setInsertionPointAfter(op);
    auto handOver = HandOverOp::create(
        b, op->getLoc(), ValueRange(group).getTypes(), ring, group);
    for (auto [own, handed] : llvm::zip(group, handOver.getResults()))
      own.replaceUsesWithIf(handed, [&](OpOperand &use) {
        return use.getOwner() != handOver && isNeededByBoth(use);
      });
  }
}
