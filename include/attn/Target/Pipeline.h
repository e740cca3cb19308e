//===- Pipeline.h - The passes, in order ------------------------*- C++ -*-===//

#ifndef ATTN_TARGET_PIPELINE_H
#define ATTN_TARGET_PIPELINE_H

#include "mlir/Pass/PassManager.h"

namespace mlir::attn {

void registerDialects(DialectRegistry &registry);
/// Registers every pass, and all of them together as `attn-pipeline`.
void registerPasses();

} // namespace mlir::attn

#endif // ATTN_TARGET_PIPELINE_H
