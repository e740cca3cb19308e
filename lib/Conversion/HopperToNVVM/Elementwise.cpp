//===- Elementwise.cpp - Lowers arith and math ops on tiles and scalars ---===//

#include "Lowering.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::hopper;

bool hopper::isLowerableElementwise(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return attn::getConstantNumber(constant).has_value();
  if (isa<math::AbsFOp, math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op,
          math::TanhOp, math::SqrtOp, math::RsqrtOp, math::FloorOp,
          math::FmaOp>(op))
    return true;
  return isa<arith::ArithDialect>(op->getDialect()) &&
         op->hasTrait<OpTrait::Elementwise>() && op->getNumResults() == 1 &&
         (!isa<arith::BitcastOp>(op) ||
          getElementTypeOrSelf(op->getResult(0)).getIntOrFloatBitWidth() ==
              32) &&
         !isa<arith::CeilDivSIOp, arith::CeilDivUIOp, arith::FloorDivSIOp,
              arith::RemFOp>(op);
}

namespace {
struct ElementwiseLowering : Lowering {
  void lower(arith::ConstantOp op);
  void lower(arith::SelectOp op);
  void lower(attn::BroadcastOp op);
  void lower(attn::SizeOp op);
  Value divide(arith::DivFOp op, Value x, Value y);
  Value tanh(Value x);
  Value logarithm(Value x, bool isNatural);
  Value lowerElement(Operation *op, ValueRange operands);
  std::optional<Fragment> lowerCompactly(Operation *op,
                                         ArrayRef<Fragment> operands);
  std::optional<Fragment> lowerAsFma(Operation *op,
                                     ArrayRef<Fragment> operands);
  void lowerOther(Operation *op);
};
} // namespace

void ElementwiseLowering::lower(arith::ConstantOp op) {
  Type element = getElementTypeOrSelf(op.getType());
  APInt integer;
  Value value = matchPattern(op.getValue(), m_ConstantInt(&integer))
                    ? b.integer(element, integer.getSExtValue())
                    : b.f32(static_cast<float>(*attn::getConstantNumber(op)));
  set(op, b.generate(element, 1, 1, [&](int64_t, int64_t) { return value; }));
}

void ElementwiseLowering::lower(arith::SelectOp op) {
  Fragment condition = get(op.getCondition());
  Fragment x = get(op.getTrueValue());
  if (condition.rows * condition.cols > 1 ||
      (!x.isPacked() && x.element.isIntOrFloat()))
    return lowerOther(op);
  // One condition picks whole registers, whatever they hold.
  Values chosen;
  for (auto [a, c] :
       llvm::zip(flatten(op.getTrueValue()), flatten(op.getFalseValue())))
    chosen.push_back(b.select(condition.values[0], a, c));
  unflatten(op.getResult(), chosen);
}

/// A row is the same in all consumers, so each takes its share of one that
/// meets a tile held by columns.
void ElementwiseLowering::lower(attn::BroadcastOp op) {
  Fragment source = get(op.getSource());
  if (!b.holding.isByColumns || source.cols <= b.holding.colSlots)
    return set(op, source);
  set(op, b.generate(
              source.element, 1, b.holding.colSlots, [&](int64_t, int64_t col) {
                Value element = b.at(source, 0, col);
                for (int64_t consumer = 1; consumer < b.consumers; ++consumer)
                  element = b.select(
                      b.eq(b.getConsumer(), consumer),
                      b.at(source, 0, consumer * b.holding.colSlots + col),
                      element);
                return element;
              }));
}

void ElementwiseLowering::lower(attn::SizeOp op) {
  set(op, abi.sizes[op.getSizeName()]);
}

static bool isRelaxed(Operation *op) {
  return arith::bitEnumContainsAll(
      cast<arith::ArithFastMathInterface>(op).getFastMathFlagsAttr().getValue(),
      arith::FastMathFlags::afn);
}

/// Whether all of a row, or all of a column, has one value.
static bool isShared(const Fragment &x) { return x.rows == 1 || x.cols == 1; }

