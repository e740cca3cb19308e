//===- Ordinals.h - A number for each iteration of a loop -------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_TRANSFORMS_ORDINALS_H
#define ATTN_DIALECT_ATTN_TRANSFORMS_ORDINALS_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

/// How many items of its loop come before this one, as if the loop were not
/// reversed.
Value getOrdinal(ScalarBuilder &b, Value item);

/// Gives `within`, and perhaps `disjoint`, to the domains of the sequential
/// loops whose bounds are loaded.
void markStretches(KernelOp kernel);

/// For a loop over packed sequences, the parallel items that pick a sequence.
Values getSequenceItems(Value item);

/// A place in a temporary, and how many there are.
struct Numbering {
  Value number, count;
};

/// Below, `host` stands at the top of the kernel, and computes the count.
bool canNumber(ScalarBuilder &host, Value item);
/// A number that differs for any two combinations of `items` and of their
/// sequence items.
Numbering numberItems(ScalarBuilder &b, ScalarBuilder &host, ValueRange items);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_TRANSFORMS_ORDINALS_H
