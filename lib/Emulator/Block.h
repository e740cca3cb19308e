//===- Block.h - One emulated thread block ----------------------*- C++ -*-===//

#ifndef ATTN_LIB_EMULATOR_BLOCK_H
#define ATTN_LIB_EMULATOR_BLOCK_H

#include "attn/Emulator/Emulator.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/Twine.h"

#include <bitset>
#include <csetjmp>
#include <deque>
#include <functional>
#include <random>

namespace attnemu {

class Block;
using llvm::StringRef;
using llvm::Twine;

/// The address at which dynamic shared memory starts, as on the GPU.
constexpr uint32_t kSharedBase = 1024;
constexpr unsigned kLanes = 32;

/// An instruction's operands, which its results replace. Each but a float is
/// extended with zeros.
using Words = uint64_t *;
using Handler = std::function<void(Block &, Words)>;
/// A kernel, which takes a pointer to each of its parameters.
using Entry = void(void *const *);

/// One instruction of the kernel that the host cannot run itself.
struct Site {
  Handler run;
  std::string location;
};

/// Waits for the whole warp. The last lane to come runs `action` on the words
/// of all.
Handler together(std::function<void(Block &, Words *lanes)> action);

/// These give nothing for an instruction that is not modelled.
Handler findIntrinsic(StringRef name);
Handler findInlinePtx(StringRef text);
Handler findTmaInstruction(StringRef name);
Handler findWgmmaInstruction(StringRef text);
Handler findWarpMma(StringRef text);
/// Whether a chip has an intrinsic or a piece of PTX.
bool hasInstruction(const attnrt::Chip &chip, StringRef text);
/// Checks, before a use of its result, that the wgmma at `site` was waited for.
Handler makeResultCheck(const Site *site);

/// The value of every bit pattern of a type.
const float *getTable(StringRef name);
/// 8-bit tensor cores cut each term to 13 bits below the sum's leading one.
/// This does so for the terms' total, so that a long sum stalls as it does
/// there.
float addCoarsely(float sum, float terms);

struct Span {
  uint32_t address, bytes;
};

/// Asynchronous work that completes at a random later time.
struct Group {
  bool isDone() const { return hasRead && landed == writes.size(); }

  std::vector<Span> reads;
  std::vector<const Site *> sites;
  /// What puts its reads in global memory.
  std::vector<std::function<void()>> writes;
  size_t landed = 0;
  bool hasRead = false, wasWaitedFor = false;
};

/// Groups that were committed and not waited for yet, and the one being built.
struct GroupQueue {
  std::shared_ptr<Group> open = std::make_shared<Group>();
  std::deque<std::shared_ptr<Group>> committed;
};

/// A thread at an instruction, to which a fault is put down.
struct Origin {
  unsigned index = 0;
  const Site *site = nullptr;
};

struct Thread : Origin {
  bool hasFinished = false;
  jmp_buf context;
  /// Null until it starts.
  std::unique_ptr<char[]> stack;
  llvm::function_ref<bool()> canGoOn;
  const char *waitsFor = "";
  /// Its writes to shared memory that it has not fenced yet.
  std::vector<Span> unfenced;
  /// The chunks that it has read since its last fence.
  std::vector<uint32_t> unfencedReads;
  /// Whether an atomic of its own has no fence after it yet.
  bool hasUnfencedAtomic = false;
  GroupQueue stores;
  /// What lands its copies of 16 bytes that no arrival follows yet.
  std::vector<std::function<void()>> copies;
};

/// For each warp of the grid, how many of its waits for its copies are known to
/// be over.
using Clock = std::map<unsigned, uint64_t>;

inline void catchUp(Clock &clock, const Clock &other) {
  for (auto [id, time] : other)
    clock[id] = std::max(clock[id], time);
}

/// What the thread blocks of a launch share.
struct Grid {
  /// Runs the blocks against each other. Returns what went wrong, or nothing.
  std::string run();

  const Launch &launch;
  Entry *kernel;
  /// Whether the kernel means its sums to have a fixed order.
  bool ordersSums = false;
  /// By address: what the last release there knew, and the warp and time of the
  /// last bulk reduction.
  std::map<uint64_t, Clock> releases;
  std::map<uint64_t, std::pair<unsigned, uint64_t>> additions;
};

struct Warp {
  unsigned id = 0;
  Clock clock;
  /// The address and value of its last acquire.
  std::pair<uint64_t, uint32_t> polled;
  Words lanes[kLanes] = {};
  unsigned arrived = 0;
  uint64_t meetings = 0;
  const Site *site = nullptr;
  GroupQueue dots;
  bool isFenced = false;
  /// The chance of running in a round.
  double speed = 1;
};

class Block {
public:
  Block(Grid &grid, unsigned index);

