//===- WarpMma.cpp - Dots that each warp does by itself -------------------===//
//
// The sums of mma.sync lie as those of wgmma do, and so does its left operand.
// ldmatrix brings 16 x 16 elements of a slot at a time, and the swizzle keeps
// it free of bank conflicts.
//
//===----------------------------------------------------------------------===//

#include "Operands.h"

#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;

/// The row and the byte that this lane gives ldmatrix. Of its four matrices,
/// the second lies below the first, or else beside it.
static std::pair<Value, Value> placeLane(Emitter &b, bool secondIsBelow) {
  if (secondIsBelow)
    return {b.urem(b.lane, 16), b.andi(b.lane, 16)};
  return {b.add(b.urem(b.lane, 8), b.mul(b.udiv(b.lane, 16), 8)),
          b.mul(b.andi(b.lane, 8), 2)};
}

/// The four registers for one step, and 16 rows of M or N from `first` on.
/// `own` is this lane's offset for the first step and row.
static Values loadOperand(Emitter &b, const SlotOperand &operand, Value own,
                          int64_t first, int64_t step) {
  int64_t row = operand.runsAlongK ? first : 16 * step,
          bytes = operand.runsAlongK ? 32 * step : 2 * first;
  return b.loadMatrices(
      b.add(b.moveRight(operand.layout, own, bytes), row * kPanelBytes),
      /*transposes=*/!operand.runsAlongK);
}

/// 16 x 8 sums.
static Values emitMma(Emitter &b, MmaOp op, ValueRange left, ValueRange right,
                      ValueRange sums) {
  Type element = op.getLeftTile().getElementType();
  return b.inlinePtx(
      llvm::formatv(
          "mma.sync.aligned.m16n8k{0}.row.col.f32.{1}.{2}.f32 "
          "{{$0,$1,$2,$3}, {{$4,$5,$6,$7}, {{$8,$9}, {{$10,$11,$12,$13};",
          getDepth(element), attn::getFloatName(element),
          attn::getFloatName(op.getRhs().getType().getTile().getElementType())),
      "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", sums.getTypes(),
      join(left, right, sums));
}

/// Adds the product to the groups of 8 columns from `first` up to `end`.
static void multiply(Emitter &b, MmaOp op, const Operands &operands,
                     int64_t first, int64_t end, Fragment &result) {
  auto locate = [&](const SlotOperand &operand, Value row, Value bytes) {
    // A share of the columns may start within a panel.
    return b.pin(b.xori(b.add(operand.base, b.mul(row, kPanelBytes)),
                        b.xori(bytes, b.mul(b.urem(row, 8), 16))));
  };
  Value ownLeft;
  if (operands.registers.empty()) {
    auto [row, bytes] = placeLane(b, operands.left.runsAlongK);
    Value rows = b.mul(b.urem(b.warp, 4), kWarpRows);
    ownLeft = operands.left.runsAlongK
                  ? locate(operands.left, b.add(row, rows), bytes)
                  : locate(operands.left, row, b.add(bytes, b.mul(rows, 2)));
  }
  auto [row, bytes] = placeLane(b, !operands.right.runsAlongK);
  Value ownRight = locate(operands.right, row, bytes);
  // The 8 rows after a consumer's share may lie beyond the slot.
  Value ownLast = operands.right.runsAlongK && end % 2 != 0
                      ? locate(operands.right, b.urem(row, 8), bytes)
                      : ownRight;

  int64_t steps = countSteps(op), slabs = result.rows / 2;
  for (int64_t step = 0; step < steps; ++step) {
    Values left;
    for (int64_t slab = 0; slab < slabs; ++slab)
      if (ownLeft)
        left.append(loadOperand(b, operands.left, ownLeft,
                                slab * b.holding.slabRows, step));
      else
        llvm::append_range(
            left,
            ArrayRef(operands.registers).slice(4 * (slab * steps + step), 4));
    Values right;
    for (int64_t group = first; group < end; ++group) {
      if (group % 2 == 0)
        right =
            loadOperand(b, operands.right,
                        group + 1 == end ? ownLast : ownRight, 8 * group, step);
      for (int64_t slab = 0; slab < slabs; ++slab) {
        Value *upper = &result.values[2 * slab * result.cols + 2 * group],
              *lower = upper + result.cols;
        Values sums = emitMma(b, op, ArrayRef(left).slice(4 * slab, 4),
                              ArrayRef(right).slice(group % 2 * 2, 2),
                              {upper[0], upper[1], lower[0], lower[1]});
        std::copy_n(sums.begin(), 2, upper);
        std::copy_n(sums.begin() + 2, 2, lower);
      }
    }
  }
}

void hopper::lowerWarpMma(Emitter &b, MmaOp op) {
  Fragment result = makeProduct(b);
  llvm::fill(result.values, b.f32(0));
  if (op.getEarlier())
    result = b.get(op.getEarlier());
  else if (op.getAcc() && !op.addsAfterwards())
    result =
        b.generate(result.element, result.rows, result.cols,
                   [&, sums = b.get(op.getAcc())](int64_t row, int64_t col) {
                     return b.at(sums, row, col);
                   });
  auto compute = [&] {
    auto asItIs = [](Value value) { return value; };
    Operands operands =
        findOperands(b, op, getLeftRegisters(b, op, asItIs), asItIs);
    // 8-bit tensor cores would lose a long sum's new terms, so some columns at
    // a time start from zero.
    int64_t groups = result.cols / 2,
            width = op.addsAfterwards() ? kMaxPartialCols / 16 : groups;
    for (int64_t first = 0; first < groups; first += width) {
      int64_t end = std::min(first + width, groups);
      multiply(b, op, operands, first, end, result);
      for (int64_t row = 0; row < result.rows && op.addsAfterwards(); ++row)
        for (int64_t col = 2 * first; col < 2 * end; ++col) {
          Value &sum = result.values[row * result.cols + col];
          sum = addAccumulator(b, op, sum, row, col);
        }
    }
    return result.values;
  };
  // Of a short tile, some warps hold only padding. A lone row is held by all.
  int64_t rows = getRows(op.getType().getTile());
  Values before = result.values;
  result.values = rows > 1 && rows <= b.holding.slabRows - kWarpRows
                      ? b.when(b.lt(b.getFirstRow(), rows), before, compute)
                      : compute();
  b.set(op, result);
}
