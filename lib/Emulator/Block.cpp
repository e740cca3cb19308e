//===- Block.cpp - Runs a block's threads as fibers, in a random order ----===//

#include "Block.h"

#include <numeric>
#include <set>
#include <ucontext.h>

using namespace attnemu;

constexpr size_t kStackBytes = size_t{2} << 20;
constexpr int64_t kRegisterFile = 65536;
/// A warp that has polled for this long, while nothing else ran, will poll for
/// ever.
constexpr unsigned kMaxSleeps = 3000;

static thread_local Block *running;

std::string Block::describe(const Origin &place) const {
  int warp = static_cast<int>(place.index / kLanes);
  std::string role = "warp " + std::to_string(warp);
  for (const auto &[kind, first, count] : launch.description.roles)
    if (warp >= first && warp < first + count)
      role = kind == "consumer"
                 ? kind + " " + std::to_string((warp - first) / 4)
             : kind == "loader" ? kind + " " + std::to_string(warp - 1)
                                : "the " + kind;
  return place.site->location + ": " + role;
}

void Block::dispatch(const Site *site, Words words) {
  running->current->site = site;
  site->run(*running, words);
}

void Block::fail(const Twine &message) {
  problem = describe(*origin) + " " + message.str();
  _longjmp(scheduler, 1);
}

void Block::yield() {
  if (_setjmp(current->context) == 0)
    _longjmp(scheduler, 1);
}

void Block::resume(Thread &thread) {
  origin = current = &thread;
  if (_setjmp(scheduler) != 0)
    return;
  if (thread.stack)
    _longjmp(thread.context, 1);
  // Only a fiber's start needs ucontext, whose switches each make a system
  // call.
  thread.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {thread.stack.get(), 0, kStackBytes};
  makecontext(
      &start,
      [] {
        running->grid.kernel(running->launch.parameters.pointers.data());
        if (std::ranges::any_of(
                running->current->stores.committed,
                [](const auto &group) { return !group->wasWaitedFor; }))
          running->fail("exits while a store may still read shared memory");
        running->current->hasFinished = true;
        running->yield();
      },
      0);
  setcontext(&start);
}

void Block::waitUntil(const char *what, llvm::function_ref<bool()> condition) {
  if (condition())
    return;
  current->waitsFor = what;
  current->canGoOn = condition;
  yield();
  current->canGoOn = nullptr;
}

static const char *const kWaitsForLanes = "the other lanes of its warp";

Handler attnemu::together(std::function<void(Block &, Words *)> action) {
  return [=](Block &block, Words words) {
    Warp &warp = block.getWarp();
    if (warp.arrived > 0 && warp.site != block.current->site)
      block.fail("has lanes at two different warp-wide instructions; the other "
                 "is at " +
                 warp.site->location);
    warp.site = block.current->site;
    warp.lanes[block.current->index % kLanes] = words;
    if (++warp.arrived < kLanes)
      return block.waitUntil(kWaitsForLanes, [&, meeting = warp.meetings] {
        return warp.meetings != meeting;
      });
    action(block, warp.lanes);
    warp.arrived = 0;
    ++warp.meetings;
  };
}

void Block::sleep() {
  ++sleeps;
  current->waitsFor = "a loader to catch up";
  yield();
}

void Block::later(std::function<void()> action) {
  events.push_back({*origin, std::move(action)});
}

void Block::commit(GroupQueue &queue) {
  std::shared_ptr<Group> group = queue.committed.emplace_back(
      std::exchange(queue.open, std::make_shared<Group>()));
  later([this, group] {
    for (Span span : group->reads)
      forEachChunk(span, [](Chunk &chunk, uint16_t) { --chunk.readers; });
    group->hasRead = true;
    // The writes land in their own time, and in any order.
    for (const std::function<void()> &write : group->writes)
      later([group, &write] {
        write();
        ++group->landed;
      });
  });
}

