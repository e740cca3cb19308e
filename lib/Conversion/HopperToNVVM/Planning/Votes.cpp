//===- Votes.cpp - Turns a mask into a scalar for all roles ---------------===//
//
// Each consumer warp writes one word to a ring, and each warp that needs the
// result reads them all.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

namespace {
struct VotesLowering : Lowering {
  Value holdsInLane(Value mask);
  Value count(const Channel &ring, Place place);
  void lower(VoteOp op);
  void lower(ReadVoteOp op);
};
} // namespace

Value VotesLowering::holdsInLane(Value mask) {
  Type type = mask.getType();
  Fragment bits = get(mask);
  if (attn::getCols(type) % 8 != 0)
    bits = b.fillPadding(bits, type, b.i1(false));
  if (attn::getRows(type) % b.holding.slabRows != 0)
    bits = b.intersect(b.packMask(bits),
                       b.generate(b.getI1Type(), b.holding.ownRows, 1,
                                  [&](int64_t row, int64_t) {
                                    return b.lt(b.getRow(row),
                                                attn::getRows(type));
                                  }));
  if (bits.form == Fragment::Bits)
    return b.findBit(bits, 0, true);
  Value holds = b.i1(false);
  for (Value element : bits.values)
    holds = b.ori(holds, element);
  return holds;
}

Value VotesLowering::count(const Channel &ring, Place place) {
  shared.waitUntilFull(ring, place);
  Value word = b.add(shared.getBuffer(ring, place.index),
                     b.mul(b.min(b.lane, 4 * b.consumers - 1), 4));
  Value result = b.any(b.ne(b.loadShared(b.getI32Type(), word), 0));
  b.arrive(shared.getEmptyBarrier(ring, place.index));
  return result;
}

void VotesLowering::lower(VoteOp op) {
  const Channel &ring = shared.getRing(op.getRing());
  Value own = b.toWord(b.any(holdsInLane(op.getMask())));
  Place place = shared.advance(ring);
  shared.waitUntilEmpty(ring, place);
  b.storeShared(own,
                b.add(shared.getBuffer(ring, place.index), b.mul(b.warp, 4)));
  b.syncWarp();
  b.arrive(shared.getFullBarrier(ring, place.index));
  set(op, count(ring, place));
}

void VotesLowering::lower(ReadVoteOp op) {
  const Channel &ring = shared.getRing(op.getRing());
  set(op, count(ring, shared.advance(ring)));
}

bool hopper::lowerVotes(const Lowering &lowering, Operation *op) {
  return lowerAs<VotesLowering, VoteOp, ReadVoteOp>(lowering, op);
}
