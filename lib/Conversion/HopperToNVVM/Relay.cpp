//===- Relay.cpp - Transposes or widens 8-bit tiles in shared memory ------===//
//
// An 8-bit dot sums 32 columns, of which lane l of a quad must hold 4l to 4l +
// 3 in each half. Our layout has 2l, 2l + 1, 2l + 8 and 2l + 9 there. Rather
// than shuffle the left operand, the transpose puts the right one's rows in
// that order.
//
//===----------------------------------------------------------------------===//

#include "Lowering.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;

namespace {
struct RelayLowering : Lowering {
  void transposeBytes(RankedTensorType tile, Value from, Value to);
  void widenBytes(RankedTensorType tile, Type wide, Value from, Value to);
  void lower(RelayOp op);
};
} // namespace

/// Moves 32 rows of 16 bytes at a time. ldmatrix transposes pairs of bytes, so
/// a lane gets two rows of two columns, which a byte permutation then parts.
void RelayLowering::transposeBytes(RankedTensorType tile, Value from,
                                   Value to) {
  SharedLayout source(tile),
      target(cast<RankedTensorType>(attn::getTransposedType(tile)));
  // Half the rows of a matrix take the odd column first, or its eight rows
  // would fall on four banks.
  Value takesOddFirst = b.ge(b.lane, 16);
  Value selector = b.pin(b.select(takesOddFirst, b.i32(0x7531), 0x6420));
  Value selectors[] = {selector, b.flip(selector, 0x1111)};
  Value ownRow = b.add(b.mul(b.urem(b.lane, 8), 2),
                       b.urem(b.flip(b.udiv(b.lane, 8), b.udiv(b.lane, 4)), 2));
  // Pinned, or LLVM keeps each term of these in a register of its own.
  from = b.pin(b.add(from, shared.getSwizzledOffset(0, b.lane, b.i32(0))));
  to =
      b.pin(b.add(to, shared.getSwizzledOffset(0, ownRow, b.both(b.lane, 16))));
  constexpr int64_t kBatch = 64;
  Value rounds = b.udiv(
      b.sub(b.i32(target.rows / 16 + kCopierWarps - 1), b.warp), kCopierWarps);
  b.repeat(b.i32(0), rounds, {}, [&](Value round, ValueRange) {
    Value col = b.mul(b.add(b.mul(round, kCopierWarps), b.warp), 16);
    Value reads =
        b.add(b.flip(from, b.urem(col, kPanelBytes)),
              b.mul(b.udiv(col, kPanelBytes), source.getPanelBytes()));
    Value writes = b.pin(b.add(to, b.mul(col, kPanelBytes)));
    for (int64_t first = 0; first < source.rows; first += kBatch) {
      SmallVector<Values> loaded;
      for (int64_t row = first; row < std::min(first + kBatch, source.rows);
           row += 32)
        loaded.push_back(
            b.loadMatricesTransposed(b.add(reads, row * kPanelBytes)));
      for (auto [i, words] : llvm::enumerate(loaded)) {
        Values parted;
        for (int matrix = 0; matrix < 4; ++matrix)
          parted.push_back(b.intrinsic(
              "llvm.nvvm.prmt", b.getI32Type(),
              {words[matrix & 2], words[matrix | 1], selectors[matrix % 2]}));
        b.storeMatrices(parted,
                        shared.moveRight(target, writes,
                                         first + 32 * static_cast<int64_t>(i)));
      }
    }
    return Values();
  });
}

/// Moves 16 rows of 32 bytes at a time, with the warps on alternate rows.
void RelayLowering::widenBytes(RankedTensorType tile, Type wide, Value from,
                               Value to) {
  const int64_t batch = getHelperRegisters(kernel) < 40 ? 2 : 4;
  SharedLayout source(tile);
  int64_t pieces = llvm::divideCeilSigned(getCols(tile), 32);
  Value rounds = b.udiv(
      b.sub(b.i32(source.rows / 16 + kCopierWarps - 1), b.warp), kCopierWarps);
  b.repeat(b.i32(0), rounds, {}, [&](Value round, ValueRange) {
    Value firstRow =
        b.mul(b.add(b.mul(round, kCopierWarps), b.warp), 16 * kPanelBytes);
    auto locate = [&](Value buffer, int64_t bytes) {
      return b.pin(
          b.add(b.add(buffer, firstRow),
                shared.getSwizzledOffset(0, b.urem(b.lane, 16),
                                         b.mul(b.both(b.lane, 16), bytes))));
    };
    Value reads = locate(from, 1), writes = locate(to, 2);
    for (int64_t first = 0; first < pieces; first += batch) {
      SmallVector<Values> loaded;
      for (int64_t piece = first; piece < std::min(first + batch, pieces);
           ++piece)
        loaded.push_back(
            b.loadSharedWords(shared.moveRight(source, reads, 32 * piece)));
      for (int64_t i = 0; i < 2 * std::ssize(loaded); ++i) {
        Values pairs;
        for (int64_t pair = 0; pair < 4; ++pair)
          pairs.push_back(b.widenPair(tile.getElementType(), wide,
                                      loaded[i / 2][i % 2 * 2 + pair / 2],
                                      pair % 2));
        b.storeSharedWords(pairs,
                           shared.moveRight(source, writes,
                                            64 * (first + i / 2) + i % 2 * 16));
      }
    }
    return Values();
  });
}

void RelayLowering::lower(RelayOp op) {
  auto ring = op.getRing().getDefiningOp<RingOp>();
  const Channel &source = shared.getRing(ring.getSource()),
                &target = shared.getRing(ring);
  Place from = shared.advance(source), to = shared.advance(target);
  shared.waitUntilFull(source, from);
  shared.waitUntilEmpty(target, to);
  RankedTensorType tile = ring.getSource().getType().getTile();
  if (ring.isTransposing())
    transposeBytes(tile, shared.getBuffer(source, from.index),
                   shared.getBuffer(target, to.index));
  else
    widenBytes(tile, ring.getType().getTile().getElementType(),
               shared.getBuffer(source, from.index),
               shared.getBuffer(target, to.index));
  // One fence serves both: TMA will overwrite what was read, and a dot will
  // read what was written.
  b.fenceAsyncProxy();
  b.syncWarp();
  b.arrive(shared.getEmptyBarrier(source, from.index));
  // Two arrivals in a row would become a branch, which ptxas takes to diverge.
  b.syncWarp();
  b.arrive(shared.getFullBarrier(target, to.index));
}

bool hopper::lowerRelay(const Lowering &lowering, Operation *op) {
  return lowerAs<RelayLowering, RelayOp>(lowering, op);
}
