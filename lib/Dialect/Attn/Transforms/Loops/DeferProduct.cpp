//===- DeferProduct.cpp - Rotates a loop that adds a product to memory ----===//
//
//   sweep j {                         sweep j from 1 {
//     %s = dot;  %p = dot               %s = dot;  %sum += dot %last_x
//     %w = f(%s);  %x = g(%w, %p)       %w = f(%s)
//     %acc += dot %w             =>     %y = dot %last_x.T
//     %sum += dot %x                    %p = dot;  %acc += dot %w
//     store (dot %x.T) adds             store %y adds;  %x = g(%w, %p)
//   }                                 }
//
// A transposed operand passes through shared memory. One step later, nobody has
// to wait for it, and each stretch of other work has a dot to hide under.
//
//===----------------------------------------------------------------------===//

#include "Rotation.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
class Deferral {
public:
  explicit Deferral(SweepOp sweep)
      : b(sweep.getLoc(), sweep), sweep(sweep), body(&sweep.getBody().front()),
        blank(copyLazily(b, sweep.getBody())) {}

  bool analyze();
  void rewrite();

private:
  Values emitStep(ValueRange arguments, ValueRange pending);
  Values addSums(LazyCopy &back, ValueRange carried);
  void emitStore(LazyCopy &back);

  ScalarBuilder b;
  SweepOp sweep;
  Block *body;
  LazyCopy blank;
  Operation *queue = nullptr;
  StoreOp store;
  DotOp product;
  /// The dots that are deferred with the product, since they share its operand,
  /// and those that stay.
  SmallVector<DotOp> sums, others;
  /// What a step hands to the next, beside the sweep's carried values.
  Values handed;
};
} // namespace

bool Deferral::analyze() {
  for (Operation &op : *body)
    if (isa<QueueOp>(op) && !queue && !store)
      queue = &op;
    else if (isa<scf::ForOp, SweepOp>(op) ||
             (!isMemoryEffectFree(&op) &&
              (store || !(store = dyn_cast<StoreOp>(op)))))
      return false;
  if (!store || !store.getAdds() || store.getOrdered())
    return false;
  Value stored = store.getValue();
  if (auto scaled = stored.getDefiningOp<arith::MulFOp>())
    stored = scaled.getLhs();
  product = stored.getDefiningOp<DotOp>();
  auto flipped =
      product ? product.getLhs().getDefiningOp<TransposeOp>() : nullptr;
  if (!flipped || product->getBlock() != body || !product->hasOneUse() ||
      !store.getValue().hasOneUse())
    return false;

  ValueSet inputs = getInputs(store);
  if (queue)
    inputs.insert_range(queue->getOperands());
  for (DotOp dot : body->getOps<DotOp>()) {
    bool isSum = dot.getLhs() == flipped.getSource() && dot->hasOneUse() &&
                 *dot->user_begin() == body->getTerminator() &&
                 dot.getAcc() ==
                     sweep.getCarried()[dot->use_begin()->getOperandNumber()] &&
                 dot.getAcc().hasOneUse();
    if (dot != product)
      (isSum ? sums : others).push_back(dot);
    if (isSum)
      inputs.insert_range(Values{dot.getLhs(), dot.getRhs()});
  }
  handed = findKept(body, inputs, [&](Operation *op) {
    return isCheap(op) || op == product ||
           op == store.getValue().getDefiningOp();
  });
  return !others.empty();
}

Values Deferral::addSums(LazyCopy &back, ValueRange carried) {
  Values results = carried;
  back.mapping.map(sweep.getCarried(), carried);
  for (DotOp dot : sums)
    results[dot->use_begin()->getOperandNumber()] = back.get(dot.getResult());
  return results;
}

void Deferral::emitStore(LazyCopy &back) {
  back.get(product.getResult());
  if (queue)
    back.clone(queue);
  back.clone(store);
}

/// `arguments` are those of the sweep's body. The first step has nothing
/// `pending`.
Values Deferral::emitStep(ValueRange arguments, ValueRange pending) {
  LazyCopy front = blank.with(body->getArguments(), arguments),
           back = blank.with(handed, pending);
  front.get(others.front().getResult());
  Values carried = arguments.take_back(sweep.getNumResults());
  if (!pending.empty())
    carried = addSums(back, carried);
  auto followsFirstAlone = [&](Value value) {
    return llvm::all_of(getSourcesIn(body, value), [&](Value source) {
      auto dot = source.getDefiningOp<DotOp>();
      return !dot || dot == others.front() || dot->getBlock() != body;
    });
  };

  for (DotOp dot : others)
    if (followsFirstAlone(dot.getLhs()))
      front.get(dot.getLhs());

  if (!pending.empty())
    back.get(product.getResult());
  for (DotOp dot : others)
    if (followsFirstAlone(dot.getLhs()))
      front.get(dot.getResult());
  if (!pending.empty())
    emitStore(back);

  Values next = front.get(handed);

  for (auto [i, value] : llvm::enumerate(body->getTerminator()->getOperands()))
    if (!llvm::is_contained(sums, value.getDefiningOp()))
      carried[i] = front.get(value);
  return join(carried, next);
}

void Deferral::rewrite() {
  Run run = planRun(b, sweep, sweep.getBegin(), {});
  sweep.replaceAllUsesWith(
      b.when(b.lt(run.begin, sweep.getCount()), sweep.getInits(), [&] {
        Values first =
            emitStep(join(run.begin, b.i1(false), sweep.getInits()), {});
        SweepOp rest = enterRest(b, sweep, run, sweep.getCount(), first, {});
        ValueRange arguments = rest.getBody().getArguments();
        YieldOp::create(b, emitStep(arguments.drop_back(handed.size()),
                                    arguments.take_back(handed.size())));

        b.setInsertionPointAfter(rest);
        LazyCopy back =
            blank.with(handed, rest.getResults().take_back(handed.size()));
        Values results =
            addSums(back, rest.getResults().drop_back(handed.size()));
        emitStore(back);
        return results;
      }));
  keepCopiesApart(sweep->getParentOfType<KernelOp>());
  sweep.erase();
}

bool attn::deferProduct(SweepOp sweep) {
  Deferral deferral(sweep);
  if (!deferral.analyze())
    return false;
  deferral.rewrite();
  return true;
}
