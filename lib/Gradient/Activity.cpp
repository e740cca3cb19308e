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

arith::AddFOp gradient::findPlainSum(ForOp loop, size_t carried) {
  Value own = loop.getCarried()[carried];
  auto next = loop.getYielded()[carried].getDefiningOp<arith::AddFOp>();
  return next && next.getLhs() == own && own.hasOneUse() && next->hasOneUse() &&
                 getConstantNumber(loop.getInits()[carried]) == 0
             ? next
             : nullptr;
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
