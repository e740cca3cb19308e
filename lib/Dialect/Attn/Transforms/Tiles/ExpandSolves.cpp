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

#include "attn/Dialect/Attn/Transforms/TileBuilder.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

using namespace mlir;
using namespace mlir::attn;

static Value invert(TileBuilder &b, Value matrix) {
  Type narrow = getElementTypeOrSelf(matrix), shape = matrix.getType();
  int64_t size = getRows(shape);
  Value range = b.wholeRange(b.i64(0), size);
  // Whether the row and the column lie in the two halves of one block.
  auto isCorner = [&](int64_t half) {
    auto getHalf = [&](bool isRow, int64_t other) {
      Value own = b.positions(range, isRow);
      own = b.andi(own, b.spread(b.i64(-half), own.getType()));
      return b.spread(b.xori(own, b.spread(b.i64(other), own.getType())),
                      shape);
    };
    return b.eq(getHalf(false, half), getHalf(true, 0));
  };
  auto negateCorners = [&](Value tile, int64_t half) {
    return b.where(isCorner(half), b.emit<arith::NegFOp>(tile), 0.0);
  };
  Value row = b.spread(b.positions(range), shape),
        col = b.spread(b.positions(range, /*isRow=*/true), shape);
  // Before a cast, the mask can merge with the user's own.
  auto cast = matrix.getDefiningOp<arith::TruncFOp>();
  Value lower = b.where(b.lt(col, row), cast ? cast.getIn() : matrix, 0.0);
  Value inverse = b.where(b.eq(row, col), 1.0, negateCorners(lower, 1));
  lower = b.convert(lower, narrow);
  for (int64_t half = 2; half < size; half *= 2) {
    Value blocks = b.convert(inverse, narrow);
    Value corners = negateCorners(DotOp::create(b, blocks, lower), half);
    inverse = DotOp::create(b, b.convert(corners, narrow), blocks, inverse);
  }
  return b.convert(inverse, narrow);
}

void attn::multiplyByInverse(SolveOp solve, Value inverse) {
  TileBuilder b(solve.getLoc(), solve);
  if (solve.getTransposed())
    inverse = b.transposed(inverse);
  solve.replaceAllUsesWith(
      DotOp::create(b, inverse, solve.getRhs()).getResult());
  solve.erase();
}

void attn::expandSolves(KernelOp kernel) {
  kernel.walk([](InvertOp op) {
    TileBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(invert(b, op.getMatrix()));
    op.erase();
  });
  kernel.walk([](SolveOp solve) {
    TileBuilder b(solve.getLoc(), solve);
    multiplyByInverse(solve, invert(b, solve.getMatrix()));
  });
}
