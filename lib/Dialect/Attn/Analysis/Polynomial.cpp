//===- Polynomial.cpp - Indices as sums of products -----------------------===//

#include "attn/Dialect/Attn/Analysis/Polynomial.h"

using namespace mlir;
using namespace mlir::attn;

/// Beyond these, a value is an atom.
constexpr size_t kMostTerms = 16, kMostFactors = 4;

Polynomial &Polynomial::add(const Polynomial &other, double factor,
                            const Monomial &times) {
  for (const auto &[own, coefficient] : other) {
    Monomial product = own;
    product.append(times);
    llvm::sort(product);
    if (((*this)[product] += factor * coefficient) == 0)
      erase(product);
  }
  return *this;
}

Polynomial Expander::expand(Value value) {
  Value same = substitute(value);
  if (same && same != value)
    return expand(same);
  if (expansions.contains(value))
    return expansions[value];
  Polynomial result;
  Operation *op = same ? value.getDefiningOp() : nullptr;
  bool isExact = true;
  if (std::optional<double> number = getConstantNumber(value)) {
    result = result.plus(*number);
  } else if (isa_and_nonnull<arith::AddIOp, arith::SubIOp, ShiftOp>(op)) {
    result = expand(op->getOperand(0));
    result.add(expand(op->getOperand(1)), isa<arith::SubIOp>(op) ? -1 : 1);
  } else if (isa_and_nonnull<arith::MulIOp>(op)) {
    for (const auto &[times, factor] : expand(op->getOperand(0)))
      result.add(expand(op->getOperand(1)), factor, times);
  } else if (isa_and_nonnull<DivOp>(op) &&
             getConstantNumber(op->getOperand(1)) > 0) {
    result = expand(op->getOperand(0));
    for (double &factor : llvm::make_second_range(result))
      factor /= *getConstantNumber(op->getOperand(1));
  } else {
    isExact = false;
  }
  auto isOdd = [](const auto &term) {
    return term.first.size() > kMostFactors ||
           std::abs(term.second) > INT32_MAX ||
           term.second != std::trunc(term.second);
  };
  if (!isExact || result.size() > kMostTerms || llvm::any_of(result, isOdd))
    result = {{{{getNumber(value)}, 1}}};
  return expansions[value] = result;
}
