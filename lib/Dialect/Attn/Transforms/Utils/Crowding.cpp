//===- Crowding.cpp - The loads that shared memory has no room for --------===//

#include "attn/Dialect/Attn/Transforms/Utils.h"

using namespace mlir;
using namespace mlir::attn;

/// The higher, the sooner a tile does without a ring: f32 before 16 bits, and
/// what one op reads before the rest. At 0, it never does.
static int rankForEviction(LoadOp load) {
  Operation *user = load->hasOneUse() ? *load->user_begin() : nullptr;
  bool isReadOnce = user && user->getBlock() == load->getBlock();
  return getElementTypeOrSelf(load.getType()).isF32()
             ? 2 + isReadOnce
             : isReadOnce && isa<arith::ExtFOp>(user);
}

bool attn::isCrowdedOut(LoadOp load) {
  if (!isMatrix(load.getType()) || Schedule::of(load).rotate ||
      load->getParentOfType<scf::ForOp>() || load->getParentOfType<SweepOp>())
    return false;
  int64_t bytes = 0, rank = rankForEviction(load);
  for (LoadOp other : load->getBlock()->getOps<LoadOp>())
    if (isMatrix(other.getType()) && rankForEviction(other) <= rank)
      bytes += countBytes(other.getType());
  return rank > 0 && containsOp<DotOp>(load->getParentOp()) &&
         bytes > (rank > 1 ? 75 : 80) * getChip(load).getSharedBytes() / 100;
}
