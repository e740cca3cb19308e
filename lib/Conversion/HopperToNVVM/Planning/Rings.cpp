//===- Rings.cpp - Barriers of rings, the planner's messages, and turns ---===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// Named barrier 0 starts the kernel, 1 to 3 are the consumers' turns, at 4
/// they all meet, and from 5 on the warps of each do.
constexpr int64_t kFirstTurnBarrier = 1, kConsumersBarrier = 4,
                  kFirstOwnBarrier = 5;

static void lowerConsume(Emitter &b, ConsumeOp op) {
  Place place = b.shared.advance(op.getRing());
  place.waitUntilFull();
  // A loader cannot fence copies that it does not wait for.
  if (b.chip->hasWgmma &&
      llvm::any_of(op.getRing().getUsers(), llvm::IsaPred<CopyRowsOp>))
    b.fenceAsyncProxy();
  b.unflatten(op.getSlot(), place.index);
}

static void lowerRelease(Emitter &b, ReleaseOp op) {
  RingOp ring = getRingOf(op.getSlot());
  // The wait for a dot brings a warp's lanes together, but their own reads do
  // not. Nor are those ordered before a copy's writes.
  if (isReadByThreads(ring) || !b.chip->hasWgmma) {
    if (llvm::any_of(ring->getUsers(), llvm::IsaPred<ProduceOp>))
      b.fenceAsyncProxy();
    b.syncWarp();
  }
  b.getPlace(op.getSlot()).markEmpty(/*meets=*/false);
}

static void lowerSend(Emitter &b, SendOp op) {
  Place place = b.shared.advance(b.shared.messages);
  place.waitUntilEmpty();
  b.syncWarp();
  b.when(b.eq(b.lane, 0), [&] {
    for (auto [i, value] : llvm::enumerate(op.getValues()))
      b.storeShared(b.getScalar(value),
                    b.add(place.getBuffer(), static_cast<int64_t>(4 * i)));
  });
  place.markFull();
}

static void lowerReceive(Emitter &b, ReceiveOp op) {
  Place place = b.shared.advance(b.shared.messages);
  place.waitUntilFull();
  Value word = b.min(b.lane, static_cast<int64_t>(op.getNumResults()) - 1);
  word = b.loadShared(b.getI32Type(), b.add(place.getBuffer(), b.mul(word, 4)));
  // Shuffles tell ptxas that the values are uniform, and make sure that every
  // lane has read.
  for (OpResult value : op.getValues())
    b.set(value, b.shuffle(word, b.i32(value.getResultNumber())));
  place.markEmpty();
}

static void lowerTakeTurn(Emitter &b, TakeTurnOp) {
  b.syncThreads(b.add(b.getConsumer(), kFirstTurnBarrier), 256);
}

void hopper::passTurn(FragmentBuilder &b) {
  Value group = b.getConsumer();
  Value next =
      b.select(b.eq(group, b.consumers - 1), b.i32(0), b.add(group, 1));
  b.syncThreads(b.add(next, kFirstTurnBarrier), 256, /*waits=*/false);
}

static void lowerPassTurn(Emitter &b, PassTurnOp) { passTurn(b); }

void hopper::meetConsumers(FragmentBuilder &b) {
  b.syncWarp();
  b.syncThreads(b.i32(kConsumersBarrier), 128 * b.consumers);
}

void hopper::meetWarpgroup(FragmentBuilder &b) {
  b.syncWarp();
  b.syncThreads(b.add(b.getConsumer(), kFirstOwnBarrier), 128);
}

void hopper::addRings(LoweringTable &table) {
  table.add(lowerConsume, lowerRelease, lowerSend, lowerReceive, lowerTakeTurn,
            lowerPassTurn);
}
