//===- Description.h - Writes a kernel's launch description -----*- C++ -*-===//

#ifndef ATTN_TARGET_DESCRIPTION_H
#define ATTN_TARGET_DESCRIPTION_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

constexpr StringLiteral kDescriptionSymbol = "attn_description";
/// A module attribute with the kernel's first IR, which goes into the cubin for
/// `attn-run --check`.
constexpr StringLiteral kProgramAttribute = "attn.program";

struct TensorMapRecipe {
  bool operator==(const TensorMapRecipe &) const = default;

  unsigned argument;
  unsigned rowAxis;
  int64_t boxRows;
};

struct LaunchRecipe {
  int threads = 0;
  int64_t sharedBytes = 0;
  SmallVector<TensorMapRecipe> maps;
};

/// The name of the kernel's function, which no name in PTX can clash with.
std::string getEntryName(KernelOp kernel);

/// The JSON that docs/formats.md defines. Without `launch`, it has the
/// signature alone.
FailureOr<std::string> describeKernel(KernelOp kernel,
                                      const LaunchRecipe *launch);

} // namespace mlir::attn

#endif // ATTN_TARGET_DESCRIPTION_H
