//===- Elements.cpp - From tile code to one element's code ----------------===//

#include "Elements.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::Values;

/// Keeps what is known of the positions that exist, which is often that they
/// fit 32 bits.
static Value restateRange(attn::ScalarBuilder &b, Value value,
                          const llvm::ConstantRange &range) {
  return range.getMinSignedBits() > 32 ? value
         : range.isAllNonNegative()    ? b.andi(value, INT32_MAX)
                                       : b.widenSigned(b.narrow(value));
}

Value ElementBuilder::exists(attn::RangeOp range, Value position) {
  return b.andi(b.lt(position, range.getStop()),
                b.ge(position, range.getStart() ? range.getStart() : position));
}

Value ElementBuilder::computeLoad(attn::LoadOp load) {
  Value isReal = b.i1(true);
  Values indices;
  for (Value index : load.getIndices()) {
    auto range = compute(index).getDefiningOp<attn::RangeOp>();
    bool isAlong = range && range.getSize() > 1;
    indices.push_back(isAlong ? b.add(range.getFirst(), column)
                      : range ? range.getFirst()
                              : compute(index));
    if (range)
      isReal = b.andi(isReal, exists(range, indices.back()));
  }
  // An index outside the view reads zero, and touches no memory.
  indices.back() = b.select(isReal, indices.back(), -1);
  return attn::LoadOp::create(b, getElementTypeOrSelf(load.getType()),
                              load.getView(), indices);
}

Value ElementBuilder::compute(Value value) {
  Operation *op = value.getDefiningOp();
  if (elements.contains(value) || (!attn::isTile(value.getType()) &&
                                   (!op || op->getBlock() != copiesScalars ||
                                    !isPure(op) || op->getNumRegions() > 0)))
    return elements.lookupOrDefault(value);
  Type element = getElementTypeOrSelf(value);
  auto operands = llvm::map_to_vector<6>(
      op->getOperands(), [&](Value operand) { return compute(operand); });
  b.setLoc(op->getLoc());
  Value result;
  if (SplatElementsAttr splat; matchPattern(op, m_Constant(&splat))) {
    result = arith::ConstantOp::create(b, splat.getSplatValue<TypedAttr>());
  } else if (isa<attn::BroadcastOp>(op)) {
    result = operands[0];
  } else if (isa<attn::IotaOp, attn::ExistsOp>(op)) {
    auto range = operands[0].getDefiningOp<attn::RangeOp>();
    result = (runsDown ? attn::getRows : attn::getCols)(value.getType()) > 1
                 ? b.add(range.getFirst(), column)
                 : range.getFirst();
    if (isa<attn::ExistsOp>(op))
      result = exists(range, result);
  } else if (auto load = dyn_cast<attn::LoadOp>(op)) {
    result = computeLoad(load);
  } else if (isa<attn::GatherOp>(op)) {
    result = attn::LoadOp::create(b, element, operands[0],
                                  ValueRange(operands).drop_front());
  } else {
    result = b.clone(*op, elements)->getResult(0);
    result.setType(element);
  }
  if (element.isInteger(64) && attn::isTile(value.getType()) &&
      keepsRange(value))
    result = restateRange(b, result, ranges.get(value));
  elements.map(value, result);
  return result;
}
