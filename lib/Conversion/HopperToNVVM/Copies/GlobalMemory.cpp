//===- GlobalMemory.cpp - Positions, and accesses by the threads ----------===//

#include "Addressing.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;
using attn::getRows;

namespace {
struct GlobalMemoryLowering : Addressing {
  void lower(attn::IotaOp op);
  void lower(attn::ExistsOp op);
  void lower(attn::RepeatsOp op) {
    set(op, b.eq(abi.getView(op.getView()).strides[op.getAxis()], 0));
  }
  void lower(attn::LoadOp op);
  void lower(attn::GatherOp op);
  Value isOwned(Type type, int64_t row, int64_t col);
  void addElements(Value tile, const Access &access, Value isAllowed);
  void storeElements(attn::StoreOp op);
  void storePairs(attn::StoreOp op);
  void lower(attn::StoreOp op);
  void lower(attn::ScatterOp op);
};
} // namespace

void GlobalMemoryLowering::lower(attn::IotaOp op) {
  auto range = op.getRange().getDefiningOp<attn::RangeOp>();
  set(op, b.iota(getScalar(range.getFirst()), op.getType(),
                 getCols(op.getType()) > 1));
}

void GlobalMemoryLowering::lower(attn::ExistsOp op) {
  auto range = op.getRange().getDefiningOp<attn::RangeOp>();
  set(op, getExists(range, b.iota(getScalar(range.getFirst()), op.getType(),
                                  getCols(op.getType()) > 1)));
}

void GlobalMemoryLowering::lower(attn::LoadOp op) {
  set(op, loadElements(op.getView(),
                       locate(op.getView(), op.getIndices(), op.getType()),
                       op.getType()));
}

void GlobalMemoryLowering::lower(attn::GatherOp op) {
  auto indices = llvm::map_to_vector<4>(op.getIndices(), [&](Value index) {
    // Without its sign, a negative index is outside the view all the same.
    return get(index).isLinear() || !lowered.ranges.fitsI32(index)
               ? get(index)
               : b.map(b.getI64Type(), get(index),
                       [&](ValueRange v) { return b.widen(b.narrow(v[0])); });
  });
  set(op,
      loadElements(op.getView(), locate(op.getView(), indices), op.getType()));
}

/// Leaves out the padding, and all but one of the threads that hold the same
/// element.
Value GlobalMemoryLowering::isOwned(Type type, int64_t row, int64_t col) {
  Value owned = b.isFirstHolder();
  if (getRows(type) % b.holding.slabRows != 0)
    owned = b.andi(owned, b.lt(b.getRow(row), getRows(type)));
  return col / 2 >= getCols(type) / 8
             ? b.andi(owned, b.lt(b.getCol(col), getCols(type)))
             : owned;
}

void GlobalMemoryLowering::addElements(Value tile, const Access &access,
                                       Value isAllowed) {
  Fragment value = get(tile);
  for (int64_t row = 0; row < b.holding.ownRows; ++row)
    for (int64_t col = 0; col < b.holding.ownCols; ++col) {
      Value real = b.at(value, row, col);
      Value isNeeded =
          b.andi(b.andi(isOwned(tile.getType(), row, col), isAllowed),
                 b.fcompare(arith::CmpFPredicate::UNE, real, b.f32(0)));
      b.addGlobal(real, b.at(access.addresses, row, col),
                  b.andi(isNeeded, b.at(access.isValid, row, col)));
    }
}

/// Whether a thread's two neighbouring columns always exist together.
static bool comesInPairs(attn::StoreOp op) {
  attn::ViewType view = op.getView().getType();
  auto cols = op.getIndices().back().getDefiningOp<attn::RangeOp>();
  Type type = op.getValue().getType();
  auto isEven = [](Value bound) {
    return !bound || attn::isMultipleOf(bound, 2);
  };
  return attn::isMatrix(type) && !op.getAdds() && !op.getSteps() && cols &&
         isa<FloatType>(view.getElementType()) && view.getElementBytes() > 1 &&
         getCols(type) % 2 == 0 &&
         view.getStaticExtent(view.getRank() - 1).value_or(1) % 2 == 0 &&
         isEven(cols.getFirst()) && isEven(cols.getStart()) &&
         isEven(cols.getStop());
}

