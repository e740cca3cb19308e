//===- Rotation.h - A loop's body as a front and a back ---------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_ROTATION_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_ROTATION_H

#include "Loops.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {

/// Whether computing `op` again is cheaper than keeping its result in
/// registers.
bool isCheap(Operation *op);

/// The values of `block` from which `needed` can be computed by ops that
/// `recompute` allows.
Values findKept(Block *block, const ValueSet &needed,
                function_ref<bool(Operation *)> recompute);

/// Emits the parts of a sweep's blocks where `b` stands. Each takes a copy of
/// the code `around` the sweep.
struct Rotation {
  Rotation(ScalarBuilder &b, SweepOp sweep)
      : b(b), sweep(sweep), body(&sweep.getBody().front()) {}

  /// Divides the body. Returns why that is not possible, or nothing.
  StringRef analyze();
  void findHandedValues();
  /// Replaces the sweep by its rotated form.
  void rewrite();

  void startFront(LazyCopy &front);
  void prefetchVectors(LazyCopy &front);
  void emitStores(LazyCopy &front);
  /// Emits a back, and returns the sweep's carried values after it.
  Values finishBack(const LazyCopy &around, ValueRange pending);
  /// Emits the steps after the first of `run`, and returns what the last one
  /// hands on.
  Values sweepTheRest(LazyCopy &around, Run run, ValueRange pending);

  ScalarBuilder &b;
  SweepOp sweep;
  Block *body;
  SmallVector<DotOp> frontDots, backDots;
  /// If the back adds products to memory: their dots, and their queue and
  /// stores.
  SmallVector<DotOp> products;
  SmallVector<Operation *> backEffects;
  /// All that a back reads or computes.
  ValueSet backValues;
  /// What a front hands to the next step. The first ones stand for the sweep's
  /// carried values: in place of a back dot's result is its accumulator.
  Values handed;

private:
  Value findProducts();
  Values addSums(LazyCopy &back, ValueRange pending);
  void startProducts(LazyCopy &back);
  void emitBackEffects(LazyCopy &back);
  Values emitStep(const LazyCopy &around, ValueRange arguments,
                  ValueRange pending);
};

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_ROTATION_H
