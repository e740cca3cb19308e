//===- Conversions.cpp - Casts, promotion and broadcasting ----------------===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

Type Translator::getType(DType dtype, const Axis &rows, const Axis &cols,
                         bool isTile) {
  // An i32 is held in 64 bits, so that index arithmetic gives the true value.
  Type types[] = {b.getI1Type(),
                  b.getI64Type(),
                  b.getI64Type(),
                  b.getI64Type(),
                  b.getI64Type(),
                  b.getI32Type(),
                  b.getType<Float8E4M3FNType>(),
                  b.getType<Float8E5M2Type>(),
                  b.getF16Type(),
                  b.getBF16Type(),
                  b.getF32Type()};
  Type element = types[static_cast<int>(dtype)];
  return isTile ? makeTileType(rows.getSide(), cols.getSide(), element)
                : element;
}

Object Translator::toData(const Object &object) {
  if (object.kind == Object::Data)
    return object;
  Type type =
      getType(object.dtype, object.rows, {}, object.kind == Object::Range);
  if (object.kind == Object::Range)
    return {.kind = Object::Data,
            .value = b.emit<IotaOp>(type, object.value),
            .rows = object.rows};
  if (object.kind != Object::Constant)
    return fail("expected a number or a tile, not " + object.describe() +
                (object.kind == Object::View ? "; index it first" : ""));
  return {.kind = Object::Data,
          .dtype = object.dtype,
          .value = isFloat(object.dtype) ? b.splat(type, object.real)
                                         : b.integer(type, object.integer)};
}

Object Translator::convert(const Object &object, DType to) {
  if (isByte(to) && object.dtype != to) {
    int64_t least = to == DType::I8 ? INT8_MIN : 0;
    Object byte = binary(
        "min",
        binary("max", convert(object, DType::I64), Object::ofInteger(least)),
        Object::ofInteger(least + UINT8_MAX));
    byte.dtype = to;
    return byte;
  }
  if (object.kind == Object::Constant) {
    if (to == DType::Bool)
      return Object::ofBool(object.getNumber() != 0);
    if (to == DType::F32)
      return Object::ofReal(object.getNumber());
    if (!isFloat(to) && (!isFloat(object.dtype) ||
                         (object.real >= 0 && object.real < INT32_MAX))) {
      int64_t integer = isFloat(object.dtype)
                            ? static_cast<int64_t>(object.real)
                            : object.integer;
      if (to != DType::I64)
        integer = to == DType::U32 ? int64_t{static_cast<uint32_t>(integer)}
                                   : static_cast<int32_t>(integer);
      return {.kind = Object::Constant, .dtype = to, .integer = integer};
    }
  }
  Object data = toData(object);
  DType from = data.dtype;
  if (!data || from == to)
    return data;
  if (to == DType::Bool)
    return binary("!=", data, Object::ofInteger(0));
  if ((isEightBit(from) || isByte(from)) &&
      (to == DType::F16 || to == DType::BF16) &&
      isMatrix(data.value.getType())) {
    // A load that widens needs no registers on its way to a dot.
    if (auto flipped = data.value.getDefiningOp<TransposeOp>();
        flipped && flipped.getSource().getDefiningOp<LoadOp>())
      return transpose(convert(transpose(data), to));
    if (auto load = data.value.getDefiningOp<LoadOp>();
        load && isWidenable(load.getView().getType().getElementType())) {
      data.dtype = to;
      data.value = b.clone(*load)->getResult(0);
      data.value.setType(getType(to, data.rows, data.cols, true));
      return data;
    }
  }
  if (isFloat(from) != isFloat(to) || isFloat(to))
    if (from != DType::F32 && to != DType::F32)
      return convert(convert(data, DType::F32), to);

  auto typeOf = [&](DType dtype) {
    return getType(dtype, data.rows, data.cols, data.isTile());
  };
  Value value = data.value;
  if (isFloat(from) && isFloat(to)) {
    value = to == DType::F32 ? b.emit<arith::ExtFOp>(typeOf(to), value)
                             : b.emit<arith::TruncFOp>(typeOf(to), value);
  } else if (isFloat(to)) {
    value = isSigned(from) ? b.emit<arith::SIToFPOp>(typeOf(to), value)
                           : b.emit<arith::UIToFPOp>(typeOf(to), value);
  } else if (isFloat(from)) {
    // Not folded: the folder would make a value out of range poison, where ours
    // saturates.
    value = arith::FPToSIOp::create(b, typeOf(DType::I64), value);
    return convert(withValue(data, value, DType::I64), to);
  } else {
    if (!isSigned(from))
      value = b.emit<arith::ExtUIOp>(typeOf(DType::I64), value);
    if (to != DType::I64)
      value = b.emit<arith::TruncIOp>(typeOf(DType::U32), value);
    if (to == DType::I32)
      value = b.emit<arith::ExtSIOp>(typeOf(to), value);
  }
  data.value = value;
  data.dtype = to;
  return data;
}

Object Translator::broadcast(const Object &data, const Axis &rows,
                             const Axis &cols) {
  if (data.isTile() && data.rows == rows && data.cols == cols)
    return data;
  Object tile = data;
  tile.rows = rows;
  tile.cols = cols;
  return withValue(
      tile,
      b.emit<BroadcastOp>(getType(data.dtype, rows, cols, true), data.value),
      data.dtype);
}

bool Translator::unifyShapes(MutableArrayRef<Object> operands) {
  Object shape;
  bool hasTile = false;
  for (Object &operand : operands) {
    if (!(operand = toData(operand)))
      return false;
    for (Axis Object::*side : {&Object::rows, &Object::cols}) {
      if (shape.*side == Axis()) {
        shape.*side = operand.*side;
      } else if (operand.*side != Axis() && operand.*side != shape.*side) {
        bool isRows = side == &Object::rows;
        fail(Twine("cannot combine ") + (isRows ? "rows" : "columns") +
             " that run over " + (shape.*side).describe() +
             " with ones that run over " + (operand.*side).describe() +
             (isRows ? "; to lay a column along the columns, use .T" : ""));
        return false;
      }
    }
    hasTile |= operand.isTile();
  }
  if (hasTile)
    for (Object &operand : operands)
      operand = broadcast(operand, shape.rows, shape.cols);
  return true;
}

bool Translator::unifyTypes(Object &left, Object &right) {
  DType common = std::max(left.dtype, right.dtype);
  common = isFloat(common)    ? DType::F32
           : isSigned(common) ? DType::I64
                              : common;
  for (Object *operand : {&left, &right}) {
    if (common == DType::U32 && isSigned(operand->dtype) &&
        operand->kind != Object::Constant && operand->isNumeric())
      fail("u32 wraps and other integers do not; cast one side, with u32() or "
           "i64()");
    *operand = convert(*operand, common);
  }
  return !hasFailed;
}
