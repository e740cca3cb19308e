//===- Rotation.h - What the two ways to rotate a loop share ----*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_ROTATION_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_ROTATION_H

#include "Loops.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {

/// Whether computing `op` again is cheaper than keeping its result in
/// registers.
inline bool isCheap(Operation *op) {
  if (!isPure(op) || op->getNumRegions() > 0)
    return false;
  Type type = op->getResult(0).getType();
  return isa<RangeOp, IotaOp, ExistsOp, BroadcastOp, TransposeOp, SliceOp,
             arith::ConstantOp>(op) ||
         type.isIntOrFloat() ||
         (op->hasTrait<OpTrait::Elementwise>() &&
          isa<IntegerType>(getElementTypeOrSelf(type)));
}

/// The values of `block` from which `needed` can be computed by ops that
/// `recompute` allows.
inline Values findKept(Block *block, const ValueSet &needed,
                       function_ref<bool(Operation *)> recompute) {
  return llvm::filter_to_vector<6>(
      getSourcesIn(block, needed.getArrayRef(), recompute), [&](Value value) {
        return value.getParentBlock() == block &&
               !(value.getDefiningOp() && recompute(value.getDefiningOp()));
      });
}

/// A copy of the code in `region`, in which each op is cloned when first
/// needed.
inline LazyCopy copyLazily(OpBuilder &b, Region &region) {
  return {b, [&](Operation *op) {
            return region.isAncestor(op->getParentRegion());
          }};
}

/// A ring frees its buffers in order, so no load may outlive later copies of
/// itself. One would, if CSE merged two copies that read the same tile.
inline void keepCopiesApart(KernelOp kernel) {
  int32_t copies = 0;
  kernel.walk([&](LoadOp load) {
    if (load.getStream())
      load.setCopy(copies++);
  });
}

/// Makes a sweep over the blocks after the first of `run`, and moves `b` into
/// its empty body.
inline SweepOp enterRest(ScalarBuilder &b, SweepOp sweep, Run run, Value count,
                         ValueRange pending, IRMapping mapping) {
  Value begin = b.add(run.begin, 1);
  auto rest = SweepOp::create(
      b, pending.getTypes(), begin, count,
      ValueRange{b.max(run.middle, begin), b.max(run.end, begin), run.next},
      pending);

  sweep.getClassify().cloneInto(&rest.getClassify(), mapping);

  Values like = join(sweep.getBlockIndex(), sweep.getIsFull(), pending);
  b.enter(rest.getBody(), ValueRange(like));
  return rest;
}

/// Rotates a sweep that adds one product to memory. False if it is not of that
/// kind.
bool deferProduct(SweepOp sweep);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_LOOPS_ROTATION_H
