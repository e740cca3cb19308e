//===- Workload.h - The tensors that attn-run works on ----------*- C++ -*-===//

#ifndef ATTN_LIB_TOOLS_WORKLOAD_H
#define ATTN_LIB_TOOLS_WORKLOAD_H

#include "CommandLine.h"
#include "attn/Interpreter/Interpreter.h"
#include "attn/Runtime/Kernel.h"

#include <deque>

namespace mlir::attn::tools {

/// A tensor or a scalar in host memory, with its elements counted in row-major
/// order.
struct Array : attn_argument {
  /// Every byte starts as 0xFF, which is a NaN in each float type.
  Array(const attn_argument &layout, bool isOutput);
  Array(const Array &other) : Array(other, other.isOutput) {
    llvm::copy(other.bytes, bytes.begin());
    initial = other.initial;
  }

  char *at(int64_t index) const;
  double getReal(int64_t i) const { return attnrt::readReal(type, at(i)); }
  void setReal(int64_t index, double value);
  /// Throws if the value does not fit.
  void setInteger(int64_t index, int64_t value);
  void loadFile(StringRef path);
  void saveFile(StringRef path, StringRef input) const;

  const bool isOutput;
  const int64_t count = attnrt::countElements(*this);
  std::vector<char> bytes;
  /// What an output that the kernel updates holds before each run.
  std::vector<char> initial;
  /// For an expected output, whether the element at each offset is known.
  std::vector<bool> isKnown;
};

/// One array for each argument that is given.
struct Workload {
  /// Throws if the arguments are not valid.
  Workload(const attnrt::Description &description, ArrayRef<std::string> sizes,
           ArrayRef<std::string> arguments, uint64_t seed);
  /// With the inputs of `model`, in this program's types, and cut off where
  /// `sizes` are smaller than its own.
  Workload(const attnrt::Description &description, ArrayRef<std::string> sizes,
           const Workload &model);

  /// A call with all the arrays, which is not completed yet.
  attnrt::Call bind() const;
  InterpreterStatistics interpret(const InterpreterOptions &options);
  /// Null if there is none of that name.
  Array *find(StringRef name);
  /// Each size that can be set, as `--shape` takes it.
  std::vector<std::string> listSizes() const;
  Array &getOutput(StringRef name);
  /// How the narrowest type of float among the tensors rounds.
  double getRounding() const;
  /// The size of all tensors, which is the least that a kernel can move.
  double countBytes() const;
  /// Zero if the outputs are empty, or if it cannot count them.
  double countFlops(bool warns = false) const;

  const attnrt::Description &description;
  std::deque<Array> arrays;
  /// Says how it differs from the one that was asked for.
  std::string note;

private:
  /// Makes the tensors, for a call that has the scalars. `fill` gets each
  /// input.
  void addTensors(attnrt::Call call, ArrayRef<std::string> sizes,
                  function_ref<void(Array &)> fill);
};

/// Kernels that build on each other cannot be interpreted in part. Gives such a
/// program shorter lengths, if it needs them and allows them.
std::optional<Workload> shrinkForChecking(const Workload &workload);

/// What the outputs of a workload should hold, where that is known.
class Expectation {
public:
  explicit Expectation(const Workload &actual)
      : actual(actual), expected(actual) {}

  /// Interprets as many parallel iterations as take a few seconds, and says how
  /// many. Throws if their results could show no fault.
  std::string interpret();
  void loadFile(StringRef output, StringRef path);
  /// Throws at the first difference beyond rounding, and otherwise gives the
  /// largest.
  double check() const;

private:
  const Workload &actual;
  Workload expected;
};

/// Throws unless the results in `gradients`, of the program that `request`
/// makes, are the slopes of its kernel. Names the inputs that it could check.
std::string checkByDifferences(const CompileRequest &request,
                               Workload &gradients);

struct Timing {
  double medianMs = 0;
  /// The range of the middle half of the launches, over the median.
  double spread = 0;
};

/// A copy of a workload on the first GPU.
class DeviceWorkload {
public:
  explicit DeviceWorkload(Workload &host);

  /// Launches on freshly poisoned outputs, and copies them to the host.
  void run(attnrt::Kernel &kernel);
  /// Flushes L2 before each launch. Of a gradient, only the backward pass
  /// counts.
  Timing time(attnrt::Kernel &kernel, unsigned launches);

  attnrt::DeviceInfo device{0};

private:
  void *allocate(size_t bytes);
  /// The arguments, with a workspace if the kernel needs one.
  std::vector<attn_argument> getArguments(attnrt::Kernel &kernel);

  Workload &host;
  attnrt::ContextGuard context{0};
  std::vector<std::shared_ptr<void>> buffers;
  std::vector<attn_argument> arguments;
  void *flushBuffer = nullptr;
  std::span<float> workspace;
};

/// Times the schedules that fit each kernel, checks them on `checked`,
/// and writes the best to `path`. With `isWatched`, its progress bar moves.
void tune(const CompileRequest &request, Workload &workload, Workload &checked,
          StringRef path, bool isWatched);

/// The first GPU's target, or nothing if it cannot be used. This process can
/// still fork afterwards, since another one opens the driver.
std::string findDevice();

} // namespace mlir::attn::tools

#endif // ATTN_LIB_TOOLS_WORKLOAD_H
