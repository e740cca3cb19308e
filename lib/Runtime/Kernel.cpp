//===- Kernel.cpp - Loads a cubin and launches it -------------------------===//

#include "attn/Runtime/Kernel.h"

#include <algorithm>
#include <utility>

using namespace attnrt;

const Kernel::Loaded &Kernel::load(int device, unsigned long long contextId) {
  constexpr int kMaxDynamicSharedBytes = 8;
  std::scoped_lock lock(mutex);
  if (auto found = loaded.find(contextId); found != loaded.end())
    return found->second;

  const Driver &driver = Driver::get();
  DeviceInfo info(device);
  if (info.target != description.target)
    fail("this kernel was compiled for ", description.target.getName(),
         ", but GPU ", device, " (", info.name, ") is ", info.target.getName(),
         "; compile it again with --arch=", info.target.getName());
  // The parts of a split loop have room for the chip's most SMs.
  Loaded fresh{.blocks = std::min<uint32_t>(info.multiprocessors,
                                            description.chip->maxSms)};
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

/// The GPU that holds all the tensors.
static int findDevice(const Call &call, Handle stream) {
  constexpr int kDeviceOrdinal = 9;
  const attn_argument *first = nullptr;
  int device = -1;
  for (size_t i = 0; i < call.given.size(); ++i) {
    const attn_argument *tensor = call.given[i];
    if (!tensor || tensor->rank == 0 || countElements(*tensor) == 0 ||
        call.description.parameters[i].isTemporary)
      continue;
    int ordinal = -1;
    if (Driver::get().getPointerAttribute.unchecked(&ordinal, kDeviceOrdinal,
                                                    tensor->data) != 0 ||
        ordinal < 0) {
      // What a graph allocates has no memory behind it until the graph runs.
      if (stream && getCapturingGraph(stream))
        continue;
      fail("'", tensor->name, "' is not in GPU memory");
    }
    if (first && ordinal != device)
      fail("'", tensor->name, "' is on GPU ", ordinal, ", but '", first->name,
           "' is on GPU ", device);
    first = tensor;
    device = ordinal;
  }
  if (!first)
    Driver::get().getContextDevice(&device);
  return device;
}

/// Replaces the fields by the driver's encoding of them.
static void encode(TensorMapFields &map) {
  constexpr int kNoInterleave = 0, kSwizzle128 = 3, kPromote128 = 2,
                kFillZeros = 0, kFloat32 = 7;
  constexpr uint32_t kDense[] = {1, 1, 1, 1, 1};
  const TensorMapFields fields = map;
  // Copies only move bits, so unsigned types of 1, 2 and 4 bytes serve for all.
  int type =
      fields.holdsFloats ? kFloat32 : std::countr_zero(fields.elementBytes);
  Driver::get().encodeTensorMap(
      &map, type, fields.rank, std::bit_cast<void *>(fields.address),
      fields.extents, fields.strides, fields.box, kDense, kNoInterleave,
      kSwizzle128, kPromote128, kFillZeros);
}

Launch::Launch(Kernel &kernel, std::span<const attn_argument> arguments)
    : kernel(kernel), call(kernel.description, arguments),
      hasWork(call.complete()) {
  if (hasWork && !kernel.isCompiled())
    fail("'", kernel.description.name, "' was not compiled for the GPU");
  if (hasWork)
    call.placeTemporaries();
}

void Launch::move(void *const *addresses) {
  for (size_t i = 0; addresses && i < call.arguments.size(); ++i)
    if (call.arguments[i].rank > 0 &&
        std::exchange(call.arguments[i].data, addresses[i]) != addresses[i])
      isMoved = true;
  if (!isMoved)
    return;
  call.complete();
  call.placeTemporaries();
  device = -1;
  zeros = nullptr;
  isMoved = false;
}

void Launch::run(void *const *addresses, Handle stream, bool replays) {
  if (!hasWork)
    return;
  std::scoped_lock lock(mutex);
  move(addresses);
  const Driver &driver = Driver::get();
  if (device < 0)
    device = findDevice(call, stream);
  ContextGuard current(device);
  unsigned long long contextId = 0;
  driver.getContextId(current.context, &contextId);
  const Kernel::Loaded &code = kernel.load(device, contextId);
  // Two launches that run side by side need counters of their own.
  size_t counters = (Parameters::countCounters(call) + 1) / 2 * 2;
  CounterLoan loan(contextId, stream, 2 * counters);

  // Whatever can be wrong with the arguments is found before anything is
  // written.
  if (zeros != loan.zeros) {
    zeros = nullptr;
    runs = call.listRuns();
    parameters.clear();
    parameters.resize(kernel.description.launches.size());
    for (auto [i, run] : runs)
      if (run == 0) {
        parameters[i].emplace(call, kernel.description.launches[i], loan.zeros,
                              nullptr);
        std::ranges::for_each(parameters[i]->maps, encode);
      }
    zeroed = call.listZeroed();
    zeros = loan.zeros;
  }
  for (auto [data, bytes, rows, pitch] : zeroed)
    rows == 1 ? driver.fill(data, 0, bytes, stream)
              : driver.fillRows(data, pitch, 0, bytes, rows, stream);
  uint32_t limit = kernel.blockLimit;
  int last = -1;
  for (auto [i, run] : runs) {
    const Description::Launch &launch = kernel.description.launches[i];
    if (launch.isReplay && !replays)
      continue;
    parameters[i]->words.back() =
        reinterpret_cast<uintptr_t>(loan.counters.data()) +
        (launch.beside ? 4 * counters : 0);
    bool startsEarly =
        launch.mayStartEarly &&
        (!launch.beside || std::ranges::count(*launch.beside, last) > 0);
    last = static_cast<int>(i);
    parameters[i]->setRun(launch, run);
    constexpr LaunchAttribute kProgrammaticSerialization{6, {1}};
    uint32_t blocks = code.blocks * launch.residents;
    LaunchConfig config{{limit ? std::min(limit, blocks) : blocks, 1, 1},
                        {static_cast<unsigned>(launch.threads), 1, 1},
                        static_cast<unsigned>(launch.sharedBytes),
                        stream,
                        &kProgrammaticSerialization,
                        startsEarly};
    driver.launch(&config, code.functions[i], parameters[i]->pointers.data(),
                  nullptr);
  }
}
