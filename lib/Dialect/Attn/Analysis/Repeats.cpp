//===- Repeats.cpp - Proves that iterations store to different places -----===//
//
// Two runs of a store that meet at one place have equal indices. From those,
// one unknown after another is shown to be equal too: an index that moves on by
// more than the other unknowns can make up for fixes it, as in `b * H + h`.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Overlap.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Polynomial.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
using Polynomials = SmallVector<Polynomial>;

/// As an atom, a range stands for any one of its positions.
class Prover : Expander {
public:
  Prover(StoreOp first, StoreOp second);

  /// Whether `item` is equal in both runs, given all that is known.
  bool proves(Value item);
  void assume(Value value) { known.insert(value); }

private:
  void addCondition(Value condition);
  bool isKnown(Value value);
  bool isEqual(Value atom) {
    return isa<RangeType>(atom.getType()) ? positions.contains(atom)
                                          : isKnown(atom);
  }
  bool hasOnlySizes(const Monomial &term) {
    return llvm::all_of(
        term, [&](unsigned atom) { return isResultOf<SizeOp>(atoms[atom]); });
  }
  std::optional<double> findOffsetIndex(Value atom, Value unknown);
  Polynomials boundAtom(Value atom, bool isUpper);
  Polynomials bound(const Polynomial &index, Value unknown, bool isUpper);
  std::optional<Polynomial> advance(const Polynomial &limit, Value unknown);
  bool fixes(const Polynomial &index, Value unknown);
  void learn(Value atom);

  /// What is equal in both runs.
  Polynomials indices;
  DenseSet<Value> known, positions;
};
} // namespace

/// Beyond this, an index is given up on.
constexpr size_t kMostSteps = 64;

void Prover::addCondition(Value condition) {
  for (Value term :
       getSources(condition, std::not_fn(isResultOf<arith::AndIOp>)))
    if (auto test = term.getDefiningOp<arith::CmpIOp>();
        test && test.getPredicate() == arith::CmpIPredicate::eq &&
        test.getLhs().getType().isInteger(64))
      indices.push_back(expand(test.getLhs()).add(expand(test.getRhs()), -1));
}

Prover::Prover(StoreOp first, StoreOp second) {
  // Two sequences may list the same page.
  bool isPaged = first.getView().getDefiningOp();
  for (auto [axis, x, y] :
       llvm::enumerate(first.getIndices(), second.getIndices()))
    if (x == y &&
        !(isPaged && (axis == 0 || axis + 2 == first.getIndices().size())))
      indices.push_back(expand(x));
  for (Operation *op = first; (op = op->getParentOfType<scf::IfOp>());)
    if (Region &taken = cast<scf::IfOp>(op).getThenRegion();
        taken.isAncestor(first->getParentRegion()) &&
        taken.isAncestor(second->getParentRegion()))
      addCondition(op->getOperand(0));
}

bool Prover::isKnown(Value value) {
  auto isGiven = [&](Value source) { return known.contains(source); };
  return llvm::all_of(getSources(value, isGiven), [&](Value source) {
    return isGiven(source) || source.getDefiningOp() ||
           isa<KernelOp>(getOwner(source));
  });
}

/// The `c` of an atom that is `offsets[..., unknown + c]`.
std::optional<double> Prover::findOffsetIndex(Value atom, Value unknown) {
  auto load = atom.getDefiningOp<LoadOp>();
  if (!load || !getDomain(unknown) ||
      !llvm::all_of(load.getIndices().drop_back(),
                    [&](Value index) { return isKnown(index); }))
    return std::nullopt;
  Polynomial rest = expand(load.getIndices().back()).add(expand(unknown), -1);
  double constant = rest[{}];
  return rest.size() == 1 ? std::optional(constant) : std::nullopt;
}

