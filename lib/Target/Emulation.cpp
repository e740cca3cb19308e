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
  uint64_t counters = 0;
  attnrt::Parameters parameters(call, zeros, &counters);
  std::vector<attnemu::Region> regions{
      {{"an empty tensor", ATTN_I64, 1, zeros, {2}, {1}}, false},
      {{"the tile counters", ATTN_I64, 1, &counters, {1}, {1}}, true}};
  for (auto [parameter, argument] :
       llvm::zip(call.description.parameters, call.given))
    if (!parameter.shape.empty() && attnrt::countElements(*argument) > 0)
      regions.push_back({*argument, parameter.isOutput});
  std::string problem;
  reinterpret_cast<decltype(&attnEmulate)>(entry)({llvmIr, call.description,
                                                   parameters, regions,
                                                   blocks ? blocks : 2, seed},
                                                  problem);
  if (problem.empty() && counters != 0)
    problem = "the kernel did not reset its tile counters";
  if (!problem.empty())
    attnrt::fail(problem);
}
