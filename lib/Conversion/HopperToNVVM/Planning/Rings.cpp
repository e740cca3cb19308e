//===- Rings.cpp - Barriers of rings, the planner's messages, and turns ---===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// Named barrier 0 starts the kernel, 1 to 3 are the consumers' turns, and at 4
/// they all meet.
constexpr int64_t kFirstTurnBarrier = 1, kConsumersBarrier = 4;

namespace {
struct RingsLowering : Lowering {
  void lower(ConsumeOp op);
  void lower(ReleaseOp op);
  void lower(SendOp op);
  void lower(ReceiveOp op);
  void lower(TakeTurnOp);
  void lower(PassTurnOp);
};
} // namespace

void RingsLowering::lower(ConsumeOp op) {
  const Channel &ring = shared.getRing(op.getRing());
  Place place = shared.advance(ring);
  shared.waitUntilFull(ring, place);
  // A loader cannot fence copies that it does not wait for.
  if (llvm::any_of(op.getRing().getUsers(), llvm::IsaPred<CopyRowsOp>))
    b.fenceAsyncProxy();
  unflatten(op.getSlot(), place.index);
}

void RingsLowering::lower(ReleaseOp op) {
  RingOp ring = getRingOf(op.getSlot());
  auto reads = [&](Operation *read) {
    return isa<ReadOp, ReadVectorOp, PickOp>(read) &&
           getRingOf(read->getOperand(0)) == ring;
  };
  // The wait for a dot brings a warp's lanes together, but their own reads do
  // not. Nor are those ordered before a copy's writes.
  if (llvm::any_of(attn::listOps(kernel), reads)) {
    if (llvm::any_of(ring->getUsers(), llvm::IsaPred<ProduceOp>))
      b.fenceAsyncProxy();
    b.syncWarp();
  }
  b.arrive(
      shared.getEmptyBarrier(shared.getRing(ring), getScalar(op.getSlot())),
      /*meets=*/false);
}

void RingsLowering::lower(SendOp op) {
  Place place = shared.advance(shared.messages);
  shared.waitUntilEmpty(shared.messages, place);
  b.syncWarp();
  b.when(b.eq(b.lane, 0), [&] {
    for (auto [i, value] : llvm::enumerate(op.getValues()))
      b.storeShared(getScalar(value),
                    b.add(shared.getBuffer(shared.messages, place.index),
                          static_cast<int64_t>(4 * i)));
  });
  b.arrive(shared.getFullBarrier(shared.messages, place.index));
}

void RingsLowering::lower(ReceiveOp op) {
  Place place = shared.advance(shared.messages);
  shared.waitUntilFull(shared.messages, place);
  Value word = b.min(b.lane, static_cast<int64_t>(op.getNumResults()) - 1);
  word = b.loadShared(
      b.getI32Type(),
      b.add(shared.getBuffer(shared.messages, place.index), b.mul(word, 4)));
  // Shuffles tell ptxas that the values are uniform, and make sure that every
  // lane has read.
  for (OpResult value : op.getValues())
    set(value, b.shuffle(word, b.i32(value.getResultNumber())));
  b.arrive(shared.getEmptyBarrier(shared.messages, place.index));
}

void RingsLowering::lower(TakeTurnOp) {
  b.syncThreads(b.add(b.udiv(b.warp, 4), kFirstTurnBarrier), 256);
}

void hopper::passTurn(FragmentBuilder &b) {
  Value group = b.udiv(b.warp, 4);
  Value next =
      b.select(b.eq(group, b.consumers - 1), b.i32(0), b.add(group, 1));
  LLVM::CallIntrinsicOp::create(
      b, b.getStringAttr("llvm.nvvm.barrier.cta.arrive.aligned.count"),
      ValueRange{b.add(next, kFirstTurnBarrier), b.i32(256)});
}

void RingsLowering::lower(PassTurnOp) { passTurn(b); }

void hopper::meetConsumers(FragmentBuilder &b) {
  b.syncWarp();
  b.syncThreads(b.i32(kConsumersBarrier), 128 * b.consumers);
}

bool hopper::lowerRings(const Lowering &lowering, Operation *op) {
  return lowerAs<RingsLowering, ConsumeOp, ReleaseOp, SendOp, ReceiveOp,
                 TakeTurnOp, PassTurnOp>(lowering, op);
}
