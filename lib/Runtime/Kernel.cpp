//===- Kernel.cpp - Loads a cubin -----------------------------------------===//

#include "attn/Runtime/Kernel.h"

using namespace attnrt;

const Kernel::Loaded &Kernel::load(int device, unsigned long long contextId) {
  constexpr int kMaxDynamicSharedBytes = 8;
  std::scoped_lock lock(mutex);
  if (auto found = loaded.find(contextId); found != loaded.end())
    return found->second;

  const Driver &driver = Driver::get();
  DeviceInfo info(device);
  if (info.chip != description.chip)
    fail("this kernel is for ", description.chip->name, ", but GPU ", device,
         " is a ", info.name, ", which is ", info.chip->name);
  // The parts of a split loop have room for the chip's most SMs.
  Loaded fresh{.blocks =
                   std::min<uint32_t>(info.multiprocessors, info.chip->maxSms)};
  RelaxedCapture relaxed;
  if (!library)
    driver.loadLibrary(&library, cubin.data(), nullptr, nullptr, 0, nullptr,
                       nullptr, 0);
  Handle module = nullptr;
  driver.getModule(&module, library);
  for (const Description::Launch &launch : description.launches) {
    Handle &function = fresh.functions.emplace_back();
    driver.getFunction(&function, module, launch.entry.c_str());
    driver.setFunctionAttribute(function, kMaxDynamicSharedBytes,
                                launch.sharedBytes);
  }
  return loaded[contextId] = fresh;
}

Kernel::~Kernel() {
  // The driver may be shutting down, and then there is nothing left to unload.
  if (library)
    guard([&] {
      RelaxedCapture relaxed;
      Driver::get().unloadLibrary(library);
    });
}
