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

static bool areOwnEnds(ArrayRef<Operation *> observers, Value item) {
  return llvm::all_of(observers, [&](Operation *op) {
    return isa<EndsOp>(op) && op->getOperand(0) == item;
  });
}

void gradient::pinCuts(Draft &, KernelOp kernel) {
  for (Value item : listValues(kernel)) {
    SmallVector<Operation *> observers = findObservers(item);
    if (observers.empty())
      continue;
    DomainOp domain = getDomain(item);
    if (isa<ForallOp>(getOwner(item)) && !domain.getAligned() &&
        areOwnEnds(observers, item))
      for (DomainOp each : listOps<DomainOp>(kernel))
        if (each.getType() == domain.getType())
          each.setDivisible(true);
    int64_t size = getOpenSize(Schedule::of(kernel), *domain.getOpen());
    pinAxis(kernel, getAxis(item), size);
    emitRemark(observers[0]->getLoc(), Cost::Fraction)
        << "this can see where its tiles are cut, so the gradient keeps the "
           "size that they have in the forward pass, "
        << size
        << (size > kGradientBlock ? domain.getDivides()
                                        ? "; size=64 in place of 'divides' "
                                          "makes both passes use smaller ones"
                                        : "; size=64 on that range makes both "
                                          "passes use smaller ones"
                                  : "");
  }
}

/// Has what reads the ends of the domain's ranges get those of today's size,
/// however finely they are cut later.
static void fixEnds(DomainOp domain) {
  int64_t size = domain.getRangeType().getSize();
  for (EndsOp ends : listOps<EndsOp>(domain->getParentOp())) {
    if (getDomain(ends->getOperand(0)) != domain)
      continue;
    TileBuilder b(ends.getLoc(), ends);
    Value own = EndsOp::create(b, ends->getOperand(0)).getStart();
    Value start =
        b.sub(own, b.emit<ModOp>(b.sub(own, domain.getStart()), b.i64(size)));
    ends.replaceAllUsesWith(
        Values{start, b.min(b.add(start, size), domain.getStop())});
    ends.erase();
  }
}

void gradient::divideCuts(KernelOp kernel) {
  for (DomainOp domain : listOps<DomainOp>(kernel)) {
    if (!domain.removeDivisibleAttr() ||
        !llvm::all_of(domain->getUsers(), llvm::IsaPred<ForOp>))
      continue;
    RangeType range = domain.getRangeType();
    fixEnds(domain);
    pinAxis(kernel, range.getAxis(), std::gcd(range.getSize(), kGradientBlock));
  }
}

void gradient::unpin(Value item) {
  DomainOp domain = getDomain(item);
  RangeType range = domain.getRangeType();
  auto isNamesake = [&](DomainOp other) {
    return other != domain && other.getType() == domain.getType();
  };
  if (!range || domain.getOpen() || domain.getAligned() ||
      range.getSize() % kGradientBlock != 0 ||
      llvm::any_of(listOps<DomainOp>(domain->getParentOfType<KernelOp>()),
                   isNamesake))
    return;
  domain.setOpen(isa<ForOp>(getOwner(item)) ? OpenSize::Block : OpenSize::Rows);
  if (!areOwnEnds(findObservers(item), item))
    return domain.setOpen(std::nullopt);
  fixEnds(domain);
  domain.setDivides(range.getSize());
  domain.setDivisible(false);
}
