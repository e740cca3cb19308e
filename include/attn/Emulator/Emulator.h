//===- Emulator.h - The entry point of the emulator's library ---*- C++ -*-===//

#ifndef ATTN_EMULATOR_EMULATOR_H
#define ATTN_EMULATOR_EMULATOR_H

#include "attn/Runtime/Kernel.h"

namespace attnemu {

/// Global memory that a kernel may touch.
struct Region {
  attn_argument tensor;
  bool isWritable;
  bool holdsCounters = false;
};

struct Launch {
  const std::string &llvmIr;
  const attnrt::Chip &chip;
  const attnrt::Description::Launch &description;
  /// With tensor maps as their fields, in place of the driver's encoding.
  const attnrt::Parameters &parameters;
  std::span<const Region> regions;
  unsigned blocks;
  uint64_t seed;
};

} // namespace attnemu

/// Leaves `problem` empty if the kernel ran without a fault.
extern "C" ATTN_API void attnEmulate(const attnemu::Launch &launch,
                                     std::string &problem);

#endif // ATTN_EMULATOR_EMULATOR_H
