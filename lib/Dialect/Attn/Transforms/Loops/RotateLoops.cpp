//===- RotateLoops.cpp - Overlaps each block with the one before ----------===//
//
//   while tile {             if tile {
//     prologue                 prologue; front(0)
//     sweep j {                loop {
//       front(j)                 sweep j from 1 { front(j) with back(j - 1) }
//       back(j)        =>        if not next: break
//     }                          prologue(next)
//     epilogue                   front(0) with back(last); epilogue
//     tile = next              }
//   }                          back(last); epilogue
//                            }
//
// A tile with no visible block still runs one, so that there is no branch
// around a dot. Its results are discarded, and its back's operands are zero.
//
//===----------------------------------------------------------------------===//

#include "Rotation.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

#include "mlir/Transforms/RegionUtils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_ROTATELOOPSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

static bool dependsOn(Value value, function_ref<bool(Value)> isSource) {
  return llvm::any_of(getSourcesIn(value.getParentBlock(), value), isSource);
}

static bool isCarriedMatrix(Value value) {
  return isa<BlockArgument>(value) && isMatrix(value.getType());
}

namespace {
/// A tile whose first front has run.
struct Started {
  Values flatten() const {
    return join(keptForEnd, keptForSweep, run.flatten(), pending);
  }

  Values keptForEnd, keptForSweep;
  Run run;
  Values pending;
};

/// A tile of which only the last back and the epilogue are left.
struct Ending {
  Values kept, pending;
};

class Rotation {
public:
  Rotation(scf::WhileOp tiles, SweepOp sweep)
      : b(sweep.getLoc(), tiles), tiles(tiles), sweep(sweep),
        body(&sweep.getBody().front()), blank(copyLazily(b, tiles.getAfter())) {
  }

  /// Returns why the loop cannot be rotated, or nothing.
  StringRef analyze();
  void rewrite();

private:
  void emptyBackLoadsPastTheEnd();
  void findCarriedValues();
  void startFront(LazyCopy &front);
  Values finishBack(const LazyCopy &tile, ValueRange pending);
  void emitStores(LazyCopy &front);
  Started startTile(
      ValueRange indices, function_ref<void()> afterDots = [] {},
      function_ref<void()> afterFront = [] {});
  Values sweepTheRest(LazyCopy &tile, Run run, ValueRange pending);
  void emitEpilogue(const LazyCopy &tile, ValueRange results);
  Started takeStarted(ValueRange &values) const;
  Ending takeEnding(ValueRange &values) const;
  void finishTile(const Ending &ending);
  Values continueTile(const Started &started);
  Started changeTile(const Ending &ending, ValueRange indices);

  ScalarBuilder b;
  scf::WhileOp tiles;
  SweepOp sweep;
  Block *body;
  LazyCopy blank;
  SmallVector<DotOp> frontDots, backDots;
  /// What a front hands to the next step. The first ones stand for the sweep's
  /// carried values: in place of a back dot's result is its accumulator.
  Values handed;
  /// The prologue's values that the later blocks need, and those that the last
  /// back and the epilogue need.
  Values keptForSweep, keptForEnd;
};
} // namespace

StringRef Rotation::analyze() {
  for (DotOp dot : body->getOps<DotOp>()) {
    bool isBack = dot.getAcc() && dot->hasOneUse() &&
                  *dot->user_begin() == body->getTerminator();
    (isBack ? backDots : frontDots).push_back(dot);
  }
  if (llvm::any_of(*body, [](Operation &op) {
        return !isMemoryEffectFree(&op) && !isWrite(&op);
      }))
    return "it prints, or writes inside a branch";
  if (frontDots.empty())
    return "none of them waits for another";
  if (backDots.empty())
    return "no dot in it only adds to a carried accumulator";
  if (llvm::any_of(*body, llvm::IsaPred<scf::ForOp, SweepOp>))
    return "it holds another loop";
  for (DotOp dot : backDots)
    for (Value operand : {dot.getLhs(), dot.getRhs()})
      if (operand.getParentBlock() != body)
        return "an operand of its last dot is the same in every block";
  return {};
}

