//===- Frontend.h - From .attn source to the attn dialect -------*- C++ -*-===//

#ifndef ATTN_FRONTEND_FRONTEND_H
#define ATTN_FRONTEND_FRONTEND_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include "llvm/Support/SourceMgr.h"

#include <map>

namespace mlir::attn {

constexpr size_t kMaxSourceBytes = size_t{256} * 1024;

struct FrontendOptions {
  /// Which kernel to take, if the file has several.
  std::string kernel;
  /// Values of compile-time parameters, as source text. An optional input's
  /// name says that it is given.
  std::map<std::string, std::string> defines;
  /// By path, the contents of imports that are not to be read from there.
  std::map<std::string, std::string> files;
};

/// Translates the main buffer of `sources` to the open form. Imported files are
/// added to it. Reports the first error to the context and returns null.
OwningOpRef<ModuleOp> translateSource(llvm::SourceMgr &sources,
                                      MLIRContext &context,
                                      const FrontendOptions &options);

/// A kernel's signature as written, from which its parameters can be inferred.
struct SourceSignature {
  std::vector<std::string> parameters;
  /// For each input: its name, its type, then its extents. What is not a plain
  /// name is empty.
  std::vector<std::vector<std::string>> inputs;
  /// The inputs whose default is None.
  std::vector<std::string> optional;
  std::vector<std::string> outputs;
  /// As the source spells it.
  std::string text;
};

std::optional<SourceSignature> readSignature(llvm::SourceMgr &sources,
                                             MLIRContext &context,
                                             const FrontendOptions &options);

} // namespace mlir::attn

#endif // ATTN_FRONTEND_FRONTEND_H
