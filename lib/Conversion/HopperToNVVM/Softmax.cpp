//===- Softmax.cpp - Lowers the online softmax ----------------------------===//
//
// Each row has a reference r, and its weights are exp(score - r). One rule moves
// r: it rises to a block's maximum when that exceeds it by more than the headroom
// of the weights' type. The rule looks at one row alone, so the shortcuts below
// change only how often it is checked, and never a bit of the result.
//
//   careful  Takes the maximum in each lane, and stops there unless some row of
//            the warp must rise.
//   guarded  Takes no maximum. A lane's sum of weights bounds each weight, so if
//            the sum is small no row had to rise. If not, the block is redone
//            carefully. Sharp scores would often be redone, so after meeting
//            some a warp stays careful for a while.
//
// Sums stay in their lanes until the end.
//
//===----------------------------------------------------------------------===//

#include "KernelLowering.h"

using namespace mlir;
using namespace mlir::hopper;
using arith::CmpFPredicate;
using attn::join;

constexpr float kLog2e = llvm::numbers::log2ef;
/// Up to this size, rounding the reference is harmless, and `score * scale - r`
/// can be one instruction. Beyond it the weights could overflow or vanish.
constexpr float kLargestFusedReference = 1024;
/// A reference this large suggests sharp scores, which make a warp careful for so many blocks.
constexpr float kSharpReference = 16;
constexpr int kCarefulBlocks = 32;

namespace {
struct State {
  explicit State(ValueRange registers)
      : references(registers.take_front(registers.size() / 2)),
        sums(registers.drop_back().take_back(registers.size() / 2)), carefulBlocks(registers.back()) {}
  Values flatten() const { return join(references, sums, carefulBlocks); }

  Values references, sums;
  Value carefulBlocks;
};

class Step {
public:
  Step(ThreadBuilder &b, attn::SoftmaxStepOp op, const Fragment &scores, Value scale, const State &state)
      : b(b), op(op), weightType(op.getWeights().getType().getElementType()), scores(scores), scale(scale), state(state) {}

  /// Both give the weights, each row's sum of them, the state before adding
  /// those, the factors, and whether any factor differs from 1.
  Values emitCareful();
  Values emitGuarded();

private:
  /// In powers of two. bf16 has f32's range, but the accumulator needs some too.
  float getHeadroom() const { return weightType.isF16() ? 15 : weightType.isBF16() ? 30 : 0; }
  Value isScaleOrdinary();
  Values exponentiate(ValueRange x, ValueRange slopes, ValueRange offsets);
  Values getOffsets();
  Values raise(ValueRange x, ValueRange tops, Value by);
  Values getUnchanged() { return join(state.flatten(), Values(scores.rows, b.f32(1)), b.i1(false)); }

  ThreadBuilder &b;
  attn::SoftmaxStepOp op;
  Type weightType;
  Fragment scores;
  Value scale;
  State state;
};
} // namespace

static ValueRange take(ValueRange &values, size_t count) {
  return std::exchange(values, values.drop_front(count)).take_front(count);
}

/// Whether the largest score stays the largest once it is scaled.
Value Step::isScaleOrdinary() {
  return b.both(b.fcompare(CmpFPredicate::OGT, scale, b.f32(0x1p-60F)), b.fcompare(CmpFPredicate::OLT, scale, b.f32(0x1p60F)));
}

Values Step::getOffsets() {
  return llvm::map_to_vector<6>(state.references, [&](Value reference) { return b.fmul(reference, b.f32(-kLog2e)); });
}

/// The weights `exp2(x * slope + offset)`, followed by each row's sum.
Values Step::exponentiate(ValueRange x, ValueRange slopes, ValueRange offsets) {
  Values chains(2 * scores.rows);
  Fragment weights = b.generate(weightType, scores.rows, scores.cols, [&](int64_t row, int64_t col) {
    Value weight = b.exp2(b.fma(x[row * scores.cols + col], slopes[row], offsets[row]));
    Value &chain = chains[2 * row + col % 2];
    chain = chain ? b.fadd(chain, weight) : weight;
    return weight;
  });
  for (int64_t row = 0; row < scores.rows; ++row) {
    // All four lanes of a quad hold a lone column.
    weights.values.push_back(scores.cols == 1 ? b.fmul(chains[2 * row], b.f32(0.25F)) : b.fadd(chains[2 * row], chains[2 * row + 1]));
  }
  return weights.values;
}

