//===- Flow.h - Following values through loops and branches -----*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_FLOW_H
#define ATTN_DIALECT_ATTN_IR_FLOW_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::attn {

using ValueSet = llvm::SetVector<Value>;

/// The operands that a loop or branch passes into `value`, which is one of its
/// results or block arguments. A loop's initial value comes first.
SmallVector<OpOperand *> getIncoming(Value value);
SmallVector<Value> getIncomingValues(Value value);
/// The results and block arguments that a loop or branch passes `use` into.
SmallVector<Value> getReceivingValues(OpOperand &use);

/// The operands of `op` and the values that its regions capture.
ValueSet getInputs(Operation *op);

/// `roots` and all that they may depend on, through loops and branches too. It
/// goes no further from a value for which `stopsAt` holds.
ValueSet getSources(ValueRange roots,
                    function_ref<bool(Value)> stopsAt = nullptr);

/// `roots`, and the inputs of the ops of `block` that they come from. It goes
/// no further than an op for which `goesOn` fails.
ValueSet getSourcesIn(Block *block, ValueRange roots,
                      function_ref<bool(Operation *)> goesOn = nullptr);

/// What loops and branches may pass into `value`, in any number of steps, or
/// else `value` itself.
SmallVector<Value> getOrigins(Value value);

/// `roots` and all that depends on them: through loops and branches, and
/// through the other uses for which `passesOn` holds.
ValueSet getDependents(ValueRange roots,
                       function_ref<bool(OpOperand &)> passesOn);

/// The users of `value`, and in turn those of each user for which `passesOn`
/// holds.
SetVector<Operation *>
getUsersThrough(Value value, function_ref<bool(Operation *)> passesOn);

/// Whether an operand of `dot` is made from a matrix that a loop carries.
bool multipliesState(DotOp dot);

/// The op that defines `value`, or whose region takes it.
Operation *getOwner(Value value);

template <typename... Ops>
bool isResultOf(Value value) {
  return isa_and_nonnull<Ops...>(value.getDefiningOp());
}

/// What `value` repeats, if it is a broadcast, and otherwise itself.
inline Value getUnrepeated(Value value) {
  auto repeated = value.getDefiningOp<BroadcastOp>();
  return repeated ? repeated.getSource() : value;
}

/// Whether a tile is a constant, or repeats a scalar.
inline bool isUniform(Value tile) {
  return getConstantNumber(tile) || !isTile(getUnrepeated(tile).getType());
}

/// Whether `value` is defined within one of `op`'s regions.
inline bool isDefinedIn(Value value, Operation *op) {
  return op->isAncestor(value.getParentBlock()->getParentOp());
}

/// The results and block arguments of everything within `root`.
SmallVector<Value> listValues(Operation *root);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_IR_FLOW_H
