//===- ControlFlow.cpp - Loops and branches -------------------------------===//

#include "Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

namespace {
struct ControlFlowLowering : Lowering {
  void lowerForked(scf::ForOp op, attn::SoftmaxStepOp step);
  void lower(scf::ForOp op);
  void lower(scf::WhileOp op);
  void lower(scf::IfOp op);
  void lower(PiecesOp op);
};
} // namespace

/// Gives each common path of `step` its own copy of the loop's end. The paths
/// must meet before the loop's test, or ptxas takes the whole loop to be
/// divergent.
void ControlFlowLowering::lowerForked(scf::ForOp op, attn::SoftmaxStepOp step) {
  SmallVector<Operation *> end;
  auto isKnown = [&](Value value) { return lowered.fragments.contains(value); };
  for (Operation &inner : op.getBody()->without_terminator())
    if (inner.isBeforeInBlock(step) ||
        (attn::isScalarWork(&inner) &&
         llvm::all_of(inner.getOperands(), isKnown)))
      lowerOp(&inner);
    else if (&inner != step)
      end.push_back(&inner);

  auto paths = scf::ExecuteRegionOp::create(
      b, ValueRange(flatten(op.getRegionIterArgs())).getTypes());
  scf::YieldOp::create(b, paths.getResults());
  b.createBlock(&paths.getRegion());
  lowerForkedStep(*this, step, [&] {
    for (Operation *inner : end)
      lowerOp(inner);
    scf::YieldOp::create(b, flatten(op.getYieldedValues()));
  });
}

void ControlFlowLowering::lower(scf::ForOp op) {
  auto loop = scf::ForOp::create(
      b, getScalar(op.getLowerBound()), getScalar(op.getUpperBound()),
      getScalar(op.getStep()), flatten(op.getInitArgs()),
      [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  auto steps = op.getOps<attn::SoftmaxStepOp>();
  if (auto step =
          llvm::find_if(steps,
                        [](Operation *inner) {
                          return isa<attn::SoftmaxStepOp>(inner) &&
                                 cast<attn::SoftmaxStepOp>(inner).getForks();
                        });
      step != steps.end()) {
    unflatten(op.getBody()->getArguments(), loop.getBody()->getArguments());
    lowerForked(op, *step);
  } else {
    scf::YieldOp::create(
        b, lowerRegion(op.getRegion(), loop.getBody()->getArguments()));
  }
  unflatten(op.getResults(), loop.getResults());
}

void ControlFlowLowering::lower(scf::WhileOp op) {
  unflatten(op.getResults(), b.loop(
                                 flatten(op.getInits()),
                                 [&](ValueRange values) {
                                   return lowerRegion(op.getBefore(), values);
                                 },
                                 [&](ValueRange values) {
                                   return lowerRegion(op.getAfter(), values);
                                 }));
}

void ControlFlowLowering::lower(scf::IfOp op) {
  auto lowerBranch = [&](Region &region) {
    return region.empty() ? Values() : lowerRegion(region, {});
  };
  unflatten(op.getResults(),
            b.choose(
                getScalar(op.getCondition()),
                [&] { return lowerBranch(op.getThenRegion()); },
                [&] { return lowerBranch(op.getElseRegion()); }));
}

/// A piece gives each row eight bits, so the last piece comes first.
void ControlFlowLowering::lower(PiecesOp op) {
  Fragment mask = b.makeBits(b.holding.ownRows, b.holding.ownCols);
  int64_t count = attn::getCols(op.getType()) / PiecesOp::kCols;
  mask.values = b.repeat(
      b.i32(0), b.i32(count), Values(mask.rows, b.i32(0)),
      [&](Value i, ValueRange words) {
        set(op.getBody()->getArgument(0),
            b.mul(b.sub(b.i32(count - 1), i), PiecesOp::kCols));
        lowerBlock(*op.getBody());
        Fragment piece =
            b.packMask(get(op.getBody()->getTerminator()->getOperand(0)));
        return llvm::map_to_vector<6>(llvm::seq(mask.rows), [&](int64_t row) {
          Value bits =
              piece.cols > 1
                  ? b.registerAt(piece, row, 0)
                  : b.emit<arith::ExtSIOp>(b.getI32Type(), b.at(piece, row, 0));
          return b.ori(b.mul(words[row], 256), b.andi(bits, 255));
        });
      });
  set(op, mask);
}

bool hopper::lowerControlFlow(const Lowering &lowering, Operation *op) {
  return lowerAs<ControlFlowLowering, scf::ForOp, scf::WhileOp, scf::IfOp,
                 PiecesOp>(lowering, op);
}
