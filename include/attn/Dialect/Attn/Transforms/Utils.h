//===- Utils.h - Copies and slices of code ----------------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_TRANSFORMS_UTILS_H
#define ATTN_DIALECT_ATTN_TRANSFORMS_UTILS_H

#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::attn {

/// Clones, where a builder stands, the ops behind the values that are asked
/// for. Loops and branches come without their stores.
struct LazyCopy {
  Value get(Value value);
  Values get(ValueRange values) {
    return llvm::map_to_vector<6>(values,
                                  [&](Value value) { return get(value); });
  }
  /// Clones all of `op`, after what it needs.
  Operation *clone(Operation *op);
  /// A further copy, which starts from this one's values.
  LazyCopy with(ValueRange from, ValueRange to) const;

  OpBuilder &b;
  /// The ops that may be cloned. The results of others are used as they are.
  std::function<bool(Operation *)> needsCopy = [](Operation *) { return true; };
  IRMapping mapping;
};

/// Clones the ops of `block`, and gives what it yields.
Values cloneBody(OpBuilder &b, Block &block, ValueRange arguments,
                 IRMapping mapping = {});

/// Puts the `wanted` ones of `ops` in that order, each after what it needs, and
/// the others behind them. Nulls and ops from elsewhere are passed over. The
/// caller answers for the order of effects.
void reorder(llvm::iterator_range<Block::iterator> ops,
             ArrayRef<Operation *> wanted);

/// Erases the stores and scatters within `root`, or those that are doomed.
void eraseWrites(Operation *root,
                 function_ref<bool(Operation *)> isDoomed = nullptr);

/// Erases all within `scope` that its roots do not need, down to single values
/// that loops carry.
void keepOnly(Operation *scope, function_ref<bool(Operation *)> isRoot);

/// Deletes what no store needs, carried values too, then folds and merges.
void tidy(KernelOp kernel);

/// The innermost parallel loop, which holds all stores. Null if none is left.
ForallOp getWork(KernelOp kernel);

using Writes = SmallVector<Operation *>;
Writes listWrites(Operation *root);

/// Whether `value`, of the body of `loop`, is zero wherever `mask` is `truth`.
bool isZeroWhere(Operation *loop, Value mask, bool truth, Value value);

/// Whether `value` is arithmetic on sizes, or also on the kernel's scalars, and
/// so is known before the launch.
bool isKnownToHost(Value value, bool takesScalars = true);

/// Emits an upper or lower bound of an i64 that is known to the host. Null if
/// there is none.
Value emitBound(ScalarBuilder &b, Value value, bool isUpper,
                bool takesScalars = false);

/// Whether the tiles that the block of `load` loads once would leave too little
/// shared memory for the operands that it computes. It then goes to registers.
bool isCrowdedOut(LoadOp load);

/// Replaces a solve by a dot with the inverse of its matrix.
void multiplyByInverse(SolveOp solve, Value inverse);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_TRANSFORMS_UTILS_H
