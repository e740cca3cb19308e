//===- RelaxMath.cpp - Allows approximations that cannot matter -----------===//
//
//   %w = divf %x, %y                 %w = divf %x, %y fastmath<afn>
//   %n = floor (divf %x, %z)    =>   %n = floor (divf %x, %z)
//
// A correctly rounded quotient takes ten instructions, and an approximate one a
// product. But 41 / 41 must not be floored to 0.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_RELAXMATHPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// Whether a change in the last bit of `value` can become a jump.
static bool reachesJump(Value value) {
  auto passesOn = [](OpOperand &use) {
    return !isa<DotOp, SoftmaxStepOp>(use.getOwner());
  };
  return llvm::any_of(getDependents(value, passesOn), [](Value reached) {
    return llvm::any_of(reached.getUsers(),
                        llvm::IsaPred<math::FloorOp, math::RoundEvenOp,
                                      arith::FPToSIOp, arith::CmpFOp>);
  });
}

/// Whether `op` runs for each element of a matrix, or for each row of each
/// block.
static bool isFrequent(Operation *op) {
  Type type = op->getResult(0).getType();
  auto loop = op->getParentOfType<scf::ForOp>();
  return isMatrix(type) || (isTile(type) && loop && containsOp<DotOp>(loop));
}

namespace {
struct RelaxMath : attn::impl::RelaxMathPassBase<RelaxMath> {
  void runOnKernel(KernelOp kernel) override {
    kernel.walk([&](arith::ArithFastMathInterface op) {
      if (isa<arith::DivFOp, math::SqrtOp>(*op) && isFrequent(op) &&
          !reachesJump(op->getResult(0)))
        op->setAttr(op.getFastMathAttrName(),
                    arith::FastMathFlagsAttr::get(&getContext(),
                                                  arith::FastMathFlags::afn));
    });
  }
};
} // namespace
