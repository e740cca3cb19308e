//===- Polynomial.h - Indices as sums of products ---------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_POLYNOMIAL_H
#define ATTN_DIALECT_ATTN_ANALYSIS_POLYNOMIAL_H

#include "attn/Dialect/Attn/IR/Flow.h"

#include <map>

namespace mlir::attn {

/// A product of atoms, by their sorted numbers.
using Monomial = SmallVector<unsigned, 2>;

/// Doubles hold the coefficients that matter exactly, and cannot overflow.
struct Polynomial : std::map<Monomial, double> {
  /// Adds `other`, multiplied by `factor` and by `times`.
  Polynomial &add(const Polynomial &other, double factor = 1,
                  const Monomial &times = {});
  Polynomial plus(double number) const {
    return Polynomial(*this).add({{{Monomial(), 1}}}, number);
  }
  double getFactor(const Monomial &term) const {
    return contains(term) ? at(term) : 0;
  }
};

/// Multiplies out the sums, products and exact quotients of integers. What it
/// cannot look into is an atom.
struct Expander {
  Polynomial expand(Value value);
  unsigned getNumber(Value atom) {
    atoms.insert(atom);
    return llvm::find(atoms, atom) - atoms.begin();
  }

  /// The value to expand in place of one, or null to make that an atom.
  Value (*substitute)(Value) = [](Value value) { return value; };
  ValueSet atoms;
  llvm::MapVector<Value, Polynomial> expansions;
};

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_POLYNOMIAL_H
