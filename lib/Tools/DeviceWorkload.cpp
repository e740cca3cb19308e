//===- DeviceWorkload.cpp - Runs and times a kernel on the GPU ------------===//

#include "Workload.h"

#include <sys/wait.h>
#include <unistd.h>

using namespace mlir;
using namespace mlir::attn::tools;
using namespace attnrt;

/// Several times the L2 cache.
constexpr size_t kFlushBytes = size_t{256} << 20;

std::string mlir::attn::tools::findDevice() {
  pid_t child = fork();
  if (child == 0) {
    int capability = 0;
    guard([&] { capability = DeviceInfo(0).target.capability; });
    _exit(capability);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WEXITSTATUS(status) ? Target{WEXITSTATUS(status)}.getName() : "";
}

void *DeviceWorkload::allocate(size_t bytes) {
  void *buffer = nullptr;
  Driver::get().allocate(&buffer, bytes);
  return buffers.emplace_back(buffer, Driver::get().free.unchecked).get();
}

DeviceWorkload::DeviceWorkload(Workload &host)
    : host(host), arguments(host.bind().arguments) {
  for (auto [array, argument] : llvm::zip(host.arrays, arguments))
    if (argument.rank > 0) {
      argument.data = allocate(array.bytes.size());
      Driver::get().copy(argument.data, array.bytes.data(), array.bytes.size());
    }
}

std::vector<attn_argument> DeviceWorkload::getArguments(Kernel &kernel) {
  std::vector<attn_argument> all = arguments;
  if (kernel.description.workspace < 0)
    return all;
  all.push_back(Call(kernel.description, arguments)
                    .describe(kernel.description.workspace));
  if (auto floats = static_cast<size_t>(countElements(all.back()));
      floats > workspace.size())
    workspace = {static_cast<float *>(allocate(floats * sizeof(float))),
                 floats};
  all.back().data = workspace.data();
  return all;
}

void DeviceWorkload::run(Kernel &kernel) {
  const Driver &driver = Driver::get();
  for (auto [array, argument] : llvm::zip(host.arrays, arguments))
    if (!array.initial.empty())
      driver.copy(argument.data, array.initial.data(), array.initial.size());
    else if (array.isOutput)
      driver.fill(argument.data, 0xFF, array.bytes.size(), nullptr);
  attnrt::Launch(kernel, getArguments(kernel)).run(nullptr, nullptr);
  driver.synchronizeStream(nullptr);
  for (auto [array, argument] : llvm::zip(host.arrays, arguments))
    if (array.isOutput)
      driver.copy(array.bytes.data(), argument.data, array.bytes.size());
}

Timing DeviceWorkload::time(Kernel &kernel, unsigned launches) {
  const Driver &driver = Driver::get();
  if (!flushBuffer)
    flushBuffer = allocate(kFlushBytes);
  std::vector<std::shared_ptr<void>> events;
  auto record = [&] {
    Handle event = nullptr;
    driver.createEvent(&event, 0);
    driver.recordEvent(
        events.emplace_back(event, driver.destroyEvent.unchecked).get(),
        nullptr);
  };
  std::vector<attn_argument> all = getArguments(kernel);
  for (int i = 0; i < 3; ++i)
    attnrt::Launch(kernel, all).run(nullptr, nullptr);
  for (unsigned i = 0; i < launches; ++i) {
    driver.fill(flushBuffer, 0, kFlushBytes, nullptr);
    record();
    attnrt::Launch(kernel, all).run(nullptr, nullptr, /*replays=*/false);
    record();
  }
  driver.synchronizeStream(nullptr);
  std::vector<float> times(launches);
  for (auto [i, time] : llvm::enumerate(times))
    driver.getElapsedTime(&time, events[2 * i].get(), events[2 * i + 1].get());
  llvm::sort(times);
  return {times[launches / 2], (times[3 * launches / 4] - times[launches / 4]) /
                                   times[launches / 2]};
}
