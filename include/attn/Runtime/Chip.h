//===- Chip.h - The GPUs that attn knows ------------------------*- C++ -*-===//
//
// The compiler and the runtime read a GPU's limits from this table alone.
//
//===----------------------------------------------------------------------===//

#ifndef ATTN_RUNTIME_CHIP_H
#define ATTN_RUNTIME_CHIP_H

#include <cstdint>
#include <numeric>
#include <span>
#include <string_view>

namespace attnrt {

struct Chip {
  /// As ptxas takes it.
  const char *name;
  /// The cards that have it, for messages.
  const char *cards;
  /// Its compute capability.
  int major, minor;
  /// The SMs of the largest such card.
  int64_t maxSms;
  /// The shared memory of an SM, and what the system keeps of that for each
  /// thread block.
  int64_t smSharedBytes, reservedSharedBytes;
  /// What tiles can count on keeping in the L2 cache.
  int64_t usableCacheBytes;
  /// The 32-bit registers of an SM, and the most and the fewest that one thread
  /// can have.
  int smRegisters, threadRegisters, fewestRegisters;
  /// The most consumers of a thread block, and the most columns of one dot.
  int mostConsumers, widestDot;

  /// The shared memory that each of so many thread blocks on an SM can have.
  constexpr int64_t getSharedBytes(int residents = 1) const {
    return smSharedBytes / residents - reservedSharedBytes;
  }

  /// The registers of a consumer's thread. Each of the block's `others`
  /// warpgroups needs only so many.
  constexpr int getConsumerRegisters(int consumers, std::span<const int> others,
                                     int residents = 1) const {
    // A launch gives all threads as many, in steps of 8. The roles then trade.
    int warpgroups = consumers + static_cast<int>(others.size()),
        atLaunch = smRegisters / residents / (128 * warpgroups) / 8 * 8;
    if (atLaunch >= threadRegisters)
      return threadRegisters;
    return (atLaunch * warpgroups - std::reduce(others.begin(), others.end())) /
           consumers;
  }
  /// The same, beside helpers that need the least.
  constexpr int getConsumerRegisters(int consumers) const {
    return getConsumerRegisters(consumers, {&fewestRegisters, 1}) / 8 * 8;
  }
};

/// The first one is the default.
inline constexpr Chip kChips[] = {
    {.name = "sm_90a",
     .cards = "a Hopper GPU (9.0), such as an H100 or H200",
     .major = 9,
     .minor = 0,
     .maxSms = 144,
     .smSharedBytes = 228 << 10,
     .reservedSharedBytes = 1 << 10,
     .usableCacheBytes = 32 << 20,
     .smRegisters = 64 << 10,
     .threadRegisters = 255,
     .fewestRegisters = 24,
     .mostConsumers = 3,
     .widestDot = 256},
};

/// Null if there is none of that name.
inline const Chip *findChip(std::string_view name) {
  for (const Chip &chip : kChips)
    if (name == chip.name)
      return &chip;
  return nullptr;
}

} // namespace attnrt

#endif // ATTN_RUNTIME_CHIP_H
