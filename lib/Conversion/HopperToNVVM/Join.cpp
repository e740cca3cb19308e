//===- Join.cpp - Merges the parts of a split loop ------------------------===//
//
// Each warp merges its own 16 rows, and none ever waits. It writes its
// registers to the workspace and counts itself in. The last of up to 16
// neighbours reads them all back, and goes on as one part of the next level.
//
//===----------------------------------------------------------------------===//

#include "Lowering.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::join;

constexpr int64_t kFanIn = 16;

namespace {
/// One row slot of every value. A softmax is its reference and its sum.
using Row = SmallVector<Values>;

class Merger {
public:
  Merger(FragmentBuilder &b, attn::JoinOp op, Value origin, ValueRange strides,
         Value rows)
      : b(b), op(op), origin(origin), strides(strides), rows(rows) {}

  void write(ValueRange registers, Value slot);
  /// Merges `count` slots that lie `stride` apart, `batch` loads at a time.
  Values read(Values registers, Value slot, Value stride, Value count,
              int64_t batch);
  int64_t getRowSlots() const { return b.holding.rowSlots; }

private:
  /// Where each value's part of a row slot lies among the registers.
  SmallVector<SmallVector<size_t>> getPositions(int64_t row) const;
  Value locate(Value slot, int64_t row, unsigned value, size_t first);
  float getIdentity(unsigned value, size_t i);
  Row merge(ArrayRef<Row> parts);

  FragmentBuilder &b;
  mutable attn::JoinOp op;
  Value origin;
  Values strides;
  Value rows;
};
} // namespace

SmallVector<SmallVector<size_t>> Merger::getPositions(int64_t row) const {
  SmallVector<SmallVector<size_t>> positions;
  size_t base = 0, slots = getRowSlots();
  for (Type type : op.getValues().getTypes()) {
    if (isa<attn::SoftmaxType>(type)) {
      positions.push_back({base + row, base + slots + row});
      base += 2 * slots + 1;
      continue;
    }
    size_t cols = b.getColSlots(type);
    positions.push_back(
        llvm::to_vector(llvm::seq(base + row * cols, base + (row + 1) * cols)));
    base += slots * cols;
  }
  return positions;
}

/// The address of four of a value's registers, from `first` on.
Value Merger::locate(Value slot, int64_t row, unsigned value, size_t first) {
  int64_t floats =
      attn::JoinOp::getRowFloats(op.getValues().take_front(value).getTypes()) +
      4 * static_cast<int64_t>(first);
  Value own = b.add(b.mul(b.widen(b.getRow(row)), strides[1]),
                    b.widen(b.mul(b.urem(b.lane, 4), 16)));
  return b.add(b.add(b.add(origin, own), b.mul(b.widen(slot), strides[0])),
               4 * floats);
}

float Merger::getIdentity(unsigned value, size_t i) {
  if (std::optional<unsigned> softmax = op.getSoftmaxOf(value))
    return softmax == value && i == 0 ? -INFINITY : 0;
  return attn::getIdentity(op.getCombiner(value));
}

void Merger::write(ValueRange registers, Value slot) {
  for (int64_t row = 0; row < getRowSlots(); ++row)
    for (auto [value, positions] : llvm::enumerate(getPositions(row)))
      for (size_t first = 0; first < positions.size(); first += 4) {
        auto four =
            llvm::map_to_vector(llvm::seq(first, first + 4), [&](size_t i) {
              return registers[positions[std::min(i, positions.size() - 1)]];
            });
        b.storeGlobalFloats(four, locate(slot, row, value, first),
                            b.lt(b.getRow(row), rows));
      }
}

Row Merger::merge(ArrayRef<Row> parts) {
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
  return merged;
}

