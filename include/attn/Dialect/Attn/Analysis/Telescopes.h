//===- Telescopes.h - Loops whose rescalings cancel -------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_TELESCOPES_H
#define ATTN_DIALECT_ATTN_ANALYSIS_TELESCOPES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// A loop that carries only running extremes, and sums of the form
///
///   next = sum * f(next values) / f(carried values) + f(next values) * term
///
/// where no term depends on what the loop carries. The factors cancel from
/// block to block, so the result is f(results) times the sum of the terms, in
/// any order. An online softmax has f = exp(-maximum).
struct Telescope {
  /// How one carried value changes.
  struct Update {
    size_t carried;
    /// For a sum it is `Sum`.
    Combiner combiner;
    /// The operands by which a block's terms join it, from the first on. The
    /// other operand of each owner continues the carried value.
    SmallVector<OpOperand *> terms;
  };

  /// Nothing for any other loop, or if f is 1 for all its sums.
  static std::optional<Telescope> of(ForOp loop);

  /// Each comes after those that it is rescaled by.
  SmallVector<Update> updates;
  /// The tests by which a maximum of -inf is replaced. There are no terms while
  /// it is -inf.
  SmallVector<Operation *> guards;
  /// Whether the extremes cancel from all that the results are used for, as
  /// they do from a ratio of two sums.
  bool extremesCancel = false;
};

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_TELESCOPES_H
