//===- AttnToHopper.h - The parts of the conversion -------------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_ATTNTOHOPPER_ATTNTOHOPPER_H
#define ATTN_LIB_CONVERSION_ATTNTOHOPPER_ATTNTOHOPPER_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// Whether the tile reaches the end of the view along one side, so that padding
/// it reads zeros.
bool fillsView(Value view, ValueRange indices, unsigned side);
/// 8-bit tensor cores take the right operand only transposed.
bool needsTransposing(attn::LoadOp load);
bool needsClip(attn::LoadOp load);

/// Why the consumers' threads must do an access of a matrix, or empty.
StringRef whyNotFetch(attn::LoadOp load);
StringRef whyNotStore(attn::StoreOp store);

/// Takes transposes into the reductions and scans that follow them, and
/// converts those of vectors.
void convertWorkDownColumns(attn::KernelOp kernel);

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_ATTNTOHOPPER_ATTNTOHOPPER_H
