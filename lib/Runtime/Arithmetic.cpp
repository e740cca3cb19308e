//===- Arithmetic.cpp - What each elementwise op computes -----------------===//
//
// The interpreter applies these to tiles, and the runtime to the scalars that
// it computes before a launch.
//
//===----------------------------------------------------------------------===//

#include "attn/Runtime/Element.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

using namespace attnrt;

static int64_t floorDivide(int64_t x, int64_t y) {
  if (y == 0 || y == -1)
    return static_cast<int64_t>(static_cast<uint64_t>(x) *
                                static_cast<uint64_t>(y));
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

/// A formula sees integers as unsigned `x` and `y` and as signed `sx` and `sy`,
/// and floats as `a` and `b`.
template <typename Result, typename Formula>
static void applyToAll(const Operands &operands, std::span<Result> results,
                       Formula formula) {
  int spare = 64 - operands.bits;
  for (size_t i = 0; i < results.size(); ++i) {
    int64_t x = operands.x ? operands.x[i] << spare : 0,
            y = operands.y ? operands.y[i] << spare : 0;
    results[i] = static_cast<Result>(formula(
        uint64_t(x) >> spare, uint64_t(y) >> spare, x >> spare, y >> spare,
        operands.a ? operands.a[i] : 0, operands.b ? operands.b[i] : 0));
  }
}

Rule attnrt::findRule(std::string_view op) {
#define RULE(NAME, RESULTS, VALUE)                                             \
  {                                                                            \
    NAME, [](const Operands &in, std::span<int64_t> integers,                  \
             std::span<float> reals) {                                         \
      applyToAll(in, RESULTS,                                                  \
                 [](uint64_t x, uint64_t y, int64_t sx, int64_t sy, float a,   \
                    float b) { return VALUE; });                               \
    }                                                                          \
  }
#define INTEGER(NAME, VALUE) RULE(NAME, integers, VALUE)
#define REAL(NAME, VALUE) RULE(NAME, reals, VALUE)
  static const std::unordered_map<std::string_view, Rule> kRules = {
      INTEGER("addi", x + y),
      INTEGER("subi", x - y),
      INTEGER("muli", x * y),
      INTEGER("andi", x & y),
      INTEGER("ori", x | y),
      INTEGER("xori", x ^ y),
      INTEGER("shli", x << (y & 63)),
      INTEGER("shrui", x >> (y & 63)),
      INTEGER("shrsi", sx >> (y & 63)),
      INTEGER("minsi", std::min(sx, sy)),
      INTEGER("maxsi", std::max(sx, sy)),
      INTEGER("minui", std::min(x, y)),
      INTEGER("maxui", std::max(x, y)),
      INTEGER("divui", y ? x / y : 0),
      INTEGER("remui", y ? x % y : 0),
      INTEGER("div", floorDivide(sx, sy)),
      INTEGER("mod", y ? x - floorDivide(sx, sy) * y : 0),
      INTEGER("extsi", sx),
      INTEGER("extui", x),
      INTEGER("trunci", x),
      INTEGER("fptosi", std::isnan(a) ? 0
                        : a >= 0x1p63F
                            ? INT64_MAX
                            : static_cast<int64_t>(std::max(a, -0x1p63F))),
      INTEGER("eq", x == y),
      INTEGER("ne", x != y),
      INTEGER("slt", sx < sy),
      INTEGER("sle", sx <= sy),
      INTEGER("sgt", sx > sy),
      INTEGER("sge", sx >= sy),
      INTEGER("ult", x < y),
      INTEGER("ule", x <= y),
      INTEGER("ugt", x > y),
      INTEGER("uge", x >= y),
      INTEGER("f.oeq", a == b),
      INTEGER("f.une", a != b),
      INTEGER("f.olt", a < b),
      INTEGER("f.ole", a <= b),
      INTEGER("f.ogt", a > b),
      INTEGER("f.oge", a >= b),
      REAL("addf", a + b),
      REAL("subf", a - b),
      REAL("mulf", a * b),
      REAL("divf", a / b),
      REAL("maximumf", std::isnan(b) ? b : std::max(a, b)),
      REAL("minimumf", std::isnan(b) ? b : std::min(a, b)),
      REAL("negf", -a),
      REAL("extf", a),
      REAL("truncf", a),
      REAL("sitofp", sx),
      REAL("uitofp", x),
      REAL("absf", std::abs(a)),
      REAL("floor", std::floor(a)),
      REAL("exp", std::exp(a)),
      REAL("exp2", std::exp2(a)),
      REAL("log", std::log(a)),
      REAL("log2", std::log2(a)),
      REAL("tanh", std::tanh(a)),
      REAL("sin", std::sin(a)),
      REAL("cos", std::cos(a)),
      REAL("erf", std::erf(a)),
      REAL("log1p", std::log1p(a)),
      REAL("roundeven", std::nearbyint(a)),
      REAL("sqrt", std::sqrt(a)),
      REAL("rsqrt", 1 / std::sqrt(a)),
  };
#undef REAL
#undef INTEGER
#undef RULE
  auto rule = kRules.find(op);
  return rule == kRules.end() ? nullptr : rule->second;
}
