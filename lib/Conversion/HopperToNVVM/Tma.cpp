//===- Tma.cpp - Copies between global and shared memory ------------------===//
//
// TMA fills with zeros only beyond a tensor map's extent. Where a range that is
// known only on the device cuts through a box, the box is copied in smaller
// ones, and those outside the range are fetched from beyond the extent.
//
//===----------------------------------------------------------------------===//

#include "KernelLowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// The heights of the boxes that a cut box falls into.
static constexpr int64_t kClipRows[] = {8, 1};

static attn::TensorMapRecipe getRecipe(Value view, ValueRange indices,
                                       int64_t boxRows) {
  return {cast<BlockArgument>(view).getArgNumber(),
          attn::getRangeAxes(indices)[0], boxRows};
}

void KernelLowering::collectTensorMaps() {
  auto add = [&](const attn::TensorMapRecipe &recipe) {
    if (!llvm::is_contained(launch.maps, recipe))
      launch.maps.push_back(recipe);
  };
  kernel.walk([&](ProduceOp op) {
    add(getRecipe(op.getView(), op.getIndices(),
                  getBoxRows(op, op.getIndices())));
    if (op.getClip())
      for (int64_t rows : kClipRows)
        add(getRecipe(op.getView(), op.getIndices(), rows));
  });
  kernel.walk([&](StoreOp op) {
    add(getRecipe(op.getView(), op.getIndices(), kWarpRows));
  });
}

/// The first copy through a map would otherwise wait for memory twice.
void KernelLowering::prefetchTensorMaps() {
  for (Value map : function.getArguments().take_front(launch.maps.size()))
    b.inlinePtx("prefetch.tensormap [$0];", "l", {}, map);
}

Value KernelLowering::getTensorMap(Value view, ValueRange indices,
                                   int64_t boxRows) {
  return function.getArgument(
      llvm::find(launch.maps, getRecipe(view, indices, boxRows)) -
      launch.maps.begin());
}

/// Where a tile starts, axis by axis, in 64 bits.
Values KernelLowering::getCoordinates(ValueRange indices) {
  return llvm::map_to_vector<6>(indices, [&](Value index) {
    auto range = index.getDefiningOp<attn::RangeOp>();
    return getScalar(range ? range.getFirst() : index);
  });
}

/// TMA takes 32-bit coordinates, innermost first. One that does not fit is
/// outside anyway.
static Values toTmaCoordinates(ThreadBuilder &b, Values coordinates,
                               int64_t extraCols) {
  coordinates.back() = b.add(coordinates.back(), extraCols);
  Values narrowed;
  for (Value coordinate : llvm::reverse(coordinates)) {
    Value low = b.narrow(coordinate);
    narrowed.push_back(
        b.select(b.eq(b.emit<arith::ExtSIOp>(b.getI64Type(), low), coordinate),
                 low, -(1 << 30)));
  }

  return narrowed;
}

/// Starts the copy of one box into every panel. The row among `coordinates`
/// lies `shift` before the position that it has in its range.
void KernelLowering::copyBox(ProduceOp op, Values coordinates, Value shift,
                             Value to, Value full) {
  SharedLayout layout(op.getRing().getType().getTile());
  unsigned rowAxis = attn::getRangeAxes(op.getIndices())[0];
  int64_t boxRows = getBoxRows(op, op.getIndices());
  Value first = coordinates[rowAxis];
  auto copy = [&](int64_t rows, Value into, Value row) {
    coordinates[rowAxis] = row;
    for (int64_t panel = 0; panel < layout.panels; ++panel)
      NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
          b, b.sharedPointer(b.add(into, panel * layout.getPanelBytes())),
          getTensorMap(op.getView(), op.getIndices(), rows),
          toTmaCoordinates(b, coordinates, panel * layout.panelCols), full,
          ValueRange(), Value(), Value(), NVVM::TMALoadMode::TILE,
          /*isCTAOnly=*/true, nullptr, Value());
  };
  if (!op.getClip())
    return copy(boxRows, to, first);

  // The rows of the box that exist are those from `start` up to `stop`.
  auto range = op.getIndices()[rowAxis].getDefiningOp<attn::RangeOp>();
  auto placeInBox = [&](Value position) {
    return b.narrow(
        b.clamp(b.sub(b.sub(getScalar(position), shift), first), 0, boxRows));
  };
  Value start = range.getStart() ? placeInBox(range.getStart()) : b.i32(0),
        stop = placeInBox(range.getStop());
  std::function<void(Value, int64_t, ArrayRef<int64_t>)> copyClipped =
      [&](Value row, int64_t rows, ArrayRef<int64_t> smaller) {
        Value end = b.add(row, rows);
        Value isInside = b.both(b.ge(row, start), b.le(end, stop));
        auto copyAtOnce = [&] {
          copy(rows, b.add(to, b.mul(row, kPanelBytes)),
               b.select(isInside, b.add(first, b.widen(row)), -rows));
        };
        smaller =
            smaller.drop_while([&](int64_t height) { return height >= rows; });
        if (smaller.empty())
          return copyAtOnce();
        Value isCut =
            b.both(b.flip(isInside), b.both(b.lt(row, stop), b.gt(end, start)));
        b.when(b.flip(isCut), copyAtOnce);
        b.when(b.unlikely(isCut), [&] {
          b.repeat(b.i32(0), b.i32(rows / smaller[0]), {},
                   [&](Value part, ValueRange) {
                     copyClipped(b.add(row, b.mul(part, smaller[0])),
                                 smaller[0], smaller);
                     return Values();
                   });
        });
      };
  copyClipped(b.i32(0), boxRows, kClipRows);
}

