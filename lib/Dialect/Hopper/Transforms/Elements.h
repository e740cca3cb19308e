//===- Elements.h - One element of a tile -----------------------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_ELEMENTS_H
#define ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_ELEMENTS_H

#include "attn/Dialect/Attn/IR/IntegerRanges.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::hopper {

/// Emits scalar code for the element in the first row and in `column`, or with
/// `runsDown` for that of the transpose.
struct ElementBuilder {
  Value compute(Value value);
  Value computeLoad(attn::LoadOp load);
  Value exists(attn::RangeOp range, Value position);

  attn::ScalarBuilder &b;
  Value column;
  /// Whether that element lies within the range of its tile.
  function_ref<bool(Value)> keepsRange;
  /// The pure scalars of this block are computed again, and others used as they
  /// are.
  Block *copiesScalars = nullptr;
  bool runsDown = false;
  IRMapping elements;
  attn::IntegerRanges ranges;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_ELEMENTS_H
