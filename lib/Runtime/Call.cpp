//===- Call.cpp - Checks arguments against a signature --------------------===//

#include "attn/Runtime/Description.h"

#include <algorithm>
#include <cmath>
#include <utility>

using namespace attnrt;

Call::Call(const Description &description,
           std::span<const attn_argument> passed)
    : description(description), arguments(passed.begin(), passed.end()),
      given(description.parameters.size()), sizes(description.sizes.size()),
      scalars(given.size()), results(description.code.size()) {
  for (attn_argument &argument : arguments) {
    if (!argument.name)
      fail("an argument has no name");
    int index = description.findParameter(argument.name);
    if (index < 0 || description.parameters[index].isTemporary)
      fail("'", description.name, "' has no argument '", argument.name, "'");
    if (std::exchange(given[index], &argument))
      fail("'", argument.name, "' is given twice");
    // The caller's names need not outlive this.
    argument.name = description.parameters[index].name.c_str();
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
  int64_t tooFar = (int64_t{1} << 40) / getTypeBytes(tensor.type);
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
    if (stride < (parameter.isOutput ? 1 : 0) || stride >= tooFar)
      fail("'", tensor.name, "' has the stride ", stride, " along axis ", axis,
           "; strides must be ", parameter.isOutput ? "positive" : "at least 0",
           " and below 2^40 bytes");
  }
}

void Call::setSize(size_t index, int64_t value) {
  const std::string &name = description.sizes[index].name;
  std::optional<int64_t> &size = sizes[index];
  if (value < 0 || value > INT32_MAX)
    fail("the size ", name, " must lie between 0 and 2^31 - 1");
  if (size.value_or(value) != value)
    fail("the size ", name, " is given as ", value,
         ", but the arguments make it ", *size);
  size = value;
}

int64_t Call::getSize(size_t index) {
  const Description::Size &size = description.sizes[index];
  if (!sizes[index] && size.name == kWorkspaceUnits)
    setSize(index, countWorkspaceUnits());
  if (!sizes[index] && size.definition >= 0)
    setSize(index, evaluate(size.definition).integer);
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
  bool isPadded = description.needsAlignedRows(index);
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

void Call::checkOverlaps(size_t output) const {
  const attn_argument &tensor = *given[output];
  if (overlapsItself(tensor))
    fail("the output '", tensor.name, "' has elements that share their memory");
  for (size_t other = 0; other < output; ++other)
    if (given[other] && given[other]->rank > 0 &&
        overlap(tensor, *given[other]))
      fail("the output '", tensor.name, "' overlaps '", given[other]->name,
           "'");
}

bool Call::complete() {
  bool hasWork = false;
  for (size_t i = 0; i < given.size(); ++i) {
    const Description::Parameter &parameter = description.parameters[i];
    if (parameter.shape.empty() || !description.isPublic(i))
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
    if (parameter.isOutput)
      checkOverlaps(i);
    hasWork |= parameter.isOutput;
  }
  for (size_t i = 0; i < given.size(); ++i)
    if (description.parameters[i].shape.empty())
      getScalar(i);
  if (!hasWork)
    return false;
  for (size_t i = 0; i < sizes.size() && !hasForgone; ++i)
    if (const auto &[name, definition] = description.sizes[i];
        definition >= 0 && getSize(i) != evaluate(definition).integer)
      fail("an axis has the size ", getSize(i), " where ", name, " is ",
           evaluate(definition).integer);
  for (const Description::Assertion &assertion : description.assertions)
    if (evaluate(assertion.condition).integer == 0)
      fail(description.name, ": ", assertion.message);
  return true;
}

std::vector<std::pair<size_t, int>>
Call::listRuns(std::span<const int> counts) {
  std::vector<std::pair<size_t, int>> runs;
  for (size_t first = 0, end = 0; first < counts.size(); first = end) {
    while (end < counts.size() && counts[end] == counts[first])
      ++end;
    for (int run = 0; run < (counts[first] < 0 ? 1 : getSize(counts[first]));
         ++run)
      for (size_t kernel = first; kernel < end; ++kernel)
        runs.emplace_back(kernel, run);
  }
  return runs;
}

std::vector<std::pair<size_t, int>> Call::listRuns() {
  std::vector<int> counts;
  for (const Description::Launch &launch : description.launches)
    counts.push_back(launch.runs);
  std::vector<std::pair<size_t, int>> runs = listRuns(counts);
  std::erase_if(
      runs, [&](auto run) { return isIdle(description.launches[run.first]); });
  return runs;
}

Number Call::evaluate(int index) {
  if (results[index])
    return *results[index];
  if (++depth > 1000)
    fail("the defaults and sizes of '", description.name,
         "' depend on themselves");
  const Description::Instruction &instruction = description.code[index];
  Number values[3];
  Operands operands{&values[0].integer, &values[1].integer, &values[0].real,
                    &values[1].real};
  for (size_t i = 0; i < std::min<size_t>(instruction.operands.size(), 3);
       ++i) {
    values[i] = evaluate(instruction.operands[i]);
    operands.bits = description.code[instruction.operands[i]].bits;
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
  else if (Rule rule = findRule(op))
    rule(operands, {&result.integer, 1}, {&result.real, 1});
  else if (op != "constant")
    fail("an assertion or default uses '", op,
         "', which cannot be computed before launch");
  result.integer &= static_cast<int64_t>(UINT64_MAX >> (64 - instruction.bits));
  --depth;
  return *(results[index] = result);
}
