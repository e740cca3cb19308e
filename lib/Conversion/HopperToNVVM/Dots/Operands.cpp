//===- Operands.cpp - Where a dot finds its operands ----------------------===//

#include "Operands.h"

using namespace mlir;
using namespace mlir::hopper;

Values hopper::getLeftRegisters(Emitter &b, MmaOp op,
                                function_ref<Value(Value)> keep) {
  Type type = op.getLhs().getType();
  if (isa<SlotType>(type))
    return {};
  Fragment tile = b.fillPadding(b.get(op.getLhs()), type, b.f32(0));
  int64_t depth = getDepth(tile.element);
  Values registers;
  for (int64_t slab = 0; slab < (b.getOwnRows(type) + 1) / 2; ++slab)
    for (int64_t i = 0; i < 2 * countSteps(op); ++i)
      for (int64_t row : {2 * slab, 2 * slab + 1}) {
        Value value = i * depth / 2 < getCols(type) ? b.registerAt(tile, row, i)
                                                    : b.i32(0);
        if (getCols(type) == 1)
          value = b.select(b.eq(b.getCol(0), 0), b.andi(value, 0xFFFF), 0);
        registers.push_back(keep(value));
      }
  return registers;
}

Operands hopper::findOperands(Emitter &b, MmaOp op, Values registers,
                              function_ref<Value(Value)> toBase) {
  SlotOperand left{SharedLayout(op.getLhs().getType()), !op.getTransposeLhs()},
      right{SharedLayout(op.getRhs().getType()), op.getTranspose()};
  auto panel = static_cast<int64_t>(op.getFirstCol().value_or(0)) / 64;
  Value offset = b.add(b.getPlace(op.getRhs()).getBuffer(),
                       panel * right.layout.getPanelBytes());
  if (b.holding.isByColumns)
    offset =
        b.add(offset, b.mul(b.getConsumer(), right.getOffset(b.holding.cols)));
  right.base = toBase(offset);
  if (!registers.empty())
    return {std::move(registers), left, right};

  // A consumer that holds only padding reads the last one's rows.
  int64_t groups = getRows(op.getLeftTile()) / kWarpgroupRows;
  Value group =
      op.getFirstRow()
          ? b.i32(static_cast<int64_t>(*op.getFirstRow()) / kWarpgroupRows)
          : b.udiv(b.getRowWarp(), 4);
  if (groups * kWarpgroupRows < b.holding.slabRows)
    group = b.min(group, groups - 1);
  left.base = toBase(b.add(b.getPlace(op.getLhs()).getBuffer(),
                           b.mul(group, left.getOffset(kWarpgroupRows))));
  return {{}, left, right};
}

Fragment hopper::makeProduct(Emitter &b) {
  Fragment result{.element = b.getF32Type(),
                  .rows = std::max<int64_t>(b.holding.ownRows, 2),
                  .cols = std::max<int64_t>(b.holding.ownCols, 2)};
  result.values.resize(result.rows * result.cols);
  return result;
}

Value hopper::addAccumulator(Emitter &b, MmaOp op, Value product, int64_t row,
                             int64_t col) {
  auto at = [&](Value tile) { return b.at(b.fragments.at(tile), row, col); };
  return op.getFactor() ? b.fma(at(op.getAcc()), at(op.getFactor()), product)
                        : b.fadd(at(op.getAcc()), product);
}

void hopper::setProduct(Emitter &b, AwaitOp op, const Fragment &product) {
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    return getCols(op.getType()) == 1
               ? b.shuffle(b.at(product, row, 0), b.andi(b.lane, 28))
               : b.at(product, row, col);
  }));
}
