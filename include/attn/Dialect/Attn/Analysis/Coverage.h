//===- Coverage.h - Whether a store reaches a whole tensor ------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_COVERAGE_H
#define ATTN_DIALECT_ATTN_ANALYSIS_COVERAGE_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// A store runs for each element of its tensor, except along `axis` before the
/// first of the `offsets` and from the last one on.
struct Coverage {
  /// An argument's name. It is empty if there is no exception.
  StringRef offsets;
  unsigned axis = 0;

  bool operator==(const Coverage &) const = default;
};

/// What the `asserters` assert of sizes is taken to hold.
std::optional<Coverage> findCoverage(StoreOp store,
                                     ArrayRef<KernelOp> asserters);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_COVERAGE_H
