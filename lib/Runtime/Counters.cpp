//===- Counters.cpp - Lends zeroed counters to launches -------------------===//
//
// Launches that cannot overlap share counters: those of one stream. Nothing
// says when a stream dies, so only the first streams keep theirs, and later
// ones borrow for each launch. A captured launch may be replayed on any stream,
// so its graph owns its counters.
//
//===----------------------------------------------------------------------===//

#include "attn/Runtime/Kernel.h"

#include <deque>
#include <memory>
#include <utility>

using namespace attnrt;

/// More than the streams that PyTorch keeps for a device.
constexpr size_t kRememberedStreams = 256;
constexpr size_t kSmallestBytes = 32, kSlabBytes = size_t{256} * 1024;

struct CounterLoan::Pool {
  static Pool &of(unsigned long long contextId) {
    static std::mutex mutex;
    // Graphs may give counters back while the process exits.
    static auto *pools = new std::map<unsigned long long, Pool>;
    std::scoped_lock lock(mutex);
    return (*pools)[contextId];
  }

  std::span<char> take(size_t bytes);
  /// The driver calls this from its own thread, so it must not wait for one
  /// that is in the driver.
  void giveBack(std::span<char> counters) {
    std::scoped_lock lock(returnedMutex);
    returned.emplace(counters.size(), counters);
  }
  void lendToGraph(Handle graph, std::span<char> counters);
  /// Takes back the counters of finished launches, and gives an event for a new
  /// one.
  Handle recycle();

  struct Running {
    std::span<char> counters;
    Handle event;
  };

  std::mutex mutex;
  void *zeros = nullptr;
  std::map<unsigned long long, std::span<char>> ofStream;
  std::deque<Running> running;

private:
  std::span<char> slab;
  std::mutex returnedMutex;
  std::multimap<size_t, std::span<char>> returned;
};

std::span<char> CounterLoan::Pool::take(size_t bytes) {
  if (std::scoped_lock lock(returnedMutex);
      auto reused = returned.extract(bytes))
    return reused.mapped();
  if (slab.size() < bytes) {
    const Driver &driver = Driver::get();
    RelaxedCapture relaxed;
    size_t size = std::max(bytes, kSlabBytes);
    void *memory = nullptr;
    Handle own = nullptr;
    driver.allocate(&memory, size);
    driver.createStream(&own, /*non-blocking*/ 1);
    driver.fill(memory, 0, size, own);
    driver.synchronizeStream(own);
    driver.destroyStream(own);
    slab = {static_cast<char *>(memory), size};
  }
  return std::exchange(slab, slab.subspan(bytes)).first(bytes);
}

void CounterLoan::Pool::lendToGraph(Handle graph, std::span<char> counters) {
  using Lent = std::pair<Pool *, std::span<char>>;
  constexpr unsigned kNoDestructorSync = 1, kMove = 1;
  auto destroy = [](void *data) {
    std::unique_ptr<Lent> lent(static_cast<Lent *>(data));
    lent->first->giveBack(lent->second);
  };
  Handle object = nullptr;
  Driver::get().createUserObject(&object, new Lent(this, counters), destroy, 1,
                                 kNoDestructorSync);
  Driver::get().giveToGraph(graph, object, 1, kMove);
}

Handle CounterLoan::Pool::recycle() {
  constexpr unsigned kNoTiming = 2;
  const Driver &driver = Driver::get();
  RelaxedCapture relaxed;
  for (; !running.empty() &&
         driver.queryEvent.unchecked(running.front().event) == 0;
       running.pop_front()) {
    giveBack(running.front().counters);
    driver.destroyEvent(running.front().event);
  }
  Handle fresh = nullptr;
  driver.createEvent(&fresh, kNoTiming);
  return fresh;
}

CounterLoan::CounterLoan(unsigned long long contextId, Handle stream,
                         size_t words)
    : pool(Pool::of(contextId)), stream(stream) {
  size_t bytes = std::max(std::bit_ceil(4 * words), kSmallestBytes);
  std::scoped_lock lock(pool.mutex);
  if (!pool.zeros)
    pool.zeros = pool.take(kSmallestBytes).data();
  zeros = pool.zeros;
  if (Handle graph = getCapturingGraph(stream)) {
    pool.lendToGraph(graph, counters = pool.take(bytes));
    return;
  }
  unsigned long long id = 0;
  Driver::get().getStreamId(stream, &id);
  if (!pool.ofStream.contains(id) &&
      pool.ofStream.size() >= kRememberedStreams) {
    event = pool.recycle();
    counters = pool.take(bytes);
    return;
  }
  std::span<char> &own = pool.ofStream[id];
  counters = own.size() < bytes ? own = pool.take(bytes) : own;
}

CounterLoan::~CounterLoan() {
  if (!event)
    return;
  Driver::get().recordEvent.unchecked(event, stream);
  std::scoped_lock lock(pool.mutex);
  pool.running.push_back({counters, event});
}
