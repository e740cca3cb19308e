//===- Weights.h - The exp of scores less a known reference -----*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_WEIGHTS_H
#define ATTN_LIB_GRADIENT_WEIGHTS_H

#include "Steps.h"

namespace mlir::attn::gradient {

/// Scores as `mask ? x * scale : -inf`. The mask and the scale may be null.
struct Scores {
  /// Finds those that are not given in `scores`.
  Scores(TileBuilder &b, Value scores, Value scale = {}, Value mask = {});

  Value getScaled(TileBuilder &b) const {
    return scale ? b.times(x, scale) : x;
  }
  Value hide(TileBuilder &b, Value y, double fill = 0) const {
    return mask ? b.where(mask, y, fill) : y;
  }

  Value x, scale, mask;
};

/// A weight is 2 ^ ((score - reference) * rate + offset), with columns for the
/// reference and the offset.
class Reference {
public:
  Reference(TileBuilder &b, Value reference, Value offset, Value rate);

  /// Each score's weight, before the mask.
  Value getWeights(TileBuilder &b, const Scores &scores) const;

private:
  Value reference, offset, rate;
  /// The same with a reference of 0, unless that of its row is large.
  Value foldedReference, foldedOffset;
  Value hasLarge;
};

/// The casts of a step's weights, which may be masked or scaled on the way.
SmallVector<arith::TruncFOp> listCasts(SoftmaxStepOp step);

/// An empty row gives 0.
inline Value divideRows(TileBuilder &b, Value x, Value sum) {
  return b.times(x, b.where(b.equal(sum, 0.0), 0.0, b.over(1.0, sum)));
}

/// A product behind `scores` with a factor for each row, or for all, that has a
/// gradient. Null if there is none. Such a gradient magnifies the amount by
/// which a row of the scores' gradient misses a sum of 0.
Operation *findLearnedFactor(ValueRange scores, const ValueSet &varying);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_WEIGHTS_H
