//===- AttnToHopper.h - The parts of the conversion -------------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_ATTNTOHOPPER_ATTNTOHOPPER_H
#define ATTN_LIB_CONVERSION_ATTNTOHOPPER_ATTNTOHOPPER_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// Whether the tile reaches the end of the view along one side, so that padding
/// it reads zeros.
bool fillsView(Value view, ValueRange indices, unsigned side);
bool needsClip(attn::LoadOp load);

inline Type getStoredType(attn::StoreOp store) {
  Type type = store.getValue().getType();
  return store.getTransposed() ? attn::getTransposedType(type) : type;
}

/// Why the consumers' threads must do an access of a matrix, or empty.
StringRef whyNotFetch(attn::LoadOp load);
StringRef whyNotStore(attn::StoreOp store);

/// Gives each load of a matrix a ring, where it can have one.
void convertLoads(attn::KernelOp kernel);
/// Reads a slot as late as possible, so that it takes no registers until then.
void readWhereNeeded(ReadOp read);

/// What follows from slots by elementwise work alone is not held across `loop`.
void holdLessAcross(Operation *loop);

/// The slot that holds `tile`, or null.
inline Value getSlot(Value tile) {
  auto read = tile.getDefiningOp<ReadOp>();
  return read && !read.getTranspose() ? read.getSlot() : Value();
}

/// Takes transposes into the reductions and scans that follow them, and
/// converts those of vectors.
void convertWorkDownColumns(attn::KernelOp kernel);

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_ATTNTOHOPPER_ATTNTOHOPPER_H
