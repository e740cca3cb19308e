//===- Axes.h - From the name of an axis to its range -----------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_AXES_H
#define ATTN_DIALECT_ATTN_ANALYSIS_AXES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// The name of a range, or null.
inline StringAttr getAxis(Value item) {
  auto range = dyn_cast<RangeType>(item.getType());
  return range ? range.getAxis() : nullptr;
}

/// The nearest range of that name at `op`, in the open form. Null if there is
/// none, or no name.
inline Value findRange(Operation *op, StringAttr axis) {
  for (; axis && !isa<KernelOp>(op); op = op->getParentOp()) {
    for (Operation *before = op; (before = before->getPrevNode());)
      if (isa<SpanOp>(before) && getAxis(before->getResult(0)) == axis)
        return before->getResult(0);
    for (Value item : op->getBlock()->getArguments())
      if (getAxis(item) == axis)
        return item;
  }
  return {};
}

/// The domain that a loop's item comes from. Null for any other value.
inline DomainOp getDomain(Value item) {
  auto argument = dyn_cast<BlockArgument>(item);
  Operation *loop = argument ? argument.getOwner()->getParentOp() : nullptr;
  return isa_and_nonnull<ForOp, ForallOp>(loop)
             ? loop->getOperand(argument.getArgNumber())
                   .getDefiningOp<DomainOp>()
             : DomainOp();
}

bool hasAxis(Type type, StringAttr axis);
/// Changes the sides of all tiles and ranges. Domains keep their names.
void changeSides(KernelOp kernel, function_ref<Side(Side)> change);

/// By name, the size that `schedule` gives each open range.
DenseMap<StringAttr, int64_t> getOpenSizes(KernelOp kernel,
                                           const Schedule &schedule);

/// Gives the ranges of this name a size that the schedule cannot change.
void pinAxis(KernelOp kernel, StringAttr axis, int64_t size);

/// The ops through which results may depend, beyond rounding, on where a loop
/// cuts its ranges. Empty for anything but the item of an open range.
SmallVector<Operation *> findObservers(Value item);

/// Marks the domains that have observers, which are then cut from their start,
/// as pinned ones are. False if there are none.
bool markObserved(KernelOp kernel);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_AXES_H
