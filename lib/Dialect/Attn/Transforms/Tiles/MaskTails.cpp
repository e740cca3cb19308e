//===- MaskTails.cpp - Positions outside a range do not exist -------------===//
//
// Every op that mixes positions along an axis first fills those outside its
// range with a value that changes nothing:
//
//   reduce max %s     =>     reduce max (select (exists %cols), %s, -inf)
//
//===----------------------------------------------------------------------===//

#include "SizeTiles.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
class TailMasker {
public:
  explicit TailMasker(KernelOp kernel) : b(kernel.getLoc(), kernel) {}

  void clearSharedOperands(KernelOp kernel);
  LogicalResult maskOperands(Operation *op);

private:
  bool isZeroOutside(Value tile, unsigned side);
  Value getExists(Type tile, unsigned side);
  bool emptyRows(Value tile);
  /// `tile`, with `fill` at the positions of one side that do not exist.
  Value fillOutside(Value tile, unsigned side, float fill);

  TileBuilder b;
  Operation *user = nullptr;
  /// A bit for each side of a tile whose tail is zero.
  DenseMap<Value, unsigned> cleared;
  bool hasFailed = false;
};
} // namespace

/// Softmax weights are, since their scores get -inf there.
bool TailMasker::isZeroOutside(Value tile, unsigned side) {
  Operation *op = tile.getDefiningOp();
  if (isa_and_nonnull<arith::ExtFOp, arith::TruncFOp, TransposeOp>(op))
    return isZeroOutside(op->getOperand(0),
                         isa<TransposeOp>(op) ? 1 - side : side);
  if (auto step = dyn_cast_or_null<SoftmaxStepOp>(op))
    return tile == step.getWeights() && side == 1;
  return cleared.lookup(tile) >> side & 1;
}

Value TailMasker::getExists(Type tile, unsigned side) {
  Side sides[2];
  sides[side] = getSide(tile, side);
  Value range = findRange(user, sides[side].axis);
  if (!range) {
    hasFailed = true;
    user->emitOpError("is outside the range ") << sides[side].axis;
    return b.spread(b.i1(true), tile);
  }
  return b.spread(
      b.emit<ExistsOp>(makeTileType(sides[0], sides[1], b.getI1Type()), range),
      tile);
}

/// If `tile` is gathered, moves the rows that do not exist outside the view.
bool TailMasker::emptyRows(Value tile) {
  while (isa_and_nonnull<arith::ExtFOp, arith::TruncFOp, arith::SIToFPOp>(
      tile.getDefiningOp()))
    tile = tile.getDefiningOp()->getOperand(0);
  auto gather = tile.getDefiningOp<GatherOp>();
  if (!gather)
    return false;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(gather);
  for (OpOperand &index : gather.getIndicesMutable()) {
    Value own = getUnrepeated(index.get());
    Type type = own.getType();
    if (getRows(type) == 1 || getCols(type) > 1)
      continue;
    own = b.select(getExists(type, 0), own, b.spread(b.i64(-1), type));
    index.set(b.spread(own, index.get().getType()));
    return true;
  }
  return false;
}

Value TailMasker::fillOutside(Value tile, unsigned side, float fill) {
  if (!getSide(tile.getType(), side).axis ||
      (fill == 0 && isZeroOutside(tile, side)))
    return tile;
  // Dots, reductions and scans take in a transpose, so fill what lies beneath.
  if (auto flipped = tile.getDefiningOp<TransposeOp>();
      flipped && !isa<SoftmaxStepOp>(user))
    return b.emit<TransposeOp>(
        fillOutside(flipped.getSource(), 1 - side, fill));
  auto slice = side == 1 ? SliceOp() : tile.getDefiningOp<SliceOp>();
  if (auto load = (slice ? slice.getSource() : tile).getDefiningOp<LoadOp>();
      load && fill == 0) {
    side == 1 ? load.setZeroCols(true) : load.setZeroRows(true);
    return tile;
  }
  if (fill == 0 && side == 0 && emptyRows(slice ? slice.getSource() : tile))
    return tile;
  // Before the cast, the mask can merge with the user's own.
  if (auto narrowed = tile.getDefiningOp<arith::TruncFOp>())
    return b.emit<arith::TruncFOp>(tile.getType(),
                                   fillOutside(narrowed.getIn(), side, fill));
  return b.select(getExists(tile.getType(), side), tile,
                  b.splat(tile.getType(), fill));
}

