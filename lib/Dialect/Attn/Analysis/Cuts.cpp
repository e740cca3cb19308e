//===- Cuts.cpp - Whether a program can see its tile sizes ----------------===//
//
// A reduction or a dot along a range gives a part of a whole. The cuts stay
// unseen as long as parts are only joined, in their own way, into a carried
// total or by add-stores, and nothing looks at a total before the loop ends.
// The exceptions are a scan that the total of the blocks before it completes,
// and rescalings that cancel.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Axes.h"

#include "attn/Dialect/Attn/Analysis/Telescopes.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
/// A value that depends on the cuts.
struct Part {
  bool operator==(const Part &) const = default;

  /// How it joins others. A total has none until the first has joined it.
  std::optional<Combiner> combiner;
  /// For a total, the carried value that it continues.
  Value total;
};

/// A block's scan, or the total that completes it, perhaps joined with more.
struct Half {
  Value total;
  bool isScan = false;
};

class Tracer {
public:
  explicit Tracer(Value item) : loop(getOwner(item)), axis(getAxis(item)) {}

  SmallVector<Operation *> run();

private:
  bool runsAlong(Value tile) const {
    return getSide(tile.getType(), 1).axis == axis;
  }
  void visit(Block &block);
  /// These are false if the cuts show.
  bool visitRegions(Operation *op);
  bool visitStore(StoreOp store);
  bool visitWhole(Operation *op);
  bool visitParts(Operation *op);
  bool visitScan(ScanOp scan);
  bool visitHalves(Operation *op);
  bool unite(Value result, ValueRange choices);
  bool join(Operation *op, Combiner combiner);

  Operation *loop;
  StringAttr axis;
  DenseMap<Value, Part> parts;
  DenseMap<Value, Half> halves;
  /// How parts join each total.
  DenseMap<Value, Combiner> combiners;
  /// In a telescope, the terms that each op joins to a total, and how.
  DenseMap<Operation *, std::pair<Value, Combiner>> joins;
  SetVector<Operation *> observers;
};
} // namespace

static std::optional<Combiner> getCombiner(Operation *op) {
  return llvm::TypeSwitch<Operation *, std::optional<Combiner>>(op)
      .Case<arith::AddFOp, arith::SubFOp>([](auto) { return Combiner::Sum; })
      .Case([](arith::MulFOp) { return Combiner::Product; })
      .Case([](arith::MaximumFOp) { return Combiner::Max; })
      .Case([](arith::MinimumFOp) { return Combiner::Min; })
      .Default(std::nullopt);
}

/// `result` is one of `choices`, or lies beside them.
bool Tracer::unite(Value result, ValueRange choices) {
  auto found = llvm::find_if(
      choices, [&](Value choice) { return parts.contains(choice); });
  if (found == choices.end())
    return true;
  Part part = parts[result] = Part(parts[*found]);
  return llvm::all_of(choices, [&](Value choice) {
    return parts.contains(choice)
               ? parts[choice] == part
               : !part.total &&
                     getConstantNumber(choice) == getIdentity(*part.combiner);
  });
}

bool Tracer::join(Operation *op, Combiner combiner) {
  Value total;
  for (OpOperand &operand : op->getOpOperands()) {
    Part part = parts.lookup(operand.get());
    bool isSubtracted = isa<arith::SubFOp>(op) && operand.getOperandNumber();
    if (part.total) {
      if (std::exchange(total, part.total) || isSubtracted ||
          combiners.try_emplace(total, combiner).first->second != combiner)
        return false;
    } else if (part.combiner != combiner) {
      // An extreme may take in one value any number of times.
      if (part.combiner ||
          (combiner != Combiner::Max && combiner != Combiner::Min &&
           getConstantNumber(operand.get()) != getIdentity(combiner)))
        return false;
    }
  }
  parts[op->getResult(0)] = total ? Part{{}, total} : Part{combiner};
  return true;
}

