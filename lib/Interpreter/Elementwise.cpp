//===- Elementwise.cpp - Interprets arith and math ops --------------------===//

#include "Machine.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

static unsigned getWidth(Value value) {
  return getElementTypeOrSelf(value).getIntOrFloatBitWidth();
}

static int64_t floorDivide(int64_t x, int64_t y) {
  return y == 0 || y == -1 ? static_cast<int64_t>(static_cast<uint64_t>(x) * y)
                           : llvm::divideFloorSigned(x, y);
}

static bool applyToReals(Operation *op, ArrayRef<const Tile *> operands,
                         Tile &result) {
  const std::vector<float> &xs = operands.front()->reals,
                           &ys = operands.back()->reals;
  auto apply = [&](auto &into, auto function) {
    std::transform(xs.begin(), xs.end(), ys.begin(), into.begin(), function);
    return true;
  };
#define RULE(OP, VALUE)                                                        \
  if (isa<OP>(op))                                                             \
  return apply(result.reals,                                                   \
               [](float x, [[maybe_unused]] float y) { return VALUE; })
  RULE(arith::AddFOp, x + y);
  RULE(arith::SubFOp, x - y);
  RULE(arith::MulFOp, x * y);
  RULE(arith::DivFOp, x / y);
  RULE(arith::NegFOp, -x);
  RULE(arith::MaximumFOp, std::isnan(y) ? y : std::max(x, y));
  RULE(arith::MinimumFOp, std::isnan(y) ? y : std::min(x, y));
  RULE(arith::ExtFOp, x);
  RULE(arith::TruncFOp, x);
  RULE(math::AbsFOp, std::abs(x));
  RULE(math::ExpOp, std::exp(x));
  RULE(math::Exp2Op, std::exp2(x));
  RULE(math::LogOp, std::log(x));
  RULE(math::Log2Op, std::log2(x));
  RULE(math::TanhOp, std::tanh(x));
  RULE(math::SinOp, std::sin(x));
  RULE(math::CosOp, std::cos(x));
  RULE(math::ErfOp, std::erf(x));
  RULE(math::Log1pOp, std::log1p(x));
  RULE(math::RoundEvenOp, std::nearbyint(x));
  RULE(math::SqrtOp, std::sqrt(x));
  RULE(math::RsqrtOp, 1 / std::sqrt(x));
  RULE(math::FloorOp, std::floor(x));
#undef RULE
  if (isa<arith::BitcastOp>(op) && getWidth(op->getResult(0)) == 32 &&
      !result.integers.empty())
    return apply(result.integers,
                 [](float x, float) { return std::bit_cast<int32_t>(x); });
  if (auto comparison = dyn_cast<arith::CmpFOp>(op))
    return apply(result.integers, [predicate = comparison.getPredicate()](
                                      float x, float y) {
      return arith::applyCmpPredicate(predicate, APFloat(x), APFloat(y));
    });
  return isa<arith::FPToSIOp>(op) && apply(result.integers, [](float x, float) {
           return std::isnan(x)  ? 0
                  : x >= 0x1p63F ? INT64_MAX
                                 : static_cast<int64_t>(std::max(x, -0x1p63F));
         });
}

