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

} // namespace mlir::attn

#endif // ATTN_INTERPRETER_INTERPRETER_H
