//===- DownColumns.h - Work across the rows of a tile -----------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_ATTNTOHOPPER_DOWNCOLUMNS_H
#define ATTN_LIB_CONVERSION_ATTNTOHOPPER_DOWNCOLUMNS_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::hopper {

/// Takes transposes into the reductions and scans that follow them, and
/// converts those of vectors.
void convertWorkDownColumns(attn::KernelOp kernel);

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_ATTNTOHOPPER_DOWNCOLUMNS_H
