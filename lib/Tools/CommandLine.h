//===- CommandLine.h - What attn-translate and attn-run share ---*- C++ -*-===//

#ifndef ATTN_LIB_TOOLS_COMMANDLINE_H
#define ATTN_LIB_TOOLS_COMMANDLINE_H

#include "attn/Runtime/Element.h"
#include "attn/Target/Compiler.h"
#include "llvm/Support/CommandLine.h"

namespace mlir::attn::tools {

namespace cl = llvm::cl;

/// Hides LLVM's own options, so it must come before a tool declares any.
void prepareCommandLine();

struct SourceOptions {
  CompileRequest getRequest(Stage stage) const;

  cl::opt<std::string> file{cl::Positional, cl::Required, cl::desc("FILE")};
  cl::list<std::string> defines{"D", cl::Prefix, cl::value_desc("NAME=VALUE"),
                                cl::desc("Set a compile-time parameter")};
  cl::opt<std::string> kernel{"kernel", cl::value_desc("NAME"),
                              cl::desc("Pick one of several kernels")};
  cl::opt<std::string> arch{
      "arch", cl::value_desc("CHIP"),
      cl::desc("Compile for sm_80, sm_86, sm_89, sm_90a or sm_120 (default: "
               "ATTN_ARCH, the first GPU's, or sm_90a)")};
  cl::list<std::string> schedule{"schedule", cl::value_desc("NAME=VALUE,..."),
                                 cl::desc("Override schedule options")};
  cl::opt<std::string> tuning{
      "tuning", cl::value_desc("FILE"),
      cl::desc("Use the schedule that attn-run --tune saved")};
  cl::list<std::string> gradients{
      "grad", cl::ValueOptional, cl::CommaSeparated,
      cl::value_desc("INPUT,..."),
      cl::desc("Take the backward pass, for these inputs or for all floats")};
  cl::list<std::string> given{
      "grad-of", cl::CommaSeparated, cl::value_desc("OUTPUT,..."),
      cl::desc("With --grad: only these outputs have gradients")};
  cl::opt<bool> isDeterministic{
      "deterministic",
      cl::desc("With --grad: the same inputs give the same bits")};
  cl::opt<unsigned> workspace{
      "workspace-mib", cl::init(GradientOptions().workspaceBytes >> 20),
      cl::desc("With --grad: the most MiB for tiles that are kept in place of "
               "computed twice (default: 512)")};
};

template <typename T>
T unwrap(llvm::Expected<T> value) {
  if (!value)
    attnrt::fail(toString(value.takeError()));
  return std::move(*value);
}

/// Splits NAME=VALUE.
std::pair<StringRef, StringRef> splitAssignment(StringRef text, StringRef flag);

/// Prints the diagnostics, and throws an error with no message if there was one
/// among them.
CompileResult compileOrFail(const CompileRequest &request);

/// Writes the whole file or leaves it as it was. Refuses to replace `input`.
void writeFile(StringRef path, StringRef input, StringRef contents);

/// Runs `body`, prints what it throws, and gives the exit status.
int runTool(function_ref<void()> body);

} // namespace mlir::attn::tools

#endif // ATTN_LIB_TOOLS_COMMANDLINE_H
