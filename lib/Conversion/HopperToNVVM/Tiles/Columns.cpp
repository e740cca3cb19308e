//===- Columns.cpp - Reductions, scans, and moving columns ----------------===//
//
// A row lies in the four lanes of a quad, so all of these need only shuffles.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// Sums products that nothing else sees, without rounding them.
static Value sumProducts(Emitter &b, arith::MulFOp product, int64_t row) {
  Fragment x = b.get(product.getLhs()), y = b.get(product.getRhs());
  Value chains[2];
  for (int64_t col = 0; col < b.getOwnCols(product.getType()); ++col) {
    Value left = b.at(x, row, col), right = b.at(y, row, col);
    chains[col % 2] =
        col < 2 ? b.fmul(left, right) : b.fma(left, right, chains[col % 2]);
  }
  return b.fadd(chains[0], chains[1]);
}

static void lowerReduce(Emitter &b, attn::ReduceOp op) {
  Type type = op.getSource().getType();
  auto product = op.getSource().getDefiningOp<arith::MulFOp>();
  bool fuses = product && product->hasOneUse() && getCols(type) % 8 == 0 &&
               op.getCombiner() == attn::Combiner::Sum;
  Fragment tile = b.fillPadding(b.get(op.getSource()), type,
                                b.f32(getIdentity(op.getCombiner())));
  if (getCols(type) == 1)
    return b.set(op, tile);
  auto combine = [&](Value x, Value y) {
    return b.combine(op.getCombiner(), x, y);
  };
  b.set(op, b.generate(tile.element, tile.rows, 1, [&](int64_t row, int64_t) {
    return b.combineQuad(
        op.getCombiner(),
        fuses ? sumProducts(b, product, row)
              : b.reduceRow(tile, row, b.getOwnCols(type), combine));
  }));
}

static void lowerScan(Emitter &b, attn::ScanOp op) {
  Fragment tile = b.fillPadding(b.get(op.getSource()), op.getType(),
                                b.f32(getIdentity(op.getCombiner())));
  int64_t cols = b.getOwnCols(op.getType());
  if (cols == 1)
    return b.set(op, tile);
  auto combine = [&](Value x, Value y) {
    return b.combine(op.getCombiner(), x, y);
  };
  auto isLater = [&](int bit) {
    return b.eq(b.andi(b.lane, bit), op.getReverse() ? 0 : bit);
  };
  Fragment result{.element = tile.element,
                  .rows = tile.rows,
                  .cols = cols,
                  .values = Values(tile.rows * cols)};
  for (int64_t row = 0; row < tile.rows; ++row) {
    Value carry = b.f32(getIdentity(op.getCombiner()));
    for (int64_t i = 0; i < cols; i += 2) {
      int64_t first = op.getReverse() ? cols - 1 - i : i, second = first ^ 1;
      Value own = combine(b.at(tile, row, first), b.at(tile, row, second));
      Value neighbour = b.shuffleXor(own, 1);
      Value half = combine(own, neighbour);
      Value otherHalf = b.shuffleXor(half, 2);
      Value before = b.select(isLater(2), combine(carry, otherHalf), carry);
      before = b.select(isLater(1), combine(before, neighbour), before);
      result.values[row * cols + first] =
          combine(before, b.at(tile, row, first));
      result.values[row * cols + second] = combine(before, own);
      carry = combine(carry, combine(half, otherHalf));
    }
  }
  b.set(op, result);
}

/// The element `shift` columns to the right of an own column, or any value if
/// there is none.
static Value getShifted(Emitter &b, const Fragment &tile, int64_t row,
                        int64_t col, int64_t shift) {
  if (tile.cols == 1)
    return b.at(tile, row, 0);
  int64_t offset = getColumnOffset(col) + shift;
  int64_t group = llvm::divideFloorSigned(offset, 8),
          within = llvm::mod(offset, 8);
  auto inGroup = [&](int64_t g) {
    return b.at(tile, row,
                2 * std::clamp<int64_t>(g, 0, tile.cols / 2 - 1) + within % 2);
  };
  if (within < 2)
    return inGroup(group);
  // The lanes that wrap around the quad serve the next group of 8.
  Value offered = b.select(b.lt(b.urem(b.lane, 4), within / 2),
                           inGroup(group + 1), inGroup(group));
  return b.shuffle(
      offered, b.ori(b.andi(b.lane, 28), b.urem(b.add(b.lane, within / 2), 4)));
}

static void lowerSlice(Emitter &b, attn::SliceOp op) {
  Fragment tile = b.get(op.getSource());
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    Value element =
        getShifted(b, tile, row, col, static_cast<int64_t>(op.getOffset()));
    return getCols(op.getType()) == 1 ? b.shuffle(element, b.andi(b.lane, 28))
                                      : element;
  }));
}

static void lowerConcat(Emitter &b, attn::ConcatOp op) {
  Fragment left = b.get(op.getLeft()), right = b.get(op.getRight());
  int64_t seam = getCols(op.getLeft().getType());
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    if (col / 2 < seam / 8)
      return b.at(left, row, col);
    Value element = getShifted(b, right, row, col, -seam);
    return col / 2 * 8 >= seam ? element
                               : b.select(b.lt(b.getCol(col), seam),
                                          b.at(left, row, col), element);
  }));
}

/// The four lanes of a quad need at most four registers of each other.
static void lowerPermute(Emitter &b, attn::PermuteOp op) {
  Fragment tile = b.get(op.getSource());
  ArrayRef<int64_t> columns = op.getColumns();
  Value own = b.urem(b.lane, 4);
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    // For each own column, the lanes that want it. For each lane, two bits say
    // from whom.
    llvm::SmallMapVector<int64_t, int64_t, 4> takers;
    int64_t givers = 0;
    for (int64_t lane = 0; lane < 4; ++lane) {
      int64_t to = columns.size() == 1 ? 0 : getColumnOffset(col) + 2 * lane;
      if (int64_t from = to < std::ssize(columns) ? columns[to] : -1;
          from >= 0) {
        takers[from / 8 * 2 + from % 2] |= 1 << lane;
        givers |= from % 8 / 2 << 2 * lane;
      }
    }
    Value giver = b.ori(b.andi(b.lane, 28),
                        b.andi(b.shr(b.i32(givers), b.mul(own, 2)), 3));
    Value element = arith::ConstantOp::create(
        b, b.getZeroAttr(b.at(tile, row, 0).getType()));
    for (auto [ownCol, lanes] : takers)
      element = b.select(b.ne(b.andi(b.shr(b.i32(lanes), own), 1), 0),
                         b.shuffle(b.at(tile, row, ownCol), giver), element);
    return element;
  }));
}

void hopper::addColumns(LoweringTable &table) {
  table.add(lowerReduce, lowerScan, lowerSlice, lowerConcat, lowerPermute);
}
