//===- HoldOperands.cpp - Keeps left operands in registers ----------------===//
//
//   %q = fetch %ring                     %slot = fetch %ring
//   for { mma %q, %k }             =>    %q = read %slot; release %slot
//   release %q                           for { mma %q, %k }
//
// mma.sync takes its operands from registers, and shared memory's bandwidth
// bounds it. So an operand that a loop does not change is read only once, if
// there is room. Its buffer can then take the next tile at once.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_HOLDOPERANDSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

static void tryToHold(attn::KernelOp kernel, FetchOp fetch) {
  SmallVector<OpOperand *> uses;
  Operation *release = nullptr;
  for (OpOperand &use : fetch->getUses()) {
    auto dot = dyn_cast<MmaOp>(use.getOwner());
    if (dot && use.getOperandNumber() == 0 && !dot.getTransposeLhs() &&
        !attn::isEightBit(dot.getLeftTile()) &&
        dot->getBlock() != fetch->getBlock())
      uses.push_back(&use);
    else if (isa<ReleaseOp>(use.getOwner()) && !release)
      release = use.getOwner();
    else
      return;
  }
  if (uses.empty() || !release || !fetch.getRing().hasOneUse())
    return;
  OpBuilder b(fetch->getNextNode());
  auto read = ReadOp::create(b, fetch.getLoc(), fetch.getType().getTile(),
                             fetch, false);
  for (OpOperand *use : uses)
    use->set(read);
  // A spill would cost more than this gains.
  constexpr int64_t kMargin = 6;
  if (Resources needs(kernel);
      needs.tileRegisters + kMargin <= needs.availableRegisters)
    return release->moveAfter(read);
  read.replaceAllUsesWith(fetch.getResult());
  read.erase();
}

namespace {
struct HoldOperands : hopper::impl::HoldOperandsPassBase<HoldOperands> {
  void runOnKernel(attn::KernelOp kernel) override {
    if (!attn::getChip(kernel).hasWgmma)
      for (FetchOp fetch : attn::listOps<FetchOp>(kernel))
        tryToHold(kernel, fetch);
  }
};
} // namespace
