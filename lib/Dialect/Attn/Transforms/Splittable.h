//===- Splittable.h - Whether a loop's parts can be merged ------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_SPLITTABLE_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_SPLITTABLE_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

/// Finds the `attn.join` rule of each value that `sweep` carries. Returns why
/// there is none, or nothing.
StringRef findJoinRules(SweepOp sweep, SmallVectorImpl<Attribute> &rules);

/// Emits an upper or lower bound of an i64 that uses only sizes, so that it is
/// known before launch. Null if there is none.
Value emitBound(ScalarBuilder &b, Value value, bool isUpper);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_SPLITTABLE_H
