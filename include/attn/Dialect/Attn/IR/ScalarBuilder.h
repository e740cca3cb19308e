//===- ScalarBuilder.h - Short names for scalar code ------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_SCALARBUILDER_H
#define ATTN_DIALECT_ATTN_IR_SCALARBUILDER_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include <variant>

namespace mlir::attn {

using Values = SmallVector<Value>;

/// Builds `arith` and `scf` ops, folding as it goes. The right operand of an
/// integer operation may be a number, which takes the left one's type.
class ScalarBuilder : public ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  using Operand = std::variant<int64_t, Value>;
  using Predicate = arith::CmpIPredicate;

  template <typename Op, typename... Args>
  Value emit(Args &&...args) {
    return createOrFold<Op>(std::forward<Args>(args)...);
  }

  Value integer(Type type, int64_t value) {
    return arith::ConstantOp::create(
        *this, getIntegerAttr(type, APInt(64, value).zextOrTrunc(
                                        type.getIntOrFloatBitWidth())));
  }
  Value i1(bool value) { return integer(getI1Type(), value); }
  Value i32(int64_t value) { return integer(getI32Type(), value); }
  Value i64(int64_t value) { return integer(getI64Type(), value); }
  Value f32(float value) {
    return arith::ConstantOp::create(*this, getF32FloatAttr(value));
  }

  /// `x` in the shape of `like`.
  Value spread(Value x, Type like) {
    return isTile(like) ? emit<BroadcastOp>(
                              withElement(like, getElementTypeOrSelf(x)), x)
                        : x;
  }
  /// A scalar or a tile of any float type, with one value everywhere.
  Value splat(Type type, double value) {
    return spread(arith::ConstantOp::create(
                      *this, getFloatAttr(getElementTypeOrSelf(type), value)),
                  type);
  }

  Value add(Value x, Operand y) { return emit<arith::AddIOp>(x, like(x, y)); }
  Value sub(Value x, Operand y) { return emit<arith::SubIOp>(x, like(x, y)); }
  Value mul(Value x, Operand y) { return emit<arith::MulIOp>(x, like(x, y)); }
  Value udiv(Value x, Operand y) { return emit<arith::DivUIOp>(x, like(x, y)); }
  Value urem(Value x, Operand y) { return emit<arith::RemUIOp>(x, like(x, y)); }
  Value min(Value x, Operand y) { return emit<arith::MinSIOp>(x, like(x, y)); }
  Value max(Value x, Operand y) { return emit<arith::MaxSIOp>(x, like(x, y)); }
  Value clamp(Value x, Operand low, Operand high) {
    return min(max(x, low), high);
  }
  Value andi(Value x, Operand y) { return emit<arith::AndIOp>(x, like(x, y)); }
  Value ori(Value x, Operand y) { return emit<arith::OrIOp>(x, like(x, y)); }
  Value xori(Value x, Operand y) { return emit<arith::XOrIOp>(x, like(x, y)); }
  Value invert(Value x) { return xori(x, -1); }
  Value shr(Value x, Operand y) { return emit<arith::ShRUIOp>(x, like(x, y)); }
  Value compare(Predicate p, Value x, Operand y) {
    return emit<arith::CmpIOp>(p, x, like(x, y));
  }
  Value eq(Value x, Operand y) { return compare(Predicate::eq, x, y); }
  Value ne(Value x, Operand y) { return compare(Predicate::ne, x, y); }
  Value lt(Value x, Operand y) { return compare(Predicate::slt, x, y); }
  Value le(Value x, Operand y) { return compare(Predicate::sle, x, y); }
  Value gt(Value x, Operand y) { return compare(Predicate::sgt, x, y); }
  Value ge(Value x, Operand y) { return compare(Predicate::sge, x, y); }
  Value below(Value x, Operand y) { return compare(Predicate::ult, x, y); }
  Value select(Value c, Value x, Operand y) {
    return emit<arith::SelectOp>(c, x, like(x, y));
  }
  /// Between i32 and i64, or from fewer bits. They extend with zeros unless
  /// they say so.
  Value widen(Value x) { return emit<arith::ExtUIOp>(getI64Type(), x); }
  Value widenSigned(Value x) { return emit<arith::ExtSIOp>(getI64Type(), x); }
  Value toWord(Value x) { return emit<arith::ExtUIOp>(getI32Type(), x); }
  Value narrow(Value x) { return emit<arith::TruncIOp>(getI32Type(), x); }

  Value fadd(Value x, Value y) { return arith::AddFOp::create(*this, x, y); }
  Value fsub(Value x, Value y) { return arith::SubFOp::create(*this, x, y); }
  Value fmul(Value x, Value y) { return emit<arith::MulFOp>(x, y); }
  Value fcompare(arith::CmpFPredicate p, Value x, Value y) {
    return emit<arith::CmpFOp>(p, x, y);
  }

  /// Runs `body` if `condition` holds.
  void when(Value condition, function_ref<void()> body);
  /// What `body` returns if `condition` holds, and `otherwise` if not.
  Values when(Value condition, ValueRange otherwise,
              function_ref<Values()> body);
  /// What `then` returns if `condition` holds, and what `otherwise` returns if
  /// not.
  Values choose(Value condition, function_ref<Values()> then,
                function_ref<Values()> otherwise);
  /// A loop from `begin` to `end` that passes `carried` through `body`.
  Values repeat(Value begin, Value end, ValueRange carried,
                function_ref<Values(Value, ValueRange)> body);
  void repeat(int64_t count, function_ref<void(Value)> body);
  /// Runs `body` for as long as `condition` holds.
  void repeatWhile(function_ref<Value()> condition, function_ref<void()> body);
  /// An `scf.while`. `before` returns the condition, then the values that go
  /// on.
  Values loop(ValueRange carried, function_ref<Values(ValueRange)> before,
              function_ref<Values(ValueRange)> after = nullptr);
  /// An `attn.plan` of what `body` returns.
  Values plan(function_ref<Values()> body);

  /// Gives `region` a block that takes `types`, and moves into that.
  ValueRange enter(Region &region, TypeRange types = {}) {
    return createBlock(&region, {}, types,
                       SmallVector<Location>(types.size(), getLoc()))
        ->getArguments();
  }
  /// Gives an op results `like` those that its finished regions yield, and
  /// moves past it. The results that it had keep their uses.
  Operation *finish(Operation *draft, ValueRange like);
  /// `op` again, with other operands and another type.
  Value reapply(Operation *op, ValueRange operands, Type type);

private:
  Value like(Value x, Operand y) {
    return std::holds_alternative<Value>(y)
               ? std::get<Value>(y)
               : integer(x.getType(), std::get<int64_t>(y));
  }
};

/// Moves `values` past its first few, and returns those.
inline ValueRange takeFront(ValueRange &values, size_t count) {
  return std::exchange(values, values.drop_front(count)).take_front(count);
}

template <typename... Ranges>
Values join(const Ranges &...ranges) {
  Values all;
  (llvm::append_range(all, ValueRange(ranges)), ...);
  return all;
}

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_IR_SCALARBUILDER_H
