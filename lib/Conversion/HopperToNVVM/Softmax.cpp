//===- Softmax.cpp - Lowers the online softmax ----------------------------===//
//
// Each row has a reference r, and its weights are exp(score - r). One rule
// moves r: it follows a block's maximum when that exceeds it by more than the
// headroom of the weights' type. The rule looks at one row alone, so the
// shortcuts below change only how often it is checked, and never a bit of the
// result.
//
//   careful  Takes the maximum in each lane, and stops there unless some row
//            of the warp must rise.
//   guarded  Takes no maximum. A lane's sum of weights bounds each weight, so
//            if the sum is small no row had to rise. If not, the block is
//            redone carefully. Sharp scores would often be redone, so after
//            meeting some a warp stays careful for a while.
//
// Sums stay in their lanes until the end.
//
//===----------------------------------------------------------------------===//

#include "KernelLowering.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"

#include <cfloat>

using namespace mlir;
using namespace mlir::hopper;
using arith::CmpFPredicate;
using attn::join;

constexpr float kLog2e = llvm::numbers::log2ef;
/// Up to this size, rounding the reference is harmless, and `score * scale - r`
/// can be one instruction. Beyond it the weights could overflow or vanish.
constexpr float kLargestFusedReference = 1024;
/// A reference this large suggests sharp scores, which make a warp careful for
/// so many blocks.
constexpr float kSharpReference = 16;
constexpr int kCarefulBlocks = 32;

namespace {
struct State {
  explicit State(ValueRange registers)
      : references(registers.take_front(registers.size() / 2)),
        sums(registers.drop_back().take_back(registers.size() / 2)),
        carefulBlocks(registers.back()) {}
  Values flatten() const { return join(references, sums, carefulBlocks); }

  Values references, sums;
  Value carefulBlocks;
};

/// One step. No branch in it changes the scores, since ptxas would then copy
/// them all.
class Step {
public:
  Step(ThreadBuilder &b, attn::SoftmaxStepOp op, const Fragment &given,
       const Fragment &mask, Value givenScale, State state, bool mayGuard);

  /// The tops, if this block is going to need them whatever its sums are.
  Values findEarlyTops();

  /// Ends the current block with paths that each call `goOn`, with the weights,
  /// each row's sum of them, the state before adding those, the factors, and
  /// whether any factor differs from 1. Unless it `forks`, they meet first.
  void emit(ValueRange earlyTops, bool forks,
            function_ref<void(ValueRange)> goOn);

private:
  /// In powers of two. bf16 has f32's range, but the accumulator needs some
  /// too.
  float getHeadroom() const {
    return isa<Float8E4M3FNType>(weightType) ? 8.8F
           : weightType.isF32()              ? 0
           : weightType.isBF16()             ? 30
                                             : 15;
  }
  /// e4m3 has so little range that the largest weight is put at 2^8.
  float getLift() const { return isa<Float8E4M3FNType>(weightType) ? 8 : 0; }
  Value getReference(Value top);
  Value getOffset(Value reference);
  Values packEightBit(ValueRange halves);
  void applyMask();
  Value rises(Value top, Value reference);
  Value exceeds(Value value, float size) {
    return b.fcompare(CmpFPredicate::OGT, b.fabs(value), b.f32(size));
  }
  template <typename Op>
  Values findTops();
  Values findRisingTops();
  /// A row that has seen nothing subtracts nothing.
  Value toFinite(Value reference) {
    return b.select(b.fcompare(CmpFPredicate::OEQ, reference, b.f32(-INFINITY)),
                    b.f32(0), reference);
  }
  Value failsGuard(ValueRange weights);
  Values raise(ValueRange tops);
  Values sumPowers(ThreadBuilder::Generator getPower);
  Values exponentiate(ValueRange references);
  Values exponentiateHuge(ValueRange references);
  Values getUnchanged() {
    return join(state.flatten(), Values(scores.rows, b.f32(1)), b.i1(false));
  }

