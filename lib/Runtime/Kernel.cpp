//===- Kernel.cpp - Loads and launches a cubin ----------------------------===//

#include "attn/Runtime/Kernel.h"

#include <bit>
#include <memory>
#include <utility>

using namespace attnrt;

namespace {
/// Lets this thread load and allocate while a stream is being captured.
class RelaxedCapture {
public:
  RelaxedCapture() { driver.exchangeCaptureMode(&mode); }
  ~RelaxedCapture() { driver.exchangeCaptureMode.unchecked(&mode); }
  RelaxedCapture(const RelaxedCapture &) = delete;
  RelaxedCapture &operator=(const RelaxedCapture &) = delete;

private:
  const Driver &driver = Driver::get();
  int mode = 2;
};

/// A context's tile counters. A kernel leaves its counters zeroed, so launches
/// that cannot overlap may share them: those of one stream. A captured launch
/// may be replayed on any stream, so it keeps counters of its own.
class CounterPool {
public:
  void *get(Handle stream, size_t words) {
    const Driver &driver = Driver::get();
    size_t bytes = (4 * words + kGrain - 1) / kGrain * kGrain;
    int isCaptured = 0;
    driver.isCapturing(stream, &isCaptured);
    if (isCaptured)
      return take(bytes).data();
    unsigned long long id = 0;
    driver.getStreamId(stream, &id);
    std::span<char> &counters = ofStream[id];
    if (counters.size() < bytes)
      counters = take(std::bit_ceil(bytes));
    return counters.data();
  }
  void *getZeros() { return zeros ? zeros : zeros = take(kGrain).data(); }

private:
  static constexpr size_t kGrain = 32;
  static constexpr size_t kPoolBytes = size_t{256} * 1024;

  std::span<char> take(size_t bytes) {
    if (spare.size() < bytes) {
      const Driver &driver = Driver::get();
      RelaxedCapture relaxed;
      size_t size = std::max(bytes, kPoolBytes);
      void *pool = nullptr;
      Handle stream = nullptr;
      driver.allocate(&pool, size);
      driver.createStream(&stream, /*non-blocking*/ 1);
      driver.fill(pool, 0, size, stream);
      driver.synchronizeStream(stream);
      driver.destroyStream(stream);
      spare = {static_cast<char *>(pool), size};
    }
    return std::exchange(spare, spare.subspan(bytes)).first(bytes);
  }

  std::span<char> spare;
  void *zeros = nullptr;
  std::map<unsigned long long, std::span<char>> ofStream;
};
} // namespace

/// The GPU that holds all the tensors.
static int findDevice(const Call &call) {
  constexpr int kDeviceOrdinal = 9;
  const attn_argument *first = nullptr;
  int device = 0;
  for (const attn_argument *tensor : call.given) {
    if (!tensor || tensor->rank == 0 || countElements(*tensor) == 0)
      continue;
    int ordinal = -1;
    if (Driver::get().getPointerAttribute.unchecked(&ordinal, kDeviceOrdinal,
                                                    tensor->data) != 0 ||
        ordinal < 0)
      fail("'", tensor->name, "' is not in GPU memory");
    if (first && ordinal != device)
      fail("'", tensor->name, "' is on GPU ", ordinal, ", but '", first->name,
           "' is on GPU ", device);
    first = tensor;
    device = ordinal;
  }
  return device;
}

/// Replaces the fields by the driver's encoding of them.
static void encode(TensorMapFields &map) {
  constexpr int kNoInterleave = 0, kSwizzle128 = 3, kPromote128 = 2,
                kFillZeros = 0;
  constexpr uint32_t kDense[] = {1, 1, 1, 1, 1};
  const TensorMapFields fields = map;
  // Copies only move bits, so unsigned types of 1, 2 and 4 bytes serve for all.
  int type = std::countr_zero(fields.elementBytes);
  Driver::get().encodeTensorMap(
      &map, type, fields.rank, std::bit_cast<void *>(fields.address),
      fields.extents, fields.strides, fields.box, kDense, kNoInterleave,
      kSwizzle128, kPromote128, kFillZeros);
}

Kernel::Loaded Kernel::load(int device, Handle context,
                            unsigned long long contextId) {
  constexpr int kMaxDynamicSharedBytes = 8;
  // A workspace is sized for so many.
  constexpr uint32_t kMaxBlocks = 144;
  std::scoped_lock lock(mutex);
  if (auto found = loaded.find(contextId); found != loaded.end())
    return found->second;
  const Driver &driver = Driver::get();
  Loaded fresh{.context = context,
               .blocks = std::min<uint32_t>(DeviceInfo(device).multiprocessors,
                                            kMaxBlocks)};
  RelaxedCapture relaxed;
  driver.loadModule(&fresh.module, cubin.data());
  driver.getFunction(&fresh.function, fresh.module, description.entry.c_str());
  driver.setFunctionAttribute(fresh.function, kMaxDynamicSharedBytes,
                              description.sharedBytes);
  return loaded[contextId] = fresh;
}

Kernel::~Kernel() {
  // The driver may be shutting down, and then there is nothing left to unload.
  for (const auto &[id, entry] : loaded)
    guard([&] {
      unsigned long long liveId = 0;
      Driver::get().getContextId(entry.context, &liveId);
      RelaxedCapture relaxed;
      if (liveId == id)
        Driver::get().unloadModule(entry.module);
    });
}

void Kernel::launch(std::span<const attn_argument> arguments, Handle stream) {
  Call call(description, arguments);
  if (!call.complete())
    return;
  if (cubin.empty())
    fail("'", description.name, "' was not compiled for the GPU");
  size_t counterWords = Parameters::countCounters(call);
  const Driver &driver = Driver::get();
  int device = findDevice(call);
  ContextGuard current(device);
  unsigned long long contextId = 0;
  driver.getContextId(current.context, &contextId);
  Loaded code = load(device, current.context, contextId);

  static std::mutex poolMutex;
  static std::map<unsigned long long, CounterPool> pools;
  std::unique_lock lock(poolMutex);
  void *zeros = pools[contextId].getZeros(),
       *counters = pools[contextId].get(stream, counterWords);
  lock.unlock();

  Parameters parameters(call, zeros, counters);
  for (TensorMapFields &map : parameters.maps)
    encode(map);
  uint32_t limit = blockLimit;
  driver.launch(code.function,
                limit ? std::min(limit, code.blocks) : code.blocks, 1, 1,
                description.threads, 1, 1, description.sharedBytes, stream,
                parameters.pointers.data(), nullptr);
}