/// Each of the results is a bound.
Polynomials Prover::boundAtom(Value atom, bool isUpper) {
  Operation *op = atom.getDefiningOp();
  auto between = [&](Value start, Value stop) {
    return Polynomials{isUpper ? expand(stop).plus(-1) : expand(start)};
  };
  auto ends = dyn_cast_or_null<EndsOp>(op);
  if (DomainOp domain = getDomain(
          ends && atom == ends.getStart() ? ends->getOperand(0) : atom))
    return between(domain.getStart(), domain.getStop());
  if (isa_and_nonnull<SpanOp, RangeOp>(op)) {
    Polynomials bounds = between(op->getOperand(0), op->getOperand(1));
    if (isUpper)
      bounds.push_back(expand(op->getOperand(0))
                           .plus(static_cast<double>(getSide(atom).size - 1)));
    return bounds;
  }
  if (isa_and_nonnull<ModOp>(op) &&
      (op->getOperand(1).getDefiningOp<SizeOp>() ||
       getConstantNumber(op->getOperand(1)) > 0))
    return {isUpper ? expand(op->getOperand(1)).plus(-1) : Polynomial()};
  if (isUpper ? isa_and_nonnull<arith::MinSIOp>(op)
              : isa_and_nonnull<arith::MaxSIOp>(op))
    return {expand(op->getOperand(0)), expand(op->getOperand(1))};
  // Sorted offsets stay sorted if they are clamped.
  if (isa_and_nonnull<arith::MinSIOp, arith::MaxSIOp>(op))
    for (unsigned i : {0, 1})
      if (isKnown(op->getOperand(1 - i)) && findOffset(op->getOperand(i)))
        return {expand(op->getOperand(i))};
  return {};
}

/// Bounds of `index` in which nothing differs between the runs but `unknown`.
Polynomials Prover::bound(const Polynomial &index, Value unknown,
                          bool isUpper) {
  Polynomials waiting{index}, bounds;
  for (size_t step = 0; step < kMostSteps && !waiting.empty(); ++step) {
    Polynomial rest = waiting.pop_back_val();
    // An atom goes before those that its bounds are made from, which may then
    // cancel.
    std::tuple<size_t, Monomial, unsigned> next;
    // One that is an index by itself tells more only through its bounds.
    bool isAlone =
        step == 0 && rest.size() == 1 && rest.begin()->first.size() == 1;
    for (const Monomial &term : llvm::make_first_range(rest))
      for (unsigned atom : term)
        if (atoms[atom] != unknown && (isAlone || !isEqual(atoms[atom])) &&
            !findOffsetIndex(atoms[atom], unknown))
          next = std::max(next, {getSources(atoms[atom]).size(), term, atom});
    auto [depth, term, atom] = next;
    if (depth == 0) {
      bounds.push_back(rest);
      continue;
    }
    double factor = rest.extract(term).mapped();
    term.erase(llvm::find(term, atom));
    if (hasOnlySizes(term))
      for (Polynomial &limit : boundAtom(atoms[atom], isUpper == (factor > 0)))
        waiting.push_back(Polynomial(rest).add(limit, factor, term));
  }
  return bounds;
}

/// `limit` for the next value of `unknown`, if it moves evenly or along
/// offsets.
std::optional<Polynomial> Prover::advance(const Polynomial &limit,
                                          Value unknown) {
  Polynomial next = limit;
  unsigned ways = 0;
  for (const auto &[term, factor] : limit) {
    Monomial moving = llvm::filter_to_vector<2>(
        term, [&](unsigned atom) { return !isEqual(atoms[atom]); });
    if (moving.empty())
      continue;
    if (moving.size() > 1)
      return std::nullopt;
    Monomial times = term;
    times.erase(llvm::find(times, moving[0]));
    Value atom = atoms[moving[0]];
    if (atom == unknown) {
      next.add(Polynomial().plus(1), factor, times);
      ways |= 1;
      continue;
    }
    auto load = atom.getDefiningOp<LoadOp>();
    auto *after = llvm::find_if(atoms, [&](Value other) {
      auto second = other.getDefiningOp<LoadOp>();
      return second && second.getView() == load.getView() &&
             llvm::equal(second.getIndices().drop_back(),
                         load.getIndices().drop_back()) &&
             findOffsetIndex(other, unknown) ==
                 findOffsetIndex(atom, unknown).value_or(0) + 1;
    });
    if (after == atoms.end() || ways != 0)
      return std::nullopt;
    next.add(expand(*after), factor, times).add(expand(atom), -factor, times);
    ways |= 2;
  }
  return ways == 1 || ways == 2 ? std::optional(next) : std::nullopt;
}

