//===- Element.cpp - Reads and writes elements of every type --------------===//

#include "attn/Runtime/Element.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

using namespace attnrt;

static constexpr const char *kNames[] = {"bool", "i32",  "i64", "u32",
                                         "f16",  "bf16", "f32", "e4m3",
                                         "e5m2", "i8",   "u8"};
static constexpr int64_t kBytes[] = {1, 4, 8, 4, 2, 2, 4, 1, 1, 1, 1};

const char *attnrt::getTypeName(int32_t type) {
  return isType(type) ? kNames[type] : "an unknown type";
}

std::optional<attn_type> attnrt::parseType(std::string_view name) {
  for (int type = 0; isType(type); ++type)
    if (name == kNames[type])
      return static_cast<attn_type>(type);
  return std::nullopt;
}

int64_t attnrt::getTypeBytes(int32_t type) { return kBytes[type]; }

template <typename T>
static T read(const void *element) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  return value;
}

template <typename T>
static void write(void *element, T value) {
  std::memcpy(element, &value, sizeof(T));
}

namespace {
struct EightBitFormat {
  explicit EightBitFormat(int32_t type)
      : fractionBits(type == ATTN_E4M3 ? 3 : 2),
        leastExponent(type == ATTN_E4M3 ? -6 : -14),
        largestCode(type == ATTN_E4M3 ? 0x7E : 0x7B) {}

  float decode(uint8_t bits) const {
    int code = bits & 0x7F, binade = std::max((code >> fractionBits) - 1, 0);
    float size =
        code <= largestCode
            ? std::ldexp(static_cast<float>(code - (binade << fractionBits)),
                         leastExponent + binade - fractionBits)
        : code == 0x7C ? INFINITY
                       : NAN;
    return bits & 0x80 ? -size : size;
  }
  uint8_t encode(float value) const {
    if (std::isnan(value))
      return 0x7F;
    float size = std::min(std::abs(value), decode(largestCode));
    int exponent = std::max(std::ilogb(size), leastExponent);
    auto steps = static_cast<int>(
        std::nearbyint(std::ldexp(size, fractionBits - exponent)));
    return (std::signbit(value) ? 0x80 : 0) |
           (((exponent - leastExponent) << fractionBits) + steps);
  }

  int fractionBits, leastExponent, largestCode;
};
} // namespace

float attnrt::roundTo(int32_t type, float value) {
  if (!isFloat(type))
    return value;
  writeReal(type, &value, value);
  return static_cast<float>(readReal(type, &value));
}

double attnrt::readReal(int32_t type, const void *element) {
  if (isEightBit(type))
    return EightBitFormat(type).decode(read<uint8_t>(element));
  if (type == ATTN_F16)
    return static_cast<float>(read<_Float16>(element));
  if (type == ATTN_BF16)
    return std::bit_cast<float>(uint32_t{read<uint16_t>(element)} << 16);
  return type == ATTN_F32 ? read<float>(element)
                          : static_cast<double>(readInteger(type, element));
}

int64_t attnrt::readInteger(int32_t type, const void *element) {
  if (type == ATTN_BOOL)
    return read<uint8_t>(element) != 0;
  if (type == ATTN_I8 || type == ATTN_U8)
    return type == ATTN_I8 ? int64_t{read<int8_t>(element)}
                           : read<uint8_t>(element);
  if (type == ATTN_U32)
    return read<uint32_t>(element);
  return type == ATTN_I32 ? read<int32_t>(element) : read<int64_t>(element);
}

void attnrt::writeReal(int32_t type, void *element, float value) {
  auto bits = std::bit_cast<uint32_t>(std::isnan(value) ? NAN : value);
  if (isEightBit(type))
    write(element, EightBitFormat(type).encode(value));
  else if (type == ATTN_F16)
    write(element, static_cast<_Float16>(value));
  else if (type == ATTN_BF16)
    write<uint16_t>(element, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  else
    write(element, value);
}

void attnrt::writeInteger(int32_t type, void *element, int64_t value) {
  static_assert(std::endian::native == std::endian::little);
  std::memcpy(element, &value, getTypeBytes(type));
}

int64_t attnrt::countElements(const attn_argument &tensor) {
  int64_t count = 1;
  for (int64_t extent : std::span(tensor.shape, tensor.rank))
    if (__builtin_mul_overflow(count, extent, &count))
      count = INT64_MAX;
  return count;
}

std::string attnrt::formatShape(std::span<const int64_t> shape) {
  std::string text;
  for (int64_t extent : shape)
    text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}
