//===- Tma.cpp - Tensor copies, with swizzle and zero fill ----------------===//

#include "Block.h"

#include <cstring>

using namespace attnemu;
using attnrt::TensorMapFields;

constexpr uint32_t kRowBytes = 128;

namespace {
/// The part of one row of a box that lies inside the tensor.
struct Row {
  uint64_t address, offsetInBox, bytes;
};

struct Box {
  Span span;
  bool holdsFloats;
  std::vector<Row> rows;
};
} // namespace

/// Operands: map, coordinates. Applies the rules of cuTensorMapEncodeTiled, and
/// of the instruction.
static Box findBox(Block &block, Words w, unsigned rank, uint64_t shared) {
  const auto &map = *std::bit_cast<const TensorMapFields *>(w[0]);
  bool isValid = map.rank == rank && map.address % 16 == 0 &&
                 map.box[0] * map.elementBytes == kRowBytes;
  for (unsigned axis = 0; axis < rank && isValid; ++axis)
    isValid = map.extents[axis] - 1 <= UINT32_MAX && map.box[axis] - 1 < 256 &&
              (axis == 0 || (map.strides[axis - 1] % 16 == 0 &&
                             map.strides[axis - 1] >> 40 == 0));
  if (!isValid)
    block.fail("uses a tensor map that the driver would refuse");
  if (shared % kRowBytes != 0 || w[1] * map.elementBytes % 16 != 0)
    block.fail("starts a misaligned copy");

  Box box{{static_cast<uint32_t>(shared), kRowBytes}, map.holdsFloats};
  int64_t start = static_cast<int32_t>(w[1]),
          first = std::max<int64_t>(start, 0),
          end = std::min<int64_t>(start + map.box[0], map.extents[0]);
  if (uint64_t size = map.elementBytes; first < end)
    box.rows = {{map.address + first * size, (first - start) * size,
                 (end - first) * size}};
  for (unsigned axis = 1; axis < rank; box.span.bytes *= map.box[axis++]) {
    std::vector<Row> inner = std::exchange(box.rows, {});
    for (uint64_t i = static_cast<int32_t>(w[1 + axis]), n = 0;
         n < map.box[axis]; ++i, ++n)
      for (auto [address, offset, bytes] : inner)
        if (i < map.extents[axis])
          box.rows.push_back({address + i * map.strides[axis - 1],
                              offset + n * box.span.bytes, bytes});
  }
  return box;
}

/// The swizzle is its own inverse, so this serves in both directions.
static void copySwizzled(char *to, const char *from, Span span) {
  for (uint32_t at = 0; at < span.bytes; at += 16)
    std::memcpy(to + at, &from[swizzle(span.address + at) - span.address], 16);
}

/// Operands: destination, mbarrier, map, coordinates.
static void load(Block &block, Words w, unsigned rank) {
  Box box = findBox(block, w + 2, rank, w[0]);
  block.startAsyncWrite(box.span);
  block.later([&block, box, barrier = static_cast<uint32_t>(w[1])] {
    std::vector<char> data(box.span.bytes);
    for (auto [address, offset, bytes] : box.rows)
      std::memcpy(&data[offset], block.accessGlobal(address, bytes, false),
                  bytes);
    copySwizzled(block.finishAsyncWrite(box.span), data.data(), box.span);
    block.updateBarrier(barrier, 0, -int64_t{box.span.bytes});
  });
}

/// Operands: source, map, coordinates.
static void store(Block &block, Words w, unsigned rank, bool adds) {
  Box box = findBox(block, w + 1, rank, w[0]);
  for (uint64_t coordinate : std::span(w + 2, rank))
    if (static_cast<int32_t>(coordinate) < 0)
      block.fail("stores to a negative coordinate");
  if (adds && !box.holdsFloats)
    block.fail("adds through a tensor map of integers");
  if (adds)
    for (const Row &row : box.rows)
      block.startAdding(row.address);
  // It is a fault to change the source too soon, so it may as well be read now.
  Group &group = *block.current->stores.open;
  std::vector<char> data(box.span.bytes);
  copySwizzled(data.data(), block.startAsyncRead(box.span, group), box.span);
  group.writes.emplace_back([&block, box, data, adds]() mutable {
    for (auto [address, offset, exactBytes] : box.rows) {
      // The hardware writes whole pieces of 16 bytes, even past the end of a
      // row.
      uint64_t bytes = (exactBytes + 15) / 16 * 16;
      char *to = block.accessGlobal(address, bytes, true),
           *from = &data[offset];
      for (uint64_t at = 0; adds && at < bytes; at += 4)
        *reinterpret_cast<float *>(from + at) +=
            *reinterpret_cast<float *>(to + at);
      std::memcpy(to, from, bytes);
    }
  });
}

Handler attnemu::findTmaInstruction(StringRef name) {
  name.consume_front("cp.async.bulk.");
  if (name == "commit.group")
    return [](Block &block, Words) { block.commit(block.current->stores); };
  if (name == "wait.group.read" || name == "wait.group")
    return [readsOnly = name != "wait.group"](Block &block, Words w) {
      block.waitForGroups(block.current->stores, w[0], readsOnly);
    };
  if (name.size() < 2 || !name.ends_with("d"))
    return nullptr;
  unsigned rank = name[name.size() - 2] - '0';
  name = name.drop_back(2);
  if (name == "tensor.g2s.cta.tile.")
    return [=](Block &block, Words w) { load(block, w, rank); };
  if (name == "tensor.s2g.tile." || name == "tensor.reduce.add.tile.")
    return [=, adds = name.contains("add")](Block &block, Words w) {
      store(block, w, rank, adds);
    };
  if (name == "tensor.prefetch.tile.")
    return [=](Block &block, Words w) { findBox(block, w, rank, 0); };
  return nullptr;
}
