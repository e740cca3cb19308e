//===- Cubin.cpp - Fuzzes the cubin reader --------------------------------===//

#include "attn/Runtime/Kernel.h"

using namespace attnrt;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  try {
    Description description = Description::parse(
        findDescription({reinterpret_cast<const char *>(data), size}));
    // Follow the description as far as a launch would.
    Call sizes(description, {});
    for (size_t i = 0; i < description.sizes.size(); ++i)
      if (description.sizes[i].name != kWorkspaceUnits)
        sizes.setSize(i, 4);
    std::vector<attn_argument> tensors;
    for (size_t i = 0; i < description.parameters.size(); ++i)
      if (!description.parameters[i].shape.empty() &&
          !description.parameters[i].isTemporary)
        tensors.emplace_back(sizes.describe(i)).data =
            std::bit_cast<void *>((i + 1) << 20);
    Call call(description, tensors);
    if (!call.complete())
      return 0;
    call.placeTemporaries();
    for (const Description::Launch &launch : description.launches)
      Parameters parameters(call, launch, nullptr, nullptr);
  } catch (const Error &) {
    return 0;
  }
  return 0;
}
