//===- WidenDots.cpp - 8-bit dots, for chips that have none ---------------===//
//
//   %w = truncf %weights to e4m3         %w = truncf %weights to f16
//   %v = load %view -> e4m3        =>    %v = load %view -> f16
//   dot %w, %v                           dot %w, %v
//
// An f16 holds any 8-bit float exactly.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_WIDENDOTSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

static Value widenTile(ScalarBuilder &b, Value tile) {
  Type type = withElement(tile.getType(), b.getF16Type());
  Operation *op = tile.getDefiningOp();
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointAfterValue(tile);
  if (isa_and_nonnull<TransposeOp, SliceOp>(op))
    return b.reapply(op, widenTile(b, op->getOperand(0)), type);
  // How a softmax's weights round depends on its reference anyway.
  bool roundsWeights = isa_and_nonnull<arith::TruncFOp>(op) &&
                       isResultOf<SoftmaxStepOp>(op->getOperand(0));
  if (roundsWeights || (isa_and_nonnull<LoadOp>(op) && isMatrix(type)))
    return b.reapply(op, op->getOperands(), type);
  return arith::ExtFOp::create(b, type, tile);
}

namespace {
struct WidenDots : attn::impl::WidenDotsPassBase<WidenDots> {
  void runOnOperation() override {
    for (KernelOp kernel : getKernels(getOperation())) {
      auto dots = llvm::filter_to_vector(listOps<DotOp>(kernel), [](DotOp dot) {
        return isEightBit(dot.getLhs().getType()) && !getChip(dot).hasFp8;
      });
      for (DotOp dot : dots) {
        ScalarBuilder b(dot.getLoc(), dot);
        for (unsigned i : {0, 1})
          dot.setOperand(i, widenTile(b, dot.getOperand(i)));
        dot.setFastAccumulation(false);
      }
      if (!dots.empty())
        tidy(kernel);
    }
  }
};
} // namespace