void Rotation::emptyBackLoadsPastTheEnd() {
  OpBuilder::InsertionGuard guard(b);
  for (DotOp dot : backDots)
    for (Value operand :
         findKept(body, getInputs(dot), llvm::IsaPred<TransposeOp, SliceOp>)) {
      auto load = operand.getDefiningOp<LoadOp>();
      if (!load)
        continue;
      OpOperand &index =
          *llvm::find_if(load.getIndicesMutable(), [](OpOperand &own) {
            return !own.get().getType().isInteger();
          });
      b.setInsertionPoint(load);
      Value isReal = b.lt(sweep.getBlockIndex(), sweep.getCount());
      auto range = index.get().getDefiningOp<RangeOp>();
      if (!range) {
        index.set(b.select(isReal, index.get(),
                           b.spread(b.i64(-1), index.get().getType())));
        continue;
      }
      Value first = b.select(isReal, range.getFirst(), int64_t{1} << 31);
      index.set(RangeOp::create(b, range.getType(), first, range.getStop(),
                                range.getStart()));
    }
}

void Rotation::findCarriedValues() {
  ValueSet backInputs;
  for (Value value : body->getTerminator()->getOperands()) {
    auto dot = value.getDefiningOp<DotOp>();
    bool isBack = llvm::is_contained(backDots, dot);
    handed.push_back(isBack ? dot.getAcc() : value);
    if (isBack)
      backInputs.insert_range(Values{dot.getLhs(), dot.getRhs()});
  }
  std::function<bool(Operation *)> servesOnlyBack = [&](Operation *op) {
    return llvm::all_of(op->getUsers(), [&](Operation *user) {
      return isa<TransposeOp, SliceOp>(user)
                 ? servesOnlyBack(user)
                 : llvm::is_contained(backDots, dyn_cast<DotOp>(user));
    });
  };
  auto isPartOfBack = [&](Operation *op) {
    // A loader cannot take the indices of rows from the consumers' registers.
    bool readsIndices = isa<LoadOp, GatherOp>(op) &&
                        getElementTypeOrSelf(op->getResult(0)).isInteger() &&
                        getCols(op->getResult(0).getType()) == 1;
    return isCheap(op) || readsIndices ||
           (isa<LoadOp>(op) && servesOnlyBack(op));
  };
  llvm::append_range(handed, findKept(body, backInputs, isPartOfBack));

  ValueSet sweepInputs, endInputs;
  getUsedValuesDefinedAbove(sweep->getRegions(), sweepInputs);
  sweepInputs.insert(sweep.getCount());
  endInputs = getSourcesIn(body, backInputs.getArrayRef(), isPartOfBack);
  for (Operation *op = sweep->getNextNode(); op; op = op->getNextNode())
    endInputs.insert_range(getInputs(op));
  endInputs.remove_if([&](Value value) {
    Operation *op = value.getDefiningOp();
    return op && op->getBlock() == sweep->getBlock() &&
           !op->isBeforeInBlock(sweep);
  });
  keptForSweep = findKept(sweep->getBlock(), sweepInputs, isCheap);
  keptForEnd = findKept(sweep->getBlock(), endInputs, isCheap);
}

/// Emits the dots that wait for no other dot.
void Rotation::startFront(LazyCopy &front) {
  for (DotOp dot : frontDots) {
    auto isLate = [&](Value value) {
      return value.getParentBlock() == body && value != dot.getResult() &&
             (value.getDefiningOp<DotOp>() || isCarriedMatrix(value));
    };
    if (!dependsOn(dot, isLate))
      front.get(dot.getResult());
  }
}

/// Emits a back, and returns the sweep's carried values after it.
Values Rotation::finishBack(const LazyCopy &tile, ValueRange pending) {
  LazyCopy back = tile.with(handed, pending);
  Values results = pending.take_front(sweep.getNumResults());
  for (DotOp dot : backDots) {
    Value &result = results[dot->use_begin()->getOperandNumber()];
    Value lhs = back.get(dot.getLhs()), rhs = back.get(dot.getRhs());
    result = DotOp::create(b, dot.getLoc(), dot.getType(), lhs, rhs, result,
                           dot.getStreamAttr(), dot.getFastAccumulationAttr());
  }
  return results;
}

