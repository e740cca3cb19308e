//===- Gradients.h - A backward pass that suits the chip --------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_GRADIENTS_H
#define ATTN_LIB_TARGET_GRADIENTS_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "attn/Gradient/Options.h"

namespace mlir::attn {

/// Merges loops only if the result fits an SM. `explanation` says how each
/// gradient is summed.
OwningOpRef<ModuleOp> deriveToFit(KernelOp kernel, GradientOptions options,
                                  std::string &explanation);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_GRADIENTS_H
