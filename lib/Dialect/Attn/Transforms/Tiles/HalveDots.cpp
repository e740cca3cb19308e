//===- HalveDots.cpp - Lets a single buffer refill half by half -----------===//
//
//   %k = load %view[%cols, 0:512]        %k0 = load %view[%cols, 0:256]
//   %s = dot %q, %k.T              =>    %k1 = load %view[%cols, 256:512]
//                                        %s = dot %q1, %k1.T plus dot %q0,
//                                        %k0.T
//
// The first half of the next block's tile then loads while the second is in
// use.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

namespace mlir::attn {
#define GEN_PASS_DEF_HALVEDOTSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

constexpr int64_t kFewestColumns = 384;

/// The load of `tile`, if it has no other use and its halves are whole panels.
static LoadOp findHalvable(Value tile) {
  auto load = tile.getDefiningOp<LoadOp>();
  auto cols =
      load ? load.getIndices().back().getDefiningOp<RangeOp>() : nullptr;
  return cols && isWhole(cols) && tile.hasOneUse() &&
                 isMatrix(tile.getType()) &&
                 getElementTypeOrSelf(tile).getIntOrFloatBitWidth() == 16 &&
                 cols.getSize() >= kFewestColumns && cols.getSize() % 128 == 0
             ? load
             : LoadOp();
}

static Value loadHalf(LoadOp load, int64_t which) {
  TileBuilder b(load.getLoc(), load);
  auto cols = load.getIndices().back().getDefiningOp<RangeOp>();
  int64_t size = cols.getSize() / 2;
  Value range = b.wholeRange(b.add(cols.getFirst(), which * size), size);
  return b.reapply(
      load, join(load->getOperands().drop_back(), range),
      cast<ShapedType>(load.getType()).clone({getRows(load.getType()), size}));
}

static void halve(DotOp dot) {
  auto flipped = dot.getRhs().getDefiningOp<TransposeOp>();
  LoadOp left = findHalvable(dot.getLhs()),
         right = flipped && flipped->hasOneUse()
                     ? findHalvable(flipped.getSource())
                     : LoadOp();
  if (!left || !right || !right->getParentOfType<scf::ForOp>())
    return;
  ScalarBuilder b(dot.getLoc(), dot);
  Value sum = dot.getAcc();
  for (int64_t which : {0, 1}) {
    Value lhs = loadHalf(left, which);
    sum = DotOp::create(b, lhs, b.emit<TransposeOp>(loadHalf(right, which)),
                        sum, dot.getFastAccumulation());
  }
  dot.replaceAllUsesWith(sum);
  dot.erase();
}

namespace {
struct HalveDots : attn::impl::HalveDotsPassBase<HalveDots> {
  void runOnKernel(KernelOp kernel) override {
    if (Schedule::of(kernel).stages == 1)
      kernel.walk(halve);
  }
};
} // namespace
