//===- SoftmaxStep.h - One step of an online softmax ------------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_SOFTMAX_SOFTMAXSTEP_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_SOFTMAX_SOFTMAXSTEP_H

#include "../Builders/FragmentBuilder.h"

namespace mlir::hopper {

/// A softmax's registers: a reference and this lane's sum for each own row.
struct SoftmaxState {
  static SoftmaxState take(ValueRange &registers, int64_t rows) {
    return {attn::takeFront(registers, rows), attn::takeFront(registers, rows),
            attn::takeFront(registers, 1)[0]};
  }
  static SoftmaxState of(const Fragment &fragment) {
    ValueRange registers = fragment.values;
    return take(registers, fragment.rows);
  }
  Values flatten() const { return attn::join(references, sums, carefulBlocks); }
  /// Drops the last own rows, or adds copies of the first.
  void resize(int64_t rows) {
    for (Values *each : {&references, &sums})
      each->resize(rows, each->front());
  }

  Values references, sums;
  Value carefulBlocks;
};

/// A block's weights as their type packs them, and this lane's sum of each row.
struct Weights {
  Values flatten() const { return attn::join(registers, sums); }

  Values registers, sums;
};

/// The state before a block's sums are added, the factors that led to it, and
/// whether any of those differs from 1.
struct Rescaling {
  Values flatten() const {
    return attn::join(state.flatten(), factors, isChanged);
  }

  SoftmaxState state;
  Values factors;
  Value isChanged;
};

struct StepResult {
  Values flatten() const {
    return attn::join(weights.flatten(), rescaling.flatten());
  }

  Weights weights;
  Rescaling rescaling;
};

/// One step, on the own rows that `state` has. No branch in it changes the
/// scores, since ptxas would then copy them all.
class Step {
public:
  Step(FragmentBuilder &b, attn::SoftmaxStepOp op, const Fragment &given,
       const Fragment &mask, Value givenScale, SoftmaxState state,
       bool mayGuard);

  /// The tops, if this block is going to need them whatever its sums are.
  Values findEarlyTops();

  /// Ends the current block with paths that each call `goOn`. Unless it
  /// `forks`, they meet first.
  void emit(ValueRange earlyTops, bool forks,
            function_ref<void(const StepResult &)> goOn);
  /// The reverse of `StepResult::flatten`.
  StepResult takeResult(ValueRange values) const;

private:
  /// What to subtract from each row's scores, and how the state got there.
  struct Raised {
    Values flatten() const {
      return attn::join(subtracted, rescaling.flatten());
    }

    Values subtracted;
    Rescaling rescaling;
  };
  /// The blocks of the picture in SoftmaxStep.cpp.
  struct Paths {
    Block *careful, *checking, *rising, *general, *plain, *done;
    bool forks;
    function_ref<void(const StepResult &)> goOn;
  };

  Block *addBlock(ValueRange like = {});
  void leaveIf(Value isRare, Block *rare, ValueRange operands = {});
  void emitGuarded(const Paths &paths, Block *otherwise, ValueRange earlyTops);
  void emitChecking(const Paths &paths);
  void emitRising(const Paths &paths, ValueRange tops);
  Weights getNoWeights();
  Rescaling takeRescaling(ValueRange &values) const;
  Value getReference(Value top);
  Value getOffset(Value reference);
  void setScores(const Fragment &all);
  void applyMask();
  Value rises(Value top, Value reference);
  Value exceeds(Value value, float size) {
    return b.fcompare(arith::CmpFPredicate::OGT, b.fabs(value), b.f32(size));
  }
  template <typename Op>
  Values findTops();
  Values findRisingTops();
  /// A row that has seen nothing subtracts nothing.
  Value toFinite(Value reference) {
    return b.select(
        b.fcompare(arith::CmpFPredicate::OEQ, reference, b.f32(-INFINITY)),
        b.f32(0), reference);
  }
  Value failsGuard(const Weights &weights);
  Raised raise(ValueRange tops);
  Weights sumPowers(FragmentBuilder::Generator getPower);
  /// With `masks`, the scores do not have their mask yet.
  Weights exponentiate(ValueRange references, bool masks = false);
  Weights exponentiateHuge(ValueRange references);
  Rescaling getUnchanged() {
    return {state, Values(scores.rows, b.f32(1)), b.i1(false)};
  }

  FragmentBuilder &b;
  attn::SoftmaxStepOp op;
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
  bool isGuarded;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_SOFTMAX_SOFTMAXSTEP_H
