//===- Element.h - Errors and element types of the runtime ------*- C++ -*-===//

#ifndef ATTN_RUNTIME_ELEMENT_H
#define ATTN_RUNTIME_ELEMENT_H

#include "attn/attn.h"

#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string_view>

namespace attnrt {

/// The runtime links no LLVM, so it reports errors the standard way. The C
/// interface catches them.
struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};

template <typename... Parts>
[[noreturn]] void fail(const Parts &...parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

inline bool isFloat(int32_t type) {
  return type >= ATTN_F16 && type <= ATTN_E5M2;
}
inline bool isEightBit(int32_t type) {
  return type == ATTN_E4M3 || type == ATTN_E5M2;
}
inline bool isType(int32_t type) { return type >= 0 && type <= ATTN_U8; }
const char *getTypeName(int32_t type);
std::optional<attn_type> parseType(std::string_view name);
int64_t getTypeBytes(int32_t type);

/// Rounds to the nearest value of a floating-point type. 8-bit types saturate.
float roundTo(int32_t type, float value);
double readReal(int32_t type, const void *element);
int64_t readInteger(int32_t type, const void *element);
void writeReal(int32_t type, void *element, float value);
void writeInteger(int32_t type, void *element, int64_t value);

/// The elements of an op's first and last operands, as integers of so many bits
/// or as floats. The other kind may be null.
struct Operands {
  const int64_t *x, *y;
  const float *a, *b;
  int bits = 64;
};
/// Fills the kind of results that its op has. Integers are not cut to their
/// width.
using Rule = void (*)(const Operands &, std::span<int64_t>, std::span<float>);
/// By the names that docs/formats.md gives the ops. Null for any other.
Rule findRule(std::string_view op);

int64_t countElements(const attn_argument &tensor);
std::string formatShape(std::span<const int64_t> shape);

} // namespace attnrt

#endif // ATTN_RUNTIME_ELEMENT_H