void KernelLowering::lower(ProduceOp op) {
  const Channel &ring = rings[op.getRing()];
  SharedLayout layout(op.getRing().getType().getTile());
  Values coordinates = getCoordinates(op.getIndices());
  unsigned rowAxis = attn::getRangeAxes(op.getIndices())[0];
  int64_t boxRows = getBoxRows(op, op.getIndices());
  Value first = coordinates[rowAxis];
  Place place = advance(ring);
  Value full = b.sharedPointer(getFullBarrier(ring, place.index));
  Value buffer = getBuffer(ring, place.index);

  attn::Paging paging(op);
  Value pages, rowsInPages;
  if (paging) {
    // Each lane looks up one box, while the buffer may still be in use.
    Value own = b.add(first, b.widen(b.mul(b.lane, boxRows)));
    Fragment page = Fragment::ofScalar(coordinates[0]),
             row = Fragment::ofScalar(own);
    followPageTable(paging, page, row);
    Value stop = getScalar(
        op.getIndices()[rowAxis].getDefiningOp<attn::RangeOp>().getStop());
    Value isNeeded =
        b.both(b.lt(own, stop),
               b.below(page.values[0], views[op.getView()].extents[0]));
    pages = b.select(isNeeded, b.narrow(page.values[0]), -1);
    rowsInPages = b.narrow(row.values[0]);
  } else if (ring.depth == 1 && !op.getClip()) {
    // A lone buffer frees up only when its tile is needed, so bring the tile
    // into L2 meanwhile.
    b.when(b.elect(), [&] {
      for (int64_t panel = 0; panel < layout.panels; ++panel)
        NVVM::CpAsyncBulkTensorPrefetchOp::create(
            b, getTensorMap(op.getView(), op.getIndices(), layout.rows),
            toTmaCoordinates(b, coordinates, panel * layout.panelCols),
            ValueRange(), NVVM::TMALoadMode::TILE, Value());
    });
  }
  b.waitBarrier(getEmptyBarrier(ring, place.index), b.flip(place.phase, 1));
  bool setsPace = pace && pace.getRing() == op.getRing();
  if (setsPace)
    b.set(fetchCount, b.add(b.get(fetchCount), 1));
  b.when(b.elect(), [&] {
    LLVM::CallIntrinsicOp::create(
        b, b.getI64Type(),
        b.getStringAttr(
            "llvm.nvvm.mbarrier.arrive.expect.tx.scope.cta.space.cta"),
        ValueRange{full, b.i32(layout.getBytes())});
    if (setsPace)
      b.storeShared(b.get(fetchCount), b.i32(progressOffset),
                    /*isVolatile=*/true);
    if (!paging)
      copyBox(op, coordinates, b.i64(0), buffer, full);
  });
  b.syncWarp();
  if (!paging)
    return;
  b.repeat(b.i32(0), b.i32(layout.rows / boxRows), {},
           [&](Value box, ValueRange) {
             coordinates[0] =
                 b.emit<arith::ExtSIOp>(b.getI64Type(), b.shuffle(pages, box));
             coordinates[rowAxis] = b.widen(b.shuffle(rowsInPages, box));
             Value shift = b.sub(b.add(first, b.widen(b.mul(box, boxRows))),
                                 coordinates[rowAxis]);
             b.when(b.elect(), [&] {
               copyBox(op, coordinates, shift,
                       b.add(buffer, b.mul(box, boxRows * kPanelBytes)), full);
             });
             b.syncWarp();
             return Values();
           });
}

