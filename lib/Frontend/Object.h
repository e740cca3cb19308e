//===- Object.h - Whatever an expression can stand for ----------*- C++ -*-===//

#ifndef ATTN_LIB_FRONTEND_OBJECT_H
#define ATTN_LIB_FRONTEND_OBJECT_H

#include "Syntax.h"
#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::attn::frontend {

/// In the order of promotion.
enum class DType : uint8_t {
  Bool,
  I8,
  U8,
  I32,
  I64,
  U32,
  E4M3,
  E5M2,
  F16,
  BF16,
  F32
};
inline bool isFloat(DType type) { return type >= DType::E4M3; }
inline bool isEightBit(DType type) {
  return isFloat(type) && type < DType::F16;
}
inline bool isByte(DType type) {
  return type == DType::I8 || type == DType::U8;
}
/// Whether it is held in 64 bits with a sign, as even u8 is.
inline bool isSigned(DType type) {
  return type >= DType::I8 && type <= DType::I64;
}
StringRef getName(DType type);
/// The width of an element in memory.
unsigned getBits(DType type);
std::optional<DType> parseDType(StringRef name);

/// How a loop goes through its interval.
struct Order {
  bool isReversed = false, isAligned = false;
  /// The size of its ranges, if the source pins that.
  std::optional<int64_t> tileSize;
  /// A number that the size must divide, if the compiler picks it.
  std::optional<int64_t> multiple;
  OpenSize openSize = OpenSize::Block;
  /// If it may be split: the size of a part, or 0 for any.
  std::optional<int64_t> partSize;
};

struct Object;
using Scope = llvm::MapVector<StringRef, Object>;

/// Whatever an expression can stand for.
struct Object {
  enum Kind : uint8_t {
    Absent, // what a search gives if it finds nothing
    Nothing,
    Constant, // dtype, and integer or real
    Data,     // dtype, value
    Range,    // value
    View,     // dtype, value, text
    Softmax,  // state, and as its value the first state
    Type,     // dtype
    String,   // text
    Tuple,    // items
    Tiles,    // items: start and stop; order
    Count,    // the same; with a step, 0 and the count, then start and step
    Parallel, // items
    Function, // node, scope
    Module,   // scope
    Builtin,  // text, and in items the object that it is a method of
  };

  static Object ofInteger(int64_t integer) {
    return {.kind = Constant, .dtype = DType::I64, .integer = integer};
  }
  static Object ofBool(bool truth) {
    return {.kind = Constant, .dtype = DType::Bool, .integer = truth};
  }
  static Object ofReal(double real) {
    return {.kind = Constant, .dtype = DType::F32, .real = real};
  }
  /// A scalar, a tile or a range.
  static Object ofValue(Value value, DType dtype = DType::I64) {
    Kind kind = isa<RangeType>(value.getType()) ? Range : Data;
    return {.kind = kind, .dtype = dtype, .value = value};
  }

  explicit operator bool() const { return kind != Absent; }
  bool isNumeric() const {
    return kind == Constant || kind == Data || kind == Range;
  }
  bool isTile() const {
    return kind == Range || (kind == Data && attn::isTile(value.getType()));
  }
  bool isSignedScalar() const {
    return isNumeric() && !isTile() && isSigned(dtype);
  }
  bool isConstantInteger() const { return kind == Constant && isSigned(dtype); }
  bool isConstantIn(int64_t least, int64_t most) const {
    return isConstantInteger() && integer >= least && integer <= most;
  }
  double getNumber() const {
    return isFloat(dtype) ? real : static_cast<double>(integer);
  }
  /// A range counts as a column, and a scalar as 1 x 1.
  Side rows() const;
  Side cols() const { return value ? getSide(value.getType(), 1) : Side(); }
  bool broadcastsTo(Side toRows, Side toCols) const {
    return (rows() == toRows || rows() == Side()) &&
           (cols() == toCols || cols() == Side());
  }

  Kind kind = Absent;
  DType dtype = DType::I64;
  /// An optional input that is not given. It is no argument, unless it is read
  /// after all.
  bool isNone = false;
  Order order;
  /// Where a softmax is among the translator's states.
  size_t state = 0;
  int64_t integer = 0;
  double real = 0;
  Value value;
  StringRef text;
  std::vector<Object> items;
  const Node *node = nullptr;
  Scope *scope = nullptr;
};

} // namespace mlir::attn::frontend

#endif // ATTN_LIB_FRONTEND_OBJECT_H
