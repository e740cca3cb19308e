//===- Lowering.cpp - What the lowerings of all ops share -----------------===//

#include "Lowering.h"

#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::hopper;

Values Lowering::flatten(ValueRange values) {
  Values registers;
  for (Value value : values)
    llvm::append_range(registers, b.flatten(get(value), value.getType()));
  return registers;
}

void Lowering::unflatten(ValueRange values, ValueRange registers) {
  for (Value value : values)
    set(value, b.unflatten(value.getType(), registers));
}

/// Whether a dot starts before the first use of `value`.
static bool outwaitsDot(Value value) {
  for (Operation *op = value.getDefiningOp()->getNextNode();
       op && !attn::getInputs(op).contains(value); op = op->getNextNode())
    if (isa<MmaOp>(op))
      return true;
  return false;
}

/// LLVM and ptxas would put a tile off until its use, and keep its operands.
static void finishNow(Lowering &lowering, Operation *op) {
  FragmentBuilder &b = lowering.b;
  Values &words = lowering.lowered.fragments[op->getResult(0)].values;
  for (Value &word : words)
    word = b.pin(word);
  if (!isa<arith::TruncFOp, attn::ReduceOp>(op))
    return;
  Value all = b.i32(0);
  for (Value word : words)
    all = b.ori(all, b.bitcast(b.getI32Type(), word));
  lowering.shared.endBasicBlock(b.andi(all, lowering.abi.getHiddenZero()));
}

void Lowering::lowerBlock(Block &block) {
  bool hasHighPressure = block.getParentOp()->hasAttr(kHighPressureAttribute);
  // No address can then be found before the loop.
  llvm::SaveAndRestore ownLane(
      b.lane, hasHighPressure ? b.urem(b.shuffle(b.lane, b.lane), 32) : b.lane);
  for (Operation &op : block.without_terminator()) {
    lowerOp(&op);
    if (hasHighPressure &&
        (op.hasTrait<OpTrait::Elementwise>() || isa<attn::ReduceOp>(op)) &&
        attn::isTile(op.getResult(0).getType()) &&
        attn::isReal(op.getResult(0)) && outwaitsDot(op.getResult(0)))
      finishNow(*this, &op);
  }
}

Values Lowering::lowerRegion(Region &region, ValueRange arguments) {
  unflatten(region.getArguments(), arguments);
  lowerBlock(region.front());
  return flatten(region.front().getTerminator()->getOperands());
}

/// The type whose holders do `op`'s work.
static Type getMainType(Operation *op) {
  for (Value value : attn::join(op->getResults(), op->getOperands()))
    if (isa<RankedTensorType, PendingType, attn::SoftmaxType>(value.getType()))
      return value.getType();
  return NoneType::get(op->getContext());
}

void Lowering::lowerOp(Operation *op) {
  b.setLoc(op->getLoc());
  // ptxas would compute addresses and indices before the tile loop, and then
  // spill them. It cannot hoist a shuffle.
  bool usesLane = isa<attn::StoreOp, StoreOp, attn::IotaOp, attn::JoinOp,
                      DiagonalsOp, ToColumnOp>(op) ||
                  isExchange(op);
  llvm::SaveAndRestore ownLane(
      b.lane, usesLane ? b.urem(b.shuffle(b.lane, b.lane), 32) : b.lane);
  llvm::SaveAndRestore ownWarp(
      b.warp, op->hasAttr(kSecondShareAttribute) ? b.add(b.warp, 4) : b.warp);
  llvm::SaveAndRestore ownHolding(b.holding, b.getHolding(getMainType(op)));
  for (auto lower : {lowerControlFlow, lowerColumns, lowerDiagonals, lowerVotes,
                     lowerSoftmax, lowerGlobalMemory, lowerJoin, lowerQueue,
                     lowerRings, lowerTmaLoads, lowerRowCopies, lowerExchanges,
                     lowerTmaStores, lowerSharedMemory, lowerVectors,
                     lowerRelay, lowerWgmma, lowerPlanning, lowerElementwise})
    if (lower(*this, op))
      return;
  // The users of a range or a paged view read its operands.
  assert((isa<attn::RangeOp, attn::PagedOp>(op)) &&
         "verifyLowerable let an unknown op through");
}
