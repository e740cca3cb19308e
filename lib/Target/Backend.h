//===- Backend.h - LLVM, ptxas and the disassembler -------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_BACKEND_H
#define ATTN_LIB_TARGET_BACKEND_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include <atomic>

namespace mlir::attn {

/// Gives `module` the chip and the target that a `CompileRequest` asks for.
LogicalResult chooseChip(ModuleOp module, StringRef arch, StringRef device);

/// Optimised LLVM IR as text, or the PTX that it becomes. It uses `module` up.
FailureOr<std::string> translateNvvm(ModuleOp module, bool toPtx);

/// A function of the PTX, and what is known of the kernel that it comes from.
struct Entry {
  std::string name;
  Location loc;
  /// How messages call it.
  std::string subject = "this kernel";
  /// The most spilled bytes that cost nothing, and that get no warning.
  int64_t freeBytes = 0, harmlessBytes = 0;
  bool isHelper = false;
  std::string explanation, liveTiles;
};

struct Assembly {
  /// Warns of spills and serialised dots, which ptxas counts as success. Gives
  /// what they add to the cost of a schedule. docs/rationale.md has the
  /// weights.
  double review(const Entry &entry) const;
  int64_t countSpilledBytes(StringRef entry) const;

  std::string cubin, log;
};

/// Runs ptxas, and stops it if `isCancelled` is set meanwhile.
llvm::Expected<Assembly> assemble(StringRef ptx, attnrt::Target target,
                                  const std::atomic<bool> *isCancelled);
llvm::Expected<std::string> disassemble(StringRef cubin);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_BACKEND_H
