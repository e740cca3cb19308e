//===- Closing.h - From the open form to the closed one ---------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_TRANSFORMS_CLOSING_H
#define ATTN_DIALECT_ATTN_TRANSFORMS_CLOSING_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// Makes the tails of ranges explicit. Only `sizeTiles` should call this.
LogicalResult maskTails(KernelOp kernel);
/// Turns each solve into dots, once it is masked and closed.
void expandSolves(KernelOp kernel);

/// Each is the pass of its name.
LogicalResult sizeTiles(KernelOp kernel);
void splitF32Dots(KernelOp kernel);
void orderStores(KernelOp kernel);
void numberStreams(KernelOp kernel);

/// Runs the first three on a kernel that is still open.
LogicalResult ensureClosed(KernelOp kernel);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_TRANSFORMS_CLOSING_H
