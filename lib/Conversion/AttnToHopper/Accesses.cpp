//===- Accesses.cpp - Which loads and stores need no threads --------------===//

#include "AttnToHopper.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::hopper;

static unsigned getAxis(ValueRange indices, unsigned side) {
  return side == 1 ? getRangeAxes(indices).back()
                   : getRangeAxes(indices).front();
}

static RangeOp getRange(ValueRange indices, unsigned side) {
  return indices[getAxis(indices, side)].getDefiningOp<RangeOp>();
}

/// Whether the positions of one side that lie outside its range lie outside the
/// view too.
static bool endsWithView(Value view, ValueRange indices, unsigned side) {
  RangeOp range = getRange(indices, side);
  return stopsAtExtent(view, indices, getAxis(indices, side)) &&
         (!range.getStart() || getConstantNumber(range.getStart()) == 0);
}

bool hopper::fillsView(Value view, ValueRange indices, unsigned side) {
  if (side == 0 && isCopiedByRows(view, indices))
    return true;
  RangeOp range = getRange(indices, side);
  return endsWithView(view, indices, side) && isWhole(range) &&
         *getConstantNumber(range.getFirst()) +
                 static_cast<double>(range.getSize()) ==
             getConstantNumber(range.getStop());
}

bool hopper::needsClip(LoadOp load) {
  return load.getZeroRows() && !gathersRows(load.getIndices()) &&
         !endsWithView(load.getView(), load.getIndices(), 0);
}

/// Whether a lane can compute its own element of `index` from scalars and from
/// memory.
static bool isKnownToLoader(Value index) {
  auto isScalar = [](Value value) { return !isTile(value.getType()); };
  auto isOpaque = [&](Value value) {
    Operation *op = value.getDefiningOp();
    return !op || getCols(value.getType()) > 1 ||
           !(op->hasTrait<OpTrait::Elementwise>() || getConstantNumber(value) ||
             isa<IotaOp, ExistsOp, LoadOp, GatherOp, BroadcastOp>(op));
  };
  return llvm::all_of(
      getSources(
          index,
          [&](Value value) { return isScalar(value) || isOpaque(value); }),
      [&](Value value) { return isScalar(value) || !isOpaque(value); });
}

StringRef hopper::whyNotFetch(LoadOp load) {
  if (StringRef reason = whyNotCopy(load.getView(), load.getIndices());
      !reason.empty())
    return reason;
  if (!llvm::all_of(load.getIndices(), isKnownToLoader))
    return "the indices of its rows are carried by a loop, or come from a dot, "
           "a reduction or a scan";
  // An interleaved temporary is padded with zeros.
  if (load.getZeroCols() && !isInterleaved(load.getView()) &&
      !endsWithView(load.getView(), load.getIndices(), 1))
    return "a dot sums over its columns, whose range ends before the tensor "
           "does";
  return {};
}

StringRef hopper::whyNotStore(attn::StoreOp store) {
  Type type = getStoredType(store);
  ViewType view = store.getView().getType();
  ValueRange indices = store.getIndices();
  if (store.getSteps())
    return "its slice has a step";
  if (StringRef reason = whyNotTma(store.getView(), indices); !reason.empty())
    return reason;
  bool fillsPanels =
      getCols(type) % SharedLayout(type).panelCols == 0 &&
      (store.getSparse() || endsWithView(store.getView(), indices, 1) ||
       isWhole(getRange(indices, 1)));
  if (!fillsPanels && !fillsView(store.getView(), indices, 1))
    return "its columns end neither with the tensor nor at a multiple of 128 "
           "bytes";
  // A short tile is not worth asking for padded rows.
  int64_t rows = getRows(type), all = Schedule::of(store).getRows();
  bool mayBeShort = store.getAdds()
                        ? rows == kWarpgroupRows
                        : rows < all && rows % kWarpRows == 0 &&
                              view.getStaticExtent(view.getRank() - 1);
  return rows == all || mayBeShort ? ""
                                   : "its rows are not the 64 of each consumer";
}
