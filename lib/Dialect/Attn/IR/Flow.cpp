//===- Flow.cpp - Following values through loops and branches -------------===//

#include "attn/Dialect/Attn/IR/Flow.h"

#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::attn;

Operation *attn::getOwner(Value value) {
  Operation *op = value.getDefiningOp();
  return op ? op : value.getParentBlock()->getParentOp();
}

SmallVector<Value> attn::getIncomingValues(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  Operation *op = getOwner(value);
  unsigned index = argument ? argument.getArgNumber()
                            : cast<OpResult>(value).getResultNumber();
  if (auto loop = dyn_cast<scf::ForOp>(op);
      loop && value != loop.getInductionVar()) {
    index -= argument ? 1 : 0;
    return {loop.getInitArgs()[index], loop.getYieldedValues()[index]};
  }
  if (auto loop = dyn_cast<ForOp>(op);
      loop && !llvm::is_contained(loop.getItems(), value)) {
    index -= argument ? loop.getDomains().size() : 0;
    return {loop.getInits()[index], loop.getYielded()[index]};
  }
  if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    if (argument && argument.getOwner() == loop.getBeforeBody())
      return {loop.getInits()[index], loop.getYieldOp().getOperand(index)};
    return {loop.getConditionOp().getArgs()[index]};
  }
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return {branch.thenYield().getOperand(index),
            branch.elseYield().getOperand(index)};
  return {};
}

SmallVector<Value> attn::getReceivingValues(OpOperand &use) {
  Operation *user = use.getOwner();
  Operation *op =
      user->hasTrait<OpTrait::IsTerminator>() ? user->getParentOp() : user;
  unsigned index = use.getOperandNumber();
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    unsigned skipped = user == op ? loop.getNumControlOperands() : 0;
    if (index >= skipped)
      return {loop.getRegionIterArg(index - skipped),
              loop.getResult(index - skipped)};
  } else if (auto loop = dyn_cast<ForOp>(op)) {
    unsigned skipped = user == op ? loop.getDomains().size() : 0;
    if (index >= skipped)
      return {loop.getCarried()[index - skipped],
              loop.getResult(index - skipped)};
  } else if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    if (!isa<scf::ConditionOp>(user))
      return {loop.getBeforeArguments()[index]};
    if (index > 0)
      return {loop.getAfterArguments()[index - 1], loop.getResult(index - 1)};
  } else if (isa<scf::IfOp>(op) && user != op) {
    return {op->getResult(index)};
  }
  return {};
}

ValueSet attn::getInputs(Operation *op) {
  ValueSet inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

ValueSet attn::getSources(ValueRange roots, function_ref<bool(Value)> stopsAt) {
  ValueSet sources(roots.begin(), roots.end());
  for (size_t i = 0; i < sources.size(); ++i) {
    Value value = sources[i];
    if (stopsAt && stopsAt(value))
      continue;
    Operation *op = getOwner(value);
    SmallVector<Value> incoming = getIncomingValues(value);
    sources.insert_range(incoming);
    auto argument = dyn_cast<BlockArgument>(value);
    if (isa<ForOp, ForallOp, ParallelOp>(op) && incoming.empty())
      sources.insert(op->getOperand(argument.getArgNumber()));
    else if (auto loop = dyn_cast<ForOp>(op))
      sources.insert_range(loop.getDomains());
    else if (isa<scf::ForOp, scf::IfOp>(op))
      sources.insert_range(op->getOperands().take_front(3));
    else if (!isa<KernelOp>(op))
      sources.insert_range(getInputs(op));
  }
  return sources;
}

SetVector<Operation *>
attn::getUsersThrough(Value value, function_ref<bool(Operation *)> passesOn) {
  SetVector<Operation *> users(llvm::from_range, value.getUsers());
  for (size_t i = 0; i < users.size(); ++i)
    if (passesOn(users[i]))
      users.insert_range(users[i]->getUsers());
  return users;
}

SmallVector<Value> attn::listValues(Operation *root) {
  SmallVector<Value> values;
  root->walk([&](Block *block) {
    llvm::append_range(values, block->getArguments());
    for (Operation &op : *block)
      llvm::append_range(values, op.getResults());
  });
  return values;
}

bool attn::multipliesState(DotOp dot) {
  return llvm::any_of(
      getSources({dot.getLhs(), dot.getRhs()}, llvm::IsaPred<BlockArgument>),
      [&](Value source) {
        return isa<BlockArgument>(source) && isMatrix(source.getType()) &&
               source.getParentBlock() == dot->getBlock();
      });
}
