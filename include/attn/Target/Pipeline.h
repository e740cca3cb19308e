//===- Pipeline.h - The passes, in order ------------------------*- C++ -*-===//

#ifndef ATTN_TARGET_PIPELINE_H
#define ATTN_TARGET_PIPELINE_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "mlir/Pass/PassManager.h"

namespace mlir::attn {

/// These four are the whole pipeline, in order. The first and the last take a
/// pass manager of a module. The others take one of a kernel, and add only what
/// is left to do for a kernel at stage `from`.
void addFirstKernels(OpPassManager &pm);
void addSequentialPasses(OpPassManager &pm, KernelStage from);
void addRolePasses(OpPassManager &pm, KernelStage from, bool allowSpills);
void addLowering(OpPassManager &pm);

void registerDialects(DialectRegistry &registry);
/// Registers every pass, and all of them together as `attn-pipeline`.
void registerPasses();

} // namespace mlir::attn

#endif // ATTN_TARGET_PIPELINE_H
