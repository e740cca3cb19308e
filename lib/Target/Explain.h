//===- Explain.h - Tells a user what the compiler did -----------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_EXPLAIN_H
#define ATTN_LIB_TARGET_EXPLAIN_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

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
