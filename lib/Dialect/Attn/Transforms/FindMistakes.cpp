//===- FindMistakes.cpp - Programs that are right only when small ---------===//
//
// With one block, one tile or one head, each of these gives the right result:
//
//   w = softmax.step(s); acc += dot(w, v)     acc misses the rescaling
//   for cols in tiles(N): acc = dot(w, v)     only the last block counts
//   for h in parallel(H): o[0] = f(h)         the iterations race
//   for rows in ...: y[rows] = cumsum(...)    each tile starts anew
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Axes.h"
#include "attn/Dialect/Attn/Transforms/Overlap.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_FINDMISTAKESPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

namespace {
/// Follows which state of a softmax each tile is scaled to. Weights are
/// exp(score - r), and r changes with every step.
class ScaleChecker {
public:
  void check(Block &block);

private:
  void check(Operation *op);
  void checkLoop(ForOp loop);
  void passOn(ValueRange from, ValueRange to);
  void expect(Operation *user, Value tile, Value state);

  DenseMap<Value, Value> scales;
  bool isQuiet = false;
};
} // namespace

/// The `attn.softmax.init` that a state comes from.
static Value getRoot(Value state) {
  while (true) {
    SmallVector<Value> incoming = getIncomingValues(state);
    auto step = state.getDefiningOp<SoftmaxStepOp>();
    if (!step && incoming.empty())
      return state;
    state = step ? step.getState() : incoming[0];
  }
}

/// The same state, where loops and branches only hand it through.
static Value skipUnchanged(Value state) {
  SmallVector<Value> incoming = getIncomingValues(state);
  if (incoming.empty())
    return state;
  auto loop = dyn_cast<ForOp>(getOwner(state));
  auto isUnchanged = [](Value yielded, Operation *around) {
    return llvm::none_of(getSources(yielded,
                                    [&](Value source) {
                                      return !isDefinedIn(source, around) ||
                                             !isa<SoftmaxType>(
                                                 source.getType());
                                    }),
                         [&](Value source) {
                           return source.getDefiningOp<SoftmaxStepOp>() &&
                                  isa<SoftmaxType>(source.getType()) &&
                                  isDefinedIn(source, around);
                         });
  };
  return (loop || isUnchanged(incoming[0], getOwner(state))) &&
                 isUnchanged(incoming[1], getOwner(state))
             ? skipUnchanged(incoming[0])
             : state;
}

void ScaleChecker::expect(Operation *user, Value tile, Value state) {
  Value scale = scales.lookup(tile);
  if (!scale || skipUnchanged(scale) == skipUnchanged(state) ||
      std::exchange(isQuiet, true))
    return;
  emitWarning(user->getLoc(),
              getRoot(scale) == getRoot(state)
                  ? "this uses a sum of softmax weights that a later step did "
                    "not rescale, so it is wrong for more than one block; "
                    "write 'weights, acc = softmax.step(scores, acc)'"
                  : "this mixes one softmax's weights with another softmax, "
                    "whose scale is unrelated; normalize() each with its own");
}

/// Tiles that go along with their state stay scaled to it.
void ScaleChecker::passOn(ValueRange from, ValueRange to) {
  for (auto [tile, next] : llvm::zip(from, to))
    if (Value scale = scales.lookup(tile)) {
      size_t state = llvm::find(from, scale) - from.begin();
      scales[next] = state < from.size() ? to[state] : scale;
    }
}

void ScaleChecker::checkLoop(ForOp loop) {
  passOn(loop.getInits(), loop.getCarried());
  // The first round finds what the second is handed.
  for (int round = 0; round < 2; ++round) {
    check(*loop.getBody());
    passOn(loop.getYielded(),
           round == 0 ? ValueRange(loop.getCarried()) : loop.getResults());
  }
}

