//===- Editing.h - Looking at and tidying open kernels ----------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_EDITING_H
#define ATTN_LIB_GRADIENT_EDITING_H

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Ordinals.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn::gradient {

/// Erases the parallel loop of `kernel`, which is a clone of `source`, and has
/// `copy` stand in its place.
void replaceWork(LazyCopy &copy, KernelOp source, KernelOp kernel);

inline bool isTape(Operation *op) {
  return isa<StoreOp>(op) && cast<StoreOp>(op).getTape();
}
inline ValueRange getIndicesOf(Operation *write) {
  return write->getOperands().drop_front(2);
}
StringRef getTarget(Operation *write);
Writes findWrites(Operation *root, StringRef tensor);
/// The scalar that a tile repeats, or a scalar itself. Null for any other
/// value.
Value getRepeated(OpBuilder &b, Value value);

/// Moves out of sequential loops what is the same in each iteration.
void hoistInvariants(KernelOp kernel);

/// The inverse of the solve's matrix, if its block has computed that already.
Value findInverse(SolveOp solve);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_EDITING_H