void Block::waitForGroups(GroupQueue &queue, uint64_t allowed, bool readsOnly) {
  for (size_t i = 0; i + allowed < queue.committed.size(); ++i) {
    Group &group = *queue.committed[i];
    waitUntil("its asynchronous work",
              [&] { return readsOnly ? group.hasRead : group.isDone(); });
    group.wasWaitedFor = true;
  }
  if (&queue == &current->stores && !readsOnly && allowed == 0 &&
      current->index % kLanes == 0)
    ++getWarp().clock[getWarp().id];
  std::erase_if(queue.committed, [](const auto &group) {
    return group->wasWaitedFor && group->isDone();
  });
}

void Block::arriveAtNamedBarrier(uint64_t id, uint64_t count, bool wait) {
  if (id >= std::size(namedBarriers))
    fail("uses a named barrier that does not exist");
  NamedBarrier &barrier = namedBarriers[id];
  uint64_t generation = barrier.generation;
  if ((barrier.arrived += kLanes) >= count)
    barrier = {0, generation + 1};
  if (wait)
    waitUntil(id >= 1 && id <= 3 ? "its turn" : "the other warps",
              [&] { return barrier.generation != generation; });
}

void Block::setRegisters(int64_t count) {
  int64_t change = (count - kRegisterFile / launch.description.residents /
                                launch.description.threads / 8 * 8) *
                   kLanes;
  waitUntil("registers", [&] { return spareRegisters >= change; });
  spareRegisters -= change;
}

bool Block::runWarp(unsigned warp) {
  bool hasRun = false;
  for (Thread &thread :
       std::span(threads).subspan(size_t{warp} * kLanes, kLanes))
    if (problem.empty() && !thread.hasFinished &&
        (!thread.canGoOn || thread.canGoOn())) {
      resume(thread);
      hasRun = true;
    }
  if (hasRun && warp != 0)
    sleeps = 0;
  return hasRun;
}

void Block::runEvent() {
  std::swap(events[random() % events.size()], events.back());
  Event chosen = std::move(events.back());
  events.pop_back();
  sleeps = 0;
  origin = &chosen;
  if (_setjmp(scheduler) == 0)
    chosen.run();
}

std::string Block::describeWaits() const {
  std::set<std::string> lines;
  for (const Thread &thread : threads)
    if (!thread.hasFinished &&
        (thread.waitsFor != kWaitsForLanes || thread.index % kLanes == 0))
      lines.insert("\n  " + describe(thread) + " waits for " + thread.waitsFor);
  return std::accumulate(lines.begin(), lines.end(), std::string());
}

Block::Block(Grid &grid, unsigned index)
    : grid(grid), launch(grid.launch), index(index),
      random(launch.seed * 1000003 + index) {
  threads.resize(launch.description.threads);
  for (unsigned i = 0; i < threads.size(); ++i)
    threads[i].index = i;
  shared.resize(launch.description.sharedBytes + 16);
  chunks.resize(shared.size() / 16);
  std::uniform_real_distribution<double> chance;
  warps.resize(threads.size() / kLanes);
  for (unsigned i = 0; i < warps.size(); ++i) {
    warps[i].id = index * kLanes + i;
    warps[i].speed = 0.15 + chance(random);
  }
  eagerness = 0.02 + 0.2 * chance(random);
}

bool Block::advance() {
  running = this;
  std::uniform_real_distribution<double> chance;
  for (bool triesAll : {false, true}) {
    bool hasRun = false;
    for (unsigned warp = 0; warp < warps.size(); ++warp)
      if (triesAll || chance(random) < warps[warp].speed)
        hasRun |= runWarp(warp);
    if (problem.empty() && !events.empty() &&
        (!hasRun || chance(random) < eagerness)) {
      runEvent();
      hasRun = true;
    }
    if (hasRun)
      return sleeps <= kMaxSleeps || !events.empty();
  }
  return false;
}
