//===- Derive.h - Derives the backward pass of a kernel ---------*- C++ -*-===//

#ifndef ATTN_GRADIENT_DERIVE_H
#define ATTN_GRADIENT_DERIVE_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "attn/Gradient/Options.h"
#include "mlir/Pass/Pass.h"

namespace mlir::attn {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "attn/Gradient/Passes.h.inc"

/// A program whose outputs are the gradients of `source`'s inputs. The gradient
/// of `x` is named `d_x`, or `d_x_2` if that is taken. Null after
/// an error.
OwningOpRef<ModuleOp> derive(KernelOp source, const GradientOptions &options);

} // namespace mlir::attn

#endif // ATTN_GRADIENT_DERIVE_H
