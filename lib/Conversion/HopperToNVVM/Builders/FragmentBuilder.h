//===- FragmentBuilder.h - Work on the parts of tiles -----------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_FRAGMENTBUILDER_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_FRAGMENTBUILDER_H

#include "Fragment.h"

namespace mlir::hopper {

/// Knows the layout of an accumulator, but no instruction that makes one.
class FragmentBuilder : public ThreadBuilder {
public:
  using ThreadBuilder::ThreadBuilder;
  using Generator = function_ref<Value(int64_t row, int64_t col)>;

  /// Makes `getRow`, `getCol` and their like speak of tiles that are held as
  /// `type` is.
  void hold(Type type) { holding = getHolding(type); }
  attn::Holding getHolding(Type type) const {
    return hopper::getHolding(type, consumers);
  }
  Value getConsumer() { return udiv(warp, 4); }
  /// The warp whose 16 rows this thread has a part of.
  Value getRowWarp() { return holding.hasAllRows ? urem(warp, 4) : warp; }
  /// The first of those rows.
  Value getFirstRow() { return mul(getRowWarp(), kWarpRows); }
  /// The column of the tile at which this consumer's share begins.
  Value getFirstCol() {
    return holding.isByColumns ? mul(getConsumer(), holding.cols) : i32(0);
  }
  /// False in all but one of the consumers that hold the same elements.
  Value isFirstHolder() {
    return holding.hasAllRows && !holding.isByColumns ? below(warp, 4)
                                                      : i1(true);
  }

  int64_t getOwnRows(Type type) const { return getHolding(type).ownRows; }
  int64_t getOwnCols(Type type) const { return getHolding(type).ownCols; }
  /// The row, or the column of its share, that one of this thread's elements
  /// holds, as an i32.
  Value getRow(int64_t own);
  Value getCol(int64_t own) {
    return add(mul(urem(lane, 4), 2), getColumnOffset(own));
  }

  /// Whether an own column is among the first `count`.
  Value isColBelow(int64_t own, int64_t count) {
    return own / 2 < count / 8 ? i1(true) : lt(getCol(own), count);
  }

  /// An element. Narrow floats come and go as f32.
  Value at(const Fragment &fragment, int64_t row, int64_t col);
  Value registerAt(const Fragment &fragment, int64_t row, int64_t index);
  /// 32 elements of a mask that is made of bits or has one column.
  Value wordAt(const Fragment &mask, int64_t row, int64_t word);
  /// The register of a narrow float, shifted so that it is in the low bits.
  Value bitsAt(const Fragment &fragment, int64_t row, int64_t col);
  /// An element, from the integer that memory holds it in.
  Value fromBits(Type element, Value bits);
  /// With no values yet: a tile that is held as `type` is, and a mask of bits.
  Fragment makeEmpty(Type type) const {
    return {.element = getElementTypeOrSelf(type),
            .rows = getOwnRows(type),
            .cols = getOwnCols(type)};
  }
  Fragment makeBits(int64_t rows, int64_t cols) {
    return {Fragment::Bits, getI1Type(), rows, cols};
  }

  Fragment generate(Type element, int64_t rows, int64_t cols,
                    Generator generator);
  Fragment generate(Type type, Generator generator);
  Fragment map(Type element, ArrayRef<Fragment> operands,
               function_ref<Value(ValueRange)> function);
  /// Combines the first `cols` elements of an own row.
  Value reduceRow(const Fragment &tile, int64_t row, int64_t cols,
                  function_ref<Value(Value, Value)> operation);
  /// The registers of a value of `type`, with nothing left implicit.
  Values flatten(const Fragment &fragment, Type type);

  /// The positions from `first` along the rows or the columns of `type`.
  Fragment iota(Value first, Type type, bool alongCols);
  Fragment addIndices(const Fragment &x, const Fragment &y, int64_t sign = 1);
  Fragment multiplyIndices(const Fragment &x, const Fragment &y);
  /// `isNarrow` says that both fit 32 bits, and are not far below 0.
  Fragment compareIndices(Predicate predicate, const Fragment &x,
                          const Fragment &y, bool isNarrow = false);
  /// The same mask as bits, if it varies along the columns.
  Fragment packMask(const Fragment &mask);
  /// Applies a bitwise operation to two masks, a word at a time if it can.
  Fragment combineMasks(const Fragment &x, const Fragment &y,
                        function_ref<Value(Value, Value)> operation);
  Fragment intersect(const Fragment &x, const Fragment &y) {
    return combineMasks(x, y, [&](Value a, Value b) { return andi(a, b); });
  }
  /// `where(mask, x, y)` of narrow floats, which stay in their registers.
  Fragment selectPacked(const Fragment &mask, const Fragment &x,
                        const Fragment &y);
  /// Whether any element from column `first` on is set, or clear, in a mask of
  /// bits.
  Value findBit(const Fragment &mask, int64_t first, bool isSet);
  /// `fragment`, with `fill` in the elements that pad its columns to a multiple
  /// of 8.
  Fragment fillPadding(const Fragment &fragment, Type type, Value fill);

  int64_t consumers = 1;
  attn::Holding holding{getI32Type(), 1};
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_FRAGMENTBUILDER_H
