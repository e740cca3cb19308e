//===- Object.cpp - Types, and how messages name objects ------------------===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

static constexpr std::pair<StringLiteral, unsigned> kTypes[] = {
    {"bool", 1}, {"i8", 8},    {"u8", 8},   {"i32", 32},
    {"i64", 64}, {"u32", 32},  {"e4m3", 8}, {"e5m2", 8},
    {"f16", 16}, {"bf16", 16}, {"f32", 32}};

StringRef frontend::getName(DType type) {
  return kTypes[static_cast<int>(type)].first;
}

unsigned frontend::getBits(DType type) {
  return kTypes[static_cast<int>(type)].second;
}

std::optional<DType> frontend::parseDType(StringRef name) {
  for (auto [i, type] : llvm::enumerate(kTypes))
    if (type.first == name)
      return static_cast<DType>(i);
  return std::nullopt;
}

Side Object::rows() const {
  if (kind == Range)
    return getSide(value);
  return value ? getSide(getShapeOf(value.getType()), 0) : Side();
}

std::string Translator::describe(Side side) const {
  return side.axis ? axes.lookup(side.axis).name.str()
                   : std::to_string(side.size);
}

std::string Translator::describe(Side rows, Side cols) const {
  return "[" + describe(rows) + ", " + describe(cols) + "]";
}

std::string Translator::describe(const Object &object) const {
  using enum Object::Kind;
  std::string type = getName(object.dtype).str();
  switch (object.kind) {
  case Constant:
  case Data:
    if (object.isTile())
      return "a tile " + type + describe(object.rows(), object.cols());
    return "a scalar " + type;
  case Range:
    return "the range " + describe(object.rows());
  case View:
    return "the whole tensor '" + object.text.str() + "'";
  case Softmax:
    return "a softmax";
  case Type:
    return "the type " + type;
  case String:
    return "a string";
  case Tuple:
    return std::to_string(object.items.size()) + " values";
  case Tiles:
  case Count:
  case Parallel:
    return "something to loop over";
  case Function:
  case Builtin:
    return "a function";
  case Module:
    return "a module";
  default:
    return "nothing";
  }
}
