//===- Telescopes.cpp - Loops whose rescalings cancel ---------------------===//
//
// Each carried value and each next value is a symbol. The analysis finds how
// the other values follow them:
//
//   %s - %peak             a term plus       -1 * peak
//   exp (%s - %peak)       a term times exp(-1 * peak)
//   %w / %total            a term times exp(-1 * peak - 1 * log(total))
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Telescopes.h"

#include "attn/Dialect/Attn/IR/Flow.h"

#include <map>
#include <set>

using namespace mlir;
using namespace mlir::attn;

namespace {
/// A symbol, times some scalars that the loop does not change.
using Multiple = std::pair<void *, std::multiset<void *>>;
/// A sum of multiples of those. An extreme stands for itself, and any other
/// symbol for its logarithm.
using Exponent = std::map<Multiple, double>;

/// How a value follows the symbols.
struct Law {
  /// Whether it is a term plus the exponent, or a term times its exp.
  bool adds = false;
  Exponent exponent;
  /// Whether there is no term, beyond a 0 or a 1.
  bool isBare = false;
};

/// A sum as `factor * carried + terms`.
struct Parts {
  Exponent factor;
  std::optional<Exponent> terms;
};

class LawFinder {
public:
  explicit LawFinder(ForOp loop) : loop(loop) {}

  std::optional<Telescope> run();

private:
  /// A value that follows no symbol has an empty exponent.
  Law get(Value value) const { return laws.lookup(value); }
  bool follows(Value value) const { return !get(value).exponent.empty(); }
  bool isTouched(Operation *op) const {
    return llvm::any_of(getInputs(op),
                        [&](Value input) { return laws.contains(input); });
  }
  bool allSymbols(const Law &law, function_ref<bool(Value)> holds) const;
  std::optional<Law> scale(Law law, Value factor, bool divides) const;
  std::optional<Law> findShared(Value x, Value y) const;
  std::optional<Law> findAdding(Operation *op) const;
  std::optional<Law> findScaling(Operation *op) const;
  std::optional<Law> findLaw(Operation *op);
  std::optional<Parts> split(Value value, Telescope::Update &update) const;
  std::optional<Telescope::Update> findExtreme(size_t carried);
  std::optional<Telescope::Update> findSum(size_t carried);
  bool extremesCancel(ArrayRef<Telescope::Update> updates);

  ForOp loop;
  DenseMap<Value, Law> laws;
  /// For each next value of a sum, its f, in the symbols of the next values.
  DenseMap<Value, Exponent> factors;
  /// What follows the symbols in some other way.
  ValueSet lawless;
  ValueSet extremes;
  /// The tiles that maxima are taken of, where a maximum of -inf is replaced.
  ValueSet guarded;
  SmallVector<Operation *> guards;
};
} // namespace

static Exponent getSymbol(Value value) {
  return {{{value.getAsOpaquePointer(), {}}, 1}};
}

static Exponent combine(Exponent x, const Exponent &y, double times) {
  for (const auto &[monomial, multiple] : y) {
    double &sum = x[monomial], added = multiple * times;
    // Constants such as log2(e) are rounded.
    if (std::abs(sum += added) <= std::abs(added) * 1e-6)
      x.erase(monomial);
  }
  return x;
}

static bool isSame(const Exponent &x, const Exponent &y) {
  return combine(x, y, -1).empty();
}

/// Puts what `replace` gives in place of each symbol.
static Exponent substitute(const Exponent &exponent,
                           function_ref<Exponent(Value)> replace) {
  Exponent result;
  for (const auto &[monomial, multiple] : exponent)
    for (const auto &[inner, own] :
         replace(Value::getFromOpaquePointer(monomial.first))) {
      Multiple product = inner;
      product.second.insert(monomial.second.begin(), monomial.second.end());
      result = combine(result, {{product, own}}, multiple);
    }
  return result;
}

static std::optional<Combiner> getExtremeKind(Operation *op) {
  if (!isa_and_nonnull<arith::MaximumFOp, arith::MinimumFOp>(op))
    return std::nullopt;
  return isa<arith::MaximumFOp>(op) ? Combiner::Max : Combiner::Min;
}

bool LawFinder::allSymbols(const Law &law,
                           function_ref<bool(Value)> holds) const {
  return llvm::all_of(law.exponent, [&](const auto &entry) {
    return holds(Value::getFromOpaquePointer(entry.first.first));
  });
}

