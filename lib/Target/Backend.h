//===- Backend.h - LLVM, ptxas and the disassembler -------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_BACKEND_H
#define ATTN_LIB_TARGET_BACKEND_H

#include "attn/Dialect/Attn/IR/Schedule.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::attn {

/// Optimised LLVM IR as text, or the PTX that it becomes.
FailureOr<std::string> translateNvvm(ModuleOp module, bool toPtx);

struct Assembly {
  std::string cubin, log;
  /// Whether ptxas spilled registers or serialised dots.
  bool isSlow = false;
};

/// Runs ptxas, and warns at `loc` of spills and serialised dots.
FailureOr<Assembly> assemble(StringRef ptx, Location loc);
llvm::Expected<std::string> disassemble(StringRef cubin);

bool hasEightBitDot(ModuleOp program);
/// The schedules worth trying for a program, best first.
std::vector<Schedule> listDefaultSchedules(ModuleOp program);

/// The part of `--explain` that comes from the sequential hopper program, and
/// the part that comes from machine code.
std::string explainSchedule(Operation *kernel);
std::string explainMachineCode(const Assembly &assembly);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_BACKEND_H