bool Prover::fixes(const Polynomial &index, Value unknown) {
  auto isBelow = [&](const Polynomial &low, Polynomial high) {
    return llvm::all_of(high.add(low, -1).plus(-1), [&](const auto &term) {
      return term.second > 0 && hasOnlySizes(term.first);
    });
  };
  Polynomials highs = bound(index, unknown, /*isUpper=*/true);
  for (const Polynomial &low : bound(index, unknown, /*isUpper=*/false))
    for (const Polynomial &high : highs) {
      std::optional<Polynomial> nextLow = advance(low, unknown),
                                nextHigh = advance(high, unknown);
      if ((nextLow && isBelow(high, *nextLow)) ||
          (nextHigh && isBelow(*nextHigh, low)))
        return true;
    }
  return false;
}

void Prover::learn(Value atom) {
  (isa<RangeType>(atom.getType()) ? positions : known).insert(atom);
  if (!llvm::is_contained(indices, expand(atom)))
    indices.push_back(expand(atom));
  if (auto ends = atom.getDefiningOp<EndsOp>())
    known.insert(ends->getOperand(0));
  // A quotient and its remainder give the dividend.
  Operation *op = atom.getDefiningOp();
  if (isa_and_nonnull<DivOp, ModOp>(op) && isKnown(op->getOperand(1)))
    for (Operation *other : op->getOperand(0).getUsers())
      if (isa<DivOp, ModOp>(other) && other->getName() != op->getName() &&
          llvm::equal(other->getOperands(), op->getOperands()) &&
          known.contains(other->getResult(0)))
        indices.push_back(expand(op->getOperand(0)));
}

bool Prover::proves(Value item) {
  expand(item);
  auto isProven = [&] {
    return known.contains(item) || runsOnce(item) ||
           (positions.contains(item) && isKnown(getDomain(item)));
  };
  for (bool hasLearned = true; hasLearned && !isProven();) {
    hasLearned = false;
    // Both lists grow on the way.
    for (size_t atom = 0; atom < atoms.size(); ++atom)
      for (size_t i = 0; i < indices.size(); ++i)
        if (!isEqual(atoms[atom]) && fixes(indices[i], atoms[atom])) {
          learn(atoms[atom]);
          hasLearned = true;
        }
  }
  return isProven();
}

LoadOp attn::findOffset(Value bound) {
  auto isClamp = isResultOf<arith::MinSIOp, arith::MaxSIOp>;
  for (Value source : getSources(bound, std::not_fn(isClamp)))
    if (auto load = source.getDefiningOp<LoadOp>())
      return load;
  return {};
}

ValueSet attn::findRepeatingItems(ArrayRef<StoreOp> stores) {
  ValueSet repeating;
  for (auto [i, first] : llvm::enumerate(stores))
    for (StoreOp second : stores.drop_front(i)) {
      Values items = getLoopIndices(first, /*parallel=*/true);
      if (first != second &&
          !mayOverlap(first, second,
                      join(items, getLoopIndices(first, /*parallel=*/false),
                           getLoopIndices(second, /*parallel=*/false))))
        continue;
      Prover prover(first, second);
      for (Value item : items) {
        if (!prover.proves(item))
          repeating.insert(item);
        prover.assume(item);
      }
    }
  return repeating;
}
