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

#include "SoftmaxScales.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_FINDMISTAKESPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// Whether the place of a store, or its running at all, seems to follow a
/// parallel `item`. This is a guess, which is false only if iterations plainly
/// share a place.
static bool picksPlace(StoreOp store, Value item) {
  // A branch or a loop around the store may leave it to one iteration.
  SmallVector<Value> place(store.getIndices());
  for (Operation *op = store->getParentOp(); !isa<ForallOp, KernelOp>(op);
       op = op->getParentOp())
    llvm::append_range(
        place, op->getOperands().take_front(
                   isa<ForOp>(op) ? cast<ForOp>(op).getDomains().size() : 1));
  ValueSet all = getSources(place);
  ValueSet undivided = getSources(place, [](Value value) {
    return isa_and_nonnull<DivOp, ModOp>(value.getDefiningOp());
  });
  auto has = [&](auto isOp) {
    return llvm::any_of(all, [&](Value value) {
      return value.getDefiningOp() && isOp(value.getDefiningOp()) &&
             getSources(value).contains(item);
    });
  };
  return runsOnce(item) || undivided.contains(item) ||
         (all.contains(item) &&
          (isa<RangeType>(item.getType()) ||
           (has(llvm::IsaPred<DivOp>) && has(llvm::IsaPred<ModOp>))));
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
  Value range = findRange(scan, getSide(scan.getType(), 1).axis);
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
  void runOnKernel(KernelOp kernel) override {
    markAllAnalysesPreserved();
    if (failed(checkSoftmaxScales(kernel)))
      return signalPassFailure();
    kernel.walk([](Operation *op) {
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
