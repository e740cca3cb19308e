//===- RowCopies.cpp - Copies to shared memory without TMA ----------------===//
//
// Each lane finds the address of one row, while the buffer may still be in use.
// Then eight lanes copy 128 bytes of a row, so that one instruction fills four
// rows of a panel. The warps of a loader take equal shares of the rows.
//
//===----------------------------------------------------------------------===//

#include "Addressing.h"

using namespace mlir;
using namespace mlir::hopper;

constexpr int64_t kRowsAtOnce = 4;

namespace {
/// Up to 32 rows of a buffer, of which each lane knows one.
struct Batch {
  Value firstRow;
  int64_t rows;
  /// Where the tensor's row starts, or 0 if there is none.
  Value address;
  /// If known, the same for the row that this lane copies in each instruction.
  Values starts;
};
} // namespace

static Value getRowBytes(Emitter &b, CopyRowsOp op) {
  return b.mul(b.abi.getView(op.getView()).extents.back(),
               op.getView().getType().getElementBytes());
}

static Value findRow(Emitter &b, CopyRowsOp op, Value row, Value &firstByte) {
  auto indices = llvm::map_to_vector<4>(
      b.lowerRegion(op.getRegion(), b.widen(row)), Fragment::ofScalar);
  b.setLoc(op.getLoc());
  firstByte = b.mul(std::exchange(indices.back().values[0], b.i64(0)),
                    op.getView().getType().getElementBytes());
  if (auto paging = op.getView().getDefiningOp<attn::PagedOp>())
    followPageTable(b, paging, indices.front(), indices.end()[-2]);
  Access access = locate(b, op.getView(), indices);
  Value isReal = b.andi(access.isValid.values[0],
                        b.lt(row, getRows(op.getRing().getType().getTile())));
  return b.select(isReal, access.addresses.values[0], 0);
}

static Value findStart(Emitter &b, const Batch &batch, int64_t row) {
  return b.shuffle(batch.address, b.add(b.udiv(b.lane, 8), row));
}

static void copyPieces(Emitter &b, CopyRowsOp op, const Batch &batch,
                       Value firstByte, Value buffer) {
  SharedLayout layout(op.getRing().getType());
  Value inPanel = b.mul(b.urem(b.lane, 8), kPieceBytes),
        quarter = b.udiv(b.lane, 8);
  Value own = b.add(firstByte, b.widen(inPanel));
  Value target = b.pin(b.sharedAddress(
      b.swizzle(buffer, b.add(batch.firstRow, quarter), inPanel)));
  for (int64_t row = 0; row < batch.rows; row += kRowsAtOnce) {
    Value start = batch.starts.empty() ? findStart(b, batch, row)
                                       : batch.starts[row / kRowsAtOnce];
    // Four rows further on, the swizzle is that of the other half of a panel.
    Value to = b.add(b.xori(target, row % 8 * kPieceBytes), row * kPanelBytes);
    for (int64_t panel = 0; panel < layout.panels; ++panel) {
      Value byte = b.add(own, panel * kPanelBytes);
      // Rows of a fixed width are made of whole pieces.
      Value bytes =
          attn::getConstantNumber(getRowBytes(b, op))
              ? b.i32(kPieceBytes)
              : b.narrow(b.min(b.sub(getRowBytes(b, op), byte), kPieceBytes));
      Value size = b.select(
          b.andi(b.ne(start, 0), b.below(byte, getRowBytes(b, op))), bytes, 0);
      b.inlinePtx("cp.async.cg.shared.global.L2::128B [$0], [$1+$3], 16, $2;",
                  "r,l,r,n,~{memory}", {},
                  {b.add(to, panel * layout.getPanelBytes()), b.add(start, own),
                   size, b.i32(panel * kPanelBytes)});
    }
  }
}

/// For a tensor whose rows do not start at multiples of 16 bytes.
static void copyBytes(Emitter &b, CopyRowsOp op, const Batch &batch,
                      Value firstByte, Value buffer) {
  SharedLayout layout(op.getRing().getType());
  int64_t width = layout.elementBytes,
          steps = layout.panels * layout.panelCols / 32;
  b.repeat(batch.rows * steps, [&](Value step) {
    Value row = b.udiv(step, steps),
          inTile = b.mul(b.add(b.mul(b.urem(step, steps), 32), b.lane), width);
    Value start = b.shuffle(batch.address, row),
          byte = b.add(firstByte, b.widen(inTile));
    Value bits =
        b.loadGlobal(b.add(start, byte), width,
                     b.andi(b.ne(start, 0), b.below(byte, getRowBytes(b, op))));
    b.storeShared(b.truncate(bits, width),
                  b.swizzle(buffer, b.add(batch.firstRow, row), inTile,
                            layout.getPanelBytes()));
  });
}

static void lowerCopyRows(Emitter &b, CopyRowsOp op) {
  int64_t share = SharedLayout(op.getRing().getType()).rows /
                  op->getParentOfType<RoleOp>().getWarps();
  Value firstByte;
  SmallVector<Batch> batches;
  for (int64_t done = 0; done < share; done += 32) {
    Value first = b.add(b.mul(b.warp, share), done);
    batches.push_back({first, std::min<int64_t>(share - done, 32),
                       findRow(b, op, b.add(first, b.lane), firstByte)});
  }
  // Shuffles wait behind the consumers' reads. A loader that has kept its
  // registers gets them over with.
  for (Batch &batch : batches)
    for (int64_t row = 0;
         row < batch.rows && share <= 64 && !b.chip->hasSetmaxnreg;
         row += kRowsAtOnce)
      batch.starts.push_back(findStart(b, batch, row));
  Place place = b.shared.advance(op.getRing());
  place.waitUntilEmpty();
  if (b.shared.pace && b.shared.pace.getRing() == op.getRing()) {
    b.when(b.eq(b.ori(b.warp, b.lane), 0),
           [&] { b.addShared(b.i32(b.shared.progressOffset), 1); });
    b.syncWarp();
  }

  Value buffer = place.getBuffer();
  if (op.getAligned())
    b.abi.requireAligned(op.getView());
  Value isAligned =
      op.getAligned() ? b.i1(true) : isAlignedTo(b, op.getView(), kPieceBytes);
  b.when(isAligned, [&] {
    for (const Batch &batch : batches)
      copyPieces(b, op, batch, firstByte, buffer);
  });
  b.when(b.unlikely(b.invert(isAligned)), [&] {
    for (const Batch &batch : batches)
      copyBytes(b, op, batch, firstByte, buffer);
    b.fenceAsyncProxy();
    b.fenceRelease();
  });
  b.inlinePtx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];",
              "r,~{memory}", {}, b.sharedAddress(place.getFullBarrier()));
}

void hopper::addRowCopies(LoweringTable &table) { table.add(lowerCopyRows); }