/// Copies a warp's staged rows element by element, since only some of them
/// exist.
void KernelLowering::copyRowsToGlobal(StoreOp op, Value staging, Value firstRow,
                                      int64_t firstCol, int64_t cols) {
  unsigned rowAxis = attn::getRangeAxes(op.getIndices())[0];
  b.repeat(
      b.i32(0), b.i32(kWarpRows * cols / 32), {}, [&](Value step, ValueRange) {
        Value row = b.urem(step, kWarpRows),
              col = b.add(b.mul(b.udiv(step, kWarpRows), 32), b.lane);
        auto indices = llvm::map_to_vector<4>(getCoordinates(op.getIndices()),
                                              Fragment::ofScalar);
        indices[rowAxis] = Fragment::ofScalar(b.add(firstRow, b.widen(row)));
        indices.back() = Fragment::ofScalar(
            b.add(indices.back().values[0], b.widen(b.add(col, firstCol))));
        Access access = locate(op.getView(), indices);
        Fragment exists =
            getExists(op.getIndices()[rowAxis].getDefiningOp<attn::RangeOp>(),
                      indices[rowAxis]);
        Value bits = b.loadShared(
            b.getI16Type(),
            b.add(staging, getSwizzledOffset(kWarpRows * kPanelBytes, row,
                                             b.mul(col, 2))));
        b.storeGlobal(b.emit<arith::ExtUIOp>(b.getI32Type(), bits),
                      access.addresses.values[0], 2,
                      b.both(access.isValid.values[0], exists.values[0]));
        return Values();
      });
  b.syncWarp();
}

void KernelLowering::lower(StoreOp op) {
  constexpr int64_t panelBytes = kWarpRows * kPanelBytes;
  SharedLayout layout(op.getRing().getType().getTile());
  Fragment tile = get(op.getTile());
  Value staging = b.add(b.mul(b.warp, layout.panels * panelBytes),
                        rings[op.getRing()].data);

  unsigned rowAxis = attn::getRangeAxes(op.getIndices())[0];
  auto rows = op.getIndices()[rowAxis].getDefiningOp<attn::RangeOp>();
  Values coordinates = getCoordinates(op.getIndices());
  Value firstRow = coordinates[rowAxis] =
      b.add(coordinates[rowAxis], b.widen(b.mul(b.warp, kWarpRows)));
  Value endRow = b.add(firstRow, kWarpRows);
  Value start = rows.getStart() ? getScalar(rows.getStart()) : firstRow,
        stop = getScalar(rows.getStop());
  Value isSomeRow = b.both(b.gt(endRow, start), b.lt(firstRow, stop));
  // TMA clips at the tensor's end by itself, but cannot store to negative
  // coordinates.
  Value isWhole = b.ge(firstRow, start);
  if (!stopsAtExtent(op, op.getView(), op.getIndices(), rowAxis))
    isWhole = b.both(isWhole, b.le(endRow, stop));
  else if (isMultipleOf(rows.getFirst(), kWarpRows) &&
           (!rows.getStart() || isMultipleOf(rows.getStart(), kWarpRows)))
    // A warp's rows are then all stored by TMA, or none at all.
    isSomeRow = b.i1(false);
  for (auto [coordinate, extent] :
       llvm::zip(coordinates, views[op.getView()].extents))
    isWhole = b.both(isWhole, b.below(coordinate, extent));

  int64_t cols = llvm::divideCeilSigned(attn::getCols(op.getTile().getType()),
                                        layout.panelCols) *
                 layout.panelCols;
  int64_t pairs = b.getColSlots(op.getTile().getType()) / 2;
  for (int64_t firstCol = 0; firstCol < cols;
       firstCol += layout.panels * layout.panelCols) {
    int64_t width = std::min(cols - firstCol, layout.panels * layout.panelCols);
    NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, b.getUnitAttr());
    b.syncWarp();
    for (int64_t col = 0; col < width; col += 16) {
      Values matrices;
      for (int64_t i = 0, pair = (firstCol + col) / 8; i < 4; ++i)
        matrices.push_back(pair + i / 2 < pairs
                               ? b.registerAt(tile, i % 2, pair + i / 2)
                               : b.i32(0));
      Value colBytes = b.add(b.both(b.lane, 16), col % layout.panelCols * 2);
      Value to = b.add(getSwizzledOffset(0, b.urem(b.lane, 16), colBytes),
                       col / layout.panelCols * panelBytes);
      b.storeMatrices(matrices, b.add(staging, to));
    }
    b.fenceAsyncProxy();
    b.syncWarp();
    b.when(b.both(isWhole, b.elect()), [&] {
      for (int64_t col = 0; col < width; col += layout.panelCols) {
        Values to = llvm::map_to_vector<6>(
            llvm::reverse(coordinates), [&](Value c) { return b.narrow(c); });
        to.front() = b.add(to.front(), firstCol + col);
        NVVM::CpAsyncBulkTensorSharedCTAToGlobalOp::create(
            b, getTensorMap(op.getView(), op.getIndices(), kWarpRows),
            b.sharedPointer(
                b.add(staging, col / layout.panelCols * panelBytes)),
            to, Value(), NVVM::TMAStoreMode::TILE, Value());
      }
      NVVM::CpAsyncBulkCommitGroupOp::create(b);
    });
    b.when(b.unlikely(b.both(b.flip(isWhole), isSomeRow)),
           [&] { copyRowsToGlobal(op, staging, firstRow, firstCol, width); });
  }
  // If the branches above lead straight into a loop's next round, ptxas takes
  // that whole loop to be divergent.
  b.syncWarp();
}
