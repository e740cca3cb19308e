//===- Planning.cpp - Claims tiles and finds runs of blocks ---------------===//
//
// All of this runs on the planner's warp, ahead of the other roles.
//
//===----------------------------------------------------------------------===//

#include "../Copies/Addressing.h"

using namespace mlir;
using namespace mlir::hopper;

namespace {
/// Integers in global memory, which each lane reads for itself unless they are
/// shared.
struct Series {
  Value address, stride, count;
  int64_t bytes;
  bool isShared = false;
  /// Whether each is eight truth values.
  bool holdsFlags = false;
};
} // namespace

static Value countWorkers(Emitter &b) {
  return NVVM::GridDimXOp::create(b, b.getI32Type());
}

static void lowerExpectFetch(Emitter &b, ExpectFetchOp) {
  b.write(b.shared.fetchCount, b.add(b.read(b.shared.fetchCount), 1));
}

static void lowerClaim(Emitter &b, attn::ClaimOp op) {
  // Nobody may wait for a tile whose thread block has not started.
  bool startsByIndex = !attn::containsOp<attn::QueueOp>(b.kernel);
  if (op.getFirst() && startsByIndex)
    return b.set(op, NVVM::BlockIdXOp::create(b, b.getI32Type()).getResult());
  if (b.shared.pace)
    b.repeatWhile(
        [&] {
          Value isAhead = b.when(b.eq(b.lane, 0), b.i1(false), [&]() -> Values {
            Value fetched = b.addShared(b.i32(b.shared.progressOffset), 0);
            return {b.gt(b.sub(b.read(b.shared.fetchCount), fetched),
                         b.shared.pace.getLead())};
          })[0];
          return b.any(isAhead);
        },
        [&] { NVVM::NanosleepOp::create(b, b.i32(256)); });
  Value claim = b.increment(b.abi.counters);
  b.set(op, startsByIndex ? b.add(claim, countWorkers(b)) : claim);
}

static void lowerWorkers(Emitter &b, attn::WorkersOp op) {
  b.set(op, countWorkers(b));
}

static void lowerRun(Emitter &b, attn::RunOp op) { b.set(op, b.abi.run); }

static void lowerSplit(Emitter &b, attn::SplitOp op) {
  b.set(op, b.get(op.getCount()));
}

/// The fences put every block's claims before the last block's reset.
static void lowerRetire(Emitter &b, attn::RetireOp) {
  b.fenceRelease();
  Value retired = LLVM::GEPOp::create(b, b.abi.counters.getType(),
                                      b.getI32Type(), b.abi.counters, b.i32(1));
  Value isLast = b.eq(b.add(b.increment(retired), 1), countWorkers(b));
  b.fenceAcquire();
  b.storeGlobal(b.i64(0),
                LLVM::PtrToIntOp::create(b, b.getI64Type(), b.abi.counters), 8,
                b.andi(isLast, b.eq(b.lane, 0)));
}

/// Each lane sizes one of the next 32 groups.
static void lowerFindOwner(Emitter &b, attn::FindOwnerOp op) {
  Value count = b.getScalar(op.getCount());
  Values found = b.loop(
      {b.getScalar(op.getFrom()), b.getScalar(op.getSkipped())},
      [&](ValueRange place) {
        Value own = b.add(place[0], b.lane), isReal = b.below(own, count);
        Value size = b.select(
            isReal, b.lowerRegion(op.getSize(), b.select(isReal, own, 0))[0],
            0);
        b.setLoc(op.getLoc());
        Value sum = size;
        for (int64_t reach = 1; reach < 32; reach *= 2)
          sum = b.add(sum,
                      b.select(b.ge(b.lane, reach),
                               b.shuffle(sum, b.urem(b.sub(b.lane, reach), 32)),
                               0));
        sum = b.add(sum, place[1]);
        Value hits = b.ballot(
            b.ori(b.below(b.getScalar(op.getItem()), sum), b.invert(isReal)));
        Value passed = b.countTrailingZeros(hits);
        Value before = b.shuffle(b.select(b.eq(hits, 0), sum, b.sub(sum, size)),
                                 b.min(passed, 31));
        return Values{b.eq(hits, 0), b.add(place[0], passed), before};
      });
  b.unflatten(op.getResults(), found);
}

