//===- Softmax.cpp - Lowers the online softmax ----------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

static void lowerSoftmaxInit(Emitter &b, attn::SoftmaxInitOp op) {
  int64_t rows = b.holding.ownRows;
  b.unflatten(op.getState(), SoftmaxState{Values(rows, b.f32(-INFINITY)),
                                          Values(rows, b.f32(0)), b.i32(0)}
                                 .flatten());
}

static void lowerSoftmaxRescale(Emitter &b, attn::SoftmaxRescaleOp op) {
  Fragment factor = b.get(op.getFactor());
  Value isNeeded = factor.isChanged ? b.unlikely(factor.isChanged) : b.i1(true);
  b.unflatten(op.getResult(), b.when(isNeeded, b.flatten(op.getSource()), [&] {
    Fragment scaled = b.map(b.getF32Type(), {b.get(op.getSource()), factor},
                            [&](ValueRange v) { return b.fmul(v[0], v[1]); });
    return b.flatten(scaled, op.getType());
  }));
}

static void lowerSoftmaxNormalize(Emitter &b, attn::SoftmaxNormalizeOp op) {
  auto inverses = llvm::map_to_vector(
      SoftmaxState::of(b.get(op.getState())).sums, [&](Value sum) {
        Value total = b.combineQuad(attn::Combiner::Sum, sum);
        return b.select(b.fcompare(arith::CmpFPredicate::OEQ, total, b.f32(0)),
                        total, b.reciprocal(total));
      });
  Fragment source = b.get(op.getSource());
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    return b.fmul(b.at(source, row, col), inverses[row]);
  }));
}

static void lowerSoftmaxLse(Emitter &b, attn::SoftmaxLseOp op) {
  auto state = SoftmaxState::of(b.get(op.getState()));
  b.set(op, b.generate(op.getType(), [&](int64_t row, int64_t) {
    return b.fma(b.log2(b.combineQuad(attn::Combiner::Sum, state.sums[row])),
                 b.f32(llvm::numbers::ln2f), state.references[row]);
  }));
}

static void lowerSoftmaxParts(Emitter &b, attn::SoftmaxPartsOp op) {
  auto state = SoftmaxState::of(b.get(op.getState()));
  b.unflatten(op.getReference(), state.references);
  b.unflatten(op.getSum(), llvm::map_to_vector(state.sums, [&](Value sum) {
                return b.combineQuad(attn::Combiner::Sum, sum);
              }));
}

void hopper::addSoftmax(LoweringTable &table) {
  table.add(lowerSoftmaxInit, lowerSoftmaxStep, lowerSoftmaxRescale,
            lowerSoftmaxNormalize, lowerSoftmaxLse, lowerSoftmaxParts);
}
