//===- SplitF32Dots.cpp - Dots of f32 tiles, on the bf16 tensor cores -----===//
//
// Three bf16 pieces hold all 24 bits of an f32. Of their nine products, three
// are below its last bit:
//
//   dot(a, b)   =>   a2 b0 + a1 b1 + a0 b2 + a1 b0 + a0 b1 + a0 b0
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_SPLITF32DOTSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

constexpr int kPieces = 3;

/// The largest piece first.
static Values splitTile(ScalarBuilder &b, Value tile) {
  // The tensor cores transpose for free, so split what lies beneath a
  // transpose.
  if (auto flipped = tile.getDefiningOp<TransposeOp>())
    return llvm::map_to_vector<6>(
        splitTile(b, flipped.getSource()),
        [&](Value piece) { return b.emit<TransposeOp>(piece); });
  Values pieces;
  for (int i = 0; i < kPieces; ++i) {
    if (i > 0)
      tile =
          b.fsub(tile, arith::ExtFOp::create(b, tile.getType(), pieces.back()));
    pieces.push_back(arith::TruncFOp::create(
        b, withElement(tile.getType(), b.getBF16Type()), tile));
  }
  return pieces;
}

namespace {
struct SplitF32Dots : attn::impl::SplitF32DotsPassBase<SplitF32Dots> {
  void runOnKernel(KernelOp kernel) override {
    kernel.walk([](DotOp dot) {
      if (!dot.getLhs().getType().getElementType().isF32())
        return;
      emitRemark(dot.getLoc(), Cost::Multiple)
          << "a dot of f32 tiles runs as six bf16 dots; cast its operands to "
             "make it fast";
      ScalarBuilder b(dot.getLoc(), dot);
      Values left = splitTile(b, dot.getLhs()),
             right = splitTile(b, dot.getRhs());
      // The tensor cores round towards zero, so the small terms go first, and
      // not onto a large sum.
      Value sum;
      for (int order = kPieces - 1; order >= 0; --order)
        for (int i = order; i >= 0; --i)
          sum = dot.getSwapped()
                    ? DotOp::create(b, left[order - i], right[i], sum)
                    : DotOp::create(b, left[i], right[order - i], sum);
      dot.replaceAllUsesWith(dot.getAcc() ? b.fadd(dot.getAcc(), sum) : sum);
      dot.erase();
    });
  }
};
} // namespace
