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

#include "../Lowering.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "llvm/Support/SaveAndRestore.h"

#include <cfloat>

using namespace mlir;
using namespace mlir::hopper;

using arith::CmpFPredicate;

constexpr float kLog2e = llvm::numbers::log2ef;
/// Up to this size, rounding the reference is harmless, and `score * scale - r`
/// can be one instruction. Beyond it the weights could overflow or vanish.
constexpr float kLargestFusedReference = 1024;
/// A reference this large suggests sharp scores, which make a warp careful for
/// so many blocks. With a larger one, more blocks are redone; with a smaller
/// one, a pretrained model's scores make too many careful.
constexpr float kSharpReference = 12;
constexpr int kCarefulBlocks = 32;

namespace {
/// One step, on the own rows that `state` has. No branch in it changes the
/// scores, since ptxas would then copy them all.
///
/// Its blocks pass each other lists of values:
///
///   weights    The block's weights as their type packs them, then this lane's
///              sum of each row.
///   rescaling  The state before those sums are added, the factors that led to
///              it, and whether any of them differs from 1.
///   raised     What to subtract from each row's scores, then a rescaling.
///   result     Weights, then a rescaling.
class Step {
public:
  /// With `goOn`, the common paths do not meet the others, but fork.
  Step(Emitter &b, attn::SoftmaxStepOp op, function_ref<void()> goOn = nullptr);

  /// The tops, if this block is going to need them whatever its sums are.
  Values findEarlyTops();
  /// Moves to the block where the paths meet, and gives the result there.
  ValueRange emit();
  void bind(ValueRange result);
  /// Ends a path with its own copy of what follows the step.
  void fork(ValueRange result);

private:
  Block *addBlock(ValueRange like = {});
  void leaveIf(Value isRare, Block *rare, ValueRange operands = {});
  void emitGuarded(Block *otherwise, ValueRange earlyTops);
  void emitChecking();
  void emitRising(ValueRange tops);
  Value getReference(Value top);
  Value getOffset(Value reference);
  void setScores(const Fragment &all);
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
  Value failsGuard(ValueRange sums);
  Values raise(ValueRange tops);
  Values sumPowers(FragmentBuilder::Generator getPower);
  /// With `masks`, the scores do not have their mask yet.
  Values exponentiate(ValueRange references, bool masks = false);
  Values exponentiateHuge(ValueRange references);
  /// The rescaling that changes nothing.
  Values getUnchanged() {
    return join(state.flatten(), Values(scores.rows, b.f32(1)), b.i1(false));
  }
  int64_t countWeightRegisters() const {
    return scores.rows *
           llvm::divideCeilSigned(scores.cols, getPacking(weightType));
  }
  Value getZeroWeights() { return weightType.isF32() ? b.f32(0) : b.i32(0); }

  Emitter &b;
  attn::SoftmaxStepOp op;
  function_ref<void()> goOn;
  Type weightType;
  Fragment scores, mask;
  /// `slope` is the scale in powers of two.
  Value scale, slope, isNegative;
  /// If known, whether some row of the warp sees the second half of the
  /// columns.
  Value seesFarHalf;
  SoftmaxState state;
  /// In powers of two: where a row's largest weight is put when its reference
  /// moves, and how large a weight may get before that.
  float lift = 0, headroom = 15;
  /// Whether the state is fresh from `attn.softmax.init`.
  bool isFirst;
  bool isGuarded;
  /// The blocks of the picture at `emit`.
  Block *careful, *checking, *rising, *general, *plain, *done;
};
} // namespace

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

Step::Step(Emitter &b, attn::SoftmaxStepOp op, function_ref<void()> goOn)
    : b(b), op(op), goOn(goOn),
      weightType(op.getWeights().getType().getElementType()),
      state(SoftmaxState::of(b.get(op.getState()))),
      isFirst(op.getState().getDefiningOp<attn::SoftmaxInitOp>()),
      isGuarded(attn::Schedule::of(b.kernel).guard && op.hasHeadroom() &&
                !isFirst) {
  b.setLoc(op.getLoc());
  b.hold(op.getScores().getType());
  mask = op.getMask() ? b.get(op.getMask()) : Fragment::ofScalar(b.i1(true));
  // The second own row of a tile this short is padding in every lane.
  if (getRows(op.getScores().getType()) <= kWarpRows / 2)
    state.resize(1);
  setScores(b.get(op.getScores()));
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
  Value givenScale = op.getScale() ? b.getScalar(op.getScale()) : b.f32(1);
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
Values Step::sumPowers(FragmentBuilder::Generator getPower) {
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
    nothing.resize(near.size(), getZeroWeights());
    far = b.when(seesFarHalf, nothing,
                 [&] { return addColumns(seen, seen, far); });
  }

  Values results;
  for (int64_t row = 0; row < scores.rows; ++row)
    for (ValueRange half : {ValueRange(near), ValueRange(far)}) {
      size_t count = (half.size() - chains) / scores.rows;
      llvm::append_range(results, half.slice(chains + row * count, count));
    }
  // All four lanes of a quad hold a lone column.
  for (int64_t row = 0; row < scores.rows; ++row)
    results.push_back(b.fmul(b.fadd(far[2 * row], far[2 * row + 1]),
                             b.f32(scores.cols == 1 ? 0.25F : 1)));
  return results;
}

