//===- SizeTiles.cpp - Closes the open form -------------------------------===//
//
//   %d = domain 0 to %n open block       scf.for %j in 0 to ceil(%n / 64) {
//   for %cols in %d {              =>      %cols = range %j * 64 to %n
//     ... tensor<128x128, _, cols>         ... tensor<128x64>
//   }                                    }
//
//===----------------------------------------------------------------------===//

#include "SizeTiles.h"

#include "../Loops/Loops.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Telescopes.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"
#include <numeric>

namespace mlir::attn {
#define GEN_PASS_DEF_SIZETILESPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

namespace {
/// The arithmetic of one domain.
class Tiling {
public:
  Tiling(ScalarBuilder &b, DomainOp domain);
  /// With `mayShift`, the ragged range of open rows may come first.
  Value getItem(Value index, bool mayShift = false);

  Value count;

private:
  ScalarBuilder &b;
  DomainOp domain;
  int64_t size;
  /// Where the first range begins, which for aligned ones may be before the
  /// start.
  Value origin;
};
} // namespace

Tiling::Tiling(ScalarBuilder &b, DomainOp domain)
    : b(b), domain(domain),
      size(domain.getRangeType() ? domain.getRangeType().getSize() : 1),
      origin(domain.getStart()) {
  if (domain.getAligned() && getConstantNumber(origin) != 0)
    origin = b.mul(b.emit<DivOp>(origin, b.i64(size)), size);
  Value length = b.clamp(b.sub(domain.getStop(), origin), 0, INT32_MAX);
  count = b.narrow(b.udiv(b.add(length, size - 1), size));
}

Value Tiling::getItem(Value index, bool mayShift) {
  Value start = domain.getStart(), stop = domain.getStop();
  Value offset = b.widen(index);
  // The maximum shows that no position lies before the origin.
  if (domain.getReversed())
    offset = b.max(b.sub(b.sub(b.widen(count), 1), offset), 0);
  Value first = b.add(origin, b.mul(offset, size));
  if (!domain.getRangeType())
    return first;

  // Under a causal mask the first tile is the cheapest, so let it be the ragged
  // one. Shifting by whole granules keeps the diagonal on the key blocks' grid.
  // Tiles of a power of two divide the usual lengths, and need no shift.
  auto type = RangeType::get(b.getContext(), size);
  int64_t granule = std::gcd<int64_t>(size, Schedule::of(domain).block);
  if (!mayShift || domain.getOpen() != OpenSize::Rows || granule % 16 != 0 ||
      domain.getAligned() || domain.getReversed() || domain.getObserved() ||
      domain.getDivides() || llvm::isPowerOf2_64(size))
    return RangeOp::create(b, type, first, stop,
                           origin == start ? nullptr : start);
  Value covered = b.mul(b.widen(count), size);
  Value spare = b.narrow(b.sub(covered, b.sub(stop, start)));
  first = b.sub(first, b.mul(b.widen(b.udiv(spare, granule)), granule));
  return RangeOp::create(b, type, first, stop, start);
}

static SmallVector<Tiling> getTilings(ScalarBuilder &b, ValueRange domains) {
  return llvm::map_to_vector(domains, [&](Value domain) {
    return Tiling(b, domain.getDefiningOp<DomainOp>());
  });
}

/// The range along which all the tiles that `loop` carries lie, if there is
/// one.
static Value findCarriedRows(ForOp loop) {
  SmallVector<StringAttr> axes;
  for (Type type : loop.getResultTypes())
    axes.push_back(getSide(getShapeOf(type), 0).axis);
  return !axes.empty() && llvm::all_equal(axes) ? findRange(loop, axes[0])
                                                : Value();
}

static Value allowSplit(ScalarBuilder &b, ForOp loop, Value count,
                        EndsOp rows) {
  auto range = dyn_cast<RangeType>(loop.getItems().back().getType());
  auto blocks = static_cast<int32_t>(
      llvm::divideCeil(*loop.getSplit(), range ? range.getSize() : 1));
  return SplitOp::create(b, count, rows ? rows->getOperand(0) : Value(),
                         blocks ? b.getI32IntegerAttr(blocks) : nullptr);
}

static void closeLoop(ScalarBuilder &b, ForOp loop, EndsOp carriedRows) {
  SmallVector<Tiling> tilings = getTilings(b, loop.getDomains());
  auto counts = llvm::map_to_vector<6>(tilings, std::mem_fn(&Tiling::count));
  Value count = counts.size() == 1
                    ? counts[0]
                    : b.narrow(b.min(multiplyWide(b, counts), INT32_MAX));
  if (loop.getSplit())
    count = allowSplit(b, loop, count, carriedRows);
  Value zero = b.i32(0), one = b.i32(1);
  auto closed =
      scf::ForOp::create(b, zero, count, one, loop.getInits(),
                         [](OpBuilder &, Location, Value, ValueRange) {});

  b.setInsertionPointToStart(closed.getBody());
  Values items;
  for (auto [tiling, index] :
       llvm::zip(tilings, toDigits(b, closed.getInductionVar(), counts)))
    items.push_back(tiling.getItem(index));
  for (QueueOp queue : loop.getOps<QueueOp>())
    queue.getStepMutable().assign(closed.getInductionVar());
  IRRewriter(b).mergeBlocks(loop.getBody(), closed.getBody(),
                            join(items, closed.getRegionIterArgs()));
  Operation *yield = &closed.getBody()->back();
  scf::YieldOp::create(b, yield->getOperands());
  yield->erase();
  loop.replaceAllUsesWith(closed.getResults());
}

static void closeParallel(ScalarBuilder &b, ForallOp loop) {
  SmallVector<Tiling> tilings = getTilings(b, loop.getDomains());
  auto closed = ParallelOp::create(
      b, llvm::map_to_vector(tilings, std::mem_fn(&Tiling::count)));
  Block *body = b.createBlock(&closed.getRegion());
  Values items;
  for (Tiling &tiling : tilings) {
    Value index = body->addArgument(b.getI32Type(), b.getLoc());
    items.push_back(
        tiling.getItem(index, /*mayShift=*/&tiling == &tilings.back()));
  }
  IRRewriter(b).mergeBlocks(loop.getBody(), body, items);
}

/// The range that `op` takes, if any, is an `attn.range` by now.
static void closeRangeOp(ScalarBuilder &b, Operation *op) {
  auto range = op->getOperand(0).getDefiningOp<RangeOp>();
  Values results;
  if (auto span = dyn_cast<SpanOp>(op)) {
    results = {RangeOp::create(b, span.getType(), span.getStart(),
                               span.getStop(), nullptr)};
  } else if (auto shift = dyn_cast<ShiftOp>(op)) {
    auto bounds = llvm::map_to_vector(range->getOperands(), [&](Value bound) {
      return b.add(bound, shift.getDistance());
    });
    results = {RangeOp::create(b, TypeRange(range.getType()), bounds)};
  } else {
    results = {
        range.getStart() ? b.max(range.getFirst(), range.getStart())
                         : range.getFirst(),
        b.min(b.add(range.getFirst(), range.getSize()), range.getStop())};
  }
  op->replaceAllUsesWith(results);
}

/// Drops what only a derivation reads.
static void dropHints(KernelOp kernel) {
  if (!containsOp<DetachOp, AnywhereOp>(kernel))
    return;
  for (DetachOp detach : listOps<DetachOp>(kernel))
    detach.replaceAllUsesWith(detach.getValue());
  for (AnywhereOp question : listOps<AnywhereOp>(kernel))
    question.replaceAllUsesWith(
        ScalarBuilder(question.getLoc(), question).i1(true));
  keepOnly(kernel, [](Operation *op) {
    return op->getNumRegions() == 0 && !isMemoryEffectFree(op);
  });
}

/// Keeps what only the open form shows of a user's own softmax.
static void markGuards(ForOp loop) {
  std::optional<Telescope> telescope = Telescope::of(loop);
  if (telescope && llvm::all_of(telescope->updates, [&](auto &update) {
        return update.combiner != Combiner::Sum ||
               getConstantNumber(loop.getInits()[update.carried]) == 0;
      }))
    for (Operation *guard : telescope->guards)
      guard->setAttr(kGuardAttribute, UnitAttr::get(loop.getContext()));
}

static void closeOpenOps(KernelOp kernel) {
  ScalarBuilder b(kernel.getLoc(), kernel);
  SmallVector<Operation *> open;
  // For a loop that may be split, the range that its carried tiles lie along.
  DenseMap<Operation *, EndsOp> carriedRows;
  kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
    // A use of the range follows it when it is replaced.
    if (auto loop = dyn_cast<ForOp>(op);
        loop && loop.getSplit() && findCarriedRows(loop)) {
      b.setInsertionPoint(loop);
      open.push_back(carriedRows[loop] =
                         EndsOp::create(b, findCarriedRows(loop)));
    }
    if (isa<ForOp, ForallOp, SpanOp, ShiftOp, EndsOp>(op))
      open.push_back(op);
  });

  auto sizes = getOpenSizes(kernel, Schedule::of(kernel));
  changeSides(kernel, [&](Side side) {
    return Side{sizes.lookup_or(side.axis, side.size)};
  });
  for (Operation *op : open) {
    b.setInsertionPoint(op);
    b.setLoc(op->getLoc());
    if (auto loop = dyn_cast<ForOp>(op))
      closeLoop(b, loop, carriedRows.lookup(loop));
    else if (auto parallel = dyn_cast<ForallOp>(op))
      closeParallel(b, parallel);
    else
      closeRangeOp(b, op);
  }
  llvm::for_each(llvm::reverse(open), std::mem_fn(&Operation::erase));
  kernel.walk([](DomainOp domain) {
    if (domain->use_empty())
      domain.erase();
  });
}

namespace {
struct SizeTiles : attn::impl::SizeTilesPassBase<SizeTiles> {
  void runOnKernel(KernelOp kernel) override {
    dropHints(kernel);
    kernel.walk(markGuards);
    if (failed(maskTails(kernel)))
      return signalPassFailure();
    closeOpenOps(kernel);
    expandSolves(kernel);
  }
};
} // namespace
