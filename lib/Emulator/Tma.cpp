//===- Tma.cpp - Tensor copies, with swizzle and zero fill ----------------===//

#include "Block.h"

#include <cstring>

using namespace attnemu;
using attnrt::TensorMapFields;

constexpr uint32_t kRowBytes = 128;

namespace {
/// The part of one row of a box that lies inside the tensor.
struct Row {
  uint64_t address = 0, skippedBytes = 0, bytes = 0;
};
} // namespace

/// Applies the rules of cuTensorMapEncodeTiled, and of the instruction.
static void checkCopy(Block &block, const TensorMapFields &map, unsigned rank,
                      const uint64_t *coordinates, uint64_t shared) {
  bool isValid = map.rank == rank && map.address % 16 == 0 &&
                 map.box[0] * map.elementBytes == kRowBytes;
  for (unsigned axis = 0; axis < rank && isValid; ++axis)
    isValid = map.extents[axis] - 1 <= UINT32_MAX && map.box[axis] - 1 < 256 &&
              (axis == 0 || (map.strides[axis - 1] % 16 == 0 &&
                             map.strides[axis - 1] >> 40 == 0));
  if (!isValid)
    block.fail("uses a tensor map that the driver would refuse");
  if (shared % kRowBytes != 0 || coordinates[0] * map.elementBytes % 16 != 0)
    block.fail("starts a misaligned copy");
}

static std::vector<Row> listRows(const TensorMapFields &map,
                                 const uint64_t *coordinates) {
  auto getStart = [&](unsigned axis) {
    return int64_t{static_cast<int32_t>(coordinates[axis])};
  };
  auto extent = static_cast<int64_t>(map.extents[0]);
  int64_t first = std::clamp<int64_t>(getStart(0), 0, extent),
          end = std::clamp<int64_t>(getStart(0) + map.box[0], 0, extent);
  std::vector<Row> rows{
      {map.address + first * map.elementBytes,
       static_cast<uint64_t>(first - getStart(0)) * map.elementBytes,
       static_cast<uint64_t>(end - first) * map.elementBytes}};
  for (unsigned axis = 1; axis < map.rank; ++axis) {
    std::vector<Row> inner = std::exchange(rows, {});
    for (uint64_t i = getStart(axis), n = 0; n < map.box[axis]; ++i, ++n)
      for (const Row &row : inner)
        rows.push_back(i < map.extents[axis]
                           ? Row{row.address + i * map.strides[axis - 1],
                                 row.skippedBytes, row.bytes}
                           : Row());
  }
  return rows;
}

/// Operands: destination, mbarrier, map, coordinates.
static void load(Block &block, Words w, unsigned rank) {
  const auto &map = *std::bit_cast<const TensorMapFields *>(w[2]);
  checkCopy(block, map, rank, w + 3, w[0]);
  std::vector<Row> rows = listRows(map, w + 3);
  Span span{static_cast<uint32_t>(w[0]),
            static_cast<uint32_t>(rows.size()) * kRowBytes};
  block.startAsyncWrite(span);
  block.later([&block, rows, span, barrier = static_cast<uint32_t>(w[1])] {
    char *to = block.finishAsyncWrite(span);
    for (uint32_t i = 0; i < rows.size(); ++i) {
      char line[kRowBytes] = {};
      if (rows[i].bytes > 0)
        std::memcpy(line + rows[i].skippedBytes,
                    block.accessGlobal(rows[i].address, rows[i].bytes, false),
                    rows[i].bytes);
      for (uint32_t byte = 0; byte < kRowBytes; byte += 16)
        std::memcpy(
            to + (swizzle(span.address + i * kRowBytes + byte) - span.address),
            line + byte, 16);
    }
    block.updateBarrier(barrier, 0, -int64_t{span.bytes});
  });
}

/// Operands: source, map, coordinates.
static void store(Block &block, Words w, unsigned rank, bool adds) {
  const auto &map = *std::bit_cast<const TensorMapFields *>(w[1]);
  checkCopy(block, map, rank, w + 2, w[0]);
  if (std::any_of(w + 2, w + 2 + rank, [](uint64_t coordinate) {
        return static_cast<int32_t>(coordinate) < 0;
      }))
    block.fail("stores to a negative coordinate");
  if (adds && !map.holdsFloats)
    block.fail("adds through a tensor map of integers");
  std::vector<Row> rows = listRows(map, w + 2);
  Span span{static_cast<uint32_t>(w[0]),
            static_cast<uint32_t>(rows.size()) * kRowBytes};
  for (const Row &row : rows)
    if (adds && row.bytes > 0)
      block.startAdding(row.address);
  Group &group = *block.current->stores.open;
  auto box = std::make_shared<std::vector<char>>(span.bytes);
  group.copies.emplace_back(
      [box, span, from = block.startAsyncRead(span, group)] {
        for (uint32_t byte = 0; byte < span.bytes; byte += 16)
          std::memcpy(&(*box)[byte],
                      from + (swizzle(span.address + byte) - span.address), 16);
      });
  group.writes.emplace_back([&block, box, rows, adds] {
    for (size_t i = 0; i < rows.size(); ++i) {
      // The hardware writes whole pieces of 16 bytes, even past the end of a
      // row.
      uint64_t bytes = (rows[i].bytes + 15) / 16 * 16;
      if (bytes == 0)
        continue;
      char *to = block.accessGlobal(rows[i].address, bytes, true),
           *from = &(*box)[i * kRowBytes];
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
    return [=](Block &block, Words w) {
      checkCopy(block, *std::bit_cast<const TensorMapFields *>(w[0]), rank,
                w + 1, 0);
    };
  return nullptr;
}
