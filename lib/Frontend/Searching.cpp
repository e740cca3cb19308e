//===- Searching.cpp - Truths, extremes and picks within a tile -----------===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

Object Translator::findTruth(bool isAll, const Object &tile) {
  Combiner combiner = isAll ? Combiner::Min : Combiner::Max;
  return binary(">", emitCombiner(combiner, convert(tile, DType::Bool)), 0.0);
}

/// Over the whole tile, as a scalar.
Object Translator::holdsAnywhere(bool isAll, const Object &tile) {
  Object mask = convert(tile, DType::Bool);
  if (!mask.isTile())
    return mask;
  if (isAll)
    return unary("not", holdsAnywhere(false, unary("not", mask)));
  return Object::ofValue(AnyOp::create(b, mask.value), DType::Bool);
}

/// As a row. Those of a range are its own, and the others count from 0.
Object Translator::getPositions(Side side) {
  return transpose(side.axis ? Object::ofValue(axes[side.axis].range)
                             : makeWholeRange(b.i64(0), side.size));
}

/// Where each row has its extreme, which a NaN is.
Object Translator::markExtremes(Combiner combiner, const Object &tile) {
  if (isFloat(tile.dtype))
    return binary("|", binary("==", tile, emitCombiner(combiner, tile)),
                  binary("!=", tile, tile));
  // Reductions are in f32, so integers are compared by digits that it holds.
  constexpr int64_t kDigitBits = 22;
  Object whole = convert(tile, DType::I64), isExtreme;
  int64_t digits =
      llvm::divideCeilSigned(int64_t{getBits(tile.dtype)}, kDigitBits);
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
  if (StringAttr axis = tile.cols().axis)
    start = getMember(Object::ofValue(axes[axis].range), "start");
  Object distance =
      select(isExtreme, binary("-", getPositions(tile.cols()), start),
             Object::ofInteger(kMaxTileSide));
  return binary("+", convert(emitCombiner(Combiner::Min, distance), DType::I32),
                start);
}

Object Translator::gather(const Object &tile, const Object &given) {
  if (!given.isNumeric() || isFloat(given.dtype) || given.dtype == DType::Bool)
    fail("gather() takes whole numbers as its index, not " + describe(given));
  Object index = toData(convert(given, DType::I64));
  if (index.cols() == Side() && isFloat(tile.dtype)) {
    Object isTaken = binary("==", getPositions(tile.cols()), index);
    Object taken = select(isTaken, tile, Object::ofReal(0));
    return convert(emitCombiner(Combiner::Sum, taken), tile.dtype);
  }
  if (tile.cols().axis)
    fail("along the range " + describe(tile.cols()) +
         ", gather() takes one float from each row or column; to take "
         "more, give that axis a fixed size");
  Side rows = tile.rows() == Side() ? index.rows() : tile.rows();
  if (!index.broadcastsTo(rows, index.cols()))
    fail("gather() needs an index that runs over " + describe(rows) +
         " as its tile does, unlike " + describe(index));
  Value indices = broadcast(index, rows, index.cols()).value;
  Value source = broadcast(tile, rows, tile.cols()).value;
  Type type = withElement(indices.getType(), getType(tile.dtype));
  return Object::ofValue(PickOp::create(b, type, source, indices), tile.dtype);
}
