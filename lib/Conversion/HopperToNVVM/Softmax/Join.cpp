//===- Join.cpp - Merges the parts of a split loop ------------------------===//
//
// Each warp merges its own 16 rows, and none ever waits. It writes its
// registers to the workspace and counts itself in. The last of a group of
// neighbours reads them all back, and goes on as one part of the next level.
//
// The kernel ends with this, so what counts is the number of trips to memory.
// With few rows, the lanes that hold padding therefore read other parts.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::join;

/// The parts that a lane reads. A further level costs as much as a dozen more.
constexpr int64_t kPartsInLane = 24;

namespace {
/// One own row of every value. A softmax is its reference and its sum.
using Row = SmallVector<Values>;

class Merger {
public:
  Merger(FragmentBuilder &b, attn::JoinOp op, Value origin, ValueRange strides,
         Value rows)
      : b(b), op(op), origin(origin), strides(strides), rows(rows) {}

  void write(ValueRange registers, Value record);
  /// Merges `count` records that lie `stride` apart, `batch` loads at a time.
  Values read(Values registers, Value record, Value stride, Value count,
              int64_t batch);
  /// How many parts a level merges.
  Value getFanIn() { return b.mul(spread(0).teams, kPartsInLane); }

private:
  /// An own row's eight quads form teams, each with a quad for each real row.
  struct Spread {
    Value teams, teamLanes, team, row;
  };
  Spread spread(int64_t row);
  int64_t getOwnRows() const { return b.holding.ownRows; }
  /// Where each value's part of an own row lies among the registers.
  SmallVector<SmallVector<size_t>> getPositions(int64_t row) const;
  Value locate(Value record, Value row, unsigned value, size_t first);
  float getIdentity(unsigned value, size_t i);
  Row load(Value record, Value row, Value isReal);
  Row unflatten(ValueRange registers);
  Values merge(ArrayRef<Row> parts);

  FragmentBuilder &b;
  mutable attn::JoinOp op;
  Value origin;
  Values strides;
  Value rows;
};
} // namespace

SmallVector<SmallVector<size_t>> Merger::getPositions(int64_t row) const {
  SmallVector<SmallVector<size_t>> positions;
  size_t base = 0, ownRows = getOwnRows();
  for (Type type : op.getValues().getTypes()) {
    if (isa<attn::SoftmaxType>(type)) {
      positions.push_back({base + row, base + ownRows + row});
      base += 2 * ownRows + 1;
      continue;
    }
    size_t cols = b.getOwnCols(type);
    positions.push_back(
        llvm::to_vector(llvm::seq(base + row * cols, base + (row + 1) * cols)));
    base += ownRows * cols;
  }
  return positions;
}

Merger::Spread Merger::spread(int64_t row) {
  Value quad = b.udiv(b.lane, 4), first = b.sub(b.getRow(row), quad),
        real = b.sub(rows, first);
  Value doublings = b.i32(0);
  for (int64_t i = 0; i < 3; ++i)
    doublings = b.select(b.gt(real, int64_t{1} << i), b.i32(i + 1), doublings);
  Value quads = b.emit<arith::ShLIOp>(b.i32(1), doublings);
  return {b.shr(b.i32(8), doublings), b.mul(quads, 4), b.shr(quad, doublings),
          b.add(first, b.andi(quad, b.sub(quads, 1)))};
}

/// The address of four of a value's registers, from `first` on.
Value Merger::locate(Value record, Value row, unsigned value, size_t first) {
  int64_t floats =
      attn::JoinOp::getRowFloats(op.getValues().take_front(value).getTypes()) +
      4 * static_cast<int64_t>(first);
  Value own = b.add(b.mul(b.widen(row), strides[1]),
                    b.widen(b.mul(b.urem(b.lane, 4), 16)));
  return b.add(b.add(b.add(origin, own), b.mul(b.widen(record), strides[0])),
               4 * floats);
}

float Merger::getIdentity(unsigned value, size_t i) {
  if (std::optional<unsigned> softmax = op.getSoftmaxOf(value))
    return softmax == value && i == 0 ? -INFINITY : 0;
  return attn::getIdentity(op.getCombiner(value));
}

