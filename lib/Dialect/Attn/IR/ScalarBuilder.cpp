//===- ScalarBuilder.cpp - Control flow from callbacks --------------------===//

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

using namespace mlir;
using namespace mlir::attn;

void ScalarBuilder::when(Value condition, function_ref<void()> body) {
  when(condition, {}, [&] {
    body();
    return Values();
  });
}

Values ScalarBuilder::when(Value condition, ValueRange otherwise,
                           function_ref<Values()> body) {
  if (std::optional<double> known = getConstantNumber(condition))
    return *known != 0 ? body() : Values(otherwise);
  auto branch = scf::IfOp::create(*this, otherwise.getTypes(), condition, true,
                                  !otherwise.empty());
  InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  scf::YieldOp::create(*this, body());
  if (!otherwise.empty()) {
    setInsertionPointToStart(branch.elseBlock());
    scf::YieldOp::create(*this, otherwise);
  }
  return branch.getResults();
}

Values ScalarBuilder::repeat(Value begin, Value end, ValueRange carried,
                             function_ref<Values(Value, ValueRange)> body) {
  auto loop = scf::ForOp::create(
      *this, begin, end, integer(begin.getType(), 1), carried,
      [](OpBuilder &, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToStart(loop.getBody());
  scf::YieldOp::create(*this,
                       body(loop.getInductionVar(), loop.getRegionIterArgs()));
  return loop.getResults();
}

void ScalarBuilder::repeat(int64_t count, function_ref<void(Value)> body) {
  repeat(i32(0), i32(count), {},
         [&](Value i, ValueRange) { return body(i), Values(); });
}

void ScalarBuilder::repeatWhile(function_ref<Value()> condition,
                                function_ref<void()> body) {
  loop(
      {}, [&](ValueRange) { return Values{condition()}; },
      [&](ValueRange) { return body(), Values(); });
}

Values ScalarBuilder::loop(ValueRange carried,
                           function_ref<Values(ValueRange)> before,
                           function_ref<Values(ValueRange)> after) {
  auto draft = scf::WhileOp::create(*this, TypeRange(), carried);
  Values tested = before(enter(draft.getBefore(), carried));
  ValueRange passed = ValueRange(tested).drop_front();
  scf::ConditionOp::create(*this, tested.front(), passed);
  ValueRange received = enter(draft.getAfter(), passed);
  scf::YieldOp::create(*this, after ? after(received) : Values(received));
  return finish(draft, passed)->getResults();
}

Values ScalarBuilder::plan(function_ref<Values()> body) {
  auto draft = PlanOp::create(*this, TypeRange());
  enter(draft.getRegion());
  return finish(draft, YieldOp::create(*this, body()).getOperands())
      ->getResults();
}

Values ScalarBuilder::choose(Value condition, function_ref<Values()> then,
                             function_ref<Values()> otherwise) {
  auto draft = scf::IfOp::create(*this, TypeRange(), condition, false, false);
  enter(draft.getThenRegion());
  scf::YieldOp::create(*this, then());
  enter(draft.getElseRegion());
  return finish(draft, scf::YieldOp::create(*this, otherwise()).getOperands())
      ->getResults();
}

Operation *ScalarBuilder::finish(Operation *draft, ValueRange like) {
  OperationState state(draft->getLoc(), draft->getName(), draft->getOperands(),
                       like.getTypes(), draft->getAttrs());
  for (Region &region : draft->getRegions())
    state.addRegion()->takeBody(region);
  setInsertionPointAfter(draft);
  Operation *op = OpBuilder::create(state);
  draft->replaceAllUsesWith(
      op->getResults().take_front(draft->getNumResults()));
  draft->erase();
  return op;
}

Value ScalarBuilder::reapply(Operation *op, ValueRange operands, Type type) {
  Operation *copy = clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(type);
  return copy->getResult(0);
}
