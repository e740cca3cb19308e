//===- Passes.h - Passes on the attn dialect -*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H
#define ATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H

#include "attn/Dialect/Attn/IR/KernelPass.h"

namespace mlir::attn {

/// A loop that carries a state of fixed size through its chunks, or null.
ForOp findRecurrence(KernelOp kernel);
/// For a kernel with such a loop. Empty if `attn-distribute-loops` takes it
/// apart, as long as it has no schedule.
StringRef whyNotDistribute(KernelOp kernel);
/// Marks a recurrence that a call with many iterations should run whole.
constexpr llvm::StringLiteral kSuitsWhole = "attn.suits_whole";
inline bool canDistribute(KernelOp kernel) {
  return findRecurrence(kernel) && whyNotDistribute(kernel).empty();
}

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_TRANSFORMS_PASSES_H
