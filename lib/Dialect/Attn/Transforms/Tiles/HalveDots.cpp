//===- HalveDots.cpp - Lets a single buffer refill half by half -----------===//
//
//   %k = load %view[%cols, 0:512]        %k0 = load %view[%cols, 0:256]
//   %s = dot %q, %k.T              =>    %k1 = load %view[%cols, 256:512]
//                                        %s = dot %q1, %k1.T plus dot %q0,
//                                        %k0.T
//
// The first half of the next block's tile then loads while the second is in
// use. An operand that fills the shared memory is cut in any case, so that its
// halves can take turns in one buffer.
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

constexpr int64_t kFewestColumns = 384, kPanel = 64;

/// The load of `tile`, if it takes whole rows of at most 16 bits.
static LoadOp findCuttable(Value tile) {
  auto load = tile.getDefiningOp<LoadOp>();
  auto cols =
      load ? load.getIndices().back().getDefiningOp<RangeOp>() : nullptr;
  return cols && isWhole(cols) && isMatrix(tile.getType()) &&
                 getElementTypeOrSelf(tile).getIntOrFloatBitWidth() <= 16
             ? load
             : LoadOp();
}

static LoadOp findHalvable(Value tile) {
  int64_t cols = getCols(tile.getType());
  return tile.hasOneUse() && !isEightBit(tile.getType()) &&
                 cols >= kFewestColumns && cols % (2 * kPanel) == 0
             ? findCuttable(tile)
             : LoadOp();
}

static Value loadColumns(LoadOp load, int64_t first, int64_t size) {
  TileBuilder b(load.getLoc(), load);
  auto cols = load.getIndices().back().getDefiningOp<RangeOp>();
  Value range = b.wholeRange(b.add(cols.getFirst(), first), size);
  return b.reapply(
      load, join(load->getOperands().drop_back(), range),
      cast<ShapedType>(load.getType()).clone({getRows(load.getType()), size}));
}

static Value loadHalf(LoadOp load, int64_t which) {
  int64_t size = getCols(load.getType()) / 2;
  return loadColumns(load, which * size, size);
}

/// The shared memory for one tile, beside vectors and barriers.
static int64_t getRoomForOne(Operation *op) {
  return getChip(op).getSharedBytes() - (8 << 10);
}

/// Cuts the columns of the right operand until each part fits, even if it is
/// widened to 16 bits.
static void cutToFit(DotOp dot) {
  auto flipped = dot.getRhs().getDefiningOp<TransposeOp>();
  Value whole = flipped ? flipped.getSource() : dot.getRhs();
  LoadOp load = findCuttable(whole);
  if (!load && isEightBit(whole.getType()))
    return;
  int64_t cols = getCols(whole.getType()),
          panels = llvm::divideCeil(cols, kPanel),
          room = getRoomForOne(dot) / (2 * kPanel * getRows(whole.getType()));
  if (panels <= room || room == 0)
    return;
  int64_t step =
      kPanel *
      llvm::divideCeil(
          panels, llvm::divideCeil(panels, std::max<int64_t>(room / 2, 1)));
  ScalarBuilder b(dot.getLoc(), dot);
  Value result = flipped ? dot.getAcc() : Value();
  for (int64_t first = 0; first < cols; first += step) {
    int64_t size = std::min(step, cols - first);
    auto slice = [&](Value tile) -> Value {
      return tile ? SliceOp::create(b,
                                    cast<ShapedType>(tile.getType())
                                        .clone({getRows(tile.getType()), size}),
                                    tile, first)
                  : Value();
    };
    Value part = load ? loadColumns(load, first, size) : slice(whole);
    if (flipped) {
      result = DotOp::create(b, slice(dot.getLhs()), b.emit<TransposeOp>(part),
                             result, dot.getFastAccumulation());
      continue;
    }
    part = DotOp::create(b, dot.getLhs(), part, slice(dot.getAcc()),
                         dot.getFastAccumulation());
    result = first == 0 ? part
                        : ConcatOp::create(b,
                                           cast<ShapedType>(part.getType())
                                               .clone({getRows(part.getType()),
                                                       first + size}),
                                           result, part);
  }
  dot.replaceAllUsesWith(result);
  dot.erase();
}

/// A tile that shared memory cannot hold is read in its new order at once.
static void gatherToFit(TransposeOp op) {
  auto load = op.getSource().getDefiningOp<LoadOp>();
  if (!load || load.getView().getDefiningOp() || load.getZeroRows() ||
      load.getZeroCols() || getRangeAxes(load.getIndices()).size() != 2 ||
      countBytes(op.getType()) <= getRoomForOne(op))
    return;
  TileBuilder b(op.getLoc(), op);
  op.replaceAllUsesWith(
      b.gatherTransposed(op.getType(), load.getView(), load.getIndices()));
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
    if (Schedule::of(kernel).stages == 0) {
      kernel.walk(cutToFit);
      kernel.walk(gatherToFit);
    }
  }
};
} // namespace
