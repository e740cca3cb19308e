//===- Object.cpp - Types, and how messages name objects ------------------===//

#include "Object.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

static constexpr StringLiteral kTypeNames[] = {"bool", "i8",   "u8",   "i32",
                                               "i64",  "u32",  "e4m3", "e5m2",
                                               "f16",  "bf16", "f32"};

StringRef frontend::getName(DType type) {
  return kTypeNames[static_cast<int>(type)];
}

std::optional<DType> frontend::parseDType(StringRef name) {
  const auto *found = llvm::find(kTypeNames, name);
  if (found == std::end(kTypeNames))
    return std::nullopt;
  return static_cast<DType>(found - kTypeNames);
}

std::string Axis::describe() const {
  return id ? name.str() : std::to_string(size);
}

std::string Object::describe() const {
  switch (kind) {
  case Constant:
  case Data:
    if (isTile())
      return "a tile " + getName(dtype).str() + "[" + rows.describe() + ", " +
             cols.describe() + "]";
    return "a scalar " + getName(dtype).str();
  case Range:
    return "the range " + rows.describe();
  case View:
    return "the whole tensor '" + text.str() + "'";
  case Softmax:
    return "a softmax";
  case Type:
    return "the type " + getName(dtype).str();
  case String:
    return "a string";
  case Tuple:
    return std::to_string(items.size()) + " values";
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