/// For each lane's span of blocks, one bit: some may be visible, and all are
/// full.
static std::pair<Value, Value> classify(Emitter &b, attn::FindRunOp op,
                                        Value first, Value last) {
  Value count = b.getScalar(op.getCount());
  Values flags = b.lowerRegion(op.getClassify(), {first, last});
  b.setLoc(op.getLoc());
  Value isReal = b.below(first, count);
  return {b.ballot(b.andi(flags[0], isReal)),
          b.ballot(b.andi(flags[1], isReal))};
}

/// Four searches in a row, over a window of 32 blocks that is classified at
/// once.
static Values searchRun(Emitter &b, attn::FindRunOp op, Value from) {
  enum Search : uint8_t { Begin, Middle, End, Next, Done };
  Value count = b.getScalar(op.getCount());
  auto getHits = [&](Value search, Value visible, Value full) {
    Value notPartial = b.ori(b.invert(visible), full);
    return b.select(b.eq(search, Middle), notPartial,
                    b.select(b.eq(search, End), b.invert(full), visible));
  };
  auto moveOn = [&](Value block, Value by) {
    return b.add(block, b.emit<arith::MinUIOp>(by, b.sub(count, block)));
  };
  // Far from the end, a first round skips whole spans, so that a window's time
  // does not grow with the length. Gives the window's base and its two words.
  auto findWindow = [&](Value search, Value block) {
    Value isFar = b.andi(b.gt(b.sub(count, block), 64), b.ne(search, Middle));
    Value widest =
        op.getSpans()
            ? b.select(isFar, b.udiv(b.add(b.sub(count, block), 31), 32), 1)
            : b.i32(1);
    return b.loop(
        {block, widest},
        [&](ValueRange state) {
          Value stride = op.getSpans() ? state[1] : widest,
                first = moveOn(state[0], b.mul(stride, b.lane));
          auto [visible, full] =
              classify(b, op, first,
                       op.getSpans() ? b.sub(moveOn(first, stride), 1) : first);
          return Values{b.ne(stride, 1), state[0], visible, full};
        },
        [&](ValueRange window) {
          Value passed =
              b.countTrailingZeros(getHits(search, window[1], window[2]));
          return Values{moveOn(window[0], b.mul(widest, passed)), b.i32(1)};
        });
  };

  Value zero = b.i32(0);
  Values results =
      b.loop(Values{b.i32(Begin), from, b.sub(from, 32), zero, zero, zero},
             [&](ValueRange state) {
               Value search = state[0];
               Value isOutside =
                   b.andi(b.invert(b.below(b.sub(state[1], state[2]), 32)),
                          b.lt(state[1], count));
               Values window = b.when(isOutside, state.slice(1, 4), [&] {
                 Values found = findWindow(search, state[1]);
                 return join(found[0], found);
               });
               Value block = window[0], base = window[1];
               Value hits = b.shr(getHits(search, window[2], window[3]),
                                  b.urem(b.sub(block, base), 32));
               Value isFound = b.ori(b.ne(hits, 0), b.eq(block, count));
               block = moveOn(block, b.select(b.ne(hits, 0),
                                              b.countTrailingZeros(hits),
                                              b.sub(b.add(base, 32), block)));
               // Registers are scarce in this warp, so lane i keeps the i-th
               // answer.
               Value answer = b.select(b.eq(b.lane, search), block, state[5]);
               search = b.select(isFound, b.add(search, 1), search);
               return join(b.ne(search, Done), search, block,
                           ValueRange(window).drop_front(), answer);
             });
  return llvm::map_to_vector<6>(llvm::seq<int>(Done), [&](int search) {
    return b.shuffle(results.back(), b.i32(search));
  });
}

/// The first load waits for this. A part of a split loop is mostly full, which
/// one question can show.
static void lowerFindRun(Emitter &b, attn::FindRunOp op) {
  Value count = b.getScalar(op.getCount()),
        from = b.min(b.getScalar(op.getFrom()), count);
  Value needsSearch = b.i1(true);
  if (op.getSpans() && attn::containsOp<attn::JoinOp>(b.kernel) &&
      !attn::containsOp<attn::BoundsOp>(op))
    needsSearch = b.eq(classify(b, op, from, b.sub(count, 1)).second, 0);
  b.unflatten(op.getResults(), b.when(needsSearch, {from, from, count, count},
                                      [&] { return searchRun(b, op, from); }));
}