/// Emits the vector loads of a front, so that they fly while its dots run.
static void prefetchVectors(LazyCopy &front, Block *body) {
  for (LoadOp load : body->getOps<LoadOp>())
    if (isTile(load.getType()) && !isMatrix(load.getType()) &&
        !dependsOn(load, isCarriedMatrix))
      front.get(load.getResult());
}

/// A loop's stores belong to its front, since nothing but the loop's end uses a
/// back dot.
void Rotation::emitStores(LazyCopy &front) {
  for (Operation &op : *body)
    if (isa<StoreOp, ScatterOp>(op))
      front.clone(&op);
}

/// Emits a prologue and a first front.
Started Rotation::startTile(ValueRange indices, function_ref<void()> afterDots,
                            function_ref<void()> afterFront) {
  LazyCopy tile = blank.with(tiles.getAfterArguments(), indices);
  for (Operation &op :
       llvm::make_range(sweep->getBlock()->begin(), sweep->getIterator()))
    tile.clone(&op);
  Run run = planRun(b, sweep, tile.get(sweep.getBegin()), tile.mapping);
  Values inits = tile.get(join(sweep.getInits()));
  LazyCopy front =
      tile.with(body->getArguments(), join(run.begin, b.i1(false), inits));
  startFront(front);
  afterDots();
  prefetchVectors(front, body);

  Value isReal = b.lt(run.begin, tile.get(sweep.getCount()));
  Values pending(handed.size());
  auto hand = [&](size_t i) {
    Value value = front.get(handed[i]);
    if (i < inits.size())
      value = b.select(isReal, value, inits[i]);
    else if (isTile(value.getType()) && !value.getDefiningOp<LoadOp>())
      value = b.select(
          isReal, value,
          arith::ConstantOp::create(b, b.getZeroAttr(value.getType())));
    pending[i] = value;
  };
  // The new accumulators take over the registers that the epilogue frees.
  auto isAccumulator = [&](size_t i) {
    return i < inits.size() && isMatrix(handed[i].getType());
  };
  for (size_t i : llvm::seq(handed.size()))
    if (!isAccumulator(i))
      hand(i);
  if (!isMemoryEffectFree(sweep)) {
    for (Operation &op : *body)
      if (isa<StoreOp, ScatterOp>(op))
        front.get(join(op.getOperands()));
    b.when(isReal, [&] { emitStores(front); });
  }
  afterFront();
  for (size_t i : llvm::seq(handed.size()))
    if (isAccumulator(i))
      hand(i);
  return {tile.get(keptForEnd), tile.get(keptForSweep), run, pending};
}

Values Rotation::sweepTheRest(LazyCopy &tile, Run run, ValueRange pending) {
  ValueSet captured;
  getUsedValuesDefinedAbove(sweep->getRegions(), captured);
  tile.get(captured.getArrayRef());
  OpBuilder::InsertionGuard guard(b);
  SweepOp rest = enterRest(b, sweep, run, tile.get(sweep.getCount()), pending,
                           tile.mapping);
  LazyCopy front =
      tile.with(body->getArguments(), rest.getBody().getArguments());
  startFront(front);
  front.mapping.map(sweep.getCarried(), finishBack(tile, rest.getCarried()));
  prefetchVectors(front, body);
  // Whatever needs the back's results comes last, so that the rest can overlap
  // it.
  for (Value value : handed)
    if (!dependsOn(value, isCarriedMatrix))
      front.get(value);
  emitStores(front);
  YieldOp::create(b, front.get(handed));
  return rest.getResults();
}

void Rotation::emitEpilogue(const LazyCopy &tile, ValueRange results) {
  LazyCopy end = tile.with(sweep.getResults(), results);
  Operation *nextTile = tiles.getYieldOp()->getPrevNode();
  for (Operation *op = sweep->getNextNode(); op != nextTile;
       op = op->getNextNode())
    end.clone(op);
}

Started Rotation::takeStarted(ValueRange &values) const {
  return {takeFront(values, keptForEnd.size()),
          takeFront(values, keptForSweep.size()), Run::take(values),
          takeFront(values, handed.size())};
}

