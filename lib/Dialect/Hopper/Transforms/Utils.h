//===- Utils.h - What several passes share ----------------------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_UTILS_H
#define ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_UTILS_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// Told how many of its ring's slots are held once `op` has filled one.
using SlotCounter =
    function_ref<LogicalResult(Operation *op, RingOp ring, int64_t held)>;

/// Checks the rules of hopper-verify-ownership, but leaves the rings' depths to
/// `count`.
LogicalResult traceOwnership(attn::KernelOp kernel, SlotCounter count);

/// Whether `ring` is used between two ops of one block, at any depth.
inline bool isUsedBetween(Value ring, Operation *start, Operation *end) {
  return llvm::any_of(ring.getUsers(), [&](Operation *user) {
    Operation *place = start->getBlock()->findAncestorOpInBlock(*user);
    return place && start->isBeforeInBlock(place) &&
           place->isBeforeInBlock(end);
  });
}

/// The ops that give one tile and have no regions, each before its users.
inline SmallVector<Operation *> listTileOps(attn::KernelOp kernel) {
  return llvm::filter_to_vector(attn::listOps(kernel), [](Operation *op) {
    return op->getNumResults() == 1 && op->getNumRegions() == 0 &&
           attn::isTile(op->getResult(0).getType());
  });
}

/// Offers the tiles to `replace`, users first, and erases those that fall dead.
/// So it replaces the largest expressions, and never sees their parts.
inline void replaceTiles(attn::KernelOp kernel,
                         function_ref<void(Operation *)> replace) {
  SmallVector<Operation *> ops = listTileOps(kernel);
  for (Operation *op : llvm::reverse(ops)) {
    if (!op->use_empty())
      replace(op);
    if (op->use_empty() && (isMemoryEffectFree(op) || isa<ReadVectorOp>(op)))
      op->erase();
  }
}

} // namespace mlir::hopper

#endif // ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_UTILS_H
