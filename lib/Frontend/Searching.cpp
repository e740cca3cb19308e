//===- Searching.cpp - Truths, extremes and picks within a tile -----------===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

Object Translator::findTruth(bool isAll, const Object &tile) {
  return binary(">",
                emitCombiner(isAll ? Combiner::Min : Combiner::Max,
                             convert(tile, DType::Bool)),
                Object::ofReal(0));
}

/// Over the whole tile, as a scalar.
Object Translator::holdsAnywhere(bool isAll, const Object &tile) {
  Object mask = convert(tile, DType::Bool);
  if (!mask.isTile())
    return mask;
  if (isAll)
    return unary("not", holdsAnywhere(false, unary("not", mask)));
  return {.kind = Object::Data,
          .dtype = DType::Bool,
          .value = AnyOp::create(b, mask.value)};
}

/// As a row. Those of a range are its own, and the others count from 0.
Object Translator::getPositions(const Axis &axis) {
  return transpose(axis.id ? Object{.kind = Object::Range,
                                    .value = rangesByAxis[axis.id],
                                    .rows = axis}
                           : makeWholeRange(b.i64(0), axis.size));
}

/// Where each row has its extreme, which a NaN is.
Object Translator::markExtremes(Combiner combiner, const Object &tile) {
  if (isFloat(tile.dtype))
    return binary("|", binary("==", tile, emitCombiner(combiner, tile)),
                  binary("!=", tile, tile));
  // Reductions are in f32, so integers are compared by digits that it holds.
  constexpr int64_t kDigitBits = 22;
  Object whole = convert(tile, DType::I64), isExtreme;
  int64_t digits = tile.dtype == DType::I64  ? 3
                   : tile.dtype < DType::I32 ? 1
                                             : 2;
  for (int64_t place = digits - 1; place >= 0; --place) {
    Object digit = binary(">>", whole, Object::ofInteger(place * kDigitBits));
    if (isExtreme)
      digit = select(
          isExtreme,
          convert(binary("&", digit, Object::ofInteger((1 << kDigitBits) - 1)),
                  DType::F32),
          Object::ofReal(getIdentity(combiner)));
    isExtreme = binary("==", digit, emitCombiner(combiner, digit));
  }
  return isExtreme;
}

/// The first position of the extreme.
Object Translator::findExtreme(Combiner combiner, const Object &tile) {
  Object isExtreme = markExtremes(combiner, tile);
  // An f32 holds the distance from the start exactly.
  Object start = Object::ofInteger(0);
  if (tile.cols.id)
    start = {.kind = Object::Data,
             .value = EndsOp::create(b, rangesByAxis[tile.cols.id]).getStart()};
  Object distance =
      select(isExtreme, binary("-", getPositions(tile.cols), start),
             Object::ofInteger(kMaxTileSide));
  return binary("+", convert(emitCombiner(Combiner::Min, distance), DType::I32),
                start);
}

Object Translator::gather(const Object &tile, const Object &given) {
  if (!given.isNumeric() || isFloat(given.dtype) || given.dtype == DType::Bool)
    return fail("gather() takes whole numbers as its index, not " +
                given.describe());
  Object index = toData(convert(given, DType::I64));
  if (tile.cols.id && (index.cols != Axis() || !isFloat(tile.dtype)))
    return fail("along the range " + tile.cols.describe() +
                ", gather() takes one float from each row or column; to take "
                "more, give that axis a fixed size");
  if (index.cols == Axis() && isFloat(tile.dtype))
    return convert(
        emitCombiner(Combiner::Sum,
                     select(binary("==", getPositions(tile.cols), index), tile,
                            Object::ofReal(0))),
        tile.dtype);

  Axis rows = tile.rows == Axis() ? index.rows : tile.rows;
  if (index.rows != Axis() && index.rows != rows)
    return fail("gather() needs an index that runs over " + rows.describe() +
                " as its tile does, unlike " + index.describe());
  Object result = index = broadcast(index, rows, index.cols);
  result.dtype = tile.dtype;
  result.value =
      PickOp::create(b, getType(tile.dtype, rows, index.cols, true),
                     broadcast(tile, rows, tile.cols).value, index.value);
  return result;
}