LogicalResult TailMasker::maskOperands(Operation *op) {
  user = op;
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  auto mask = [&](OpOperand &operand, unsigned side, float fill) {
    operand.set(fillOutside(operand.get(), side, fill));
  };
  if (auto dot = dyn_cast<DotOp>(user)) {
    mask(dot.getLhsMutable(), 1, 0);
    mask(dot.getRhsMutable(), 0, 0);
  } else if (isa<SolveOp, InvertOp>(user)) {
    mask(user->getOpOperand(0), 0, 0);
    mask(user->getOpOperand(0), 1, 0);
    if (auto solve = dyn_cast<SolveOp>(user))
      mask(solve.getRhsMutable(), 0, 0);
  } else if (auto store = dyn_cast<StoreOp>(user)) {
    SmallVector<unsigned, 2> axes = getRangeAxes(store.getIndices());
    for (unsigned side : {0, 1})
      if (!axes.empty() && !store.getSparse() &&
          !getAxis(store.getIndices()[side ? axes.back() : axes.front()]))
        mask(store.getValueMutable(), side, 0);
  } else if (auto reduce = dyn_cast<ReduceOp>(user)) {
    mask(reduce.getSourceMutable(), 1, getIdentity(reduce.getCombiner()));
  } else if (auto scan = dyn_cast<ScanOp>(user)) {
    mask(scan.getSourceMutable(), 1, getIdentity(scan.getCombiner()));
  } else if (auto put = dyn_cast<PutOp>(user)) {
    mask(put.getSourceMutable(), 1, 0);
  } else if (auto any = dyn_cast<AnyOp>(user)) {
    Type type = any.getMask().getType();
    for (unsigned side : {0, 1})
      if (getSide(type, side).axis)
        any.getMaskMutable().assign(
            b.andi(any.getMask(), getExists(type, side)));
  } else if (auto scatter = dyn_cast<ScatterOp>(user)) {
    // The indices that are alike along a side should stay so.
    OpOperand &index = *llvm::max_element(
        scatter.getIndicesMutable(), [](OpOperand &x, OpOperand &y) {
          return isMatrix(getUnrepeated(x.get()).getType()) <
                 isMatrix(getUnrepeated(y.get()).getType());
        });
    Type type = index.get().getType();
    for (unsigned side : {0, 1})
      if (isAdding(scatter))
        mask(scatter.getValueMutable(), side, 0);
      else if (getSide(type, side).axis)
        index.set(b.select(getExists(type, side), index.get(),
                           b.spread(b.i64(-1), type)));
  } else if (auto step = dyn_cast<SoftmaxStepOp>(user)) {
    Type type = step.getScores().getType();
    if (!step.getScale() && !step.getMask()) {
      mask(step.getScoresMutable(), 1, -INFINITY);
    } else if (getSide(type, 1).axis) {
      step.getMaskMutable().assign(b.meet(step.getMask(), getExists(type, 1)));
    }
  }
  return failure(hasFailed);
}

/// A computed tile that a dot shares with other users is masked once for all of
/// them. Otherwise each would hold a copy. The others cannot tell, since those
/// positions do not exist.
void TailMasker::clearSharedOperands(KernelOp kernel) {
  llvm::MapVector<Value, unsigned> sides;
  kernel.walk([&](DotOp dot) {
    for (auto [tile, side] :
         {std::pair<Value, unsigned>(dot.getLhs(), 1), {dot.getRhs(), 0}}) {
      bool isShared = !tile.hasOneUse();
      while (
          isa_and_nonnull<TransposeOp, arith::TruncFOp>(tile.getDefiningOp())) {
        side ^= isa<TransposeOp>(tile.getDefiningOp());
        tile = tile.getDefiningOp()->getOperand(0);
        isShared |= !tile.hasOneUse();
      }
      Operation *op = tile.getDefiningOp();
      if (isShared && op &&
          (op->hasTrait<OpTrait::Elementwise>() || isa<scf::IfOp>(op)) &&
          findRange(op, getSide(tile.getType(), side).axis))
        sides[tile] |= 1 << side;
    }
  });
  for (auto [tile, summed] : sides) {
    user = tile.getDefiningOp();
    b.setInsertionPointAfter(user);
    b.setLoc(user->getLoc());
    Value exists;
    for (unsigned side : {0, 1})
      if (summed >> side & 1)
        exists = b.meet(exists, getExists(tile.getType(), side));
    Value masked = b.select(exists, tile, b.splat(tile.getType(), 0));
    tile.replaceAllUsesExcept(masked, masked.getDefiningOp());
    cleared[masked] = summed;
  }
}

LogicalResult attn::maskTails(KernelOp kernel) {
  TailMasker masker(kernel);
  masker.clearSharedOperands(kernel);
  for (Operation *op : listOps(kernel))
    if (failed(masker.maskOperands(op)))
      return failure();
  return success();
}
