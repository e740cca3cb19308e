//===- Relay.cpp - Transposes or widens 8-bit tiles in shared memory ------===//
//
// An 8-bit dot sums 32 columns, of which lane l of a quad must hold 4l to 4l +
// 3 in each half. Our layout has 2l, 2l + 1, 2l + 8 and 2l + 9 there. Rather
// than shuffle the left operand, the transpose puts the right one's rows in
// that order.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;

/// Dots starve loads from shared memory, and ptxas moves none above a store. So
/// each starts as many steps ahead as the registers allow.
static void stream(Emitter &b, int64_t steps,
                   function_ref<Values(int64_t)> load,
                   function_ref<void(int64_t, ValueRange)> store) {
  int64_t ahead = getHelperRegisters(b.kernel) < 40 ? 2 : 4;
  SmallVector<Values> loaded;
  for (int64_t step = 0; step < steps; ++step) {
    while (std::ssize(loaded) < std::min(step + ahead, steps))
      loaded.push_back(load(std::ssize(loaded)));
    store(step, loaded[step]);
  }
}

/// Moves 32 rows of 16 bytes at a time. ldmatrix transposes pairs of bytes, so
/// a lane gets two rows of two columns, which a byte permutation then parts.
static void transposeBytes(Emitter &b, RankedTensorType tile, Value from,
                           Value to) {
  SharedLayout source(tile), target(attn::getTransposedType(tile));
  // Half the rows of a matrix take the odd column first, or its eight rows
  // would fall on four banks.
  Value takesOddFirst = b.ge(b.lane, 16);
  Value selector = b.pin(b.select(takesOddFirst, b.i32(0x7531), 0x6420));
  Value selectors[] = {selector, b.xori(selector, 0x1111)};
  Value ownRow = b.add(b.mul(b.urem(b.lane, 8), 2),
                       b.urem(b.xori(b.udiv(b.lane, 8), b.udiv(b.lane, 4)), 2));
  // Pinned, or LLVM keeps each term of these in a register of its own.
  Value ownCol = b.mul(b.warp, 16);
  from = b.pin(b.swizzle(from, b.lane, ownCol));
  to = b.pin(b.swizzle(to, b.add(ownCol, ownRow), b.andi(b.lane, 16)));
  int64_t pieces = source.rows / 32, strips = target.rows / 16;
  auto getCol = [&](int64_t step) { return step / pieces * 16 * kCopierWarps; };
  auto getRow = [&](int64_t step) { return step % pieces * 32; };
  auto load = [&](int64_t step) {
    return b.loadMatrices(b.add(b.moveRight(source, from, getCol(step)),
                                getRow(step) * kPanelBytes),
                          /*transposes=*/true);
  };
  auto store = [&](int64_t step, ValueRange words) {
    Values parted;
    for (int matrix = 0; matrix < 4; ++matrix)
      parted.push_back(b.intrinsic(
          "llvm.nvvm.prmt", b.getI32Type(),
          {words[matrix & 2], words[matrix | 1], selectors[matrix % 2]}));
    Value place = b.add(b.moveRight(target, to, getRow(step)),
                        getCol(step) * kPanelBytes);
    int64_t left = strips - getCol(step) / 16;
    if (left >= kCopierWarps)
      b.storeMatrices(parted, place);
    else
      b.when(b.lt(b.warp, left), [&] { b.storeMatrices(parted, place); });
  };
  stream(b, llvm::divideCeilSigned(strips, kCopierWarps) * pieces, load, store);
}

/// Moves 8 rows of 64 bytes at a time, with the warps on alternate rows.
static void widenBytes(Emitter &b, RankedTensorType tile, Type wide, Value from,
                       Value to) {
  static_assert(8 * kCopierWarps == 16, "rows are padded to multiples of 16");
  SharedLayout source(tile);
  int64_t pieces = llvm::divideCeilSigned(getCols(tile), 64);
  Value row = b.add(b.mul(b.warp, 8), b.urem(b.lane, 8)),
        col = b.mul(b.udiv(b.lane, 8), 16);
  from = b.pin(b.swizzle(from, row, col));
  to = b.pin(b.swizzle(to, row, b.mul(col, 2)));
  auto locate = [&](Value origin, int64_t step, int64_t bytes, int64_t more) {
    return b.add(b.moveRight(source, origin, step % pieces * bytes + more),
                 step / pieces * 16 * kPanelBytes);
  };
  auto load = [&](int64_t step) {
    return b.loadSharedWords(locate(from, step, 64, 0));
  };
  auto store = [&](int64_t step, ValueRange words) {
    for (int64_t half : {0, 1}) {
      Values pairs;
      for (int64_t pair = 0; pair < 4; ++pair)
        pairs.push_back(b.widenPair(tile.getElementType(), wide,
                                    words[2 * half + pair / 2], pair % 2));
      b.storeSharedWords(pairs, locate(to, step, 128, 16 * half));
    }
  };
  stream(b, source.rows / 16 * pieces, load, store);
}

static void lowerRelay(Emitter &b, RelayOp op) {
  auto ring = op.getRing().getDefiningOp<RingOp>();
  Place from = b.shared.advance(ring.getSource()), to = b.shared.advance(ring);
  from.waitUntilFull();
  to.waitUntilEmpty();
  RankedTensorType tile = ring.getSource().getType().getTile();
  if (ring.isTransposing())
    transposeBytes(b, tile, from.getBuffer(), to.getBuffer());
  else
    widenBytes(b, tile, ring.getType().getTile().getElementType(),
               from.getBuffer(), to.getBuffer());
  // One fence serves both: TMA will overwrite what was read, and a dot will
  // read what was written.
  b.fenceAsyncProxy();
  b.syncWarp();
  from.markEmpty();
  to.markFull();
}

void hopper::addRelay(LoweringTable &table) { table.add(lowerRelay); }
