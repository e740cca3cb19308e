//===- Activity.cpp - Which values have gradients -------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

ValueSet gradient::findVarying(KernelOp kernel, const Gradients &wanted) {
  Values loaded;
  for (Operation *op : listOps(kernel))
    if (isa<LoadOp, GatherOp>(op) &&
        wanted.contains(kernel.getArgumentName(op->getOperand(0))))
      loaded.push_back(op->getResult(0));
  return getDependents(loaded, [](OpOperand &use) {
    Operation *user = use.getOwner();
    return !isa<math::FloorOp, math::RoundEvenOp, SoftmaxPartsOp>(user) &&
           !(isa<DetachOp>(user) && use.getOperandNumber() == 0) &&
           llvm::any_of(user->getResults(), isReal);
  });
}

arith::AddFOp gradient::findPlainSum(ForOp loop, size_t carried) {
  Value own = loop.getCarried()[carried];
  auto next = loop.getYielded()[carried].getDefiningOp<arith::AddFOp>();
  return next && next.getLhs() == own && own.hasOneUse() && next->hasOneUse() &&
                 getConstantNumber(loop.getInits()[carried]) == 0
             ? next
             : nullptr;
}

/// Each value that the carried one reaches must be that once, plus other terms.
bool gradient::isSum(ForOp loop, size_t carried) {
  OpOperand &next = loop.getBody()->getTerminator()->getOpOperand(carried);
  ValueSet chain;
  chain.insert(loop.getCarried()[carried]);
  for (size_t i = 0; i < chain.size(); ++i)
    for (OpOperand &use : Value(chain[i]).getUses()) {
      Operation *user = use.getOwner();
      if (isa<arith::AddFOp, arith::SubFOp>(user))
        chain.insert(user->getResult(0));
      else if (user != next.getOwner() && !getReceivingValues(use).empty())
        chain.insert_range(getReceivingValues(use));
      else if (&use != &next)
        return false;
    }
  auto isLink = [&](Value value) { return chain.contains(value); };
  return isLink(next.get()) &&
         llvm::all_of(llvm::drop_begin(chain), [&](Value link) {
           if (auto sum = link.getDefiningOp<arith::AddFOp>())
             return isLink(sum.getLhs()) != isLink(sum.getRhs());
           if (auto difference = link.getDefiningOp<arith::SubFOp>())
             return !isLink(difference.getRhs());
           return llvm::all_of(getIncomingValues(link), isLink);
         });
}
