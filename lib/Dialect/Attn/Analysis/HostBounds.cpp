//===- HostBounds.cpp - Bounds that are known before a launch -------------===//

#include "attn/Dialect/Attn/Analysis/HostBounds.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Transforms/LazyCopy.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
class Bounder {
public:
  explicit Bounder(ScalarBuilder &b)
      : b(b), copy{b, [](Operation *) { return true; }} {}

  Value get(Value value, bool isUpper) {
    if (!bounds[isUpper].contains(value)) {
      Value bound = emit(value, isUpper);
      bounds[isUpper][value] = bound;
    }
    return bounds[isUpper][value];
  }

private:
  Value emit(Value value, bool isUpper);

  ScalarBuilder &b;
  LazyCopy copy;
  DenseMap<Value, Value> bounds[2];
};
} // namespace

static bool isMadeOfSizes(Value value) {
  return llvm::all_of(getSources(value), [](Value source) {
    Operation *op = source.getDefiningOp();
    return op && (isa<SizeOp, arith::ConstantOp>(op) ||
                  op->hasTrait<OpTrait::Elementwise>());
  });
}

Value Bounder::emit(Value value, bool isUpper) {
  // Every count is capped at this, which says nothing.
  if (getConstantNumber(value) == INT32_MAX)
    return {};
  if (isMadeOfSizes(value))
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
  Operation *bound = b.clone(*op);
  bound->setOperands({x, y});
  return bound->getResult(0);
}

Value attn::emitBound(ScalarBuilder &b, Value value, bool isUpper) {
  return Bounder(b).get(value, isUpper);
}
