//===- SharedMemory.cpp - Moves tiles between registers and slots ---------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// Whether a warp can move this tile's rows as whole 8 x 8 matrices, four at a
/// time.
static bool isMadeOfMatrices(RankedTensorType type) {
  return getPacking(type.getElementType()) == 2 && getRows(type) % 16 == 0 &&
         getCols(type) % 16 == 0;
}

/// Where this consumer's share of the columns starts.
static Value getShare(Emitter &b, Value buffer, const SharedLayout &layout) {
  return b.add(buffer, b.mul(b.udiv(b.getFirstCol(), layout.panelCols),
                             layout.getPanelBytes()));
}

static Value locateElement(Emitter &b, Value buffer, const SharedLayout &layout,
                           Value row, Value col) {
  return b.swizzle(buffer, row, b.mul(col, layout.elementBytes),
                   layout.getPanelBytes());
}

static void writeMatrices(Emitter &b, Value value, Value buffer, int64_t slab) {
  SharedLayout layout(value.getType());
  Fragment tile = b.get(value);
  if (!b.chip->hasTma) {
    Value own =
        b.pin(b.swizzle(buffer, b.getRow(2 * slab), b.mul(b.getCol(0), 2)));
    for (int64_t pair = 0; pair < b.holding.ownCols / 2; ++pair)
      for (int64_t row : {0, 1})
        b.storeShared(
            b.registerAt(tile, 2 * slab + row, pair),
            b.add(b.moveRight(layout, own, 16 * pair), 8 * row * kPanelBytes));
    return;
  }
  Value row = b.add(b.getFirstRow(),
                    b.add(b.urem(b.lane, 16), slab * b.holding.slabRows));
  Value own = b.pin(b.swizzle(buffer, row, b.andi(b.lane, 16)));
  for (int64_t pair = 0; pair < b.holding.ownCols / 2; pair += 2) {
    auto matrices = llvm::map_to_vector(llvm::seq<int64_t>(4), [&](int64_t i) {
      return b.registerAt(tile, 2 * slab + i % 2, pair + i / 2);
    });
    b.storeMatrices(matrices, b.moveRight(layout, own, 16 * pair));
  }
}

/// A dot reads 16 rows or columns at a time, so the padding is written too,
/// with zeros.
static void writeElements(Emitter &b, Value value, Value buffer, int64_t row) {
  auto type = cast<RankedTensorType>(value.getType());
  SharedLayout layout(type);
  Fragment tile = b.get(value);
  bool isPaired = getPacking(tile.element) == 2;
  Value isRealRow = getRows(type) == layout.rows
                        ? b.i1(true)
                        : b.lt(b.getRow(row), getRows(type));
  auto isReal = [&](int64_t ownCol) {
    return b.andi(isRealRow, b.isColBelow(ownCol, getCols(type)));
  };
  for (int64_t col = 0; col < 4 * llvm::divideCeilSigned(b.holding.cols, 16);
       col += isPaired ? 2 : 1) {
    int64_t held = std::min(col, tile.cols - 1);
    Value bits = isPaired          ? b.registerAt(tile, row, held / 2)
                 : tile.isPacked() ? b.truncate(b.bitsAt(tile, row, held), 1)
                                   : b.at(tile, row, held);
    if (isPaired)
      bits = b.andi(bits, b.select(isReal(col + 1), b.i32(-1),
                                   b.select(isReal(col), b.i32(0xFFFF), 0)));
    else if (tile.element.isInteger(1))
      bits = b.emit<arith::ExtUIOp>(b.getI8Type(), bits);
    Value colBytes = b.mul(b.getCol(col), layout.elementBytes);
    b.storeShared(bits, b.swizzle(buffer, b.getRow(row), colBytes,
                                  layout.getPanelBytes()));
  }
}

/// Where a thread keeps its registers from `first` on, in a ring of fragments.
static Value locateFragment(Emitter &b, Value buffer, size_t first) {
  Value thread = b.add(b.mul(b.warp, 32), b.lane);
  return b.add(b.add(buffer, b.mul(thread, 16)),
               static_cast<int64_t>(first) * 4 * 128);
}

/// Where each register of a fragment lies among a thread's words. Four that
/// mma.sync takes together stay together, or ptxas copies them for each dot.
static SmallVector<size_t> orderWords(Emitter &b, Type type) {
  Fragment tile = b.makeEmpty(type);
  size_t inRow = tile.getRegistersInRow(), unit = tile.isPacked() ? 1 : 2;
  return llvm::map_to_vector(llvm::seq(tile.rows * inRow), [&](size_t i) {
    return b.chip->hasWgmma || inRow % unit != 0
               ? i
               : (i % inRow / unit * tile.rows + i / inRow) * unit + i % unit;
  });
}

