//===- Describe.h - What the runtime must know of a program -----*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_ANALYSIS_DESCRIBE_H
#define ATTN_DIALECT_ATTN_ANALYSIS_DESCRIBE_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

constexpr StringLiteral kDescriptionSymbol = "attn_description";

/// An argument is one of the kernel's own.
struct TensorMapRecipe {
  bool operator==(const TensorMapRecipe &) const = default;

  unsigned argument;
  unsigned rowAxis;
  int64_t boxRows;
  bool adds;
};

struct RoleRecipe {
  StringRef kind;
  unsigned firstWarp, warps;
};

struct LaunchRecipe {
  int threads = 0, residents = 1;
  int64_t sharedBytes = 0;
  SmallVector<TensorMapRecipe> maps;
  /// The arguments without a map whose rows must be aligned as for one.
  llvm::SetVector<unsigned> aligned;
  SmallVector<RoleRecipe> roles;
  /// The argument through which a split loop merges.
  std::optional<unsigned> parts;
};

/// The name of the kernel's function, which no name in PTX can clash with.
std::string getEntryName(KernelOp kernel);

/// The name under which the runtime evaluates `op`.
std::string getRuleName(Operation *op);

/// Whether neither kernel writes a tensor that the other uses.
bool areIndependent(KernelOp first, KernelOp second);

/// Whether an argument of this name serves only to merge a split loop.
bool holdsParts(StringRef name);

/// The JSON that docs/formats.md defines, for a module of one kernel or one
/// program. With no `launches` it has the signature alone, and otherwise there
/// is one for each kernel.
FailureOr<std::string> describe(ModuleOp module,
                                ArrayRef<LaunchRecipe> launches = {});

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_ANALYSIS_DESCRIBE_H
