//===- PlanningOps.cpp - The ops that passes make of loops ----------------===//

#include "attn/Dialect/Attn/IR/AttnDialect.h"

using namespace mlir;
using namespace mlir::attn;

static LogicalResult verifyClassifier(Region &region) {
  Builder builder(region.getContext());
  return verifyRegion(region, SmallVector<Type>(2, builder.getI32Type()),
                      SmallVector<Type>(2, builder.getI1Type()));
}

LogicalResult PlanOp::verify() {
  return verifyRegion(getRegion(), {}, getResultTypes());
}

LogicalResult FindRunOp::verify() { return verifyClassifier(getClassify()); }

LogicalResult SweepOp::verify() {
  if (getInits().getTypes() != getResultTypes())
    return emitOpError("must give the types that it carries");
  if (!getRun().empty() && getRun().size() != 3)
    return emitOpError("takes a run as its middle, end and next block");
  SmallVector<Type> takes{getBegin().getType(),
                          IntegerType::get(getContext(), 1)};
  llvm::append_range(takes, getResultTypes());
  return success(succeeded(verifyClassifier(getClassify())) &&
                 succeeded(verifyRegion(getBody(), takes, getResultTypes())));
}

LogicalResult FindOwnerOp::verify() {
  Type i32 = getItem().getType();
  return verifyRegion(getSize(), i32, i32);
}

std::optional<unsigned> JoinOp::getSoftmaxOf(unsigned position) {
  if (auto owner = dyn_cast<IntegerAttr>(getRules()[position]))
    return owner.getValue().getLimitedValue(UINT32_MAX);
  if (isa<SoftmaxType>(getValues()[position].getType()))
    return position;
  return std::nullopt;
}

Combiner JoinOp::getCombiner(unsigned position) {
  return *symbolizeCombiner(cast<StringAttr>(getRules()[position]));
}

int64_t JoinOp::getRowFloats(TypeRange types) {
  // Each of a row's four lanes moves four floats at a time.
  int64_t floats = 0;
  for (Type type : types)
    floats += llvm::divideCeilSigned(getCols(type), 16) * 16;
  return floats;
}

LogicalResult JoinOp::verify() {
  if (getValues().getTypes() != getMerged().getTypes() ||
      getRules().size() != getValues().size())
    return emitOpError("needs a rule and a result for each value");
  ViewType workspace = getWorkspace().getType();
  if (workspace.getRank() != 3 || !workspace.getElementType().isF32() ||
      workspace.getStaticExtent(2) < getRowFloats(getValues().getTypes()))
    return emitOpError("needs a workspace of f32[records, rows, ")
           << getRowFloats(getValues().getTypes()) << "]";
  auto isSoftmax = [&](unsigned i) {
    return i < getValues().size() && isa<SoftmaxType>(getValues()[i].getType());
  };
  for (auto [i, rule] : llvm::enumerate(getRules())) {
    auto name = dyn_cast<StringAttr>(rule);
    bool fits = isSoftmax(i) ? name && name == "softmax"
                : name
                    ? llvm::is_contained({"sum", "max", "min"}, name.getValue())
                    : isa<IntegerAttr>(rule) && isSoftmax(*getSoftmaxOf(i));
    if (!fits)
      return emitOpError("cannot merge value ") << i << " by the rule " << rule;
  }
  return success();
}
