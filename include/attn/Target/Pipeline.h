//===- Pipeline.h - The passes, in order ------------------------*- C++ -*-===//

#ifndef ATTN_TARGET_PIPELINE_H
#define ATTN_TARGET_PIPELINE_H

#include "mlir/Pass/PassManager.h"

namespace mlir::attn {

void registerDialects(DialectRegistry &registry);
/// Registers every pass, and all of them together as `attn-pipeline`.
void registerPasses();

/// The pipeline's parts. Each takes a pass manager of a module.
/// Up to and including attn-skip-blocks.
void addMaskAnalysis(OpPassManager &pm);
/// From there to a verified hopper program that has no roles yet.
void addPipelining(OpPassManager &pm);
/// Only the last steps of that, for a program that is in the hopper dialect
/// already.
void addAsyncScheduling(OpPassManager &pm);
void addRoleSplitting(OpPassManager &pm, bool allowSpills = false);

} // namespace mlir::attn

#endif // ATTN_TARGET_PIPELINE_H
