//===- Compiler.h - From a file to any stage --------------------*- C++ -*-===//

#ifndef ATTN_TARGET_COMPILER_H
#define ATTN_TARGET_COMPILER_H

#include "attn/Gradient/Options.h"
#include "mlir/Support/LLVM.h"
#include "llvm/Support/Error.h"

#include <atomic>
#include <map>

namespace mlir::attn {

constexpr int kTuningVersion = 1;

/// python/attn/_core/native.py has the same numbers.
enum class Stage : uint8_t {
  Signature,
  Description,
  Mlir,
  Nvvm,
  Llvm,
  Ptx,
  Cubin,
  Sass,
  Explanation
};

struct CompileRequest {
  /// From the JSON that the Python package writes. Throws if that is wrong.
  static CompileRequest parse(StringRef text);

  /// A name that ends in .mlir means IR from any stage. Anything else is .attn
  /// source.
  std::string path;
  /// The contents, if they are not to be read from `path`.
  std::optional<std::string> text;
  /// The same for imports and the tuning file, by path.
  std::map<std::string, std::string> files;
  std::string kernel;
  std::map<std::string, std::string> defines;
  /// Options that override the default schedule.
  std::string schedule;
  /// A file that `attn-run --tune` wrote. `schedule` overrides it.
  std::string tuning;
  /// The chip whose code to generate, and the GPU that will run it. Each is by
  /// default the other, or else what the IR names.
  std::string arch, device;
  /// Asks for the program that computes gradients.
  std::optional<GradientOptions> gradient;
  Stage stage = Stage::Cubin;
  bool allowSpills = false, listsAlternatives = false;
  /// Whether to tell a terminal that the compilation takes long.
  bool saysIfSlow = true;
  /// Another thread may set this to end the compilation early.
  const std::atomic<bool> *isCancelled = nullptr;
};

struct CompileResult {
  bool succeeded = false;
  std::string output;
  /// Errors, warnings and remarks, with their source lines.
  std::string diagnostics;
  /// From Stage::Nvvm on, this includes the launch.
  std::string description;
  /// Every option of the schedule that was used.
  std::string schedule;
  /// The other schedules that a kernel could have.
  struct Alternatives {
    /// Its function in the cubin, and the prefix of its options.
    std::string entry, prefix;
    std::vector<std::string> schedules;
  };
  /// For each kernel that is worth tuning.
  std::vector<Alternatives> alternatives;
  /// For Stage::Signature, the contents of the source's imports, by path.
  std::map<std::string, std::string> imports;
};

/// Safe to call from several threads at once.
CompileResult compile(const CompileRequest &request);

/// Of schedule options for a gradient, those that its forward pass gets.
std::string getForwardOptions(StringRef options);

/// The contents of a regular file of at most `limit` bytes.
llvm::Expected<std::string> readFile(StringRef path, uint64_t limit);

} // namespace mlir::attn

#endif // ATTN_TARGET_COMPILER_H
