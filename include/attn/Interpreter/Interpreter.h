//===- Interpreter.h - Runs sequential IR on the CPU ------------*- C++ -*-===//

#ifndef ATTN_INTERPRETER_INTERPRETER_H
#define ATTN_INTERPRETER_INTERPRETER_H

#include "attn/Runtime/Description.h"
#include "llvm/Support/raw_ostream.h"

#include <atomic>
#include <functional>

namespace mlir::attn {

struct InterpreterOptions {
  /// Runs about this share of the parallel iterations, spread evenly, with the
  /// first and the last. It runs all of them where kernels or iterations build
  /// on each other.
  double share = 1;
  /// Begins so far through the outermost parallel loop, from 0 to 1, and wraps.
  double start = 0;
  /// Told the address of each element that is stored.
  std::function<void(const void *)> onStore;
  /// Makes it an error for two parallel iterations to store different values to
  /// one place.
  bool findsRaces = false;
  /// Another thread may set this to end the run with an exception.
  const std::atomic<bool> *isCancelled = nullptr;
  /// Takes what `print` prints, and warnings.
  llvm::raw_ostream *out = nullptr, *warnings = nullptr;
};

struct InterpreterStatistics {
  int64_t iterationsRun = 0, iterations = 0;
};

/// Runs the program in `call`'s description, on tensors in host memory. `call`
/// must be complete. Like the runtime, these throw what goes wrong.
InterpreterStatistics interpret(attnrt::Call &call,
                                const InterpreterOptions &options);

/// Twice the products that the program's dots make at positions that exist and
/// are not masked.
double countFlops(attnrt::Call &call);

/// A block of rows and columns that a loop does not skip.
struct MappedBlock {
  /// The loop's file and line.
  std::string loop;
  int64_t top, bottom, left, right;
  /// Whether it runs without its mask.
  bool isWhole;
};

/// The blocks for the first value of each parallel index that moves no range,
/// such as the first head of the first sequence.
std::vector<MappedBlock> mapBlocks(attnrt::Call &call,
                                   const InterpreterOptions &options);

/// Runs the program until it stores a NaN to an output, and says at which line
/// and how that NaN arose. Gives nothing if it stores none.
std::string findNan(attnrt::Call &call, const InterpreterOptions &options);

} // namespace mlir::attn

#endif // ATTN_INTERPRETER_INTERPRETER_H
