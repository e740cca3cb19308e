//===- Source.cpp - Fuzzes the .attn frontend -----------------------------===//

#include "attn/Frontend/Frontend.h"

using namespace mlir;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  // Only the IR verifier speaks of an "op", and the frontend should leave it
  // nothing to find.
  ScopedDiagnosticHandler handler(&context, [](Diagnostic &diagnostic) {
    std::string message = diagnostic.str();
    if (StringRef(message).starts_with("'a") &&
        StringRef(message).contains("' op ") &&
        !StringRef(message).contains("is not defined"))
      llvm::report_fatal_error(StringRef(message));
  });
  llvm::SourceMgr sources;
  StringRef text(reinterpret_cast<const char *>(data), size);
  sources.AddNewSourceBuffer(
      llvm::MemoryBuffer::getMemBufferCopy(text, "corpus/source/input.attn"),
      SMLoc());
  attn::translateSource(sources, context, {});
  return 0;
}
