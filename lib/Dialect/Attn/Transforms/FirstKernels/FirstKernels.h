//===- FirstKernels.h - Helpers that run before a kernel --------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_FIRSTKERNELS_FIRSTKERNELS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_FIRSTKERNELS_FIRSTKERNELS_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// Make one before the kernel takes any temporary, since a lone kernel's
/// arguments at that time become its program's.
class FirstKernels {
public:
  explicit FirstKernels(KernelOp kernel)
      : kernel(kernel), names(kernel.getNames()),
        inputs(kernel.getInputCount()) {}

  /// An empty one, which runs just before the kernel. `suffix` ends its name.
  KernelOp add(Location loc, StringRef suffix, const Schedule &schedule);

  /// The kernels that may get helpers: none of several without a program.
  static SmallVector<KernelOp> listCandidates(ModuleOp module);

private:
  ProgramOp makeProgram();

  KernelOp kernel;
  ArrayAttr names;
  size_t inputs;
};

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_FIRSTKERNELS_FIRSTKERNELS_H
