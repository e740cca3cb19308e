//===- Orient.cpp - Transposes the tiles of an interchanged loop ----------===//
//
//   %s = dot %q, %k.T : rows x cols         %s = dot %k, %q.T : cols x rows
//   %w = exp %s                       =>    %w = exp %s
//   dot %w.T, %do                           dot %w, %do
//
// Each op is wrapped in transposes, which then cancel, or reach a load or a
// dot, where they are free.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// The rows of a tile should be those that its consumers own.
static bool liesWrongly(Operation *op) {
  Value tile = isa<ScatterOp>(op)         ? op->getOperand(0)
               : op->getNumResults() == 1 ? op->getResult(0)
                                          : Value();
  if (!tile || !isTile(tile.getType()))
    return false;
  auto isParallel = [&](unsigned side) -> std::optional<bool> {
    StringAttr axis = getSide(tile.getType(), side).axis;
    Value range = axis ? findRange(op, axis) : Value();
    return range ? std::optional(isa<ForallOp>(getOwner(range))) : std::nullopt;
  };
  return isParallel(0) == false && isParallel(1) == true &&
         (op->hasTrait<OpTrait::Elementwise>() ||
          isa<BroadcastOp, GatherOp, ScatterOp, DotOp, scf::IfOp>(op));
}

static void transposeOp(Operation *op) {
  TileBuilder b(op->getLoc(), op);
  auto flipOperands = [&](Operation *user) {
    b.setInsertionPoint(user);
    for (OpOperand &operand : user->getOpOperands())
      if (isTile(operand.get().getType()))
        operand.set(b.transposed(operand.get()));
  };
  flipOperands(op);
  if (isa<ScatterOp>(op))
    return;
  for (Region &region : op->getRegions())
    flipOperands(region.front().getTerminator());
  if (auto dot = dyn_cast<DotOp>(op)) {
    Value left = dot.getLhs();
    dot.getLhsMutable().assign(dot.getRhs());
    dot.getRhsMutable().assign(left);
    dot.setSwapped(true);
  }
  Value result = op->getResult(0);
  result.setType(getTransposedType(result.getType()));
  b.setInsertionPointAfter(op);
  auto back = TransposeOp::create(b, result);
  result.replaceAllUsesExcept(back, back);
}

/// A sum over both sides can take them in either order.
static void swapSums(ReduceOp second) {
  auto getSummed = [](Operation *op) {
    auto sum = dyn_cast_or_null<ReduceOp>(op);
    auto flipped = sum && sum.getCombiner() == Combiner::Sum
                       ? sum.getSource().getDefiningOp<TransposeOp>()
                       : nullptr;
    return flipped ? flipped.getSource() : nullptr;
  };
  Value column = getSummed(second),
        tile = column ? getSummed(column.getDefiningOp()) : nullptr;
  if (!tile)
    return;
  TileBuilder b(second.getLoc(), second);
  second.replaceAllUsesWith(b.sumTo(tile, second.getType()));
}

/// A pick needs its rows to be the consumers', and a gather does not.
static void pickFromMemory(PickOp pick) {
  auto load = pick.getSource().getDefiningOp<LoadOp>();
  auto all = load ? load.getIndices().back().getDefiningOp<RangeOp>() : nullptr;
  if (!all || !isWhole(all) || getConstantNumber(all.getFirst()) != 0 ||
      load.getView().getDefiningOp() ||
      getRangeAxes(load.getIndices()).size() != 2 ||
      load.getView().getType().getStaticExtent(load.getIndices().size() - 1) !=
          all.getSize())
    return;
  TileBuilder b(pick.getLoc(), pick);
  auto indices =
      llvm::map_to_vector(load.getIndices().drop_back(), [&](Value index) {
        return b.spread(isa<RangeType>(index.getType()) ? b.positions(index)
                                                        : index,
                        pick.getType());
      });
  indices.push_back(pick.getIndex());
  pick.replaceAllUsesWith(
      b.emit<GatherOp>(pick.getType(), load.getView(), indices));
}

void gradient::orient(KernelOp kernel) {
  llvm::for_each(listOps<PickOp>(kernel), pickFromMemory);
  for (Operation *op : llvm::filter_to_vector(listOps(kernel), liesWrongly))
    transposeOp(op);
  tidy(kernel);
  llvm::for_each(listOps<ReduceOp>(kernel), swapSums);
}
