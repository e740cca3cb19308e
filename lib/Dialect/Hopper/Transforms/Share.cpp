//===- Share.cpp - What the consumers run, and what their partner ---------===//

#include "Share.h"

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

using namespace mlir;
using namespace mlir::hopper;

/// Whether `op` must run though nothing uses its results.
static bool isEffect(Operation *op) {
  return attn::isWrite(op) || isExchange(op) ||
         isa<StoreOp, StageOp, VoteOp, DrainOp, attn::JoinOp, attn::QueueOp>(
             op);
}

attn::ValueSet Share::findNeeds(ArrayRef<Operation *> effects,
                                function_ref<bool(Value)> stopsAt) {
  attn::Values operands;
  for (Operation *effect : effects)
    llvm::append_range(operands, effect->getOperands());
  return attn::getSources(operands, [&](Value value) {
    return isa_and_nonnull<StageOp, VoteOp>(value.getDefiningOp()) ||
           (stopsAt && stopsAt(value));
  });
}

Share::Share(Operation *root, bool isPartners) : isPartners(isPartners) {
  SmallVector<Operation *> ops = attn::listOps(root), effects[2];
  for (Operation *op : llvm::make_filter_range(ops, isEffect))
    effects[op->hasAttr(kPartnerAttribute)].push_back(op);
  isAll = !isPartners && effects[1].empty();
  if (isAll)
    return;
  attn::ValueSet needs[] = {findNeeds(effects[0]), findNeeds(effects[1])};
  values = needs[isPartners];
  for (Operation *op : ops) {
    // The consumers also take the slots and the dots that nobody needs.
    if (!isPartners && (fillsSlot(op) || isa<MmaOp, AwaitOp>(op)) &&
        !needs[1].contains(op->getResult(0)))
      values.insert(op->getResult(0));
    if (fillsSlot(op) && values.contains(op->getResult(0)))
      rings.insert(op->getOperand(0).getDefiningOp<RingOp>());
  }
}

bool Share::runs(Operation *op) const {
  if (isEffect(op))
    return op->hasAttr(kPartnerAttribute) == isPartners;
  return isAll || llvm::any_of(op->getResults(),
                               [&](Value result) { return has(result); });
}
