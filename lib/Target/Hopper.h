//===- Hopper.h - The parts of the Hopper target ----------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_HOPPER_H
#define ATTN_LIB_TARGET_HOPPER_H

#include "Backend.h"

namespace mlir::attn {

std::vector<Schedule> listHopperSchedules(KernelOp kernel);
bool fillsHopperSm(KernelOp kernel);

/// The part of `--explain` that comes from the sequential hopper program, and
/// the part that comes from machine code.
std::string explainSchedule(KernelOp kernel);
std::string explainMachineCode(StringRef cubin, StringRef entry);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_HOPPER_H
