//===- RerollLoops.cpp - Leaves a role one copy of its work for a block ---===//
//
//   f(%a)
//   while runs from %a + 1 {             while runs from %a {
//     for %j in masked { f(%j) }    =>     for %j in both { f(%j) }
//     for %j in full { f(%j) }           }
//   }
//
// Masks and rotation copy a loop's body for the consumers' sake. A short tile
// runs through more code than an SM caches, and is bound by fetching it.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Hopper/Transforms/Passes.h"

#include "attn/Dialect/Attn/Transforms/Utils.h"
#include "llvm/ADT/SetOperations.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_REROLLLOOPSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

using Ops = SmallVector<Operation *>;

static void joinLoops(scf::ForOp second) {
  auto first = dyn_cast_or_null<scf::ForOp>(second->getPrevNode());
  if (!first || first.getUpperBound() != second.getLowerBound() ||
      first.getConstantStep() != 1 || second.getConstantStep() != 1 ||
      !llvm::equal(first.getResults(), second.getInits()) ||
      !llvm::all_of(first.getResults(), std::mem_fn(&Value::hasOneUse)) ||
      !OperationEquivalence::isRegionEquivalentTo(
          &first.getRegion(), &second.getRegion(),
          OperationEquivalence::IgnoreLocations))
    return;
  attn::ScalarBuilder b(second.getLoc(), second);
  Value middle = second.getLowerBound();
  second.setLowerBound(b.min(first.getLowerBound(), middle));
  second.setUpperBound(b.max(second.getUpperBound(), middle));
  IRRewriter(first).replaceOp(first, first.getInits());
}

static bool hasEffects(Operation *op) { return !isMemoryEffectFree(op); }

namespace {
/// Compares a loop's body with what may be a copy of it outside.
struct Comparison {
  bool isSame(Value own, Value copy) {
    if (own == copy || copies.lookup(own) == copy)
      return true;
    Operation *op = own.getDefiningOp(), *other = copy.getDefiningOp();
    return op && other && op->getNumResults() == 1 && !hasEffects(op) &&
           isSame(op, other);
  }
  bool isSame(Operation *own, Operation *copy) {
    return OperationEquivalence::isEquivalentTo(
        own, copy, [&](Value x, Value y) { return success(isSame(x, y)); },
        [&](Value x, Value y) { copies[x] = y; },
        OperationEquivalence::IgnoreLocations);
  }

  DenseMap<Value, Value> copies;
};
} // namespace

/// Erases the copy of the loop's body that stands just before or after `runs`,
/// if there is one, and nothing else needs it or the loop's results.
static bool eraseCopy(scf::WhileOp runs, scf::ForOp loop, bool isAfter,
                      Comparison comparison) {
  auto listEffects = [](auto &&ops) -> Ops {
    return llvm::filter_to_vector(llvm::make_pointer_range(ops), hasEffects);
  };
  Ops own = listEffects(*loop.getBody()), all = listEffects(*runs->getBlock());
  size_t place = llvm::find(all, runs) - all.begin();
  ArrayRef<Operation *> copy =
      isAfter ? ArrayRef(all).drop_front(place + 1).take_front(own.size())
              : ArrayRef(all).take_front(place).take_back(own.size());
  if (own.empty() || !llvm::equal(own, copy, [&](Operation *x, Operation *y) {
        return comparison.isSame(x, y);
      }))
    return false;

  SetVector<Operation *> dead;
  auto isDead = [&](Operation *op) {
    return llvm::all_of(op->getUsers(), [&](Operation *user) {
      return dead.contains(runs->getBlock()->findAncestorOpInBlock(*user));
    });
  };
  for (Operation &op : llvm::reverse(runs->getBlock()->without_terminator()))
    if (isDead(&op) && (!hasEffects(&op) || llvm::is_contained(copy, &op)))
      dead.insert(&op);
  if (!isDead(runs) || !llvm::set_is_subset(copy, dead))
    return false;
  llvm::for_each(dead, std::mem_fn(&Operation::erase));
  return true;
}

/// `begin` is where each run starts.
static void takeFirstBlock(scf::WhileOp runs, scf::ForOp loop,
                           BlockArgument begin) {
  OpOperand &init = runs.getInitsMutable()[begin.getArgNumber()];
  auto second = init.get().getDefiningOp<arith::AddIOp>();
  if (second && attn::getConstantNumber(second.getRhs()) == 1 &&
      loop.getNumResults() == 0 &&
      eraseCopy(runs, loop, /*isAfter=*/false,
                {{{loop.getInductionVar(), second.getLhs()}}}))
    init.set(second.getLhs());
}

/// A role that lags by a block does the last one in a further iteration.
static void takeLastBlock(scf::WhileOp runs, scf::ForOp loop) {
  Comparison comparison;
  for (auto [handed, result] :
       llvm::zip(runs.getConditionOp().getArgs(), runs.getResults()))
    if (handed.getDefiningOp() == loop)
      comparison.copies[loop.getTiedLoopRegionIterArg(cast<OpResult>(handed))] =
          result;
  auto goesOn =
      runs.getConditionOp().getCondition().getDefiningOp<arith::CmpIOp>();
  if (!goesOn || goesOn->getPrevNode() != loop ||
      !llvm::all_of(loop->getUsers(), llvm::IsaPred<scf::ConditionOp>) ||
      !eraseCopy(runs, loop, /*isAfter=*/true, comparison))
    return;
  goesOn->moveBefore(loop);
  attn::ScalarBuilder b(loop.getLoc(), loop);
  Value end = loop.getUpperBound();
  loop.setUpperBound(b.select(goesOn, end, b.add(end, 1)));
}

static void reroll(scf::WhileOp runs) {
  Block *body = runs.getBeforeBody();
  auto loops = llvm::to_vector(body->getOps<scf::ForOp>());
  auto begin = loops.empty()
                   ? nullptr
                   : dyn_cast<BlockArgument>(loops[0].getLowerBound());
  if (!begin || begin.getOwner() != body)
    return;
  joinLoops(loops.back());
  if (llvm::count_if(llvm::make_pointer_range(*body), hasEffects) != 1)
    return;
  takeFirstBlock(runs, loops.back(), begin);
  takeLastBlock(runs, loops.back());
}

namespace {
struct RerollLoops : hopper::impl::RerollLoopsPassBase<RerollLoops> {
  void runOnKernel(attn::KernelOp kernel) override {
    // Erasing a copy may erase the loops in it.
    kernel.walk([](Block *block) {
      for (Operation *op = &block->front(); op; op = op->getNextNode())
        if (auto runs = dyn_cast<scf::WhileOp>(op))
          reroll(runs);
    });
  }
};
} // namespace
