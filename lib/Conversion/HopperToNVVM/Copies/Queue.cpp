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

/// A warp's word in the tile that starts `distance` positions earlier. Only
/// a last tile, which nobody follows, can lack one.
static Access locateWord(Emitter &b, attn::QueueOp op, Value warp,
                         Value distance) {
  Values position = getCoordinates(b, op.getIndices());
  // Or ptxas would hold the parts of this address in registers, throughout the
  // loop.
  Value zero =
      b.widen(b.andi(b.read(b.shared.nextStep), b.abi.getHiddenZero()));
  for (Value &coordinate : position)
    coordinate = b.widen(b.narrow(b.add(coordinate, zero)));
  Value &along = position[getRowAxis(op.getIndices())];
  along = b.add(b.sub(along, distance), b.widen(warp));
  return locate(b, op.getView(),
                llvm::map_to_vector<4>(position, Fragment::ofScalar));
}

static void waitForEarlierTiles(Emitter &b, attn::QueueOp op, Value step) {
  int64_t size =
      attn::getSide(op.getIndices()[getRowAxis(op.getIndices())]).size;
  b.repeatWhile(
      [&] {
        return b.unlikely(b.any(b.ge(step, b.read(b.shared.clearUntil))));
      },
      [&] {
        Value distance =
            b.mul(b.widen(b.add(b.read(b.shared.finishedAhead), 1)), size);
        Value word = b.inlinePtx(
            "mov.b32 $0, 0x7FFFFFFF; @$2 ld.acquire.gpu.global.u32 $0, [$1];",
            "=&r,l,b,~{memory}", b.getI32Type(),
            {locateWord(b, op, b.warp, distance).addresses.values[0],
             b.le(b.narrow(distance),
                  b.narrow(b.getScalar(op.getAhead())))})[0];
        word = b.shuffle(word, b.i32(0));
        b.write(b.shared.clearUntil, b.andi(word, kFinished - 1));
        b.write(b.shared.finishedAhead,
                b.add(b.read(b.shared.finishedAhead), b.shr(word, 31)));
        NVVM::FenceProxyOp::create(b, NVVM::ProxyKind::async_global, nullptr);
      });
}

static bool holdsTiles(Operation *op) {
  return op->getParentOfType<RoleOp>().holdsTiles();
}

/// A release stalls its warp, so the signaller makes it, with a lane for each
/// warp that adds.
static void tell(Emitter &b, attn::QueueOp op, Value progress) {
  Place place = b.shared.advance(b.shared.landings);
  if (holdsTiles(op)) {
    NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, UnitAttr());
    place.waitUntilEmpty();
    b.syncWarp();
    return place.markFull();
  }
  Access own = locateWord(b, op, b.lane, b.i64(0));
  place.waitUntilFull();
  b.syncWarp();
  place.markEmpty();
  b.inlinePtx(
      "@$2 st.release.gpu.global.u32 [$0], $1;", "l,r,b,~{memory}", {},
      {own.addresses.values[0], progress,
       b.andi(own.isValid.values[0], b.below(b.lane, b.shared.queuedWarps))});
  b.syncWarp();
}

static void lowerQueue(Emitter &b, attn::QueueOp op) {
  if (!op.getStep()) {
    tell(b, op, b.ori(b.read(b.shared.nextStep), kFinished));
    for (Value variable :
         {b.shared.clearUntil, b.shared.finishedAhead, b.shared.nextStep})
      b.write(variable, b.i32(0));
    return;
  }
  Value step = b.getScalar(op.getStep());
  if (holdsTiles(op))
    waitForEarlierTiles(b, op, step);
  tell(b, op, step);
  b.write(b.shared.nextStep, b.add(step, 1));
}

void hopper::addQueue(LoweringTable &table) { table.add(lowerQueue); }
