//===- Splittable.cpp - Whether the parts of a loop can be merged ---------===//
//
// A carried value can be merged if the loop only ever combines it, in one way,
// with terms that depend on nothing that is carried. An accumulator's terms may
// depend on the one softmax that rescales it.
//
//===----------------------------------------------------------------------===//

#include "Splittable.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::attn;

/// The carried values that `values` depend on.
static Values findCarriedSources(SweepOp sweep, ValueRange values) {
  llvm::SetVector<Value> slice(values.begin(), values.end());
  for (size_t i = 0; i < slice.size(); ++i)
    if (Operation *op = slice[i].getDefiningOp();
        op && sweep->isProperAncestor(op)) {
      slice.insert_range(op->getOperands());
      getUsedValuesDefinedAbove(op->getRegions(), slice);
    }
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
static bool mixesRows(SweepOp sweep) {
  llvm::SetVector<Value> derived(sweep->result_begin(), sweep->result_end());
  for (size_t i = 0; i < derived.size(); ++i)
    for (OpOperand &use : derived[i].getUses()) {
      Operation *user = use.getOwner();
      if (isa<TransposeOp>(user) ||
          (isa<DotOp>(user) && use.getOperandNumber() == 1))
        return true;
      if (user->hasTrait<OpTrait::IsTerminator>())
        user = user->getParentOp();
      derived.insert_range(user->getResults());
      for (Region &region : user->getRegions())
        derived.insert_range(region.getArguments());
    }
  return false;
}

StringRef attn::findJoinRules(SweepOp sweep,
                              SmallVectorImpl<Attribute> &rules) {
  if (!isMemoryEffectFree(sweep))
    return "it writes or prints";
  SmallVector<int64_t> rows;
  for (auto [position, type] : llvm::enumerate(sweep.getResultTypes())) {
    auto softmax = dyn_cast<SoftmaxType>(type);
    rows.push_back(softmax ? softmax.getRows() : getRows(type));
    if (!(softmax || getElementTypeOrSelf(type).isF32()) ||
        !rules.emplace_back(findRule(sweep, position)))
      return "it carries something other than softmax states, their "
             "accumulators, sums, maxima and minima";
  }
  if (rows.empty() || rows[0] == 1 || !llvm::all_equal(rows))
    return "what it carries are not tiles with the same rows, two or more";
  return mixesRows(sweep) ? "what follows it mixes the rows of its results"
                          : "";
}

Value attn::emitBound(ScalarBuilder &b, Value value, bool isUpper) {
  std::function<Value(Value)> copy = [&](Value exact) -> Value {
    Operation *op = exact.getDefiningOp();
    if (!op || !(isa<SizeOp, arith::ConstantOp>(op) ||
                 op->hasTrait<OpTrait::Elementwise>()))
      return {};
    IRMapping mapping;
    for (Value operand : op->getOperands())
      if (mapping.map(operand, copy(operand)); !mapping.lookupOrNull(operand))
        return {};
    return b.clone(*op, mapping)->getResult(0);
  };
  // Every count is capped at this, which says nothing.
  if (getConstantNumber(value) == INT32_MAX)
    return {};
  if (Value exact = copy(value))
    return exact;
  Operation *op = value.getDefiningOp();
  if (isa_and_nonnull<arith::ExtUIOp>(op) && !isUpper)
    return b.i64(0);
  bool isScaling = isa_and_nonnull<arith::MulIOp, arith::DivUIOp, DivOp>(op) &&
                   getConstantNumber(op->getOperand(1)) > 0;
  if (!isScaling && !isa_and_nonnull<arith::AddIOp, arith::SubIOp,
                                     arith::MinSIOp, arith::MaxSIOp>(op))
    return {};
  Value x = emitBound(b, op->getOperand(0), isUpper);
  Value y = emitBound(b, op->getOperand(1), isUpper != isa<arith::SubIOp>(op));
  if (!x || !y)
    return (isUpper ? isa<arith::MinSIOp>(op) : isa<arith::MaxSIOp>(op))
               ? (x ? x : y)
               : Value();
  Operation *bound = b.clone(*op);
  bound->setOperands({x, y});
  return bound->getResult(0);
}
