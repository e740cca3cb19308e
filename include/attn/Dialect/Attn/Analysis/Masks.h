//===- Masks.h - What counts as a mask --------------------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_MASKS_H
#define ATTN_DIALECT_ATTN_ANALYSIS_MASKS_H

#include "attn/Dialect/Attn/IR/Flow.h"

namespace mlir::attn {

/// Whether a tile of truth values chooses between floats.
inline bool isMasking(arith::SelectOp select) {
  return isTile(select.getCondition().getType()) && isReal(select);
}

/// Whether its first choice is the fill: the only constant, or of two the one
/// that is -inf, or else 0.
inline bool hidesWhereTrue(arith::SelectOp select) {
  auto rank = [](Value choice) {
    std::optional<double> fill = getConstantNumber(choice);
    return fill == -INFINITY ? 3 : fill == 0 ? 2 : fill ? 1 : 0;
  };
  return rank(select.getTrueValue()) > rank(select.getFalseValue());
}

/// The uses of the terms whose conjunction is the mask in `use`. A conjunction
/// from outside `scope` counts as one term.
inline SmallVector<OpOperand *> listTermUses(OpOperand &use, Operation *scope) {
  SmallVector<OpOperand *> terms, waiting{&use};
  for (DenseSet<Operation *> seen; !waiting.empty();) {
    OpOperand *term = waiting.pop_back_val();
    auto both = term->get().getDefiningOp<arith::AndIOp>();
    if (!both || !scope->isAncestor(both))
      terms.push_back(term);
    else if (seen.insert(both).second)
      waiting.append({&both.getRhsMutable(), &both.getLhsMutable()});
  }
  return terms;
}

/// Whether `op` is a branch that depends on a tile of its own block.
inline bool isVoted(Operation *op) {
  auto isVote = [&](Value source) {
    return source.getParentBlock() == op->getBlock() &&
           source.getDefiningOp<AnyOp>();
  };
  return isa<scf::IfOp>(op) &&
         llvm::any_of(getSourcesIn(op->getBlock(), op->getOperand(0)), isVote);
}

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_MASKS_H
