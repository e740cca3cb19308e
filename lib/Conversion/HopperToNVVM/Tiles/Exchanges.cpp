//===- Exchanges.cpp - Work across rows, warps and consumers --------------===//
//
// Within a warp, the rows of a column lie in every fourth lane, which shuffles
// reach. Then each warp leaves one vector in shared memory, all meet, and each
// reads what it needs. Two buffers take turns, so nobody can overwrite one
// before all have met again.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

static Value readWord(Emitter &b, Value offset) {
  return b.loadShared(b.getF32Type(), offset);
}

/// This thread's own columns of a vector.
static Values readRow(Emitter &b, Value vector) {
  Value own = b.add(vector, b.mul(b.getFirstCol(), 4));
  if (b.holding.ownCols == 1)
    return {readWord(b, own)};
  own = b.add(own, b.mul(b.urem(b.lane, 4), 16));
  Values row;
  for (int64_t col = 0; col < b.holding.ownCols; col += 4)
    for (Value word : b.loadSharedWords(b.add(own, 16 * col)))
      row.push_back(b.bitcast(b.getF32Type(), word));
  row.resize(b.holding.ownCols);
  return row;
}

static Value getOrIdentity(Emitter &b, Value tile, attn::Combiner combiner,
                           int64_t row, int64_t col) {
  int64_t rows = getRows(tile.getType());
  Value element = b.at(b.fragments.at(tile), row, col);
  // Warps that hold only padding write nothing.
  bool isReal = (row / 2 + 1) * b.holding.slabRows <= rows ||
                (row < 2 && rows % kWarpRows == 0);
  return isReal ? element
                : b.select(b.lt(b.getRow(row), rows), element,
                           b.f32(getIdentity(combiner)));
}

/// The lanes of a quad want one element, and each offers the one that it has.
static void lowerToColumn(Emitter &b, ToColumnOp op) {
  Fragment row = b.get(op.getSource());
  Value isOdd = b.ne(b.andi(b.lane, 4), 0),
        giver = b.ori(b.andi(b.lane, 28), b.udiv(b.lane, 8));
  b.set(op, b.generate(op.getType(), [&](int64_t ownRow, int64_t) {
    if (row.cols == 1)
      return b.at(row, 0, 0);
    auto offer = [&](int64_t parity) {
      int64_t first =
          ownRow / 2 * b.holding.slabRows / 4 + ownRow % 2 * 2 + parity;
      Value own = b.at(row, 0, std::min(first, row.cols - 1));
      for (int64_t warp = 1;
           warp < b.holding.slabRows / kWarpRows && first + 4 * warp < row.cols;
           ++warp)
        own = b.select(b.eq(b.getRowWarp(), warp),
                       b.at(row, 0, first + 4 * warp), own);
      return own;
    };
    return b.shuffle(b.select(isOdd, offer(1), offer(0)), giver);
  }));
}

static void lowerToRow(Emitter &b, ToRowOp op) {
  Value buffer = b.shared.advance(op.getRing()).getBuffer();
  Type type = op.getSource().getType();
  b.hold(type);
  for (int64_t ownRow = 0; ownRow < b.holding.ownRows; ++ownRow)
    b.when(b.andi(b.lt(b.getRow(ownRow), getExchangeStride(getRows(type))),
                  b.isFirstHolder()),
           [&] {
             b.storeShared(b.at(b.get(op.getSource()), ownRow, 0),
                           b.add(buffer, locateColumn(b, b.getRow(ownRow))));
           });
  meetConsumers(b);
  b.hold(op.getType());
  b.unflatten(op.getResult(), readRow(b, buffer));
}

/// In each round, two lanes swap halves of their columns, if those halve.
static void writeTotals(Emitter &b, ReduceDownOp op, Value vector) {
  attn::Combiner combiner = op.getCombiner();
  Values totals;
  for (int64_t col = 0; col < b.holding.ownCols; ++col) {
    totals.push_back(getOrIdentity(b, op.getSource(), combiner, 0, col));
    for (int64_t row = 1; row < b.holding.ownRows; ++row)
      totals.back() =
          b.combine(combiner, totals.back(),
                    getOrIdentity(b, op.getSource(), combiner, row, col));
  }
  // The padding of a vector is read too.
  if (totals.size() > 1)
    totals.resize(llvm::alignTo(totals.size(), 4), b.f32(0));
  Value firstOwnCol = b.i32(0);
  for (int bit : {16, 8, 4}) {
    Value isUpper = b.ne(b.andi(b.lane, bit), 0);
    int64_t half = totals.size() % 2 == 0 ? std::ssize(totals) / 2 : 0;
    totals.assign(llvm::map_to_vector(
        llvm::seq(std::ssize(totals) - half), [&](int64_t i) {
          Value low = totals[i], high = totals[i + half];
          return b.combine(combiner, b.select(isUpper, high, low),
                           b.shuffleXor(b.select(isUpper, low, high), bit));
        }));
    firstOwnCol = b.add(firstOwnCol, b.select(isUpper, b.i32(half), 0));
  }
  Value own = b.add(b.getFirstCol(), b.mul(b.urem(b.lane, 4), 4));
  Value hasRows =
      b.lt(b.getRowWarp(), countRowWarps(op, op.getSource().getType()));
  b.when(b.andi(hasRows, b.isFirstHolder()), [&] {
    for (auto [i, total] : llvm::enumerate(totals)) {
      Value ownCol = b.add(firstOwnCol, static_cast<int64_t>(i));
      Value word =
          b.add(own, b.add(b.mul(b.udiv(ownCol, 4), 16), b.urem(ownCol, 4)));
      b.storeShared(total, b.add(vector, b.mul(word, 4)));
    }
  });
}

