//===- Backend.h - LLVM, ptxas and the disassembler -------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_BACKEND_H
#define ATTN_LIB_TARGET_BACKEND_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include <atomic>

namespace mlir::attn {

/// Optimised LLVM IR as text, or the PTX that it becomes. It uses `module` up.
FailureOr<std::string> translateNvvm(ModuleOp module, bool toPtx);

struct Assembly {
  /// A warning for each way in which ptxas made this function slow: spills, and
  /// serialised dots. They call it `subject`.
  SmallVector<std::string> findProblems(StringRef entry, StringRef subject,
                                        StringRef liveTiles,
                                        int64_t harmlessBytes) const;
  /// What those add to the cost of a schedule. docs/rationale.md has the
  /// weights.
  double estimateLoss(StringRef entry, int64_t freeBytes) const;
  int64_t countSpilledBytes(StringRef entry) const;

  std::string cubin, log;
};

/// Runs ptxas, and stops it if `isCancelled` is set meanwhile.
llvm::Expected<Assembly> assemble(StringRef ptx, const attnrt::Chip &chip,
                                  const std::atomic<bool> *isCancelled);
llvm::Expected<std::string> disassemble(StringRef cubin);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_BACKEND_H
