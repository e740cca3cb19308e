//===- Rotation.cpp - A loop's body as a front and a back -----------------===//
//
// The back is the dots that only add to accumulators. But if the loop adds a
// product to memory, it is that product and the sums that share its operand:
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

#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::attn;

bool attn::isCheap(Operation *op) {
  if (!isPure(op) || op->getNumRegions() > 0)
    return false;
  Type type = op->getResult(0).getType();
  return isa<RangeOp, IotaOp, ExistsOp, BroadcastOp, TransposeOp, SliceOp,
             arith::ConstantOp>(op) ||
         type.isIntOrFloat() ||
         (op->hasTrait<OpTrait::Elementwise>() &&
          isa<IntegerType>(getElementTypeOrSelf(type)));
}

Values attn::findKept(Block *block, const ValueSet &needed,
                      function_ref<bool(Operation *)> recompute) {
  return llvm::filter_to_vector<6>(
      getSourcesIn(block, needed.getArrayRef(), recompute), [&](Value value) {
        return value.getParentBlock() == block &&
               !(value.getDefiningOp() && recompute(value.getDefiningOp()));
      });
}

static bool dependsOn(Value value, function_ref<bool(Value)> isSource) {
  return llvm::any_of(getSourcesIn(value.getParentBlock(), value), isSource);
}

static bool isCarriedMatrix(Value value) {
  return isa<BlockArgument>(value) && isMatrix(value.getType());
}

/// Where the loop's last effect is to add a product to memory, perhaps in a
/// queue, gives that to the back. Returns the tile that the product transposes.
Value Rotation::findProduct() {
  auto effects = llvm::filter_to_vector(llvm::make_pointer_range(*body),
                                        std::not_fn(isMemoryEffectFree));
  // Sums for tables and vectors stay in the front.
  llvm::erase_if(effects, [](Operation *op) {
    return isAdding(op) && !op->hasAttr("ordered") &&
           (isa<ScatterOp>(op) || !isMatrix(op->getOperand(0).getType()));
  });
  if (effects.empty() || effects.size() != 1U + isa<QueueOp>(effects.front()))
    return {};
  auto store = dyn_cast<StoreOp>(effects.back());
  if (!store || !store.getAdds() || store.getOrdered())
    return {};
  auto scaled = store.getValue().getDefiningOp<arith::MulFOp>();
  auto dot =
      (scaled ? scaled.getLhs() : store.getValue()).getDefiningOp<DotOp>();
  auto flipped = dot ? dot.getLhs().getDefiningOp<TransposeOp>() : nullptr;
  if (!flipped || dot->getBlock() != body || !dot->hasOneUse() ||
      !store.getValue().hasOneUse())
    return {};
  product = dot;
  backEffects = effects;
  return flipped.getSource();
}

StringRef Rotation::analyze() {
  Value shared = findProduct();
  for (DotOp dot : body->getOps<DotOp>()) {
    bool isBack = dot.getAcc() && dot->hasOneUse() &&
                  *dot->user_begin() == body->getTerminator() &&
                  (!product || dot.getLhs() == shared);
    if (dot != product)
      (isBack ? backDots : frontDots).push_back(dot);
  }
  if (!product && llvm::any_of(*body, [](Operation &op) {
        return !isMemoryEffectFree(&op) && !isWrite(&op);
      }))
    return "it prints, or writes inside a branch";
  if (frontDots.empty())
    return "none of them waits for another";
  if (!product && backDots.empty())
    return "no dot in it only adds to a carried accumulator";
  if (llvm::any_of(llvm::make_pointer_range(*body),
                   containsOp<scf::ForOp, SweepOp>))
    return "it holds another loop";
  // Such loops tend to have a block or two, and rotation then costs up to 17%.
  if (!product && (sweep->getParentOfType<scf::ForOp>() ||
                   sweep->getParentOfType<SweepOp>()))
    return "it is nested in another loop";
  return {};
}

void Rotation::findHandedValues() {
  ValueSet inputs;
  for (Operation *effect : llvm::reverse(backEffects))
    inputs.insert_range(effect->getOperands());
  for (Value value : body->getTerminator()->getOperands()) {
    auto dot = value.getDefiningOp<DotOp>();
    bool isBack = llvm::is_contained(backDots, dot);
    handed.push_back(isBack ? dot.getAcc() : value);
    if (isBack)
      inputs.insert_range(Values{dot.getLhs(), dot.getRhs()});
  }
  auto servesOnlyBack = [&](Value tile) {
    auto isView = llvm::IsaPred<TransposeOp, SliceOp>;
    return llvm::all_of(getUsersThrough(tile, isView), [&](Operation *user) {
      return isView(user) || llvm::is_contained(backDots, user);
    });
  };
  auto isPartOfBack = [&](Operation *op) {
    // A loader cannot take the indices of rows from the consumers' registers.
    bool readsIndices = isa<LoadOp, GatherOp>(op) &&
                        getElementTypeOrSelf(op->getResult(0)).isInteger() &&
                        getCols(op->getResult(0).getType()) == 1;
    bool isStored =
        product && (op == product ||
                    op == backEffects.back()->getOperand(0).getDefiningOp());
    return isCheap(op) || readsIndices || isStored ||
           (isa<LoadOp>(op) && servesOnlyBack(op->getResult(0)));
  };
  llvm::append_range(handed, findKept(body, inputs, isPartOfBack));
  backValues = getSourcesIn(body, inputs.getArrayRef(), isPartOfBack);
}

