//===- GlobalMemory.cpp - Positions, and accesses by the threads ----------===//

#include "Addressing.h"

using namespace mlir;
using namespace mlir::hopper;

static void lowerIota(Emitter &b, attn::IotaOp op) {
  auto range = op.getRange().getDefiningOp<attn::RangeOp>();
  b.set(op, b.iota(b.getScalar(range.getFirst()), op.getType(),
                   getCols(op.getType()) > 1));
}

static void lowerExists(Emitter &b, attn::ExistsOp op) {
  auto range = op.getRange().getDefiningOp<attn::RangeOp>();
  b.set(op, getExists(b, range,
                      b.iota(b.getScalar(range.getFirst()), op.getType(),
                             getCols(op.getType()) > 1)));
}

static void lowerRepeats(Emitter &b, attn::RepeatsOp op) {
  b.set(op, b.eq(b.abi.getView(op.getView()).strides[op.getAxis()], 0));
}

/// Null unless the tile is of floats, in groups of 8 columns. Otherwise whether
/// each row exists whole or not at all, and starts at a multiple of 8 bytes.
/// Chips with wgmma have the shared memory to copy such tiles by TMA.
static Value hasWholeRows(Emitter &b, Value view, ValueRange indices,
                          Type type) {
  auto cols = indices.back().getDefiningOp<attn::RangeOp>();
  auto stored = cast<attn::ViewType>(view.getType());
  if (b.chip->hasWgmma || !cols || !attn::isMatrix(type) ||
      getCols(type) % 8 != 0 || !isa<FloatType>(stored.getElementType()) ||
      stored.getElementBytes() < 2)
    return {};
  Value first = b.getScalar(cols.getFirst()),
        end = b.add(first, cols.getSize());
  Value isInside = b.andi(
      b.ge(first,
           cols.getStart() ? b.max(b.getScalar(cols.getStart()), 0) : b.i64(0)),
      b.le(end, b.min(b.getScalar(cols.getStop()),
                      b.abi.getView(view).extents.back())));
  return b.andi(b.andi(isInside, isAlignedTo(b, view, 8)),
                b.eq(b.andi(first, 8 / stored.getElementBytes() - 1), 0));
}

static Values loadPairs(Emitter &b, attn::LoadOp op, const Access &access) {
  bool isPacked = b.makeEmpty(op.getType()).isPacked();
  Values words;
  for (int64_t row = 0; row < b.holding.ownRows; ++row)
    for (int64_t col = 0; col < b.holding.ownCols; col += 2) {
      Value pair = b.loadGlobal(b.at(access.addresses, row, col),
                                isPacked ? 4 : 8, b.at(access.isValid, row, 0),
                                !b.kernel.isOutput(op.getView()));
      if (isPacked)
        words.push_back(pair);
      else
        for (int64_t shift : {0, 32})
          words.push_back(
              b.bitcast(b.getF32Type(), b.narrow(b.shr(pair, shift))));
    }
  return words;
}

static void lowerLoad(Emitter &b, attn::LoadOp op) {
  Access access = locate(b, op.getView(), op.getIndices(), op.getType());
  auto loadEach = [&] {
    return loadElements(b, op.getView(), access, op.getType());
  };
  Value isWhole =
      attn::gathersRows(op.getIndices())
          ? Value()
          : hasWholeRows(b, op.getView(), op.getIndices(), op.getType());
  if (!isWhole)
    return b.set(op, loadEach());
  b.unflatten(op.getResult(),
              b.choose(
                  b.unlikely(b.invert(isWhole)),
                  [&] { return b.flatten(loadEach(), op.getType()); },
                  [&] { return loadPairs(b, op, access); }));
}

template <typename Op>
static void lowerGather(Emitter &b, Op op) {
  auto indices = llvm::map_to_vector<4>(op.getIndices(), [&](Value index) {
    // Without its sign, a negative index is outside the view all the same.
    return b.get(index).isLinear() || !b.ranges.fitsI32(index)
               ? b.get(index)
               : b.map(b.getI64Type(), b.get(index),
                       [&](ValueRange v) { return b.widen(b.narrow(v[0])); });
  });
  Access access = locate(b, op.getView(), indices);
  b.set(op, loadElements(b, op.getView(), access, op.getType()));
}

/// Whether a thread's two neighbouring columns always exist together.
static bool comesInPairs(attn::StoreOp op) {
  attn::ViewType view = op.getView().getType();
  auto cols = op.getIndices().back().getDefiningOp<attn::RangeOp>();
  Type type = op.getValue().getType();
  auto isEven = [](Value bound) {
    return !bound || attn::isMultipleOf(bound, 2);
  };
  return attn::isMatrix(type) && !op.getAdds() && !op.getSteps() &&
         !op.getTransposed() && cols && isa<FloatType>(view.getElementType()) &&
         view.getElementBytes() > 1 && getCols(type) % 2 == 0 &&
         view.getStaticExtent(view.getRank() - 1).value_or(1) % 2 == 0 &&
         isEven(cols.getFirst()) && isEven(cols.getStart()) &&
         isEven(cols.getStop());
}

