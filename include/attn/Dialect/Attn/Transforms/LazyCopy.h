//===- LazyCopy.h - Clones ops when they are needed -------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_TRANSFORMS_LAZYCOPY_H
#define ATTN_DIALECT_ATTN_TRANSFORMS_LAZYCOPY_H

#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::attn {

/// Clones, where a builder stands, the ops behind the values that are asked
/// for. Loops and branches come without their stores.
struct LazyCopy {
  Value get(Value value) {
    Operation *op = value.getDefiningOp();
    if (!mapping.contains(value) && op && needsCopy(op)) {
      get(getInputs(op).getArrayRef());
      b.clone(*op, mapping)->walk([](Operation *inner) {
        if (isa<StoreOp, ScatterOp>(inner))
          inner->erase();
      });
    }
    return mapping.lookupOrDefault(value);
  }
  Values get(ValueRange values) {
    return llvm::map_to_vector<6>(values,
                                  [&](Value value) { return get(value); });
  }

  OpBuilder &b;
  /// The ops that may be cloned. The results of others are used as they are.
  std::function<bool(Operation *)> needsCopy;
  IRMapping mapping;
};

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_TRANSFORMS_LAZYCOPY_H
