//===- SoftmaxStep.cpp - One step of an online softmax --------------------===//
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

#include "SoftmaxStep.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"

#include <cfloat>

using namespace mlir;
using namespace mlir::hopper;

using arith::CmpFPredicate;
using attn::join;
using attn::takeFront;

constexpr float kLog2e = llvm::numbers::log2ef;
/// Up to this size, rounding the reference is harmless, and `score * scale - r`
/// can be one instruction. Beyond it the weights could overflow or vanish.
constexpr float kLargestFusedReference = 1024;
/// A reference this large suggests sharp scores, which make a warp careful for
/// so many blocks. With a larger one, more blocks are redone; with a smaller
/// one, a pretrained model's scores make too many careful.
constexpr float kSharpReference = 12;
constexpr int kCarefulBlocks = 32;

/// Weights of another type could not follow a reference that lies above their
/// scores.
static bool hasOnlyBf16Weights(Operation *op) {
  auto steps =
      attn::listOps<attn::SoftmaxStepOp>(op->getParentOfType<attn::KernelOp>());
  return llvm::all_of(steps, [](attn::SoftmaxStepOp step) {
    return step.getWeights().use_empty() ||
           step.getWeights().getType().getElementType().isBF16();
  });
}

Step::Step(FragmentBuilder &b, attn::SoftmaxStepOp op, const Fragment &given,
           const Fragment &mask, Value givenScale, SoftmaxState state,
           bool mayGuard)
    : b(b), op(op), weightType(op.getWeights().getType().getElementType()),
      mask(mask), state(std::move(state)),
      isGuarded(mayGuard && op.hasHeadroom() &&
                !op.getState().getDefiningOp<attn::SoftmaxInitOp>()) {
  setScores(given);
  if (isa<Float8E4M3FNType>(weightType)) {
    // It has so little range that small weights would vanish.
    lift = 8;
    headroom = 8.8F;
  } else if (weightType.isBF16()) {
    // It has f32's range, but sums of values from 1e-30 to 1e30 need most of
    // that.
    lift = hasOnlyBf16Weights(op) ? -20 : 0;
    headroom = 10;
  } else if (weightType.isF32()) {
    headroom = 0;
  }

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

void Step::setScores(const Fragment &all) {
  scores =
      b.generate(b.getF32Type(), std::ssize(state.references),
                 b.getOwnCols(op.getScores().getType()),
                 [&](int64_t row, int64_t col) { return b.at(all, row, col); });
}

void Step::applyMask() {
  Value hidden = b.select(isNegative, b.f32(INFINITY), b.f32(-INFINITY));
  Type type = op.getScores().getType();
  Fragment masked = b.generate(type, [&](int64_t row, int64_t col) {
    return b.select(b.at(mask, row, col), b.at(scores, row, col), hidden);
  });
  setScores(b.fillPadding(masked, type, hidden));
}

Value Step::getReference(Value top) {
  // Huge scores could round the lift up, so they get none.
  return lift != 0 ? b.select(exceeds(top, 1e5F), top,
                              b.fsub(top, b.f32(lift / kLog2e)))
                   : top;
}

Value Step::rises(Value top, Value reference) {
  return b.fcompare(CmpFPredicate::OGT, b.fsub(top, reference),
                    b.f32(headroom / kLog2e));
}

/// `getPower` gives a weight's logarithm.
Weights Step::sumPowers(FragmentBuilder::Generator getPower) {
  // Each row has two chains of sums, then its registers.
  auto addColumns = [&](int64_t first, int64_t count, Values sums) {
    Fragment weights = b.generate(
        weightType, scores.rows, count, [&](int64_t row, int64_t col) {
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

  Weights results;
  for (int64_t row = 0; row < scores.rows; ++row)
    for (ValueRange half : {ValueRange(near), ValueRange(far)}) {
      size_t count = (half.size() - chains) / scores.rows;
      llvm::append_range(results.registers,
                         half.slice(chains + row * count, count));
    }
  // All four lanes of a quad hold a lone column.
  for (int64_t row = 0; row < scores.rows; ++row)
    results.sums.push_back(b.fmul(b.fadd(far[2 * row], far[2 * row + 1]),
                                  b.f32(scores.cols == 1 ? 0.25F : 1)));
  return results;
}

Value Step::getOffset(Value reference) {
  return b.fmul(reference, b.f32(-kLog2e));
}

Weights Step::exponentiate(ValueRange references, bool masks) {
  auto offsets = llvm::map_to_vector(
      references, [&](Value reference) { return getOffset(reference); });
  return sumPowers([&](int64_t row, int64_t col) {
    Value power = b.fma(b.at(scores, row, col), slope, offsets[row]);
    return masks ? b.select(b.at(mask, row, col), power, b.f32(-INFINITY))
                 : power;
  });
}

/// Rows with a huge reference scale and subtract first. The others get the same
/// bits as ever.
Weights Step::exponentiateHuge(ValueRange references) {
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
    needsNegatives = b.ori(needsNegatives, rises(b.f32(0), reference));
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

/// Applies the rule.
Step::Raised Step::raise(ValueRange tops) {
  SoftmaxState next = state;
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
    Value unlifted = lift < 0 ? b.fadd(subtracted.back(), b.f32(lift / kLog2e))
                              : subtracted.back();
    isSharp = b.ori(isSharp, exceeds(unlifted, kSharpReference));
  }
  next.carefulBlocks =
      b.select(b.any(isSharp), b.i32(kCarefulBlocks), state.carefulBlocks);
  return {subtracted, {next, factors, b.i1(true)}};
}

/// Whether a lane's sums are too large for the weights to be trusted.
Value Step::failsGuard(const Weights &weights) {
  Value total = weights.sums.back();
  for (Value sum : llvm::drop_end(weights.sums))
    total = b.fadd(total, sum);
  // The margin covers rounding. A NaN, as from a reference of -inf, fails too.
  float limit = (scores.cols == 1 ? 0.24F : 0.99F) * std::exp2(headroom);
  return b.fcompare(CmpFPredicate::UGT, total, b.f32(limit));
}

Weights Step::getNoWeights() {
  int64_t count =
      scores.rows * llvm::divideCeilSigned(scores.cols, getPacking(weightType));
  return {Values(count, weightType.isF32() ? b.f32(0) : b.i32(0)),
          Values(scores.rows, b.f32(0))};
}

Rescaling Step::takeRescaling(ValueRange &values) const {
  return {SoftmaxState::take(values, scores.rows),
          takeFront(values, scores.rows), takeFront(values, 1)[0]};
}

StepResult Step::takeResult(ValueRange values) const {
  int64_t count =
      scores.rows * llvm::divideCeilSigned(scores.cols, getPacking(weightType));
  return {{takeFront(values, count), takeFront(values, scores.rows)},
          takeRescaling(values)};
}

Block *Step::addBlock(ValueRange like) {
  OpBuilder::InsertionGuard guard(b);
  Region *region = b.getInsertionBlock()->getParent();
  return b.createBlock(region, region->end(), like.getTypes(),
                       SmallVector<Location>(like.size(), b.getLoc()));
}

/// Goes on in a new block if `isRare` is false.
void Step::leaveIf(Value isRare, Block *rare, ValueRange operands) {
  Block *usual = addBlock();
  cf::CondBranchOp::create(b, b.unlikely(isRare), rare, operands, usual,
                           ValueRange());
  b.setInsertionPointToEnd(usual);
}

void Step::emitGuarded(const Paths &paths, Block *otherwise,
                       ValueRange earlyTops) {
  Value isRisky = b.ne(state.carefulBlocks, 0);
  if (op.getMask()) {
    // A row's first visible score needs a reference.
    for (auto [row, reference] : llvm::enumerate(state.references))
      for (int64_t word = 0; word < mask.getRegistersInRow(); ++word)
        isRisky = b.ori(
            isRisky,
            b.andi(
                b.fcompare(CmpFPredicate::OEQ, reference, b.f32(-INFINITY)),
                b.ne(b.registerAt(mask, static_cast<int64_t>(row), word), 0)));
    isRisky = b.any(isRisky);
  }
  leaveIf(isRisky, otherwise, earlyTops);
  StepResult result{exponentiate(state.references, /*masks=*/!!op.getMask()),
                    getUnchanged()};
  Value fails = b.any(failsGuard(result.weights));
  // Without the pins, LLVM would pack after the branch, and need twice the
  // registers until then.
  for (Value &weight : result.weights.registers)
    weight = b.pin(weight);
  leaveIf(fails, paths.careful);
  if (paths.forks)
    paths.goOn(result);
  else
    cf::BranchOp::create(b, paths.done, result.flatten());
}

void Step::emitChecking(const Paths &paths) {
  Value mustLook = isNegative;
  for (auto [top, reference] :
       llvm::zip(paths.checking->getArguments(), state.references))
    mustLook =
        b.ori(mustLook, b.ori(rises(top, reference),
                              exceeds(reference, kLargestFusedReference)));
  state.carefulBlocks = b.max(b.sub(state.carefulBlocks, 1), 0);
  bool isFirst = op.getState().getDefiningOp<attn::SoftmaxInitOp>();
  leaveIf(isFirst ? b.i1(true) : b.any(mustLook), paths.rising);
  if (paths.forks)
    paths.goOn({exponentiate(state.references), getUnchanged()});
  else
    cf::BranchOp::create(b, paths.plain,
                         Raised{state.references, getUnchanged()}.flatten());
}

void Step::emitRising(const Paths &paths, ValueRange tops) {
  // Raising first and asking afterwards hides the vote behind the shuffles.
  Value isUnusual = isNegative;
  for (auto [top, reference] : llvm::zip(tops, state.references))
    for (Value size : {b.emit<arith::MaxNumFOp>(top, reference), reference})
      isUnusual =
          b.ori(isUnusual, exceeds(toFinite(size), kLargestFusedReference -
                                                       std::max(8.0F, -lift)));
  isUnusual = b.unlikely(b.any(isUnusual));
  cf::CondBranchOp::create(b, isUnusual, paths.general, ValueRange(),
                           paths.plain, raise(tops).flatten());

  b.setInsertionPointToEnd(paths.plain);
  ValueRange values = paths.plain->getArguments();
  StepResult result{exponentiate(takeFront(values, scores.rows)),
                    takeRescaling(values)};
  cf::BranchOp::create(b, paths.done, result.flatten());

  b.setInsertionPointToEnd(paths.general);
  seesFarHalf = {};
  Raised raised = raise(
      b.when(isNegative, tops, [&] { return findTops<arith::MinNumFOp>(); }));
  cf::BranchOp::create(
      b, paths.done,
      StepResult{exponentiateHuge(raised.subtracted), raised.rescaling}
          .flatten());
}

// Branches are expensive here, so the paths are blocks that jump straight to
// each other:
//
//   guarded --------------------------------> done
//      `--> careful ----------> exponentiate ---^
//              `--> raise ----------^           |
//                     `--> huge or negative ----'
void Step::emit(ValueRange earlyTops, bool forks,
                function_ref<void(const StepResult &)> goOn) {
  StepResult nothing{getNoWeights(), getUnchanged()};
  Paths paths{
      .careful = addBlock(),
      .checking = addBlock(state.references),
      .rising = addBlock(),
      .general = addBlock(),
      .plain = addBlock(Raised{state.references, nothing.rescaling}.flatten()),
      .done = addBlock(nothing.flatten()),
      .forks = forks,
      .goOn = goOn};

  auto skipUnless = [&](Value hasWork) {
    Block *working = addBlock();
    cf::CondBranchOp::create(b, hasWork, working, ValueRange(), paths.done,
                             nothing.flatten());
    b.setInsertionPointToEnd(working);
  };
  // Of a short tile, some warps hold only padding. A lone row is held by all.
  if (int64_t rows = attn::getRows(op.getScores().getType());
      rows > 1 && rows <= b.holding.slabRows - kWarpRows)
    skipUnless(b.lt(b.mul(b.getRowWarp(), kWarpRows), rows));

  // Beside a diagonal, whole warps see nothing, half or all of a masked block.
  // Narrow blocks gain little from that, and go with scarce registers.
  int64_t width = attn::getCols(op.getScores().getType());
  bool hasBits = mask.form == Fragment::Bits && width > 64 && width % 32 == 0;
  if (hasBits) {
    // Steps that share a mask would share its unpacked bits, a register each.
    for (Value &word : mask.values)
      word = b.pin(word);
    skipUnless(b.any(b.findBit(mask, 0, true)));
  }
  Block *entry = earlyTops.empty() ? paths.careful : paths.checking;
  if (isGuarded && (!op.getMask() || hasBits))
    emitGuarded(paths, entry, earlyTops);
  else
    cf::BranchOp::create(b, entry, earlyTops);

  auto moveTo = [&](Block *block) {
    b.setInsertionPointToEnd(block);
    b.setLoc(op.getLoc());
  };
  moveTo(paths.careful);
  // Or the bits that the guarded path unpacked would be kept until here.
  if (hasBits)
    for (Value &word : mask.values)
      word = b.pin(word);
  if (op.getMask())
    applyMask();
  if (hasBits)
    seesFarHalf = b.any(b.findBit(mask, scores.cols / 2, true));
  if (paths.careful->hasNoPredecessors())
    paths.careful->erase();
  else
    cf::BranchOp::create(b, paths.checking, findRisingTops());
  moveTo(paths.checking);
  emitChecking(paths);
  moveTo(paths.rising);
  emitRising(paths, paths.checking->getArguments());
  moveTo(paths.done);
  goOn(takeResult(paths.done->getArguments()));
}
