//===- Overlap.cpp - Whether two accesses can touch one element -----------===//
//
// An index is taken as a polynomial. Two accesses are apart if
// on some axis they differ by a constant, or move by their whole length with
// each iteration.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Overlap.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Polynomial.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::attn;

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

/// Makes a range stand for its first position, and a loop's counter for itself
/// in any width.
static Value getFirstPosition(Value value) {
  Operation *op = value.getDefiningOp();
  bool widensCounter = isa_and_nonnull<arith::ExtUIOp>(op) &&
                       isa<BlockArgument>(op->getOperand(0));
  return isa_and_nonnull<RangeOp, SpanOp>(op) || isCountdown(op) ||
                 widensCounter
             ? op->getOperand(0)
             : value;
}

static double getLength(Value index) {
  return isa<RangeType>(index.getType()) ? getSide(index).size : 1;
}

static SmallVector<Value> listAtoms(const Expander &expander,
                                    const Polynomial &index) {
  SmallVector<Value> atoms;
  for (const Monomial &term : llvm::make_first_range(index))
    for (unsigned atom : term)
      atoms.push_back(expander.atoms[atom]);
  return atoms;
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
  Expander expander{getFirstPosition};
  Polynomial first = expander.expand(index);
  Monomial own{expander.getNumber(item)};
  // A loop's ranges lie a whole size apart.
  double step = std::abs(first.getFactor(own)) * getLength(item);
  first.erase(own);
  auto moves = [&](Value source) {
    return isa<BlockArgument>(source) && isDefinedIn(source, getOwner(item));
  };
  return step >= getLength(index) &&
         llvm::none_of(getSources(listAtoms(expander, first)), moves);
}

bool attn::mayOverlap(StoreOp first, StoreOp second, ValueRange varying) {
  auto varies = [&](Value source) {
    return isa<BlockArgument>(source) && (llvm::is_contained(varying, source) ||
                                          !getIncoming(source).empty());
  };
  bool areApartAtOnce = first == second;
  ValueSet separated;
  for (auto [x, y] : llvm::zip(first.getIndices(), second.getIndices())) {
    Expander expander{getFirstPosition};
    Polynomial start = expander.expand(x),
               distance = expander.expand(y).add(start, -1);
    if (distance.empty() && getLength(x) == getLength(y))
      separated.insert_range(llvm::make_filter_range(
          varying, [&, x = x](Value item) { return separates(x, item); }));
    SmallVector<Value> atoms = listAtoms(expander, start);
    double offset = distance.getFactor({});
    // The length of a loop's range may be a placeholder.
    if (distance.size() != 1 ||
        std::abs(offset) < getLength(offset > 0 ? x : y) ||
        llvm::any_of(ValueRange(atoms).getTypes(), llvm::IsaPred<RangeType>))
      continue;
    if (llvm::none_of(getSources(atoms), varies))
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
  if (first.getView() != second.getView() || first.getTape())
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