  ThreadBuilder &b;
  attn::SoftmaxStepOp op;
  Type weightType;
  Fragment scores, mask;
  /// `slope` is the scale in powers of two.
  Value scale, slope, isNegative;
  /// If known, whether some row of the warp sees the second half of the
  /// columns.
  Value seesFarHalf;
  State state;
  bool isGuarded;
};
} // namespace

static ValueRange take(ValueRange &values, size_t count) {
  return std::exchange(values, values.drop_front(count)).take_front(count);
}

Step::Step(ThreadBuilder &b, attn::SoftmaxStepOp op, const Fragment &given,
           const Fragment &mask, Value givenScale, State state, bool mayGuard)
    : b(b), op(op), weightType(op.getWeights().getType().getElementType()),
      scores(b.generate(
          op.getScores().getType(),
          [&](int64_t row, int64_t col) { return b.at(given, row, col); })),
      mask(mask), state(std::move(state)),
      isGuarded(mayGuard && op.hasHeadroom() &&
                !op.getState().getDefiningOp<attn::SoftmaxInitOp>()) {
  // Hidden scores are whichever infinity the scale makes -inf. A scale of zero
  // would make that NaN, and the smallest float does the same to finite scores.
  isNegative = b.fcompare(CmpFPredicate::OLT, givenScale, b.f32(0));
  Value isZero = b.fcompare(CmpFPredicate::OEQ, givenScale, b.f32(0));
  scale = b.select(isZero, b.f32(std::numeric_limits<float>::denorm_min()),
                   givenScale);
  slope = b.select(exceeds(scale, FLT_MAX / kLog2e), scale,
                   b.fmul(scale, b.f32(kLog2e)));
  if (!op.getMask())
    applyMask();
}

void Step::applyMask() {
  Value hidden = b.select(isNegative, b.f32(INFINITY), b.f32(-INFINITY));
  Type type = op.getScores().getType();
  scores = b.generate(type, [&](int64_t row, int64_t col) {
    return b.select(b.at(mask, row, col), b.at(scores, row, col), hidden);
  });
  scores = b.fillPadding(scores, type, hidden);
}

Value Step::getReference(Value top) {
  // Huge scores could round the lift up, so they get none.
  return getLift() ? b.select(exceeds(top, 1e5F), top,
                              b.fsub(top, b.f32(getLift() / kLog2e)))
                   : top;
}

Value Step::rises(Value top, Value reference) {
  return b.fcompare(CmpFPredicate::OGT, b.fsub(top, reference),
                    b.f32(getHeadroom() / kLog2e));
}

/// A conversion to e4m3 takes as long as an exponential, in the same unit. But
/// f16 holds a weight over 256 with the same bits, one place further down.
Values Step::packEightBit(ValueRange halves) {
  auto pairs = llvm::map_to_vector(
      halves, [&](Value pair) { return b.add(b.mul(pair, 2), 0x00800080); });
  Values quads;
  for (size_t i = 0; i < pairs.size(); i += 2)
    quads.push_back(b.intrinsic(
        "llvm.nvvm.prmt", b.getI32Type(),
        {pairs[i], pairs[std::min(i + 1, pairs.size() - 1)], b.i32(0x7531)}));
  return quads;
}

/// The weights, followed by each row's sum. `getPower` gives a weight's
/// logarithm, less `getLift()`.
Values Step::sumPowers(ThreadBuilder::Generator getPower) {
  // Each row has two chains of sums, then its registers.
  auto addColumns = [&](int64_t first, int64_t count, Values sums) {
    Fragment weights =
        b.generate(getLift() ? b.getF16Type() : weightType, scores.rows, count,
                   [&](int64_t row, int64_t col) {
                     Value weight = b.exp2(getPower(row, first + col));
                     Value &chain = sums[2 * row + col % 2];
                     chain = chain ? b.fadd(chain, weight) : weight;
                     return weight;
                   });
    for (Value &chain : sums)
      chain = chain ? chain : b.f32(0);
    return join(sums, weights.values);
  };
  size_t chains = 2 * scores.rows;
  int64_t seen = seesFarHalf ? scores.cols / 2 : scores.cols;
  Values near = addColumns(0, seen, Values(chains)),
         far = ValueRange(near).take_front(chains);
  if (seesFarHalf) {
    Values nothing = far;
    nothing.resize(near.size(), weightType.isF32() ? b.f32(0) : b.i32(0));
    far = b.when(seesFarHalf, nothing,
                 [&] { return addColumns(seen, seen, far); });
  }

  Values results;
  for (int64_t row = 0; row < scores.rows; ++row) {
    Values registers;
    for (ValueRange half : {ValueRange(near), ValueRange(far)}) {
      size_t count = (half.size() - chains) / scores.rows;
      llvm::append_range(registers, half.slice(chains + row * count, count));
    }
    results.append(getLift() ? packEightBit(registers) : registers);
  }
  // All four lanes of a quad hold a lone column.
  for (int64_t row = 0; row < scores.rows; ++row)
    results.push_back(
        b.fmul(b.fadd(far[2 * row], far[2 * row + 1]),
               b.f32(std::exp2(getLift()) / (scores.cols == 1 ? 4 : 1))));
  return results;
}

