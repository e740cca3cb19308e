//===- Editing.cpp - Looking at and tidying open kernels ------------------===//

#include "Editing.h"

#include "mlir/Transforms/LoopInvariantCodeMotionUtils.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

void gradient::replaceWork(LazyCopy &copy, KernelOp source, KernelOp kernel) {
  copy.mapping.map(source.getBody()->getArguments(),
                   kernel.getBody()->getArguments());
  for (auto [old, own] : llvm::zip(*source.getBody(), *kernel.getBody()))
    copy.mapping.map(old.getResults(), own.getResults());
  ForallOp old = *kernel.getOps<ForallOp>().begin();
  copy.b.setInsertionPointAfter(old);
  old.erase();
}

StringRef gradient::getTarget(Operation *write) {
  return write->getParentOfType<KernelOp>().getArgumentName(
      write->getOperand(1));
}

Writes gradient::findWrites(Operation *root, StringRef tensor) {
  return llvm::filter_to_vector(listWrites(root), [&](Operation *write) {
    return getTarget(write) == tensor;
  });
}

Value gradient::getRepeated(OpBuilder &b, Value value) {
  if (SplatElementsAttr splat; matchPattern(value, m_Constant(&splat)))
    return arith::ConstantOp::create(b, value.getLoc(),
                                     splat.getSplatValue<TypedAttr>());
  if (auto repeated = value.getDefiningOp<BroadcastOp>())
    return getRepeated(b, repeated.getSource());
  return isTile(value.getType()) ? Value() : value;
}

void gradient::hoistInvariants(KernelOp kernel) {
  for (ForOp loop : listOps<ForOp>(kernel)) {
    SmallVector<StringAttr> own = llvm::map_to_vector(
        llvm::filter_to_vector(listValues(loop), getAxis), getAxis);
    auto mayLeave = [&](Operation *op, Region *) {
      auto isInner = [&](Value value) {
        return llvm::any_of(own, [&](StringAttr axis) {
          return hasAxis(value.getType(), axis) && !findRange(loop, axis);
        });
      };
      return isPure(op) && op->getNumRegions() == 0 &&
             llvm::none_of(join(op->getOperands(), op->getResults()), isInner);
    };
    // A branch that will become a skip is part of the body.
    SmallVector<Region *> regions{&loop.getRegion()};
    for (scf::IfOp branch : loop.getOps<scf::IfOp>())
      if (containsOp<DotOp>(branch) &&
          SkipOp::isKnownAhead(branch.getCondition(), loop))
        regions.push_back(&branch.getThenRegion());
    moveLoopInvariantCode(
        regions,
        [&](Value value, Region *) { return !isDefinedIn(value, loop); },
        mayLeave, [&](Operation *op, Region *) { op->moveBefore(loop); });
  }
}

Value gradient::findInverse(SolveOp solve) {
  for (Operation *user : solve.getMatrix().getUsers())
    if (isa<InvertOp>(user) && user->getBlock() == solve->getBlock() &&
        user->isBeforeInBlock(solve))
      return user->getResult(0);
  return {};
}