static void writeFragment(Emitter &b, Value tile, Value buffer) {
  Values registers = b.flatten(tile), words = registers;
  for (auto [place, value] :
       llvm::zip(orderWords(b, tile.getType()), registers))
    words[place] = b.bitcast(b.getI32Type(), value);
  words.resize(llvm::alignTo(words.size(), 4), b.i32(0));
  for (size_t i = 0; i < words.size(); i += 4)
    b.storeSharedWords(ArrayRef(words).slice(i, 4),
                       locateFragment(b, buffer, i));
}

static void readFragment(Emitter &b, ReadOp op) {
  Fragment tile = b.makeEmpty(op.getType());
  Value buffer = b.getPlace(op.getSlot()).getBuffer();
  Values words;
  while (std::ssize(words) < tile.rows * tile.getRegistersInRow())
    for (Value word :
         b.loadSharedWords(locateFragment(b, buffer, words.size())))
      words.push_back(tile.isPacked() ? word : b.bitcast(tile.element, word));
  b.unflatten(op.getTile(),
              llvm::map_to_vector(orderWords(b, op.getType()),
                                  [&](size_t place) { return words[place]; }));
}

static void lowerPublish(Emitter &b, PublishOp op) {
  RankedTensorType type = op.getTile().getType();
  SharedLayout layout(type);
  const Channel &ring = b.shared.getRing(op.getRing());
  bool readsItToo = llvm::any_of(op.getRing().getUsers(), [&](Operation *user) {
    return isa<ConsumeOp>(user) &&
           op->getParentOfType<RoleOp>()->isAncestor(user);
  });
  Place place = readsItToo ? b.shared.peek(ring) : b.shared.advance(ring);
  place.waitUntilEmpty();
  if (op.getRing().getDefiningOp<RingOp>().getFragments()) {
    writeFragment(b, op.getTile(), place.getBuffer());
    b.syncWarp();
    return place.markFull(/*meets=*/false);
  }
  // Other warps may still be reading another ring's tile there.
  if (op.getRing().getDefiningOp<RingOp>().getOverlaid())
    meetConsumers(b);
  Value buffer = getShare(b, place.getBuffer(), layout);
  for (int64_t slab = 0; slab < (b.holding.ownRows + 1) / 2; ++slab) {
    Value hasRows =
        (slab + 1) * b.holding.slabRows <= layout.rows
            ? b.i1(true)
            : b.lt(b.getFirstRow(), layout.rows - slab * b.holding.slabRows);
    b.when(b.andi(hasRows, b.isFirstHolder()), [&] {
      if (isMadeOfMatrices(type))
        return writeMatrices(b, op.getTile(), buffer, slab);
      for (int64_t row : {2 * slab, 2 * slab + 1})
        writeElements(b, op.getTile(), buffer, row);
    });
  }
  if (b.chip->hasWgmma)
    b.fenceAsyncProxy();
  b.syncWarp();
  place.markFull(/*meets=*/false);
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
  b.pinAll(mask.values);
  return mask;
}

/// Threads that hold padding read the last row.
static Value getRowToRead(Emitter &b, Type type, int64_t ownRow) {
  return getRows(type) % b.holding.slabRows == 0
             ? b.getRow(ownRow)
             : b.min(b.getRow(ownRow), getRows(type) - 1);
}

