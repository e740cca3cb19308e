//===- SizeTiles.h - The parts of attn-size-tiles ---------------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_TILES_SIZETILES_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_TILES_SIZETILES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// Makes the tails of ranges explicit, while the kernel is still open.
LogicalResult maskTails(KernelOp kernel);
/// Turns each solve into dots, once it is masked and sized.
void expandSolves(KernelOp kernel);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_TILES_SIZETILES_H
