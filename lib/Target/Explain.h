//===- Explain.h - Tells a user what the compiler did -----------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_EXPLAIN_H
#define ATTN_LIB_TARGET_EXPLAIN_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "llvm/Support/SourceMgr.h"

#include <map>

namespace mlir::attn {

using Messages = std::vector<Diagnostic>;
/// While the result lives, all that is reported goes to `messages`.
ScopedDiagnosticHandler keepMessages(MLIRContext &context, Messages &messages);
/// Passes copy code, and a gradient has several kernels, so one cause is
/// reported many times. This gives each once, the gravest first, with its
/// source line. Remarks that cost less than `least` are left out.
std::string printMessages(Messages messages, llvm::SourceMgr &sources,
                          MLIRContext &context, Cost least);

using Counts = std::map<std::string, size_t>;
/// The `most` largest, in order. `format` takes a name and its count.
std::string listCounts(const Counts &counts, const char *format,
                       size_t most = SIZE_MAX);

/// The part of `--explain` that comes from a kernel at stage `async`.
std::string explainSchedule(KernelOp kernel, StringRef why);
/// The largest tiles that such a kernel holds at once, by the user's names.
std::string listLiveTiles(KernelOp kernel);

/// The part of `--explain` that comes from a cubin's `listing`.
std::string explainMachineCode(StringRef listing, StringRef entry);

/// Whether a loop of such a kernel has enough elementwise work that the next
/// function might find something, which spares most kernels the disassembler.
bool hasMuchElementwiseWork(KernelOp kernel);
/// Remarks on the entry whose inner loop spends most time beside its dots, if
/// that is a multiple of theirs.
void remarkOnElementwiseWork(MLIRContext &context, StringRef listing,
                             ArrayRef<std::string> entries);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_EXPLAIN_H
