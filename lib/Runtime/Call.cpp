//===- Call.cpp - Checks arguments against a signature --------------------===//

#include "attn/Runtime/Description.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

using namespace attnrt;

Call::Call(const Description &description,
           std::span<const attn_argument> arguments)
    : description(description), given(description.parameters.size()),
      sizes(description.sizes.size()), scalars(given.size()),
      results(description.code.size()) {
  for (const attn_argument &argument : arguments) {
    if (!argument.name)
      fail("an argument has no name");
    auto found = std::ranges::find(description.parameters,
                                   std::string_view(argument.name),
                                   &Description::Parameter::name);
    if (found == description.parameters.end())
      fail("'", description.name, "' has no argument '", argument.name, "'");
    if (std::exchange(given[found - description.parameters.begin()], &argument))
      fail("'", argument.name, "' is given twice");
  }
  for (size_t i = 0; i < given.size(); ++i)
    if (given[i])
      description.parameters[i].shape.empty() ? bindScalar(i) : bindTensor(i);
}

void Call::bindScalar(size_t index) {
  const attn_argument &argument = *given[index];
  attn_type type = description.parameters[index].type;
  if (argument.rank != 0 || !argument.data || !isType(argument.type))
    fail("'", argument.name, "' must be a scalar ", getTypeName(type));
  if (isFloat(type)) {
    scalars[index] = {
        .real = static_cast<float>(readReal(argument.type, argument.data))};
    return;
  }
  if (isFloat(argument.type))
    fail("'", argument.name, "' must be ", getTypeName(type), ", not ",
         getTypeName(argument.type));
  int64_t value = readInteger(argument.type, argument.data);
  if (readInteger(type, &value) != value)
    fail("'", argument.name, "' is ", value, ", which does not fit ",
         getTypeName(type));
  scalars[index] = {.integer = value};
}

void Call::bindTensor(size_t index) {
  const attn_argument &tensor = *given[index];
  const Description::Parameter &parameter = description.parameters[index];
  auto failShape = [&](const std::string &detail) {
    std::string wanted;
    for (const Description::Extent &extent : parameter.shape)
      wanted += (wanted.empty() ? "" : ", ") +
                (extent.size < 0 ? std::to_string(extent.number)
                                 : description.sizes[extent.size].name);
    fail("'", tensor.name, "' has the shape ",
         formatShape(std::span(tensor.shape,
                               std::clamp(tensor.rank, 0, ATTN_MAX_RANK))),
         " but must be [", wanted, "]", detail);
  };
  if (static_cast<size_t>(tensor.rank) != parameter.shape.size())
    failShape("");
  if (tensor.type != parameter.type)
    fail("'", tensor.name, "' must hold ", getTypeName(parameter.type),
         ", not ", getTypeName(tensor.type));
  bool isEmpty = countElements(tensor) == 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    auto [number, size] = parameter.shape[axis];
    int64_t extent = tensor.shape[axis], stride = tensor.strides[axis];
    if (extent < 0 || extent > INT32_MAX)
      failShape(", with sizes from 0 to 2^31 - 1");
    if (size < 0 && extent != number)
      failShape("");
    if (size >= 0 && sizes[size].value_or(extent) != extent)
      failShape(", where " + description.sizes[size].name + " is " +
                std::to_string(*sizes[size]));
    if (size >= 0)
      sizes[size] = extent;
    if (extent < 2 || isEmpty)
      continue;
    if (axis + 1 == tensor.rank && stride != 1)
      fail("'", tensor.name,
           "' must be dense along its last axis, but has the stride ", stride,
           " there");
    if (stride < (parameter.isOutput ? 1 : 0) ||
        stride >= (int64_t{1} << 40) / getTypeBytes(tensor.type))
      fail("'", tensor.name, "' has the stride ", stride, " along axis ", axis,
           "; strides must be ", parameter.isOutput ? "positive" : "at least 0",
           " and below 2^40 bytes");
  }
}

void Call::setSize(std::string_view name, int64_t value) {
  auto found =
      std::ranges::find(description.sizes, name, &Description::Size::name);
  if (found == description.sizes.end())
    fail("'", description.name, "' has no run-time size '", name, "'");
  std::optional<int64_t> &size = sizes[found - description.sizes.begin()];
  if (value < 0 || value > INT32_MAX)
    fail("the size ", name, " must lie between 0 and 2^31 - 1");
  if (size.value_or(value) != value)
    fail("the size ", name, " is given as ", value,
         ", but the arguments make it ", *size);
  size = value;
}

