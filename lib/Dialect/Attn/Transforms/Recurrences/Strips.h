//===- Strips.h - The independent rows or columns of a state ----*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_RECURRENCES_STRIPS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_RECURRENCES_STRIPS_H

#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {

/// The tiles that can be computed in *strips*: a few rows at a time, or a few
/// columns, with no need of the others.
class Strips {
public:
  /// Nothing, unless the carried `state` has a side whose positions neither its
  /// loop nor `writes` mix.
  static std::optional<Strips> of(BlockArgument state, const Writes &writes);

  /// Gives each strip a parallel iteration. Its positions become the rows of
  /// all its tiles. The kernel must have no writes but those given.
  void spread(int64_t size);

  /// Whether two consumers can each take a strip.
  bool suitTwoConsumers() const;

  /// What all strips need whole. None of it depends on the state.
  ValueSet shared;
  /// The length of the side that is cut.
  int64_t width = 0;

private:
  explicit Strips(BlockArgument state) : state(state) {}
  bool add(Value tile, unsigned side);
  bool add(Operation *write);
  bool areApart() const;

  BlockArgument state;
  DenseSet<std::pair<Value, unsigned>> tiles;
  /// The side of each carried value and of each write.
  llvm::MapVector<unsigned, unsigned> carried;
  llvm::MapVector<Operation *, unsigned> writes;
};

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_RECURRENCES_STRIPS_H
