//===- Scatters.cpp - Stores and additions at computed places -------------===//
//
// Additions to one address wait for each other, across the whole GPU. So a warp
// first sums the terms that go to one place, where many do.
//
//===----------------------------------------------------------------------===//

#include "Addressing.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::hopper;

/// A pass over a warp's terms for each place pays if there are so many terms
/// for each place that they span.
constexpr int64_t kTermsWorthSumming = 4;

Fragment hopper::getOwnedTerms(Emitter &b, Value tile) {
  return b.generate(tile.getType(), [&](int64_t row, int64_t col) {
    return b.select(isOwned(b, tile.getType(), row, col),
                    b.at(b.fragments.at(tile), row, col), b.f32(0));
  });
}

static Value isTerm(Emitter &b, Value real) {
  return b.fcompare(arith::CmpFPredicate::UNE, real, b.f32(0));
}

void hopper::addEach(Emitter &b, const Fragment &terms, const Access &access) {
  for (int64_t row = 0; row < terms.rows; ++row)
    for (int64_t col = 0; col < terms.cols; ++col)
      b.addGlobal(b.at(terms, row, col), b.at(access.addresses, row, col),
                  b.andi(isTerm(b, b.at(terms, row, col)),
                         b.at(access.isValid, row, col)));
}

/// The bytes by which the indices that vary along a row move each term, or -1
/// for none. Also gives whether 31 bits hold them.
static std::pair<Fragment, Value> findOffsets(Emitter &b, Value view,
                                              const Fragment &terms,
                                              ArrayRef<Fragment> indices) {
  const View &tensor = b.abi.getView(view);
  auto axes =
      llvm::filter_to_vector(llvm::seq(indices.size()), [&](size_t axis) {
        return indices[axis].cols > 1;
      });
  Value fits = b.i1(true);
  for (size_t axis : axes)
    fits =
        b.andi(fits, b.below(b.mul(tensor.extents[axis], tensor.strides[axis]),
                             INT32_MAX / std::ssize(axes)));
  auto getOffset = [&](int64_t row, int64_t col) {
    Value offset = b.i32(0), counts = isTerm(b, b.at(terms, row, col));
    for (size_t axis : axes) {
      Value index = b.at(indices[axis], row, col);
      counts = b.andi(counts, b.below(index, tensor.extents[axis]));
      offset =
          b.add(offset, b.mul(b.narrow(index), b.narrow(tensor.strides[axis])));
    }
    return b.select(counts, offset, -1);
  };
  return {b.generate(b.getI32Type(), terms.rows, terms.cols, getOffset), fits};
}

/// The least `offset - from` in the warp, as an unsigned number, or `limit`.
static Value findNearest(Emitter &b, const Fragment &offsets, Value from,
                         Value limit) {
  for (Value offset : offsets.values)
    limit = b.emit<arith::MinUIOp>(limit, b.sub(offset, from));
  return b.reduceLanes("min", limit);
}

static Value findLast(Emitter &b, const Fragment &offsets) {
  Value last = b.i32(-1);
  for (Value offset : offsets.values)
    last = b.max(last, offset);
  return b.reduceLanes("max", last);
}

/// Passes `carried` through `visit` for each offset that the warp has, which
/// lie from `first` to `last`.
static Values forEachOffset(Emitter &b, const Fragment &offsets, Value first,
                            Value last, ValueRange carried,
                            function_ref<Values(Value, ValueRange)> visit) {
  Values results = b.loop(
      join(first, carried),
      [&](ValueRange at) { return join(b.le(at[0], last), at); },
      [&](ValueRange at) {
        Values next = visit(at[0], at.drop_front());
        Value from = b.add(at[0], 1);
        return join(
            b.add(from, findNearest(b, offsets, from, b.sub(last, at[0]))),
            next);
      });
  return join(ArrayRef(results).drop_front());
}

/// The sum of the terms at one offset in so many neighbouring lanes, for each
/// own row or, if `rows` is 1, for all.
static Values sumAtOffset(Emitter &b, const Fragment &terms,
                          const Fragment &offsets, Value offset, int64_t rows,
                          int64_t lanes) {
  Values sums(rows, b.f32(0));
  for (int64_t row = 0; row < terms.rows; ++row)
    for (int64_t col = 0; col < terms.cols; ++col) {
      Value &sum = sums[row % sums.size()];
      sum = b.select(b.eq(b.at(offsets, row, col), offset),
                     b.fadd(sum, b.at(terms, row, col)), sum);
    }
  for (Value &sum : sums)
    for (int bit = 1; bit < lanes; bit *= 2)
      sum = b.fadd(sum, b.shuffleXor(sum, bit));
  return sums;
}