void ScaleChecker::check(Operation *op) {
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    scales[step.getWeights()] = step.getNext();
  } else if (auto rescale = dyn_cast<SoftmaxRescaleOp>(op)) {
    if (auto step = rescale.getFactor().getDefiningOp<SoftmaxStepOp>()) {
      expect(op, rescale.getSource(), step.getState());
      scales[rescale] = step.getNext();
    }
  } else if (auto normalize = dyn_cast<SoftmaxNormalizeOp>(op)) {
    expect(op, normalize.getSource(), normalize.getState());
  } else if (auto loop = dyn_cast<ForOp>(op)) {
    checkLoop(loop);
  } else if (op->getNumRegions() > 0) {
    for (Region &region : op->getRegions())
      for (Block &block : region) {
        check(block);
        passOn(block.getTerminator()->getOperands(), op->getResults());
      }
  } else if (auto store = dyn_cast<StoreOp>(op)) {
    if (scales.contains(store.getValue()) && !std::exchange(isQuiet, true))
      emitWarning(op->getLoc(),
                  "this stores softmax weights, or a sum of them, whose scale "
                  "the compiler picks; use normalize() first");
  } else if (op->getNumResults() == 1) {
    auto scaled = llvm::filter_to_vector(op->getOperands(), [&](Value operand) {
      return scales.contains(operand);
    });
    for (Value operand : scaled)
      expect(op, operand, scales.lookup(scaled[0]));
    // The scale cancels in a ratio, and means nothing to a comparison with
    // zero.
    if (!scaled.empty() && !isa<arith::CmpFOp>(op) &&
        !(isa<arith::DivFOp>(op) && scaled.size() == 2))
      scales[op->getResult(0)] = Value(scales.lookup(scaled[0]));
  }
}

void ScaleChecker::check(Block &block) {
  for (Operation &op : block.without_terminator())
    check(&op);
}

static void checkRace(StoreOp store) {
  ValueSet ofValue = getSources(store.getValue());
  for (Value item : getLoopIndices(store, /*parallel=*/true)) {
    if (!getDomain(item) || picksPlace(store, item) || !ofValue.contains(item))
      continue;
    emitWarning(store.getLoc(),
                "several parallel iterations store different values to this "
                "place, and any of them may win; index it by every parallel "
                "index, or add with '+='");
    return;
  }
}

/// Warns of a carried value that each block overwrites.
static void checkCarried(ForOp loop) {
  if (llvm::none_of(loop.getItems(),
                    [](Value item) { return getDomain(item).getOpen(); }))
    return;
  for (auto [carried, next, result] :
       llvm::zip(loop.getCarried(), loop.getYielded(), loop.getResults()))
    if (isTile(next.getType()) && !result.use_empty() &&
        isDefinedIn(next, loop) && !getSources(next, [&](Value value) {
                                      return !isDefinedIn(value, loop);
                                    }).contains(carried))
      emitWarning(next.getLoc(),
                  "each block overwrites this, so after the loop it holds only "
                  "the last block's value; did you mean '+='?");
}

static void checkScan(ScanOp scan) {
  StringAttr axis = getSide(scan.getType(), 1).axis;
  Value range = axis ? findRange(scan, axis) : Value();
  if (!range || !getDomain(range) || !getDomain(range).getOpen())
    return;
  auto loop = dyn_cast<ForOp>(getOwner(range));
  if (!loop || loop.getInits().empty())
    emitWarning(
        scan.getLoc(),
        "this scan starts anew in each tile, whose size the compiler picks; "
        "carry a total through a loop in order, or pin the size");
}

namespace {
struct FindMistakes : attn::impl::FindMistakesPassBase<FindMistakes> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    if (!isOpen(getOperation()))
      return;
    ScaleChecker().check(*getOperation().getBody());
    getOperation().walk([](Operation *op) {
      if (auto store = dyn_cast<StoreOp>(op); store && !store.getAdds())
        checkRace(store);
      else if (auto loop = dyn_cast<ForOp>(op))
        checkCarried(loop);
      else if (auto scan = dyn_cast<ScanOp>(op))
        checkScan(scan);
    });
  }
};
} // namespace