void Merger::write(ValueRange registers, Value record) {
  for (int64_t row = 0; row < getOwnRows(); ++row)
    for (auto [value, positions] : llvm::enumerate(getPositions(row)))
      for (size_t first = 0; first < positions.size(); first += 4) {
        auto four =
            llvm::map_to_vector(llvm::seq(first, first + 4), [&](size_t i) {
              return registers[positions[std::min(i, positions.size() - 1)]];
            });
        b.storeGlobalFloats(four, locate(record, b.getRow(row), value, first),
                            b.lt(b.getRow(row), rows));
      }
}

/// Gives identities unless `isReal`.
Row Merger::load(Value record, Value row, Value isReal) {
  Row part;
  for (auto [value, own] : llvm::enumerate(getPositions(0))) {
    Values &loaded = part.emplace_back();
    while (loaded.size() < own.size())
      loaded.append(b.loadGlobalFloats(
          locate(record, row, value, loaded.size()), isReal));
    loaded.resize(own.size());
    for (auto [at, real] : llvm::enumerate(loaded))
      if (float identity = getIdentity(value, at); identity != 0)
        real = b.select(isReal, real, b.f32(identity));
  }
  return part;
}

Row Merger::unflatten(ValueRange registers) {
  Row part;
  for (ArrayRef<size_t> own : getPositions(0))
    part.push_back(attn::takeFront(registers, std::ssize(own)));
  return part;
}

Values Merger::merge(ArrayRef<Row> parts) {
  Row merged = parts[0];
  for (auto [value, registers] : llvm::enumerate(merged)) {
    std::optional<unsigned> softmax = op.getSoftmaxOf(value);
    if (!softmax) {
      for (const Row &part : parts.drop_front())
        for (auto [own, other] : llvm::zip(registers, part[value]))
          own = b.combine(op.getCombiner(value), own, other);
      continue;
    }
    Value top = parts[0][*softmax][0];
    for (const Row &part : parts.drop_front())
      top = b.emit<arith::MaxNumFOp>(top, part[*softmax][0]);
    for (auto [i, part] : llvm::enumerate(parts)) {
      Value reference = part[*softmax][0];
      Value factor = b.select(
          b.fcompare(arith::CmpFPredicate::OEQ, reference, top), b.f32(1),
          b.exp2(b.fmul(b.fsub(reference, top), b.f32(llvm::numbers::log2ef))));
      for (auto [own, other] : llvm::zip(registers, part[value]))
        own = i == 0 ? b.fmul(other, factor) : b.fma(other, factor, own);
    }
    if (softmax == value)
      registers[0] = top;
  }
  Values flat;
  for (const Values &own : merged)
    flat.append(own);
  return flat;
}

Values Merger::read(Values registers, Value record, Value stride, Value count,
                    int64_t batch) {
  for (int64_t row = 0; row < getOwnRows(); ++row) {
    SmallVector<SmallVector<size_t>> positions = getPositions(row);
    Values nothing;
    for (auto [value, own] : llvm::enumerate(positions))
      for (size_t i = 0; i < own.size(); ++i)
        nothing.push_back(b.f32(getIdentity(value, i)));
    // The registers of the later own rows are free until those are read.
    int64_t together = std::clamp<int64_t>(
        batch / std::ssize(nothing) + getOwnRows() - 1 - row, 1, 8);
    Spread own = spread(row);
    Value exists = b.lt(own.row, rows),
          wanted = b.select(b.any(exists), count, 0);
    // Each loop leads with how far it has come.
    Values merged = b.loop(
        join(b.i32(0), nothing),
        [&](ValueRange state) {
          return join(b.any(b.lt(state[0], wanted)), state);
        },
        [&](ValueRange state) {
          SmallVector<Row> parts{unflatten(state.drop_front())};
          Value done = state[0];
          for (int64_t i = 0; i < together;
               ++i, done = b.add(done, own.teams)) {
            Value member = b.add(done, own.team);
            parts.push_back(load(b.add(record, b.mul(member, stride)), own.row,
                                 b.andi(exists, b.lt(member, count))));
          }
          return join(done, merge(parts));
        });
    merged[0] = b.i32(1);
    merged = b.loop(
        merged,
        [&](ValueRange state) {
          return join(b.any(b.lt(state[0], b.min(own.teams, wanted))), state);
        },
        [&](ValueRange state) {
          Value partner = b.xori(b.lane, b.mul(state[0], own.teamLanes));
          Values theirs =
              llvm::map_to_vector<6>(state.drop_front(), [&](Value real) {
                return b.shuffle(real, partner);
              });
          return join(b.mul(state[0], 2), merge({unflatten(state.drop_front()),
                                                 unflatten(theirs)}));
        });
    const Value *next = merged.begin() + 1;
    for (ArrayRef<size_t> places : positions)
      for (size_t position : places)
        registers[position] = *next++;
  }
  return registers;
}