void hopper::addByPlace(Emitter &b, Value view, const Fragment &terms,
                        ArrayRef<Fragment> indices) {
  auto ofRows = llvm::map_to_vector<4>(indices, [&](const Fragment &index) {
    return index.cols > 1 ? Fragment::ofScalar(b.i64(0)) : index;
  });
  Access starts = locate(b, view, ofRows);
  auto [offsets, fits] = findOffsets(b, view, terms, indices);
  Value first = findNearest(b, offsets, b.i32(0), b.i32(INT32_MAX)),
        last = findLast(b, offsets);
  int64_t rows = starts.addresses.rows, lanes = rows == 1 ? 32 : 4,
          count = lanes * std::ssize(terms.values) / rows;
  auto addSums = [&](Value offset, ValueRange) {
    Values sums = sumAtOffset(b, terms, offsets, offset, rows, lanes);
    for (int64_t row = 0; row < rows; ++row)
      b.addGlobal(
          sums[row], b.add(b.at(starts.addresses, row, 0), b.widen(offset)),
          b.andi(b.andi(b.eq(b.urem(b.lane, lanes), 0), isTerm(b, sums[row])),
                 b.at(starts.isValid, row, 0)));
    return Values();
  };
  b.choose(
      b.andi(fits, b.lt(b.sub(last, first), 4 * count / kTermsWorthSumming)),
      [&] { return forEachOffset(b, offsets, first, last, {}, addSums); },
      [&] { return addEach(b, terms, locate(b, view, indices)), Values(); });
}

static void lowerPut(Emitter &b, attn::PutOp op) {
  Type type = op.getSource().getType();
  Fragment terms = b.fillPadding(b.get(op.getSource()), type, b.f32(0)),
           index = b.get(op.getIndex());
  terms = b.generate(type, [&](int64_t row, int64_t col) {
    bool isCopy = getCols(type) == 1;
    return b.select(isCopy ? b.eq(b.getCol(col), 0) : b.i1(true),
                    b.at(terms, row, col), b.f32(0));
  });
  Fragment offsets = b.map(b.getI32Type(), {terms, index}, [&](ValueRange v) {
    return b.select(
        b.andi(isTerm(b, v[0]), b.below(v[1], getCols(op.getType()))),
        b.narrow(v[1]), -1);
  });
  int64_t cols = b.getOwnCols(op.getType());
  auto place = [&](Value offset, ValueRange before) {
    Values sums =
               sumAtOffset(b, terms, offsets, offset, terms.rows, /*lanes=*/4),
           next = before;
    for (int64_t i = 0; i < std::ssize(next); ++i)
      next[i] =
          b.select(cols == 1 ? b.i1(true) : b.eq(b.getCol(i % cols), offset),
                   sums[i / cols], next[i]);
    return next;
  };
  b.unflatten(op.getResult(),
              forEachOffset(b, offsets,
                            findNearest(b, offsets, b.i32(0), b.i32(INT32_MAX)),
                            findLast(b, offsets),
                            Values(terms.rows * cols, b.f32(0)), place));
}

bool hopper::spansWholeSectors(attn::RangeOp range, Value view) {
  auto type = cast<attn::ViewType>(view.getType());
  int64_t cols = range.getSize(),
          from = getConstantIntValue(range.getFirst()).value_or(-1);
  return cols % 8 == 0 && from >= 0 && from % 2 == 0 &&
         from <= type.getStaticExtent(type.getRank() - 1).value_or(0) - cols;
}

/// The consecutive places that each row of the tile goes to, or null.
static attn::RangeOp findColumns(attn::ScatterOp op,
                                 ArrayRef<Fragment> indices) {
  auto iota =
      attn::getUnrepeated(op.getIndices().back()).getDefiningOp<attn::IotaOp>();
  if (!iota || getCols(iota.getType()) == 1 ||
      llvm::any_of(indices.drop_back(),
                   [](const Fragment &index) { return index.cols > 1; }))
    return {};
  auto cols = iota.getRange().getDefiningOp<attn::RangeOp>();
  return spansWholeSectors(cols, op.getView()) ? cols : nullptr;
}

static void replace(Emitter &b, attn::ScatterOp op,
                    ArrayRef<Fragment> indices) {
  auto store = [&](bool isByRows) {
    Access access = locate(b, op.getView(), indices);
    if (isByRows)
      storeRows(b, op.getValue(), access);
    else
      storeEach(b, op.getValue(), op.getView(), access);
    return Values();
  };
  attn::ViewType view = op.getView().getType();
  attn::RangeOp cols = findColumns(op, indices);
  if (cols && attn::isMultipleOf(cols.getFirst(), 4) &&
      attn::isMatrix(op.getValue().getType()) &&
      isa<FloatType>(view.getElementType()) && view.getElementBytes() > 1)
    b.choose(
        b.unlikely(b.invert(isAlignedTo(b, op.getView(), 8))),
        [&] { return store(false); }, [&] { return store(true); });
  else
    store(false);
}

