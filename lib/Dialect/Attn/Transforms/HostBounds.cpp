//===- HostBounds.cpp - Bounds that are known before a launch -------------===//

#include "HostBounds.h"

#include "attn/Dialect/Attn/Transforms/Axes.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::attn;

Value attn::emitBound(ScalarBuilder &b, Value value, bool isUpper) {
  std::function<Value(Value)> copy = [&](Value exact) -> Value {
    Operation *op = exact.getDefiningOp();
    if (!op || !(isa<SizeOp, arith::ConstantOp>(op) ||
                 op->hasTrait<OpTrait::Elementwise>()))
      return {};
    IRMapping mapping;
    for (Value operand : op->getOperands())
      if (mapping.map(operand, copy(operand)); !mapping.lookupOrNull(operand))
        return {};
    return b.clone(*op, mapping)->getResult(0);
  };
  // Every count is capped at this, which says nothing.
  if (getConstantNumber(value) == INT32_MAX)
    return {};
  if (Value exact = copy(value))
    return exact;
  Operation *op = value.getDefiningOp();
  if (DomainOp domain =
          getDomain(isa_and_nonnull<EndsOp>(op) ? op->getOperand(0) : value))
    return emitBound(b, isUpper ? domain.getStop() : domain.getStart(),
                     isUpper);
  if (isa_and_nonnull<arith::ExtUIOp>(op) && !isUpper)
    return b.i64(0);
  bool isScaling = isa_and_nonnull<arith::MulIOp, arith::DivUIOp, DivOp>(op) &&
                   getConstantNumber(op->getOperand(1)) > 0;
  if (!isScaling && !isa_and_nonnull<arith::AddIOp, arith::SubIOp,
                                     arith::MinSIOp, arith::MaxSIOp>(op))
    return {};
  Value x = emitBound(b, op->getOperand(0), isUpper);
  Value y = emitBound(b, op->getOperand(1), isUpper != isa<arith::SubIOp>(op));
  if (!x || !y)
    return (isUpper ? isa<arith::MinSIOp>(op) : isa<arith::MaxSIOp>(op))
               ? (x ? x : y)
               : Value();
  Operation *bound = b.clone(*op);
  bound->setOperands({x, y});
  return bound->getResult(0);
}
