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

namespace {
struct TmaLoadsLowering : Addressing {
  Value getCachePolicy(ProduceOp op);
  void copyBox(ProduceOp op, Values coordinates, Value shift, Value to,
               Value full);
  void lower(ProduceOp op);
};
} // namespace

/// Null for the usual one. A tensor that repeats along an axis is read again,
/// whatever its indices say.
Value TmaLoadsLowering::getCachePolicy(ProduceOp op) {
  if (!op.getRing().getDefiningOp<RingOp>().getReadOnce())
    return {};
  auto create = [&](StringRef eviction) {
    return b.inlinePtx("createpolicy.fractional.L2::evict_" + eviction +
                           ".b64 $0, 1.0;",
                       "=l", b.getI64Type(), {}, /*hasEffects=*/false)[0];
  };
  const View &view = abi.getView(op.getView());
  Value repeats = b.i1(false);
  for (auto [extent, stride] : llvm::zip(view.extents, view.strides))
    repeats = b.ori(repeats, b.andi(b.gt(extent, 1), b.eq(stride, 0)));
  return b.select(repeats, create("normal"), create("first"));
}

/// Starts the copy of one box into every panel. The row among `coordinates`
/// lies `shift` before the position that it has in its range.
void TmaLoadsLowering::copyBox(ProduceOp op, Values coordinates, Value shift,
                               Value to, Value full) {
  SharedLayout layout(op.getRing().getType());
  unsigned rowAxis = getRowAxis(op.getIndices());
  int64_t boxRows = getBoxRows(op.getView(), op.getIndices());
  Value first = coordinates[rowAxis];
  Value policy = getCachePolicy(op);
  auto copy = [&](int64_t rows, Value into, Value row) {
    coordinates[rowAxis] = row;
    for (int64_t panel = 0; panel < layout.panels; ++panel)
      NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
          b, b.sharedPointer(b.add(into, panel * layout.getPanelBytes())),
          abi.getTensorMap(op.getView(), op.getIndices(), rows),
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
        b.clamp(b.sub(b.sub(getScalar(position), shift), first), 0, boxRows));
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

void TmaLoadsLowering::lower(ProduceOp op) {
  const Channel &ring = shared.getRing(op.getRing());
  SharedLayout layout(op.getRing().getType());
  Values coordinates = getCoordinates(op.getIndices());
  unsigned rowAxis = getRowAxis(op.getIndices());
  int64_t boxRows = getBoxRows(op.getView(), op.getIndices());
  Value first = coordinates[rowAxis];
  Place place = shared.advance(ring);
  Value full = b.sharedPointer(shared.getFullBarrier(ring, place.index));
  Value buffer = shared.getBuffer(ring, place.index);

  auto paging = op.getView().getDefiningOp<attn::PagedOp>();
  Value pages, rowsInPages;
  if (paging) {
    // Each lane looks up one box, while the buffer may still be in use.
    Value own = b.add(first, b.widen(b.mul(b.lane, boxRows)));
    Fragment page = Fragment::ofScalar(coordinates[0]),
             row = Fragment::ofScalar(own);
    followPageTable(paging, page, row);
    Value stop = getScalar(getRowRange(op.getIndices()).getStop());
    Value isNeeded =
        b.andi(b.lt(own, stop),
               b.below(page.values[0], abi.getView(op.getView()).extents[0]));
    pages = b.select(isNeeded, b.narrow(page.values[0]), -1);
    rowsInPages = b.narrow(row.values[0]);
  } else if (ring.depth == 1 && !op.getClip()) {
    // A lone buffer frees up only when its tile is needed, so bring the tile
    // into L2 meanwhile.
    b.when(b.elect(), [&] {
      for (int64_t panel = 0; panel < layout.panels; ++panel)
        NVVM::CpAsyncBulkTensorPrefetchOp::create(
            b, abi.getTensorMap(op.getView(), op.getIndices(), layout.rows),
            toTmaCoordinates(b, coordinates, panel * layout.panelCols),
            ValueRange(), NVVM::TMALoadMode::TILE, Value());
    });
  }
  shared.waitUntilEmpty(ring, place);
  bool setsPace = shared.pace && shared.pace.getRing() == op.getRing();
  if (setsPace)
    b.set(shared.fetchCount, b.add(b.get(shared.fetchCount), 1));
  b.when(b.elect(), [&] {
    LLVM::CallIntrinsicOp::create(
        b, b.getI64Type(),
        b.getStringAttr(
            "llvm.nvvm.mbarrier.arrive.expect.tx.scope.cta.space.cta"),
        ValueRange{full, b.i32(layout.getBytes())});
    if (setsPace)
      b.storeShared(b.get(shared.fetchCount), b.i32(shared.progressOffset),
                    /*isVolatile=*/true);
    if (!paging)
      copyBox(op, coordinates, b.i64(0), buffer, full);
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
      copyBox(op, coordinates, shift,
              b.add(buffer, b.mul(box, boxRows * kPanelBytes)), full);
    });
    b.syncWarp();
  });
}

bool hopper::lowerTmaLoads(const Lowering &lowering, Operation *op) {
  return lowerAs<TmaLoadsLowering, ProduceOp>(lowering, op);
}
