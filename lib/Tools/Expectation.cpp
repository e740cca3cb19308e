//===- Expectation.cpp - Checks outputs against the interpreter or files --===//

#include "Workload.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn::tools;
using namespace attnrt;

constexpr double kAffordableFlops = 8e9;

std::optional<Workload>
attn::tools::shrinkForChecking(const Workload &workload) {
  std::vector<std::string> sizes = workload.listSizes();
  // Smaller sizes are rather counts of heads, which may have to divide each
  // other.
  constexpr int64_t kShortestLength = 256;
  std::optional<Workload> small;
  // The interpreter's description has no launches.
  if (workload.description.launches.size() < 2 &&
      !StringRef(workload.description.program).contains("attn.program "))
    return small;
  while ((small ? *small : workload).countFlops() > kAffordableFlops) {
    bool isShorter = false;
    for (std::string &size : sizes) {
      auto [name, text] = splitAssignment(size, "--shape");
      if (int64_t value = std::stoll(text.str());
          value >= 2 * kShortestLength) {
        size = (name + "=" + Twine(value / 2)).str();
        isShorter = true;
      }
    }
    if (!isShorter)
      break;
    // The kernel's assertions may tie its sizes to each other.
    std::optional<Workload> next;
    if (guard([&] { next.emplace(workload.description, sizes, workload); }))
      break;
    small.emplace(std::move(*next));
    small->note = " at " + llvm::join(sizes, ",");
  }
  return small;
}

static bool isKnown(const Array &array, int64_t index) {
  return array.isKnown[array.at(index) - array.bytes.data()];
}

static std::string formatPosition(const attn_argument &layout, int64_t index) {
  std::vector<int64_t> position(layout.rank);
  for (int axis = layout.rank; axis-- > 0; index /= layout.shape[axis])
    position[axis] = index % layout.shape[axis];
  return layout.name + formatShape(position);
}

/// A NaN would match any other, so it passes only if an input holds one, and
/// only beside finite results.
static void requireNumbers(const Workload &workload) {
  bool isNanGiven = false, hasFinite = false;
  std::string nan, infinity;
  double nanShare = 0;
  for (const Array &array : workload.arrays)
    for (int64_t i = 0; i < array.count && isFloat(array.type); ++i) {
      double value = array.getReal(i);
      if (!array.isOutput)
        isNanGiven |= std::isnan(value);
      else if (!isKnown(array, i))
        continue;
      else if (std::isfinite(value))
        hasFinite = true;
      else if (std::string &first = std::isnan(value) ? nan : infinity;
               first.empty()) {
        first = formatPosition(array, i);
        if (std::isnan(value))
          nanShare = static_cast<double>(i) / static_cast<double>(array.count);
      }
    }
  if (nan.empty() ? infinity.empty() || hasFinite : isNanGiven && hasFinite)
    return;
  Call call = workload.bind();
  call.complete();
  fail("check failed: ",
       nan.empty() ? infinity + " is infinite" : nan + " is NaN",
       " on the interpreter; if an input must lie in a range, give that, as "
       "in --arg 'NAME=uniform(-1,0)'",
       nan.empty() ? "" : "\n" + attn::findNan(call, {.start = nanShare}));
}

std::string Expectation::interpret() {
  for (Array &array : expected.arrays)
    array.isKnown.resize(array.isOutput ? array.bytes.size() : 0);
  auto markKnown = [&](const void *address) {
    for (Array &array : expected.arrays)
      if (size_t offset = reinterpret_cast<uintptr_t>(address) -
                          reinterpret_cast<uintptr_t>(array.data);
          offset < array.isKnown.size())
        array.isKnown[offset] = true;
  };
  InterpreterStatistics done = expected.interpret(
      {.share = std::min(1.0, kAffordableFlops / expected.countFlops()),
       .onStore = markKnown,
       .findsRaces = true,
       .out = &llvm::errs(),
       .warnings = &llvm::errs()});
  requireNumbers(expected);
  if (done.iterationsRun < done.iterations)
    return llvm::formatv("{0} of {1} parallel iterations", done.iterationsRun,
                         done.iterations);
  // What the interpreter did not write must be left alone too.
  for (Array &array : expected.arrays)
    array.isKnown.assign(array.isKnown.size(), true);
  return llvm::formatv("all {0} parallel iterations{1}", done.iterations,
                       expected.note);
}

void Expectation::loadFile(StringRef output, StringRef path) {
  Array &array = expected.getOutput(output);
  array.loadFile(path);
  array.isKnown.assign(array.bytes.size(), true);
}

/// Zero for an element that is not finite.
static double getMagnitude(const Array &array, int64_t index) {
  double value = array.getReal(index);
  return std::isfinite(value) ? std::abs(value) : 0;
}

double Expectation::check() const {
  // The terms of a gradient cancel, so a small row may hold the rounding of
  // large ones.
  bool isGradient = expected.description.launches.size() > 1;
  // Results differ by how the narrowest type rounds, relative to the size of a
  // row.
  double rounding = expected.getRounding();
  double worst = 0;
  for (auto [want, got] : llvm::zip(expected.arrays, actual.arrays)) {
    if (want.isKnown.empty())
      continue;
    double tolerance =
        isGradient ? 2 * rounding : rounding / (want.type == ATTN_F32 ? 4 : 1);
    double leastSize = 0, rowSize = 0;
    for (int64_t i = 0; i < want.count && isGradient; ++i)
      leastSize += 4 * getMagnitude(want, i) / static_cast<double>(want.count);
    int64_t cols = want.shape[want.rank - 1], row = -1;
    for (int64_t i = 0; i < want.count; ++i) {
      if (!isKnown(want, i))
        continue;
      if (std::exchange(row, i / cols) != i / cols) {
        rowSize = leastSize;
        for (int64_t col = 0; col < cols; ++col)
          rowSize = std::max(rowSize, getMagnitude(want, row * cols + col));
      }
      double x = want.getReal(i), y = got.getReal(i);
      if (isFloat(want.type) ? x == y || (std::isnan(x) && std::isnan(y))
                             : readInteger(want.type, want.at(i)) ==
                                   readInteger(got.type, got.at(i)))
        continue;
      worst = std::max(worst, std::abs(x - y));
      if (isFloat(want.type) && std::isfinite(x) &&
          std::abs(x - y) <= tolerance * (std::abs(x) + rowSize) + 1e-6)
        continue;
      fail("check failed: ", formatPosition(want, i), " is ", y,
           " but should be ", x);
    }
  }
  return worst;
}
