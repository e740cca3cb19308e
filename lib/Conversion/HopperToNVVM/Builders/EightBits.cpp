//===- EightBits.cpp - Conversions of 8-bit numbers -----------------------===//

#include "ThreadBuilder.h"

using namespace mlir;
using namespace mlir::hopper;

/// A byte becomes the last bits of a float, from which the rest is subtracted.
static Value widenIntegers(ThreadBuilder &b, bool isSigned, Type to,
                           Value packed, int64_t which) {
  Value bytes = isSigned ? b.xori(packed, 0x80808080) : packed;
  if (to.isF16()) {
    auto pair = VectorType::get(2, to);
    Value halves = b.permuteBytes(bytes, b.i32(0x64), 0x4140 + which * 0x0202);
    Value rest = b.i32(isSigned ? 0x64806480 : 0x64006400);
    return b.bitcast(b.getI32Type(),
                     LLVM::FSubOp::create(b, b.bitcast(pair, halves),
                                          b.bitcast(pair, rest)));
  }
  auto widen = [&](int64_t byte) {
    Value real = b.bitcast(b.getF32Type(),
                           b.permuteBytes(bytes, b.i32(0x4B00), 0x5440 + byte));
    return b.bitcast(b.getI32Type(),
                     b.fsub(real, b.f32(0x1p23F + (isSigned ? 128 : 0))));
  };
  return b.permuteBytes(widen(2 * which), widen(2 * which + 1), 0x7632);
}

/// Where the chip cannot. Adding a power of two leaves the rounded number's
/// steps in the last bits of the sum.
static Value roundToByte(ThreadBuilder &b, Type element, Value x) {
  const llvm::fltSemantics &format =
      cast<FloatType>(element).getFloatSemantics();
  int64_t fractionBits = APFloat::semanticsPrecision(format) - 1,
          least = int64_t{127 + APFloat::semanticsMinExponent(format)} << 23;
  auto toBits = [&](Value real) { return b.bitcast(b.getI32Type(), real); };
  Value size = b.emit<arith::MinNumFOp>(
      b.fabs(x), b.f32(APFloat::getLargest(format).convertToFloat()));
  Value exponent = b.max(b.andi(toBits(size), 0x7F800000), least),
        power = b.add(exponent, (23 - fractionBits) << 23);
  // The pin keeps the sum out of an FMA.
  Value steps = b.sub(
      toBits(b.fadd(b.pin(size), b.bitcast(b.getF32Type(), power))), power);
  Value code = b.add(b.shr(b.sub(exponent, least), 23 - fractionBits), steps);
  return b.select(b.fcompare(arith::CmpFPredicate::UNO, x, x), b.i32(0x7F),
                  b.ori(code, b.andi(b.shr(toBits(x), 24), 0x80)));
}

Value ThreadBuilder::packBytes(Type element, ValueRange reals) {
  if (!chip->hasFp8) {
    Value word = i32(0);
    for (auto [i, real] : llvm::enumerate(reals))
      word = ori(word,
                 mul(roundToByte(*this, element, real), int64_t{1} << 8 * i));
    return word;
  }
  std::string name = attn::getFloatName(element).str();
  Value pairs = LLVM::PoisonOp::create(*this, VectorType::get(2, getI16Type()));
  for (int i : {0, 1})
    pairs = LLVM::InsertElementOp::create(
        *this, pairs,
        intrinsic("llvm.nvvm.ff.to." + name + "x2.rn", getI16Type(),
                  {reals[2 * i + 1], reals[2 * i]}),
        i32(i));
  return bitcast(getI32Type(), pairs);
}

/// Where the chip cannot. An e5m2 is the upper half of an f16. An e4m3 has
/// another bias, and only its last code is NaN.
static Value widenByBits(ThreadBuilder &b, Type from, Value packed,
                         int64_t which) {
  Value uppers = b.permuteBytes(packed, b.i32(0), 0x1404 + which * 0x2020);
  if (isa<Float8E5M2Type>(from))
    return uppers;
  Value sizes = b.shr(b.andi(uppers, 0x7F007F00), 1);
  Value nans = b.andi(b.add(sizes, 0x00800080), 0x40004000);
  Value small = b.ori(b.ori(sizes, nans), b.andi(uppers, 0x80008000));
  auto pair = VectorType::get(2, b.getF16Type());
  constexpr int64_t kTwice256 = 0x5C005C00;
  return b.bitcast(b.getI32Type(),
                   LLVM::FMulOp::create(b, b.bitcast(pair, small),
                                        b.bitcast(pair, b.i32(kTwice256))));
}

Value ThreadBuilder::widenPair(Type from, Type to, Value packed,
                               int64_t which) {
  if (from.isInteger())
    return widenIntegers(*this, from.isSignedInteger(), to, packed, which);
  Value halves;
  if (chip->hasFp8) {
    Value pair = LLVM::ExtractElementOp::create(
        *this, bitcast(VectorType::get(2, getI16Type()), packed), i32(which));
    halves = bitcast(
        getI32Type(),
        intrinsic(
            ("llvm.nvvm." + attn::getFloatName(from) + "x2.to.f16x2.rn").str(),
            VectorType::get(2, getF16Type()), pair));
  } else {
    halves = widenByBits(*this, from, packed, which);
  }
  return to.isF16() ? halves
                    : pack(to, {unpack(getF16Type(), halves, 0),
                                unpack(getF16Type(), halves, 1)});
}
