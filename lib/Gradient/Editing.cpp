//===- Editing.cpp - Looking at and tidying open kernels ------------------===//

#include "Editing.h"

#include "mlir/IR/Dominance.h"
#include "mlir/IR/Iterators.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/LoopInvariantCodeMotionUtils.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

ForallOp gradient::getWork(KernelOp kernel) {
  SmallVector<ForallOp> loops = listOps<ForallOp>(kernel);
  return loops.empty() ? ForallOp() : loops.front();
}

StringRef gradient::getTarget(Operation *write) {
  return write->getParentOfType<KernelOp>().getArgumentName(
      write->getOperand(1));
}

SmallVector<Operation *> gradient::listWrites(Operation *root) {
  return llvm::filter_to_vector(listOps<Operation *>(root), isWrite);
}

void gradient::eraseWrites(Operation *root,
                           function_ref<bool(Operation *)> isDoomed) {
  for (Operation *write : llvm::filter_to_vector(listWrites(root), isDoomed))
    write->erase();
}

Value gradient::getRepeated(OpBuilder &b, Value value) {
  if (SplatElementsAttr splat; matchPattern(value, m_Constant(&splat)))
    return arith::ConstantOp::create(b, value.getLoc(),
                                     splat.getSplatValue<TypedAttr>());
  if (auto repeated = value.getDefiningOp<BroadcastOp>())
    return getRepeated(b, repeated.getSource());
  return isTile(value.getType()) ? Value() : value;
}

/// The values that the kernel's effects depend on. A span counts while a type
/// names it.
static ValueSet findLive(KernelOp kernel) {
  Values roots;
  kernel.walk([&](Operation *op) {
    if (!isWrite(op) && !isa<AssertOp, DefineOp, PrintOp, QueueOp>(op))
      return;
    llvm::append_range(roots, op->getOperands());
    for (op = op->getParentOp(); op != kernel; op = op->getParentOp())
      llvm::append_range(roots, isa<ForOp>(op) ? cast<ForOp>(op).getDomains()
                                               : op->getOperands());
  });
  for (ValueSet live = getSources(roots);; live = getSources(roots)) {
    size_t known = roots.size();
    for (SpanOp span : listOps<SpanOp>(kernel))
      if (!live.contains(span) && llvm::any_of(live, [&](Value value) {
            return hasAxis(value.getType(), getAxis(span)) &&
                   value.getDefiningOp() &&
                   findRange(value.getDefiningOp(), getAxis(span)) == span;
          }))
        roots.push_back(span);
    if (roots.size() == known)
      return live;
  }
}

/// Stops feeding those results of a loop or a branch that nothing needs, and
/// gives them.
static BitVector starveDeadResults(Operation *op, const ValueSet &live) {
  auto loop = dyn_cast<ForOp>(op);
  BitVector isDead(op->getNumResults());
  for (OpResult result : op->getResults())
    isDead[result.getResultNumber()] =
        !live.contains(result) &&
        !(loop && live.contains(loop.getCarried()[result.getResultNumber()]));
  for (int i = isDead.find_last(); i >= 0; i = isDead.find_prev(i)) {
    for (Region &region : op->getRegions())
      region.front().getTerminator()->eraseOperand(i);
    if (loop)
      loop.getInitsMutable().erase(i);
  }
  return isDead;
}

static void eraseResults(Operation *op, const BitVector &isDead) {
  if (auto loop = dyn_cast<ForOp>(op))
    for (int i = isDead.find_last(); i >= 0; i = isDead.find_prev(i))
      loop.getBody()->eraseArgument(loop.getCarried()[i].getArgNumber());
  if (isDead.any())
    IRRewriter(op->getContext()).eraseOpResults(op, isDead);
}

static void eraseDead(KernelOp kernel) {
  ValueSet live = findLive(kernel);
  SmallVector<Operation *> dead, kept;
  kernel.getRegion().walk<WalkOrder::PreOrder>([&](Operation *op) {
    bool isNeeded =
        op->hasTrait<OpTrait::IsTerminator>() ||
        containsOp<StoreOp, ScatterOp, AssertOp, DefineOp, PrintOp, QueueOp>(
            op) ||
        llvm::any_of(op->getResults(),
                     [&](Value result) { return live.contains(result); });
    (isNeeded ? kept : dead).push_back(op);
    return isNeeded ? WalkResult::advance() : WalkResult::skip();
  });
  SmallVector<std::pair<Operation *, BitVector>> starved;
  for (Operation *op : llvm::reverse(kept))
    if (isa<ForOp, scf::IfOp>(op))
      starved.emplace_back(op, starveDeadResults(op, live));
  llvm::for_each(dead, std::mem_fn(&Operation::dropAllReferences));
  llvm::for_each(dead, std::mem_fn(&Operation::erase));
  for (auto &[op, isDead] : starved)
    eraseResults(op, isDead);
}

void gradient::tidy(KernelOp kernel) {
  MLIRContext *context = kernel.getContext();
  eraseDead(kernel);
  RewritePatternSet patterns(context);
  arith::TruncFOp::getCanonicalizationPatterns(patterns, context);
  std::ignore =
      applyPatternsGreedily(kernel, std::move(patterns),
                            GreedyRewriteConfig().setRegionSimplificationLevel(
                                GreedySimplifyRegionLevel::Disabled));
  IRRewriter rewriter(context);
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, kernel);
  eraseDead(kernel);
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
    moveLoopInvariantCode(
        &loop.getRegion(),
        [&](Value value, Region *) { return !isDefinedIn(value, loop); },
        mayLeave, [&](Operation *op, Region *) { op->moveBefore(loop); });
  }
}
