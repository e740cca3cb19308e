//===- Editing.h - Looking at and tidying open kernels ----------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_EDITING_H
#define ATTN_LIB_GRADIENT_EDITING_H

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn::gradient {

/// The innermost parallel loop, which holds all stores. Null if none is left.
ForallOp getWork(KernelOp kernel);

/// Erases the parallel loop of `kernel`, which is a clone of `source`, and has
/// `copy` stand in its place.
void replaceWork(LazyCopy &copy, KernelOp source, KernelOp kernel);

template <typename... Ops>
bool isResultOf(Value value) {
  return isa_and_nonnull<Ops...>(value.getDefiningOp());
}
inline bool isTape(Operation *op) {
  return isa<StoreOp>(op) && cast<StoreOp>(op).getTape();
}
inline ValueRange getIndicesOf(Operation *write) {
  return write->getOperands().drop_front(2);
}
StringRef getTarget(Operation *write);
using Writes = SmallVector<Operation *>;
Writes listWrites(Operation *root);
Writes findWrites(Operation *root, StringRef tensor);
/// The scalar that a tile repeats, or a scalar itself. Null for any other
/// value.
Value getRepeated(OpBuilder &b, Value value);

/// Deletes what no store needs, carried values too, then folds and merges.
void tidy(KernelOp kernel);
/// Moves out of sequential loops what is the same in each iteration.
void hoistInvariants(KernelOp kernel);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_EDITING_H
