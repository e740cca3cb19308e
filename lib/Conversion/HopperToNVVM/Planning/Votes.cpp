//===- Votes.cpp - Turns a mask into a scalar for all roles ---------------===//
//
// Each consumer warp writes one word to a ring, and each warp that needs the
// result reads them all.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

static Value holdsInLane(Emitter &b, Value mask) {
  Type type = mask.getType();
  Fragment bits = b.fillPadding(b.get(mask), type, b.i1(false));
  auto isReal = [&](int64_t row, int64_t) {
    return b.lt(b.getRow(row), getRows(type));
  };
  if (getRows(type) % b.holding.slabRows != 0)
    bits = b.intersect(b.packMask(bits),
                       b.generate(b.getI1Type(), b.holding.ownRows, 1, isReal));
  if (bits.form == Fragment::Bits)
    return b.findBit(bits, 0, true);
  Value holds = b.i1(false);
  for (Value element : bits.values)
    holds = b.ori(holds, element);
  return holds;
}

static Value countVotes(Emitter &b, Place place) {
  place.waitUntilFull();
  Value word =
      b.add(place.getBuffer(), b.mul(b.min(b.lane, 4 * b.consumers - 1), 4));
  Value result = b.any(b.ne(b.loadShared(b.getI32Type(), word), 0));
  place.markEmpty();
  return result;
}

static void lowerVote(Emitter &b, VoteOp op) {
  Value own = b.toWord(b.any(holdsInLane(b, op.getMask())));
  Place place = b.shared.advance(op.getRing());
  place.waitUntilEmpty();
  b.storeShared(own, b.add(place.getBuffer(), b.mul(b.warp, 4)));
  b.syncWarp();
  place.markFull();
  b.set(op, countVotes(b, place));
}

static void lowerReadVote(Emitter &b, ReadVoteOp op) {
  b.set(op, countVotes(b, b.shared.advance(op.getRing())));
}

void hopper::addVotes(LoweringTable &table) {
  table.add(lowerVote, lowerReadVote);
}
