//===- SharedPlan.h - What lies where in shared memory ----------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_SHAREDPLAN_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_SHAREDPLAN_H

#include "Builders/ThreadBuilder.h"

namespace mlir::hopper {

/// A message has a word for each lane.
constexpr int64_t kMessageWords = 32;
constexpr int64_t kBarrierBytes = 8;

/// Buffers in shared memory with a full and an empty barrier each. Every role
/// keeps its own place in them.
struct Channel {
  int64_t depth = 1;
  int64_t data = 0, bytes = 0;
  int64_t barriers = 0;
  Value counter;
  /// If lone buffers share a counter, the bit of it that is this one's phase.
  std::optional<int64_t> phaseBit;
  /// How many lanes of a warp arrive at each barrier.
  int64_t writingLanes = 1, readingLanes = 1;
};

/// One buffer of a channel, in one round.
struct Place {
  Value getBuffer() { return b.add(b.mul(index, channel.bytes), channel.data); }
  Value getFullBarrier() {
    return b.add(b.mul(index, kBarrierBytes), channel.barriers);
  }
  Value getEmptyBarrier() {
    return b.add(getFullBarrier(), channel.depth * kBarrierBytes);
  }
  void waitUntilFull() { b.waitBarrier(getFullBarrier(), phase); }
  void waitUntilEmpty() { b.waitBarrier(getEmptyBarrier(), b.xori(phase, 1)); }
  void markFull(bool meets = true) {
    b.arrive(getFullBarrier(), channel.writingLanes, meets);
  }
  void markEmpty(bool meets = true) {
    b.arrive(getEmptyBarrier(), channel.readingLanes, meets);
  }

  ThreadBuilder &b;
  const Channel &channel;
  Value index, phase;
};

/// Whether threads read the ring themselves, and not only through dots.
bool isReadByThreads(RingOp ring);

/// Allocates shared memory, and finds buffers and barriers in it.
class SharedPlan {
public:
  SharedPlan(ThreadBuilder &b, attn::KernelOp kernel);

  void initBarriers();
  const Channel &getRing(Value ring) const { return rings.find(ring)->second; }
  /// This role's next place in `channel`. `advance` also moves on.
  Place peek(const Channel &channel);
  Place advance(const Channel &channel);
  Place advance(Value ring) { return advance(getRing(ring)); }
  /// `zero` may be a zero that depends on what must be computed before.
  void endBasicBlock(Value zero = {});

  int64_t bytes = 0;
  Channel messages;
  /// The ring that the planner follows, where its loader says how far it is,
  /// and the planner's own count of those fetches.
  ExpectFetchOp pace;
  int64_t progressOffset = 0;
  Value fetchCount;
  /// In a queue: the first step that a warp may not take yet, how many tiles it
  /// has passed over, and the step after its last one.
  Value clearUntil, finishedAhead, nextStep;
  /// Tells the signaller that a step's adds have landed. It has no buffers.
  Channel landings;
  int64_t queuedWarps = 0;

private:
  ThreadBuilder &b;
  attn::KernelOp kernel;
  llvm::MapVector<Value, Channel> rings;
  int64_t idleBarrier = 0;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_SHAREDPLAN_H
