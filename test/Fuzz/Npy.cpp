//===- Npy.cpp - Fuzzes the .npy reader -----------------------------------===//

#include "attn/Runtime/Npy.h"

#include <numeric>

using namespace attnrt;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  try {
    NpyArray array =
        NpyArray::parse({reinterpret_cast<const char *>(data), size});
    int64_t count = std::accumulate(array.shape.begin(), array.shape.end(),
                                    int64_t{1}, std::multiplies());
    for (int64_t i = 0; i < count; ++i)
      array.getReal(i);
  } catch (const Error &) {
    return 0;
  }
  return 0;
}
