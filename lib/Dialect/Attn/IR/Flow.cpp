//===- Flow.cpp - Following values through loops and branches -------------===//

#include "attn/Dialect/Attn/IR/Flow.h"

#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::attn;

Operation *attn::getOwner(Value value) {
  Operation *op = value.getDefiningOp();
  return op ? op : value.getParentBlock()->getParentOp();
}

/// Null for any other op, and for a loop or a branch that is still being built.
static RegionBranchOpInterface asControlFlow(Operation *op) {
  auto isBuilt = [](Region &region) {
    return region.empty() || region.front().mightHaveTerminator();
  };
  return op->getNumRegions() > 0 && llvm::all_of(op->getRegions(), isBuilt)
             ? dyn_cast<RegionBranchOpInterface>(op)
             : nullptr;
}

SmallVector<OpOperand *> attn::getIncoming(Value value) {
  SmallVector<OpOperand *> incoming;
  if (auto op = asControlFlow(getOwner(value)))
    for (RegionBranchPoint point : op.getAllRegionBranchPoints()) {
      RegionBranchSuccessorMapping edges;
      op.getSuccessorOperandInputMapping(edges, point);
      for (auto &[use, receivers] : edges)
        if (llvm::is_contained(receivers, value))
          incoming.push_back(use);
    }
  return incoming;
}

SmallVector<Value> attn::getIncomingValues(Value value) {
  return llvm::map_to_vector(getIncoming(value),
                             [](OpOperand *use) { return use->get(); });
}

SmallVector<Value> attn::getReceivingValues(OpOperand &use) {
  Operation *user = use.getOwner();
  RegionBranchSuccessorMapping edges;
  if (auto op = asControlFlow(
          user->hasTrait<OpTrait::IsTerminator>() ? user->getParentOp() : user))
    op.getSuccessorOperandInputMapping(edges);
  return edges.lookup(&use);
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
    else if (auto repeated = dyn_cast<scf::WhileOp>(op))
      sources.insert(repeated.getConditionOp().getCondition());
    else if (!isa<KernelOp>(op))
      sources.insert_range(getInputs(op));
  }
  return sources;
}

ValueSet attn::getSourcesIn(Block *block, ValueRange roots,
                            function_ref<bool(Operation *)> goesOn) {
  ValueSet sources(roots.begin(), roots.end());
  for (size_t i = 0; i < sources.size(); ++i)
    if (Operation *op = sources[i].getDefiningOp();
        op && op->getBlock() == block && (!goesOn || goesOn(op)))
      sources.insert_range(getInputs(op));
  return sources;
}

SmallVector<Value> attn::getOrigins(Value value) {
  ValueSet web(&value, &value + 1);
  for (size_t i = 0; i < web.size(); ++i)
    web.insert_range(getIncomingValues(web[i]));
  return llvm::filter_to_vector(
      web, [](Value each) { return getIncoming(each).empty(); });
}

ValueSet attn::getDependents(ValueRange roots,
                             function_ref<bool(OpOperand &)> passesOn) {
  ValueSet reached(roots.begin(), roots.end());
  for (size_t i = 0; i < reached.size(); ++i)
    for (OpOperand &use : Value(reached[i]).getUses()) {
      if (use.getOwner()->getNumRegions() == 0 && passesOn(use))
        reached.insert_range(use.getOwner()->getResults());
      reached.insert_range(getReceivingValues(use));
    }
  return reached;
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