Value Step::getOffset(Value reference) {
  Value offset = b.fmul(reference, b.f32(-kLog2e));
  return getLift() ? b.fsub(offset, b.f32(getLift())) : offset;
}

Values Step::exponentiate(ValueRange references) {
  auto offsets = llvm::map_to_vector(
      references, [&](Value reference) { return getOffset(reference); });
  return sumPowers([&](int64_t row, int64_t col) {
    return b.fma(b.at(scores, row, col), slope, offsets[row]);
  });
}

/// Rows with a huge reference scale and subtract first. The others get the same
/// bits as ever.
Values Step::exponentiateHuge(ValueRange references) {
  SmallVector<std::array<Value, 4>> terms;
  for (Value reference : references) {
    Value isHuge = exceeds(reference, kLargestFusedReference);
    terms.push_back({b.select(isHuge, scale, b.f32(1)),
                     b.select(isHuge, reference, b.f32(0)),
                     b.select(isHuge, b.f32(kLog2e), slope),
                     getOffset(b.select(isHuge, b.f32(0), reference))});
  }
  return sumPowers([&](int64_t row, int64_t col) {
    auto [times, minus, thenTimes, thenPlus] = terms[row];
    return b.fma(b.fsub(b.fmul(b.at(scores, row, col), times), minus),
                 thenTimes, thenPlus);
  });
}

/// This lane's extreme score in each row, scaled.
template <typename Op>
Values Step::findTops() {
  return b
      .generate(b.getF32Type(), scores.rows, 1,
                [&](int64_t row, int64_t) {
                  Values chains = ValueRange(scores.values)
                                      .slice(row * scores.cols,
                                             std::min<int64_t>(scores.cols, 2));
                  for (int64_t col = 2; col < scores.cols; ++col)
                    chains[col % 2] =
                        b.emit<Op>(chains[col % 2], b.at(scores, row, col));
                  return b.fmul(b.emit<Op>(chains.front(), chains.back()),
                                scale);
                })
      .values;
}

/// Like the maxima, but a top that cannot make its row rise may come out lower.
/// Integers have a maximum of three, which orders all floats but negative ones.
Values Step::findRisingTops() {
  auto findExactly = [&] { return findTops<arith::MaxNumFOp>(); };
  if (op.getMask() || scores.cols < 16 ||
      op.getState().getDefiningOp<attn::SoftmaxInitOp>())
    return findExactly();
  Values tops;
  Value needsNegatives = b.i1(false);
  for (auto [row, reference] : llvm::enumerate(state.references)) {
    Value top;
    for (Value score :
         ValueRange(scores.values).slice(row * scores.cols, scores.cols)) {
      Value bits = b.bitcast(b.getI32Type(), score);
      top = top ? b.max(top, bits) : bits;
    }
    tops.push_back(b.fmul(b.bitcast(b.getF32Type(), top), scale));
    needsNegatives = b.either(needsNegatives, rises(b.f32(0), reference));
  }
  return b.when(b.unlikely(b.any(needsNegatives)), tops, findExactly);
}

