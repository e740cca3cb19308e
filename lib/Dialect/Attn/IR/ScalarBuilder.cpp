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

Values ScalarBuilder::loop(ValueRange carried,
                           function_ref<Values(ValueRange)> before,
                           function_ref<Values(ValueRange)> after) {
  auto startBlock = [&](Region &region, ValueRange like) {
    return createBlock(&region, {}, like.getTypes(),
                       SmallVector<Location>(like.size(), getLoc()))
        ->getArguments();
  };
  // The result types are known only once the first region is built.
  auto draft = scf::WhileOp::create(*this, TypeRange(), carried);
  Values tested = before(startBlock(draft.getBefore(), carried));
  ValueRange passed = ValueRange(tested).drop_front();
  scf::ConditionOp::create(*this, tested.front(), passed);
  ValueRange received = startBlock(draft.getAfter(), passed);
  scf::YieldOp::create(*this, after ? after(received) : Values(received));

  setInsertionPointAfter(draft);
  auto loop = scf::WhileOp::create(*this, passed.getTypes(), carried);
  loop.getBefore().takeBody(draft.getBefore());
  loop.getAfter().takeBody(draft.getAfter());
  draft.erase();
  return loop.getResults();
}

Values ScalarBuilder::plan(function_ref<Values()> body) {
  auto draft = PlanOp::create(*this, TypeRange());
  createBlock(&draft.getRegion());
  auto yield = YieldOp::create(*this, body());
  setInsertionPointAfter(draft);
  auto plan = PlanOp::create(*this, yield.getOperandTypes());
  plan.getRegion().takeBody(draft.getRegion());
  draft.erase();
  return plan.getResults();
}
