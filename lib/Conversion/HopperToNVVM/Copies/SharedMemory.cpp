//===- SharedMemory.cpp - Moves tiles between registers and slots ---------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;
using attn::getRows;

/// Whether a warp can move this tile's rows as whole 8 x 8 matrices, four at a
/// time.
static bool isMadeOfMatrices(RankedTensorType type) {
  return getPacking(type.getElementType()) == 2 && getRows(type) % 16 == 0 &&
         getCols(type) % 16 == 0;
}

namespace {
struct SharedMemoryLowering : Lowering {
  Value getShare(Value buffer, const SharedLayout &layout);
  void writeMatrices(Value value, Value buffer, int64_t slab);
  void writeElements(Value value, Value buffer, int64_t row);
  void lower(PublishOp op);
  Value getRowToRead(Type type, int64_t ownRow);
  Fragment readElements(ReadOp op);
  Fragment readMatricesTransposed(ReadOp op);
  Fragment readPairs(ReadOp op);
  void lower(ReadOp op);
  void lower(PickOp op);
};
} // namespace

/// Where this consumer's share of the columns starts.
Value SharedMemoryLowering::getShare(Value buffer, const SharedLayout &layout) {
  return b.add(buffer, b.mul(b.udiv(b.getFirstCol(), layout.panelCols),
                             layout.getPanelBytes()));
}

void SharedMemoryLowering::writeMatrices(Value value, Value buffer,
                                         int64_t slab) {
  SharedLayout layout(value.getType());
  Fragment tile = get(value);
  Value row = b.add(b.mul(b.getRowWarp(), kWarpRows),
                    b.add(b.urem(b.lane, 16), slab * b.holding.slabRows));
  Value own = b.pin(
      b.add(buffer, shared.getSwizzledOffset(0, row, b.andi(b.lane, 16))));
  for (int64_t pair = 0; pair < b.holding.ownCols / 2; pair += 2) {
    auto matrices = llvm::map_to_vector(llvm::seq<int64_t>(4), [&](int64_t i) {
      return b.registerAt(tile, 2 * slab + i % 2, pair + i / 2);
    });
    b.storeMatrices(matrices, shared.moveRight(layout, own, 16 * pair));
  }
}

/// A dot reads 16 rows or columns at a time, so the padding is written too,
/// with zeros.
void SharedMemoryLowering::writeElements(Value value, Value buffer,
                                         int64_t row) {
  auto type = cast<RankedTensorType>(value.getType());
  SharedLayout layout(type);
  Fragment tile = get(value);
  bool isPaired = getPacking(tile.element) == 2;
  Value isRealRow = getRows(type) == layout.rows
                        ? b.i1(true)
                        : b.lt(b.getRow(row), getRows(type));
  auto isReal = [&](int64_t ownCol) {
    return ownCol / 2 < getCols(type) / 8
               ? isRealRow
               : b.andi(isRealRow, b.lt(b.getCol(ownCol), getCols(type)));
  };
  for (int64_t col = 0; col < 4 * llvm::divideCeilSigned(b.holding.cols, 16);
       col += isPaired ? 2 : 1) {
    int64_t held = std::min(col, tile.cols - 1);
    Value bits =
        isPaired ? b.registerAt(tile, row, held / 2)
        : tile.isPacked()
            ? b.emit<arith::TruncIOp>(b.getI8Type(), b.bitsAt(tile, row, held))
            : b.at(tile, row, held);
    if (isPaired)
      bits = b.andi(bits, b.select(isReal(col + 1), b.i32(-1),
                                   b.select(isReal(col), b.i32(0xFFFF), 0)));
    else if (tile.element.isInteger(1))
      bits = b.emit<arith::ExtUIOp>(b.getI8Type(), bits);
    Value colBytes = b.mul(b.getCol(col), layout.elementBytes);
    b.storeShared(
        bits, b.add(buffer, shared.getSwizzledOffset(layout.getPanelBytes(),
                                                     b.getRow(row), colBytes)));
  }
}