Values Step::findEarlyTops() {
  auto find = [&] {
    return llvm::map_to_vector<6>(findRisingTops(),
                                  [&](Value top) { return b.pin(top); });
  };
  return isGuarded ? b.when(b.unlikely(b.ne(state.carefulBlocks, 0)),
                            Values(scores.rows, b.f32(0)), find)
                   : find();
}

/// Applies the rule. Gives what to subtract from each row, then the rest of a
/// step's results.
Values Step::raise(ValueRange tops) {
  State next = state;
  Values factors, subtracted;
  Value isSharp = b.i1(false);
  for (auto [row, laneTop] : llvm::enumerate(tops)) {
    Value top = b.emit<arith::MaxNumFOp>(laneTop, b.shuffleXor(laneTop, 1));
    top = b.emit<arith::MaxNumFOp>(top, b.shuffleXor(top, 2));
    Value old = state.references[row], mustRise = rises(top, old);
    Value reference = next.references[row] =
        b.select(mustRise, getReference(top), old);
    factors.push_back(b.select(
        mustRise, b.exp2(b.fmul(b.fsub(old, reference), b.f32(kLog2e))),
        b.f32(1)));
    if (attn::getConstantNumber(state.sums[row]) != 0)
      next.sums[row] = b.fmul(state.sums[row], factors.back());

    subtracted.push_back(toFinite(reference));
    isSharp = b.either(isSharp, exceeds(subtracted.back(), kSharpReference));
  }
  next.carefulBlocks =
      b.select(b.any(isSharp), b.i32(kCarefulBlocks), state.carefulBlocks);
  return join(subtracted, next.flatten(), factors, b.i1(true));
}

/// Whether a lane's sums are too large for the weights to be trusted.
Value Step::failsGuard(ValueRange weights) {
  Value total = weights.back();
  for (Value sum : weights.take_back(scores.rows).drop_back())
    total = b.fadd(total, sum);
  // The margin covers rounding. A NaN, as from a reference of -inf, fails too.
  float limit = (scores.cols == 1 ? 0.24F : 0.99F) * std::exp2(getHeadroom());
  return b.fcompare(CmpFPredicate::UGT, total, b.f32(limit));
}

