//===- LoadRows.cpp - Turns gathers of whole rows into loads --------------===//
//
//   %i = broadcast %ids                    %k = load %cache[%ids, %all]
//   %j = broadcast (iota %all).T     =>
//   %k = gather %cache[%i, %j]
//
// The later passes then rotate it, and give it a ring, like any other load.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_LOADROWSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// The range whose positions `index` has along each row, or null.
static Value findColumns(Value index) {
  index = getUnrepeated(index);
  if (getRows(index.getType()) > 1)
    return {};
  auto flipped = index.getDefiningOp<TransposeOp>();
  auto iota = (flipped ? flipped.getSource() : index).getDefiningOp<IotaOp>();
  return iota && getCols(index.getType()) > 1 ? iota.getRange() : Value();
}

/// Follows `tile` through casts and transposes that have no other use. Gives
/// the first result that has 16-bit floats, or null.
static Value findWidened(Value tile, bool &isTransposed) {
  while (tile.hasOneUse() &&
         isa<arith::ExtFOp, arith::TruncFOp, arith::SIToFPOp, TransposeOp>(
             *tile.user_begin())) {
    isTransposed ^= isa<TransposeOp>(*tile.user_begin());
    bool mayRound = isa<arith::TruncFOp, arith::SIToFPOp>(*tile.user_begin());
    tile = tile.user_begin()->getResult(0);
    if (isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(tile)))
      return tile;
    if (mayRound && isEightBit(tile.getType()))
      break;
  }
  return {};
}

static void loadRows(GatherOp gather) {
  Value cols = findColumns(gather.getIndices().back());
  Values indices =
      llvm::map_to_vector<6>(gather.getIndices().drop_back(), getUnrepeated);
  if (!cols || !isMatrix(gather.getType()))
    return;
  ScalarBuilder b(gather.getLoc(), gather);
  Type column = makeTileType({getRows(gather.getType())}, {}, b.getI64Type());
  for (Value &index : indices) {
    if (std::optional<double> constant = getConstantNumber(index))
      index = b.i64(static_cast<int64_t>(std::clamp(*constant, -1.0, 0x1p31)));
    if (getCols(index.getType()) > 1)
      return;
    if (isTile(index.getType()))
      index = b.emit<BroadcastOp>(column, index);
  }
  bool isTransposed = false;
  Value widened = isWidenable(gather.getView().getType().getElementType())
                      ? findWidened(gather, isTransposed)
                      : nullptr;
  Value replaced = widened ? widened : gather.getResult();
  Type element = getElementTypeOrSelf(replaced);
  // Integers go into masks, which are bounded from the gather.
  if (!gathersRows(indices) || !isa<FloatType>(element))
    return;
  Value rows = LoadOp::create(b, withElement(gather.getType(), element),
                              gather.getView(), join(indices, cols));
  replaced.replaceAllUsesWith(
      widened && isTransposed ? b.emit<TransposeOp>(rows) : rows);
}

namespace {
struct LoadRows : attn::impl::LoadRowsPassBase<LoadRows> {
  void runOnKernel(KernelOp kernel) override { kernel.walk(loadRows); }
};
} // namespace
