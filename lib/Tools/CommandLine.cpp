//===- CommandLine.cpp - What attn-translate and attn-run share -----------===//

#include "CommandLine.h"

#include "attn/Runtime/Kernel.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Process.h"

#include <filesystem>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::tools;

void tools::prepareCommandLine() {
  cl::HideUnrelatedOptions(/*Categories=*/{});
  cl::SetVersionPrinter(
      [](raw_ostream &out) { out << "attn " ATTN_VERSION "\n"; });
}

std::pair<StringRef, StringRef> tools::splitAssignment(StringRef text,
                                                       StringRef flag) {
  auto [name, value] = text.split('=');
  if (name.trim().empty() || value.trim().empty())
    attnrt::fail(flag.str(), " takes NAME=VALUE, not '", text.str(), "'");
  return {name.trim(), value.trim()};
}

static std::string getDefaultArch() {
  std::string arch = llvm::sys::Process::GetEnv("ATTN_ARCH").value_or("");
  try {
    if (!arch.empty())
      attnrt::Target::parse(arch);
  } catch (const std::exception &error) {
    attnrt::fail("ATTN_ARCH: ", error.what());
  }
  return arch;
}

CompileRequest SourceOptions::getRequest(Stage stage) const {
  CompileRequest request{.path = file,
                         .kernel = kernel,
                         .schedule = llvm::join(schedule, ","),
                         .tuning = tuning,
                         .arch =
                             arch.empty() ? getDefaultArch() : arch.getValue(),
                         .stage = stage};
  if (!gradients.empty()) {
    request.gradient = {{gradients.begin(), gradients.end()},
                        {given.begin(), given.end()},
                        Part::Whole,
                        isDeterministic};
    request.gradient->workspaceBytes = int64_t{workspace} << 20;
    llvm::erase(request.gradient->inputs, "");
  } else if (isDeterministic || !given.empty() ||
             workspace.getNumOccurrences()) {
    attnrt::fail("--deterministic, --grad-of and --workspace-mib need --grad, "
                 "on a source file");
  }
  for (StringRef define : defines) {
    auto [name, value] = splitAssignment(define, "-D");
    request.defines[name.str()] = value;
  }
  return request;
}

CompileResult tools::compileOrFail(const CompileRequest &request) {
  CompileResult result = compile(request);
  llvm::errs() << result.diagnostics;
  if (!result.succeeded)
    attnrt::fail("");
  return result;
}

/// Where a chain of symbolic links ends, whether or not a file is there.
static std::string followLinks(StringRef given) {
  constexpr int kMaxLinks = 40;
  std::filesystem::path path = given.str();
  std::error_code error;
  for (int links = 0; std::filesystem::is_symlink(path, error); ++links) {
    if (links == kMaxLinks)
      attnrt::fail("cannot write ", given.str(),
                   ": its symbolic links go round in a circle");
    path = path.parent_path() / std::filesystem::read_symlink(path, error);
  }
  return path;
}

void tools::writeFile(StringRef path, StringRef input, StringRef contents) {
  namespace fs = llvm::sys::fs;
  if (fs::equivalent(path, input))
    attnrt::fail("will not overwrite the input ", input.str());
  // A device or a pipe cannot be replaced, so it is written in place.
  bool isInPlace =
      path == "-" || (fs::exists(path) && !fs::is_regular_file(path));
  std::string file = isInPlace ? path.str() : followLinks(path);
  SmallString<128> temporary(file);
  if (!isInPlace)
    fs::createUniquePath(file + ".%%%%%%", temporary, /*MakeAbsolute=*/false);
  std::error_code error;
  llvm::raw_fd_ostream stream(temporary, error);
  if (!error) {
    stream << contents;
    stream.flush();
    error = stream.error();
    stream.clear_error();
  }
  if (!error && !isInPlace)
    error = fs::rename(temporary, file);
  if (error && !isInPlace)
    std::ignore = fs::remove(temporary);
  if (error)
    attnrt::fail("cannot write ", path.str(), ": ", error.message());
}

int tools::runTool(function_ref<void()> body) {
  int status = attnrt::guard(body);
  if (status != 0 && *attn_last_error())
    llvm::errs() << "error: " << attn_last_error() << "\n";
  return status;
}