Values Merger::read(Values registers, Value slot, Value stride, Value count,
                    int64_t batch) {
  for (int64_t row = 0; row < getRowSlots(); ++row) {
    SmallVector<SmallVector<size_t>> positions = getPositions(row);
    Values nothing;
    for (auto [value, own] : llvm::enumerate(positions))
      for (size_t i = 0; i < own.size(); ++i)
        nothing.push_back(b.f32(getIdentity(value, i)));
    int64_t together = std::clamp<int64_t>(batch / std::ssize(nothing), 1, 8);
    Value exists = b.lt(b.getRow(row), rows);
    Value rounds = b.select(b.any(exists),
                            b.udiv(b.add(count, together - 1), together), 0);
    Values merged =
        b.repeat(b.i32(0), rounds, nothing, [&](Value round, ValueRange soFar) {
          SmallVector<Row> parts(1 + together, Row(positions.size()));
          for (auto [value, own] : llvm::enumerate(positions))
            parts[0][value] = std::exchange(soFar, soFar.drop_front(own.size()))
                                  .take_front(own.size());
          for (int64_t i = 0; i < together; ++i) {
            Value member = b.add(b.mul(round, together), i),
                  isReal = b.both(exists, b.lt(member, count));
            for (auto [value, own] : llvm::enumerate(positions)) {
              Values &loaded = parts[1 + i][value];
              while (loaded.size() < own.size())
                loaded.append(b.loadGlobalFloats(
                    locate(b.add(slot, b.mul(member, stride)), row, value,
                           loaded.size()),
                    isReal));
              loaded.resize(own.size());
              for (auto [at, real] : llvm::enumerate(loaded))
                if (float identity = getIdentity(value, at); identity != 0)
                  real = b.select(isReal, real, b.f32(identity));
            }
          }
          Values flat;
          for (const Values &own : merge(parts))
            flat.append(own);
          return flat;
        });
    const Value *next = merged.begin();
    for (ArrayRef<size_t> own : positions)
      for (size_t position : own)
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
  Value slot = getScalar(op.getSlot()), part = getScalar(op.getPart()),
        parts = getScalar(op.getParts()), rows = getScalar(op.getRows());
  Merger merger(b, op, origin, view.strides, rows);

  Values inits = flatten(op.getValues());
  int64_t spareRegisters =
      getConsumerRegisters(kernel) - std::ssize(inits) - 40;

  // The level's stride, whether this part is the last so far, and the values.
  // A warp with no rows merges nothing, but may have other rows to store.
  Value hasRows = b.lt(b.mul(b.getRowWarp(), kWarpRows), rows);
  Values results = b.loop(
      join(b.i32(1), b.either(hasRows, b.eq(part, 0)), inits),
      [&](ValueRange state) {
        return join(b.both(b.both(state[1], hasRows), b.lt(state[0], parts)),
                    state);
      },
      [&](ValueRange state) {
        Value stride = state[0];
        Value span = b.narrow(b.min(b.mul(b.widen(stride), kFanIn), INT32_MAX));
        Value first = b.sub(part, b.urem(part, span));
        Value count = b.min(
            b.add(b.udiv(b.sub(b.sub(parts, first), 1), stride), 1), kFanIn);
        return join(span, b.when(b.gt(count, 1), state.drop_front(), [&] {
          Values registers = state.drop_front(2);
          merger.write(registers,
                       b.add(slot, b.sub(part, b.urem(part, stride))));
          b.fenceDevice();
          b.syncWarp();
          // A slot is the second of at most one group, on any level.
          Value word = b.add(b.mul(b.widen(b.add(b.add(slot, first), stride)),
                                   4 * int64_t{schedule.consumers}),
                             b.widen(b.add(b.warp, 2)));
          Value counter = LLVM::GEPOp::create(
              b, abi.counters.getType(), b.getI32Type(), abi.counters, word);
          Value isLast = b.eq(b.add(b.increment(counter), 1), count);
          return join(isLast, b.when(isLast, registers, [&] {
            b.fenceDevice();
            b.syncWarp();
            b.storeGlobal(b.i32(0),
                          LLVM::PtrToIntOp::create(b, b.getI64Type(), counter),
                          4, b.eq(b.lane, 0));
            return merger.read(registers, b.add(slot, first), stride, count,
                               spareRegisters);
          }));
        }));
      });
  unflatten(op.getResults(), ValueRange(results).drop_front());
}

bool hopper::lowerJoin(const Lowering &lowering, Operation *op) {
  return lowerAs<JoinLowering, attn::JoinOp>(lowering, op);
}
