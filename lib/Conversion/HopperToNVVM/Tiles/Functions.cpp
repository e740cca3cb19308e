//===- Functions.cpp - The functions of one float -------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// tanh.approx has 11 bits, which a soft cap of 50 would turn into an error of
/// 2% in a weight. The formula cancels near 0, so there a series takes over.
static Value tanh(ThreadBuilder &b, Value x) {
  Value power = b.exp2(b.fmul(x, b.f32(2 * llvm::numbers::log2ef)));
  Value far = b.fma(b.reciprocal(b.fadd(power, b.f32(1))), b.f32(-2), b.f32(1));
  Value square = b.fmul(x, x);
  Value near = b.fmul(x, b.fma(square, b.f32(-0.33297F), b.f32(1)));
  return b.select(b.fcompare(arith::CmpFPredicate::OLT, square, b.f32(0x1p-8F)),
                  near, far);
}

/// Near 1, lg2.approx has only an absolute bound, so there a series takes over.
/// `t` is `x - 1`, or null for a whole number.
static Value logarithm(ThreadBuilder &b, Value x, Value t, bool isNatural) {
  Value far = t ? b.log2(x)
                : b.intrinsic("llvm.nvvm.lg2.approx.ftz.f", b.getF32Type(), x);
  far = isNatural ? b.fmul(far, b.f32(llvm::numbers::ln2f)) : far;
  if (!t)
    return far;
  Value series = b.f32(0);
  for (int term = 6; term > 0; --term)
    series = b.fma(
        series, t,
        b.f32((term % 2 ? 1 : -1) * (isNatural ? 1 : llvm::numbers::log2ef) /
              static_cast<float>(term)));
  return b.select(
      b.fcompare(arith::CmpFPredicate::OLT, b.fabs(t), b.f32(0.125F)),
      b.fmul(t, series), far);
}

/// The hardware is accurate within one turn, so whole turns are taken off
/// first, with twice the bits of an f32.
static Value sine(ThreadBuilder &b, Value x, bool isCosine) {
  constexpr double kTurns = 0.5 * llvm::numbers::inv_pi;
  constexpr auto kHigh = static_cast<float>(kTurns);
  Value whole =
      b.intrinsic("llvm.roundeven", b.getF32Type(), b.fmul(x, b.f32(-kHigh)));
  Value turns = b.fma(x, b.f32(static_cast<float>(kTurns - kHigh)),
                      b.fma(x, b.f32(kHigh), whole));
  return b.intrinsic(
      isCosine ? "llvm.nvvm.cos.approx.f" : "llvm.nvvm.sin.approx.f",
      b.getF32Type(), b.fmul(turns, b.f32(2 * llvm::numbers::pif)));
}

/// The polynomial is a minimax fit of log2(erfc(x)) / x up to 4. The formula
/// cancels near 0, so there a series takes over.
static Value errorFunction(ThreadBuilder &b, Value x) {
  Value size = b.fabs(x), power = b.f32(-0.0029961433F);
  for (float coefficient :
       {0.029797391F, -0.14893706F, -0.91837645F, -1.6279082F})
    power = b.fma(power, size, b.f32(coefficient));
  Value far = LLVM::CopySignOp::create(
      b, b.fsub(b.f32(1), b.exp2(b.fmul(power, size))), x);
  Value near =
      b.fmul(x, b.fma(b.fmul(x, x), b.f32(-0.37573F), b.f32(1.128379F)));
  return b.select(b.fcompare(arith::CmpFPredicate::OLT, size, b.f32(0.0625F)),
                  near, far);
}

Value hopper::applyFunction(ThreadBuilder &b, Operation *op, Value x) {
  Type f32 = b.getF32Type();
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](math::AbsFOp) { return b.fabs(x); })
      .Case([&](math::Exp2Op) { return b.exp2(x); })
      .Case([&](math::ExpOp) {
        return b.exp2(b.fmul(x, b.f32(llvm::numbers::log2ef)));
      })
      .Case<math::LogOp, math::Log2Op>([&](auto) {
        bool isWhole = op->getOperand(0).getDefiningOp<arith::SIToFPOp>();
        return logarithm(b, x, isWhole ? Value() : b.fsub(x, b.f32(1)),
                         isa<math::LogOp>(op));
      })
      .Case([&](math::Log1pOp) {
        return logarithm(b, b.fadd(x, b.f32(1)), x, true);
      })
      .Case<math::SinOp, math::CosOp>(
          [&](auto) { return sine(b, x, isa<math::CosOp>(op)); })
      .Case([&](math::ErfOp) { return errorFunction(b, x); })
      .Case([&](math::TanhOp) { return tanh(b, x); })
      .Case([&](math::SqrtOp) {
        return b.intrinsic(
            isRelaxed(op) ? "llvm.nvvm.sqrt.approx.f" : "llvm.sqrt", f32, x);
      })
      .Case([&](math::RsqrtOp) {
        return b.intrinsic("llvm.nvvm.rsqrt.approx.f", f32, x);
      })
      .Case([&](math::FloorOp) { return b.intrinsic("llvm.floor", f32, x); })
      .Case([&](math::RoundEvenOp) {
        return b.intrinsic("llvm.roundeven", f32, x);
      })
      .Default(Value());
}
