//===- Emulation.cpp - Runs a kernel on the emulator ----------------------===//

#include "attn/Target/Emulation.h"

#include "attn/Emulator/Emulator.h"
#include "attn/Target/Compiler.h"

#include <dlfcn.h>

using namespace mlir;
using namespace mlir::attn;

llvm::Expected<std::string>
attn::lowerForEmulation(const attnrt::Description &description) {
  CompileResult result = compile({.path = "program.mlir",
                                  .text = description.program,
                                  .stage = Stage::Llvm,
                                  .allowSpills = true});
  if (!result.succeeded)
    return llvm::createStringError(
        "this cubin carries no program that can be emulated\n" +
        result.diagnostics);
  return result.output;
}

void attn::emulate(attnrt::Call &call, const std::string &llvmIr,
                   unsigned blocks, uint64_t seed) {
  void *library = dlopen("libattn-emulator.so", RTLD_NOW | RTLD_LOCAL);
  void *entry = library ? dlsym(library, "attnEmulate") : nullptr;
  if (!entry)
    attnrt::fail(
        "the emulator is part of a build from source, and not of the wheel (",
        dlerror(), ")");

  alignas(16) uint64_t zeros[2] = {};
  // The workspace starts as NaN, unless the caller gave one.
  attn_argument workspace{};
  std::vector<float> floats;
  if (int index = call.description.workspace;
      index >= 0 && !call.given[index]) {
    workspace = call.describe(index);
    floats.assign(attnrt::countElements(workspace), NAN);
    workspace.data = floats.data();
    call.given[index] = &workspace;
  }
  std::vector<uint32_t> counters(attnrt::Parameters::countCounters(call));
  attnrt::Parameters parameters(call, zeros, counters.data());
  std::vector<attnemu::Region> regions{
      {{"an empty tensor", ATTN_I64, 1, zeros, {2}, {1}}, false},
      {{"the counters",
        ATTN_U32,
        1,
        counters.data(),
        {std::ssize(counters)},
        {1}},
       true}};
  for (auto [parameter, argument] :
       llvm::zip(call.description.parameters, call.given))
    if (!parameter.shape.empty() && attnrt::countElements(*argument) > 0)
      regions.push_back({*argument, parameter.isOutput});
  std::string problem;
  reinterpret_cast<decltype(&attnEmulate)>(entry)(
      {llvmIr, call.description, parameters, regions,
       blocks ? std::min<unsigned>(blocks, kMaxWorkers) : 2, seed},
      problem);
  if (problem.empty() &&
      llvm::any_of(counters, [](uint32_t count) { return count != 0; }))
    problem = "the kernel did not reset its counters";
  if (!problem.empty())
    attnrt::fail(problem);
}
