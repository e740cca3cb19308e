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

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

static bool comesFromLoop(Value value) {
  return llvm::any_of(getSources(value), [](Value source) {
    return source.getDefiningOp<ForOp>();
  });
}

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
        comesFromLoop(op.getOperand(0))) {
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
      llvm::none_of(getSources(store.getIndices()), [](Value source) {
        return isa_and_nonnull<SpanOp, ForOp>(source.getDefiningOp());
      });
  return isAlone ? store : StoreOp();
}

/// Gives `value` what `store` stored. Gradients still flow as they did.
static void substitute(Value value, StoreOp store, bool isOutput) {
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
  Value known = b.detach(
      isReal(value) ? b.convert(loaded, getElementTypeOrSelf(value)) : loaded,
      value);
  // The parts of a softmax have no user yet, and must wait for one.
  if (value.getDefiningOp<SoftmaxPartsOp>())
    return store.getValueMutable().assign(known);
  if (!isOutput)
    store.erase();
  value.replaceAllUsesExcept(known, known.getDefiningOp());
}

KernelOp gradient::saveResults(Draft &draft, KernelOp forward,
                               SmallVectorImpl<StringRef> &saved) {
  constexpr StringLiteral kMark = "attn.saves";
  TileBuilder b(forward.getLoc(), forward.getContext());
  hoistResults(getWork(forward));
  for (Value value : listResults(getWork(forward))) {
    StoreOp store = findOwnOutput(value);
    bool isOutput = !!store;
    b.setInsertionPointAfterValue(value);
    b.setLoc(value.getLoc());
    if (!store && (store = stash(draft, b, value, "attn_saved")))
      saved.push_back(getTarget(store));
    if (store)
      store->setAttr(kMark, b.getBoolAttr(isOutput));
  }
  KernelOp backward = draft.addKernel(forward, "backward");
  backward.removeScheduleAttr();
  for (StoreOp store : listOps<StoreOp>(backward))
    if (auto isOutput = dyn_cast_or_null<BoolAttr>(store->removeAttr(kMark))) {
      auto rounded = store.getValue().getDefiningOp<arith::TruncFOp>();
      substitute(rounded ? rounded.getIn() : store.getValue(), store,
                 isOutput.getValue());
    }
  forward.walk([&](StoreOp store) { store->removeAttr(kMark); });
  return backward;
}