/// A relaxed quotient is within 2 units in the last place, or 8 for a divisor
/// beyond 2^126.
Value ElementwiseLowering::divide(arith::DivFOp op, Value x, Value y) {
  if (!isRelaxed(op))
    return b.emit<arith::DivFOp>(x, y);
  if (std::optional<double> divisor = attn::getConstantNumber(y);
      divisor && std::isnormal(static_cast<float>(1 / *divisor)))
    return b.fmul(x, b.f32(static_cast<float>(1 / *divisor)));
  if (isShared(get(op.getRhs())))
    return b.fmul(x, b.inlinePtx("rcp.approx.f32 $0, $1;", "=f,f",
                                 b.getF32Type(), y, /*hasEffects=*/false)[0]);
  return attn::getConstantNumber(x) == 1
             ? b.reciprocal(y)
             : b.intrinsic("llvm.nvvm.div.full", b.getF32Type(), {x, y});
}

/// tanh.approx has 11 bits, which a soft cap of 50 would turn into an error of
/// 2% in a weight. The formula cancels near 0, so there a series takes over.
Value ElementwiseLowering::tanh(Value x) {
  Value power = b.exp2(b.fmul(x, b.f32(2 * llvm::numbers::log2ef)));
  Value far = b.fma(b.reciprocal(b.fadd(power, b.f32(1))), b.f32(-2), b.f32(1));
  Value square = b.fmul(x, x);
  Value near = b.fmul(x, b.fma(square, b.f32(-0.33297F), b.f32(1)));
  return b.select(b.fcompare(arith::CmpFPredicate::OLT, square, b.f32(0x1p-8F)),
                  near, far);
}

/// Near 1, lg2.approx has only an absolute bound, so there a series takes over.
Value ElementwiseLowering::logarithm(Value x, bool isNatural) {
  Value t = b.fsub(x, b.f32(1)), series = b.f32(0);
  for (int term = 6; term > 0; --term)
    series = b.fma(
        series, t,
        b.f32((term % 2 ? 1 : -1) * (isNatural ? 1 : llvm::numbers::log2ef) /
              static_cast<float>(term)));
  Value far =
      isNatural ? b.fmul(b.log2(x), b.f32(llvm::numbers::ln2f)) : b.log2(x);
  return b.select(
      b.fcompare(arith::CmpFPredicate::OLT, b.fabs(t), b.f32(0.125F)),
      b.fmul(t, series), far);
}

Value ElementwiseLowering::lowerElement(Operation *op, ValueRange operands) {
  Value x = operands[0];
  Type f32 = b.getF32Type();
  Type element = getElementTypeOrSelf(op->getResult(0));
  Type type = isa<FloatType>(element) ? f32 : element;
  auto times = [&](Value value, double factor) {
    return b.fmul(value, b.f32(static_cast<float>(factor)));
  };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case<arith::ExtFOp, arith::TruncFOp>([&](auto) { return x; })
      .Case<attn::DivOp, attn::ModOp>([&](auto) {
        return b.divideDown(isa<attn::ModOp>(op), x, operands[1]);
      })
      .Case([&](arith::FPToSIOp) {
        return b.intrinsic("llvm.fptosi.sat", type, x);
      })
      .Case([&](arith::DivFOp quotient) {
        return divide(quotient, x, operands[1]);
      })
      .Case([&](math::FmaOp) { return b.fma(x, operands[1], operands[2]); })
      .Case([&](math::AbsFOp) { return b.fabs(x); })
      .Case([&](math::Exp2Op) { return b.exp2(x); })
      .Case([&](math::ExpOp) { return b.exp2(times(x, llvm::numbers::log2e)); })
      .Case<math::LogOp, math::Log2Op>(
          [&](auto) { return logarithm(x, isa<math::LogOp>(op)); })
      .Case([&](math::TanhOp) { return tanh(x); })
      .Case([&](math::SqrtOp) {
        return b.intrinsic(
            isRelaxed(op) ? "llvm.nvvm.sqrt.approx.f" : "llvm.sqrt", f32, x);
      })
      .Case([&](math::RsqrtOp) {
        return b.intrinsic("llvm.nvvm.rsqrt.approx.f", f32, x);
      })
      .Case([&](math::FloorOp) { return b.intrinsic("llvm.floor", f32, x); })
      .Default([&](Operation *) {
        Operation *scalar = b.clone(*op);
        scalar->setOperands(operands);
        scalar->getResult(0).setType(type);
        return scalar->getResult(0);
      });
}