/// A law that adds, times a product of constants and invariant scalars.
std::optional<Law> LawFinder::scale(Law law, Value factor, bool divides) const {
  factor = getUnrepeated(factor);
  if (std::optional<double> number = getConstantNumber(factor)) {
    law.exponent = combine({}, law.exponent, divides ? 1 / *number : *number);
    return std::isnormal(*number) ? std::optional(law) : std::nullopt;
  }
  if (auto product = factor.getDefiningOp<arith::MulFOp>()) {
    std::optional<Law> half = scale(law, product.getLhs(), divides);
    return half ? scale(*half, product.getRhs(), divides) : half;
  }
  if (divides || isTile(factor.getType()) || isDefinedIn(factor, loop) ||
      laws.contains(factor))
    return std::nullopt;
  law.exponent = substitute(law.exponent, [&](Value symbol) {
    return Exponent{
        {{symbol.getAsOpaquePointer(), {factor.getAsOpaquePointer()}}, 1}};
  });
  return law;
}

/// The law of both values. Any law holds for a 0 that scales, and for an
/// infinity that adds.
std::optional<Law> LawFinder::findShared(Value x, Value y) const {
  if (!follows(x))
    std::swap(x, y);
  Law law = get(x);
  law.isBare = false;
  double number = getConstantNumber(y).value_or(NAN);
  bool isShared =
      (law.adds ? std::isinf(number) : number == 0) ||
      (law.adds == get(y).adds && isSame(law.exponent, get(y).exponent));
  return isShared ? std::optional(law) : std::nullopt;
}

/// For an op whose operands add their exponents, or follow no symbol.
std::optional<Law> LawFinder::findAdding(Operation *op) const {
  Law x = get(op->getOperand(0)), y = get(op->getOperands().back());
  if (isa<arith::AddFOp, arith::SubFOp>(op))
    return Law{true,
               combine(x.exponent, y.exponent, isa<arith::AddFOp>(op) ? 1 : -1),
               x.isBare && y.isBare};
  if (isa<arith::NegFOp>(op))
    return Law{true, combine({}, x.exponent, -1), x.isBare};
  if (isa<math::ExpOp, math::Exp2Op>(op))
    return Law{
        false,
        combine({}, x.exponent, isa<math::ExpOp>(op) ? 1 : llvm::numbers::ln2),
        x.isBare};
  if (isa<arith::MulFOp, arith::DivFOp>(op) && y.exponent.empty())
    return scale(x, op->getOperand(1), isa<arith::DivFOp>(op));
  if (isa<arith::MulFOp>(op))
    return scale(y, op->getOperand(0), /*divides=*/false);
  return std::nullopt;
}

/// For an op whose operands scale by their exponents, or follow no symbol.
std::optional<Law> LawFinder::findScaling(Operation *op) const {
  Law x = get(op->getOperand(0)), y = get(op->getOperands().back());
  if (isa<arith::MulFOp, arith::DivFOp>(op))
    return Law{false,
               combine(x.exponent, y.exponent, isa<arith::MulFOp>(op) ? 1 : -1),
               x.isBare && y.isBare};
  if (isa<math::LogOp, math::Log2Op>(op))
    return Law{true, combine({}, x.exponent,
                             isa<math::LogOp>(op) ? 1 : llvm::numbers::log2e)};
  // A sum may be negative, and the exp of an extreme is not.
  auto isExtreme = [&](Value symbol) { return extremes.contains(symbol); };
  bool isPositive = allSymbols(x, isExtreme) && allSymbols(y, isExtreme);
  if (isa<arith::AddFOp, arith::SubFOp>(op) ||
      (isPositive && (getExtremeKind(op) || isa<arith::CmpFOp>(op)))) {
    std::optional<Law> law = findShared(op->getOperand(0), op->getOperand(1));
    return law && isa<arith::CmpFOp>(op) ? Law() : law;
  }
  auto reduce = dyn_cast<ReduceOp>(op);
  bool joinsColumns =
      (reduce && reduce.getCombiner() == Combiner::Sum) ||
      (isa<DotOp>(op) && op->getNumOperands() == 2 && y.exponent.empty());
  bool keeps = isa<arith::NegFOp, arith::TruncFOp, arith::ExtFOp>(op) ||
               (isa<math::AbsFOp>(op) && isPositive) ||
               (joinsColumns && allSymbols(x, [](Value each) {
                  return getCols(each.getType()) == 1;
                }));
  return keeps ? std::optional(Law{false, x.exponent}) : std::nullopt;
}

