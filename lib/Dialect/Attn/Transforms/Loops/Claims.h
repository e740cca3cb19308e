//===- Claims.h - For the passes that deal out tiles ------------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_CLAIMS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_CLAIMS_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

inline Value multiply(ScalarBuilder &b, ValueRange counts) {
  Value product = b.i32(1);
  for (Value count : counts)
    product = b.mul(product, count);
  return product;
}

/// The product in 64 bits, or 2^31 if it is larger.
inline Value multiplyWide(ScalarBuilder &b, ValueRange counts) {
  Value product = b.i64(1);
  for (Value count : counts)
    product = b.min(b.mul(product, b.widen(count)), int64_t{1} << 31);
  return product;
}

/// The digits of `number`, with the last one changing fastest.
inline Values toDigits(ScalarBuilder &b, Value number, ValueRange counts) {
  Values digits(counts.size());
  for (size_t i = counts.size(); i-- > 0;) {
    Value radix = b.max(counts[i], 1);
    digits[i] = i == 0 ? number : b.urem(number, radix);
    number = b.udiv(number, radix);
  }
  return digits;
}

/// An `attn.find_owner` that starts at `place`, and the place that it finds.
inline Values findOwner(ScalarBuilder &b, Value item, ValueRange place,
                        Value count, function_ref<Value(Value)> getSize) {
  if (getConstantNumber(count) == 1) {
    Value size = getSize(b.i32(0)), isInside = b.below(item, size);
    return {b.select(isInside, b.i32(0), 1),
            b.select(isInside, b.i32(0), size)};
  }
  auto search = FindOwnerOp::create(b, item, place[0], place[1], count);
  OpBuilder::InsertionGuard guard(b);
  YieldOp::create(b, getSize(b.enter(search.getSize(), item.getType())[0]));
  return search.getResults();
}

/// The loop over tiles. A plan yields whether there is a tile, then what `body`
/// takes. `body` ends with the next plan.
inline void loopOverTiles(ScalarBuilder &b, ValueRange firstPlan,
                          function_ref<Values(ValueRange)> body) {
  b.loop(
      firstPlan,
      [&](ValueRange tile) {
        return join(b.ne(tile[0], 0), tile.drop_front());
      },
      body);
  RetireOp::create(b);
}

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_CLAIMS_H