static void lowerReduceDown(Emitter &b, ReduceDownOp op) {
  Type source = op.getSource().getType();
  Value buffer = b.shared.advance(op.getRing()).getBuffer();
  int64_t stride = 4 * getExchangeStride(getCols(source));
  b.hold(source);
  writeTotals(b, op, b.add(buffer, b.mul(b.getRowWarp(), stride)));
  meetConsumers(b);
  b.hold(op.getType());
  Fragment result = b.makeEmpty(op.getType());
  for (int64_t warp = 0; warp < countRowWarps(op, source); ++warp) {
    Value vector = b.add(buffer, warp * stride);
    Values part = result.rows == 1 ? readRow(b, vector) : Values();
    while (std::ssize(part) < result.rows)
      part.push_back(readWord(
          b, b.add(vector, locateColumn(b, b.min(b.getRow(std::ssize(part)),
                                                 getCols(source) - 1)))));
    for (auto [own, total] : llvm::zip(part, result.values))
      own = b.combine(op.getCombiner(), total, own);
    result.values = part;
  }
  b.set(op, result);
}

/// Gives the two own rows one after the other. `totals` gets what the whole
/// warp adds to each column, which is right in the quad that comes last.
static Values scanWithinWarp(Emitter &b, ScanDownOp op, Values &totals) {
  bool isReverse = op.getReverse();
  int64_t cols = b.holding.ownCols;
  Values scanned(2 * cols);
  Value place = isReverse ? b.xori(b.udiv(b.lane, 4), 7) : b.udiv(b.lane, 4);
  for (int64_t col = 0; col < cols; ++col) {
    Value own[2];
    for (int64_t i : {0, 1}) {
      own[i] = getOrIdentity(b, op.getSource(), op.getCombiner(), i ^ isReverse,
                             col);
      for (int64_t step : {1, 2, 4}) {
        Value before =
            b.shuffle(own[i], b.add(b.lane, isReverse ? 4 * step : -4 * step));
        own[i] = b.select(b.ge(place, step),
                          b.combine(op.getCombiner(), before, own[i]), own[i]);
      }
    }
    Value firstHalf =
        b.shuffle(own[0], b.ori(b.urem(b.lane, 4), isReverse ? 0 : 28));
    scanned[isReverse * cols + col] = own[0];
    totals.push_back(scanned[!isReverse * cols + col] =
                         b.combine(op.getCombiner(), firstHalf, own[1]));
  }
  return scanned;
}

static void lowerScanDown(Emitter &b, ScanDownOp op) {
  Values totals, scanned = scanWithinWarp(b, op, totals);
  Value buffer = b.shared.advance(op.getRing()).getBuffer();
  int64_t stride = 4 * getExchangeStride(getCols(op.getType())),
          warps = countRowWarps(op, op.getType()), cols = b.holding.ownCols;
  Value isLastQuad = b.eq(b.udiv(b.lane, 4), op.getReverse() ? 0 : 7);
  totals.resize(llvm::alignTo(cols, 4), b.f32(0));
  for (Value &total : totals)
    total = b.bitcast(b.getI32Type(), total);
  Value own =
      b.add(b.add(buffer, b.mul(b.getRowWarp(), stride)),
            b.mul(b.add(b.getFirstCol(), b.mul(b.urem(b.lane, 4), 4)), 4));
  b.when(b.andi(b.andi(b.lt(b.getRowWarp(), warps), b.isFirstHolder()),
                isLastQuad),
         [&] {
           for (int64_t col = 0; col < cols; col += 4)
             b.storeSharedWords(ArrayRef(totals).slice(col, 4),
                                b.add(own, 16 * col));
         });
  meetConsumers(b);
  Value warp = b.min(b.getRowWarp(), warps - 1);
  auto addWarp = [&](Value other, ValueRange sums) {
    Values next = readRow(b, b.add(buffer, b.mul(other, stride)));
    for (auto [word, sum] : llvm::zip(next, sums))
      word = b.combine(op.getCombiner(), sum, word);
    return next;
  };
  Values before =
      b.repeat(op.getReverse() ? b.add(warp, 1) : b.i32(0),
               op.getReverse() ? b.i32(warps) : warp,
               Values(cols, b.f32(getIdentity(op.getCombiner()))), addWarp);
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    return b.combine(op.getCombiner(), before[col], scanned[row * cols + col]);
  }));
}

static void lowerMergeShares(Emitter &b, MergeSharesOp op) {
  Value buffer = b.shared.advance(op.getRing()).getBuffer();
  auto locate = [&](Value consumer, int64_t ownRow) {
    return b.add(buffer, b.mul(b.add(b.mul(consumer, kWarpgroupRows),
                                     b.urem(b.getRow(ownRow), kWarpgroupRows)),
                               4));
  };
  for (int64_t ownRow : {0, 1})
    b.storeShared(b.at(b.get(op.getSource()), ownRow, 0),
                  locate(b.getConsumer(), ownRow));
  meetConsumers(b);
  b.set(op, b.generate(op.getType(), [&](int64_t ownRow, int64_t) {
    Value total = readWord(b, locate(b.i32(0), ownRow));
    for (int64_t consumer = 1; consumer < b.consumers; ++consumer)
      total = b.combine(op.getCombiner(), total,
                        readWord(b, locate(b.i32(consumer), ownRow)));
    return total;
  }));
}

void hopper::addExchanges(LoweringTable &table) {
  table.add(lowerToColumn, lowerToRow, lowerReduceDown, lowerScanDown,
            lowerMergeShares);
}