/// Emits the dots that wait for no other dot. Beside a product, there are
/// registers only for the first.
void Rotation::startFront(LazyCopy &front) {
  for (DotOp dot : ArrayRef(frontDots).take_front(product ? 1 : SIZE_MAX)) {
    auto isLate = [&](Value value) {
      return value.getParentBlock() == body && value != dot.getResult() &&
             (value.getDefiningOp<DotOp>() || isCarriedMatrix(value));
    };
    if (!dependsOn(dot, isLate))
      front.get(dot.getResult());
  }
}

/// Emits the vector loads of a front, so that they fly while its dots run.
void Rotation::prefetchVectors(LazyCopy &front) {
  for (LoadOp load : body->getOps<LoadOp>())
    if (!product && isTile(load.getType()) && !isMatrix(load.getType()) &&
        !dependsOn(load, isCarriedMatrix))
      front.get(load.getResult());
}

/// The other stores belong to the front, since nothing but the loop's end uses
/// a back dot.
void Rotation::emitStores(LazyCopy &front) {
  for (Operation &op : *body)
    if (isWrite(&op) && !llvm::is_contained(backEffects, &op))
      front.clone(&op);
}

Values Rotation::addSums(LazyCopy &back, ValueRange pending) {
  Values results = pending.take_front(sweep.getNumResults());
  for (DotOp dot : backDots) {
    Value &result = results[dot->use_begin()->getOperandNumber()];
    Value lhs = back.get(dot.getLhs()), rhs = back.get(dot.getRhs());
    result = DotOp::create(b, dot.getLoc(), dot.getType(), lhs, rhs, result,
                           dot.getStreamAttr(), dot.getFastAccumulationAttr());
  }
  return results;
}

void Rotation::emitBackEffects(LazyCopy &back) {
  for (Operation *effect : backEffects) {
    back.get(product.getResult());
    back.clone(effect);
  }
}

Values Rotation::finishBack(const LazyCopy &around, ValueRange pending) {
  LazyCopy back = around.with(handed, pending);
  Values results = addSums(back, pending);
  emitBackEffects(back);
  return results;
}

/// `arguments` are those of the sweep's body. The first step has nothing
/// `pending`.
Values Rotation::emitStep(const LazyCopy &around, ValueRange arguments,
                          ValueRange pending) {
  LazyCopy front = around.with(body->getArguments(), arguments),
           back = around.with(handed, pending);
  startFront(front);
  if (!pending.empty())
    front.mapping.map(sweep.getCarried(), addSums(back, pending));
  prefetchVectors(front);
  if (product) {
    auto isLaterDot = [&](Value value) {
      return llvm::is_contained(llvm::drop_begin(frontDots),
                                value.getDefiningOp<DotOp>());
    };
    // The product starts with the dots that wait for the first one alone.
    auto group = llvm::filter_to_vector(frontDots, [&](DotOp dot) {
      return !dependsOn(dot.getLhs(), isLaterDot);
    });
    for (DotOp dot : group)
      front.get(dot.getLhs());
    if (!pending.empty())
      back.get(product.getResult());
    for (DotOp dot : group)
      front.get(dot.getResult());
    if (!pending.empty())
      emitBackEffects(back);
  }
  // Whatever needs the back's results comes last, so that the rest can overlap
  // it.
  for (Value value : handed)
    if (!dependsOn(value, isCarriedMatrix))
      front.get(value);
  emitStores(front);
  return front.get(handed);
}

Values Rotation::sweepTheRest(LazyCopy &around, Run run, ValueRange pending) {
  ValueSet captured;
  getUsedValuesDefinedAbove(sweep->getRegions(), captured);
  around.get(captured.getArrayRef());
  OpBuilder::InsertionGuard guard(b);
  Value count = around.get(sweep.getCount()), begin = b.add(run.begin, 1);
  auto rest = SweepOp::create(
      b, pending.getTypes(), begin, count,
      ValueRange{b.max(run.middle, begin), b.max(run.end, begin), run.next},
      pending);
  IRMapping mapping = around.mapping;
  sweep.getClassify().cloneInto(&rest.getClassify(), mapping);
  Values like = join(sweep.getBlockIndex(), sweep.getIsFull(), pending);
  ValueRange arguments = b.enter(rest.getBody(), ValueRange(like));
  YieldOp::create(b, emitStep(around, arguments, rest.getCarried()));
  return rest.getResults();
}

void Rotation::rewrite() {
  findHandedValues();
  b.setInsertionPoint(sweep);
  LazyCopy around{b,
                  [&](Operation *op) { return sweep->isProperAncestor(op); }};
  Run run = planRun(b, sweep, sweep.getBegin(), {});
  sweep.replaceAllUsesWith(
      b.when(b.lt(run.begin, sweep.getCount()), sweep.getInits(), [&] {
        Values first = emitStep(
            around, join(run.begin, b.i1(false), sweep.getInits()), {});
        return finishBack(around, sweepTheRest(around, run, first));
      }));
  sweep.erase();
}