/// One f32 from each lane would fill half of each sector, and the L2 cache adds
/// a sector at a time. So the lanes of two rows trade, and all add to one row.
static void addRowsByTrading(Emitter &b, Value tile, const Access &access) {
  Fragment terms = b.get(tile);
  Value isOdd = b.ne(b.andi(b.lane, 4), 0);
  for (int64_t row = 0; row < b.holding.ownRows; ++row) {
    Values shares[2];
    for (int64_t col = 0; col < b.holding.ownCols; col += 2) {
      Value first = b.at(terms, row, col), second = b.at(terms, row, col + 1);
      Value other = b.shuffleXor(b.select(isOdd, first, second), 4);
      shares[0].push_back(b.select(isOdd, other, first));
      shares[1].push_back(b.select(isOdd, second, other));
    }
    Value start = b.select(b.andi(isOwned(b, tile.getType(), row, 0),
                                  b.at(access.isValid, row, 0)),
                           b.at(access.addresses, row, 0), 0);
    for (int64_t which : {0, 1}) {
      Value own = b.shuffle(start, b.ori(b.andi(b.lane, 27), 4 * which));
      b.when(b.ne(own, 0), [&] {
        Value address = b.add(own, b.widen(b.andi(b.lane, 4)));
        for (auto [i, term] : llvm::enumerate(shares[which]))
          b.addGlobal(term, b.add(address, 32 * static_cast<int64_t>(i)),
                      b.i1(true));
      });
    }
  }
}

/// ptxas gives each predicated addition a branch, so a row gets just one.
void hopper::addRows(Emitter &b, Value tile, Value view, const Access &access) {
  if (!b.chip->hasTma)
    return addRowsByTrading(b, tile, access);
  Fragment terms = b.get(tile);
  auto add = [&](int64_t together) {
    for (int64_t row = 0; row < b.holding.ownRows; ++row)
      b.when(b.andi(isOwned(b, tile.getType(), row, 0),
                    b.at(access.isValid, row, 0)),
             [&] {
               for (int64_t col = 0; col < b.holding.ownCols; col += together)
                 b.addGlobal(llvm::map_to_vector(llvm::seq(col, col + together),
                                                 [&](int64_t own) {
                                                   return b.at(terms, row, own);
                                                 }),
                             b.at(access.addresses, row, col), b.i1(true));
             });
    return Values();
  };
  b.choose(
      b.unlikely(b.invert(isAlignedTo(b, view, 8))), [&] { return add(1); },
      [&] { return add(2); });
}

static void lowerScatter(Emitter &b, attn::ScatterOp op) {
  if (llvm::any_of(op.getIndices(), [](Value index) {
        auto work = index.getDefiningOp<DiagonalsOp>();
        return work && work.getScatters();
      }))
    return addDiagonalSums(b, op, getOwnedTerms(b, op.getValue()));
  auto indices = llvm::map_to_vector<4>(
      op.getIndices(), [&](Value index) { return b.get(index); });
  if (op.getReplaces())
    return replace(b, op, indices);
  Fragment terms = getOwnedTerms(b, op.getValue());
  auto isApart = [](const Fragment &index) {
    return index.form == Fragment::Affine;
  };
  if (attn::isMatrix(op.getValue().getType()) && !op.getOrdered() &&
      llvm::none_of(indices, isApart))
    return addByPlace(b, op.getView(), terms, indices);
  Access access = locate(b, op.getView(), indices);
  if (op.getOrdered())
    // One thread at a time. A barrier orders the additions of the threads that
    // meet at it.
    return b.repeat(128 * b.consumers, [&](Value thread) {
      b.when(b.eq(b.warp, b.udiv(thread, 32)), [&] {
        Fragment isTurn = Fragment::ofScalar(b.eq(b.lane, b.urem(thread, 32)));
        addEach(b, terms,
                {access.addresses, b.intersect(access.isValid, isTurn)});
      });
      meetConsumers(b);
    });
  if (!findColumns(op, indices))
    return addEach(b, terms, access);
  indices.back() = Fragment::ofScalar(b.i64(0));
  addRows(b, op.getValue(), op.getView(),
          {access.addresses, locate(b, op.getView(), indices).isValid});
}

void hopper::addScatters(LoweringTable &table) {
  table.add(lowerScatter, lowerPut);
}
