//===- Translate.cpp - attn-translate, which compiles to any stage --------===//

#include "CommandLine.h"
#include "Workload.h"
#include "attn/Tools/Tools.h"

#include "llvm/Support/Process.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::tools;

int attnTranslateMain(int argc, char **argv) {
  prepareCommandLine();
  SourceOptions source;
  cl::opt<Stage> emit(
      "emit",
      cl::desc("What to write (default: a cubin if -o names one, else mlir)"),
      cl::values(clEnumValN(Stage::Mlir, "mlir", "The attn dialect"),
                 clEnumValN(Stage::Nvvm, "nvvm", "The LLVM and NVVM dialects"),
                 clEnumValN(Stage::Llvm, "llvm", "Optimised LLVM IR"),
                 clEnumValN(Stage::Ptx, "ptx", "PTX"),
                 clEnumValN(Stage::Cubin, "cubin",
                            "A cubin with its launch description"),
                 clEnumValN(Stage::Sass, "sass",
                            "Machine code, if nvdisasm is installed")));
  cl::opt<bool> explain("explain",
                        cl::desc("Say what the compiler did, by source line"));
  cl::opt<std::string> output("o", cl::init("-"), cl::value_desc("FILE"),
                              cl::desc("Where to write it"));
  cl::ParseCommandLineOptions(
      argc, argv,
      "Compiles .attn source, or .mlir from any stage, for NVIDIA GPUs\n");

  return runTool([&] {
    CompileRequest request = source.getRequest(Stage::Explanation);
    // A cubin for a chip that the flag names may run on another machine.
    if (source.arch.empty())
      request.device = findDevice();
    if (explain)
      llvm::outs() << compileOrFail(request).output;
    if (explain && !emit.getNumOccurrences() && !output.getNumOccurrences())
      return;
    request.stage = emit.getNumOccurrences()                ? emit
                    : StringRef(output).ends_with(".cubin") ? Stage::Cubin
                                                            : Stage::Mlir;
    if (request.stage == Stage::Cubin && output == "-" &&
        llvm::sys::Process::StandardOutIsDisplayed())
      attnrt::fail("a cubin is binary; name a file for it with -o");
    CompileResult result = compileOrFail(request);
    writeFile(output, source.file, result.output);
  });
}
