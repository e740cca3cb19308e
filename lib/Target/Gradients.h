//===- Gradients.h - A backward pass that suits a target --------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_GRADIENTS_H
#define ATTN_LIB_TARGET_GRADIENTS_H

#include "attn/Gradient/Options.h"
#include "attn/Target/Target.h"

namespace mlir::attn {

/// Merges loops only if the result fits `target`. `explanation` says how each
/// gradient is summed.
OwningOpRef<ModuleOp> deriveFor(const Target &target, KernelOp kernel,
                                GradientOptions options,
                                std::string &explanation);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_GRADIENTS_H
