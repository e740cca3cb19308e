//===- Memory.cpp - Checked global memory, shared memory and mbarriers ----===//

#include "Block.h"

#include <cstring>

using namespace attnemu;

/// Whether the bytes are part of one row of `tensor`, and not in a gap between
/// rows.
static bool contains(const attn_argument &tensor, uint64_t address,
                     uint64_t bytes) {
  uint64_t size = attnrt::getTypeBytes(tensor.type),
           offset = address - reinterpret_cast<uintptr_t>(tensor.data);
  std::vector<std::pair<uint64_t, uint64_t>> axes;
  for (int axis = 0; axis + 1 < tensor.rank; ++axis)
    if (tensor.shape[axis] > 1 && tensor.strides[axis] > 0)
      axes.emplace_back(tensor.strides[axis] * size, tensor.shape[axis]);
  std::ranges::sort(axes, std::greater());
  for (auto [stride, extent] : axes)
    offset -= std::min(offset / stride, extent - 1) * stride;
  uint64_t rowBytes = tensor.shape[tensor.rank - 1] * size;
  return offset < rowBytes && bytes <= rowBytes - offset;
}

char *Block::accessGlobal(uint64_t address, uint64_t bytes, bool isWrite) {
  if (address % std::min<uint64_t>(std::bit_floor(bytes), 16) != 0)
    fail("makes a misaligned access to global memory");
  for (const Region &region : launch.regions)
    if ((region.isWritable || !isWrite) &&
        contains(region.tensor, address, bytes))
      return std::bit_cast<char *>(address);
  fail(isWrite ? "writes outside every output" : "reads outside every tensor");
}

void Block::forEachChunk(Span span,
                         llvm::function_ref<void(Chunk &, uint16_t)> visit) {
  uint64_t begin = uint64_t{span.address} - kSharedBase,
           end = begin + span.bytes;
  if (span.address < kSharedBase ||
      end > static_cast<uint64_t>(launch.description.sharedBytes))
    fail("accesses address " + Twine(span.address) + ", outside shared memory");
  if (span.address % std::min(span.bytes, 16U) != 0)
    fail("makes a misaligned access to shared memory");
  for (uint64_t at = begin; at < end; at += 16)
    visit(chunks[at / 16],
          static_cast<uint16_t>(((1U << std::min<uint64_t>(end - at, 16)) - 1)
                                << at % 16));
}

void Block::storeGlobal(uint64_t address, const void *from, uint64_t bytes) {
  if (current->hasUnfencedAtomic &&
      std::ranges::any_of(launch.regions, [&](const Region &region) {
        return region.holdsCounters && contains(region.tensor, address, bytes);
      }))
    fail("resets a counter without a fence after its own atomic");
  std::memcpy(accessGlobal(address, bytes, true), from, bytes);
}

char *Block::readShared(Span span) {
  if (!launch.chip.hasTma)
    return checkRead(span);
  forEachChunk(span, [&](Chunk &chunk, uint16_t) {
    if (!chunk.unfencedReaders[current->index])
      current->unfencedReads.push_back(&chunk - chunks.data());
    chunk.unfencedReaders[current->index] = true;
  });
  return checkRead(span);
}

char *Block::checkRead(Span span) {
  forEachChunk(span, [&](Chunk &chunk, uint16_t bytes) {
    if (chunk.writers > 0)
      fail("reads a slot that a copy is still writing");
    if ((chunk.writtenBytes & bytes) != bytes)
      fail("reads shared memory that was never written");
  });
  return &shared[span.address - kSharedBase];
}

char *Block::writeShared(Span span) {
  startWrite(span);
  forEachChunk(span, [](Chunk &chunk, uint16_t) { ++chunk.unfenced; });
  current->unfenced.push_back(span);
  return finishAsyncWrite(span);
}

void Block::fenceAsyncProxy() {
  for (uint32_t chunk : std::exchange(current->unfencedReads, {}))
    chunks[chunk].unfencedReaders[current->index] = false;
  std::ranges::copy(std::exchange(unfencedCopies, {}),
                    std::back_inserter(current->unfenced));
  for (Span span : std::exchange(current->unfenced, {}))
    forEachChunk(span, [](Chunk &chunk, uint16_t) { --chunk.unfenced; });
}

