//===- HostBounds.h - Bounds known before a launch --------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_HOSTBOUNDS_H
#define ATTN_DIALECT_ATTN_ANALYSIS_HOSTBOUNDS_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

/// Emits an upper or lower bound of an i64 that uses only sizes, so that it is
/// known before launch. Null if there is none.
Value emitBound(ScalarBuilder &b, Value value, bool isUpper);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_HOSTBOUNDS_H