void SharedMemoryLowering::lower(PublishOp op) {
  RankedTensorType type = op.getTile().getType();
  SharedLayout layout(type);
  const Channel &ring = shared.getRing(op.getRing());
  bool readsItToo = llvm::any_of(op.getRing().getUsers(), [&](Operation *user) {
    return isa<ConsumeOp>(user) &&
           op->getParentOfType<RoleOp>()->isAncestor(user);
  });
  Place place = readsItToo ? shared.peek(ring) : shared.advance(ring);
  shared.waitUntilEmpty(ring, place);
  // Other warps may still be reading another ring's tile there.
  if (op.getRing().getDefiningOp<RingOp>().getOverlaid())
    meetConsumers(b);
  Value buffer = getShare(shared.getBuffer(ring, place.index), layout);
  for (int64_t slab = 0; slab < (b.holding.ownRows + 1) / 2; ++slab) {
    Value hasRows = (slab + 1) * b.holding.slabRows <= layout.rows
                        ? b.i1(true)
                        : b.lt(b.mul(b.getRowWarp(), kWarpRows),
                               layout.rows - slab * b.holding.slabRows);
    b.when(b.andi(hasRows, b.isFirstHolder()), [&] {
      if (isMadeOfMatrices(type))
        return writeMatrices(op.getTile(), buffer, slab);
      for (int64_t row : {2 * slab, 2 * slab + 1})
        writeElements(op.getTile(), buffer, row);
    });
  }
  b.fenceAsyncProxy();
  b.syncWarp();
  b.arrive(shared.getFullBarrier(ring, place.index), /*meets=*/false);
}

/// Turns pairs of bytes into a mask of bits, four at a time.
static Fragment packTruths(FragmentBuilder &b, const Fragment &pairs) {
  Fragment mask = b.makeBits(pairs.rows, pairs.cols);
  for (int64_t row = 0; row < pairs.rows; ++row)
    for (int64_t col = 0; col < pairs.cols; col += 4) {
      const Value *pair = &pairs.values[(row * pairs.cols + col) / 2];
      Value bytes = col + 2 < pairs.cols
                        ? b.ori(pair[0], b.mul(pair[1], 0x10000))
                        : pair[0];
      // The top bit of each byte that is not zero. The product gathers them.
      Value tops =
          b.andi(b.ori(b.add(b.andi(bytes, 0x7F7F7F7F), 0x7F7F7F7F), bytes),
                 0x80808080);
      Value bits =
          b.mul(b.shr(b.mul(tops, 0x00204081), 28), int64_t{1} << col % 32);
      mask.values.push_back(
          col % 32 == 0 ? bits : b.ori(mask.values.pop_back_val(), bits));
    }
  // Or LLVM would test the bytes one by one after all.
  for (Value &word : mask.values)
    word = b.pin(word);
  return mask;
}

/// Threads that hold padding read the last row.
Value SharedMemoryLowering::getRowToRead(Type type, int64_t ownRow) {
  return getRows(type) % b.holding.slabRows == 0
             ? b.getRow(ownRow)
             : b.min(b.getRow(ownRow), getRows(type) - 1);
}

static Value toElement(FragmentBuilder &b, Type element, Value bits) {
  if (getPacking(element) > 1)
    return b.unpack(element, b.toWord(bits), 0);
  return element.isInteger(1) ? b.ne(bits, 0) : b.bitcast(element, bits);
}

Fragment SharedMemoryLowering::readElements(ReadOp op) {
  RankedTensorType type = op.getType();
  SharedLayout layout(op.getSlot().getType());
  Value buffer = getSlotOffset(op.getSlot());
  auto read = [&](int64_t ownRow, int64_t ownCol) {
    Value row = getRowToRead(type, ownRow),
          col = getCols(type) == 1 ? b.i32(0)
                                   : b.add(b.getCol(ownCol), b.getFirstCol());
    if (op.getTranspose())
      std::swap(row, col);
    Value offset = shared.getSwizzledOffset(layout.getPanelBytes(), row,
                                            b.mul(col, layout.elementBytes));
    return b.loadShared(b.getIntegerType(8 * layout.elementBytes),
                        b.add(buffer, offset));
  };
  Fragment tile = b.makeEmpty(type);
  int64_t packing = getPacking(tile.element);
  if (packing == 1)
    return b.generate(type, [&](int64_t row, int64_t col) {
      return toElement(b, tile.element, read(row, col));
    });
  // Narrow floats go into their registers as they are.
  for (int64_t row = 0; row < tile.rows; ++row)
    for (int64_t col = 0; col < tile.cols; col += packing) {
      Value &word = tile.values.emplace_back(b.i32(0));
      for (int64_t i = 0; i < packing; ++i) {
        Value bits = b.toWord(read(row, std::min(col + i, tile.cols - 1)));
        word = b.ori(word, b.mul(bits, int64_t{1} << 32 / packing * i));
      }
    }
  return tile;
}