const char *Block::startAsyncRead(Span span, Group &group) {
  const char *bytes = checkRead(span);
  forEachChunk(span, [&](Chunk &chunk, uint16_t) {
    if (chunk.unfenced > 0)
      fail("lets a dot or a store read what a thread wrote without a proxy "
           "fence");
    ++chunk.readers;
  });
  group.reads.push_back(span);
  return bytes;
}

void Block::startAsyncWrite(Span span) {
  startWrite(span);
  forEachChunk(span, [&](Chunk &chunk, uint16_t) {
    if (chunk.unfencedReaders.any())
      fail("lets a copy overwrite what a thread read without a proxy fence");
  });
}

void Block::startWrite(Span span) {
  forEachChunk(span, [&](Chunk &chunk, uint16_t) {
    if (chunk.readers > 0)
      fail("overwrites a slot while a dot or a store still reads it");
    if (chunk.writers++ > 0)
      fail("overwrites a slot that a copy is still writing");
  });
}

char *Block::finishAsyncWrite(Span span) {
  forEachChunk(span, [](Chunk &chunk, uint16_t bytes) {
    --chunk.writers;
    chunk.writtenBytes |= bytes;
  });
  return &shared[span.address - kSharedBase];
}

/// Copies `bytes` of 16, and fills the rest with zeros.
void Block::startCopy(uint32_t to, uint64_t from, uint64_t bytes) {
  if (bytes > 16 || (bytes > 0 && from % 16 != 0))
    fail("starts a misaligned copy");
  Span span{to, 16};
  startWrite(span);
  current->copies.emplace_back([=, this] {
    char *into = finishAsyncWrite(span);
    std::memset(into, 0, span.bytes);
    if (bytes > 0)
      std::memcpy(into, accessGlobal(from, bytes, false), bytes);
    forEachChunk(span, [](Chunk &chunk, uint16_t) { ++chunk.unfenced; });
    unfencedCopies.push_back(span);
  });
}

void Block::arriveAfterCopies(uint32_t barrier) {
  later([this, barrier, copies = std::exchange(current->copies, {})] {
    for (const std::function<void()> &land : copies)
      land();
    updateBarrier(barrier, 1, 0);
  });
}

void Block::initBarrier(uint32_t address, uint64_t arrivals) {
  writeShared({address, 8});
  barriers.insert_or_assign(address, Barrier{static_cast<int64_t>(arrivals),
                                             static_cast<int64_t>(arrivals)});
}

void Block::updateBarrier(uint32_t address, int64_t arrivals, int64_t bytes) {
  if (!barriers.contains(address))
    fail("uses an mbarrier that was never initialised");
  Barrier &barrier = barriers.at(address);
  barrier.bytes += bytes;
  if ((barrier.pending -= arrivals) < 0)
    fail("arrives at an mbarrier more often than its phase expects");
  // Each copy starts after its bytes were announced, so more can never be due.
  if (barrier.bytes < 0)
    fail("copies more bytes than its mbarrier expects");
  if (barrier.pending == 0 && barrier.bytes == 0)
    barrier = {barrier.expected,  barrier.expected, 0,
               barrier.phase + 1, barrier.arrived,  barrier.arrived};
}

void Block::arrive(uint32_t address) {
  if (grid.ordersSums && barriers.contains(address))
    catchUp(barriers.at(address).arrived, getWarp().clock);
  updateBarrier(address, 1, 0);
}

void Block::waitForBarrier(uint32_t address, uint64_t parity) {
  updateBarrier(address, 0, 0);
  const Barrier &barrier = barriers.at(address);
  const char *what = barrier.bytes > 0       ? "bytes that an mbarrier expects"
                     : barrier.expected == 1 ? "a buffer to be filled"
                                             : "a buffer to be released";
  waitUntil(what, [&] { return barrier.phase % 2 != parity; });
  if (current->index % kLanes == 0)
    catchUp(getWarp().clock, barrier.completed);
}