bool Tracer::visitParts(Operation *op) {
  auto own = llvm::filter_to_vector(
      op->getOperands(), [&](Value value) { return parts.contains(value); });
  Part first = parts[own[0]];
  bool isOnlyFirst = own.size() == 1 && own[0] == op->getOperand(0);
  if (isa<BroadcastOp>(op) && own[0] == first.total &&
      runsAlong(op->getResult(0))) {
    halves[op->getResult(0)] = {first.total};
    return true;
  }
  if (op->getNumResults() == 0 || hasAxis(op->getResult(0).getType(), axis))
    return isa<PrintOp>(op);
  Value result = op->getResult(0);
  // A softmax keeps its state and its sums to one reference, whichever it is.
  if (isa<SoftmaxStepOp, SoftmaxRescaleOp>(op)) {
    parts[result] = first;
    return isOnlyFirst && first.total &&
           (isa<SoftmaxRescaleOp>(op) || runsAlong(op->getOperand(1)));
  }
  if (getCombiner(op) && (!isa<arith::MulFOp>(op) || own.size() == 2))
    return join(op, *getCombiner(op));
  if (isa<arith::SelectOp>(op))
    return unite(result, op->getOperands().drop_front());
  if (isa<ConcatOp>(op))
    return !first.total && unite(result, op->getOperands());
  parts[result] = first;
  auto reduce = dyn_cast<ReduceOp>(op);
  bool isLinear = isa<arith::MulFOp, arith::NegFOp, DotOp, PermuteOp>(op) ||
                  (isa<arith::DivFOp>(op) && isOnlyFirst);
  return own.size() == 1 && !first.total &&
         (isa<arith::ExtFOp, arith::TruncFOp, TransposeOp, BroadcastOp,
              SliceOp>(op) ||
          (reduce && reduce.getCombiner() == first.combiner) ||
          (isLinear && first.combiner == Combiner::Sum));
}

bool Tracer::visitWhole(Operation *op) {
  if (isa<EndsOp>(op))
    return getAxis(op->getOperand(0)) != axis;
  if (isa<AnyOp>(op))
    return !hasAxis(op->getOperand(0).getType(), axis);
  if (isa<SoftmaxStepOp>(op))
    return !runsAlong(op->getOperand(1));
  if (!isa<ScanOp, ReduceOp, DotOp>(op) || !runsAlong(op->getOperand(0)))
    return true;
  if (auto scan = dyn_cast<ScanOp>(op))
    return visitScan(scan);
  auto reduce = dyn_cast<ReduceOp>(op);
  parts[op->getResult(0)] = {reduce ? reduce.getCombiner() : Combiner::Sum};
  return true;
}

bool Tracer::visitScan(ScanOp scan) {
  auto inOrder = dyn_cast<ForOp>(scan->getParentOp());
  if (inOrder != loop || inOrder.getItems().size() != 1 ||
      getDomain(inOrder.getItems()[0]).getReversed() != scan.getReverse())
    return false;
  auto isOwnTotal = [&](Value value) {
    auto reduce = value.getDefiningOp<ReduceOp>();
    return reduce && reduce.getSource() == scan.getSource() &&
           reduce.getCombiner() == scan.getCombiner();
  };
  for (auto [total, next] :
       llvm::zip(inOrder.getCarried(), inOrder.getYielded()))
    if (Operation *update = next.getDefiningOp();
        update && !isa<arith::SubFOp>(update) &&
        getCombiner(update) == scan.getCombiner() &&
        llvm::is_contained(update->getOperands(), total) &&
        llvm::any_of(update->getOperands(), isOwnTotal))
      halves[scan] = {total, /*isScan=*/true};
  return halves.contains(scan);
}

bool Tracer::visitHalves(Operation *op) {
  if (!getCombiner(op))
    return false;
  Half left = halves.lookup(op->getOperand(0)),
       right = halves.lookup(op->getOperand(1));
  Half own = left.total ? left : right;
  // What completes a scan is the op that updates its total.
  if (getCombiner(getOwner(getIncomingValues(own.total)[1])) !=
          getCombiner(op) ||
      (right.total && isa<arith::SubFOp>(op)))
    return false;
  if (left.total && right.total)
    return left.total == right.total && left.isScan != right.isScan;
  halves[op->getResult(0)] = own;
  return true;
}

