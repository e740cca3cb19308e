//===- SplitColumns.cpp - Halves the widest tiles between two consumers ---===//
//
//   %f = mma %w, %v -> 64 x 512       %f = mma %w, %v {halved} -> 64 x 256
//   %o = await %f               =>    %o = await %f
//   store %o[%rows, 0:512]            store %o[%rows, 256 * side + 0:256]
//
// An accumulator of 512 columns takes 256 registers, which no thread has.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SPLITCOLUMNSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;

static bool isWide(Type type) {
  return isa<RankedTensorType, PendingType>(type) &&
         getCols(getTileType(type)) > kMaxBoxSide;
}

static Type halve(Type type) {
  RankedTensorType tile = getTileType(type);
  tile = tile.clone({attn::getRows(tile), getCols(tile) / 2});
  return isa<PendingType>(type)
             ? Type(PendingType::get(type.getContext(), tile))
             : tile;
}

/// Whether each column of the op's wide tiles needs only the same column.
static bool keepsColumnsApart(Operation *op) {
  if (auto dot = dyn_cast<MmaOp>(op))
    return !dot.getTranspose() && !isWide(dot.getLhs().getType());
  return op->hasTrait<OpTrait::Elementwise>() ||
         isa<scf::SCFDialect>(op->getDialect()) ||
         (isa<arith::ConstantOp>(op) &&
          attn::getConstantNumber(op->getResult(0))) ||
         isa<AwaitOp, attn::BroadcastOp, attn::SoftmaxRescaleOp,
             attn::SoftmaxNormalizeOp, attn::JoinOp, attn::LoadOp,
             attn::StoreOp>(op);
}

static void moveToOwnHalf(Operation *op, MutableOperandRange indices) {
  OpOperand &index = indices[attn::getRangeAxes(OperandRange(indices)).back()];
  auto range = index.get().getDefiningOp<attn::RangeOp>();
  attn::ScalarBuilder b(op->getLoc(), op);
  int64_t half = range.getSize() / 2;
  Value first = b.add(range.getFirst(), b.mul(SideOp::create(b), half));
  index.set(attn::RangeOp::create(b, attn::RangeType::get(b.getContext(), half),
                                  first, range.getStop(), range.getStart()));
}

static void halve(Operation *op) {
  if (auto dot = dyn_cast<MmaOp>(op))
    dot.setHalved(true);
  else if (auto load = dyn_cast<attn::LoadOp>(op))
    moveToOwnHalf(op, load.getIndicesMutable());
  else if (auto store = dyn_cast<attn::StoreOp>(op))
    moveToOwnHalf(op, store.getIndicesMutable());
  else if (auto constant = dyn_cast<arith::ConstantOp>(op))
    constant.setValueAttr(
        cast<DenseElementsAttr>(constant.getValue())
            .resizeSplat(cast<ShapedType>(halve(constant.getType()))));
  llvm::SmallVector<Value> values(op->getResults());
  for (Region &region : op->getRegions())
    if (!region.empty())
      llvm::append_range(values, region.getArguments());
  for (Value value : values)
    if (isWide(value.getType()))
      value.setType(halve(value.getType()));
}

namespace {
struct SplitColumns : hopper::impl::SplitColumnsPassBase<SplitColumns> {
  void runOnOperation() override {
    attn::KernelOp kernel = getOperation();
    attn::Schedule schedule = attn::Schedule::of(kernel);
    if (!schedule.sideBySide || attn::containsOp<SideOp>(kernel))
      return;
    SmallVector<Operation *> wide;
    WalkResult result = kernel.walk([&](Operation *op) {
      attn::Values types = attn::join(op->getOperands(), op->getResults());
      auto widest =
          llvm::filter_to_vector(ValueRange(types).getTypes(), isWide);
      if (widest.empty())
        return WalkResult::advance();
      wide.push_back(op);
      if (keepsColumnsApart(op) && llvm::all_of(widest, [](Type type) {
            return getCols(getTileType(type)) % 128 == 0;
          }))
        return WalkResult::advance();
      return WalkResult(emitError(
          op->getLoc(), "'side_by_side' cannot halve this tile: it must have a "
                        "multiple of 128 columns, and nothing may mix them"));
    });
    if (result.wasInterrupted())
      return signalPassFailure();
    if (wide.empty() || schedule.consumers != 2) {
      emitError(kernel.getLoc(), "'side_by_side' needs two consumers, and a "
                                 "tile of more than 256 columns");
      return signalPassFailure();
    }
    for (Operation *op : wide)
      halve(op);
  }
};
} // namespace
