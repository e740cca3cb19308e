//===- SharedMemory.cpp - Moves tiles between registers and slots ---------===//

#include "KernelLowering.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;
using attn::getRows;

/// The named barrier at which all consumers meet.
constexpr int64_t kConsumersBarrier = 4;

Value KernelLowering::getSwizzledOffset(int64_t panelBytes, Value row,
                                        Value colBytes) {
  Value within =
      b.flip(b.urem(colBytes, kPanelBytes), b.mul(b.urem(row, 8), 16));
  return b.add(b.add(b.mul(row, kPanelBytes), within),
               b.mul(b.udiv(colBytes, kPanelBytes), panelBytes));
}

/// Moves a swizzled offset along its row. Deriving each offset from one that
/// changes keeps ptxas from holding them all in registers.
Value KernelLowering::moveRight(const SharedLayout &layout, Value offset,
                                int64_t bytes) {
  return b.add(b.flip(offset, bytes % kPanelBytes),
               bytes / kPanelBytes * layout.getPanelBytes());
}

void KernelLowering::lower(StageOp op) {
  RankedTensorType type = op.getTile().getType();
  SharedLayout layout(type);
  Fragment tile = get(op.getTile());
  int64_t threads = 128 * int64_t{schedule.consumers};
  bool isPaired = getPacking(tile.element) == 2;
  unflatten(op.getSlot(), b.i32(0));
  Value buffer = getSlotOffset(op.getSlot());

  b.syncThreads(b.i32(kConsumersBarrier), threads);
  // A dot reads 16 rows or columns at a time, so the padding is written too,
  // with zeros.
  for (int64_t row = 0; row < std::max<int64_t>(b.getRowSlots(type), 2); ++row)
    b.when(layout.rows % b.slabRows == 0 ? b.i1(true)
                                         : b.lt(b.getRow(row), layout.rows),
           [&] {
             Value isRealRow = getRows(type) == layout.rows
                                   ? b.i1(true)
                                   : b.lt(b.getRow(row), getRows(type));
             for (int64_t col = 0;
                  col < 4 * llvm::divideCeilSigned(getCols(type), 16);
                  col += isPaired ? 2 : 1) {
               auto isReal = [&](int64_t slot) {
                 return slot / 2 < getCols(type) / 8
                            ? isRealRow
                            : b.both(isRealRow,
                                     b.lt(b.getCol(slot), getCols(type)));
               };
               int64_t held = std::min(col, tile.cols - 1);
               Value value = isPaired ? b.registerAt(tile, row, held / 2)
                             : tile.isPacked()
                                 ? b.emit<arith::TruncIOp>(
                                       b.getI8Type(), b.bitsAt(tile, row, held))
                                 : b.at(tile, row, held);
               if (isPaired)
                 value = b.both(
                     value, b.select(isReal(col + 1), b.i32(-1),
                                     b.select(isReal(col), b.i32(0xFFFF), 0)));
               else if (tile.element.isInteger(1))
                 value = b.emit<arith::ExtUIOp>(b.getI8Type(), value);
               Value colBytes = b.mul(b.getCol(col), layout.elementBytes);
               b.storeShared(
                   value,
                   b.add(buffer, getSwizzledOffset(layout.getPanelBytes(),
                                                   b.getRow(row), colBytes)));
             }
           });
  b.fenceAsyncProxy();
  b.syncThreads(b.i32(kConsumersBarrier), threads);
}

/// Turns pairs of bytes into a mask of bits, four at a time.
static Fragment packTruths(ThreadBuilder &b, const Fragment &pairs) {
  Fragment mask{.form = Fragment::Bits,
                .element = pairs.element,
                .rows = pairs.rows,
                .cols = pairs.cols};
  for (int64_t row = 0; row < pairs.rows; ++row)
    for (int64_t col = 0; col < pairs.cols; col += 4) {
      const Value *pair = &pairs.values[(row * pairs.cols + col) / 2];
      Value bytes = col + 2 < pairs.cols
                        ? b.either(pair[0], b.mul(pair[1], 0x10000))
                        : pair[0];
      // The top bit of each byte that is not zero. The product gathers them.
      Value tops =
          b.both(b.either(b.add(b.both(bytes, 0x7F7F7F7F), 0x7F7F7F7F), bytes),
                 0x80808080);
      Value bits =
          b.mul(b.shr(b.mul(tops, 0x00204081), 28), int64_t{1} << col % 32);
      mask.values.push_back(
          col % 32 == 0 ? bits : b.either(mask.values.pop_back_val(), bits));
    }
  // Or LLVM would test the bytes one by one after all.
  for (Value &word : mask.values)
    word = b.pin(word);
  return mask;
}

void KernelLowering::lower(ReadOp op) {
  RankedTensorType type = op.getType();
  Type element = type.getElementType();
  SharedLayout layout(op.getSlot().getType().getTile());
  Value buffer = getSlotOffset(op.getSlot());
  auto getRow = [&](int64_t slot) {
    return getRows(type) % b.slabRows == 0
               ? b.getRow(slot)
               : b.min(b.getRow(slot), getRows(type) - 1);
  };
  auto toValue = [&](Value bits) {
    if (getPacking(element) > 1)
      return b.unpack(element, b.emit<arith::ExtUIOp>(b.getI32Type(), bits), 0);
    return element.isInteger(1) ? b.ne(bits, 0) : b.bitcast(element, bits);
  };
  Type bitsType = b.getIntegerType(8 * layout.elementBytes);

  if (op.getTranspose() || getCols(type) == 1 || layout.elementBytes > 4)
    return set(op, b.generate(type, [&](int64_t rowSlot, int64_t colSlot) {
      Value row = getRow(rowSlot),
            col = getCols(type) == 1 ? b.i32(0) : b.getCol(colSlot);
      if (op.getTranspose())
        std::swap(row, col);
      Value offset = getSwizzledOffset(layout.getPanelBytes(), row,
                                       b.mul(col, layout.elementBytes));
      return toValue(b.loadShared(bitsType, b.add(buffer, offset)));
    }));

  // A thread's two neighbouring columns come in one load.
  Fragment tile{.element = element,
                .rows = b.getRowSlots(type),
                .cols = b.getColSlots(type)};
  auto origins = llvm::map_to_vector(llvm::seq(tile.rows), [&](int64_t row) {
    return b.pin(b.add(
        buffer, getSwizzledOffset(0, getRow(row),
                                  b.mul(b.getCol(0), layout.elementBytes))));
  });
  for (int64_t row = 0; row < tile.rows; ++row)
    for (int64_t col = 0; col < tile.cols; col += 2) {
      Value pair =
          b.loadShared(b.getIntegerType(16 * layout.elementBytes),
                       moveRight(layout, origins[row],
                                 getColumnOffset(col) * layout.elementBytes));
      if (element.isInteger(1)) {
        tile.values.push_back(b.emit<arith::ExtUIOp>(b.getI32Type(), pair));
        continue;
      }
      if (attn::isEightBit(element)) {
        pair = b.emit<arith::ExtUIOp>(b.getI32Type(), pair);
        if (col % 4 != 0)
          pair = b.either(tile.values.pop_back_val(), b.mul(pair, 0x10000));
      }
      if (tile.isPacked())
        tile.values.push_back(pair);
      for (int64_t i = 0; i < 2 && !tile.isPacked(); ++i)
        tile.values.push_back(toValue(b.emit<arith::TruncIOp>(
            bitsType, b.shr(pair, i * 8 * layout.elementBytes))));
    }
  set(op, element.isInteger(1) ? packTruths(b, tile) : tile);
}
