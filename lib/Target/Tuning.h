//===- Tuning.h - Reads tuning files ----------------------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_TUNING_H
#define ATTN_LIB_TARGET_TUNING_H

#include "llvm/Support/Error.h"

#include <map>

namespace mlir::attn {

/// docs/formats.md defines the file.
struct Tuning {
  /// `files` may have its contents.
  static llvm::Expected<Tuning>
  read(llvm::StringRef path, const std::map<std::string, std::string> &files);

  std::string kernel, schedule;
};

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_TUNING_H
