//===- Save.cpp - Keeps the results of loops for the backward pass --------===//
//
//   %acc, %state = for ...           forward:  store %n, %saved
//   %n = normalize %state, %acc  =>  backward: detach (load %saved) like %n
//
// Everything that could be saved is, and what the backward pass turns out not
// to read is dropped later. A value that has no place in a tensor is computed
// again.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

#include "attn/Dialect/Attn/Transforms/Ordinals.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// A sum of softmax weights has a scale that only this run of the loop knows.
static bool isScaled(Value value) {
  return llvm::any_of(getSources(value), [](Value source) {
    return isa<SoftmaxType>(source.getType());
  });
}

/// A softmax's result that a branch or a later loop takes is computed before
/// it.
static void hoistResults(ForallOp work) {
  work.walk([&](Operation *op) {
    while (isa<SoftmaxNormalizeOp, SoftmaxLseOp>(op) &&
           op->getParentOp() != work &&
           llvm::none_of(op->getOperands(), [&](Value operand) {
             return isDefinedIn(operand, op->getParentOp());
           }))
      op->moveBefore(op->getParentOp());
  });
}

static Values listResults(ForallOp work) {
  Values results;
  ValueSet states;
  for (Operation &op : *work.getBody()) {
    if (isa<SoftmaxNormalizeOp, SoftmaxLseOp>(op) &&
        llvm::any_of(getSources(op.getOperand(0)), isResultOf<ForOp>)) {
      results.push_back(op.getResult(0));
      states.insert(op.getOperand(0));
    } else if (isa<ForOp>(op)) {
      llvm::append_range(results, llvm::make_filter_range(
                                      op.getResults(), std::not_fn(isScaled)));
    }
  }
  TileBuilder b(work.getLoc(), work.getContext());
  for (Value state : states) {
    b.setInsertionPointAfterValue(state);
    Type column = cast<SoftmaxType>(state.getType()).getColumn();
    llvm::append_range(
        results, SoftmaxPartsOp::create(b, column, column, state).getResults());
  }
  return results;
}

/// The store to an output that holds all of `value`. A normalised sum may be
/// rounded to 16 bits.
static StoreOp findOwnOutput(Value value) {
  if (!value.hasOneUse())
    return {};
  Operation *user = *value.user_begin();
  if (isa<arith::TruncFOp>(user) && value.getDefiningOp<SoftmaxNormalizeOp>() &&
      user->hasOneUse() && !isEightBit(user->getResult(0).getType()))
    user = *user->user_begin();
  auto store = dyn_cast<StoreOp>(user);
  bool isAlone =
      store && !store.getAdds() &&
      store->getBlock() == value.getParentBlock() &&
      store.getView().hasOneUse() && !store.getView().getDefiningOp() &&
      isReal(value) &&
      store.getValue().getType() ==
          withElement(value.getType(),
                      getElementTypeOrSelf(store.getValue())) &&
      llvm::none_of(getSources(store.getIndices()), isResultOf<SpanOp, ForOp>);
  return isAlone ? store : StoreOp();
}

/// Has the value that `store` keeps loaded. Gradients still flow as they did.
static void substitute(StoreOp store, bool isOutput) {
  auto rounded = store.getValue().getDefiningOp<arith::TruncFOp>();
  Value value = rounded ? rounded.getIn() : store.getValue();
  TileBuilder b(value.getLoc(), store);
  LazyCopy copy{b, [&](Operation *op) {
                  return op->getBlock() == b.getBlock() &&
                         !op->isBeforeInBlock(&*b.getInsertionPoint());
                }};
  if (isOutput) {
    b.setInsertionPointAfterValue(value);
    copy.get(store.getIndices());
  }
  Value loaded = reload(b, store, copy.mapping);
  bool isUnused = !isOutput && value.hasOneUse();
  Value known = b.detach(b.convert(loaded, getElementTypeOrSelf(value)), value);
  // A maximum, or the parts of a softmax, may have to wait for a user.
  if (isUnused)
    return store.getValueMutable().assign(known);
  if (!isOutput)
    store.erase();
  value.replaceAllUsesExcept(known, known.getDefiningOp());
}

/// An inverse or an inner loop is a long chain of dots with a small result. So
/// a recurrence saves those of each block, on tapes.
static void saveChains(Draft &draft, KernelOp kernel) {
  ForOp loop = findRecurrence(kernel);
  if (!loop || loop->getParentOp() != getWork(kernel) ||
      getDomain(loop.getItems()[0]).getOpen())
    return;
  markStretches(kernel);
  TileBuilder b(loop.getLoc(), loop);
  Values values;
  for (SolveOp solve : loop.getOps<SolveOp>()) {
    b.setInsertionPoint(solve);
    values.push_back(InvertOp::create(b, solve.getLoc(), solve.getMatrix()));
  }
  for (ForOp inner : loop.getOps<ForOp>())
    if (containsOp<DotOp>(inner))
      llvm::append_range(values,
                         llvm::make_filter_range(inner.getResults(), isReal));
  for (Value value : values) {
    b.setInsertionPointAfterValue(value);
    b.setLoc(value.getLoc());
    if (StoreOp store = stash(draft, b, value, "attn_saved", /*mayPin=*/true)) {
      store.setTape(true);
      draft.saved.push_back(getTarget(store));
    } else if (isResultOf<InvertOp>(value)) {
      value.getDefiningOp()->erase();
    }
  }
}

void gradient::saveResults(Draft &draft, KernelOp kernel) {
  TileBuilder b(kernel.getLoc(), kernel.getContext());
  hoistResults(getWork(kernel));
  // The outputs that need no further tensor. Each has only one store.
  llvm::StringSet<> reused;
  for (Value value : listResults(getWork(kernel))) {
    b.setInsertionPointAfterValue(value);
    b.setLoc(value.getLoc());
    if (StoreOp output = findOwnOutput(value))
      reused.insert(getTarget(output));
    else if (StoreOp store = stash(draft, b, value, "attn_saved"))
      draft.saved.push_back(getTarget(store));
  }
  saveChains(draft, kernel);
  KernelOp backward = draft.addKernel(kernel, "backward");
  backward.removeScheduleAttr();
  for (StoreOp store : listOps<StoreOp>(backward))
    if (StringRef name = getTarget(store);
        reused.contains(name) ||
        (llvm::is_contained(draft.saved, name) && !store.getTape()))
      substitute(store, reused.contains(name));
}
