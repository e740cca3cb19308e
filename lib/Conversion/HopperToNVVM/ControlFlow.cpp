//===- ControlFlow.cpp - Loops and branches -------------------------------===//

#include "Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// Gives each common path of `step` its own copy of the loop's end. The paths
/// must meet before the loop's test, or ptxas takes the whole loop to be
/// divergent.
static void lowerForked(Emitter &b, scf::ForOp op, attn::SoftmaxStepOp step) {
  SmallVector<Operation *> end;
  auto isKnown = [&](Value value) { return b.fragments.contains(value); };
  for (Operation &inner : op.getBody()->without_terminator())
    if (inner.isBeforeInBlock(step) ||
        (attn::isScalarWork(&inner) &&
         llvm::all_of(inner.getOperands(), isKnown)))
      b.lowerOp(&inner);
    else if (&inner != step)
      end.push_back(&inner);

  auto paths = scf::ExecuteRegionOp::create(
      b, ValueRange(b.flatten(op.getRegionIterArgs())).getTypes());
  scf::YieldOp::create(b, paths.getResults());
  b.createBlock(&paths.getRegion());
  lowerForkedStep(b, step, [&] {
    for (Operation *inner : end)
      b.lowerOp(inner);
    scf::YieldOp::create(b, b.flatten(op.getYieldedValues()));
  });
}

static void lowerFor(Emitter &b, scf::ForOp op) {
  auto loop = scf::ForOp::create(
      b, b.getScalar(op.getLowerBound()), b.getScalar(op.getUpperBound()),
      b.getScalar(op.getStep()), b.flatten(op.getInitArgs()),
      [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  auto steps = op.getOps<attn::SoftmaxStepOp>();
  auto step = llvm::find_if(steps, std::mem_fn(&attn::SoftmaxStepOp::getForks));
  if (step != steps.end()) {
    b.unflatten(op.getBody()->getArguments(), loop.getBody()->getArguments());
    lowerForked(b, op, *step);
  } else {
    scf::YieldOp::create(
        b, b.lowerRegion(op.getRegion(), loop.getBody()->getArguments()));
  }
  b.unflatten(op.getResults(), loop.getResults());
}

static void lowerWhile(Emitter &b, scf::WhileOp op) {
  Values results = b.loop(
      b.flatten(op.getInits()),
      [&](ValueRange values) { return b.lowerRegion(op.getBefore(), values); },
      [&](ValueRange values) { return b.lowerRegion(op.getAfter(), values); });
  b.unflatten(op.getResults(), results);
}

static void lowerIf(Emitter &b, scf::IfOp op) {
  auto lowerBranch = [&](Region &region) {
    return region.empty() ? Values() : b.lowerRegion(region, {});
  };
  b.unflatten(op.getResults(),
              b.choose(
                  b.getScalar(op.getCondition()),
                  [&] { return lowerBranch(op.getThenRegion()); },
                  [&] { return lowerBranch(op.getElseRegion()); }));
}

/// A piece gives each row eight bits, so the last piece comes first.
static void lowerPieces(Emitter &b, PiecesOp op) {
  Fragment mask = b.makeBits(b.holding.ownRows, b.holding.ownCols);
  int64_t count = getCols(op.getType()) / PiecesOp::kCols;
  mask.values = b.repeat(
      b.i32(0), b.i32(count), Values(mask.rows, b.i32(0)),
      [&](Value i, ValueRange words) {
        b.set(op.getBody()->getArgument(0),
              b.mul(b.sub(b.i32(count - 1), i), PiecesOp::kCols));
        b.lowerBlock(*op.getBody());
        Fragment piece =
            b.packMask(b.get(op.getBody()->getTerminator()->getOperand(0)));
        return llvm::map_to_vector<6>(llvm::seq(mask.rows), [&](int64_t row) {
          Value bits = b.wordAt(piece, row, 0);
          return b.ori(b.mul(words[row], 256), b.andi(bits, 255));
        });
      });
  b.set(op, mask);
}

void hopper::addControlFlow(LoweringTable &table) {
  table.add(lowerFor, lowerWhile, lowerIf, lowerPieces);
}
