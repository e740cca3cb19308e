//===- Npy.h - NumPy's array files ------------------------------*- C++ -*-===//

#ifndef ATTN_RUNTIME_NPY_H
#define ATTN_RUNTIME_NPY_H

#include "attn/Runtime/Element.h"

#include <vector>

namespace attnrt {

/// An array in a .npy file, whose bytes it points into.
struct NpyArray {
  static NpyArray parse(std::string_view file);
  /// The start of a file of this type and shape. NumPy has no bf16, so that is
  /// saved as f32.
  static std::string makeHeader(int32_t type, std::span<const int64_t> shape);

  bool isFloat() const { return kind == 'f'; }
  /// Elements are counted in row-major order.
  double getReal(int64_t index) const;
  int64_t getInteger(int64_t index) const;

  std::vector<int64_t> shape;

private:
  const char *locate(int64_t index) const;

  char kind = 0;
  int bytes = 0;
  bool isColumnMajor = false;
  std::string_view data;
};

} // namespace attnrt

#endif // ATTN_RUNTIME_NPY_H
