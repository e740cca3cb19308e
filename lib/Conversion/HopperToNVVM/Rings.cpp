//===- Rings.cpp - Barriers of rings, the planner's mail, and turns -------===//
//
// A writer waits until a buffer is empty and its readers until it is full. The
// phase flips each time round the ring. A fresh barrier counts as having just
// finished phase 1, so a writer's first round does not wait.
//
//===----------------------------------------------------------------------===//

#include "KernelLowering.h"

using namespace mlir;
using namespace mlir::hopper;

constexpr int64_t kBarrierBytes = 8;
constexpr int64_t kMailDepth = 4;
/// A word for each lane.
constexpr int64_t kMessageBytes = 128;
/// Named barrier 0 starts the kernel, and 1 to 3 are the consumers' turns.
constexpr int64_t kFirstTurnBarrier = 1;

LogicalResult KernelLowering::allocateChannels() {
  int64_t end = 0;
  auto allocate = [&](int64_t bytes) {
    return std::exchange(end, end + bytes);
  };
  auto createChannel = [&](int64_t depth, int64_t bytes) {
    return Channel{depth, allocate(depth * bytes), bytes, 0,
                   b.createVariable()};
  };
  for (RingOp ring : kernel.getOps<RingOp>())
    rings[ring] =
        createChannel(ring.getType().getDepth(),
                      SharedLayout(ring.getType().getTile()).getBytes());
  mail = createChannel(kMailDepth, kMessageBytes);
  mail.barriers = allocate(2 * kMailDepth * kBarrierBytes);
  for (auto &[ring, channel] : rings)
    channel.barriers = allocate(2 * channel.depth * kBarrierBytes);
  idleBarrier = allocate(kBarrierBytes);
  progressOffset = allocate(4);
  fetchCount = b.createVariable();
  launch.sharedBytes = end;
  if (end > kSharedBytes)
    return emitError(kernel.getLoc(), "this kernel needs ")
           << end << " bytes of shared memory, and an SM has " << kSharedBytes;
  kernel.walk([&](AnticipateOp op) { pace = op; });
  WalkResult result = kernel.walk([](Operation *op) {
    bool isTooLong =
        isa<SendOp, ReceiveOp>(op) &&
        op->getNumOperands() + op->getNumResults() > kMessageBytes / 4;
    return isTooLong ? WalkResult(op->emitOpError("takes at most 32 values"))
                     : WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

Value KernelLowering::getFullBarrier(const Channel &channel, Value index) {
  return b.add(b.mul(index, kBarrierBytes), channel.barriers);
}

Value KernelLowering::getEmptyBarrier(const Channel &channel, Value index) {
  return b.add(getFullBarrier(channel, index), channel.depth * kBarrierBytes);
}

Value KernelLowering::getBuffer(const Channel &channel, Value index) {
  return b.add(b.mul(index, channel.bytes), channel.data);
}

Value KernelLowering::getSlotOffset(Value slot) {
  return getBuffer(rings[getRingOf(slot)], getScalar(slot));
}

void KernelLowering::initBarriers() {
  auto init = [&](const Channel &channel, int64_t writers, int64_t readers) {
    for (int64_t i = 0; i < channel.depth; ++i) {
      b.initBarrier(getFullBarrier(channel, b.i32(i)), writers);
      b.initBarrier(getEmptyBarrier(channel, b.i32(i)), readers);
    }
  };
  int64_t listeners = 0;
  for (RoleOp role : kernel.getOps<RoleOp>())
    listeners += role.getKind() == RoleKind::Planner ? 0 : role.getWarps();
  init(mail, 1, listeners);
  for (auto &[ring, channel] : rings)
    init(channel, ring.getDefiningOp<RingOp>().getSource() ? kCopierWarps : 1,
         llvm::any_of(ring.getUsers(), llvm::IsaPred<RingOp>)
             ? kCopierWarps
             : 4 * int64_t{schedule.consumers});
  b.initBarrier(b.i32(idleBarrier), 1);
  b.storeShared(b.i32(0), b.i32(progressOffset));
  b.fenceAsyncProxy();
}

/// One counter holds both the index and the phase, since uniform registers are
/// scarce.
KernelLowering::Place KernelLowering::advance(const Channel &channel) {
  Value count = b.get(channel.counter);
  Value next = b.add(count, 1);
  if (llvm::isPowerOf2_64(channel.depth)) {
    b.set(channel.counter, next);
    return {b.urem(count, channel.depth),
            b.urem(b.udiv(count, channel.depth), 2)};
  }
  b.set(channel.counter,
        b.select(b.eq(next, 2 * channel.depth), b.i32(0), next));
  Value phase =
      b.emit<arith::ExtUIOp>(b.getI32Type(), b.ge(count, channel.depth));
  return {b.sub(count, b.mul(phase, channel.depth)), phase};
}

void KernelLowering::lower(ConsumeOp op) {
  const Channel &ring = rings[op.getRing()];
  Place place = advance(ring);
  b.waitBarrier(getFullBarrier(ring, place.index), place.phase);
  unflatten(op.getSlot(), place.index);
}

void KernelLowering::lower(ReleaseOp op) {
  RingOp ring = getRingOf(op.getSlot());
  if (llvm::none_of(ring->getUsers(), llvm::IsaPred<ProduceOp, RelayOp>))
    return;
  // The wait for a dot brings a warp's lanes together, but their own reads do
  // not.
  if (kernel
          .walk([&](ReadOp read) {
            return WalkResult(failure(getRingOf(read.getSlot()) == ring));
          })
          .wasInterrupted())
    b.syncWarp();
  b.arrive(getEmptyBarrier(rings[ring], getScalar(op.getSlot())));
}

void KernelLowering::lower(SendOp op) {
  Place place = advance(mail);
  b.waitBarrier(getEmptyBarrier(mail, place.index), b.flip(place.phase, 1));
  b.syncWarp();
  b.when(b.eq(b.lane, 0), [&] {
    for (auto [i, value] : llvm::enumerate(op.getValues()))
      b.storeShared(getScalar(value), b.add(getBuffer(mail, place.index),
                                            static_cast<int64_t>(4 * i)));
  });
  b.arrive(getFullBarrier(mail, place.index));
}

void KernelLowering::lower(ReceiveOp op) {
  Place place = advance(mail);
  b.waitBarrier(getFullBarrier(mail, place.index), place.phase);
  Value word = b.min(b.lane, static_cast<int64_t>(op.getNumResults()) - 1);
  word = b.loadShared(b.getI32Type(),
                      b.add(getBuffer(mail, place.index), b.mul(word, 4)));
  // Shuffles tell ptxas that the values are uniform, and make sure that every
  // lane has read.
  for (OpResult value : op.getValues())
    set(value, b.shuffle(word, b.i32(value.getResultNumber())));
  b.arrive(getEmptyBarrier(mail, place.index));
}

/// A wait that passes at once. Its loop is the one thing that ptxas moves no
/// work across.
void KernelLowering::endBasicBlock() {
  b.waitBarrier(b.i32(idleBarrier), b.i32(1));
}

void KernelLowering::lower(TakeTurnOp) {
  b.syncThreads(b.add(b.udiv(b.warp, 4), kFirstTurnBarrier), 256);
}

void KernelLowering::passTurn() {
  Value group = b.udiv(b.warp, 4);
  Value next =
      b.select(b.eq(group, schedule.consumers - 1), b.i32(0), b.add(group, 1));
  LLVM::CallIntrinsicOp::create(
      b, b.getStringAttr("llvm.nvvm.barrier.cta.arrive.aligned.count"),
      ValueRange{b.add(next, kFirstTurnBarrier), b.i32(256)});
}