// Branches are dear here, so the paths are blocks that jump straight to each
// other:
//
//   guarded --------------------------------> done
//      `--> careful ----------> exponentiate ---^
//              `--> raise ----------^           |
//                     `--> huge or negative ----'
void Step::emit(ValueRange earlyTops, bool forks,
                function_ref<void(ValueRange)> goOn) {
  Values nothing(
      scores.rows * llvm::divideCeilSigned(scores.cols, getPacking(weightType)),
      weightType.isF32() ? b.f32(0) : b.i32(0));
  nothing.append(scores.rows, b.f32(0));
  Values unchanged = getUnchanged();
  Block *start = b.getInsertionBlock();
  auto addBlock = [&](ValueRange like = {}) {
    OpBuilder::InsertionGuard guard(b);
    return b.createBlock(start->getParent(), start->getParent()->end(),
                         like.getTypes(),
                         SmallVector<Location>(like.size(), b.getLoc()));
  };
  // Goes on in a new block if `isRare` is false.
  auto leaveIf = [&](Value isRare, Block *rare, ValueRange operands = {}) {
    Block *usual = addBlock();
    cf::CondBranchOp::create(b, b.unlikely(isRare), rare, operands, usual,
                             ValueRange());
    b.setInsertionPointToEnd(usual);
  };
  Block *careful = addBlock(), *checking = addBlock(state.references),
        *rising = addBlock(), *general = addBlock();
  Block *plain = addBlock(join(state.references, unchanged));
  Block *done = addBlock(join(nothing, unchanged));

  // Beside a diagonal, whole warps see nothing, half or all of a masked block.
  // Narrow blocks gain little from that, and go with scarce registers.
  int64_t width = attn::getCols(op.getScores().getType());
  bool hasBits = mask.form == Fragment::Bits && width > 64 && width % 32 == 0;
  if (hasBits) {
    // Steps that share a mask would share its unpacked bits, a register each.
    for (Value &word : mask.values)
      word = b.pin(word);
    Block *seen = addBlock();
    cf::CondBranchOp::create(b, b.any(b.findBit(mask, 0, true)), seen,
                             ValueRange(), done, join(nothing, unchanged));
    b.setInsertionPointToEnd(seen);
  }
  Block *entry = earlyTops.empty() ? careful : checking;
  if (isGuarded && (!op.getMask() || hasBits)) {
    Value isRisky = b.ne(state.carefulBlocks, 0);
    if (op.getMask()) {
      for (Value reference : state.references)
        isRisky = b.either(isRisky, b.fcompare(CmpFPredicate::OEQ, reference,
                                               b.f32(-INFINITY)));
      isRisky = b.any(b.either(isRisky, b.findBit(mask, 0, false)));
    }
    leaveIf(isRisky, entry, earlyTops);
    Values weights = exponentiate(state.references);
    Value fails = b.any(failsGuard(weights));
    // Without the pins, LLVM would pack after the branch, and need twice the
    // registers until then.
    for (Value &weight : MutableArrayRef(weights).drop_back(scores.rows))
      weight = b.pin(weight);
    leaveIf(fails, careful);
    if (forks)
      goOn(join(weights, unchanged));
    else
      cf::BranchOp::create(b, done, join(weights, unchanged));
  } else {
    cf::BranchOp::create(b, entry, earlyTops);
  }

  b.setInsertionPointToEnd(careful);
  b.setLoc(op.getLoc());
  if (op.getMask())
    applyMask();
  if (hasBits && !getLift())
    seesFarHalf = b.any(b.findBit(mask, scores.cols / 2, true));
  if (careful->hasNoPredecessors())
    careful->erase();
  else
    cf::BranchOp::create(b, checking, findRisingTops());
  b.setInsertionPointToEnd(checking);
  Values tops(checking->getArguments());
  Value mustLook = isNegative;
  for (auto [top, reference] : llvm::zip(tops, state.references))
    mustLook = b.either(mustLook,
                        b.either(rises(top, reference),
                                 exceeds(reference, kLargestFusedReference)));
  state.carefulBlocks = b.max(b.sub(state.carefulBlocks, 1), 0);
  bool isFirst = op.getState().getDefiningOp<attn::SoftmaxInitOp>();
  leaveIf(isFirst ? b.i1(true) : b.any(mustLook), rising);
  if (forks)
    goOn(join(exponentiate(state.references), getUnchanged()));
  else
    cf::BranchOp::create(b, plain, join(state.references, getUnchanged()));

  // Raising first and asking afterwards hides the vote behind the shuffles.
  b.setInsertionPointToEnd(rising);
  b.setLoc(op.getLoc());
  Value isUnusual = isNegative;
  for (auto [top, reference] : llvm::zip(tops, state.references))
    for (Value size : {b.emit<arith::MaxNumFOp>(top, reference), reference})
      isUnusual = b.either(isUnusual,
                           exceeds(toFinite(size), kLargestFusedReference - 8));
  isUnusual = b.unlikely(b.any(isUnusual));
  cf::CondBranchOp::create(b, isUnusual, general, ValueRange(), plain,
                           raise(tops));

  auto finish = [&](ValueRange values, Values (Step::*getWeights)(ValueRange)) {
    cf::BranchOp::create(
        b, done,
        join((this->*getWeights)(values.take_front(scores.rows)),
             values.drop_front(scores.rows)));
  };
  b.setInsertionPointToEnd(plain);
  finish(plain->getArguments(), &Step::exponentiate);
  b.setInsertionPointToEnd(general);
  seesFarHalf = {};
  finish(raise(b.when(isNegative, tops,
                      [&] { return findTops<arith::MinNumFOp>(); })),
         &Step::exponentiateHuge);
  b.setInsertionPointToEnd(done);
  goOn(done->getArguments());
}

void KernelLowering::lower(attn::SoftmaxInitOp op) {
  int64_t rows = b.getRowSlots(
      RankedTensorType::get({op.getType().getRows(), 1}, b.getF32Type()));
  unflatten(op.getState(), join(Values(rows, b.f32(-INFINITY)),
                                Values(rows, b.f32(0)), b.i32(0)));
}