/// Keeps indices and masks in their compact forms, where that is exact.
std::optional<Fragment>
ElementwiseLowering::lowerCompactly(Operation *op,
                                    ArrayRef<Fragment> operands) {
  const Fragment &x = operands.front(), &y = operands.back();
  if (x.element.isInteger(64)) {
    if (isa<arith::AddIOp, arith::SubIOp>(op) && lowered.ranges.neverWraps(op))
      return b.addIndices(x, y, isa<arith::AddIOp>(op) ? 1 : -1);
    if (isa<arith::MulIOp>(op) && lowered.ranges.neverWraps(op))
      return b.multiplyIndices(x, y);
    if (auto comparison = dyn_cast<arith::CmpIOp>(op))
      return b.compareIndices(comparison.getPredicate(), x, y);
  }
  if (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op) &&
      x.element.isInteger(1))
    return b.combineMasks(x, y, [&](Value u, Value v) {
      return isa<arith::AndIOp>(op)  ? b.both(u, v)
             : isa<arith::OrIOp>(op) ? b.either(u, v)
                                     : b.flip(u, v);
    });
  // One conversion for each row, since conversions are slow. With short steps
  // it is exact below 2^23.
  if (!isa<arith::SIToFPOp>(op) || x.form != Fragment::Affine ||
      std::abs(x.step) > 1024)
    return std::nullopt;
  return b.generate(
      getElementTypeOrSelf(op->getResult(0)), x.rows, x.cols,
      [&](int64_t row, int64_t col) {
        Value first = b.emit<arith::SIToFPOp>(b.getF32Type(), b.at(x, row, 0));
        return b.fadd(first,
                      b.f32(static_cast<float>(x.step * getColumnOffset(col))));
      });
}

/// A product that nothing else sees need not be rounded before it is added.
std::optional<Fragment>
ElementwiseLowering::lowerAsFma(Operation *op, ArrayRef<Fragment> operands) {
  if (!isa<arith::AddFOp, arith::SubFOp>(op) || !operands[0].element.isF32() ||
      !attn::isMatrix(op->getResult(0).getType()))
    return std::nullopt;
  for (unsigned i : {0, 1}) {
    auto product = op->getOperand(i).getDefiningOp<arith::MulFOp>();
    if (!product || !product->hasOneUse() ||
        product->hasAttr(attn::kRoundedAttribute) || isShared(operands[i]))
      continue;
    auto negatedIf = [&](bool negate, Value x) {
      return negate && isa<arith::SubFOp>(op) ? b.emit<arith::NegFOp>(x) : x;
    };
    return b.map(
        b.getF32Type(),
        {get(product.getLhs()), get(product.getRhs()), operands[1 - i]},
        [&](ValueRange v) {
          return b.fma(negatedIf(i == 1, v[0]), v[1], negatedIf(i == 0, v[2]));
        });
  }
  return std::nullopt;
}

void ElementwiseLowering::lowerOther(Operation *op) {
  Value result = op->getResult(0);
  auto operands = llvm::map_to_vector<3>(
      op->getOperands(), [&](Value operand) { return get(operand); });
  std::optional<Fragment> special = lowerCompactly(op, operands);
  if (special || (special = lowerAsFma(op, operands)))
    return set(result, *special);
  set(result,
      b.map(getElementTypeOrSelf(result), operands,
            [&](ValueRange values) { return lowerElement(op, values); }));
}

bool hopper::lowerElementwise(const Lowering &lowering, Operation *op) {
  if (lowerAs<ElementwiseLowering, arith::ConstantOp, arith::SelectOp,
              attn::BroadcastOp, attn::SizeOp>(lowering, op))
    return true;
  if (!op->hasTrait<OpTrait::Elementwise>())
    return false;
  ElementwiseLowering{lowering}.lowerOther(op);
  return true;
}
