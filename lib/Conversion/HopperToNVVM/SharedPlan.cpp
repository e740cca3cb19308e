//===- SharedPlan.cpp - What lies where in shared memory ------------------===//
//
// A writer waits until a buffer is empty and its readers until it is full. The
// phase flips each time round the ring. A fresh barrier counts as having just
// finished phase 1, so a writer's first round does not wait.
//
//===----------------------------------------------------------------------===//

#include "SharedPlan.h"

#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;

constexpr int64_t kMessageDepth = 4;
constexpr size_t kMostLoneCounters = 6;

bool hopper::isReadByThreads(RingOp ring) {
  return llvm::any_of(attn::listOps(ring->getParentOp()), [&](Operation *op) {
    if (auto relay = dyn_cast<RelayOp>(op))
      return relay.getRing().getDefiningOp<RingOp>().getSource() == ring;
    return isa<VoteOp, TakeOverOp>(op)
               ? op->getOperand(0) == ring
               : isa<ReadOp, ReadVectorOp, PickOp>(op) &&
                     getRingOf(op->getOperand(0)) == ring;
  });
}

SharedPlan::SharedPlan(ThreadBuilder &b, attn::KernelOp kernel)
    : b(b), kernel(kernel) {
  auto allocate = [&](int64_t size) {
    return std::exchange(bytes, bytes + size);
  };
  auto createChannel = [&](int64_t depth, int64_t size) {
    return Channel{depth, allocate(depth * size), size, 0, b.createVariable()};
  };
  // Swizzled buffers come first, so that they start at multiples of 1024 bytes.
  allocate(getOverlayBytes(kernel));
  for (bool vectors : {false, true})
    for (RingOp ring : kernel.getOps<RingOp>())
      if (ring.getVectors() == vectors)
        rings[ring] = ring.getOverlaid()
                          ? Channel{.counter = b.createVariable()}
                          : createChannel(ring.getType().getDepth(),
                                          ring.getBufferBytes());
  // A few counters are faster apart, but many would not fit the uniform
  // registers.
  SmallVector<Channel *> lone;
  for (auto &[ring, channel] : rings)
    if (channel.depth == 1 && lone.size() < 32)
      lone.push_back(&channel);
  if (lone.size() > kMostLoneCounters)
    for (auto [bit, channel] : llvm::enumerate(lone)) {
      channel->counter = lone[0]->counter;
      channel->phaseBit = bit;
    }
  messages = createChannel(kMessageDepth, 4 * kMessageWords);
  messages.barriers = allocate(2 * kMessageDepth * kBarrierBytes);
  // One lane could arrive for a warp that has met, but compute-sanitizer then
  // takes the other lanes' accesses for races.
  messages.readingLanes = 32;
  for (auto &[ring, channel] : rings) {
    channel.barriers = allocate(2 * channel.depth * kBarrierBytes);
    bool isPlain =
        (isReadByThreads(ring.getDefiningOp<RingOp>()) || !b.chip->hasWgmma) &&
        llvm::none_of(ring.getUsers(), llvm::IsaPred<ProduceOp>);
    if (isPlain)
      channel.readingLanes = 32;
    // Each lane's copies of rows arrive by themselves.
    if (isPlain || llvm::any_of(ring.getUsers(), llvm::IsaPred<CopyRowsOp>))
      channel.writingLanes = 32;
  }
  for (RoleOp role : kernel.getOps<RoleOp>())
    if (role.holdsTiles() && attn::containsOp<attn::QueueOp>(role))
      queuedWarps = role.getWarps();
  if (queuedWarps > 0) {
    landings = createChannel(2, 0);
    landings.barriers = allocate(2 * landings.depth * kBarrierBytes);
  }
  idleBarrier = allocate(kBarrierBytes);
  progressOffset = allocate(4);
  for (Value *variable : {&fetchCount, &clearUntil, &finishedAhead, &nextStep})
    *variable = b.createVariable();
  kernel.walk([&](ExpectFetchOp op) { pace = op; });
}

void SharedPlan::initBarriers() {
  // Each warp of a role that has such an op arrives once.
  auto countWarps = [&](function_ref<bool(Operation *)> arrives) {
    int64_t warps = 0;
    for (RoleOp role : kernel.getOps<RoleOp>())
      if (llvm::any_of(attn::listOps(role), arrives))
        warps += role.getWarps();
    return std::max<int64_t>(warps, 1);
  };
  auto init = [&](const Channel &channel, int64_t writers, int64_t readers) {
    for (int64_t i = 0; i < channel.depth; ++i) {
      Place place{b, channel, b.i32(i)};
      b.initBarrier(place.getFullBarrier(), writers * channel.writingLanes);
      b.initBarrier(place.getEmptyBarrier(), readers * channel.readingLanes);
    }
  };
  init(messages, countWarps(llvm::IsaPred<SendOp>),
       countWarps(llvm::IsaPred<ReceiveOp>));
  for (auto &entry : rings) {
    Value ring = entry.first;
    auto writes = [&](Operation *op) {
      return isa<ProduceOp, CopyRowsOp, RelayOp, PublishOp, ProduceColumnsOp,
                 VoteOp, HandOverOp>(op) &&
             op->getOperand(0) == ring;
    };
    auto reads = [&](Operation *op) {
      if (auto relay = dyn_cast<RelayOp>(op))
        return relay.getRing().getDefiningOp<RingOp>().getSource() == ring;
      return isa<ConsumeOp, VoteOp, ReadVoteOp, TakeOverOp>(op) &&
             op->getOperand(0) == ring;
    };
    init(entry.second, countWarps(writes), countWarps(reads));
  }
  if (queuedWarps > 0)
    init(landings, queuedWarps, 1);
  b.initBarrier(b.i32(idleBarrier), 1);
  b.storeShared(b.i32(0), b.i32(progressOffset));
  b.fenceAsyncProxy();
}

/// One counter holds both the index and the phase, since uniform registers are
/// scarce.
Place SharedPlan::peek(const Channel &channel) {
  Value count = b.read(channel.counter);
  if (channel.phaseBit)
    return {b, channel, b.i32(0), b.andi(b.shr(count, *channel.phaseBit), 1)};
  if (llvm::isPowerOf2_64(channel.depth))
    return {b, channel, b.urem(count, channel.depth),
            b.urem(b.udiv(count, channel.depth), 2)};
  Value phase = b.toWord(b.ge(count, channel.depth));
  return {b, channel, b.sub(count, b.mul(phase, channel.depth)), phase};
}

Place SharedPlan::advance(const Channel &channel) {
  Place place = peek(channel);
  Value count = b.read(channel.counter);
  Value next = channel.phaseBit ? b.xori(count, int64_t{1} << *channel.phaseBit)
                                : b.add(count, 1);
  b.write(channel.counter,
          llvm::isPowerOf2_64(channel.depth)
              ? next
              : b.select(b.eq(next, 2 * channel.depth), b.i32(0), next));
  return place;
}

/// A wait that passes at once. Its loop is the one thing that ptxas moves no
/// work across.
void SharedPlan::endBasicBlock(Value zero) {
  b.waitBarrier(b.add(zero ? zero : b.i32(0), idleBarrier), b.i32(1));
}