static bool applyToIntegers(Operation *op, ArrayRef<const Tile *> operands,
                            Tile &result) {
  const std::vector<int64_t> &xs = operands.front()->integers,
                             &ys = operands.back()->integers;
  unsigned spare = 64 - getWidth(op->getOperand(0));
  auto apply = [&](auto &into, auto function) {
    std::transform(xs.begin(), xs.end(), ys.begin(), into.begin(),
                   [&](int64_t x, int64_t y) {
                     return function(x << spare >> spare, y << spare >> spare,
                                     x & UINT64_MAX >> spare,
                                     y & UINT64_MAX >> spare);
                   });
    return true;
  };
  // A rule sees its operands as signed x and y, and as unsigned u and v.
#define RULE_IF(CONDITION, INTO, VALUE)                                        \
  if (CONDITION)                                                               \
  return apply(result.INTO,                                                    \
               []([[maybe_unused]] int64_t x, [[maybe_unused]] int64_t y,      \
                  [[maybe_unused]] uint64_t u,                                 \
                  [[maybe_unused]] uint64_t v) { return VALUE; })
#define RULE(OP, VALUE) RULE_IF(isa<OP>(op), integers, VALUE)
#define COMPARISON(NAME, VALUE)                                                \
  RULE_IF(comparison &&comparison.getPredicate() ==                            \
              arith::CmpIPredicate::NAME,                                      \
          integers, VALUE)
  RULE(arith::AddIOp, u + v);
  RULE(arith::SubIOp, u - v);
  RULE(arith::MulIOp, u * v);
  RULE(arith::AndIOp, u & v);
  RULE(arith::OrIOp, u | v);
  RULE(arith::XOrIOp, u ^ v);
  RULE(arith::ShLIOp, u << (v & 63));
  RULE(arith::ShRUIOp, u >> (v & 63));
  RULE(arith::ShRSIOp, x >> (v & 63));
  RULE(arith::MinSIOp, std::min(x, y));
  RULE(arith::MaxSIOp, std::max(x, y));
  RULE(arith::MinUIOp, std::min(u, v));
  RULE(arith::MaxUIOp, std::max(u, v));
  RULE(arith::DivUIOp, v ? u / v : 0);
  RULE(arith::RemUIOp, v ? u % v : 0);
  RULE(DivOp, floorDivide(x, y));
  RULE(ModOp, v ? u - floorDivide(x, y) * v : 0);
  RULE(arith::ExtSIOp, x);
  RULE(arith::ExtUIOp, u);
  RULE(arith::TruncIOp, u);
  RULE_IF(isa<arith::BitcastOp>(op) && spare == 32 && !result.reals.empty(),
          reals, std::bit_cast<float>(static_cast<uint32_t>(u)));
  RULE_IF(isa<arith::SIToFPOp>(op), reals, static_cast<float>(x));
  RULE_IF(isa<arith::UIToFPOp>(op), reals, static_cast<float>(u));
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  COMPARISON(eq, u == v);
  COMPARISON(ne, u != v);
  COMPARISON(slt, x < y);
  COMPARISON(sle, x <= y);
  COMPARISON(sgt, x > y);
  COMPARISON(sge, x >= y);
  COMPARISON(ult, u < v);
  COMPARISON(ule, u <= v);
  COMPARISON(ugt, u > v);
  COMPARISON(uge, u >= v);
#undef COMPARISON
#undef RULE
#undef RULE_IF
  return false;
}

std::optional<Tile>
interpreter::applyElementwise(Operation *op, ArrayRef<const Tile *> operands) {
  Value value = op->getResult(0);
  Type element = getElementTypeOrSelf(value);
  Tile result(value.getType());
  if (APInt integer; matchPattern(value, m_ConstantInt(&integer))) {
    std::ranges::fill(result.integers, integer.getSExtValue());
  } else if (std::optional<double> real = getConstantNumber(value)) {
    std::ranges::fill(result.reals, static_cast<float>(*real));
  } else if (isa<math::FmaOp>(op)) {
    for (int64_t i = 0; i < result.size(); ++i)
      result.reals[i] = std::fma(operands[0]->reals[i], operands[1]->reals[i],
                                 operands[2]->reals[i]);
  } else if (isa<arith::SelectOp>(op)) {
    for (int64_t i = 0; i < result.size(); ++i) {
      const Tile &chosen = *operands[operands[0]->integers[i] ? 1 : 2];
      if (result.reals.empty())
        result.integers[i] = chosen.integers[i];
      else
        result.reals[i] = chosen.reals[i];
    }
  } else if (operands.empty() || !op->hasTrait<OpTrait::Elementwise>() ||
             !(operands[0]->reals.empty() ? applyToIntegers : applyToReals)(
                 op, operands, result)) {
    return std::nullopt;
  }
  if (attn_type type = getFloatType(element); type != ATTN_F32)
    for (float &real : result.reals)
      real = attnrt::roundTo(type, real);
  if (unsigned width = getWidth(value); width < 64)
    for (int64_t &integer : result.integers)
      integer = width == 1 ? integer & 1 : static_cast<int32_t>(integer);
  return result;
}
