//===- Chip.h - The GPUs that attn knows ------------------------*- C++ -*-===//
//
// The compiler and the runtime read a GPU's features and limits from this table
// alone. docs/chips.md has their sources.
//
//===----------------------------------------------------------------------===//

#ifndef ATTN_RUNTIME_CHIP_H
#define ATTN_RUNTIME_CHIP_H

#include <cstdint>
#include <numeric>
#include <span>
#include <string>

namespace attnrt {

struct Chip {
  const char *name;
  /// The cards that have it, for messages.
  const char *cards;
  /// Its compute capability, as 86 for 8.6.
  int capability;
  /// Dots that run while their warps go on. Otherwise they take mma.sync.
  bool hasWgmma = false;
  /// Also what came with TMA: proxy fences, waits that sleep, stmatrix,
  /// additions of vectors, products of bf16, and kernels that start early.
  bool hasTma = false;
  /// Whether warpgroups can give each other registers.
  bool hasSetmaxnreg = false;
  /// Dots of 8-bit floats, and conversions.
  bool hasFp8 = false;
  /// The SMs of the largest such card.
  int64_t sms;
  /// The most SMs that a launch uses, since other chips may run this code too.
  int64_t maxSms = 192;
  /// The shared memory of an SM, and what the system keeps of that for each
  /// thread block.
  int64_t smSharedBytes, reservedSharedBytes = 1 << 10;
  /// What tiles can count on keeping in the L2 cache.
  int64_t usableCacheBytes;
  /// The 32-bit registers of an SM, and the most and the fewest that one thread
  /// can have.
  int smRegisters = 64 << 10, threadRegisters = 255, fewestRegisters = 24;
  /// The most consumers of a thread block, and the most columns of one dot.
  int mostConsumers = 3, widestDot = 256;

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
    if (!hasSetmaxnreg)
      return atLaunch;
    return (atLaunch * warpgroups - std::reduce(others.begin(), others.end())) /
           consumers;
  }
  /// The same, beside helpers that need the least.
  constexpr int getConsumerRegisters(int consumers) const {
    return getConsumerRegisters(consumers, {&fewestRegisters, 1}) / 8 * 8;
  }

  /// Whether it has all that the code for `other` may use.
  constexpr bool covers(const Chip &other) const {
    return hasWgmma >= other.hasWgmma && hasTma >= other.hasTma &&
           hasSetmaxnreg >= other.hasSetmaxnreg && hasFp8 >= other.hasFp8 &&
           smSharedBytes >= other.smSharedBytes;
  }
};

/// The first one is the default.
inline constexpr Chip kChips[] = {{.name = "sm_90a",
                                   .cards = "H100 and H200",
                                   .capability = 90,
                                   .hasWgmma = true,
                                   .hasTma = true,
                                   .hasSetmaxnreg = true,
                                   .hasFp8 = true,
                                   .sms = 144,
                                   .maxSms = 144,
                                   .smSharedBytes = 228 << 10,
                                   .usableCacheBytes = 32 << 20},
                                  {.name = "sm_80",
                                   .cards = "A100",
                                   .capability = 80,
                                   .sms = 108,
                                   .smSharedBytes = 164 << 10,
                                   .usableCacheBytes = 20 << 20},
                                  {.name = "sm_86",
                                   .cards = "RTX 30 and A10",
                                   .capability = 86,
                                   .sms = 84,
                                   .smSharedBytes = 100 << 10,
                                   .usableCacheBytes = 4 << 20},
                                  {.name = "sm_89",
                                   .cards = "RTX 40, L4 and L40S",
                                   .capability = 89,
                                   .hasFp8 = true,
                                   .sms = 142,
                                   .smSharedBytes = 100 << 10,
                                   .usableCacheBytes = 24 << 20},
                                  {.name = "sm_120",
                                   .cards = "RTX 50",
                                   .capability = 120,
                                   .hasTma = true,
                                   .hasSetmaxnreg = true,
                                   .hasFp8 = true,
                                   .sms = 188,
                                   .smSharedBytes = 100 << 10,
                                   .usableCacheBytes = 24 << 20}};

/// Null if there is none of that name.
inline const Chip *findChip(std::string_view name) {
  for (const Chip &chip : kChips)
    if (name == chip.name)
      return &chip;
  return nullptr;
}

/// The kind of GPU that a cubin is assembled for, which the table may lack.
struct Target {
  bool operator==(const Target &) const = default;

  /// From a name such as sm_86 or sm_90a. Throws if no code can run on that.
  static Target parse(std::string_view name);
  /// As ptxas takes it.
  std::string getName() const;
  /// The chip whose code it runs: its own, or else the nearest portable one.
  const Chip &getChip() const;

  int capability = kChips[0].capability;
};

} // namespace attnrt

#endif // ATTN_RUNTIME_CHIP_H
