//===- Vectors.cpp - Rows that one warp computes for all ------------------===//
//
// Within each 16 columns, a lane's own four lie side by side, so that one load
// reads them:
//
//   word     0 1 2 3 | 4 5  6  7 | 8 9 10 11 | ...
//   column   0 1 8 9 | 2 3 10 11 | 4 5 12 13 | ...
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;

Value hopper::locateColumn(ThreadBuilder &b, Value col) {
  return b.mul(b.add(b.add(b.andi(col, ~14), b.mul(b.andi(col, 6), 2)),
                     b.udiv(b.andi(col, 8), 4)),
               4);
}

static int64_t getRowBytes(RingOp ring) {
  return ring.getBufferBytes() / getRows(ring.getType().getTile());
}

static void lowerProduceColumns(Emitter &b, ProduceColumnsOp op) {
  RankedTensorType type = op.getRing().getType().getTile();
  int64_t rowBytes = getRowBytes(op.getRing().getDefiningOp<RingOp>());
  Place place = b.shared.advance(op.getRing());
  Value word = b.add(b.add(b.andi(b.lane, 17), b.mul(b.andi(b.lane, 6), 2)),
                     b.udiv(b.andi(b.lane, 8), 4));
  Value own = b.add(place.getBuffer(), b.mul(word, 4));

  // As many loads as the registers allow are in flight together, while the
  // buffer may still be in use.
  int64_t rounds = rowBytes / 128;
  int64_t together = std::clamp<int64_t>(
      (getHelperRegisters(b.kernel) - 16) / getRows(type), 1, rounds);

  while (rounds % together != 0)
    --together;
  b.repeat(rounds / together, [&](Value batch) {
    SmallVector<Values> columns;
    for (int64_t i = 0; i < together; ++i)
      columns.push_back(b.lowerRegion(
          op.getRegion(),
          b.widen(b.add(b.mul(b.add(b.mul(batch, together), i), 32), b.lane))));
    b.setLoc(op.getLoc());
    place.waitUntilEmpty();
    for (auto [i, words] : llvm::enumerate(columns))
      for (auto [row, value] : llvm::enumerate(words))
        b.storeShared(value,
                      b.add(b.add(own, b.mul(batch, 128 * together)),
                            static_cast<int64_t>(row * rowBytes + 128 * i)));
  });
  b.syncWarp();
  place.markFull();
}

static void readAsColumn(Emitter &b, ReadVectorOp op) {
  Value vector = b.add(b.getPlace(op.getSlot()).getBuffer(),
                       static_cast<int64_t>(op.getRow()) *
                           getRowBytes(getRingOf(op.getSlot())));
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t) {
    Value own = b.min(b.getRow(row), getRows(op.getType()) - 1);
    return b.loadShared(b.getI32Type(), b.add(vector, locateColumn(b, own)));
  }));
}

static void lowerReadVector(Emitter &b, ReadVectorOp op) {
  if (getCols(op.getType()) == 1)
    return readAsColumn(b, op);
  Value own = b.add(
      b.add(b.getPlace(op.getSlot()).getBuffer(), b.mul(b.urem(b.lane, 4), 16)),
      static_cast<int64_t>(op.getRow()) * getRowBytes(getRingOf(op.getSlot())));
  if (op.getFirst())
    own = b.add(own, b.mul(b.getScalar(op.getFirst()), 4));
  Values words;
  for (int64_t col = 0; col < b.holding.ownCols; col += 4)
    words.append(b.loadSharedWords(b.add(own, 16 * col)));
  b.unflatten(op.getTile(), words);
}

void hopper::addVectors(LoweringTable &table) {
  table.add(lowerProduceColumns, lowerReadVector);
}
