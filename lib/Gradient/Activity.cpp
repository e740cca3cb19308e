//===- Activity.cpp - Which values have gradients -------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

ValueSet gradient::findVarying(KernelOp kernel, const Gradients &wanted) {
  ValueSet varying;
  kernel.walk([&](Operation *op) {
    if (isa<LoadOp, GatherOp>(op) &&
        wanted.contains(kernel.getArgumentName(op->getOperand(0))))
      varying.insert(op->getResult(0));
  });
  for (size_t i = 0; i < varying.size(); ++i)
    for (OpOperand &use : Value(varying[i]).getUses()) {
      Operation *user = use.getOwner();
      varying.insert_range(getReceivingValues(use));
      if (user->getNumRegions() > 0 ||
          isa<math::FloorOp, math::RoundEvenOp, SoftmaxPartsOp>(user) ||
          (isa<DetachOp>(user) && use.getOperandNumber() == 0))
        continue;
      for (Value result : user->getResults())
        if (isReal(result) || isa<SoftmaxType>(result.getType()))
          varying.insert(result);
    }
  return varying;
}

namespace {
/// Follows a carried value through the ops that only add to it.
struct Chain {
  /// Whether `value` is `start` plus terms.
  bool addsTo(Value value) {
    if (!known.contains(value)) {
      bool result = value == start || passesOn(value);
      known[value] = result;
    }
    return known[value];
  }
  bool passesOn(Value value);

  Value start;
  /// The uses through which that goes.
  DenseSet<OpOperand *> links;
  DenseMap<Value, bool> known;
};
} // namespace

bool Chain::passesOn(Value value) {
  auto follows = [&](OpOperand &link) {
    return addsTo(link.get()) && (links.insert(&link), true);
  };
  Operation *op = value.getDefiningOp();
  if (!op || !start.getParentRegion()->isAncestor(op->getParentRegion()))
    return false;
  unsigned result = cast<OpResult>(value).getResultNumber();
  if (isa<arith::AddFOp, arith::SubFOp>(op))
    return follows(op->getOpOperand(0)) ||
           (isa<arith::AddFOp>(op) && follows(op->getOpOperand(1)));
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return follows(branch.thenYield()->getOpOperand(result)) &&
           follows(branch.elseYield()->getOpOperand(result));
  auto loop = dyn_cast<ForOp>(op);
  return loop && isSum(loop, result) && follows(loop.getInitsMutable()[result]);
}

bool gradient::isSum(ForOp loop, size_t carried) {
  OpOperand &next = loop.getBody()->getTerminator()->getOpOperand(carried);
  Chain chain;
  chain.start = loop.getCarried()[carried];
  chain.links.insert(&next);
  return chain.addsTo(next.get()) &&
         llvm::all_of(chain.links, [&](OpOperand *link) {
           return llvm::all_of(link->get().getUses(), [&](OpOperand &use) {
             return chain.links.contains(&use);
           });
         });
}
