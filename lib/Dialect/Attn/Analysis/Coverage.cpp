//===- Coverage.cpp - Whether a store reaches a whole tensor --------------===//
//
// The stretches from offsets[s] up to offsets[s + 1] cover all that lies from
// the first offset up to the last. That holds even if they are not sorted,
// since some step must rise past each position.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Coverage.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "llvm/ADT/EquivalenceClasses.h"

using namespace mlir;
using namespace mlir::attn;

/// A size or a constant, in the form of a tensor's extent. Otherwise null.
static Attribute toExtent(Value value) {
  if (auto size = value.getDefiningOp<SizeOp>())
    return size.getSizeNameAttr();
  std::optional<int64_t> number = getConstantNumber(value);
  return number ? Builder(value.getContext()).getI64IntegerAttr(*number)
                : Attribute();
}

/// `x` if `value` is `Op(x, y)` and `fits(y)`. Otherwise null.
template <typename Op>
static Value strip(Value value, function_ref<bool(Value)> fits) {
  auto op = value.getDefiningOp<Op>();
  return op && fits(op.getRhs()) ? op.getLhs() : Value();
}

static bool isZero(Value value) { return getConstantNumber(value) == 0; }
static bool isOne(Value value) { return getConstantNumber(value) == 1; }

namespace {
class Sizes {
public:
  explicit Sizes(ArrayRef<KernelOp> asserters);

  bool areEqual(Attribute x, Attribute y) const {
    return x && y && classes.isEquivalent(x, y);
  }
  bool reaches(Value stop, Attribute extent) const;
  /// The item `s` if `domain` runs from offsets[s] up to offsets[s + 1], and
  /// `s` through all offsets but the last. Also gives those offsets.
  std::pair<Value, Value> findSequence(DomainOp domain, Attribute extent) const;

private:
  llvm::EquivalenceClasses<Attribute> classes;
};
} // namespace

Sizes::Sizes(ArrayRef<KernelOp> asserters) {
  for (KernelOp kernel : asserters)
    for (AssertOp assertion : kernel.getOps<AssertOp>())
      if (auto test = assertion.getCondition().getDefiningOp<arith::CmpIOp>();
          test && test.getPredicate() == arith::CmpIPredicate::eq)
        if (Attribute x = toExtent(test.getLhs()), y = toExtent(test.getRhs());
            x && y)
          classes.unionSets(x, y);
}

bool Sizes::reaches(Value stop, Attribute extent) const {
  if (auto larger = stop.getDefiningOp<arith::MaxSIOp>())
    return reaches(larger.getLhs(), extent);
  return areEqual(toExtent(stop), extent) ||
         (isa<IntegerAttr>(extent) &&
          getConstantNumber(stop) >= cast<IntegerAttr>(extent).getInt());
}

std::pair<Value, Value> Sizes::findSequence(DomainOp domain,
                                            Attribute extent) const {
  Value start = domain.getStart(), stop = domain.getStop();
  if (Value inner = strip<arith::MaxSIOp>(start, isZero))
    start = inner;
  if (Value inner = strip<arith::MinSIOp>(
          stop, [&](Value limit) { return reaches(limit, extent); }))
    stop = inner;
  auto first = start.getDefiningOp<LoadOp>(),
       next = stop.getDefiningOp<LoadOp>();
  if (!first || !next || first.getView() != next.getView() ||
      first.getIndices().size() != 1 || first.getView().getDefiningOp())
    return {};
  Value sequence = first.getIndices()[0];
  DomainOp all = getDomain(sequence);
  if (!all || !isZero(all.getStart()) ||
      strip<arith::AddIOp>(next.getIndices()[0], isOne) != sequence)
    return {};
  Value count = strip<arith::SubIOp>(all.getStop(), isOne);
  if (!count || !areEqual(toExtent(count),
                          first.getView().getType().getExtents().front()))
    return {};
  return {sequence, first.getView()};
}

std::optional<Coverage> attn::findCoverage(StoreOp store,
                                           ArrayRef<KernelOp> asserters) {
  Sizes sizes(asserters);
  Attribute one = Builder(store.getContext()).getI64IntegerAttr(1);
  Coverage coverage;
  ValueSet used;
  for (auto [axis, index, extent] : llvm::enumerate(
           store.getIndices(), store.getView().getType().getExtents())) {
    if (isZero(index) && sizes.areEqual(extent, one))
      continue;
    if (auto range = index.getDefiningOp<RangeOp>();
        range && isWhole(range) && isZero(range.getFirst()) &&
        range.getSize() == getConstantNumber(range.getStop()) &&
        sizes.reaches(range.getStop(), extent))
      continue;
    DomainOp domain = getDomain(index);
    if (!domain || !used.insert(index))
      return {};
    if (isZero(domain.getStart()) && sizes.reaches(domain.getStop(), extent))
      continue;
    auto [sequence, offsets] = sizes.findSequence(domain, extent);
    if (!sequence || !coverage.offsets.empty() || !used.insert(sequence))
      return {};
    coverage = {store->getParentOfType<KernelOp>().getArgumentName(offsets),
                static_cast<unsigned>(axis)};
  }
  // Any other loop may be empty.
  for (bool parallel : {true, false})
    for (Value item : getLoopIndices(store, parallel))
      if (!used.contains(item))
        return {};
  if (store->getParentOfType<scf::IfOp>())
    return {};
  return coverage;
}
