//===- Expectation.cpp - Checks outputs against the interpreter or files --===//

#include "Workload.h"

#include "attn/Interpreter/Interpreter.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn::tools;
using namespace attnrt;

constexpr double kAffordableFlops = 8e9;

static double countOrZero(const Workload &workload) {
  return llvm::expectedToOptional(workload.countFlops()).value_or(0);
}

std::optional<Workload> attn::tools::shrinkForChecking(const Workload &workload,
                                                       uint64_t seed) {
  std::vector<std::string> sizes = workload.sizes;
  ArrayRef<std::string> arguments = workload.arguments;
  // Smaller sizes are rather counts of heads, which may have to divide each
  // other.
  constexpr int64_t kShortestLength = 256;
  std::optional<Workload> small;
  if (workload.description.launches.size() < 2 ||
      llvm::any_of(arguments,
                   [](StringRef each) { return each.ends_with(".npy"); }))
    return small;
  for (bool isShorter = true;
       isShorter &&
       countOrZero(small ? *small : workload) > kAffordableFlops;) {
    isShorter = false;
    for (std::string &size : sizes) {
      auto [name, text] = splitAssignment(size, "--shape");
      if (int64_t value = std::stoll(text.str());
          value >= 2 * kShortestLength) {
        size = (name + "=" + Twine(value / 2)).str();
        isShorter = true;
      }
    }
    if (isShorter) {
      small.emplace(workload.description, sizes, arguments, seed);
      small->note = " at " + llvm::join(sizes, ",");
    }
  }
  return small;
}

static std::string formatPosition(const attn_argument &layout, int64_t index) {
  std::vector<int64_t> position(layout.rank);
  for (int axis = layout.rank; axis-- > 0; index /= layout.shape[axis])
    position[axis] = index % layout.shape[axis];
  return layout.name + formatShape(position);
}

/// A NaN would match any other, so it passes only if an input holds one, and
/// only beside finite results.
void Expectation::requireNumbers() {
  bool isNanGiven = false, hasFinite = false;
  std::string nan, infinity;
  for (Array &array : expected.arrays) {
    auto stored = isKnown.find(&array);
    if (!isFloat(array.layout.type))
      continue;
    array.forEach([&](int64_t index, char *element) {
      double value = readReal(array.layout.type, element);
      if (stored == isKnown.end())
        isNanGiven |= std::isnan(value);
      else if (!stored->second[element - array.bytes.data()])
        return;
      else if (std::isfinite(value))
        hasFinite = true;
      else if (std::string &first = std::isnan(value) ? nan : infinity;
               first.empty())
        first = formatPosition(array.layout, index);
    });
  }
  if (nan.empty() ? !infinity.empty() && !hasFinite : !isNanGiven || !hasFinite)
    fail("check failed: ",
         nan.empty() ? infinity + " is infinite" : nan + " is NaN",
         " on the interpreter; if an input must lie in a range, give that, as "
         "in --arg 'NAME=uniform(-1,0)'");
}

std::string Expectation::interpret() {
  double flops = countOrZero(expected);
  for (const Array &array : expected.arrays)
    if (expected.isOutput(array))
      isKnown[&array].resize(array.bytes.size());
  auto markKnown = [&](const void *address) {
    for (auto &[array, known] : isKnown)
      if (size_t offset = reinterpret_cast<uintptr_t>(address) -
                          reinterpret_cast<uintptr_t>(array->bytes.data());
          offset < known.size())
        known[offset] = true;
  };
  std::vector<attn_argument> arguments = expected.getArguments();
  Call call(expected.description, arguments);
  InterpreterStatistics done;
  if (call.complete())
    done = unwrap(
        attn::interpret(call, {.share = std::min(1.0, kAffordableFlops / flops),
                               .onStore = markKnown,
                               .findsRaces = true,
                               .out = &llvm::errs(),
                               .warnings = &llvm::errs()}));
  requireNumbers();
  if (done.iterationsRun < done.iterations)
    return llvm::formatv("{0} of {1} parallel iterations", done.iterationsRun,
                         done.iterations);
  // What the interpreter did not write must be left alone too.
  for (auto &[array, known] : isKnown)
    known.assign(known.size(), true);
  return llvm::formatv("all {0} parallel iterations{1}", done.iterations,
                       expected.note);
}

void Expectation::loadFile(StringRef output, StringRef path) {
  Array &array = expected.getOutput(output);
  array.loadFile(path);
  isKnown[&array].assign(array.bytes.size(), true);
}

static double getMeanSize(Array &array) {
  double sum = 0;
  array.forEach([&](int64_t, char *element) {
    if (double value = readReal(array.layout.type, element);
        std::isfinite(value))
      sum += std::abs(value);
  });
  return sum /
         static_cast<double>(std::max<int64_t>(countElements(array.layout), 1));
}

double Expectation::check(Workload &actual) {
  // The terms of a gradient cancel, so a small row may hold the rounding of
  // large ones.
  bool isGradient = expected.description.launches.size() > 1;
  // Results differ by how the narrowest type rounds, relative to the size of a
  // row.
  double rounding = expected.getRounding();
  double worst = 0;
  for (auto [want, got] : llvm::zip(expected.arrays, actual.arrays)) {
    if (!isKnown.contains(&want))
      continue;
    const attn_argument &layout = want.layout;
    double tolerance = isGradient
                           ? 2 * rounding
                           : rounding / (layout.type == ATTN_F32 ? 4 : 1),
           leastSize =
               isGradient && isFloat(layout.type) ? 4 * getMeanSize(want) : 0,
           rowSize = 0;
    int64_t cols = layout.shape[layout.rank - 1];
    const std::vector<bool> &known = isKnown[&want];
    want.forEach([&](int64_t index, char *element) {
      ptrdiff_t offset = element - want.bytes.data();
      if (index % cols == 0)
        rowSize = -1;
      if (!known[offset])
        return;
      for (int64_t col = rowSize < 0 ? 0 : cols; col < cols; ++col)
        if (double value =
                readReal(layout.type, element + (col - index % cols) *
                                                    getTypeBytes(layout.type));
            std::isfinite(value))
          rowSize = std::max(rowSize, std::abs(value));
      double x = readReal(layout.type, element),
             y = readReal(layout.type, &got.bytes[offset]);
      if (isFloat(layout.type)
              ? x == y || (std::isnan(x) && std::isnan(y))
              : readInteger(layout.type, element) ==
                    readInteger(layout.type, &got.bytes[offset]))
        return;
      worst = std::max(worst, std::abs(x - y));
      if (isFloat(layout.type) && std::isfinite(x) &&
          std::abs(x - y) <=
              tolerance * (std::abs(x) + std::max(rowSize, leastSize)) + 1e-6)
        return;
      fail("check failed: ", formatPosition(layout, index), " is ", y,
           " but should be ", x);
    });
  }
  return worst;
}
