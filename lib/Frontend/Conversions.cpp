//===- Conversions.cpp - Casts, promotion and broadcasting ----------------===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

Type Translator::getType(DType dtype) {
  // An i32 is held in 64 bits, so that index arithmetic gives the true value.
  if (!isFloat(dtype))
    return b.getIntegerType(isSigned(dtype) ? 64 : getBits(dtype));
  Type floats[] = {b.getType<Float8E4M3FNType>(), b.getType<Float8E5M2Type>(),
                   b.getF16Type(), b.getBF16Type(), b.getF32Type()};
  return floats[static_cast<int>(dtype) - static_cast<int>(DType::E4M3)];
}

Object Translator::toData(const Object &object) {
  if (object.kind == Object::Data)
    return object;
  Type type = getType(object.dtype);
  if (object.kind == Object::Range)
    return Object::ofValue(
        b.emit<IotaOp>(makeTileType(object.rows(), {}, type), object.value));
  if (object.kind != Object::Constant)
    fail("expected a number or a tile, not " + describe(object) +
         (object.kind == Object::View ? "; index it first" : ""));
  Value constant = isFloat(object.dtype) ? b.splat(type, object.real)
                                         : b.integer(type, object.integer);
  return Object::ofValue(constant, object.dtype);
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
  if (from == to)
    return data;
  if (to == DType::Bool)
    return binary("!=", data, Object::ofInteger(0));
  Value value = data.value;
  Type type = withElement(value.getType(), getType(to));
  if (getBits(from) == 8 && getBits(to) == 16 && isMatrix(type)) {
    // A load that widens needs no registers on its way to a dot.
    if (auto flipped = value.getDefiningOp<TransposeOp>();
        flipped && flipped.getSource().getDefiningOp<LoadOp>())
      return transpose(convert(transpose(data), to));
    if (auto load = value.getDefiningOp<LoadOp>();
        load && isWidenable(load.getView().getType().getElementType()))
      return Object::ofValue(b.reapply(load, load->getOperands(), type), to);
  }
  if ((isFloat(from) || isFloat(to)) && from != DType::F32 && to != DType::F32)
    return convert(convert(data, DType::F32), to);

  Type wide = withElement(type, b.getI64Type());
  if (isFloat(from) && isFloat(to)) {
    value = to == DType::F32 ? b.emit<arith::ExtFOp>(type, value)
                             : b.emit<arith::TruncFOp>(type, value);
  } else if (isFloat(to)) {
    value = isSigned(from) ? b.emit<arith::SIToFPOp>(type, value)
                           : b.emit<arith::UIToFPOp>(type, value);
  } else if (isFloat(from)) {
    // Not folded: the folder would make a value out of range poison, where ours
    // saturates.
    value = arith::FPToSIOp::create(b, wide, value);
    return convert(Object::ofValue(value), to);
  } else {
    if (!isSigned(from))
      value = b.emit<arith::ExtUIOp>(wide, value);
    if (to != DType::I64)
      value = b.emit<arith::TruncIOp>(withElement(type, b.getI32Type()), value);
    if (to == DType::I32)
      value = b.emit<arith::ExtSIOp>(wide, value);
  }
  data.value = value;
  data.dtype = to;
  return data;
}

Object Translator::broadcast(const Object &data, Side rows, Side cols) {
  Type type = makeTileType(rows, cols, getType(data.dtype));
  if (data.value.getType() == type)
    return data;
  return Object::ofValue(b.emit<BroadcastOp>(type, data.value), data.dtype);
}

Values Translator::unifyShapes(ArrayRef<Object> operands) {
  Side rows, cols;
  auto unify = [&](Side &common, Side side, StringRef what, StringRef hint) {
    if (common == Side())
      common = side;
    else if (side != Side() && side != common)
      fail("cannot combine " + what + " that run over " + describe(common) +
           " with ones that run over " + describe(side) + hint);
  };
  std::vector<Object> all;
  for (const Object &operand : operands) {
    const Object &data = all.emplace_back(toData(operand));
    unify(rows, data.rows(), "rows",
          "; to lay a column along the columns, use .T");
    unify(cols, data.cols(), "columns", "");
  }
  bool hasTile = llvm::any_of(all, std::mem_fn(&Object::isTile));
  return llvm::map_to_vector(all, [&](const Object &data) {
    return hasTile ? broadcast(data, rows, cols).value : data.value;
  });
}

void Translator::unifyTypes(Object &left, Object &right) {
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
}
