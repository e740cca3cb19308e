//===- FirstKernels.h - Helpers that run before a kernel --------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_FIRSTKERNELS_FIRSTKERNELS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_FIRSTKERNELS_FIRSTKERNELS_H

#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {

/// Visits the kernels that may get helpers: none of several without a program.
/// Fails in the name of `pass` on one that is not open.
LogicalResult forEachCandidate(ModuleOp module, StringRef pass,
                               function_ref<void(KernelOp)> visit);

/// A lone kernel's arguments become its program's, so it may take temporaries
/// only afterwards.
ProgramOp getOrMakeProgram(KernelOp kernel);

/// Adds an empty kernel, which runs just before `kernel` in that program.
/// `suffix` ends its name.
KernelOp insertFirstKernel(KernelOp kernel, Location loc, const Twine &suffix,
                           Schedule schedule);

bool isLoopNumber(Value value);
/// Whether another kernel could compute `tile`, from its positions, the numbers
/// of loops and the arguments.
bool isPortable(Value tile);
/// Gives `first` the arguments and paged views among `sources`, and has `copy`
/// use them.
void importArguments(LazyCopy &copy, KernelOp first, const ValueSet &sources);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_FIRSTKERNELS_FIRSTKERNELS_H