/// Applies the rule. Gives the scores, slopes and offsets to exponentiate, then the rest of a step's results.
Values Step::raise(ValueRange x, ValueRange tops, Value by) {
  State next = state;
  Values factors, slopes, offsets, isHuge;
  Value anyHuge = b.i1(false), isSharp = b.i1(false);
  for (auto [row, laneTop] : llvm::enumerate(tops)) {
    Value top = b.emit<arith::MaxNumFOp>(laneTop, b.shuffleXor(laneTop, 1));
    top = b.fmul(b.emit<arith::MaxNumFOp>(top, b.shuffleXor(top, 2)), by);
    Value old = state.references[row];
    Value rises = b.fcompare(CmpFPredicate::OGT, b.fsub(top, old), b.f32(getHeadroom() / kLog2e));
    Value reference = next.references[row] = b.select(rises, top, old);
    factors.push_back(b.select(rises, b.exp2(b.fmul(b.fsub(old, top), b.f32(kLog2e))), b.f32(1)));
    next.sums[row] = attn::getConstantNumber(state.sums[row]) == 0 ? state.sums[row] : b.fmul(state.sums[row], factors.back());

    Value size = b.select(b.fcompare(CmpFPredicate::OEQ, reference, b.f32(-INFINITY)), b.f32(0), reference);
    isHuge.push_back(b.fcompare(CmpFPredicate::OGT, b.fabs(size), b.f32(kLargestFusedReference)));
    anyHuge = b.either(anyHuge, isHuge.back());
    isSharp = b.either(isSharp, b.fcompare(CmpFPredicate::OGT, b.fabs(size), b.f32(kSharpReference)));
    slopes.push_back(b.select(isHuge.back(), b.f32(kLog2e), b.fmul(by, b.f32(kLog2e))));
    offsets.push_back(b.select(isHuge.back(), b.f32(0), b.fmul(size, b.f32(-kLog2e))));
  }
  next.carefulBlocks = b.select(b.any(isSharp), b.i32(kCarefulBlocks), state.carefulBlocks);
  Values shifted = b.when(b.unlikely(b.any(anyHuge)), x, [&] {
    return b.generate(b.getF32Type(), scores.rows, scores.cols, [&](int64_t row, int64_t col) {
      Value scaled = b.fmul(x[row * scores.cols + col], b.select(isHuge[row], by, b.f32(1)));
      return b.fsub(scaled, b.select(isHuge[row], next.references[row], b.f32(0)));
    }).values;
  });
  return join(shifted, slopes, offsets, next.flatten(), factors, b.i1(true));
}

Values Step::emitCareful() {
  Value isOrdinary = isScaleOrdinary();
  Values x = b.when(attn::getConstantNumber(isOrdinary) ? b.flip(isOrdinary) : b.unlikely(b.flip(isOrdinary)), scores.values, [&] {
    return b.map(b.getF32Type(), scores, [&](ValueRange score) {
      Value isHidden = b.fcompare(CmpFPredicate::OEQ, score[0], b.f32(-INFINITY));
      return b.select(isHidden, score[0], b.fmul(score[0], scale));
    }).values;
  });
  Value by = b.select(isOrdinary, scale, b.f32(1));

  Values tops;
  Value mustLook = b.i1(false);
  for (auto [row, reference] : llvm::enumerate(state.references)) {
    Values chains = ValueRange(x).slice(row * scores.cols, std::min<int64_t>(scores.cols, 2));
    for (int64_t col = 2; col < scores.cols; ++col)
      chains[col % 2] = b.emit<arith::MaxNumFOp>(chains[col % 2], x[row * scores.cols + col]);
    tops.push_back(b.emit<arith::MaxNumFOp>(chains.front(), chains.back()));
    Value rises = b.fcompare(CmpFPredicate::OGT, b.fsub(b.fmul(tops.back(), by), reference), b.f32(getHeadroom() / kLog2e));
    Value isSpecial = b.fcompare(CmpFPredicate::OGT, b.fabs(reference), b.f32(kLargestFusedReference));
    mustLook = b.either(mustLook, b.either(rises, isSpecial));
  }
  bool isFirst = op.getState().getDefiningOp<attn::SoftmaxInitOp>();
  state.carefulBlocks = b.max(b.sub(state.carefulBlocks, 1), 0);
  Values unchanged = join(x, Values(scores.rows, b.fmul(by, b.f32(kLog2e))), getOffsets(), getUnchanged());
  Values results = b.when(isFirst ? b.i1(true) : b.unlikely(b.any(mustLook)), unchanged, [&] { return raise(x, tops, by); });

  ValueRange rest = results;
  ValueRange shifted = take(rest, x.size());
  ValueRange slopes = take(rest, scores.rows);
  Values weights = exponentiate(shifted, slopes, take(rest, scores.rows));
  return join(weights, rest);
}

