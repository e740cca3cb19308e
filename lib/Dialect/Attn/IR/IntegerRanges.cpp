//===- IntegerRanges.cpp - What integers can be, whatever the inputs ------===//

#include "attn/Dialect/Attn/IR/IntegerRanges.h"

#include "attn/Dialect/Attn/IR/Flow.h"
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

static int64_t getLow(const ConstantRange &range) {
  return range.getSignedMin().getSExtValue();
}

static int64_t getHigh(const ConstantRange &range) {
  return range.getSignedMax().getSExtValue();
}

static ConstantRange getStored(ViewType view) {
  unsigned bits = view.getElementType().getIntOrFloatBitWidth();
  return view.getElementType().isUnsignedInteger()
             ? ConstantRange::getFull(bits).zeroExtend(64)
             : ConstantRange::getFull(bits).sextOrTrunc(64);
}

/// The scalar that all elements are, or null.
static Value getUniform(Value value) {
  value = getUnrepeated(value);
  return isTile(value.getType()) ? Value() : value;
}

ConstantRange IntegerRanges::computePositions(RangeOp range) {
  ConstantRange all =
      get(range.getFirst()).add(between(0, range.getSize() - 1));
  int64_t low = std::max(getLow(all), range.getStart()
                                          ? getLow(get(range.getStart()))
                                          : INT64_MIN),
          stop = getHigh(get(range.getStop()));
  return low < stop ? between(low, std::min(getHigh(all), stop - 1)) : all;
}

/// Quotients or remainders by one divisor have one sign, whichever that is.
ConstantRange IntegerRanges::computeDifference(Value x, Value y) {
  Operation *left = getUnrepeated(x).getDefiningOp(),
            *right = getUnrepeated(y).getDefiningOp();
  auto keepsSign = [&](Operation *op) {
    return isa<ModOp>(op) || get(op->getOperand(0)).isAllNonNegative();
  };
  if (isa_and_nonnull<DivOp, ModOp>(left) && right &&
      left->getName() == right->getName() && getUniform(left->getOperand(1)) &&
      getUniform(left->getOperand(1)) == getUniform(right->getOperand(1)) &&
      keepsSign(left) && keepsSign(right))
    return around(get(x).unionWith(get(y), ConstantRange::Signed));
  return get(x).sub(get(y));
}

ConstantRange IntegerRanges::compute(Operation *op, unsigned bits) {
  if (APInt constant; matchPattern(op, m_ConstantInt(&constant)))
    return constant;
  auto in = [&](unsigned i) { return get(op->getOperand(i)); };
  ConstantRange any = ConstantRange::getFull(bits);
  return llvm::TypeSwitch<Operation *, ConstantRange>(op)
      .Case([](SizeOp) { return between(0, INT32_MAX); })
      .Case<LoadOp, GatherOp, BoundsOp>([&](auto access) {
        return bits == 64 ? getStored(access.getView().getType()) : any;
      })
      .Case([&](IotaOp iota) {
        auto range = iota.getRange().getDefiningOp<RangeOp>();
        return range ? computePositions(range) : any;
      })
      .Case<BroadcastOp, TransposeOp, SliceOp>([&](auto) { return in(0); })
      .Case([&](arith::ExtSIOp) { return in(0).signExtend(bits); })
      .Case([&](arith::ExtUIOp) { return in(0).zeroExtend(bits); })
      .Case([&](arith::TruncIOp) { return in(0).truncate(bits); })
      .Case([&](arith::AddIOp) { return in(0).add(in(1)); })
      .Case([&](arith::SubIOp sub) {
        return computeDifference(sub.getLhs(), sub.getRhs());
      })
      .Case([&](arith::MulIOp) { return in(0).smul_fast(in(1)); })
      .Case([&](arith::MinSIOp) { return in(0).smin(in(1)); })
      .Case([&](arith::MinUIOp) { return in(0).umin(in(1)); })
      .Case([&](arith::MaxSIOp) {
        return isMagnitude(op) ? in(0).abs() : in(0).smax(in(1));
      })
      .Case<arith::AndIOp, arith::OrIOp, arith::XOrIOp>([&](auto) {
        unsigned width =
            std::max(in(0).getMinSignedBits(), in(1).getMinSignedBits());
        ConstantRange bitwise = isa<arith::AndIOp>(op) ? in(0).binaryAnd(in(1))
                                : isa<arith::OrIOp>(op)
                                    ? in(0).binaryOr(in(1))
                                    : in(0).binaryXor(in(1));
        return bitwise.intersectWith(
            ConstantRange::getFull(std::max(width, 1U)).sextOrTrunc(bits),
            ConstantRange::Signed);
      })
      .Case([&](arith::ShLIOp) {
        return in(1).getUnsignedMax().ult(bits) ? in(0).shl(in(1)) : any;
      })
      .Case([&](arith::ShRSIOp) {
        return in(1).getUnsignedMax().ult(bits) ? in(0).ashr(in(1)) : any;
      })
      .Case([&](arith::DivUIOp) {
        return ConstantRange::getNonEmpty(APInt(bits, 0),
                                          in(0).getUnsignedMax() + 1);
      })
      .Case([&](arith::SelectOp) {
        return in(1).unionWith(in(2), ConstantRange::Signed);
      })
      .Case([&](DivOp) {
        int64_t least = getLow(in(1));
        if (least <= 0)
          return around(in(0));
        return between(
            llvm::divideFloorSigned(std::min<int64_t>(getLow(in(0)), 0), least),
            std::max<int64_t>(getHigh(in(0)), 0) / least);
      })
      .Case([&](ModOp) {
        return between(std::min<int64_t>(getLow(in(1)), -1) + 1,
                       std::max<int64_t>(getHigh(in(1)), 1) - 1);
      })
      .Default([&](Operation *) { return any; });
}

