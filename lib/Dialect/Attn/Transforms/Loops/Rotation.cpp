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

/// The dot that `op` adds to memory, if its left operand is a transpose.
static DotOp findProduct(Operation *op) {
  auto store = dyn_cast<StoreOp>(op);
  if (!store || !store.getAdds() || store.getOrdered())
    return {};
  auto scaled = store.getValue().getDefiningOp<arith::MulFOp>();
  auto dot =
      (scaled ? scaled.getLhs() : store.getValue()).getDefiningOp<DotOp>();
  return dot && dot.getLhs().getDefiningOp<TransposeOp>() &&
                 dot->getBlock() == op->getBlock() && dot->hasOneUse() &&
                 store.getValue().hasOneUse()
             ? dot
             : DotOp();
}

/// Where the loop's last effects add products of one tile's transpose to
/// memory, perhaps in a queue, gives them to the back. Returns that tile.
Value Rotation::findProducts() {
  auto effects = llvm::filter_to_vector(llvm::make_pointer_range(*body),
                                        std::not_fn(isMemoryEffectFree));
  // Sums for tables and vectors stay in the front.
  llvm::erase_if(effects, [](Operation *op) {
    return isAdding(op) && !op->hasAttr("ordered") &&
           (isa<ScatterOp>(op) || !isMatrix(op->getOperand(0).getType()));
  });
  ValueSet tiles;
  auto dots = llvm::map_to_vector(
      ArrayRef(effects).drop_while(llvm::IsaPred<QueueOp>), findProduct);
  for (DotOp dot : dots)
    tiles.insert(dot ? dot.getLhs().getDefiningOp()->getOperand(0) : Value());
  if (tiles.size() != 1 || !tiles[0])
    return {};
  products.assign(dots);
  backEffects = effects;
  return tiles[0];
}

StringRef Rotation::analyze() {
  Value shared = findProducts();
  for (DotOp dot : body->getOps<DotOp>()) {
    bool isBack = dot.getAcc() && dot->hasOneUse() &&
                  *dot->user_begin() == body->getTerminator() &&
                  (!shared || dot.getLhs() == shared);
    if (!llvm::is_contained(products, dot))
      (isBack ? backDots : frontDots).push_back(dot);
  }
  if (!shared && llvm::any_of(*body, [](Operation &op) {
        return !isMemoryEffectFree(&op) && !isWrite(&op);
      }))
    return "it prints, or writes inside a branch or an inner loop";
  if (frontDots.empty())
    return "none of them waits for another";
  if (!shared && backDots.empty())
    return "no dot in it only adds to a carried accumulator";
  if (llvm::any_of(llvm::make_pointer_range(*body),
                   containsOp<scf::ForOp, SweepOp>))
    return "it holds another loop";
  // Such loops tend to have a block or two, and rotation then costs up to 17%.
  if (!shared && (sweep->getParentOfType<scf::ForOp>() ||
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
    bool isStored = llvm::is_contained(products, op) ||
                    llvm::any_of(backEffects, [&](Operation *effect) {
                      return effect->getOperand(0).getDefiningOp() == op;
                    });
    return isCheap(op) || readsIndices || isStored ||
           (isa<LoadOp>(op) && servesOnlyBack(op->getResult(0)));
  };
  llvm::append_range(handed, findKept(body, inputs, isPartOfBack));
  backValues = getSourcesIn(body, inputs.getArrayRef(), isPartOfBack);
}

/// Emits the dots that wait for no other dot. Beside a product, there are
/// registers only for the first.
void Rotation::startFront(LazyCopy &front) {
  for (DotOp dot :
       ArrayRef(frontDots).take_front(products.empty() ? SIZE_MAX : 1)) {
    auto isLate = [&](Value value) {
      return value.getParentBlock() == body && value != dot.getResult() &&
             (value.getDefiningOp<DotOp>() || isCarriedMatrix(value));
    };
    // It may go on with the sum of one that has started.
    bool continues = dot.getAcc() && isResultOf<DotOp>(dot.getAcc()) &&
                     front.mapping.contains(dot.getAcc());
    if (continues ? !dependsOn(dot.getLhs(), isLate) &&
                        !dependsOn(dot.getRhs(), isLate)
                  : !dependsOn(dot, isLate))
      front.get(dot.getResult());
  }
}

/// Emits the vector loads of a front, so that they fly while its dots run.
void Rotation::prefetchVectors(LazyCopy &front) {
  for (LoadOp load : body->getOps<LoadOp>())
    if (products.empty() && isTile(load.getType()) &&
        !isMatrix(load.getType()) && !dependsOn(load, isCarriedMatrix))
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

void Rotation::startProducts(LazyCopy &back) {
  for (DotOp dot : products)
    back.get(dot.getResult());
}

void Rotation::emitBackEffects(LazyCopy &back) {
  startProducts(back);
  for (Operation *effect : backEffects)
    back.clone(effect);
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
  if (!products.empty()) {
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
      startProducts(back);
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
