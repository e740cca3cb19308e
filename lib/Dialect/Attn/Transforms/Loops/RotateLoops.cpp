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
// Any loop but a tile's only one is rotated where it stands.
//
//===----------------------------------------------------------------------===//

#include "Rotation.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

#include "mlir/Transforms/RegionUtils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_ROTATELOOPSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

namespace {
/// Carries a rotation on from each tile into the next, which passes two lists.
/// A `started` tile has run its first front: it is the values kept for its end
/// and for its sweep, its run, and what the front hands on. Of an `ending` one
/// only the last back and the epilogue are left: it is the values kept for its
/// end, and what the last front hands on.
class TileRotation : Rotation {
public:
  explicit TileRotation(const Rotation &rotation) : Rotation(rotation) {}
  void rewrite();

private:
  void emptyBackLoadsPastTheEnd();
  void findKeptValues();
  Values startTile(
      ValueRange indices, function_ref<void()> afterDots = [] {},
      function_ref<void()> afterFront = [] {});
  void emitEpilogue(const LazyCopy &tile, ValueRange results);
  void finishTile(ValueRange ending);
  Values continueTile(ValueRange started);
  Values changeTile(ValueRange ending, ValueRange indices);

  scf::WhileOp tiles = cast<scf::WhileOp>(sweep->getParentOp());
  LazyCopy blank{b, [this](Operation *op) {
                   return tiles.getAfter().isAncestor(op->getParentRegion());
                 }};
  /// The prologue's values that the later blocks need, and those that the last
  /// back and the epilogue need.
  Values keptForSweep, keptForEnd;
};
} // namespace

void TileRotation::emptyBackLoadsPastTheEnd() {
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

void TileRotation::findKeptValues() {
  ValueSet sweepInputs, endInputs = backValues;
  getUsedValuesDefinedAbove(sweep->getRegions(), sweepInputs);
  sweepInputs.insert(sweep.getCount());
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

/// Emits a prologue and a first front, and gives the started tile.
Values TileRotation::startTile(ValueRange indices,
                               function_ref<void()> afterDots,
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
  prefetchVectors(front);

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
      if (isWrite(&op))
        front.get(join(op.getOperands()));
    b.when(isReal, [&] { emitStores(front); });
  }
  afterFront();
  for (size_t i : llvm::seq(handed.size()))
    if (isAccumulator(i))
      hand(i);
  return join(tile.get(join(keptForEnd, keptForSweep)), run.flatten(), pending);
}

void TileRotation::emitEpilogue(const LazyCopy &tile, ValueRange results) {
  LazyCopy end = tile.with(sweep.getResults(), results);
  Operation *nextTile = tiles.getYieldOp()->getPrevNode();
  for (Operation *op = sweep->getNextNode(); op != nextTile;
       op = op->getNextNode())
    end.clone(op);
}

void TileRotation::finishTile(ValueRange ending) {
  LazyCopy tile = blank.with(keptForEnd, takeFront(ending, keptForEnd.size()));
  emitEpilogue(tile, finishBack(tile, ending));
}

/// Gives whether there is a next tile, this one's ending, and the next one's
/// indices.
Values TileRotation::continueTile(ValueRange started) {
  ValueRange forEnd = takeFront(started, keptForEnd.size()),
             forSweep = takeFront(started, keptForSweep.size());
  LazyCopy tile = blank.with(keptForEnd, forEnd).with(keptForSweep, forSweep);
  Run run = Run::take(started);
  Values pending = sweepTheRest(tile, run, started);
  Values next = tile.get(join(tiles.getYieldOp().getOperands()));
  return join(b.ne(next[0], 0), forEnd, pending, ValueRange(next).drop_front());
}

Values TileRotation::changeTile(ValueRange ending, ValueRange indices) {
  if (Schedule::of(sweep).tileStages < 2) {
    // A lone buffer is refilled only now, so finish this tile meanwhile.
    finishTile(ending);
    return startTile(indices);
  }
  LazyCopy previous =
      blank.with(keptForEnd, takeFront(ending, keptForEnd.size()));
  Values results;
  return startTile(
      indices, [&] { results = finishBack(previous, ending); },
      [&] { emitEpilogue(previous, results); });
}

void TileRotation::rewrite() {
  b.setInsertionPoint(tiles);
  emptyBackLoadsPastTheEnd();
  findHandedValues();
  findKeptValues();
  ValueRange first = tiles.getInits();
  b.when(b.ne(first[0], 0), [&] {
    size_t endingSize = keptForEnd.size() + handed.size();
    Values last = b.loop(
        startTile(first.drop_front()),
        [&](ValueRange started) { return continueTile(started); },
        [&](ValueRange values) {
          return changeTile(values.take_front(endingSize),
                            values.drop_front(endingSize));
        });
    finishTile(ValueRange(last).take_front(endingSize));
  });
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

/// The back of a tile with no blocks must do nothing, so it has no effects, and
/// each block makes its own operands.
static bool canCrossTiles(const Rotation &rotation) {
  auto tiles = dyn_cast<scf::WhileOp>(rotation.sweep->getParentOp());
  return tiles && rotation.sweep->getBlock() == tiles.getAfterBody() &&
         isTileLoop(tiles) && rotation.products.empty() &&
         llvm::all_of(rotation.backDots, [&](DotOp dot) {
           return dot.getLhs().getParentBlock() == rotation.body &&
                  dot.getRhs().getParentBlock() == rotation.body;
         });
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
      ScalarBuilder b(sweep.getLoc(), sweep);
      Rotation rotation(b, sweep);
      if (StringRef reason = rotation.analyze(); !reason.empty())
        emitRemark(sweep.getLoc(), Cost::Fraction)
            << "this loop's dots do not overlap from block to block, because "
            << reason;
      else if (sweeps.size() == 1 && canCrossTiles(rotation))
        TileRotation(rotation).rewrite();
      else
        rotation.rewrite();
    }
    // A ring frees its buffers in order, so no load may outlive later copies of
    // itself. One would, if CSE merged two copies that read the same tile.
    for (auto [copy, load] : llvm::enumerate(listOps<LoadOp>(kernel)))
      if (!sweeps.empty() && load.getStream())
        load.setCopy(copy);
  }
};
} // namespace
