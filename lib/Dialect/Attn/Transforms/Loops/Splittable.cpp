//===- Splittable.cpp - Whether the parts of a loop can be merged ---------===//
//
// A carried value can be merged if the loop only ever combines it, in one way,
// with terms that depend on nothing that is carried. An accumulator's terms may
// depend on the one softmax that rescales it.
//
//===----------------------------------------------------------------------===//

#include "Loops.h"

#include "attn/Dialect/Attn/IR/Flow.h"

using namespace mlir;
using namespace mlir::attn;

/// The carried values that `values` depend on.
static Values findCarriedSources(SweepOp sweep, ValueRange values) {
  ValueSet slice = getSourcesIn(&sweep.getBody().front(), values);
  return llvm::filter_to_vector<6>(
      join(sweep.getCarried()),
      [&](Value carried) { return slice.contains(carried); });
}

namespace {
/// How a loop's body gets from a carried value to its next one.
struct Chain {
  Chain(SweepOp sweep, unsigned position);

  bool isUnbroken = false;
  llvm::SetVector<Combiner> combiners;
  /// The steps of a softmax, or those whose factors rescale a tile.
  SmallVector<Operation *> steps;
  Values terms;
};
} // namespace

Chain::Chain(SweepOp sweep, unsigned position) {
  Value carried = sweep.getCarried()[position];
  Value value = sweep.getBody().front().back().getOperand(position);
  while (Operation *op = value.getDefiningOp()) {
    unsigned link = 0;
    if (isa<SoftmaxStepOp>(op) && value == op->getResult(0)) {
      steps.push_back(op);
    } else if (auto rescale = dyn_cast<SoftmaxRescaleOp>(op)) {
      steps.push_back(rescale.getFactor().getDefiningOp());
    } else if (auto dot = dyn_cast<DotOp>(op); dot && dot.getAcc()) {
      combiners.insert(Combiner::Sum);
      link = 2;
    } else if (isa<arith::AddFOp, arith::SubFOp, arith::MaximumFOp,
                   arith::MinimumFOp>(op)) {
      combiners.insert(isa<arith::MaximumFOp>(op)   ? Combiner::Max
                       : isa<arith::MinimumFOp>(op) ? Combiner::Min
                                                    : Combiner::Sum);
      link = !isa<arith::SubFOp>(op) &&
             llvm::is_contained(findCarriedSources(sweep, op->getOperand(1)),
                                carried);
    } else {
      return;
    }
    for (OpOperand &operand : op->getOpOperands())
      if (operand.getOperandNumber() != link)
        terms.push_back(operand.get());
    value = op->getOperand(link);
  }
  isUnbroken = value == carried && combiners.size() < 2;
}

static Attribute findRule(SweepOp sweep, unsigned position) {
  Builder builder(sweep.getContext());
  Chain chain(sweep, position);
  Values sources = findCarriedSources(sweep, chain.terms);
  Combiner combiner =
      chain.combiners.empty() ? Combiner::Sum : chain.combiners[0];
  if (!chain.isUnbroken)
    return {};
  if (isa<SoftmaxType>(sweep.getResult(position).getType()))
    return sources.empty() ? builder.getStringAttr("softmax") : Attribute();
  if (chain.steps.empty())
    return sources.empty() ? builder.getStringAttr(stringifyEnum(combiner))
                           : Attribute();
  if (sources.size() != 1 || !isa<SoftmaxType>(sources[0].getType()) ||
      combiner != Combiner::Sum)
    return {};
  unsigned softmax =
      llvm::find(sweep.getCarried(), sources[0]) - sweep.getCarried().begin();
  return Chain(sweep, softmax).steps == chain.steps
             ? builder.getI64IntegerAttr(softmax)
             : Attribute();
}

/// Whether what follows the loop mixes different rows of its results. Each warp
/// merges only its own rows.
static bool mixesRows(ValueRange results) {
  for (Value derived : getDependents(results, [](OpOperand &) { return true; }))
    for (OpOperand &use : derived.getUses())
      if (isa<TransposeOp, AnyOp>(use.getOwner()) ||
          (isa<DotOp>(use.getOwner()) && use.getOperandNumber() == 1))
        return true;
  return false;
}

/// False if something that `sweep` carries has no rule, or another than before.
bool Merging::add(SweepOp sweep) {
  SmallVector<int64_t> places;
  for (auto [init, result] :
       llvm::zip(sweep.getInitsMutable(), sweep.getResults())) {
    places.push_back(llvm::find(results, init.get()) - results.begin());
    if (places.back() == std::ssize(results)) {
      inits.push_back(&init);
      results.emplace_back();
      rules.emplace_back();
    } else if (!init.get().hasOneUse()) {
      return false;
    }
    results[places.back()] = result;
  }
  for (auto [position, place] : llvm::enumerate(places)) {
    Type type = results[place].getType();
    Attribute rule =
        isa<SoftmaxType>(type) || getElementTypeOrSelf(type).isF32()
            ? findRule(sweep, position)
            : Attribute();
    if (auto softmax = dyn_cast_or_null<IntegerAttr>(rule))
      rule = IntegerAttr::get(softmax.getType(), places[softmax.getInt()]);
    if (!rule || (rules[place] && rules[place] != rule))
      return false;
    rules[place] = rule;
  }
  return true;
}

StringRef Merging::analyze(ArrayRef<SweepOp> sweeps) {
  if (!llvm::all_of(sweeps, isMemoryEffectFree))
    return "it writes or prints";
  // An accumulator goes through the same loops as its softmax.
  auto followsSoftmax = [&](size_t i) {
    auto softmax = dyn_cast<IntegerAttr>(rules[i]);
    return !softmax ||
           (inits[i]->getOwner() == inits[softmax.getInt()]->getOwner() &&
            results[i].getDefiningOp() ==
                results[softmax.getInt()].getDefiningOp());
  };
  for (SweepOp sweep : sweeps)
    if (!add(sweep) || !llvm::all_of(llvm::seq(rules.size()), followsSoftmax))
      return "it carries something other than softmax states, their "
             "accumulators, sums, maxima and minima";
  Operation *last = sweeps.back();
  for (Value result : results)
    for (Operation *user : result.getUsers())
      if (!last->isBeforeInBlock(
              last->getBlock()->findAncestorOpInBlock(*user)))
        return "a result is used before the last such loop ends";
  auto rows = llvm::map_to_vector(results, [](Value result) {
    return getRows(getShapeOf(result.getType()));
  });
  if (rows.empty() || rows[0] == 1 || !llvm::all_equal(rows))
    return "what it carries are not tiles with the same rows, two or more";
  return mixesRows(results) ? "what follows it mixes the rows of its results"
                            : "";
}
