//===- StoredIr.h - Reads the IR that releases wrote ------------*- C++ -*-===//

#ifndef ATTN_FORMATS_STOREDIR_H
#define ATTN_FORMATS_STOREDIR_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/SourceMgr.h"

namespace mlir::attn {

/// Parses and verifies IR that this or an earlier release wrote, as cubins hold
/// it. The text is added to `sources` under `name`. Null after an error.
OwningOpRef<ModuleOp> parseStoredIr(StringRef text, StringRef name,
                                    llvm::SourceMgr &sources,
                                    MLIRContext &context);

/// The part of that which follows the parser.
LogicalResult upgradeStoredIr(ModuleOp module);

} // namespace mlir::attn

#endif // ATTN_FORMATS_STOREDIR_H
