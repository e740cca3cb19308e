//===- Messages.h - Errors, warnings and remarks, in order ------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_MESSAGES_H
#define ATTN_LIB_TARGET_MESSAGES_H

#include "attn/Dialect/Attn/IR/Remarks.h"
#include "llvm/Support/SourceMgr.h"

namespace mlir::attn {

/// Passes copy code, and a gradient has several kernels, so one cause is
/// reported many times. This gives each once, the gravest first.
class Messages {
public:
  /// Runs `body`, and keeps what it reports.
  LogicalResult capture(MLIRContext &context,
                        function_ref<LogicalResult()> body);
  void append(const Messages &later);
  /// With their source lines. Remarks that cost less than `least` are left out.
  std::string print(llvm::SourceMgr &sources, MLIRContext &context,
                    Cost least) const;

private:
  struct Message {
    DiagnosticSeverity severity;
    Cost cost;
    Location loc;
    std::string text;
    SmallVector<std::pair<Location, std::string>> notes;
  };

  std::vector<Message> messages;
};

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_MESSAGES_H