Values Step::emitGuarded() {
  Values untried(scores.rows * ((scores.cols + 1) / 2), b.poison(b.getI32Type()));
  untried = join(untried, Values(scores.rows, b.poison(b.getF32Type())), b.i1(true));
  Values tried = b.when(b.both(b.eq(state.carefulBlocks, 0), isScaleOrdinary()), untried, [&] {
    Values weights = exponentiate(scores.values, Values(scores.rows, b.fmul(scale, b.f32(kLog2e))), getOffsets());
    Value total = weights.back();
    for (Value sum : ValueRange(weights).take_back(scores.rows).drop_back())
      total = b.fadd(total, sum);
    // The margin covers rounding. A NaN, as from a reference of -inf, fails too.
    float limit = (scores.cols == 1 ? 0.24F : 0.99F) * std::exp2(getHeadroom());
    return join(weights, b.unlikely(b.any(b.fcompare(CmpFPredicate::UGT, total, b.f32(limit)))));
  });
  return b.when(tried.back(), join(ValueRange(tried).drop_back(), getUnchanged()), [&] { return emitCareful(); });
}

void KernelLowering::lower(attn::SoftmaxInitOp op) {
  int64_t rows = b.getRowSlots(RankedTensorType::get({op.getType().getRows(), 1}, b.getF32Type()));
  unflatten(op.getState(), join(Values(rows, b.f32(-INFINITY)), Values(rows, b.f32(0)), b.i32(0)));
}

void KernelLowering::lower(attn::SoftmaxStepOp op) {
  Type type = op.getScores().getType();
  Fragment scores = get(op.getScores());
  Fragment mask = op.getMask() ? get(op.getMask()) : Fragment::ofScalar(b.i1(true));
  scores = b.generate(type, [&](int64_t row, int64_t col) {
    return b.select(b.at(mask, row, col), b.at(scores, row, col), b.f32(-INFINITY));
  });
  scores = b.fillPadding(scores, type, -INFINITY);
  Step step(b, op, scores, op.getScale() ? getScalar(op.getScale()) : b.f32(1), State(get(op.getState()).values));
  bool canGuard = schedule.guard && !op.getMask() && !op.getWeights().getType().getElementType().isF32() &&
                  !op.getState().getDefiningOp<attn::SoftmaxInitOp>();
  Values results = canGuard ? step.emitGuarded() : step.emitCareful();

  ValueRange rest = results;
  set(op.getWeights(), b.unflatten(op.getWeights().getType(), rest));
  ValueRange blockSums = take(rest, scores.rows);
  State next(take(rest, 2 * scores.rows + 1));
  for (auto [sum, blockSum] : llvm::zip(next.sums, blockSums))
    sum = b.fadd(sum, blockSum);
  unflatten(op.getNext(), next.flatten());
  Fragment factor = b.unflatten(op.getFactor().getType(), rest);
  factor.isChanged = rest.front();
  set(op.getFactor(), factor);
}

void KernelLowering::lower(attn::SoftmaxRescaleOp op) {
  Fragment factor = get(op.getFactor());
  Value isNeeded = factor.isChanged && !attn::getConstantNumber(factor.isChanged) ? b.unlikely(factor.isChanged) : b.i1(true);
  unflatten(op.getResult(), b.when(isNeeded, flatten(op.getSource()), [&] {
    Fragment scaled = b.map(b.getF32Type(), {get(op.getSource()), factor}, [&](ValueRange v) { return b.fmul(v[0], v[1]); });
    return b.flatten(scaled, op.getType());
  }));
}

void KernelLowering::lower(attn::SoftmaxNormalizeOp op) {
  auto inverses = llvm::map_to_vector(State(get(op.getState()).values).sums, [&](Value sum) {
    Value total = reduceQuad(attn::Combiner::Sum, sum);
    return b.select(b.fcompare(CmpFPredicate::OEQ, total, b.f32(0)), total, b.reciprocal(total));
  });
  Fragment source = get(op.getSource());
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) { return b.fmul(b.at(source, row, col), inverses[row]); }));
}

void KernelLowering::lower(attn::SoftmaxLseOp op) {
  State state(get(op.getState()).values);
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t) {
    return b.fma(b.log2(reduceQuad(attn::Combiner::Sum, state.sums[row])), b.f32(llvm::numbers::ln2f), state.references[row]);
  }));
}
