//===- Overlap.cpp - Whether two accesses can touch one element -----------===//
//
// An index is taken as a sum of multiples of values. Two accesses are apart if
// on some axis they differ by a constant, or move by their whole length with
// each iteration.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Overlap.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
/// `length` positions from a sum of multiples of values.
struct Footprint {
  Footprint() = default;
  explicit Footprint(Value index);

  void add(Value value, int64_t factor, unsigned depth = 0);
  /// False if the division may leave a remainder.
  bool addQuotient(Value dividend, int64_t divisor, int64_t factor,
                   unsigned depth);
  bool operator==(const Footprint &) const = default;

  DenseMap<Value, int64_t> terms;
  int64_t offset = 0, length = 1;
};
} // namespace

/// Whether `op` is `max(count - 1 - block, 0)`, with which a loop counts down.
/// No block that runs reaches that floor.
static bool isCountdown(Operation *op) {
  using matchers::m_Any;
  Value count, block;
  auto left = m_Op<arith::SubIOp>(m_Op<arith::ExtUIOp>(m_Any(&count)), m_One());
  if (!op ||
      !matchPattern(op, m_Op<arith::MaxSIOp>(
                            m_Op<arith::SubIOp>(
                                left, m_Op<arith::ExtUIOp>(m_Any(&block))),
                            m_Zero())))
    return false;
  scf::ForOp loop = scf::getForInductionVarOwner(block);
  return loop && loop.getUpperBound() == count;
}

Footprint::Footprint(Value index) {
  if (auto range = dyn_cast<RangeType>(index.getType()))
    length = range.getSize();
  add(index, 1);
  for (auto term = terms.begin(); term != terms.end(); ++term)
    if (term->second == 0)
      terms.erase(term);
}

void Footprint::add(Value value, int64_t factor, unsigned depth) {
  auto getSmall = [](Value number) {
    std::optional<int64_t> constant = getConstantIntValue(number);
    return constant && llvm::isInt<32>(*constant) ? constant : std::nullopt;
  };
  Operation *op =
      depth < 12 && llvm::isInt<20>(factor) ? value.getDefiningOp() : nullptr;
  if (op && getSmall(value)) {
    offset += factor * *getSmall(value);
  } else if (isa_and_nonnull<RangeOp, SpanOp>(op) || isCountdown(op) ||
             (isa_and_nonnull<arith::ExtUIOp>(op) &&
              isa<BlockArgument>(op->getOperand(0)))) {
    add(op->getOperand(0), factor, depth + 1);
  } else if (isa_and_nonnull<arith::AddIOp, arith::SubIOp, ShiftOp>(op)) {
    add(op->getOperand(0), factor, depth + 1);
    add(op->getOperand(1), isa<arith::SubIOp>(op) ? -factor : factor,
        depth + 1);
  } else if (isa_and_nonnull<arith::MulIOp>(op) &&
             (getSmall(op->getOperand(0)) || getSmall(op->getOperand(1)))) {
    unsigned constant = getSmall(op->getOperand(1)) ? 1 : 0;
    add(op->getOperand(1 - constant),
        factor * *getSmall(op->getOperand(constant)), depth + 1);
  } else if (!isa_and_nonnull<DivOp>(op) || !getSmall(op->getOperand(1)) ||
             !addQuotient(op->getOperand(0), *getSmall(op->getOperand(1)),
                          factor, depth + 1)) {
    // A loop's ranges lie a whole size apart.
    auto range = dyn_cast<RangeType>(value.getType());
    terms[value] += factor * (range ? range.getSize() : 1);
  }
}

bool Footprint::addQuotient(Value dividend, int64_t divisor, int64_t factor,
                            unsigned depth) {
  Footprint whole;
  whole.add(dividend, 1, depth);
  auto divides = [&](int64_t x) {
    return x % divisor == 0 && llvm::isInt<32>(x);
  };
  // The multiples of a range stand for whole sizes, not for positions.
  if (divisor <= 0 || !divides(whole.offset) ||
      !llvm::all_of(whole.terms, [&](auto term) {
        return divides(term.second) && !isa<RangeType>(term.first.getType());
      }))
    return false;
  offset += whole.offset / divisor * factor;
  for (auto [value, multiple] : whole.terms)
    terms[value] += multiple / divisor * factor;
  return true;
}

