//===- PinCuts.cpp - Fixes the tile sizes that a program can see ----------===//
//
// A program that reads `rows.stop`, or uses a sum over one tile, is a different
// function for each tile size. All kernels of its gradient must cut as the
// kernel itself does.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

#include <numeric>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

void gradient::pinCuts(Draft &, KernelOp kernel) {
  for (Value item : listValues(kernel)) {
    SmallVector<Operation *> observers = findObservers(item);
    if (observers.empty())
      continue;
    DomainOp domain = getDomain(item);
    auto isOwnEnd = [&](Operation *op) {
      return isa<EndsOp>(op) && op->getOperand(0) == item;
    };
    if (isa<ForallOp>(getOwner(item)) && !domain.getAligned() &&
        llvm::all_of(observers, isOwnEnd))
      for (DomainOp each : listOps<DomainOp>(kernel))
        if (each.getType() == domain.getType())
          each.setDivisible(true);
    int64_t size = getOpenSize(Schedule::of(kernel), *domain.getOpen());
    pinAxis(kernel, getAxis(item), size);
    emitRemark(observers[0]->getLoc(), Cost::Fraction)
        << "this can see where its tiles are cut, so the gradient keeps the "
           "size that they have in the forward pass, "
        << size << "; size=64 on that range makes both passes use smaller ones";
  }
}

void gradient::divideCuts(KernelOp kernel) {
  for (DomainOp domain : listOps<DomainOp>(kernel)) {
    if (!domain.removeDivisibleAttr() ||
        !llvm::all_of(domain->getUsers(), llvm::IsaPred<ForOp>))
      continue;
    RangeType range = domain.getRangeType();
    for (EndsOp ends : listOps<EndsOp>(kernel)) {
      if (getDomain(ends->getOperand(0)) != domain)
        continue;
      TileBuilder b(ends.getLoc(), ends);
      Value own = EndsOp::create(b, ends->getOperand(0)).getStart();
      Value start = b.sub(own, b.emit<ModOp>(b.sub(own, domain.getStart()),
                                             b.i64(range.getSize())));
      ends.replaceAllUsesWith(Values{
          start, b.min(b.add(start, range.getSize()), domain.getStop())});
    }
    pinAxis(kernel, range.getAxis(), std::gcd(range.getSize(), kGradientBlock));
  }
}