/// The maximum, if `select` only replaces one of -inf by a constant.
static Value getGuarded(arith::SelectOp select) {
  using enum arith::CmpFPredicate;
  auto test = select.getCondition().getDefiningOp<arith::CmpFOp>();
  if (!test || getConstantNumber(test.getRhs()) != -INFINITY ||
      !llvm::is_contained({OEQ, UNE, OGT}, test.getPredicate()))
    return {};
  unsigned kept = test.getPredicate() == OEQ ? 2 : 1;
  return select->getOperand(kept) == test.getLhs() &&
                 getConstantNumber(select->getOperand(3 - kept))
             ? test.getLhs()
             : Value();
}

std::optional<Law> LawFinder::findLaw(Operation *op) {
  if (op->getNumResults() != 1 || op->getNumRegions() > 0 || !isPure(op))
    return std::nullopt;
  auto select = dyn_cast<arith::SelectOp>(op);
  if (Value maximum = select ? getGuarded(select) : nullptr;
      extremes.contains(maximum) && maximum.getDefiningOp<arith::MaximumFOp>())
    for (Value operand : maximum.getDefiningOp()->getOperands())
      if (auto reduce = operand.getDefiningOp<ReduceOp>()) {
        guarded.insert(reduce.getSource());
        guards.push_back(select.getCondition().getDefiningOp());
        return get(maximum);
      }
  if (llvm::any_of(op->getOperands(),
                   [&](Value operand) { return lawless.contains(operand); }))
    return std::nullopt;
  if (auto detach = dyn_cast<DetachOp>(op))
    return detach.getStandIn() ? std::optional(get(detach.getStandIn()))
                               : std::nullopt;
  auto followed = llvm::filter_to_vector(
      op->getOperands(), [&](Value operand) { return follows(operand); });
  if (followed.empty() || isa<BroadcastOp>(op))
    return followed.empty() ? Law() : get(followed[0]);
  // A comparison of results has no gradient.
  if (isa<arith::CmpFOp>(op) && !loop->isAncestor(op))
    return Law();
  if (select)
    return findShared(select.getTrueValue(), select.getFalseValue());
  // Blocks in which a replaced maximum is still -inf must have no terms.
  auto isArithmetic = [](Value value) {
    return isa_and_nonnull<arith::AddFOp, arith::SubFOp, arith::MulFOp>(
        value.getDefiningOp());
  };
  if (isa<math::ExpOp, math::Exp2Op>(op) && !guarded.empty() &&
      allSymbols(get(followed[0]), llvm::IsaPred<OpResult>) &&
      llvm::none_of(getSources(followed[0], std::not_fn(isArithmetic)),
                    [&](Value source) { return guarded.contains(source); }))
    return std::nullopt;
  if (get(followed.front()).adds != get(followed.back()).adds)
    return std::nullopt;
  return get(followed[0]).adds ? findAdding(op) : findScaling(op);
}

std::optional<Parts> LawFinder::split(Value value,
                                      Telescope::Update &update) const {
  Value carried = ForOp(loop).getCarried()[update.carried];
  if (Law law = get(value); law.isBare && !law.adds)
    return Parts{combine(law.exponent, getSymbol(carried), -1)};
  Operation *op = value.getDefiningOp();
  if (!isa_and_nonnull<arith::AddFOp, arith::MulFOp, arith::DivFOp>(op))
    return std::nullopt;
  unsigned own =
      getSourcesIn(op->getBlock(), op->getOperand(0)).contains(carried) ? 0 : 1;
  OpOperand &other = op->getOpOperand(1 - own);
  std::optional<Parts> parts = split(op->getOperand(own), update);
  Law law = get(other.get());
  if (!parts || lawless.contains(other.get()) ||
      (follows(other.get()) && law.adds))
    return std::nullopt;
  if (isa<arith::AddFOp>(op)) {
    update.terms.push_back(&other);
    return isSame(parts->terms.value_or(law.exponent), law.exponent)
               ? std::optional(Parts{parts->factor, law.exponent})
               : std::nullopt;
  }
  if (!law.isBare || !parts->terms || (isa<arith::DivFOp>(op) && own == 1))
    return std::nullopt;
  double power = isa<arith::MulFOp>(op) ? 1 : -1;
  return Parts{combine(parts->factor, law.exponent, power),
               combine(*parts->terms, law.exponent, power)};
}