static void storePairs(Emitter &b, attn::StoreOp op) {
  Type type = op.getValue().getType();
  Fragment value = b.get(op.getValue());
  Access access = locate(b, op.getView(), op.getIndices(), type);
  for (int64_t row = 0; row < b.holding.ownRows; ++row)
    for (int64_t col = 0; col < b.holding.ownCols; col += 2) {
      auto getBits = [&](int64_t ownCol) {
        return b.widen(b.bitcast(b.getI32Type(), b.at(value, row, ownCol)));
      };
      b.storeGlobal(
          value.isPacked()
              ? b.registerAt(value, row, col / 2)
              : b.ori(getBits(col), b.mul(getBits(col + 1), int64_t{1} << 32)),
          b.at(access.addresses, row, col), value.isPacked() ? 4 : 8,
          b.andi(isOwned(b, type, row, col), b.at(access.isValid, row, col)));
    }
}

void hopper::storeEach(Emitter &b, Value tile, Value view,
                       const Access &access) {
  Fragment value = b.get(tile);
  unsigned bytes = cast<attn::ViewType>(view.getType()).getElementBytes();
  for (int64_t row = 0; row < b.holding.ownRows; ++row)
    for (int64_t col = 0; col < b.holding.ownCols; ++col) {
      Value bits =
          value.isPacked() ? b.bitsAt(value, row, col) : b.at(value, row, col);
      if (value.element.isF32())
        bits = b.bitcast(b.getI32Type(), bits);
      else if (value.element.isInteger(1))
        bits = b.toWord(bits);
      else if (value.element.isInteger(64) && bytes < 8)
        bits = b.narrow(bits);
      b.storeGlobal(bits, b.at(access.addresses, row, col), bytes,
                    b.andi(isOwned(b, tile.getType(), row, col),
                           b.at(access.isValid, row, col)));
    }
}

static void storeElements(Emitter &b, attn::StoreOp op) {
  Type type = op.getValue().getType();
  Access access =
      locate(b, op.getView(), op.getIndices(), type, op.getTransposed());
  if (auto cols = op.getIndices().back().getDefiningOp<attn::RangeOp>();
      op.getAdds() && attn::isMatrix(type) && cols && attn::isWhole(cols) &&
      spansWholeSectors(cols, op.getView()))
    return addRows(b, op.getValue(), op.getView(), access);
  if (op.getAdds())
    return addEach(b, getOwnedTerms(b, op.getValue()), access);
  auto isOnStep = [&](int64_t row, int64_t col) {
    return b.andi(
        b.eq(b.urem(b.getRow(row), op.getStep(0)), 0),
        b.eq(b.urem(b.add(b.getCol(col), b.getFirstCol()), op.getStep(1)), 0));
  };
  if (op.getSteps())
    access.isValid = b.intersect(access.isValid,
                                 b.generate(attn::getMaskType(type), isOnStep));
  storeEach(b, op.getValue(), op.getView(), access);
}

/// Each instruction fills a sector of each row. For that, neighbouring lanes
/// trade their pairs of 16 bits.
void hopper::storeRows(Emitter &b, Value tile, const Access &access) {
  Type type = tile.getType();
  Fragment value = b.get(tile);
  Value isOdd = b.ne(b.urem(b.lane, 2), 0);
  for (int64_t row = 0; row < b.holding.ownRows; ++row) {
    Value exists =
        b.andi(isOwned(b, type, row, 0), b.at(access.isValid, row, 0));
    auto store = [&](Value low, Value high, Value address) {
      b.storeGlobal(b.ori(b.widen(low), b.mul(b.widen(high), int64_t{1} << 32)),
                    address, 8, exists);
    };
    auto getBits = [&](int64_t col) {
      return b.bitcast(b.getI32Type(), b.at(value, row, col));
    };
    Value traded =
        b.add(b.at(access.addresses, row, 0), b.select(isOdd, b.i64(12), 0));
    for (int64_t col = 0; col < b.holding.ownCols;
         col += value.isPacked() ? 4 : 2) {
      if (!value.isPacked()) {
        store(getBits(col), getBits(col + 1), b.at(access.addresses, row, col));
      } else if (col + 2 == b.holding.ownCols) {
        b.storeGlobal(b.registerAt(value, row, col / 2),
                      b.at(access.addresses, row, col), 4, exists);
      } else {
        Value first = b.registerAt(value, row, col / 2),
              second = b.registerAt(value, row, col / 2 + 1);
        Value other = b.shuffleXor(b.select(isOdd, first, second), 1);
        store(b.select(isOdd, other, first), b.select(isOdd, second, other),
              b.add(traded, 8 * col));
      }
    }
  }
}

static void lowerStore(Emitter &b, attn::StoreOp op) {
  Value isWhole = op.getAdds() || op.getSteps() || op.getTransposed()
                      ? Value()
                      : hasWholeRows(b, op.getView(), op.getIndices(),
                                     op.getValue().getType());
  if (isWhole) {
    b.choose(
        b.unlikely(b.invert(isWhole)),
        [&] { return storeElements(b, op), Values(); },
        [&] {
          storeRows(b, op.getValue(),
                    locate(b, op.getView(), op.getIndices(),
                           op.getValue().getType()));
          return Values();
        });
    return;
  }
  if (!comesInPairs(op))
    return storeElements(b, op);
  Value isAligned = isAlignedTo(b, op.getView(),
                                2 * op.getView().getType().getElementBytes());
  b.choose(
      b.unlikely(b.invert(isAligned)),
      [&] { return storeElements(b, op), Values(); },
      [&] { return storePairs(b, op), Values(); });
}

void hopper::addGlobalMemory(LoweringTable &table) {
  table.add(lowerIota, lowerExists, lowerRepeats, lowerLoad,
            lowerGather<attn::GatherOp>, lowerGather<attn::RecallOp>,
            lowerStore);
}
