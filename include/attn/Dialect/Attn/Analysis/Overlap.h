//===- Overlap.h - Whether two accesses can touch one element ---*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_OVERLAP_H
#define ATTN_DIALECT_ATTN_ANALYSIS_OVERLAP_H

#include "attn/Dialect/Attn/IR/Flow.h"

namespace mlir::attn {

/// The indices of the loops around `op`, outermost first: of the parallel ones,
/// or of the others.
SmallVector<Value> getLoopIndices(Operation *op, bool parallel);

/// Whether `index` selects different positions for each value of a loop's
/// `item`, while the loops outside that one stand still.
bool separates(Value index, Value item);

/// Whether two stores to one view, or two runs of one store, may touch the same
/// element while only `varying` loop indices differ.
bool mayOverlap(StoreOp first, StoreOp second, ValueRange varying);

/// The same, within one parallel iteration, and only where `first` can run
/// before `second`.
bool mayOverwrite(StoreOp first, StoreOp second);

/// The parallel items in which two iterations may differ that reach one place
/// with these stores to one view. Offsets that cut it into stretches, from
/// `offsets[b]` up to `offsets[b + 1]`, are taken to be sorted.
ValueSet findRepeatingItems(ArrayRef<StoreOp> stores);
/// Whether a bound is `offsets[...]`, perhaps clamped. Gives that load.
LoadOp findOffset(Value bound);

/// Whether an open loop surely has at most one value of `item`.
bool runsOnce(Value item);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_OVERLAP_H
