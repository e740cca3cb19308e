//===- TmaLoads.cpp - Copies from global to shared memory -----------------===//
//
// TMA fills with zeros only beyond a tensor map's extent. Where a range that is
// known only on the device cuts through a box, the box is copied in smaller
// ones, and those outside the range are fetched from beyond the extent.
//
//===----------------------------------------------------------------------===//

#include "Addressing.h"

using namespace mlir;
using namespace mlir::hopper;

/// The heights of the boxes that a box falls into where a range cuts it.
constexpr int64_t kClipRows[] = {8, 1};

/// TMA takes 32-bit coordinates, innermost first. One that does not fit is
/// outside anyway.
static Values toTmaCoordinates(ThreadBuilder &b, Values coordinates,
                               int64_t extraCols) {
  coordinates.back() = b.add(coordinates.back(), extraCols);
  Values narrowed;
  for (Value coordinate : llvm::reverse(coordinates)) {
    Value low = b.narrow(coordinate);
    narrowed.push_back(
        b.select(b.eq(b.widenSigned(low), coordinate), low, -(1 << 30)));
  }

  return narrowed;
}

/// Null for the usual one. A tensor that repeats along an axis is read again,
/// whatever its indices say.
static Value getCachePolicy(Emitter &b, ProduceOp op) {
  if (!op.getRing().getDefiningOp<RingOp>().getReadOnce())
    return {};
  auto create = [&](StringRef eviction) {
    return b.inlinePtx("createpolicy.fractional.L2::evict_" + eviction +
                           ".b64 $0, 1.0;",
                       "=l", b.getI64Type(), {}, /*hasEffects=*/false)[0];
  };
  const View &view = b.abi.getView(op.getView());
  Value repeats = b.i1(false);
  for (auto [extent, stride] : llvm::zip(view.extents, view.strides))
    repeats = b.ori(repeats, b.andi(b.gt(extent, 1), b.eq(stride, 0)));
  return b.select(repeats, create("normal"), create("first"));
}

/// Starts the copy of one box into every panel. The row among `coordinates`
/// lies `shift` before the position that it has in its range.
static void copyBox(Emitter &b, ProduceOp op, Values coordinates, Value shift,
                    Value to, Value full) {
  SharedLayout layout(op.getRing().getType());
  unsigned rowAxis = getRowAxis(op.getIndices());
  int64_t boxRows = getBoxRows(op.getView(), op.getIndices());
  Value first = coordinates[rowAxis];
  Value policy = getCachePolicy(b, op);
  auto copy = [&](int64_t rows, Value into, Value row) {
    coordinates[rowAxis] = row;
    for (int64_t panel = 0; panel < layout.panels; ++panel)
      NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
          b, b.sharedPointer(b.add(into, panel * layout.getPanelBytes())),
          b.abi.getTensorMap(op.getView(), op.getIndices(), rows),
          toTmaCoordinates(b, coordinates, panel * layout.panelCols), full,
          ValueRange(), Value(), policy, NVVM::TMALoadMode::TILE,
          /*isCTAOnly=*/true, nullptr, Value());
  };
  if (!op.getClip())
    return copy(boxRows, to, first);

  // The rows of the box that exist are those from `start` up to `stop`.
  auto range = getRowRange(op.getIndices());
  auto placeInBox = [&](Value position) {
    return b.narrow(
        b.clamp(b.sub(b.sub(b.getScalar(position), shift), first), 0, boxRows));
  };
  Value start = range.getStart() ? placeInBox(range.getStart()) : b.i32(0),
        stop = placeInBox(range.getStop());
  std::function<void(Value, int64_t, ArrayRef<int64_t>)> copyClipped =
      [&](Value row, int64_t rows, ArrayRef<int64_t> smaller) {
        Value end = b.add(row, rows);
        Value isInside = b.andi(b.ge(row, start), b.le(end, stop));
        auto copyAtOnce = [&] {
          copy(rows, b.add(to, b.mul(row, kPanelBytes)),
               b.select(isInside, b.add(first, b.widen(row)), -rows));
        };
        smaller =
            smaller.drop_while([&](int64_t height) { return height >= rows; });
        if (smaller.empty())
          return copyAtOnce();
        Value isCut = b.andi(b.invert(isInside),
                             b.andi(b.lt(row, stop), b.gt(end, start)));
        b.when(b.invert(isCut), copyAtOnce);
        b.when(b.unlikely(isCut), [&] {
          b.repeat(rows / smaller[0], [&](Value part) {
            copyClipped(b.add(row, b.mul(part, smaller[0])), smaller[0],
                        smaller);
          });
        });
      };
  copyClipped(b.i32(0), boxRows, kClipRows);
}

