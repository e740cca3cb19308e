//===- OldGlibc.cpp - What glibc 2.28 lacks -------------------------------===//
//
// Packaged LLVM and libstdc++ name these, which would tie the wheel to the
// system that built it. They stay hidden within the library.
//
//===----------------------------------------------------------------------===//

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <sys/random.h>

// NOLINTBEGIN: the names are glibc's.
extern "C" {

char __libc_single_threaded = 0;

uint32_t arc4random() {
  uint32_t bits = 0;
  while (getrandom(&bits, sizeof(bits), 0) < 0 && errno == EINTR)
    ;
  return bits;
}

/// LLVM reads this only for its timers' statistics.
struct MallocUsage {
  size_t fields[10];
};
MallocUsage mallinfo2() { return {}; }

} // extern "C"
// NOLINTEND
