//===- PinCuts.cpp - Fixes the tile sizes that a program can see ----------===//
//
// A program that reads `rows.stop`, or uses a sum over one tile, is a different
// function for each tile size. All kernels of its gradient must cut alike.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Whether a part of a sum or an extreme along `axis` does more than join the
/// other parts.
static bool isLookedAt(Value part, StringAttr axis) {
  ValueSet reached;
  reached.insert(part);
  for (size_t i = 0; i < reached.size(); ++i)
    for (Operation *user : Value(reached[i]).getUsers()) {
      if (hasAxis(reached[i].getType(), axis) ||
          !isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp,
               arith::NegFOp, arith::MaximumFOp, arith::MinimumFOp,
               arith::SelectOp, arith::ExtFOp, arith::TruncFOp, TransposeOp,
               BroadcastOp, SliceOp, PermuteOp, ConcatOp, ReduceOp, DotOp,
               YieldOp, scf::YieldOp, StoreOp>(user))
        return true;
      reached.insert_range(user->getResults());
    }
  return false;
}

/// The ranges whose cuts `op` depends on. Some may be null.
static SmallVector<StringAttr, 2> findSeenAxes(Operation *op) {
  if (isa<EndsOp>(op))
    return {getAxis(op->getOperand(0))};
  if (auto any = dyn_cast<AnyOp>(op))
    return {getSide(any.getMask().getType(), 0).axis,
            getSide(any.getMask().getType(), 1).axis};
  if (!isa<ScanOp, ReduceOp, DotOp>(op))
    return {};
  StringAttr axis = getSide(op->getOperand(0).getType(), 1).axis;
  return {axis && (isa<ScanOp>(op) || isLookedAt(op->getResult(0), axis))
              ? axis
              : nullptr};
}

void gradient::pinCuts(Draft &draft, KernelOp kernel) {
  llvm::MapVector<StringAttr, SmallVector<Operation *>> watchers;
  kernel.walk([&](Operation *op) {
    for (StringAttr axis : findSeenAxes(op))
      if (axis)
        watchers[axis].push_back(op);
  });
  for (Value item : listValues(kernel)) {
    DomainOp domain = getDomain(item);
    if (!domain || !domain.getOpen() || !watchers.contains(getAxis(item)))
      continue;
    ArrayRef<Operation *> own = watchers[getAxis(item)];
    auto isOwnEnd = [&](Operation *op) { return op->getOperand(0) == item; };
    if (isa<ForallOp>(getOwner(item)) && !domain.getAligned() &&
        llvm::all_of(own, isOwnEnd))
      for (DomainOp each : listOps<DomainOp>(kernel))
        if (each.getType() == domain.getType())
          each->setAttr(kDivisibleAttribute,
                        UnitAttr::get(kernel.getContext()));
    Location loc = own.front()->getLoc();
    draft.pin(item);
    emitRemark(loc, "this can see where its tiles are cut, so for a gradient "
                    "their size is fixed at ")
        << cast<RangeType>(item.getType()).getSize();
  }
}

void gradient::divideCuts(KernelOp kernel) {
  for (DomainOp domain : listOps<DomainOp>(kernel)) {
    if (!domain->removeAttr(kDivisibleAttribute) ||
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
    pinAxis(kernel, range.getAxis(), range.getSize() / 2);
  }
}