static Fragment readElements(Emitter &b, ReadOp op) {
  RankedTensorType type = op.getType();
  SharedLayout layout(op.getSlot().getType());
  Value buffer = b.getPlace(op.getSlot()).getBuffer();
  auto read = [&](int64_t ownRow, int64_t ownCol) {
    Value row = getRowToRead(b, type, ownRow),
          col = getCols(type) == 1 ? b.i32(0)
                                   : b.add(b.getCol(ownCol), b.getFirstCol());
    if (op.getTranspose())
      std::swap(row, col);
    return b.loadShared(b.getIntegerType(8 * layout.elementBytes),
                        locateElement(b, buffer, layout, row, col));
  };
  Fragment tile = b.makeEmpty(type);
  int64_t packing = getPacking(tile.element);
  if (packing == 1)
    return b.generate(type, [&](int64_t row, int64_t col) {
      return b.fromBits(tile.element, read(row, col));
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

static Fragment readMatricesTransposed(Emitter &b, ReadOp op) {
  RankedTensorType type = op.getType();
  SharedLayout layout(op.getSlot().getType());
  Fragment tile = b.makeEmpty(type);
  int64_t pairs = tile.cols / 2;
  tile.values.resize(tile.rows * pairs);
  Value row = b.add(b.add(b.urem(b.lane, 8), b.mul(b.udiv(b.lane, 16), 8)),
                    b.getFirstCol());
  for (int64_t slab = 0; slab < tile.rows / 2; ++slab) {
    Value first = b.min(b.add(b.getFirstRow(), slab * b.holding.slabRows),
                        getRows(type) - kWarpRows);
    Value own =
        b.pin(locateElement(b, b.getPlace(op.getSlot()).getBuffer(), layout,
                            row, b.add(first, b.andi(b.lane, 8))));
    for (int64_t pair = 0; pair < pairs; pair += 2)
      for (auto [i, matrix] : llvm::enumerate(b.loadMatrices(
               b.add(own, 8 * pair * kPanelBytes), /*transposes=*/true)))
        tile.values[(2 * slab + i % 2) * pairs + pair + i / 2] = matrix;
  }
  return tile;
}

/// A thread's two neighbouring columns come in one load.
static Fragment readPairs(Emitter &b, ReadOp op) {
  RankedTensorType type = op.getType();
  Type element = type.getElementType();
  SharedLayout layout(op.getSlot().getType());
  Value buffer = getShare(b, b.getPlace(op.getSlot()).getBuffer(), layout);
  Fragment tile = b.makeEmpty(type);
  auto origins = llvm::map_to_vector(llvm::seq(tile.rows), [&](int64_t row) {
    return b.pin(b.swizzle(buffer, getRowToRead(b, type, row),
                           b.mul(b.getCol(0), layout.elementBytes)));
  });
  for (int64_t row = 0; row < tile.rows; ++row)
    for (int64_t col = 0; col < tile.cols; col += 2) {
      Value pair =
          b.loadShared(b.getIntegerType(16 * layout.elementBytes),
                       b.moveRight(layout, origins[row],
                                   getColumnOffset(col) * layout.elementBytes));
      if (element.isInteger(1) || (attn::isEightBit(element) && col % 4 == 0))
        tile.values.push_back(b.toWord(pair));
      else if (attn::isEightBit(element))
        tile.values.back() =
            b.ori(tile.values.back(), b.mul(b.toWord(pair), 0x10000));
      else if (tile.isPacked())
        tile.values.push_back(pair);
      else
        for (int64_t shift : {int64_t{0}, 8 * layout.elementBytes})
          tile.values.push_back(b.fromBits(
              element, b.truncate(b.shr(pair, shift), layout.elementBytes)));
    }
  return element.isInteger(1) ? packTruths(b, tile) : tile;
}

static void lowerRead(Emitter &b, ReadOp op) {
  RankedTensorType type = op.getType();
  if (getRingOf(op.getSlot()).getFragments())
    return readFragment(b, op);
  if (op.getTranspose())
    return b.set(op, isMadeOfMatrices(type) ? readMatricesTransposed(b, op)
                                            : readElements(b, op));
  b.set(op, getCols(type) == 1 || type.getElementTypeBitWidth() > 32
                ? readElements(b, op)
                : readPairs(b, op));
}

static void lowerPick(Emitter &b, PickOp op) {
  RankedTensorType type = op.getType(),
                   source = op.getSlot().getType().getTile();
  SharedLayout layout(source);
  Fragment index = b.get(op.getIndex());
  llvm::ConstantRange range = b.ranges.get(op.getIndex());
  bool isInside = range.getUnsignedMax().ult(getCols(source));
  Type bits = b.getIntegerType(8 * layout.elementBytes);
  b.set(op, b.generate(type, [&](int64_t row, int64_t col) {
    Value chosen = b.at(index, row, col);
    chosen = range.getMinSignedBits() <= 32 ? b.narrow(chosen) : chosen;
    // Even then, positions that do not exist may point anywhere.
    Value safe = b.emit<arith::MinUIOp>(
        chosen, b.integer(chosen.getType(), getCols(source) - 1));
    Value element = b.loadShared(
        bits, locateElement(b, b.getPlace(op.getSlot()).getBuffer(), layout,
                            getRowToRead(b, type, row), b.truncate(safe, 4)));
    return b.fromBits(type.getElementType(),
                      isInside ? element
                               : b.select(b.eq(safe, chosen), element, 0));
  }));
}

void hopper::addSharedMemory(LoweringTable &table) {
  table.add(lowerPublish, lowerRead, lowerPick);
}