void GlobalMemoryLowering::storePairs(attn::StoreOp op) {
  Type type = op.getValue().getType();
  Fragment value = get(op.getValue());
  Access access = locate(op.getView(), op.getIndices(), type);
  for (int64_t row = 0; row < b.holding.ownRows; ++row)
    for (int64_t col = 0; col < b.holding.ownCols; col += 2) {
      auto getBits = [&](int64_t ownCol) {
        return b.widen(b.bitcast(b.getI32Type(), b.at(value, row, ownCol)));
      };
      b.storeGlobal(
          value.isPacked()
              ? b.registerAt(value, row, col / 2)
              : b.ori(getBits(col), b.mul(getBits(col + 1), int64_t{1} << 32)),
          b.at(access.addresses, row, col), value.isPacked() ? 4 : 8,
          b.andi(isOwned(type, row, col), b.at(access.isValid, row, col)));
    }
}

void GlobalMemoryLowering::lower(attn::StoreOp op) {
  if (!comesInPairs(op))
    return storeElements(op);
  Value isAligned =
      isAlignedTo(op.getView(), 2 * op.getView().getType().getElementBytes());
  b.choose(
      b.unlikely(b.invert(isAligned)),
      [&] { return storeElements(op), Values(); },
      [&] { return storePairs(op), Values(); });
}

void GlobalMemoryLowering::storeElements(attn::StoreOp op) {
  Type type = op.getValue().getType();
  Fragment value = get(op.getValue());
  Access access = locate(op.getView(), op.getIndices(), type);
  if (op.getAdds())
    return addElements(op.getValue(), access, b.i1(true));
  unsigned bytes = op.getView().getType().getElementBytes();
  for (int64_t row = 0; row < b.holding.ownRows; ++row)
    for (int64_t col = 0; col < b.holding.ownCols; ++col) {
      Value owned = isOwned(type, row, col);
      if (op.getSteps())
        owned = b.andi(owned,
                       b.andi(b.eq(b.urem(b.getRow(row), op.getStep(0)), 0),
                              b.eq(b.urem(b.add(b.getCol(col), b.getFirstCol()),
                                          op.getStep(1)),
                                   0)));
      Value bits =
          value.isPacked() ? b.bitsAt(value, row, col) : b.at(value, row, col);
      if (value.element.isF32())
        bits = b.bitcast(b.getI32Type(), bits);
      else if (value.element.isInteger(1))
        bits = b.toWord(bits);
      else if (value.element.isInteger(64) && bytes < 8)
        bits = b.narrow(bits);
      b.storeGlobal(bits, b.at(access.addresses, row, col), bytes,
                    b.andi(owned, b.at(access.isValid, row, col)));
    }
}

void GlobalMemoryLowering::lower(attn::ScatterOp op) {
  auto indices = llvm::map_to_vector<4>(
      op.getIndices(), [&](Value index) { return get(index); });
  Access access = locate(op.getView(), indices);
  if (!op.getOrdered())
    return addElements(op.getValue(), access, b.i1(true));
  // One thread at a time. A barrier orders the additions of the threads that
  // meet at it.
  b.repeat(128 * b.consumers, [&](Value thread) {
    b.when(b.eq(b.warp, b.udiv(thread, 32)), [&] {
      addElements(op.getValue(), access, b.eq(b.lane, b.urem(thread, 32)));
    });
    meetConsumers(b);
  });
}

bool hopper::lowerGlobalMemory(const Lowering &lowering, Operation *op) {
  return lowerAs<GlobalMemoryLowering, attn::IotaOp, attn::ExistsOp,
                 attn::RepeatsOp, attn::LoadOp, attn::GatherOp, attn::StoreOp,
                 attn::ScatterOp>(lowering, op);
}
