//===- Axes.cpp - Gives open ranges their sizes ---------------------------===//

#include "attn/Dialect/Attn/Analysis/Axes.h"

#include "attn/Dialect/Attn/IR/Flow.h"

using namespace mlir;
using namespace mlir::attn;

bool attn::hasAxis(Type type, StringAttr axis) {
  type = getShapeOf(type);
  return axis &&
         (getSide(type, 0).axis == axis || getSide(type, 1).axis == axis);
}

static Type resize(Type type, function_ref<Side(Side)> change) {
  auto domain = dyn_cast<DomainType>(type);
  if (auto range = dyn_cast<RangeType>(domain ? domain.getItem() : type)) {
    Side side = change({range.getSize(), range.getAxis()});
    Type resized = RangeType::get(type.getContext(), side.size,
                                  domain ? range.getAxis() : side.axis);
    return domain ? DomainType::get(type.getContext(), resized) : resized;
  }
  if (isa<SoftmaxType>(type))
    return SoftmaxType::getFor(resize(getShapeOf(type), change));
  return isTile(type)
             ? makeTileType(change(getSide(type, 0)), change(getSide(type, 1)),
                            getElementTypeOrSelf(type))
             : type;
}

void attn::changeSides(KernelOp kernel, function_ref<Side(Side)> change) {
  for (Value value : listValues(kernel))
    retype(value, resize(value.getType(), change));
}

DenseMap<StringAttr, int64_t> attn::getOpenSizes(KernelOp kernel,
                                                 const Schedule &schedule) {
  DenseMap<StringAttr, int64_t> sizes;
  for (DomainOp domain : listOps<DomainOp>(kernel))
    if (domain.getOpen() && domain.getRangeType())
      sizes[domain.getRangeType().getAxis()] =
          getOpenSize(schedule, *domain.getOpen());
  return sizes;
}

void attn::pinAxis(KernelOp kernel, StringAttr axis, int64_t size) {
  changeSides(kernel, [&](Side side) {
    return side.axis == axis ? Side{size, axis} : side;
  });
  for (DomainOp domain : listOps<DomainOp>(kernel))
    if (domain.getRangeType() && domain.getRangeType().getAxis() == axis)
      domain.setOpen(std::nullopt);
}
