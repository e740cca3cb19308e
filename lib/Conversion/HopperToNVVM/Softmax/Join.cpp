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

/// The parts that a lane reads. A further level costs as much as a dozen more.
constexpr int64_t kPartsInLane = 24;

namespace {
/// Works on one own row at a time, as a list of registers with a field for each
/// value. A softmax's field is its reference and its sum.
class Merger {
public:
  Merger(Emitter &b, attn::JoinOp op);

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
  Value locate(Value record, Value row, unsigned value, size_t first);
  Values load(Value record, Value row, Value isReal);
  Values merge(ArrayRef<Values> parts);

  Emitter &b;
  attn::JoinOp op;
  Value origin, rows;
  SmallVector<llvm::iota_range<size_t>> fields;
  SmallVector<float> identities;
  /// For each own row, where its list lies among the registers of all values.
  SmallVector<SmallVector<size_t>> positions;
};
} // namespace

Merger::Merger(Emitter &b, attn::JoinOp op)
    : b(b), op(op), origin(b.abi.getView(op.getWorkspace()).address),
      rows(b.getScalar(op.getRows())), positions(b.holding.ownRows) {
  TypeRange types = op.getValues().getTypes();
  if (b.holding.hasAllRows)
    origin = b.add(origin, b.mul(b.widen(b.getConsumer()),
                                 4 * attn::JoinOp::getRowFloats(types)));
  size_t next = 0;
  for (auto [value, type] : llvm::enumerate(types)) {
    size_t first = identities.size();
    if (isa<attn::SoftmaxType>(type)) {
      identities.append({-INFINITY, 0});
      for (auto [row, own] : llvm::enumerate(positions))
        own.append({next + row, next + positions.size() + row});
      next += SoftmaxState::countRegisters(b.holding.ownRows);
    } else {
      int64_t cols = b.getOwnCols(type);
      identities.append(cols, op.getSoftmaxOf(value)
                                  ? 0
                                  : getIdentity(op.getCombiner(value)));
      for (SmallVector<size_t> &own : positions)
        for (int64_t col = 0; col < cols; ++col)
          own.push_back(next++);
    }
    fields.push_back(llvm::seq(first, identities.size()));
  }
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
  ValueRange strides = b.abi.getView(op.getWorkspace()).strides;
  int64_t floats =
      attn::JoinOp::getRowFloats(op.getValues().take_front(value).getTypes()) +
      4 * static_cast<int64_t>(first);
  Value own = b.add(b.mul(b.widen(row), strides[1]),
                    b.widen(b.mul(b.urem(b.lane, 4), 16)));
  return b.add(b.add(b.add(origin, own), b.mul(b.widen(record), strides[0])),
               4 * floats);
}

void Merger::write(ValueRange registers, Value record) {
  for (auto [row, own] : llvm::enumerate(positions))
    for (auto [value, field] : llvm::enumerate(fields))
      for (size_t first = 0; first < field.size(); first += 4) {
        Values four;
        for (size_t i = first; i < first + 4; ++i)
          four.push_back(
              registers[own[*field.begin() + std::min(i, field.size() - 1)]]);
        Value address = locate(record, b.getRow(row), value, first);
        b.inlinePtx("@$5 st.global.v4.f32 [$4], {$0, $1, $2, $3};",
                    "f,f,f,f,l,b", {},
                    join(four, address, b.lt(b.getRow(row), rows)));
      }
}

/// Sees what other SMs have written. Gives identities unless `isReal`.
Values Merger::load(Value record, Value row, Value isReal) {
  Values part;
  for (auto [value, field] : llvm::enumerate(fields)) {
    for (size_t first = 0; first < field.size(); first += 4)
      part.append(b.inlinePtx(
          "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; "
          "@$5 ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];",
          "=&f,=&f,=&f,=&f,l,b", SmallVector<Type>(4, b.getF32Type()),
          {locate(record, row, value, first), isReal}));
    part.resize(*field.begin() + field.size());
    for (size_t i : field)
      if (identities[i] != 0)
        part[i] = b.select(isReal, part[i], b.f32(identities[i]));
  }
  return part;
}

Values Merger::merge(ArrayRef<Values> parts) {
  Values merged = parts[0];
  for (auto [value, field] : llvm::enumerate(fields)) {
    std::optional<unsigned> softmax = op.getSoftmaxOf(value);
    if (!softmax) {
      for (const Values &part : parts.drop_front())
        for (size_t i : field)
          merged[i] = b.combine(op.getCombiner(value), merged[i], part[i]);
      continue;
    }
    size_t reference = *fields[*softmax].begin();
    Value top = parts[0][reference];
    for (const Values &part : parts.drop_front())
      top = b.emit<arith::MaxNumFOp>(top, part[reference]);
    for (auto [number, part] : llvm::enumerate(parts)) {
      Value factor = b.select(
          b.fcompare(arith::CmpFPredicate::OEQ, part[reference], top), b.f32(1),
          b.exp2(b.fmul(b.fsub(part[reference], top),
                        b.f32(llvm::numbers::log2ef))));
      for (size_t i : field)
        merged[i] = number == 0 ? b.fmul(part[i], factor)
                                : b.fma(part[i], factor, merged[i]);
    }
    if (softmax == value)
      merged[reference] = top;
  }
  return merged;
}

Values Merger::read(Values registers, Value record, Value stride, Value count,
                    int64_t batch) {
  auto nothing = llvm::map_to_vector(
      identities, [&](float identity) { return b.f32(identity); });
  for (int64_t row = 0; row < b.holding.ownRows; ++row) {
    // The registers of the later own rows are free until those are read.
    int64_t together = std::clamp<int64_t>(
        batch / std::ssize(nothing) + b.holding.ownRows - 1 - row, 1, 8);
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
          SmallVector<Values> parts{Values(state.drop_front())};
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
          return join(b.mul(state[0], 2), merge({state.drop_front(), theirs}));
        });
    for (auto [i, position] : llvm::enumerate(positions[row]))
      registers[position] = merged[i + 1];
  }
  return registers;
}

static void lowerJoin(Emitter &b, attn::JoinOp op) {
  Value record = b.getScalar(op.getRecord()), part = b.getScalar(op.getPart()),
        parts = b.getScalar(op.getParts()), rows = b.getScalar(op.getRows());
  Merger merger(b, op);

  // The shuffle tells ptxas that all lanes agree.
  Value fanIn = b.shuffle(merger.getFanIn(), b.i32(0));
  Values inits = b.flatten(op.getValues());
  int64_t spareRegisters =
      getConsumerRegisters(b.kernel) - std::ssize(inits) - 40;

  // The level's stride, whether this part is the last so far, and the values.
  // A warp with no rows merges nothing, but may have other rows to store.
  Value hasRows = b.lt(b.getFirstRow(), rows);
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
                                   4 * b.consumers),
                             b.widen(b.add(b.warp, 2)));
          Value counter =
              LLVM::GEPOp::create(b, b.abi.counters.getType(), b.getI32Type(),
                                  b.abi.counters, word);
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
  b.unflatten(op.getResults(), ValueRange(results).drop_front());
}

void hopper::addJoin(LoweringTable &table) { table.add(lowerJoin); }
