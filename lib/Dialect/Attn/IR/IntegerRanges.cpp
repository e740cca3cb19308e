//===- IntegerRanges.cpp - What integers can be, whatever the inputs ------===//

#include "attn/Dialect/Attn/IR/IntegerRanges.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::attn;

using llvm::ConstantRange;

static ConstantRange between(int64_t low, int64_t high) {
  return ConstantRange::getNonEmpty(APInt(64, low, true),
                                    APInt(64, high, true) + 1);
}

/// From minus the largest size in `range` to that size.
static ConstantRange around(const ConstantRange &range) {
  APInt size = range.abs().getUnsignedMax();
  return size.isNegative() ? ConstantRange::getFull(64)
                           : ConstantRange::getNonEmpty(-size, size + 1);
}

ConstantRange IntegerRanges::compute(Operation *op, unsigned bits) {
  if (APInt constant; matchPattern(op, m_ConstantInt(&constant)))
    return constant;
  auto in = [&](unsigned i) { return get(op->getOperand(i)); };
  return llvm::TypeSwitch<Operation *, ConstantRange>(op)
      .Case([](SizeOp) { return between(0, INT32_MAX); })
      .Case<LoadOp, GatherOp, BoundsOp>([&](auto access) {
        return bits == 64 && access.getView().getType().getElementBytes() <= 4
                   ? between(INT32_MIN, INT32_MAX)
                   : ConstantRange::getFull(bits);
      })
      .Case([&](IotaOp iota) {
        auto range = iota.getRange().getDefiningOp<RangeOp>();
        return range ? get(range.getFirst()).add(between(0, 2 * kMaxTileSide))
                     : ConstantRange::getFull(bits);
      })
      .Case<BroadcastOp, TransposeOp, SliceOp>([&](auto) { return in(0); })
      .Case([&](arith::ExtSIOp) { return in(0).signExtend(bits); })
      .Case([&](arith::ExtUIOp) { return in(0).zeroExtend(bits); })
      .Case([&](arith::TruncIOp) { return in(0).truncate(bits); })
      .Case([&](arith::AddIOp) { return in(0).add(in(1)); })
      .Case([&](arith::SubIOp) { return in(0).sub(in(1)); })
      .Case([&](arith::MulIOp) { return in(0).smul_fast(in(1)); })
      .Case([&](arith::MinSIOp) { return in(0).smin(in(1)); })
      .Case([&](arith::MaxSIOp) { return in(0).smax(in(1)); })
      .Case([&](arith::AndIOp) { return in(0).binaryAnd(in(1)); })
      .Case([&](arith::DivUIOp) {
        return ConstantRange::getNonEmpty(APInt(bits, 0),
                                          in(0).getUnsignedMax() + 1);
      })
      .Case([&](arith::SelectOp) {
        return in(1).unionWith(in(2), ConstantRange::Signed);
      })
      .Case<DivOp, arith::ShRSIOp>([&](auto) {
        return bits == 64 ? around(in(0)) : ConstantRange::getFull(bits);
      })
      .Case([&](ModOp) { return around(in(1)); })
      .Default([&](Operation *) { return ConstantRange::getFull(bits); });
}

ConstantRange IntegerRanges::get(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  unsigned bits = getElementTypeOrSelf(value).getIntOrFloatBitWidth();
  ConstantRange range = value.getDefiningOp()
                            ? compute(value.getDefiningOp(), bits)
                            : ConstantRange::getFull(bits);
  return known.try_emplace(value, range).first->second;
}

bool IntegerRanges::neverWraps(Operation *op) {
  unsigned x = get(op->getOperand(0)).getMinSignedBits(),
           y = get(op->getOperand(1)).getMinSignedBits();
  return (isa<arith::MulIOp>(op) ? x + y : std::max(x, y) + 1) <=
         getElementTypeOrSelf(op->getResult(0)).getIntOrFloatBitWidth();
}

bool attn::isMultipleOf(Value value, int64_t divisor) {
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    return *constant % divisor == 0;
  Operation *op = value.getDefiningOp();
  auto isMultiple = [&](Value operand) {
    return isMultipleOf(operand, divisor);
  };
  if (isa_and_nonnull<arith::SelectOp>(op))
    return llvm::all_of(op->getOperands().drop_front(), isMultiple);
  if (isa_and_nonnull<arith::MulIOp>(op))
    return llvm::any_of(op->getOperands(), isMultiple);
  return isa_and_nonnull<arith::AddIOp, arith::SubIOp>(op) &&
         llvm::all_of(op->getOperands(), isMultiple);
}