/// All that loops and branches may pass into `value`.
ConstantRange IntegerRanges::computeCarried(Value value, unsigned bits) {
  // What depends on itself may be anything.
  known.try_emplace(value, ConstantRange::getFull(bits));
  ConstantRange range = ConstantRange::getEmpty(bits);
  for (Value origin : getOrigins(value))
    range = range.unionWith(get(origin), ConstantRange::Signed);
  return range;
}

ConstantRange IntegerRanges::get(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  unsigned bits = getElementTypeOrSelf(value).getIntOrFloatBitWidth();
  ConstantRange range =
      !getIncomingValues(value).empty() ? computeCarried(value, bits)
      : value.getDefiningOp()           ? compute(value.getDefiningOp(), bits)
                                        : ConstantRange::getFull(bits);
  return known.insert_or_assign(value, range).first->second;
}

bool attn::isMagnitude(Operation *op) {
  auto negated = isa<arith::MaxSIOp>(op)
                     ? op->getOperand(1).getDefiningOp<arith::SubIOp>()
                     : nullptr;
  return negated && getConstantNumber(negated.getLhs()) == 0 &&
         negated.getRhs() == op->getOperand(0);
}

bool IntegerRanges::neverWraps(Operation *op) {
  unsigned x = get(op->getOperand(0)).getMinSignedBits(),
           y = get(op->getOperand(1)).getMinSignedBits();
  return (isa<arith::MulIOp>(op) ? x + y : std::max(x, y) + 1) <=
         getElementTypeOrSelf(op->getResult(0)).getIntOrFloatBitWidth();
}

static bool isMultipleOf(Value value, int64_t divisor,
                         DenseMap<Value, bool> &known) {
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    return *constant % divisor == 0;
  if (known.contains(value))
    return known[value];
  Operation *op = value.getDefiningOp();
  auto isMultiple = [&](Value operand) {
    return isMultipleOf(operand, divisor, known);
  };
  bool result = isa_and_nonnull<arith::SelectOp>(op)
                    ? llvm::all_of(op->getOperands().drop_front(), isMultiple)
                : isa_and_nonnull<arith::MulIOp>(op)
                    ? llvm::any_of(op->getOperands(), isMultiple)
                    : isa_and_nonnull<arith::AddIOp, arith::SubIOp>(op) &&
                          llvm::all_of(op->getOperands(), isMultiple);
  return known[value] = result;
}

bool attn::isMultipleOf(Value value, int64_t divisor) {
  DenseMap<Value, bool> known;
  return ::isMultipleOf(value, divisor, known);
}
