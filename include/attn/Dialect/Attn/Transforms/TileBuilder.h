//===- TileBuilder.h - Short names for code on open tiles -------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_TRANSFORMS_TILEBUILDER_H
#define ATTN_DIALECT_ATTN_TRANSFORMS_TILEBUILDER_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {

/// Operands broadcast to a common shape, and a number stands for an f32.
class TileBuilder : public ScalarBuilder {
public:
  using ScalarBuilder::ScalarBuilder;
  using Real = std::variant<double, Value>;

  Value plus(Real x, Real y) { return apply<arith::AddFOp>(x, y); }
  Value minus(Real x, Real y) { return apply<arith::SubFOp>(x, y); }
  Value times(Real x, Real y) { return apply<arith::MulFOp>(x, y); }
  Value over(Real x, Real y) { return apply<arith::DivFOp>(x, y); }
  Value larger(Real x, Real y) { return apply<arith::MaximumFOp>(x, y); }
  Value equal(Real x, Real y) { return test(arith::CmpFPredicate::OEQ, x, y); }
  Value above(Real x, Real y) { return test(arith::CmpFPredicate::OGT, x, y); }
  Value where(Value condition, Real x, Real y);
  /// 1 where the mask holds, and 0 elsewhere.
  Value count(Value mask) { return where(mask, 1.0, 0.0); }
  /// A null mask holds everywhere.
  Value meet(Value x, Value y) {
    return x && y ? apply<arith::AndIOp>(x, y) : x ? x : y;
  }
  Value negate(Value mask);
  /// Between float types.
  Value convert(Value x, Type element);
  Value transposed(Value x) { return emit<TransposeOp>(x); }
  Value reduce(Combiner combiner, Value x) {
    return emit<ReduceOp>(getColumnType(x.getType()), combiner, x);
  }
  Value scan(Combiner combiner, Value x, bool reverse) {
    return emit<ScanOp>(combiner, x, reverse);
  }
  /// Sums `x` along the sides that `like` lacks. A scalar counts as 1 x 1.
  Value sumTo(Value x, Type like);
  Value columns(Value x, int64_t first, int64_t count);
  Value sideBySide(Value left, Value right);
  /// The range from `first` in which all `size` positions exist.
  Value wholeRange(Value first, int64_t size);
  Value getExtent(Attribute extent) {
    return isa<StringAttr>(extent)
               ? SizeOp::create(*this, cast<StringAttr>(extent))
               : i64(cast<IntegerAttr>(extent).getInt());
  }
  /// The numbers from `start` up to `stop`, or with `side` its ranges.
  Value domain(Value start, Value stop, Side side = {},
               std::optional<OpenSize> open = {});
  /// Moves into a new parallel loop, and gives its items.
  Values enterParallel(ValueRange domains);
  /// The positions of `range`, as a column or as a row.
  Value positions(Value range, bool isRow = false);
  /// The transpose of what a load with two ranges gives, element by element.
  Value gatherTransposed(Type type, Value view, Values indices);
  /// Gives `value`, and passes its gradient to `standIn`, or to nothing.
  Value detach(Value value, Value standIn = {}) {
    return DetachOp::create(*this, value, standIn);
  }

private:
  Values unify(ArrayRef<Real> operands);
  Value test(arith::CmpFPredicate predicate, Real x, Real y);
  template <typename Op>
  Value apply(Real x, Real y) {
    Values operands = unify({x, y});
    return emit<Op>(operands[0], operands[1]);
  }
};

/// The scalar that all elements of `value` are, or null.
Value emitUniform(ScalarBuilder &b, Value value);

/// The f32 tile that holds the gradient of a value of `type`. That of a scalar
/// is 1 x 1.
Type getGradientType(Type type);

/// Builds an `attn.for` whose carried values are found as its body is built.
class LoopBuilder {
public:
  /// Moves `b` into the body.
  LoopBuilder(TileBuilder &b, ValueRange domains);

  /// Adds a carried value, which stays as it is unless `setNext` follows.
  Value carry(Value init);
  Value carryZeros(Type type);
  void setNext(Value carried, Value value);
  /// Moves `b` past the loop.
  ForOp finish();
  /// The final value of a carried one, once the loop is finished.
  Value getResult(Value carried);

  ForOp loop;
  Values items;

private:
  TileBuilder &b;
  Values nexts;
};

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_TRANSFORMS_TILEBUILDER_H
