//===- Emulation.cpp - Runs a kernel on the emulator ----------------------===//

#include "attn/Target/Emulation.h"

#include "attn/Emulator/Emulator.h"

#include <dlfcn.h>

using namespace mlir;
using namespace mlir::attn;

llvm::Expected<CompileResult>
attn::lowerForEmulation(const attnrt::Description &description) {
  CompileResult result = compile({.path = "program.mlir",
                                  .text = description.program,
                                  .stage = Stage::Llvm,
                                  .allowSpills = true});
  if (!result.succeeded)
    return llvm::createStringError(
        "this cubin carries no program that can be emulated\n" +
        result.diagnostics);
  return result;
}

/// What one launch may touch.
static std::vector<attnemu::Region>
listRegions(const attnrt::Call &call,
            const attnrt::Description::Launch &launch) {
  std::vector<attnemu::Region> regions;
  for (int index : launch.parameters)
    if (const attnrt::Description::Parameter &parameter =
            call.description.parameters[index];
        !parameter.shape.empty() &&
        attnrt::countElements(*call.given[index]) > 0)
      regions.push_back({*call.given[index], parameter.isOutput});
  return regions;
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
  call.placeTemporaries(/*onHost=*/true);
  std::vector<uint32_t> counters(attnrt::Parameters::countCounters(call));
  std::vector<attnrt::Parameters> parameters;
  parameters.reserve(call.description.launches.size());
  for (const attnrt::Description::Launch &launch : call.description.launches)
    parameters.emplace_back(call, launch, zeros, counters.data());
  llvm::for_each(call.listZeroed(), std::mem_fn(&attnrt::Strip::clear));

  for (auto [index, run] : call.listRuns()) {
    const attnrt::Description::Launch &launch =
        call.description.launches[index];
    attnrt::Parameters &own = parameters[index];
    own.setRun(launch, run);
    std::vector<attnemu::Region> regions = listRegions(call, launch);
    regions.push_back(
        {{"an empty tensor", ATTN_I64, 1, zeros, {2}, {1}}, false});
    regions.push_back({{"the counters",
                        ATTN_U32,
                        1,
                        counters.data(),
                        {std::ssize(counters)},
                        {1}},
                       true,
                       true});
    std::string problem;
    reinterpret_cast<decltype(&attnEmulate)>(entry)(
        {llvmIr, *call.description.chip, launch, own, regions,
         blocks ? std::min<unsigned>(blocks, call.description.chip->maxSms) : 2,
         seed},
        problem);
    if (problem.empty() &&
        llvm::any_of(counters, [](uint32_t count) { return count != 0; }))
      problem = "the kernel did not reset its counters";
    if (!problem.empty())
      attnrt::fail(problem);
  }
}