Ending Rotation::takeEnding(ValueRange &values) const {
  return {takeFront(values, keptForEnd.size()),
          takeFront(values, handed.size())};
}

void Rotation::finishTile(const Ending &ending) {
  LazyCopy tile = blank.with(keptForEnd, ending.kept);
  emitEpilogue(tile, finishBack(tile, ending.pending));
}

/// Gives whether there is a next tile, this one's `Ending`, and the next one's
/// indices.
Values Rotation::continueTile(const Started &started) {
  LazyCopy tile = blank.with(keptForEnd, started.keptForEnd)
                      .with(keptForSweep, started.keptForSweep);
  Values pending = sweepTheRest(tile, started.run, started.pending);
  Values next = tile.get(join(tiles.getYieldOp().getOperands()));
  return join(b.ne(next[0], 0), started.keptForEnd, pending,
              ValueRange(next).drop_front());
}

Started Rotation::changeTile(const Ending &ending, ValueRange indices) {
  if (Schedule::of(sweep).tileStages < 2) {
    // A lone buffer is refilled only now, so finish this tile meanwhile.
    finishTile(ending);
    return startTile(indices);
  }
  LazyCopy previous = blank.with(keptForEnd, ending.kept);
  Values results;
  return startTile(
      indices, [&] { results = finishBack(previous, ending.pending); },
      [&] { emitEpilogue(previous, results); });
}

void Rotation::rewrite() {

  emptyBackLoadsPastTheEnd();
  findCarriedValues();
  ValueRange first = tiles.getInits();
  b.when(b.ne(first[0], 0), [&] {
    Values last = b.loop(
        startTile(first.drop_front()).flatten(),
        [&](ValueRange values) { return continueTile(takeStarted(values)); },
        [&](ValueRange values) {
          Ending ending = takeEnding(values);
          return changeTile(ending, values).flatten();
        });
    ValueRange values = last;
    finishTile(takeEnding(values));
  });
  keepCopiesApart(tiles->getParentOfType<KernelOp>());
  tiles.erase();
}

/// Whether `loop` is as attn-make-persistent leaves it.
static bool isTileLoop(scf::WhileOp loop) {
  auto next = dyn_cast_or_null<PlanOp>(loop.getYieldOp()->getPrevNode());
  auto test =
      loop.getConditionOp().getCondition().getDefiningOp<arith::CmpIOp>();
  return next && test && loop->use_empty() &&
         llvm::equal(next.getResults(), loop.getYieldOp().getOperands()) &&
         test.getPredicate() == arith::CmpIPredicate::ne &&
         test.getLhs() == loop.getBeforeArguments().front() &&
         getConstantNumber(test.getRhs()) == 0 &&
         llvm::equal(loop.getConditionOp().getArgs(),
                     loop.getBeforeArguments().drop_front());
}

namespace {
struct RotateLoops : attn::impl::RotateLoopsPassBase<RotateLoops> {
  void runOnKernel(KernelOp kernel) override {
    if (!Schedule::of(kernel).rotate)
      return;
    // A loop with one dot keeps the tensor cores busy as it is.
    auto sweeps =
        llvm::filter_to_vector(listOps<SweepOp>(kernel), [](SweepOp sweep) {
          return llvm::hasNItemsOrMore(sweep.getBody().getOps<DotOp>(), 2);
        });
    for (SweepOp sweep : sweeps) {
      if (deferProduct(sweep))
        continue;
      auto tiles = dyn_cast<scf::WhileOp>(sweep->getParentOp());
      StringRef reason = sweep->getParentOfType<ParallelOp>()
                             ? "attn-make-persistent has not run yet"
                             : "it is nested in another loop or branch, or "
                               "shares its tile with another such loop";
      if (tiles && sweeps.size() == 1 &&
          sweep->getParentRegion() == &tiles.getAfter() && isTileLoop(tiles)) {
        Rotation rotation(tiles, sweep);
        if (reason = rotation.analyze(); reason.empty())
          return rotation.rewrite();
      }
      emitRemark(sweep.getLoc(), Cost::Fraction)
          << "this loop's dots do not overlap from block to block, because "
          << reason;
    }
  }
};
} // namespace
