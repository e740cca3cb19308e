//===- HopperDialect.h - The hopper dialect ---------------------*- C++ -*-===//

#ifndef ATTN_DIALECT_HOPPER_IR_HOPPERDIALECT_H
#define ATTN_DIALECT_HOPPER_IR_HOPPERDIALECT_H

#include "attn/Dialect/Attn/IR/Flow.h"

namespace mlir::hopper {

/// Shared memory kept for barriers and the planner's messages.
constexpr int64_t kControlBytes = 1024;
constexpr int64_t kPanelBytes = 128;
constexpr int64_t kWarpgroupRows = attn::kConsumerRows;
constexpr int64_t kWarpRows = 16;
/// The longest side of a TMA box, and the widest wgmma.
constexpr int64_t kMaxBoxSide = 256;

/// The widest piece of an 8-bit dot that is in flight beside its accumulator.
constexpr int64_t kMaxPartialCols = 128;
constexpr int64_t kCopierWarps = 2;
constexpr int64_t kMaxRingDepth = 8;

/// The tile that a ring, slot or pending type holds. A tile holds itself.
RankedTensorType getTileType(Type holder);
/// A tile's type with no encoding, as shared memory holds it.
RankedTensorType getPlainType(Type holder);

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
  /// Of a tile, or of what a ring or a slot holds.
  explicit SharedLayout(Type holder);

  int64_t getPanelBytes() const { return rows * kPanelBytes; }
  int64_t getBytes() const { return panels * getPanelBytes(); }

  int64_t elementBytes;
  /// Padded to the 16 rows that a wgmma may read at once.
  int64_t rows;
  int64_t panelCols;
  int64_t panels;
};

/// `type` may also be a pending tile.
inline attn::Holding getHolding(Type type, int64_t consumers) {
  return {getTileType(type) ? getTileType(type) : type, consumers};
}

/// Whether each consumer has all of such a tile, pending tile or softmax.
inline bool isHeldWhole(Type type) {
  attn::Holding holding = getHolding(type, 1);
  return holding.hasAllRows && !holding.isByColumns;
}

/// The ring that `slot` comes from, through any loops that carry it. Null if
/// there are several.
RingOp getRingOf(Value slot);

/// Whether `op` is a branch that neither waits for anything nor hands anything
/// over, so that dots may run across it.
bool isQuietBranch(Operation *op);

bool canStoreTransposed(Type tile, const attn::Schedule &schedule);
/// The blocks that start a dot or take a vote.
SmallVector<Block *> listBlocksWithDots(attn::KernelOp kernel);

/// Marks a store, a stage or a queue that a further warpgroup, the partner,
/// does in place of the consumers, with all the work that it needs.
constexpr StringLiteral kPartnerAttribute = "hopper.partner";
bool hasPartner(attn::KernelOp kernel);
/// Whether it has a partner and one consumer, with equal registers.
bool isPaired(attn::KernelOp kernel);
/// Whether `op` takes the next buffer of its first operand, a ring.
inline bool fillsSlot(Operation *op) {
  return isa<FetchOp, StageOp, ColumnsOp>(op);
}

/// Adds a ring to the kernel around `b`.
RingOp createRing(OpBuilder &b, Location loc, StringRef label, int64_t depth,
                  Type tile);

/// Whether `op` makes the consumers meet in the kernel's ring for exchanges.
inline bool isExchange(Operation *op) {
  return isa<ToRowOp, ReduceDownOp, ScanDownOp, MergeSharesOp>(op);
}
/// How many warps of `op`'s kernel hold different rows of a tile.
int64_t countRowWarps(Operation *op, Type tile);
/// The words from one warp's part of an exchange to the next.
inline int64_t getExchangeStride(int64_t length) {
  return llvm::divideCeilSigned(length, 16) * 16;
}
/// That ring, with room for at least so many words in each buffer.
RingOp getExchangeRing(OpBuilder &b, Location loc, int64_t words);

/// The axis and the range of the rows that such indices select.
inline unsigned getRowAxis(ValueRange indices) {
  return attn::getRangeAxes(indices)[0];
}
inline attn::RangeOp getRowRange(ValueRange indices) {
  return indices[getRowAxis(indices)].getDefiningOp<attn::RangeOp>();
}

/// Why TMA cannot copy this access, or empty if it can.
StringRef whyNotTma(Value view, ValueRange indices);
/// Whether no TMA could, because of how its rows lie.
bool hasScatteredRows(Value view, ValueRange indices);
/// Whether a fetch of it goes row by row instead.
bool isCopiedByRows(Value view, ValueRange indices);
/// Why it can go neither way.
StringRef whyNotCopy(Value view, ValueRange indices);

/// The rows that one copy moves: all of a tile's, or a piece of one page.
int64_t getBoxRows(Value view, ValueRange indices);

/// Whether the range along `axis` is known to stop where the view ends.
bool stopsAtExtent(Value view, ValueRange indices, unsigned axis);

} // namespace mlir::hopper

#endif // ATTN_DIALECT_HOPPER_IR_HOPPERDIALECT_H
