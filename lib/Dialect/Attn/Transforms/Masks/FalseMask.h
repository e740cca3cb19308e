//===- FalseMask.h - What a hidden block changes ----------------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_MASKS_FALSEMASK_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_MASKS_FALSEMASK_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

/// Whether a block in which `mask` is false everywhere leaves all that `loop`
/// carries and writes as it is. If so, gives the scalars from outside the loop
/// that must be positive for that.
std::optional<Values> proveHiddenBlocksIdle(scf::ForOp loop, Value mask);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_MASKS_FALSEMASK_H
