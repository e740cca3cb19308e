//===- VerifyOwnership.cpp - Proves the use of slots and pending tiles ----===//
//
// Walks the program with the queue of slots that each ring has lent and the
// queue of dots in flight. A loop must leave both as it found them, so the
// proof holds for any trip count. Each role is this program with ops deleted,
// so the earliest unfinished event can always run: rings cause no deadlock.
// docs/rationale.md extends that to turns and to the planner.
//
//===----------------------------------------------------------------------===//

#include "Utils.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_VERIFYOWNERSHIPPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

namespace {
struct Holdings {
  /// Goes through `block`, and passes what that yields into `to`.
  LogicalResult follow(Block &block, ValueRange to);
  LogicalResult verifyOp(Operation *op);
  LogicalResult verifyRegions(Operation *op);
  LogicalResult verifyRelease(ReleaseOp release);
  void pass(ValueRange from, ValueRange to);
  SmallVector<Value> getSlotsOf(RingOp ring) const;
  LogicalResult expect(const Holdings &other, Operation *where) const;

  SlotCounter count;
  /// Both oldest first.
  SmallVector<Value> slots;
  SmallVector<MmaOp> dots;
};
} // namespace

void Holdings::pass(ValueRange from, ValueRange to) {
  for (auto [before, after] : llvm::zip(from, to))
    llvm::replace(slots, before, after);
}

SmallVector<Value> Holdings::getSlotsOf(RingOp ring) const {
  return llvm::filter_to_vector(slots, [&](Value slot) {
    return ring && ring.sharesBuffers(getRingOf(slot));
  });
}

LogicalResult Holdings::expect(const Holdings &other, Operation *where) const {
  for (Value slot : llvm::concat<const Value>(slots, other.slots))
    if (RingOp ring = getRingOf(slot);
        getSlotsOf(ring) != other.getSlotsOf(ring))
      return where->emitError("the slots of ring '")
             << ring.getLabel()
             << "' that are held here differ from path to path";
  return success();
}

LogicalResult Holdings::verifyRelease(ReleaseOp release) {
  RingOp ring = getRingOf(release.getSlot());
  if (getSlotsOf(ring).front() != release.getSlot())
    return release.emitError("ring '")
           << ring.getLabel()
           << "' must be released in the order of its fetches";
  for (MmaOp dot : dots)
    if (llvm::is_contained(dot->getOperands(), release.getSlot()))
      return release.emitError("this slot is released while a dot still reads "
                               "it; await the dot first");
  llvm::erase(slots, release.getSlot());
  return success();
}

LogicalResult Holdings::verifyRegions(Operation *op) {
  if (!dots.empty())
    return dots.front().emitError(
        "this dot must be awaited before the next loop or branch");
  if (isa<scf::ForOp, scf::WhileOp>(op)) {
    auto loop = cast<LoopLikeOpInterface>(op);
    pass(loop.getInits(), loop.getRegionIterArgs());
    Holdings entry = *this;
    // What goes into the last region is also what leaves the loop.
    Block &body = op->getRegions().back().front();
    ValueRange passed = body.getArguments().take_back(op->getNumResults());
    if (isa<scf::WhileOp>(op) &&
        failed(follow(op->getRegion(0).front(), passed)))
      return failure();
    Holdings again = *this;
    pass(passed, op->getResults());
    return failure(failed(again.follow(body, loop.getRegionIterArgs())) ||
                   failed(again.expect(entry, op)));
  }
  if (auto branch = dyn_cast<scf::IfOp>(op)) {
    Holdings other = *this;
    return failure(
        failed(follow(*branch.thenBlock(), branch.getResults())) ||
        (branch.elseBlock() &&
         failed(other.follow(*branch.elseBlock(), branch.getResults()))) ||
        failed(expect(other, op)));
  }
  if (llvm::any_of(llvm::drop_end(attn::listOps(op)), [](Operation *inner) {
        return isa<HopperDialect>(inner->getDialect());
      }))
    return op->emitOpError("cannot hold hopper ops in a sequential program");
  return success();
}

LogicalResult Holdings::verifyOp(Operation *op) {
  for (Value operand : isQuietBranch(op)
                           ? attn::getInputs(op).takeVector()
                           : llvm::to_vector<0>(op->getOperands())) {
    if (isa<SlotType>(operand.getType()) && !llvm::is_contained(slots, operand))
      return op->emitError(
          "this uses a slot that was already released or passed on");
    if (isa<PendingType>(operand.getType()) && !isa<AwaitOp>(op) &&
        !(isa<MmaOp>(op) &&
          llvm::is_contained(dots, operand.getDefiningOp<MmaOp>())))
      return op->emitError("a pending tile can only be awaited");
  }
  for (Value result : op->getResults())
    if (isa<SlotType>(result.getType()) && !getRingOf(result))
      return op->emitError("a slot must come from one ring on every path");
  if (fillsSlot(op)) {
    RingOp ring = getRingOf(op->getResult(0));
    slots.push_back(op->getResult(0));
    return count(op, ring, std::ssize(getSlotsOf(ring)));
  }
  if (auto release = dyn_cast<ReleaseOp>(op))
    return verifyRelease(release);
  if (auto dot = dyn_cast<MmaOp>(op)) {
    dots.push_back(dot);
  } else if (auto await = dyn_cast<AwaitOp>(op)) {
    if (dots.empty() || dots.front().getPending() != await.getPending())
      return op->emitError(
          "dots must be awaited once each, in the order they were started");
    dots.erase(dots.begin());
  } else if (op->getNumRegions() > 0 && !isQuietBranch(op)) {
    return verifyRegions(op);
  }
  return success();
}

LogicalResult Holdings::follow(Block &block, ValueRange to) {
  for (Operation &op : block)
    if (failed(verifyOp(&op)))
      return failure();
  if (!dots.empty())
    return dots.front().emitError("this dot is never awaited");
  ValueRange yielded = block.getTerminator()->getOperands();
  for (Value slot : slots)
    if (slot.getParentBlock() == &block && llvm::count(yielded, slot) != 1)
      return emitError(slot.getLoc(),
                       "this slot must be released, or passed on once");
  pass(yielded.take_back(to.size()), to);
  return success();
}

LogicalResult hopper::traceOwnership(attn::KernelOp kernel, SlotCounter count) {
  return Holdings{count}.follow(*kernel.getBody(), {});
}

static LogicalResult checkDepth(Operation *op, RingOp ring, int64_t held) {
  if (held <= ring.getType().getDepth())
    return success();
  return op->emitError("ring '")
         << ring.getLabel() << "' has " << ring.getType().getDepth()
         << " buffers, all held here";
}

namespace {
struct VerifyOwnership
    : hopper::impl::VerifyOwnershipPassBase<VerifyOwnership> {
  void runOnKernel(attn::KernelOp kernel) override {
    markAllAnalysesPreserved();
    if (failed(traceOwnership(kernel, checkDepth)))
      signalPassFailure();
  }
};
} // namespace