bool Tracer::visitStore(StoreOp store) {
  if (auto found = parts.find(store.getValue()); found != parts.end())
    return store.getAdds() && found->second.combiner == Combiner::Sum;
  auto isAlong = [&](Value index) { return getAxis(index) == axis; };
  if (store.getAdds())
    return llvm::any_of(store.getIndices(), isAlong);
  // Which of two stores comes last could depend on the blocks that they are in.
  return isa<ForallOp>(loop) ||
         llvm::all_of(store.getView().getUsers(), [&](Operation *user) {
           auto other = dyn_cast<StoreOp>(user);
           return !other || !loop->isAncestor(other) ||
                  llvm::equal(
                      llvm::make_filter_range(store.getIndices(), isAlong),
                      llvm::make_filter_range(other.getIndices(), isAlong));
         });
}

bool Tracer::visitRegions(Operation *op) {
  if (auto inner = dyn_cast<ForOp>(op))
    for (auto [carried, init] : llvm::zip(inner.getCarried(), inner.getInits()))
      unite(carried, init);
  for (Region &region : op->getRegions())
    for (Block &block : region)
      visit(block);
  return llvm::all_of(op->getResults(), [&](Value result) {
    SmallVector<Value> choices = getIncomingValues(result);
    // The body was traced with what the loop starts from.
    return unite(result, choices) &&
           (!isa<ForOp>(op) ||
            parts.contains(result) == parts.contains(choices[0]));
  });
}

void Tracer::visit(Block &block) {
  for (Operation &op : block) {
    auto takes = [&](const auto &values) {
      return llvm::any_of(op.getOperands(),
                          [&](Value value) { return values.contains(value); });
    };
    if (auto [term, combiner] = joins.lookup(&op); term) {
      // An extreme may take in one value any number of times.
      if (parts.contains(term) ? parts[term] != Part{combiner}
                               : combiner == Combiner::Sum)
        observers.insert(&op);
      continue;
    }
    if (takes(halves)            ? visitHalves(&op)
        : &op == &block.back()   ? true
        : op.getNumRegions() > 0 ? visitRegions(&op)
        : isa<StoreOp>(op)       ? visitStore(cast<StoreOp>(op))
        : takes(parts)           ? visitParts(&op)
                                 : visitWhole(&op))
      continue;
    observers.insert(&op);
  }
}

SmallVector<Operation *> Tracer::run() {
  Block &body = loop->getRegion(0).front();
  auto inOrder = dyn_cast<ForOp>(loop);
  ValueRange totals = inOrder ? ValueRange(inOrder.getCarried()) : ValueRange();
  if (auto telescope = inOrder ? Telescope::of(inOrder) : std::nullopt) {
    totals = {};
    for (const Telescope::Update &update : telescope->updates)
      for (OpOperand *term : update.terms)
        joins[term->getOwner()] = {term->get(), update.combiner};
  }
  for (Value total : totals)
    parts[total] = {{}, total};
  visit(body);
  for (auto [total, next] : llvm::zip(totals, body.back().getOperands()))
    if (parts.lookup(next).total != total)
      observers.insert(getOwner(next));
  return observers.takeVector();
}

SmallVector<Operation *> attn::findObservers(Value item) {
  DomainOp domain = getDomain(item);
  return domain && domain.getOpen() && getAxis(item)
             ? Tracer(item).run()
             : SmallVector<Operation *>();
}

bool attn::markObserved(KernelOp kernel) {
  bool isAny = false;
  for (Value item : listValues(kernel))
    if (!findObservers(item).empty()) {
      getDomain(item).setObserved(true);
      isAny = true;
    }
  return isAny;
}
