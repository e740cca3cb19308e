//===- Ownership.h - Follows who holds each slot ----------------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_OWNERSHIP_H
#define ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_OWNERSHIP_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// Told how many of its ring's slots are held once `op` has filled one.
using SlotCounter =
    function_ref<LogicalResult(Operation *op, RingOp ring, int64_t held)>;

/// Checks the rules of hopper-verify-ownership, but leaves the rings' depths to
/// `count`.
LogicalResult traceOwnership(attn::KernelOp kernel, SlotCounter count);

} // namespace mlir::hopper

#endif // ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_OWNERSHIP_H
