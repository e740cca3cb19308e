//===- Kernel.cpp - Loads and launches a cubin ----------------------------===//

#include "attn/Runtime/Kernel.h"

#include "Counters.h"

#include <bit>
#include <memory>
#include <utility>

using namespace attnrt;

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

const Kernel::Loaded &Kernel::load(int device, unsigned long long contextId) {
  constexpr int kMaxDynamicSharedBytes = 8;
  // The parts of a split loop have room for so many.
  constexpr uint32_t kMaxBlocks = 144;
  std::scoped_lock lock(mutex);
  if (auto found = loaded.find(contextId); found != loaded.end())
    return found->second;

  const Driver &driver = Driver::get();
  Loaded fresh{.blocks = std::min<uint32_t>(DeviceInfo(device).multiprocessors,
                                            kMaxBlocks)};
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

void Kernel::launch(std::span<const attn_argument> arguments, Handle stream,
                    bool replays) {
  Call call(description, arguments);
  if (!call.complete())
    return;
  if (cubin.empty())
    fail("'", description.name, "' was not compiled for the GPU");
  call.placeTemporaries();

  const Driver &driver = Driver::get();
  int device = findDevice(call, stream);
  ContextGuard current(device);
  unsigned long long contextId = 0;
  driver.getContextId(current.context, &contextId);
  const Loaded &code = load(device, contextId);
  CounterLoan loan(contextId, stream, Parameters::countCounters(call));

  // Whatever can be wrong with the arguments is found before anything is
  // written.
  std::vector<Parameters> parameters;
  parameters.reserve(description.launches.size());
  for (const Description::Launch &launch : description.launches)
    for (TensorMapFields &map :
         parameters.emplace_back(call, launch, loan.zeros, loan.counters.data())
             .maps)
      encode(map);

  for (auto [data, bytes, rows, pitch] : call.listZeroed())
    rows == 1 ? driver.fill(data, 0, bytes, stream)
              : driver.fillRows(data, pitch, 0, bytes, rows, stream);
  uint32_t limit = blockLimit;
  for (size_t i = 0; i < parameters.size(); ++i)
    if (const Description::Launch &launch = description.launches[i];
        replays || !launch.isReplay)
      driver.launch(code.functions[i],
                    limit ? std::min(limit, code.blocks) : code.blocks, 1, 1,
                    launch.threads, 1, 1, launch.sharedBytes, stream,
                    parameters[i].pointers.data(), nullptr);
}
