//===- Normalize.cpp - Prepares a kernel for differentiation --------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

static void unnest(ForOp loop) {
  loop.removeSplitAttr();
  if (loop.getDomains().size() == 1)
    return;
  TileBuilder b(loop.getLoc(), loop);
  LoopBuilder outer(b, loop.getDomains().front());
  Values carried = llvm::map_to_vector<6>(
      loop.getInits(), [&](Value init) { return outer.carry(init); });
  auto inner = cast<ForOp>(b.clone(*loop));
  inner.getInitsMutable().assign(carried);
  inner.getItems()[0].replaceAllUsesWith(outer.items[0]);
  inner.getBody()->eraseArgument(0);
  inner.getDomainsMutable().erase(0);
  for (auto [value, next] : llvm::zip(carried, inner.getResults()))
    outer.setNext(value, next);
  loop.replaceAllUsesWith(outer.finish().getResults());
  loop.erase();
  unnest(inner);
}

/// Each iteration computes again the floats that it shares with others, and so
/// has its own gradients for them.
static void sinkIntoWork(ForallOp work) {
  auto b = OpBuilder::atBlockBegin(work.getBody());
  auto mustSink = [&](Operation *op) {
    return !work->isAncestor(op) &&
           (isa<SpanOp>(op) || llvm::any_of(op->getResults(), [](Value result) {
              return isReal(result) || isa<SoftmaxType>(result.getType());
            }));
  };
  SmallVector<Operation *> users = listOps(work);
  LazyCopy copy{b, mustSink};
  for (Operation *user : users)
    if (user != work)
      user->setOperands(copy.get(user->getOperands()));
}

/// The gradient of some columns then goes to just those.
static void loadSlice(SliceOp slice) {
  auto load = slice.getSource().getDefiningOp<LoadOp>();
  if (!load || getRangeAxes(load.getIndices()).size() != 2)
    return;
  unsigned axis = getRangeAxes(load.getIndices())[1];
  auto range = load.getIndices()[axis].getDefiningOp<RangeOp>();
  if (!range || !isWhole(range))
    return;
  TileBuilder b(slice.getLoc(), slice);
  Values indices = load.getIndices();
  indices[axis] = b.wholeRange(
      b.add(range.getFirst(), static_cast<int64_t>(slice.getOffset())),
      getCols(slice.getType()));
  slice.replaceAllUsesWith(
      LoadOp::create(b, slice.getType(), load.getView(), indices).getResult());
}

/// If only a range keeps the stores of outer iterations apart, their ranges
/// cannot overlap.
static void markDisjoint(ForallOp work) {
  auto outer = work->getParentOfType<ForallOp>();
  if (!outer)
    return;
  for (StoreOp store : work.getOps<StoreOp>()) {
    auto telling = llvm::filter_to_vector(store.getIndices(), [&](Value index) {
      return llvm::any_of(getSources(index), [&](Value source) {
        return getOwner(source) == outer;
      });
    });
    DomainOp own = telling.size() == 1 && !store.getAdds() &&
                           findRepeatingItems(store).empty()
                       ? getDomain(telling[0])
                       : nullptr;
    for (DomainOp domain : listOps<DomainOp>(outer))
      if (own && domain->getOperands() == own->getOperands())
        domain.setDisjoint(true);
  }
}

void gradient::normalize(Draft &, KernelOp kernel) {
  kernel.walk([](PrintOp print) { print.erase(); });
  llvm::for_each(listOps<ForOp>(kernel), unnest);
  sinkIntoWork(getWork(kernel));
  llvm::for_each(listOps<SliceOp>(kernel), loadSlice);
  hoistInvariants(kernel);
  tidy(kernel);
  markDisjoint(getWork(kernel));
  markStretches(kernel);
}
