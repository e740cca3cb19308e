//===- DownColumns.cpp - Work across the rows of a tile -------------------===//
//
//   %t = transpose %x
//   %s = scan sum %t         =>      %g = hopper.scan_down sum %ring, %x
//   %g = transpose %s
//
// The warps then exchange one row each, in place of the whole tile.
//
//===----------------------------------------------------------------------===//

#include "AttnToHopper.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::hopper;

/// The tile of several rows whose transpose `op` takes, or null.
static Value getUntransposed(Operation *op) {
  auto flipped = op->getOperand(0).getDefiningOp<TransposeOp>();
  return flipped && getRows(flipped.getSource().getType()) > 1
             ? flipped.getSource()
             : Value();
}

static Value getRingFor(ImplicitLocOpBuilder &b, Operation *op, Value tile) {
  return getExchangeRing(b, b.getLoc(),
                         countRowWarps(op, tile.getType()) *
                             getExchangeStride(getCols(tile.getType())));
}

/// `transposed` is the transpose of `op`'s result.
static void replace(ImplicitLocOpBuilder &b, Operation *op, Value transposed) {
  for (Operation *user : op->getUsers())
    if (isa<TransposeOp>(user))
      user->replaceAllUsesWith(ValueRange(transposed));
  Value result = op->getResult(0);
  bool isSymmetric =
      transposed.getType() == result.getType() && !isMatrix(result.getType());
  result.replaceAllUsesWith(isSymmetric ? transposed
                                        : TransposeOp::create(b, transposed));
  op->erase();
}

static bool isUsedTransposed(Operation *op) {
  return llvm::any_of(op->getUsers(), [](Operation *user) {
    return isa<TransposeOp>(user) && !user->use_empty();
  });
}

static void convertReduce(ReduceOp reduce) {
  Value tile = getUntransposed(reduce);
  if (!tile)
    return;
  ImplicitLocOpBuilder b(reduce.getLoc(), reduce);
  bool wantsRow = isUsedTransposed(reduce);
  Value result = ReduceDownOp::create(
      b, wantsRow ? getTransposedType(reduce.getType()) : reduce.getType(),
      getRingFor(b, reduce, tile), tile, reduce.getCombiner());
  if (wantsRow)
    return replace(b, reduce, result);
  reduce.replaceAllUsesWith(result);
  reduce.erase();
}

static void convertScan(ScanOp scan) {
  Value tile = getUntransposed(scan);
  if (!tile || !isUsedTransposed(scan) ||
      getRows(tile.getType()) > kWarpgroupRows * Schedule::of(scan).consumers)
    return;
  ImplicitLocOpBuilder b(scan.getLoc(), scan);
  replace(b, scan,
          ScanDownOp::create(b, tile.getType(), getRingFor(b, scan, tile), tile,
                             scan.getCombiner(), scan.getReverse()));
}

static void convertVector(TransposeOp transpose) {
  Value source = transpose.getSource();
  RankedTensorType type = transpose.getType();
  IRRewriter b(transpose);
  if (transpose->use_empty())
    transpose.erase();
  else if (getCols(type) == 1)
    b.replaceOpWithNewOp<ToColumnOp>(transpose, type, source);
  else if (getRows(type) == 1 && type.getElementType().isF32())
    b.replaceOpWithNewOp<ToRowOp>(
        transpose, type,
        getExchangeRing(b, transpose.getLoc(),
                        getExchangeStride(getCols(type))),
        source);
}

void hopper::convertWorkDownColumns(KernelOp kernel) {
  kernel.walk([](Operation *op) {
    if (auto reduce = dyn_cast<ReduceOp>(op))
      convertReduce(reduce);
    else if (auto scan = dyn_cast<ScanOp>(op))
      convertScan(scan);
  });
  SmallVector<TransposeOp> transposes = listOps<TransposeOp>(kernel);
  llvm::for_each(llvm::reverse(transposes), convertVector);
}
