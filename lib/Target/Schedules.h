//===- Schedules.h - The schedules that are tried by default ----*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_SCHEDULES_H
#define ATTN_LIB_TARGET_SCHEDULES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// The schedules worth trying for a kernel in the open form, best first.
std::vector<Schedule> listSchedules(KernelOp kernel);

/// Whether the kernel's schedule can keep an SM busy with useful work.
bool fillsSm(KernelOp kernel);

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_SCHEDULES_H
