//===- Grid.cpp - Runs thread blocks against each other -------------------===//

#include "Block.h"

#include <numeric>

using namespace attnemu;

/// Each thread takes a stack.
constexpr unsigned kMostResidentBlocks = 4;

std::string Grid::run() {
  std::mt19937_64 random(launch.seed);
  // Another stream's kernel may leave room for one block only, and any may be
  // first.
  size_t room = 1 + random() % kMostResidentBlocks;
  std::vector<unsigned> waiting(launch.blocks);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::ranges::shuffle(waiting, random);

  std::vector<std::unique_ptr<Block>> resident;
  while (!waiting.empty() || !resident.empty()) {
    for (; !waiting.empty() && resident.size() < room; waiting.pop_back())
      resident.push_back(std::make_unique<Block>(*this, waiting.back()));
    std::ranges::shuffle(resident, random);
    bool hasRun = false;
    for (const std::unique_ptr<Block> &block : resident) {
      // Long stretches let one block get far ahead of another.
      for (uint64_t rounds = 1 + random() % 2000;
           rounds > 0 && block->problem.empty() && block->advance(); --rounds)
        hasRun = true;
      if (!block->problem.empty())
        return block->problem;
    }
    if (std::erase_if(resident, std::mem_fn(&Block::hasFinished)) > 0 || hasRun)
      continue;
    std::string problem = "deadlock";
    for (const std::unique_ptr<Block> &block : resident)
      problem += block->describeWaits();
    return problem;
  }
  return {};
}

/// A warp that asks again can only be polling, so it waits for another value.
uint32_t Block::acquire(uint64_t address) {
  Warp &warp = getWarp();
  const auto *word =
      reinterpret_cast<uint32_t *>(accessGlobal(address, 4, false));
  waitUntil("an earlier tile",
            [&] { return warp.polled != std::pair(address, *word); });
  warp.polled = {address, *word};
  catchUp(warp.clock, grid.releases[address]);
  return *word;
}

void Block::release(uint64_t address, uint32_t value) {
  storeGlobal(address, &value, sizeof(value));
  grid.releases[address] = getWarp().clock;
}

/// Within a block, named barriers order sums too, which the clocks do not
/// follow.
void Block::startAdding(uint64_t address) {
  if (!grid.ordersSums)
    return;
  Warp &warp = getWarp();
  auto &[id, time] = grid.additions[address];
  if (id / kLanes != index && warp.clock[id] < time)
    fail("adds to a place out of turn, before another block's addition is "
         "known to have landed");
  id = warp.id;
  time = warp.clock[warp.id] + 1;
}
