//===- Backend.h - LLVM, ptxas and the disassembler -------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_BACKEND_H
#define ATTN_LIB_TARGET_BACKEND_H

#include "attn/Target/Target.h"

#include <atomic>

namespace mlir::attn {

/// Optimised LLVM IR as text, or the PTX that it becomes.
FailureOr<std::string> translateNvvm(ModuleOp module, const Target &target,
                                     bool toPtx);

struct Assembly {
  /// A warning for each way in which ptxas made this function slow: spills, and
  /// serialised dots.
  SmallVector<std::string> findProblems(StringRef entry,
                                        int64_t harmlessBytes) const;
  int64_t countSpilledBytes(StringRef entry) const;

  std::string cubin, log;
};

/// Runs ptxas, and stops it if `isCancelled` is set meanwhile.
llvm::Expected<Assembly> assemble(StringRef ptx, const Target &target,
                                  const std::atomic<bool> *isCancelled);
llvm::Expected<std::string> disassemble(StringRef cubin);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_BACKEND_H