static Values widenBounds(Emitter &b, ValueRange bounds, const Series &series) {
  constexpr int64_t kAllTrue = 0x0101010101010101;
  int64_t inFlight = series.bytes == 8 ? 4 : 8,
          perRound = inFlight * (series.isShared ? 32 : 1);
  Value rounds =
      b.reduceLanes("max", b.udiv(b.add(series.count, perRound - 1), perRound));
  return b.repeat(b.i32(0), rounds, bounds, [&](Value round, ValueRange soFar) {
    Value own = b.add(b.mul(round, perRound),
                      series.isShared ? b.mul(b.lane, inFlight) : b.i32(0));
    Value from = b.add(series.address, b.mul(b.widen(own), series.stride));
    Values next = soFar;
    for (int64_t i = 0; i < inFlight; ++i) {
      Value exists = b.gt(b.sub(series.count, own), i);
      Value low = b.loadGlobal(b.add(from, b.mul(series.stride, i)),
                               series.bytes, exists),
            high = low;
      if (series.holdsFlags) {
        high = b.select(b.ne(low, 0), b.i32(1), 0);
        low = b.select(b.eq(low, kAllTrue), b.i32(1), 0);
      } else if (series.bytes == 8) {
        low = high = b.narrow(b.clamp(low, INT32_MIN, INT32_MAX));
      }
      next = {b.select(exists, b.min(next[0], low), next[0]),
              b.select(exists, b.max(next[1], high), next[1])};
    }
    return next;
  });
}

static void lowerBounds(Emitter &b, attn::BoundsOp op) {
  int64_t bytes = op.getView().getType().getElementBytes();
  const View &view = b.abi.getView(op.getView());
  auto indices = llvm::map_to_vector<4>(
      op.getIndices(), [&](Value index) { return b.get(index); });
  Value first = indices[op.getAxis()].values[0],
        end = b.add(first, b.getScalar(op.getLength()));
  Value extent = view.extents[op.getAxis()];
  Value insideFirst = b.clamp(first, 0, extent),
        insideEnd = b.clamp(end, insideFirst, extent);
  indices[op.getAxis()] = Fragment::ofScalar(insideFirst);
  Access access = locate(b, op.getView(), indices);
  Value length = b.select(access.isValid.values[0],
                          b.narrow(b.sub(insideEnd, insideFirst)), 0);
  Value seesZero = b.ori(b.eq(length, 0),
                         b.ne(b.widen(length), b.getScalar(op.getLength())));

  // In a classifier each lane has its own block. Elsewhere the lanes share one
  // request.
  bool isShared = !isa<attn::FindRunOp>(op->getParentOp());
  Value address = access.addresses.values[0];
  Values bounds{b.i32(INT32_MAX), b.i32(INT32_MIN)};
  if (bytes > 1 || isShared || op.getAxis() + 1 < indices.size()) {
    bounds = widenBounds(
        b, bounds,
        {address, view.strides[op.getAxis()], length, bytes, isShared});
  } else {
    // Each load of each lane takes a cycle from shared memory, so flags are
    // read eight at a time.
    Value head = b.min(length, b.andi(b.sub(b.i32(0), b.narrow(address)), 7)),
          words = b.udiv(b.sub(length, head), 8),
          done = b.add(head, b.mul(words, 8));
    bounds = widenBounds(b, bounds, {address, b.i64(1), head, 1});
    bounds = widenBounds(
        b, bounds,
        {b.add(address, b.widen(head)), b.i64(8), words, 8, false, true});
    bounds = widenBounds(
        b, bounds,
        {b.add(address, b.widen(done)), b.i64(1), b.sub(length, done), 1});
  }
  if (isShared)
    bounds = {b.reduceLanes("min", bounds[0]), b.reduceLanes("max", bounds[1])};
  // A clamped bound stands for all that lies beyond it.
  auto widen = [&](Value bound, int64_t clamped, int64_t farthest) {
    Value wide = b.widenSigned(bound);
    return bytes == 8 ? b.select(b.ne(bound, clamped), wide, farthest) : wide;
  };
  b.set(op.getLow(), widen(b.select(seesZero, b.min(bounds[0], 0), bounds[0]),
                           INT32_MIN, INT64_MIN));
  b.set(op.getHigh(), widen(b.select(seesZero, b.max(bounds[1], 0), bounds[1]),
                            INT32_MAX, INT64_MAX));
}

void hopper::addPlanning(LoweringTable &table) {
  table.add(lowerExpectFetch, lowerClaim, lowerWorkers, lowerRun, lowerSplit,
            lowerRetire, lowerFindOwner, lowerFindRun, lowerBounds);
}