  // Block.cpp: threads as fibers.
  /// Runs some warps and events. False if nothing in this block can go on by
  /// itself.
  bool advance();
  /// Stores may land after the last thread has left.
  bool hasFinished() const {
    return events.empty() && std::ranges::all_of(threads, &Thread::hasFinished);
  }
  std::string describeWaits() const;
  static void dispatch(const Site *site, Words words);
  [[noreturn]] void fail(const Twine &message);
  void waitUntil(const char *what, llvm::function_ref<bool()> condition);
  void sleep();
  void later(std::function<void()> action);
  void commit(GroupQueue &queue);
  void waitForGroups(GroupQueue &queue, uint64_t allowed,
                     bool readsOnly = false);
  void arriveAtNamedBarrier(uint64_t id, uint64_t threads, bool wait);
  void setRegisters(int64_t count);
  Warp &getWarp() { return warps[current->index / kLanes]; }

  // Memory.cpp
  char *accessGlobal(uint64_t address, uint64_t bytes, bool isWrite);
  void storeGlobal(uint64_t address, const void *from, uint64_t bytes);
  char *readShared(Span span);
  char *writeShared(Span span);
  void fenceAsyncProxy();
  /// The span must not change until `group` completes.
  const char *startAsyncRead(Span span, Group &group);
  void startAsyncWrite(Span span);
  char *finishAsyncWrite(Span span);
  void startCopy(uint32_t to, uint64_t from, uint64_t bytes);
  void arriveAfterCopies(uint32_t barrier);
  void initBarrier(uint32_t address, uint64_t arrivals);
  void arrive(uint32_t address);
  void updateBarrier(uint32_t address, int64_t arrivals, int64_t bytes);
  void waitForBarrier(uint32_t address, uint64_t parity);

  // Grid.cpp
  uint32_t acquire(uint64_t address);
  void release(uint64_t address, uint32_t value);
  void startAdding(uint64_t address);

  Grid &grid;
  const Launch &launch;
  const unsigned index;
  /// What went wrong, or nothing.
  std::string problem;
  Thread *current = nullptr;

private:
  struct Chunk {
    uint16_t writtenBytes = 0;
    int readers = 0, writers = 0, unfenced = 0;
    std::bitset<1024> unfencedReaders;
  };
  struct Barrier {
    int64_t expected, pending, bytes = 0;
    uint64_t phase = 0;
    /// What all arrivals knew: so far, and up to the last phase.
    Clock arrived = {}, completed = {};
  };
  struct Event : Origin {
    std::function<void()> run;
  };
  struct NamedBarrier {
    uint64_t arrived = 0, generation = 0;
  };

  void forEachChunk(Span span,
                    llvm::function_ref<void(Chunk &, uint16_t bytes)> visit);
  void resume(Thread &thread);
  void yield();
  bool runWarp(unsigned warp);
  void runEvent();

  std::string describe(const Origin &place) const;
  char *checkRead(Span span);
  void startWrite(Span span);

  std::mt19937_64 random;
  jmp_buf scheduler;
  double eagerness = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Event> events;
  /// The thread or event that is running.
  const Origin *origin = nullptr;
  /// Sleeps since any other warp last ran.
  unsigned sleeps = 0;
  int64_t spareRegisters = 0;

  std::vector<char> shared;
  std::vector<Chunk> chunks;
  /// What such copies have written since any thread's last proxy fence.
  std::vector<Span> unfencedCopies;
  std::map<uint32_t, Barrier> barriers;
  NamedBarrier namedBarriers[16];
};

/// Where the 128-byte swizzle puts an address: bits 7 to 9 flip bits 4 to 6.
inline uint32_t swizzle(uint32_t address) {
  return address ^ (address >> 3 & 0x70);
}

inline float toFloat(uint64_t word) {
  return std::bit_cast<float>(static_cast<uint32_t>(word));
}
inline uint64_t toWord(float value) { return std::bit_cast<uint32_t>(value); }

} // namespace attnemu

#endif // ATTN_LIB_EMULATOR_BLOCK_H
