//===- Diagonals.cpp - Tiles whose diagonals the lanes share --------------===//
//
// Lane l computes the diagonals l, l + 32, ... that pass through its warp's 16
// rows. Votes then turn them into the bits of a mask, and shuffles into
// numbers. A scatter goes the other way, and sums each diagonal in one lane.
//
//===----------------------------------------------------------------------===//

#include "../Copies/Addressing.h"

using namespace mlir;
using namespace mlir::hopper;

/// How many diagonals lie between the warp's first and that of an own row's
/// first lanes.
static int64_t getRowOffset(int64_t slope, int64_t row) {
  return slope < 0 ? 8 - 8 * row : 8 * row * slope;
}

/// This lane takes the diagonals `place`, `place + 32`, and so on.
static Values computeShare(Emitter &b, DiagonalsOp op, int64_t slab,
                           Value place) {
  int64_t slope = op.getSlope(),
          count = 4 * b.holding.ownCols + std::abs(slope) * (kWarpRows - 1);
  Value row = b.add(b.getFirstRow(), slab * b.holding.slabRows +
                                         (slope < 0 ? kWarpRows - 1 : 0));
  Value own = b.add(b.add(b.getFirstCol(), b.mul(row, slope)), place);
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
  if (op.getScatters())
    return;
  Type element = op.getType().getElementType();
  int64_t rows = op.getSlope() ? b.holding.ownRows : 1,
          cols = b.holding.ownCols;
  Fragment mask = b.makeBits(rows, cols);
  Values elements;
  for (int64_t slab = 0; 2 * slab < rows; ++slab)
    element.isInteger(1)
        ? appendBits(b, mask, op.getSlope(), computeShare(b, op, slab, b.lane))
        : appendNumbers(b, elements, op.getSlope(),
                        computeShare(b, op, slab, b.lane));
  b.set(op,
        element.isInteger(1)
            ? mask
            : b.generate(element, rows, cols, [&](int64_t row, int64_t col) {
                return elements[row * cols + col];
              }));
}

/// Gives each lane the sums of some diagonals of a slab, and the first of them.
/// In each round, two lanes that have the same diagonals swap half their sums.
static std::pair<Values, Value> sumDiagonals(Emitter &b, const Fragment &terms,
                                             int64_t slope, int64_t slab) {
  // By their distance from the first diagonal of this lane.
  SmallVector<Value> own(4 * terms.cols + 64);
  for (int64_t row : {0, 1})
    for (int64_t col = 0; col < terms.cols; ++col) {
      Value &sum = own[getColumnOffset(col) + getRowOffset(slope, row)],
            term = b.at(terms, 2 * slab + row, col);
      sum = sum ? b.fadd(sum, term) : term;
    }
  auto get = [&](int64_t i) { return i >= 0 && own[i] ? own[i] : b.f32(0); };
  Value quad = b.udiv(b.lane, 4), pair = b.urem(b.lane, 4),
        rank = slope < 0 ? b.xori(quad, 7) : quad;
  auto findLane = [&](int64_t bit, Value otherPair) {
    return b.ori(b.mul(b.xori(quad, bit), 4), b.andi(otherPair, 3));
  };
  auto swap = [&](int64_t bit, Value other, Value low, Value high) {
    Value isUpper = b.ne(b.andi(rank, bit), 0);
    return b.fadd(b.select(isUpper, high, low),
                  b.shuffle(b.select(isUpper, low, high), other));
  };
  // First each lane gets one diagonal of each eight.
  Value isOdd = b.ne(b.andi(rank, 1), 0),
        first = b.add(b.mul(pair, 2), slope ? rank : b.andi(rank, 1));
  Values sums;
  Value before = b.f32(0);
  for (int64_t i = 0; i < 4 * terms.cols + std::abs(slope) * 16; i += 8) {
    if (slope == 0) {
      sums.push_back(swap(1, findLane(1, pair), get(i), get(i + 1)));
      continue;
    }
    Value offered =
        b.select(b.andi(isOdd, b.eq(pair, 3)), get(i - 7), get(i + 1));
    Value sum = b.fadd(
        get(i),
        b.shuffle(offered, findLane(1, b.select(isOdd, pair, b.sub(pair, 1)))));
    sums.push_back(b.select(b.ge(first, 8), std::exchange(before, sum), sum));
  }
  sums.resize(llvm::alignTo(sums.size(), 4), b.f32(0));
  for (int64_t bit : {2, 4}) {
    Value step = b.udiv(b.add(b.sub(rank, b.xori(rank, bit)), 8), 2);
    Value other = findLane(bit, slope ? b.add(pair, step) : pair);
    sums = llvm::map_to_vector<6>(llvm::seq(sums.size() / 2), [&](size_t i) {
      return swap(bit, other, sums[2 * i], sums[2 * i + 1]);
    });
  }
  return {sums, b.add(b.urem(first, 8), b.mul(b.udiv(rank, 2), 8))};
}

void hopper::addDiagonalSums(Emitter &b, attn::ScatterOp op,
                             const Fragment &terms) {
  auto works = llvm::map_to_vector(op.getIndices(), [](Value index) {
    return index.getDefiningOp<DiagonalsOp>();
  });
  int64_t slope =
      llvm::find_if(works, [](DiagonalsOp work) { return !!work; })->getSlope();
  for (int64_t slab = 0; 2 * slab < terms.rows; ++slab) {
    auto [sums, place] = sumDiagonals(b, terms, slope, slab);
    // A single column would stand for one index that all lanes have.
    auto asRow = [&](Type element, Values values, Value filler) {
      values.resize(std::max<size_t>(sums.size(), 2), filler);
      return Fragment{
          .element = element, .cols = std::ssize(values), .values = values};
    };
    auto indices = llvm::map_to_vector<4>(
        llvm::zip(works, op.getIndices()), [&](auto each) {
          auto [work, index] = each;
          return work ? asRow(b.getI64Type(),
                              computeShare(b, work, slab, place), b.i64(-1))
                      : b.get(index);
        });
    Fragment row = asRow(b.getF32Type(), sums, b.f32(0));
    if (llvm::any_of(
            works, [](DiagonalsOp work) { return work && work.getDistinct(); }))
      addEach(b, row, locate(b, op.getView(), indices));
    else
      addByPlace(b, op.getView(), row, indices);
  }
}

void hopper::addDiagonals(LoweringTable &table) { table.add(lowerDiagonals); }
