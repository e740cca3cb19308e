//===- Splittable.h - Whether a loop's parts can be merged ------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_SPLITTABLE_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_SPLITTABLE_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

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

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_SPLITTABLE_H