Fragment SharedMemoryLowering::readMatricesTransposed(ReadOp op) {
  RankedTensorType type = op.getType();
  SharedLayout layout(op.getSlot().getType());
  Fragment tile = b.makeEmpty(type);
  int64_t pairs = tile.cols / 2;
  tile.values.resize(tile.rows * pairs);
  Value row = b.add(b.add(b.urem(b.lane, 8), b.mul(b.udiv(b.lane, 16), 8)),
                    b.getFirstCol());
  for (int64_t slab = 0; slab < tile.rows / 2; ++slab) {
    Value first = b.min(
        b.add(b.mul(b.getRowWarp(), kWarpRows), slab * b.holding.slabRows),
        getRows(type) - kWarpRows);
    Value own = b.pin(b.add(
        getSlotOffset(op.getSlot()),
        shared.getSwizzledOffset(layout.getPanelBytes(), row,
                                 b.mul(b.add(first, b.andi(b.lane, 8)), 2))));
    for (int64_t pair = 0; pair < pairs; pair += 2)
      for (auto [i, matrix] : llvm::enumerate(
               b.loadMatricesTransposed(b.add(own, 8 * pair * kPanelBytes))))
        tile.values[(2 * slab + i % 2) * pairs + pair + i / 2] = matrix;
  }
  return tile;
}

/// A thread's two neighbouring columns come in one load.
Fragment SharedMemoryLowering::readPairs(ReadOp op) {
  RankedTensorType type = op.getType();
  Type element = type.getElementType();
  SharedLayout layout(op.getSlot().getType());
  Value buffer = getShare(getSlotOffset(op.getSlot()), layout);
  Fragment tile = b.makeEmpty(type);
  auto origins = llvm::map_to_vector(llvm::seq(tile.rows), [&](int64_t row) {
    return b.pin(b.add(buffer, shared.getSwizzledOffset(
                                   0, getRowToRead(type, row),
                                   b.mul(b.getCol(0), layout.elementBytes))));
  });
  for (int64_t row = 0; row < tile.rows; ++row)
    for (int64_t col = 0; col < tile.cols; col += 2) {
      Value pair = b.loadShared(
          b.getIntegerType(16 * layout.elementBytes),
          shared.moveRight(layout, origins[row],
                           getColumnOffset(col) * layout.elementBytes));
      if (element.isInteger(1)) {
        tile.values.push_back(b.toWord(pair));
        continue;
      }
      if (attn::isEightBit(element)) {
        pair = b.toWord(pair);
        if (col % 4 != 0)
          pair = b.ori(tile.values.pop_back_val(), b.mul(pair, 0x10000));
      }
      if (tile.isPacked())
        tile.values.push_back(pair);
      for (int64_t i = 0; i < 2 && !tile.isPacked(); ++i)
        tile.values.push_back(toElement(
            b, element,
            b.emit<arith::TruncIOp>(b.getIntegerType(8 * layout.elementBytes),
                                    b.shr(pair, i * 8 * layout.elementBytes))));
    }
  return element.isInteger(1) ? packTruths(b, tile) : tile;
}

void SharedMemoryLowering::lower(ReadOp op) {
  RankedTensorType type = op.getType();
  if (op.getTranspose())
    return set(op, isMadeOfMatrices(type) ? readMatricesTransposed(op)
                                          : readElements(op));
  set(op, getCols(type) == 1 || type.getElementTypeBitWidth() > 32
              ? readElements(op)
              : readPairs(op));
}

void SharedMemoryLowering::lower(PickOp op) {
  RankedTensorType type = op.getType(),
                   source = op.getSlot().getType().getTile();
  SharedLayout layout(source);
  Fragment index = get(op.getIndex());
  llvm::ConstantRange range = lowered.ranges.get(op.getIndex());
  bool isInside = range.getUnsignedMax().ult(getCols(source));
  Type bits = b.getIntegerType(8 * layout.elementBytes);
  set(op, b.generate(type, [&](int64_t row, int64_t col) {
    Value chosen = b.at(index, row, col);
    chosen = range.getMinSignedBits() <= 32 ? b.narrow(chosen) : chosen;
    // Even then, positions that do not exist may point anywhere.
    Value safe = b.emit<arith::MinUIOp>(
        chosen, b.integer(chosen.getType(), getCols(source) - 1));
    Value offset = shared.getSwizzledOffset(
        layout.getPanelBytes(), getRowToRead(type, row),
        b.mul(safe.getType().isInteger(64) ? b.narrow(safe) : safe,
              layout.elementBytes));
    Value element =
        b.loadShared(bits, b.add(getSlotOffset(op.getSlot()), offset));
    return toElement(b, type.getElementType(),
                     isInside ? element
                              : b.select(b.eq(safe, chosen), element, 0));
  }));
}

bool hopper::lowerSharedMemory(const Lowering &lowering, Operation *op) {
  return lowerAs<SharedMemoryLowering, PublishOp, ReadOp, PickOp>(lowering, op);
}
