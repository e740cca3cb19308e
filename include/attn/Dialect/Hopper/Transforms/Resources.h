//===- Resources.h - What a kernel needs of an SM ---------------*- C++ -*-===//

#ifndef ATTN_DIALECT_HOPPER_TRANSFORMS_RESOURCES_H
#define ATTN_DIALECT_HOPPER_TRANSFORMS_RESOURCES_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// The thread blocks that share an SM. Two have one consumer each, and work
/// that never waits for another block's.
int countResidents(attn::KernelOp kernel);

/// The registers that each thread of a consumer may use, and what that leaves
/// for the other roles.
int getConsumerRegisters(attn::KernelOp kernel);
int getHelperRegisters(attn::KernelOp kernel);
/// For a partner of two consumers: the least with which ptxas lets a dot
/// have 32.
constexpr int kSmallPartnerRegisters = 64;

/// Marks a loop whose tiles leave no registers for work that LLVM would move.
constexpr StringLiteral kHighPressureAttribute = "hopper.high_pressure";

/// The buffers whose barriers `kControlBytes` has room for.
constexpr int64_t kControlledBuffers = 27;

struct Resources {
  /// Measures a sequential hopper kernel.
  explicit Resources(attn::KernelOp kernel);

  bool fitsShared() const { return sharedBytes <= availableBytes; }
  bool fitsRegisters() const { return tileRegisters <= availableRegisters; }

  int64_t sharedBytes = kControlBytes, availableBytes = 0;
  /// The tiles that are live together where they take most registers, with the
  /// registers of each.
  SmallVector<std::pair<Value, int64_t>> peakTiles;
  int64_t tileRegisters = 0;
  /// What tiles would take if all work stopped before an op.
  DenseMap<Operation *, int64_t> registersBefore;
  /// What addresses, counters and temporaries leave for tiles.
  int64_t availableRegisters = 0;
  bool isPaired, handsOver;
};

/// The shape and element of the tile in `holder`, for messages.
std::string describeTile(Type holder);

/// The size of the buffer that the overlaid rings share.
int64_t getOverlayBytes(attn::KernelOp kernel);

} // namespace mlir::hopper

#endif // ATTN_DIALECT_HOPPER_TRANSFORMS_RESOURCES_H
