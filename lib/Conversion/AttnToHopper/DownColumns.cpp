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

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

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
  op->getResult(0).replaceAllUsesWith(transposed.getType() ==
                                                  op->getResult(0).getType() &&
                                              !isMatrix(transposed.getType())
                                          ? transposed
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
  Value source = transpose.getSource(), result;
  RankedTensorType type = transpose.getType();
  ImplicitLocOpBuilder b(transpose.getLoc(), transpose);
  if (getCols(type) == 1)
    result = ToColumnOp::create(b, type, source);
  else if (getRows(type) == 1 && type.getElementType().isF32())
    result = ToRowOp::create(
        b, type,
        getExchangeRing(b, b.getLoc(), getExchangeStride(getCols(type))),
        source);
  else
    return;
  transpose.replaceAllUsesWith(result);
  transpose.erase();
}

void hopper::convertWorkDownColumns(KernelOp kernel) {
  kernel.walk([](Operation *op) {
    if (auto reduce = dyn_cast<ReduceOp>(op))
      convertReduce(reduce);
    else if (auto scan = dyn_cast<ScanOp>(op))
      convertScan(scan);
  });
  SmallVector<TransposeOp> transposes = listOps<TransposeOp>(kernel);
  for (TransposeOp transpose : llvm::reverse(transposes))
    transpose->use_empty() ? transpose.erase() : convertVector(transpose);
}
