//===- Queue.cpp - Adds in the order of the tiles -------------------------===//
//
// At one step, the warps of one number add to the same places in every tile, so
// each number has a queue of its own. A warp's word is a step before which all
// adds have landed, of its tile and of those before it. Its top bit says that
// the tile is finished: for later steps, the tile before it counts. Waits go
// only to tiles that were claimed earlier, so the earliest unfinished one can
// always go on.
//
//===----------------------------------------------------------------------===//

#include "Addressing.h"

using namespace mlir;
using namespace mlir::hopper;

constexpr int64_t kFinished = int64_t{1} << 31;
/// A release stalls its warp, so a warp tells its progress only at multiples of
/// this.
constexpr int64_t kStepsBetweenNews = 2;

namespace {
struct QueueLowering : Addressing {
  Access locateWord(attn::QueueOp op, Value distance);
  void waitForEarlierTiles(attn::QueueOp op, Value step);
  void tell(attn::QueueOp op, Value progress);
  void lower(attn::QueueOp op);
};
} // namespace

/// This warp's word in the tile that starts `distance` positions earlier. Only
/// a last tile, which nobody follows, can lack one.
Access QueueLowering::locateWord(attn::QueueOp op, Value distance) {
  Values position = getCoordinates(op.getIndices());
  // Or ptxas would hold the parts of this address in registers, throughout the
  // loop.
  Value zero = b.widen(b.andi(b.get(shared.nextStep), abi.getHiddenZero()));
  for (Value &coordinate : position)
    coordinate = b.widen(b.narrow(b.add(coordinate, zero)));
  Value &along = position[getRowAxis(op.getIndices())];
  along = b.add(b.sub(along, distance), b.widen(b.warp));
  return locate(op.getView(),
                llvm::map_to_vector<4>(position, Fragment::ofScalar));
}

void QueueLowering::waitForEarlierTiles(attn::QueueOp op, Value step) {
  int64_t size =
      attn::getSide(op.getIndices()[getRowAxis(op.getIndices())]).size;
  b.repeatWhile(
      [&] { return b.unlikely(b.any(b.ge(step, b.get(shared.clearUntil)))); },
      [&] {
        Value distance =
            b.mul(b.widen(b.add(b.get(shared.finishedAhead), 1)), size);
        Value word = b.inlinePtx(
            "mov.b32 $0, 0x7FFFFFFF; @$2 ld.acquire.gpu.global.u32 $0, [$1];",
            "=&r,l,b,~{memory}", b.getI32Type(),
            {locateWord(op, distance).addresses.values[0],
             b.le(b.narrow(distance), b.narrow(getScalar(op.getAhead())))})[0];
        word = b.shuffle(word, b.i32(0));
        b.set(shared.clearUntil, b.andi(word, kFinished - 1));
        b.set(shared.finishedAhead,
              b.add(b.get(shared.finishedAhead), b.shr(word, 31)));
        NVVM::FenceProxyOp::create(b, NVVM::ProxyKind::async_global, nullptr);
      });
}

void QueueLowering::tell(attn::QueueOp op, Value progress) {
  Access own = locateWord(op, b.i64(0));
  NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, UnitAttr());
  b.syncWarp();
  b.inlinePtx("@$2 st.release.gpu.global.u32 [$0], $1;", "l,r,b,~{memory}", {},
              {own.addresses.values[0], progress,
               b.andi(own.isValid.values[0], b.eq(b.lane, 0))});
}

void QueueLowering::lower(attn::QueueOp op) {
  if (!op.getStep()) {
    tell(op, b.ori(b.get(shared.nextStep), kFinished));
    for (Value variable :
         {shared.clearUntil, shared.finishedAhead, shared.nextStep})
      b.set(variable, b.i32(0));
    return;
  }
  Value step = getScalar(op.getStep());
  waitForEarlierTiles(op, step);
  b.when(b.eq(b.urem(step, kStepsBetweenNews), 0), [&] { tell(op, step); });
  b.set(shared.nextStep, b.add(step, 1));
}

bool hopper::lowerQueue(const Lowering &lowering, Operation *op) {
  return lowerAs<QueueLowering, attn::QueueOp>(lowering, op);
}
