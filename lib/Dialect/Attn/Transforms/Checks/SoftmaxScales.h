//===- SoftmaxScales.h - Checks the use of softmax weights ------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_CHECKS_SOFTMAXSCALES_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_CHECKS_SOFTMAXSCALES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// Reports results that depend on the reference which the compiler picks for a
/// softmax. It fails on those that are wrong at any size.
LogicalResult checkSoftmaxScales(KernelOp kernel);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_CHECKS_SOFTMAXSCALES_H
