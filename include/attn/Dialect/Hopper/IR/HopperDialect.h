//===- HopperDialect.h - The hopper dialect ---------------------*- C++ -*-===//

#ifndef ATTN_DIALECT_HOPPER_IR_HOPPERDIALECT_H
#define ATTN_DIALECT_HOPPER_IR_HOPPERDIALECT_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::hopper {

constexpr int64_t kSharedBytes = 232448;
/// Shared memory kept for barriers and the planner's mail.
constexpr int64_t kControlBytes = 1024;
constexpr int64_t kPanelBytes = 128;
constexpr int64_t kWarpgroupRows = 64;
constexpr int64_t kWarpRows = 16;
/// The longest side of a TMA box, and the widest wgmma.
constexpr int64_t kMaxBoxSide = 256;

/// The widest piece of an 8-bit dot that is in flight beside its accumulator.
constexpr int64_t kMaxPartialCols = 128;
constexpr int64_t kCopierWarps = 2;

/// The tile that a ring, slot or pending type holds. A tile holds itself.
RankedTensorType getTileType(Type holder);
Type getSlotType(Type ring);

} // namespace mlir::hopper

#include "attn/Dialect/Hopper/IR/HopperDialect.h.inc"
#include "attn/Dialect/Hopper/IR/HopperEnums.h.inc"
#define GET_TYPEDEF_CLASSES
#include "attn/Dialect/Hopper/IR/HopperTypes.h.inc"
#define GET_OP_CLASSES
#include "attn/Dialect/Hopper/IR/HopperOps.h.inc"

namespace mlir::hopper {

/// How a tile lies in shared memory: panels of `rows` x 128 bytes, one after
/// another. The 16-byte pieces of row r are permuted by xor with r % 8.
struct SharedLayout {
  explicit SharedLayout(RankedTensorType tile);

  int64_t getPanelBytes() const { return rows * kPanelBytes; }
  int64_t getBytes() const { return panels * getPanelBytes(); }

  int64_t elementBytes;
  /// Padded to the 16 rows that a wgmma may read at once.
  int64_t rows;
  int64_t panelCols;
  int64_t panels;
};

inline int64_t getSharedBytes(RingType ring) {
  return ring.getDepth() * SharedLayout(ring.getTile()).getBytes();
}

/// The registers that each thread of a consumer may use, and what that leaves
/// for the planner and the loaders.
int getConsumerRegisters(attn::KernelOp kernel);
int getHelperRegisters(attn::KernelOp kernel);

/// The ring that `slot` comes from, through any loops that carry it. Null if
/// there are several.
RingOp getRingOf(Value slot);

/// The values that a loop or branch passes into `value`, which is one of its
/// results or block arguments.
SmallVector<Value> getIncomingValues(Value value);

/// The results and block arguments that a loop or branch passes `use` into.
SmallVector<Value> getReceivingValues(OpOperand &use);

bool isMultipleOf(Value value, int64_t divisor);

/// Why TMA cannot copy this access, or empty if it can.
StringRef whyNotTma(Operation *access, Value view, ValueRange indices);

/// The rows that one copy moves: all of a tile's, or a piece of one page.
int64_t getBoxRows(Operation *access, ValueRange indices);

/// Whether the range along `axis` is known to stop where the view ends.
bool stopsAtExtent(Operation *access, Value view, ValueRange indices,
                   unsigned axis);

} // namespace mlir::hopper

#endif // ATTN_DIALECT_HOPPER_IR_HOPPERDIALECT_H
