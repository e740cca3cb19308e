//===- Emulation.h - Runs a kernel on the emulator --------------*- C++ -*-===//

#ifndef ATTN_TARGET_EMULATION_H
#define ATTN_TARGET_EMULATION_H

#include "attn/Runtime/Description.h"
#include "attn/Target/Compiler.h"

namespace mlir::attn {

/// The final LLVM IR of the program that a cubin carries, with the description
/// that goes with it.
llvm::Expected<CompileResult>
lowerForEmulation(const attnrt::Description &description);

/// Opens the emulator's library and runs `call`, which must be complete, on
/// tensors in host memory. Throws what the emulator finds.
void emulate(attnrt::Call &call, const std::string &llvmIr, unsigned blocks,
             uint64_t seed);

} // namespace mlir::attn

#endif // ATTN_TARGET_EMULATION_H