SmallVector<Value> attn::getLoopIndices(Operation *op, bool parallel) {
  SmallVector<Value> indices;
  while ((op = op->getParentOp())) {
    ValueRange own;
    if (parallel && isa<ForallOp, ParallelOp>(op))
      own = op->getRegion(0).getArguments();
    else if (!parallel && isa<ForOp>(op))
      own = cast<ForOp>(op).getItems();
    else if (!parallel && isa<scf::ForOp, SweepOp>(op))
      own = op->getRegions().back().getArguments().take_front();
    indices.insert(indices.begin(), own.begin(), own.end());
  }
  return indices;
}

bool attn::separates(Value index, Value item) {
  Footprint footprint(index);
  Operation *loop = getOwner(item);
  auto standsStill = [&](Value value) {
    return llvm::none_of(getSources(value), [&](Value source) {
      return isa<BlockArgument>(source) && isDefinedIn(source, loop);
    });
  };
  return std::abs(footprint.terms.lookup(item)) >= footprint.length &&
         llvm::all_of(footprint.terms, [&](auto term) {
           return term.first == item || standsStill(term.first);
         });
}

bool attn::mayOverlap(StoreOp first, StoreOp second, ValueRange varying) {
  auto varies = [&](Value value) {
    return llvm::any_of(getSources(value), [&](Value source) {
      return isa<BlockArgument>(source) &&
             (llvm::is_contained(varying, source) ||
              !getIncomingValues(source).empty());
    });
  };
  bool areApartAtOnce = first == second;
  ValueSet separated;
  for (auto [x, y] : llvm::zip(first.getIndices(), second.getIndices())) {
    Footprint low(x), high(y);
    if (low == high)
      separated.insert_range(llvm::make_filter_range(
          varying, [&, x = x](Value item) { return separates(x, item); }));
    if (low.offset > high.offset)
      std::swap(low, high);
    auto values = llvm::make_first_range(low.terms);
    // The length of a loop's range may be a placeholder.
    if (low.terms != high.terms || low.offset + low.length > high.offset ||
        llvm::any_of(values, [](Value value) {
          return isa<RangeType>(value.getType());
        }))
      continue;
    if (llvm::none_of(values, varies))
      return false;
    areApartAtOnce = true;
  }
  // A loop that holds only one of the two does not bring them together.
  return !areApartAtOnce || llvm::any_of(varying, [&](Value item) {
    return getOwner(item)->isAncestor(first) &&
           getOwner(item)->isAncestor(second) && !separated.contains(item);
  });
}

bool attn::mayOverwrite(StoreOp first, StoreOp second) {
  if (first.getView() != second.getView())
    return false;
  SmallVector<Value> varying = getLoopIndices(first, /*parallel=*/false);
  bool shareLoop = !varying.empty() && getOwner(varying[0])->isAncestor(second);
  varying.append(getLoopIndices(second, /*parallel=*/false));
  Operation *around = first;
  while (!around->getBlock()->findAncestorOpInBlock(*second))
    around = around->getParentOp();
  // Where one op holds both, they are one store or in the two sides of a
  // branch.
  bool isBefore = around->isBeforeInBlock(
      around->getBlock()->findAncestorOpInBlock(*second));
  return (shareLoop || isBefore) && mayOverlap(first, second, varying);
}

bool attn::runsOnce(Value item) {
  DomainOp domain = getDomain(item);
  std::optional<double> start = getConstantNumber(domain.getStart()),
                        stop = getConstantNumber(domain.getStop());
  int64_t size =
      domain.getRangeType() && !domain.getOpen() && !domain.getAligned()
          ? domain.getRangeType().getSize()
          : 1;
  return start && stop && *stop - *start <= static_cast<double>(size);
}