Value Step::getOffset(Value reference) {
  return b.fmul(reference, b.f32(-kLog2e));
}

Values Step::exponentiate(ValueRange references, bool masks) {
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
  auto pick = [&](Value x, Value y) { return b.emit<Op>(x, y); };
  return llvm::map_to_vector<6>(llvm::seq(scores.rows), [&](int64_t row) {
    return b.fmul(b.reduceRow(scores, row, scores.cols, pick), scale);
  });
}

/// Like the maxima, but a top that cannot make its row rise may come out lower.
/// Integers have a maximum of three, which orders all floats but negative ones.
Values Step::findRisingTops() {
  auto findExactly = [&] { return findTops<arith::MaxNumFOp>(); };
  if (op.getMask() || scores.cols < 16 || isFirst)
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
Values Step::raise(ValueRange tops) {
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
  return join(subtracted, next.flatten(), factors, b.i1(true));
}

/// Whether a lane's sums are too large for the weights to be trusted.
Value Step::failsGuard(ValueRange sums) {
  Value total = sums.back();
  for (Value sum : llvm::drop_end(sums))
    total = b.fadd(total, sum);
  // The margin covers rounding. A NaN, as from a reference of -inf, fails too.
  float limit = (scores.cols == 1 ? 0.24F : 0.99F) * std::exp2(headroom);
  return b.fcompare(CmpFPredicate::UGT, total, b.f32(limit));
}

void Step::bind(ValueRange result) {
  Values weights = takeFront(result, countWeightRegisters());
  ValueRange blockSums = takeFront(result, scores.rows);
  SoftmaxState next = SoftmaxState::take(result, scores.rows);
  Values factors = takeFront(result, scores.rows);
  for (auto [sum, blockSum] : llvm::zip(next.sums, blockSums))
    sum = b.fadd(sum, blockSum);
  if (int64_t rows = b.getOwnRows(op.getScores().getType());
      rows > scores.rows) {
    weights.resize(rows * weights.size(), getZeroWeights());
    factors.resize(rows, b.f32(1));
    next.resize(rows);
  }
  b.unflatten(op.getWeights(), weights);
  b.unflatten(op.getNext(), next.flatten());
  b.unflatten(op.getFactor(), factors);
  b.fragments[op.getFactor()].isChanged = result.front();
}

void Step::fork(ValueRange result) {
  llvm::SaveAndRestore ownCopy(b.fragments);
  bind(result);
  goOn();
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

void Step::emitGuarded(Block *otherwise, ValueRange earlyTops) {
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
  Values weights = exponentiate(state.references, /*masks=*/!!op.getMask());
  Value fails = b.any(failsGuard(ValueRange(weights).take_back(scores.rows)));
  // Without the pins, LLVM would pack after the branch, and need twice the
  // registers until then.
  for (Value &weight : llvm::drop_end(weights, scores.rows))
    weight = b.pin(weight);
  leaveIf(fails, careful);
  if (goOn)
    fork(join(weights, getUnchanged()));
  else
    cf::BranchOp::create(b, done, join(weights, getUnchanged()));
}

void Step::emitChecking() {
  Value mustLook = isNegative;
  for (auto [top, reference] :
       llvm::zip(checking->getArguments(), state.references))
    mustLook =
        b.ori(mustLook, b.ori(rises(top, reference),
                              exceeds(reference, kLargestFusedReference)));
  state.carefulBlocks = b.max(b.sub(state.carefulBlocks, 1), 0);
  leaveIf(isFirst ? b.i1(true) : b.any(mustLook), rising);
  if (goOn)
    fork(join(exponentiate(state.references), getUnchanged()));
  else
    cf::BranchOp::create(b, plain, join(state.references, getUnchanged()));
}

void Step::emitRising(ValueRange tops) {
  // Raising first and asking afterwards hides the vote behind the shuffles.
  Value isUnusual = isNegative;
  for (auto [top, reference] : llvm::zip(tops, state.references))
    for (Value size : {b.emit<arith::MaxNumFOp>(top, reference), reference})
      isUnusual =
          b.ori(isUnusual, exceeds(toFinite(size), kLargestFusedReference -
                                                       std::max(8.0F, -lift)));
  isUnusual = b.unlikely(b.any(isUnusual));
  cf::CondBranchOp::create(b, isUnusual, general, ValueRange(), plain,
                           raise(tops));

  b.setInsertionPointToEnd(plain);
  ValueRange passed = plain->getArguments();
  Values weights = exponentiate(takeFront(passed, scores.rows));
  cf::BranchOp::create(b, done, join(weights, passed));

  b.setInsertionPointToEnd(general);
  seesFarHalf = {};
  Values raised = raise(
      b.when(isNegative, tops, [&] { return findTops<arith::MinNumFOp>(); }));
  passed = raised;
  weights = exponentiateHuge(takeFront(passed, scores.rows));
  cf::BranchOp::create(b, done, join(weights, passed));
}

// Branches are expensive here, so the paths are blocks that jump straight to
// each other:
//
//   guarded --------------------------------> done
//      `--> careful ----------> exponentiate ---^
//              `--> raise ----------^           |
//                     `--> huge or negative ----'
ValueRange Step::emit() {
  Values nothing = join(Values(countWeightRegisters(), getZeroWeights()),
                        Values(scores.rows, b.f32(0)), getUnchanged());
  careful = addBlock();
  checking = addBlock(state.references);
  rising = addBlock();
  general = addBlock();
  plain = addBlock(join(state.references, getUnchanged()));
  done = addBlock(nothing);

  auto skipUnless = [&](Value hasWork) {
    Block *working = addBlock();
    cf::CondBranchOp::create(b, hasWork, working, ValueRange(), done, nothing);
    b.setInsertionPointToEnd(working);
  };
  // Of a short tile, some warps hold only padding. A lone row is held by all.
  if (int64_t rows = getRows(op.getScores().getType());
      rows > 1 && rows <= b.holding.slabRows - kWarpRows)
    skipUnless(b.lt(b.getFirstRow(), rows));

  // Beside a diagonal, whole warps see nothing, half or all of a masked block.
  // Narrow blocks gain little from that, and go with scarce registers.
  int64_t width = getCols(op.getScores().getType());
  bool hasBits = mask.form == Fragment::Bits && width > 64 && width % 32 == 0;
  if (hasBits) {
    // Steps that share a mask would share its unpacked bits, a register each.
    b.pinAll(mask.values);
    skipUnless(b.any(b.findBit(mask, 0, true)));
  }
  Values earlyTops = b.earlyTops.lookup(op);
  Block *entry = earlyTops.empty() ? careful : checking;
  if (isGuarded && (!op.getMask() || hasBits))
    emitGuarded(entry, earlyTops);
  else
    cf::BranchOp::create(b, entry, earlyTops);

  auto moveTo = [&](Block *block) {
    b.setInsertionPointToEnd(block);
    b.setLoc(op.getLoc());
  };
  moveTo(careful);
  // Or the bits that the guarded path unpacked would be kept until here.
  if (hasBits)
    b.pinAll(mask.values);
  if (op.getMask())
    applyMask();
  if (hasBits)
    seesFarHalf = b.any(b.findBit(mask, scores.cols / 2, true));
  if (careful->hasNoPredecessors())
    careful->erase();
  else
    cf::BranchOp::create(b, checking, findRisingTops());
  moveTo(checking);
  emitChecking();
  moveTo(rising);
  emitRising(checking->getArguments());
  moveTo(done);
  return done->getArguments();
}

void hopper::lowerSoftmaxStep(Emitter &b, attn::SoftmaxStepOp op) {
  auto draft = scf::ExecuteRegionOp::create(b, TypeRange());
  b.createBlock(&draft.getRegion());
  Step step(b, op);
  auto yield = scf::YieldOp::create(b, step.emit());
  step.bind(b.finish(draft, yield.getOperands())->getResults());
}

void hopper::lowerForkedStep(Emitter &b, attn::SoftmaxStepOp op,
                             function_ref<void()> goOn) {
  Step step(b, op, goOn);
  step.fork(step.emit());
}

void hopper::findMaximaEarly(Emitter &b, attn::SoftmaxStepOp op) {
  llvm::SaveAndRestore ownHolding(b.holding);
  Location loc = b.getLoc();
  b.earlyTops[op] = Step(b, op).findEarlyTops();
  b.setLoc(loc);
}