void KernelLowering::lowerStep(attn::SoftmaxStepOp op, bool forks,
                               function_ref<void(ValueRange)> goOn) {
  b.setLoc(op.getLoc());
  Fragment mask =
      op.getMask() ? get(op.getMask()) : Fragment::ofScalar(b.i1(true));
  Step(b, op, get(op.getScores()), mask,
       op.getScale() ? getScalar(op.getScale()) : b.f32(1),
       State(get(op.getState()).values), schedule.guard)
      .emit(earlyTops.lookup(op), forks, goOn);
}

/// A maximum takes no registers, so it can run under the dot that the
/// exponentials must wait for.
void KernelLowering::findTopsBefore(hopper::AwaitOp await) {
  Operation *next = await->getNextNode();
  while (isa<hopper::ReleaseOp>(next))
    next = next->getNextNode();
  auto op = dyn_cast<attn::SoftmaxStepOp>(next);
  if (!op || op.getMask() || op.getScores() == await.getTile())
    return;
  earlyTops[op] =
      Step(b, op, get(op.getScores()), Fragment::ofScalar(b.i1(true)),
           op.getScale() ? getScalar(op.getScale()) : b.f32(1),
           State(get(op.getState()).values), schedule.guard)
          .findEarlyTops();
}

void KernelLowering::lower(attn::SoftmaxStepOp op) {
  // The result types are known only once the paths are built.
  auto draft = scf::ExecuteRegionOp::create(b, TypeRange());
  b.createBlock(&draft.getRegion());
  scf::YieldOp yield;
  lowerStep(op, /*forks=*/false, [&](ValueRange results) {
    yield = scf::YieldOp::create(b, results);
  });
  b.setInsertionPointAfter(draft);
  auto paths = scf::ExecuteRegionOp::create(b, yield.getOperandTypes());
  paths.getRegion().takeBody(draft.getRegion());
  draft.erase();
  bindStep(op, paths.getResults());
}

void KernelLowering::bindStep(attn::SoftmaxStepOp op, ValueRange results) {
  int64_t rows = b.getRowSlots(op.getScores().getType());
  ValueRange rest = results;
  set(op.getWeights(), b.unflatten(op.getWeights().getType(), rest));
  ValueRange blockSums = take(rest, rows);
  State next(take(rest, 2 * rows + 1));
  for (auto [sum, blockSum] : llvm::zip(next.sums, blockSums))
    sum = b.fadd(sum, blockSum);
  unflatten(op.getNext(), next.flatten());
  Fragment factor = b.unflatten(op.getFactor().getType(), rest);
  factor.isChanged = rest.front();
  set(op.getFactor(), factor);
}

void KernelLowering::lower(attn::SoftmaxRescaleOp op) {
  Fragment factor = get(op.getFactor());
  Value isNeeded = factor.isChanged ? b.unlikely(factor.isChanged) : b.i1(true);
  unflatten(op.getResult(), b.when(isNeeded, flatten(op.getSource()), [&] {
    Fragment scaled = b.map(b.getF32Type(), {get(op.getSource()), factor},
                            [&](ValueRange v) { return b.fmul(v[0], v[1]); });
    return b.flatten(scaled, op.getType());
  }));
}

void KernelLowering::lower(attn::SoftmaxNormalizeOp op) {
  auto inverses = llvm::map_to_vector(
      State(get(op.getState()).values).sums, [&](Value sum) {
        Value total = reduceQuad(attn::Combiner::Sum, sum);
        return b.select(b.fcompare(CmpFPredicate::OEQ, total, b.f32(0)), total,
                        b.reciprocal(total));
      });
  Fragment source = get(op.getSource());
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    return b.fmul(b.at(source, row, col), inverses[row]);
  }));
}

void KernelLowering::lower(attn::SoftmaxLseOp op) {
  State state(get(op.getState()).values);
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t) {
    return b.fma(b.log2(reduceQuad(attn::Combiner::Sum, state.sums[row])),
                 b.f32(llvm::numbers::ln2f), state.references[row]);
  }));
}
