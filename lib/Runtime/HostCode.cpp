//===- HostCode.cpp - Evaluates defaults, derived sizes and assertions ----===//

#include "attn/Runtime/Description.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

using namespace attnrt;

namespace {
/// Integers are held extended with zeros; `sx` and `sy` are them with their
/// signs.
struct Operands {
  uint64_t x, y;
  int64_t sx, sy;
  float a, b;
};
} // namespace

static int64_t floorDivide(int64_t x, int64_t y) {
  if (y == 0 || y == -1)
    return static_cast<int64_t>(static_cast<uint64_t>(x) *
                                static_cast<uint64_t>(y));
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

static Number apply(std::string_view op, const Operands &operands) {
#define RULE(NAME, RESULT)                                                     \
  {                                                                            \
    NAME, []([[maybe_unused]] const Operands &o) { return RESULT; }            \
  }
#define INTEGER(NAME, VALUE)                                                   \
  RULE(NAME, (Number{.integer = static_cast<int64_t>(VALUE)}))
#define REAL(NAME, VALUE)                                                      \
  RULE(NAME, (Number{.real = static_cast<float>(VALUE)}))
  static const std::unordered_map<std::string_view,
                                  Number (*)(const Operands &)>
      kRules = {
          INTEGER("addi", o.x + o.y),
          INTEGER("subi", o.x - o.y),
          INTEGER("muli", o.x * o.y),
          INTEGER("andi", o.x & o.y),
          INTEGER("ori", o.x | o.y),
          INTEGER("xori", o.x ^ o.y),
          INTEGER("shli", o.x << (o.y & 63)),
          INTEGER("shrui", o.x >> (o.y & 63)),
          INTEGER("shrsi", o.sx >> (o.y & 63)),
          INTEGER("minsi", std::min(o.sx, o.sy)),
          INTEGER("maxsi", std::max(o.sx, o.sy)),
          INTEGER("minui", std::min(o.x, o.y)),
          INTEGER("maxui", std::max(o.x, o.y)),
          INTEGER("divui", o.y ? o.x / o.y : 0),
          INTEGER("div", floorDivide(o.sx, o.sy)),
          INTEGER("mod", o.y ? o.x - floorDivide(o.sx, o.sy) * o.y : 0),
          INTEGER("extsi", o.sx),
          INTEGER("extui", o.x),
          INTEGER("trunci", o.x),
          INTEGER("fptosi", std::isnan(o.a)  ? 0
                            : o.a >= 0x1p63F ? INT64_MAX
                                             : static_cast<int64_t>(
                                                   std::max(o.a, -0x1p63F))),
          INTEGER("eq", o.x == o.y),
          INTEGER("ne", o.x != o.y),
          INTEGER("slt", o.sx < o.sy),
          INTEGER("sle", o.sx <= o.sy),
          INTEGER("sgt", o.sx > o.sy),
          INTEGER("sge", o.sx >= o.sy),
          INTEGER("ult", o.x < o.y),
          INTEGER("ule", o.x <= o.y),
          INTEGER("ugt", o.x > o.y),
          INTEGER("uge", o.x >= o.y),
          INTEGER("f.oeq", o.a == o.b),
          INTEGER("f.une", o.a != o.b),
          INTEGER("f.olt", o.a < o.b),
          INTEGER("f.ole", o.a <= o.b),
          INTEGER("f.ogt", o.a > o.b),
          INTEGER("f.oge", o.a >= o.b),
          REAL("addf", o.a + o.b),
          REAL("subf", o.a - o.b),
          REAL("mulf", o.a * o.b),
          REAL("divf", o.a / o.b),
          REAL("maximumf", std::isnan(o.b) ? o.b : std::max(o.a, o.b)),
          REAL("minimumf", std::isnan(o.b) ? o.b : std::min(o.a, o.b)),
          REAL("sitofp", o.sx),
          REAL("uitofp", o.x),
          REAL("absf", std::abs(o.a)),
          REAL("floor", std::floor(o.a)),
          REAL("exp", std::exp(o.a)),
          REAL("exp2", std::exp2(o.a)),
          REAL("log", std::log(o.a)),
          REAL("log2", std::log2(o.a)),
          REAL("tanh", std::tanh(o.a)),
          REAL("sin", std::sin(o.a)),
          REAL("cos", std::cos(o.a)),
          REAL("erf", std::erf(o.a)),
          REAL("log1p", std::log1p(o.a)),
          REAL("roundeven", std::nearbyint(o.a)),
          REAL("sqrt", std::sqrt(o.a)),
          REAL("rsqrt", 1 / std::sqrt(o.a)),
      };
#undef REAL
#undef INTEGER
#undef RULE
  auto rule = kRules.find(op);
  if (rule == kRules.end())
    fail("an assertion or default uses '", op,
         "', which cannot be computed before launch");
  return rule->second(operands);
}

Number Call::evaluate(int index) {
  if (results[index])
    return *results[index];
  if (++depth > 1000)
    fail("the defaults and sizes of '", description.name,
         "' depend on themselves");
  const Description::Instruction &instruction = description.code[index];
  Number values[3];
  int64_t withSign[3] = {};
  for (size_t i = 0; i < std::min<size_t>(instruction.operands.size(), 3);
       ++i) {
    values[i] = evaluate(instruction.operands[i]);
    int spare = 64 - description.code[instruction.operands[i]].bits;
    withSign[i] = values[i].integer << spare >> spare;
  }
  Number result = instruction.constant;
  std::string_view op = instruction.op;
  if (op == "size")
    result = {.integer = getSize(instruction.constant.integer)};
  else if (op == "scalar")
    result = getScalar(instruction.constant.integer);
  else if (op == "select")
    result = values[values[0].integer ? 1 : 2];
  else if (op == "fma")
    result = {.real = std::fma(values[0].real, values[1].real, values[2].real)};
  else if (op != "constant")
    result = apply(instruction.op,
                   {static_cast<uint64_t>(values[0].integer),
                    static_cast<uint64_t>(values[1].integer), withSign[0],
                    withSign[1], values[0].real, values[1].real});
  result.integer &= static_cast<int64_t>(UINT64_MAX >> (64 - instruction.bits));
  --depth;
  return *(results[index] = result);
}
