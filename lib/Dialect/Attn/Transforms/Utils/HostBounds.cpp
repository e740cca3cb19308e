//===- HostBounds.cpp - Bounds that are known before a launch -------------===//

#include "attn/Dialect/Attn/Transforms/Utils.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
struct Bounder {
  Value get(Value value, bool isUpper) {
    if (auto known = bounds.find({value, isUpper}); known != bounds.end())
      return known->second;
    Value bound = emit(value, isUpper);
    return bounds[{value, isUpper}] = bound;
  }
  Value emit(Value value, bool isUpper);

  ScalarBuilder &b;
  bool takesScalars;
  LazyCopy copy{b};
  llvm::MapVector<std::pair<Value, int>, Value> bounds;
};
} // namespace

bool attn::isKnownToHost(Value value, bool takesScalars) {
  return llvm::all_of(getSources(value), [&](Value source) {
    Operation *op = getOwner(source);
    return !isTile(source.getType()) && (isa<SizeOp, arith::ConstantOp>(op) ||
                                         op->hasTrait<OpTrait::Elementwise>() ||
                                         (takesScalars && isa<KernelOp>(op)));
  });
}

Value Bounder::emit(Value value, bool isUpper) {
  // Every count is capped at this, which says nothing.
  if (getConstantNumber(value) == INT32_MAX)
    return {};
  if (isKnownToHost(value, takesScalars))
    return copy.get(value);
  Operation *op = value.getDefiningOp();
  if (DomainOp domain =
          getDomain(isa_and_nonnull<EndsOp>(op) ? op->getOperand(0) : value))
    return get(isUpper ? domain.getStop() : domain.getStart(), isUpper);
  if (isa_and_nonnull<arith::ExtUIOp>(op) && !isUpper)
    return b.i64(0);
  bool isScaling = isa_and_nonnull<arith::MulIOp, arith::DivUIOp, DivOp>(op) &&
                   getConstantNumber(op->getOperand(1)) > 0;
  if (!isScaling && !isa_and_nonnull<arith::AddIOp, arith::SubIOp,
                                     arith::MinSIOp, arith::MaxSIOp>(op))
    return {};
  Value x = get(op->getOperand(0), isUpper);
  Value y = get(op->getOperand(1), isUpper != isa<arith::SubIOp>(op));
  if (!x || !y)
    return (isUpper ? isa<arith::MinSIOp>(op) : isa<arith::MaxSIOp>(op))
               ? (x ? x : y)
               : Value();
  return b.reapply(op, {x, y}, x.getType());
}

Value attn::emitBound(ScalarBuilder &b, Value value, bool isUpper,
                      bool takesScalars) {
  return Bounder{b, takesScalars}.get(value, isUpper);
}
