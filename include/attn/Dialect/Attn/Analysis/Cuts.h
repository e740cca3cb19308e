//===- Cuts.h - Whether a program can see its tile sizes --------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_CUTS_H
#define ATTN_DIALECT_ATTN_ANALYSIS_CUTS_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// The ops through which results may depend, beyond rounding, on where a loop
/// cuts its ranges. Empty for anything but the item of an open range.
SmallVector<Operation *> findObservers(Value item);

/// Marks the domains that have observers, which are then cut from their start,
/// as pinned ones are. False if there are none.
bool markObserved(KernelOp kernel);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_CUTS_H
