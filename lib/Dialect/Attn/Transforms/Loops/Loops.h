//===- Loops.h - What the passes on loops share -----------------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_LOOPS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_LOOPS_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

#include "mlir/IR/IRMapping.h"

namespace mlir::attn {

/// The results of `attn.find_run`.
struct Run {
  static Run take(ValueRange &values) {
    ValueRange four = takeFront(values, 4);
    return {four[0], four[1], four[2], four[3]};
  }
  Values flatten() const { return {begin, middle, end, next}; }

  Value begin, middle, end, next;
};

/// Plans an `attn.find_run` with `sweep`'s classifier.
inline Run planRun(ScalarBuilder &b, SweepOp sweep, Value from,
                   IRMapping mapping) {
  Values planned = b.plan([&] {
    bool takesSpans = !sweep.getClassify().getArgument(1).use_empty();
    auto search = FindRunOp::create(
        b, from, mapping.lookupOrDefault(sweep.getCount()), takesSpans);
    sweep.getClassify().cloneInto(&search.getClassify(), mapping);
    return Values(search.getResults());
  });
  ValueRange values = planned;
  return Run::take(values);
}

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

/// Puts the body of `loop` in its place, for the first few of `indices`.
inline void inlineBody(ParallelOp loop, ValueRange indices) {
  Block *body = loop.getBody();
  body->getTerminator()->erase();
  IRRewriter(loop).inlineBlockBefore(
      body, loop, indices.take_front(body->getNumArguments()));
  loop.erase();
}

/// Moves `tiles` into a loop that runs once for each tile, and gives the tile's
/// fields there. `planNext` takes those of the tile before, or none, and gives
/// whether there is another tile, then its fields.
inline ValueRange loopOverTiles(ScalarBuilder &b, ParallelOp tiles,
                                function_ref<Values(ValueRange)> planNext) {
  b.loop(
      b.plan([&] { return planNext({}); }),
      [&](ValueRange tile) {
        return join(b.ne(tile[0], 0), tile.drop_front());
      },
      [&](ValueRange fields) {
        tiles->moveBefore(b.getBlock(), b.getInsertionPoint());
        return b.plan([&] { return planNext(fields); });
      });
  RetireOp::create(b);
  return tiles->getBlock()->getArguments();
}

/// The values that some loops in a row carry, each from one loop into the next.
struct Merging {
  /// Returns why the parts of these loops cannot be merged, or nothing.
  StringRef analyze(ArrayRef<SweepOp> sweeps);

  /// For each: where it enters, what it is at the end, and its rule in an
  /// `attn.join`.
  SmallVector<OpOperand *> inits;
  Values results;
  SmallVector<Attribute> rules;

private:
  bool add(SweepOp sweep);
};

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_LOOPS_H
