//===- ExpandSolves.cpp - Triangular solves, on the tensor cores ----------===//
//
// If X inverts the diagonal blocks of L, and C is the corner that joins each
// two of them, X - X C X inverts the blocks of twice the size:
//
//   | P   |-1     |   P^-1            |
//   | C Q |    =  | -Q^-1 C P^-1  Q^-1 |
//
// Every value on the way is part of the inverse. A series in the powers of L
// takes as many dots, but its terms can exceed their sum by far.
//
//===----------------------------------------------------------------------===//

#include "SizeTiles.h"

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

using namespace mlir;
using namespace mlir::attn;

static Value invert(ScalarBuilder &b, Value matrix) {
  Type narrow = matrix.getType(), wide = withElement(narrow, b.getF32Type()),
       indices = withElement(narrow, b.getI64Type());
  auto convert = [&](Value tile, Type type) {
    return tile.getType() == type ? tile
           : type == wide         ? b.emit<arith::ExtFOp>(type, tile)
                                  : b.emit<arith::TruncFOp>(type, tile);
  };
  int64_t size = getRows(narrow);
  Value range = RangeOp::create(b, RangeType::get(b.getContext(), size),
                                b.i64(0), b.i64(size), nullptr);
  auto getPositions = [&](Side rows, Side cols) {
    return b.emit<BroadcastOp>(
        indices,
        IotaOp::create(b, makeTileType(rows, cols, b.getI64Type()), range));
  };
  // Whether the row and the column lie in the two halves of one block.
  auto isCorner = [&](int64_t half) {
    auto getHalf = [&](Side rows, Side cols, int64_t other) {
      Type type = makeTileType(rows, cols, b.getI64Type());
      auto repeat = [&](int64_t x) {
        return b.emit<BroadcastOp>(type, b.i64(x));
      };
      Value own = b.andi(IotaOp::create(b, type, range), repeat(-half));
      return b.emit<BroadcastOp>(indices, b.xori(own, repeat(other)));
    };
    return b.eq(getHalf({size}, {}, half), getHalf({}, {size}, 0));
  };
  auto negateCorners = [&](Value tile, int64_t half) {
    return b.select(isCorner(half), b.emit<arith::NegFOp>(tile),
                    b.splat(wide, 0));
  };
  Value row = getPositions({size}, {}), col = getPositions({}, {size});
  // Before a cast, the mask can merge with the user's own.
  auto cast = matrix.getDefiningOp<arith::TruncFOp>();
  Value lower =
      b.select(b.lt(col, row), cast ? cast.getIn() : convert(matrix, wide),
               b.splat(wide, 0));
  Value inverse =
      b.select(b.eq(row, col), b.splat(wide, 1), negateCorners(lower, 1));
  lower = convert(lower, narrow);
  for (int64_t half = 2; half < size; half *= 2) {
    Value blocks = convert(inverse, narrow);
    Value corners = negateCorners(DotOp::create(b, blocks, lower), half);
    inverse = DotOp::create(b, convert(corners, narrow), blocks,
                            convert(blocks, wide));
  }
  return convert(inverse, narrow);
}

void attn::expandSolves(KernelOp kernel) {
  kernel.walk([](SolveOp solve) {
    ScalarBuilder b(solve.getLoc(), solve);
    Value inverse = invert(b, solve.getMatrix());
    if (solve.getTransposed())
      inverse = b.emit<TransposeOp>(inverse);
    solve.replaceAllUsesWith(
        DotOp::create(b, inverse, solve.getRhs()).getResult());
    solve.erase();
  });
}
