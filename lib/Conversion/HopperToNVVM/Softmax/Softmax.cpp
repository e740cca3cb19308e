//===- Softmax.cpp - Lowers the online softmax ----------------------------===//

#include "../Lowering.h"
#include "SoftmaxStep.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::hopper;
namespace {
struct SoftmaxLowering : Lowering {
  void lower(attn::SoftmaxInitOp op);
  Step makeStep(attn::SoftmaxStepOp op);
  void bind(attn::SoftmaxStepOp op, StepResult result);
  void lower(attn::SoftmaxStepOp op);
  void lower(attn::SoftmaxRescaleOp op);
  void lower(attn::SoftmaxNormalizeOp op);
  void lower(attn::SoftmaxLseOp op);
  void lower(attn::SoftmaxPartsOp op);
};
} // namespace

void SoftmaxLowering::lower(attn::SoftmaxInitOp op) {
  int64_t rows = b.holding.ownRows;
  unflatten(op.getState(), SoftmaxState{Values(rows, b.f32(-INFINITY)),
                                        Values(rows, b.f32(0)), b.i32(0)}
                               .flatten());
}

Step SoftmaxLowering::makeStep(attn::SoftmaxStepOp op) {
  b.setLoc(op.getLoc());
  b.hold(op.getScores().getType());
  Fragment mask =
      op.getMask() ? get(op.getMask()) : Fragment::ofScalar(b.i1(true));
  auto state = SoftmaxState::of(get(op.getState()));
  // The second own row of a tile this short is padding in every lane.
  if (attn::getRows(op.getScores().getType()) <= kWarpRows / 2)
    state.resize(1);
  return {b,
          op,
          get(op.getScores()),
          mask,
          op.getScale() ? getScalar(op.getScale()) : b.f32(1),
          state,
          schedule.guard != 0};
}

void SoftmaxLowering::bind(attn::SoftmaxStepOp op, StepResult result) {
  auto &[state, factors, isChanged] = result.rescaling;
  for (auto [sum, blockSum] : llvm::zip(state.sums, result.weights.sums))
    sum = b.fadd(sum, blockSum);
  Values &weights = result.weights.registers;
  if (int64_t rows = b.getOwnRows(op.getScores().getType());
      rows > std::ssize(factors)) {
    Value zero =
        arith::ConstantOp::create(b, b.getZeroAttr(weights[0].getType()));
    weights.resize(rows * weights.size(), zero);
    factors.resize(rows, b.f32(1));
    state.resize(rows);
  }
  unflatten(op.getWeights(), weights);
  unflatten(op.getNext(), state.flatten());
  unflatten(op.getFactor(), factors);
  lowered.fragments[op.getFactor()].isChanged = isChanged;
}

void SoftmaxLowering::lower(attn::SoftmaxStepOp op) {
  auto draft = scf::ExecuteRegionOp::create(b, TypeRange());
  b.createBlock(&draft.getRegion());
  scf::YieldOp yield;
  Step step = makeStep(op);
  step.emit(lowered.earlyTops.lookup(op), /*forks=*/false,
            [&](const StepResult &result) {
              yield = scf::YieldOp::create(b, result.flatten());
            });
  bind(op, step.takeResult(b.finish(draft, yield.getOperands())->getResults()));
}

void hopper::lowerForkedStep(const Lowering &lowering, attn::SoftmaxStepOp step,
                             function_ref<void()> goOn) {
  SoftmaxLowering softmax{lowering};
  softmax.makeStep(step).emit(lowering.lowered.earlyTops.lookup(step),
                              /*forks=*/true, [&](const StepResult &result) {
                                llvm::SaveAndRestore ownCopy(
                                    lowering.lowered.fragments);
                                softmax.bind(step, result);
                                goOn();
                              });
}

void hopper::findMaximaEarly(const Lowering &lowering,
                             attn::SoftmaxStepOp step) {
  llvm::SaveAndRestore ownHolding(lowering.b.holding);
  Location loc = lowering.b.getLoc();
  lowering.lowered.earlyTops[step] =
      SoftmaxLowering{lowering}.makeStep(step).findEarlyTops();
  lowering.b.setLoc(loc);
}

void SoftmaxLowering::lower(attn::SoftmaxRescaleOp op) {
  Fragment factor = get(op.getFactor());
  Value isNeeded = factor.isChanged ? b.unlikely(factor.isChanged) : b.i1(true);
  unflatten(op.getResult(), b.when(isNeeded, flatten(op.getSource()), [&] {
    Fragment scaled = b.map(b.getF32Type(), {get(op.getSource()), factor},
                            [&](ValueRange v) { return b.fmul(v[0], v[1]); });
    return b.flatten(scaled, op.getType());
  }));
}

void SoftmaxLowering::lower(attn::SoftmaxNormalizeOp op) {
  auto inverses = llvm::map_to_vector(
      SoftmaxState::of(get(op.getState())).sums, [&](Value sum) {
        Value total = b.combineQuad(attn::Combiner::Sum, sum);
        return b.select(b.fcompare(arith::CmpFPredicate::OEQ, total, b.f32(0)),
                        total, b.reciprocal(total));
      });
  Fragment source = get(op.getSource());
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    return b.fmul(b.at(source, row, col), inverses[row]);
  }));
}

void SoftmaxLowering::lower(attn::SoftmaxLseOp op) {
  auto state = SoftmaxState::of(get(op.getState()));
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t) {
    return b.fma(b.log2(b.combineQuad(attn::Combiner::Sum, state.sums[row])),
                 b.f32(llvm::numbers::ln2f), state.references[row]);
  }));
}

void SoftmaxLowering::lower(attn::SoftmaxPartsOp op) {
  auto state = SoftmaxState::of(get(op.getState()));
  unflatten(op.getReference(), state.references);
  unflatten(op.getSum(), llvm::map_to_vector(state.sums, [&](Value sum) {
              return b.combineQuad(attn::Combiner::Sum, sum);
            }));
}

bool hopper::lowerSoftmax(const Lowering &lowering, Operation *op) {
  return lowerAs<SoftmaxLowering, attn::SoftmaxInitOp, attn::SoftmaxStepOp,
                 attn::SoftmaxRescaleOp, attn::SoftmaxNormalizeOp,
                 attn::SoftmaxLseOp, attn::SoftmaxPartsOp>(lowering, op);
}