namespace {
struct JoinLowering : Lowering {
  void lower(attn::JoinOp op);
};
} // namespace

void JoinLowering::lower(attn::JoinOp op) {
  const View &view = abi.getView(op.getWorkspace());
  Value origin = view.address;
  if (b.holding.hasAllRows)
    origin =
        b.add(origin,
              b.mul(b.widen(b.getConsumer()),
                    4 * attn::JoinOp::getRowFloats(op.getValues().getTypes())));
  Value record = getScalar(op.getRecord()), part = getScalar(op.getPart()),
        parts = getScalar(op.getParts()), rows = getScalar(op.getRows());
  Merger merger(b, op, origin, view.strides, rows);

  // The shuffle tells ptxas that all lanes agree.
  Value fanIn = b.shuffle(merger.getFanIn(), b.i32(0));
  Values inits = flatten(op.getValues());
  int64_t spareRegisters =
      getConsumerRegisters(kernel) - std::ssize(inits) - 40;

  // The level's stride, whether this part is the last so far, and the values.
  // A warp with no rows merges nothing, but may have other rows to store.
  Value hasRows = b.lt(b.mul(b.getRowWarp(), kWarpRows), rows);
  Values results = b.loop(
      join(b.i32(1), b.ori(hasRows, b.eq(part, 0)), inits),
      [&](ValueRange state) {
        return join(b.andi(b.andi(state[1], hasRows), b.lt(state[0], parts)),
                    state);
      },
      [&](ValueRange state) {
        Value stride = state[0];
        Value span =
            b.narrow(b.min(b.mul(b.widen(stride), b.widen(fanIn)), INT32_MAX));
        Value first = b.sub(part, b.urem(part, span));
        Value count = b.min(
            b.add(b.udiv(b.sub(b.sub(parts, first), 1), stride), 1), fanIn);
        return join(span, b.when(b.gt(count, 1), state.drop_front(), [&] {
          Values registers = state.drop_front(2);
          merger.write(registers,
                       b.add(record, b.sub(part, b.urem(part, stride))));
          b.syncWarp();
          b.fenceRelease();
          // A record is the second of at most one group, on any level.
          Value word = b.add(b.mul(b.widen(b.add(b.add(record, first), stride)),
                                   4 * int64_t{schedule.consumers}),
                             b.widen(b.add(b.warp, 2)));
          Value counter = LLVM::GEPOp::create(
              b, abi.counters.getType(), b.getI32Type(), abi.counters, word);
          Value isLast = b.eq(b.add(b.increment(counter), 1), count);
          return join(isLast, b.when(isLast, registers, [&] {
            b.fenceAcquire();
            b.syncWarp();
            b.storeGlobal(b.i32(0),
                          LLVM::PtrToIntOp::create(b, b.getI64Type(), counter),
                          4, b.eq(b.lane, 0));
            return merger.read(registers, b.add(record, first), stride, count,
                               spareRegisters);
          }));
        }));
      });
  unflatten(op.getResults(), ValueRange(results).drop_front());
}

bool hopper::lowerJoin(const Lowering &lowering, Operation *op) {
  return lowerAs<JoinLowering, attn::JoinOp>(lowering, op);
}