int64_t Call::getSize(size_t index) {
  const Description::Size &size = description.sizes[index];
  if (!sizes[index] && size.definition >= 0)
    setSize(size.name, evaluate(size.definition).integer);
  if (!sizes[index])
    fail("nothing gives the size ", size.name);
  return *sizes[index];
}

Number Call::getScalar(size_t index) {
  const Description::Parameter &parameter = description.parameters[index];
  if (!scalars[index] && parameter.fallback < 0)
    fail("'", description.name, "' needs the argument '", parameter.name, "'");
  if (!scalars[index]) {
    Number value = evaluate(parameter.fallback);
    if (parameter.type == ATTN_I32 &&
        value.integer != static_cast<int32_t>(value.integer))
      fail("the default of '", parameter.name, "' is ", value.integer,
           ", which does not fit i32");
    scalars[index] = value;
  }
  return *scalars[index];
}

attn_argument Call::describe(size_t index) {
  const Description::Parameter &parameter = description.parameters[index];
  attn_argument tensor{parameter.name.c_str(), parameter.type,
                       static_cast<int32_t>(parameter.shape.size())};
  bool isPadded = std::ranges::count(description.maps, static_cast<int>(index),
                                     &Description::TensorMap::parameter) > 0;
  int64_t stride = 1, unit = isPadded ? 16 / getTypeBytes(parameter.type) : 1;
  for (int axis = tensor.rank; axis-- > 0;) {
    auto [number, size] = parameter.shape[axis];
    tensor.shape[axis] = size < 0 ? number : getSize(size);
    tensor.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(tensor.shape[axis], 1),
                               &stride) ||
        stride > int64_t{1} << 50)
      fail("'", parameter.name, "' would be too large");
    stride = (stride + unit - 1) / unit * unit;
  }
  return tensor;
}

bool Call::complete() {
  bool hasWork = false;
  for (size_t i = 0; i < given.size(); ++i) {
    const Description::Parameter &parameter = description.parameters[i];
    if (parameter.shape.empty() || static_cast<int>(i) == description.workspace)
      continue;
    if (!given[i])
      fail("'", description.name, "' needs the argument '", parameter.name,
           "'");
    if (countElements(*given[i]) == 0)
      continue;
    if (!given[i]->data || reinterpret_cast<uintptr_t>(given[i]->data) %
                                   getTypeBytes(parameter.type) !=
                               0)
      fail("'", parameter.name, "' has a null or misaligned address");
    for (size_t j = 0; j < i && parameter.isOutput; ++j)
      if (given[j] && given[j]->data == given[i]->data &&
          countElements(*given[j]) > 0)
        fail("the output '", parameter.name, "' overlaps '", given[j]->name,
             "'");
    hasWork |= parameter.isOutput;
  }
  for (size_t i = 0; i < given.size(); ++i)
    if (description.parameters[i].shape.empty())
      getScalar(i);
  if (!hasWork)
    return false;
  for (size_t i = 0; i < sizes.size(); ++i)
    if (const auto &[name, definition] = description.sizes[i];
        definition >= 0 && getSize(i) != evaluate(definition).integer)
      fail("an axis has the size ", getSize(i), " where ", name, " is ",
           evaluate(definition).integer);
  for (const Description::Assertion &assertion : description.assertions)
    if (evaluate(assertion.condition).integer == 0)
      fail(description.name, ": ", assertion.message);
  return true;
}

//===----------------------------------------------------------------------===//
// The code of defaults, derived sizes and assertions
//===----------------------------------------------------------------------===//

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

static Number apply(const std::string &op, const Operands &operands) {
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
  if (instruction.op == "size")
    result = {.integer = getSize(instruction.constant.integer)};
  else if (instruction.op == "scalar")
    result = getScalar(instruction.constant.integer);
  else if (instruction.op == "select")
    result = values[values[0].integer ? 1 : 2];
  else if (instruction.op != "constant")
    result = apply(instruction.op,
                   {static_cast<uint64_t>(values[0].integer),
                    static_cast<uint64_t>(values[1].integer), withSign[0],
                    withSign[1], values[0].real, values[1].real});
  result.integer &= static_cast<int64_t>(UINT64_MAX >> (64 - instruction.bits));
  --depth;
  return *(results[index] = result);
}
