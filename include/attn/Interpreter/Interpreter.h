//===- Interpreter.h - Runs sequential IR on the CPU ------------*- C++ -*-===//

#ifndef ATTN_INTERPRETER_INTERPRETER_H
#define ATTN_INTERPRETER_INTERPRETER_H

#include "attn/Runtime/Description.h"
#include "llvm/Support/Error.h"

#include <functional>

namespace mlir::attn {

struct InterpreterOptions {
  /// Runs about this share of the parallel iterations, spread evenly, with the
  /// first and the last.
  double share = 1;
  /// Told the address of each element that is stored.
  std::function<void(const void *)> onStore;
  /// Takes what `print` prints, and warnings.
  llvm::raw_ostream *out = nullptr, *warnings = nullptr;
};

struct InterpreterStatistics {
  int64_t iterationsRun = 0, iterations = 0;
};

/// Runs the program in `call`'s description, on tensors in host memory. `call`
/// must be complete.
llvm::Expected<InterpreterStatistics>
interpret(attnrt::Call &call, const InterpreterOptions &options);

/// Twice the products that the program's dots make at positions that exist and
/// are not masked.
llvm::Expected<double> countFlops(attnrt::Call &call);

} // namespace mlir::attn

#endif // ATTN_INTERPRETER_INTERPRETER_H