std::optional<Telescope::Update> LawFinder::findExtreme(size_t carried) {
  Value own = loop.getCarried()[carried], next = loop.getYielded()[carried];
  auto detach = next.getDefiningOp<DetachOp>();
  Operation *op = (detach ? detach.getValue() : next).getDefiningOp();
  std::optional<Combiner> kind = getExtremeKind(op);
  if (!kind || !llvm::is_contained(op->getOperands(), own) ||
      (detach && (detach.getStandIn() || !op->hasOneUse())))
    return std::nullopt;
  OpOperand &term = op->getOpOperand(op->getOperand(0) == own ? 1 : 0);
  ValueSet sources = getSourcesIn(loop.getBody(), term.get());
  if (llvm::any_of(loop.getCarried(),
                   [&](Value each) { return sources.contains(each); }))
    return std::nullopt;
  return Telescope::Update{carried, *kind, {&term}};
}

std::optional<Telescope::Update> LawFinder::findSum(size_t carried) {
  Telescope::Update update{carried, Combiner::Sum};
  Value next = loop.getYielded()[carried];
  std::optional<Parts> parts = split(next, update);
  if (!parts || !parts->terms ||
      !allSymbols({false, *parts->terms}, llvm::IsaPred<OpResult>))
    return std::nullopt;
  Exponent before = substitute(*parts->terms, [&](Value symbol) {
    return getSymbol(loop.getCarried()[llvm::find(loop.getYielded(), symbol) -
                                       loop.getYielded().begin()]);
  });
  factors[next] = *parts->terms;
  return isSame(combine(*parts->terms, before, -1), parts->factor)
             ? std::optional(update)
             : std::nullopt;
}

bool LawFinder::extremesCancel(ArrayRef<Telescope::Update> updates) {
  DenseMap<Value, Exponent> ends;
  laws.clear();
  guarded.clear();
  for (const Telescope::Update &update : updates) {
    Value next = loop.getYielded()[update.carried];
    bool isExtreme = update.combiner != Combiner::Sum;
    Exponent end = isExtreme ? getSymbol(next)
                             : substitute(factors.at(next), [&](Value symbol) {
                                 return ends.at(symbol);
                               });
    laws[loop.getResult(update.carried)] = {isExtreme, ends[next] = end};
  }
  for (Operation *later = loop; (later = later->getNextNode());)
    for (Operation *op : listOps(later)) {
      if (llvm::none_of(op->getOperands(),
                        [&](Value operand) { return follows(operand); }))
        continue;
      std::optional<Law> law = findLaw(op);
      if (!law)
        return false;
      laws[op->getResult(0)] = *law;
    }
  return true;
}

std::optional<Telescope> LawFinder::run() {
  DenseMap<Value, size_t> nexts;
  for (auto [i, carried] : llvm::enumerate(loop.getCarried())) {
    Value next = loop.getYielded()[i];
    if (next == carried)
      continue;
    bool isExtreme = findExtreme(i).has_value();
    if (!getElementTypeOrSelf(carried).isF32() ||
        !nexts.insert({next, i}).second)
      return std::nullopt;
    if (isExtreme)
      extremes.insert_range(ArrayRef<Value>{carried, next});
    laws[carried] = {isExtreme, getSymbol(carried), /*isBare=*/true};
  }
  Telescope found;
  for (Operation &op : loop.getBody()->without_terminator()) {
    if (!isTouched(&op))
      continue;
    Value result = op.getNumResults() == 1 ? op.getResult(0) : Value();
    auto next = nexts.find(result);
    if (next == nexts.end()) {
      if (!result || op.getNumRegions() > 0)
        return std::nullopt;
      // What has no law may only lead to a next value.
      std::optional<Law> law = findLaw(&op);
      laws[result] = law && !law->exponent.empty() ? *law : Law();
      if (!law)
        lawless.insert(result);
      continue;
    }
    std::optional<Telescope::Update> update = extremes.contains(result)
                                                  ? findExtreme(next->second)
                                                  : findSum(next->second);
    if (!update)
      return std::nullopt;
    found.updates.push_back(*update);
    laws[result] = {extremes.contains(result), getSymbol(result), true};
  }
  if (found.updates.size() != nexts.size() ||
      llvm::all_of(factors, [](auto &each) { return each.second.empty(); }))
    return std::nullopt;
  found.guards = guards;
  found.extremesCancel = extremesCancel(found.updates);
  return found;
}

std::optional<Telescope> Telescope::of(ForOp loop) {
  return LawFinder(loop).run();
}