static void lowerProduce(Emitter &b, ProduceOp op) {
  SharedLayout layout(op.getRing().getType());
  Values coordinates = getCoordinates(b, op.getIndices());
  unsigned rowAxis = getRowAxis(op.getIndices());
  int64_t boxRows = getBoxRows(op.getView(), op.getIndices());
  Value first = coordinates[rowAxis];
  Place place = b.shared.advance(op.getRing());
  Value full = b.sharedPointer(place.getFullBarrier());
  Value buffer = place.getBuffer();

  auto paging = op.getView().getDefiningOp<attn::PagedOp>();
  Value pages, rowsInPages;
  if (paging) {
    // Each lane looks up one box, while the buffer may still be in use.
    Value own = b.add(first, b.widen(b.mul(b.lane, boxRows)));
    Fragment page = Fragment::ofScalar(coordinates[0]),
             row = Fragment::ofScalar(own);
    followPageTable(b, paging, page, row);
    Value stop = b.getScalar(getRowRange(op.getIndices()).getStop());
    Value isNeeded =
        b.andi(b.lt(own, stop),
               b.below(page.values[0], b.abi.getView(op.getView()).extents[0]));
    pages = b.select(isNeeded, b.narrow(page.values[0]), -1);
    rowsInPages = b.narrow(row.values[0]);
  } else if (place.channel.depth == 1 && !op.getClip()) {
    // A lone buffer frees up only when its tile is needed, so bring the tile
    // into L2 meanwhile.
    b.when(b.elect(), [&] {
      for (int64_t panel = 0; panel < layout.panels; ++panel)
        NVVM::CpAsyncBulkTensorPrefetchOp::create(
            b, b.abi.getTensorMap(op.getView(), op.getIndices(), layout.rows),
            toTmaCoordinates(b, coordinates, panel * layout.panelCols),
            ValueRange(), NVVM::TMALoadMode::TILE, Value());
    });
  }
  place.waitUntilEmpty();
  b.when(b.elect(), [&] {
    b.intrinsic("llvm.nvvm.mbarrier.arrive.expect.tx.scope.cta.space.cta",
                b.getI64Type(), {full, b.i32(layout.getBytes())});
    if (b.shared.pace && b.shared.pace.getRing() == op.getRing())
      b.addShared(b.i32(b.shared.progressOffset), 1);
    if (!paging)
      copyBox(b, op, coordinates, b.i64(0), buffer, full);
  });
  b.syncWarp();
  if (!paging)
    return;
  b.repeat(layout.rows / boxRows, [&](Value box) {
    coordinates[0] = b.widenSigned(b.shuffle(pages, box));
    coordinates[rowAxis] = b.widen(b.shuffle(rowsInPages, box));
    Value shift =
        b.sub(b.add(first, b.widen(b.mul(box, boxRows))), coordinates[rowAxis]);
    b.when(b.elect(), [&] {
      copyBox(b, op, coordinates, shift,
              b.add(buffer, b.mul(box, boxRows * kPanelBytes)), full);
    });
    b.syncWarp();
  });
}

void hopper::addTmaLoads(LoweringTable &table) { table.add(lowerProduce); }
