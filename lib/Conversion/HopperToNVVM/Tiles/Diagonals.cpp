//===- Diagonals.cpp - Tiles whose diagonals the lanes share --------------===//
//
// Lane l computes the diagonals l, l + 32, ... that pass through its warp's 16
// rows. Votes then turn them into the bits of a mask, and shuffles into
// numbers.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// How many diagonals lie between the warp's first and that of an own row's
/// first lanes.
static int64_t getRowOffset(int64_t slope, int64_t row) {
  return slope < 0 ? 8 - 8 * row : 8 * row * slope;
}

static Values computeShare(Emitter &b, DiagonalsOp op, int64_t slab) {
  int64_t slope = op.getSlope(),
          count = 4 * b.holding.ownCols + std::abs(slope) * (kWarpRows - 1);
  Value row = b.add(b.getFirstRow(), slab * b.holding.slabRows +
                                         (slope < 0 ? kWarpRows - 1 : 0));
  Value own = b.add(b.add(b.getFirstCol(), b.mul(row, slope)), b.lane);
  Values share;
  for (int64_t first = 0; first < count; first += 32) {
    b.lowerRegion(op.getRegion(), b.widenSigned(b.add(own, first)));
    share.push_back(
        b.at(b.get(op.getBody()->getTerminator()->getOperand(0)), 0, 0));
  }
  b.setLoc(op.getLoc());
  return share;
}

/// How much further on this lane's lies, which is at most 13.
static Value getFirstDiagonal(Emitter &b, int64_t slope) {
  return b.add(b.add(b.getCol(0), b.mul(b.udiv(b.lane, 4), slope)),
               slope < 0 ? 7 : 0);
}

static void appendBits(Emitter &b, Fragment &tile, int64_t slope,
                       ValueRange share) {
  auto votes = llvm::map_to_vector<6>(
      share, [&](Value holds) { return b.ballot(holds); });
  votes.resize(4 * tile.getRegistersInRow() + 1, b.i32(0));
  for (int64_t row = 0; row < (slope ? 2 : 1); ++row) {
    Value shift = b.add(getFirstDiagonal(b, slope), getRowOffset(slope, row));
    // A lane has two of each eight. The product gathers them in the top byte.
    auto getByte = [&](int64_t i) {
      Value bits = b.intrinsic("llvm.fshr", b.getI32Type(),
                               {votes[i + 1], votes[i], shift});
      return b.mul(b.andi(bits, 0x03030303), 0x01041040);
    };
    for (int64_t i = 0; i < 4 * tile.getRegistersInRow(); i += 4) {
      Value low = b.permuteBytes(getByte(i), getByte(i + 1), 0x73);
      tile.values.push_back(b.permuteBytes(
          low, b.permuteBytes(getByte(i + 2), getByte(i + 3), 0x73), 0x5410));
    }
  }
}

static void appendNumbers(Emitter &b, Values &elements, int64_t slope,
                          ValueRange share) {
  constexpr int64_t kFarthest = 13;
  DenseMap<int64_t, Value> fetched;
  for (int64_t row = 0; row < (slope ? 2 : 1); ++row)
    for (int64_t col = 0; col < b.holding.ownCols; ++col) {
      int64_t diagonal = getColumnOffset(col) + getRowOffset(slope, row),
              lane = diagonal % 32;
      Value &element = fetched[diagonal];
      if (!element) {
        Value offered = share[diagonal / 32];
        if (lane + kFarthest >= 32 && diagonal / 32 + 1 < std::ssize(share))
          offered =
              b.select(b.ge(b.lane, lane), offered, share[diagonal / 32 + 1]);
        element = b.shuffle(offered, b.add(getFirstDiagonal(b, slope), lane));
      }
      elements.push_back(element);
    }
}

static void lowerDiagonals(Emitter &b, DiagonalsOp op) {
  Type element = op.getType().getElementType();
  int64_t rows = op.getSlope() ? b.holding.ownRows : 1,
          cols = b.holding.ownCols;
  Fragment mask = b.makeBits(rows, cols);
  Values elements;
  for (int64_t slab = 0; 2 * slab < rows; ++slab)
    element.isInteger(1)
        ? appendBits(b, mask, op.getSlope(), computeShare(b, op, slab))
        : appendNumbers(b, elements, op.getSlope(), computeShare(b, op, slab));
  b.set(op,
        element.isInteger(1)
            ? mask
            : b.generate(element, rows, cols, [&](int64_t row, int64_t col) {
                return elements[row * cols + col];
              }));
}

void hopper::addDiagonals(LoweringTable &table) { table.add(lowerDiagonals); }
