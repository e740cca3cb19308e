//===- Passes.h - Passes on the attn dialect -*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H
#define ATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "mlir/Pass/Pass.h"

namespace mlir::attn {

/// These run on the module, and before the others.
void addFirstKernels(OpPassManager &pm);

/// These take a pass manager of a kernel. The first closes it, and the second
/// runs up to and including attn-skip-blocks.
void addClosing(OpPassManager &pm);
void addMaskAnalysis(OpPassManager &pm);
/// From there to plain loops over the tiles that a thread block claims.
void addLoopShaping(OpPassManager &pm);

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H
