//===- Elementwise.cpp - Lowers arith and math ops on tiles and scalars ---===//

#include "KernelLowering.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::hopper;

bool hopper::isLowerableElementwise(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return attn::getConstantNumber(constant).has_value();
  if (isa<math::AbsFOp, math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op,
          math::TanhOp, math::SqrtOp, math::RsqrtOp, math::FloorOp>(op))
    return true;
  return isa<arith::ArithDialect>(op->getDialect()) &&
         op->hasTrait<OpTrait::Elementwise>() && op->getNumResults() == 1 &&
         !isa<arith::BitcastOp, arith::CeilDivSIOp, arith::CeilDivUIOp,
              arith::FloorDivSIOp, arith::RemFOp>(op);
}

void KernelLowering::lower(arith::ConstantOp op) {
  Type element = getElementTypeOrSelf(op.getType());
  APInt integer;
  Value value = matchPattern(op.getValue(), m_ConstantInt(&integer))
                    ? b.integer(element, integer.getSExtValue())
                    : b.f32(static_cast<float>(*attn::getConstantNumber(op)));
  set(op, b.generate(element, 1, 1, [&](int64_t, int64_t) { return value; }));
}

void KernelLowering::lower(arith::SelectOp op) {
  Fragment condition = get(op.getCondition());
  Fragment x = get(op.getTrueValue());
  if (condition.rows * condition.cols > 1 ||
      (!x.isPacked() && x.element.isIntOrFloat()))
    return lowerElementwise(op);
  // One condition picks whole registers, whatever they hold.
  Values chosen;
  for (auto [a, c] :
       llvm::zip(flatten(op.getTrueValue()), flatten(op.getFalseValue())))
    chosen.push_back(b.select(condition.values[0], a, c));
  unflatten(op.getResult(), chosen);
}

Value KernelLowering::lowerDivision(bool isRemainder, Value x, Value y) {
  Value isZero = b.eq(y, 0);
  Value divisor = b.select(isZero, b.i64(1), y);
  std::optional<double> constant = attn::getConstantNumber(y);
  if (constant > 0 && constant < 0x1p53 &&
      llvm::isPowerOf2_64(static_cast<uint64_t>(*constant)))
    return isRemainder
               ? b.both(x, b.sub(y, 1))
               : b.emit<arith::ShRSIOp>(
                     x, b.i64(llvm::Log2_64(static_cast<uint64_t>(*constant))));
  Value quotient = b.emit<arith::DivSIOp>(x, divisor);
  Value remainder = b.emit<arith::RemSIOp>(x, divisor);
  Value roundsUp = b.both(b.ne(remainder, 0), b.lt(b.flip(x, divisor), 0));
  if (isRemainder)
    return b.select(roundsUp, b.add(remainder, divisor), remainder);
  return b.select(isZero, b.i64(0), b.sub(quotient, b.widen(roundsUp)));
}

Value KernelLowering::lowerElement(Operation *op, ValueRange operands) {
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
        return lowerDivision(isa<attn::ModOp>(op), x, operands[1]);
      })
      .Case([&](arith::FPToSIOp) {
        return b.intrinsic("llvm.fptosi.sat", type, x);
      })
      .Case([&](arith::DivFOp) -> Value {
        if (!attn::isTile(op->getResult(0).getType()))
          return b.emit<arith::DivFOp>(x, operands[1]);
        std::optional<double> divisor = attn::getConstantNumber(operands[1]);
        return divisor ? times(x, 1 / *divisor)
                       : b.fmul(x, b.reciprocal(operands[1]));
      })
      .Case([&](math::AbsFOp) { return b.fabs(x); })
      .Case([&](math::Exp2Op) { return b.exp2(x); })
      .Case([&](math::ExpOp) { return b.exp2(times(x, llvm::numbers::log2e)); })
      .Case([&](math::Log2Op) { return b.log2(x); })
      .Case([&](math::LogOp) { return times(b.log2(x), llvm::numbers::ln2); })
      .Case([&](math::TanhOp) {
        // tanh.approx has 11 bits, which a soft cap of 50 would turn into an
        // error of 2% in a weight.
        Value power = b.exp2(times(x, 2 * llvm::numbers::log2e));
        return b.fma(b.reciprocal(b.fadd(power, b.f32(1))), b.f32(-2),
                     b.f32(1));
      })
      .Case([&](math::SqrtOp) {
        return b.intrinsic("llvm.nvvm.sqrt.approx.f", f32, x);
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

void KernelLowering::lowerElementwise(Operation *op) {
  Value result = op->getResult(0);
  Type element = getElementTypeOrSelf(result);
  auto operands = llvm::map_to_vector<3>(
      op->getOperands(), [&](Value operand) { return get(operand); });
  if (operands[0].element.isInteger(64)) {
    if (isa<arith::AddIOp, arith::SubIOp>(op))
      return set(result, b.addIndices(operands[0], operands[1],
                                      isa<arith::AddIOp>(op) ? 1 : -1));
    if (isa<arith::MulIOp>(op))
      return set(result, b.multiplyIndices(operands[0], operands[1]));
    if (auto comparison = dyn_cast<arith::CmpIOp>(op))
      return set(result, b.compareIndices(comparison.getPredicate(),
                                          operands[0], operands[1]));
  }
  if (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op) &&
      element.isInteger(1))
    return set(result,
               b.combineMasks(operands[0], operands[1], [&](Value x, Value y) {
                 return isa<arith::AndIOp>(op)  ? b.both(x, y)
                        : isa<arith::OrIOp>(op) ? b.either(x, y)
                                                : b.flip(x, y);
               }));
  if (const Fragment &x = operands[0];
      isa<arith::SIToFPOp>(op) && x.form == Fragment::Affine) {
    // One conversion for each row, since conversions are slow. Exact below
    // 2^24.
    return set(
        result,
        b.generate(element, x.rows, x.cols, [&](int64_t row, int64_t col) {
          Value first =
              b.emit<arith::SIToFPOp>(b.getF32Type(), b.at(x, row, 0));
          return b.fadd(
              first, b.f32(static_cast<float>(x.step * getColumnOffset(col))));
        }));
  }
  // A product that nothing else sees need not be rounded before it is added.
  for (unsigned i = 0;
       isa<arith::AddFOp, arith::SubFOp>(op) && element.isF32() && i < 2; ++i) {
    auto product = op->getOperand(i).getDefiningOp<arith::MulFOp>();
    if (!product || !product->hasOneUse() ||
        !attn::isMatrix(result.getType()) || operands[i].cols == 1)
      continue;
    auto fuse = [&](ValueRange v) {
      auto negatedIf = [&](bool negate, Value x) {
        return negate && isa<arith::SubFOp>(op) ? b.emit<arith::NegFOp>(x) : x;
      };
      return b.fma(negatedIf(i == 1, v[0]), v[1], negatedIf(i == 0, v[2]));
    };
    return set(result, b.map(element,
                             {get(product.getLhs()), get(product.getRhs()),
                              operands[1 - i]},
                             fuse));
  }
  set(result, b.map(element, operands, [&](ValueRange values) {
    return lowerElement(op, values);
  }));
}
