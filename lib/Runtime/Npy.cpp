//===- Npy.cpp - Reads and writes NumPy's array files ---------------------===//

#include "attn/Runtime/Npy.h"

#include <charconv>
#include <cstring>

using namespace attnrt;

constexpr std::string_view kMagic = "\x93NUMPY";

static void skip(std::string_view &text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
}

/// The header from the value of `key` on.
static std::string_view findValue(std::string_view header,
                                  std::string_view key) {
  size_t at = header.find(key);
  if (at == std::string_view::npos)
    fail("this .npy file's header has no '", key, "'");
  header.remove_prefix(at + key.size());
  skip(header, "'\": ");
  return header;
}

NpyArray NpyArray::parse(std::string_view file) {
  if (!file.starts_with(kMagic) || file.size() < 12)
    fail("this is not a .npy file");
  uint32_t length = 0;
  size_t lengthBytes = file[6] == 1 ? 2 : 4;
  std::memcpy(&length, &file[8], lengthBytes);
  file.remove_prefix(8 + lengthBytes);
  if (length > file.size())
    fail("this .npy file is truncated");
  std::string_view header = file.substr(0, length);

  NpyArray array;
  array.data = file.substr(length);
  array.isColumnMajor = findValue(header, "fortran_order").starts_with("True");
  std::string_view type = findValue(header, "descr");
  type = type.substr(0, type.find_first_of("'\""));
  for (std::string_view known : {"|b1", "|i1", "|u1", "<i2", "<u2", "<i4",
                                 "<u4", "<i8", "<f2", "<f4", "<f8"})
    if (type == known) {
      array.kind = known[1];
      array.bytes = known[2] - '0';
    }
  if (!array.kind)
    fail(
        "this .npy file has the type '", type.substr(0, 20),
        "'; save little-endian floats, integers or bools, and bf16 as float32");

  std::string_view shape = findValue(header, "shape");
  int64_t total = array.bytes;
  for (skip(shape, "( "); !shape.starts_with(')'); skip(shape, ", ")) {
    int64_t &extent = array.shape.emplace_back();
    auto [end, error] = std::from_chars(shape.begin(), shape.end(), extent);
    if (error != std::errc() || extent < 0 ||
        array.shape.size() > ATTN_MAX_RANK ||
        __builtin_mul_overflow(total, extent, &total))
      fail("this .npy file's shape is damaged, or has more than ",
           ATTN_MAX_RANK, " axes");
    shape.remove_prefix(end - shape.begin());
  }
  if (static_cast<uint64_t>(total) > array.data.size())
    fail("this .npy file is truncated: the shape ", formatShape(array.shape),
         " needs ", total, " bytes, and it has ", array.data.size());
  return array;
}

const char *NpyArray::locate(int64_t index) const {
  if (!isColumnMajor)
    return &data[index * bytes];
  int64_t place = 0;
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis])
    place = place * shape[axis] + index % shape[axis];
  return &data[place * bytes];
}

double NpyArray::getReal(int64_t index) const {
  if (!isFloat())
    return static_cast<double>(getInteger(index));
  if (bytes < 8)
    return readReal(bytes == 2 ? ATTN_F16 : ATTN_F32, locate(index));
  double value = 0;
  std::memcpy(&value, locate(index), sizeof(value));
  return value;
}

int64_t NpyArray::getInteger(int64_t index) const {
  int64_t value = 0;
  std::memcpy(&value, locate(index), bytes);
  int spare = kind == 'i' ? 64 - 8 * bytes : 0;
  return value << spare >> spare;
}

std::string NpyArray::makeHeader(int32_t type, std::span<const int64_t> shape) {
  constexpr const char *kTypes[] = {"|b1", "<i4", "<i8", "<u4", "<f2", "<f4",
                                    "<f4", "<f4", "<f4", "|i1", "|u1"};
  std::string header = std::string("{'descr': '") + kTypes[type] +
                       "', 'fortran_order': False, 'shape': (";
  for (int64_t extent : shape)
    header += std::to_string(extent) + ",";
  header += ")}";
  // With the 10 bytes before it, the header fills a multiple of 64.
  header.resize((header.size() + 74) / 64 * 64 - 11, ' ');
  header += '\n';
  return std::string(kMagic) + '\1' + '\0' +
         static_cast<char>(header.size() % 256) +
         static_cast<char>(header.size() / 256) + header;
}
