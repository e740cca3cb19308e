//===- Axes.cpp - Gives open ranges their sizes ---------------------------===//

#include "attn/Dialect/Attn/Analysis/Axes.h"

#include "attn/Dialect/Attn/IR/Flow.h"

using namespace mlir;
using namespace mlir::attn;

bool attn::hasAxis(Type type, StringAttr axis) {
  if (auto softmax = dyn_cast<SoftmaxType>(type))
    type = softmax.getColumn();
  return axis && isTile(type) &&
         (getSide(type, 0).axis == axis || getSide(type, 1).axis == axis);
}

static Type resize(Type type, StringAttr axis, int64_t size) {
  if (auto domain = dyn_cast<DomainType>(type))
    return DomainType::get(type.getContext(),
                           resize(domain.getItem(), axis, size));
  if (auto range = dyn_cast<RangeType>(type); range && range.getAxis() == axis)
    return RangeType::get(type.getContext(), size, axis);
  if (!hasAxis(type, axis))
    return type;
  if (auto softmax = dyn_cast<SoftmaxType>(type))
    return SoftmaxType::getFor(resize(softmax.getColumn(), axis, size));
  auto get = [&](unsigned side) {
    return getSide(type, side).axis == axis ? Side{size, axis}
                                            : getSide(type, side);
  };
  return makeTileType(get(0), get(1), getElementTypeOrSelf(type));
}

void attn::pinAxis(KernelOp kernel, StringAttr axis, int64_t size) {
  for (Value value : listValues(kernel)) {
    value.setType(resize(value.getType(), axis, size));
    if (auto domain = value.getDefiningOp<DomainOp>();
        domain && domain.getRangeType() &&
        domain.getRangeType().getAxis() == axis)
      domain.setOpen(std::nullopt);
    if (auto constant = value.getDefiningOp<arith::ConstantOp>())
      if (auto splat = dyn_cast<SplatElementsAttr>(constant.getValue()))
        constant.setValueAttr(
            splat.resizeSplat(cast<ShapedType>(value.getType())));
  }
}
