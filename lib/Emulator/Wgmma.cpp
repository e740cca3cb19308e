//===- Wgmma.cpp - Dots, through their descriptors ------------------------===//
//
// A warp computes its 16 rows when it starts the instruction. What it read then
// counts as being read, and its result as unwritten, until its group completes.
//
//===----------------------------------------------------------------------===//

#include "Block.h"

#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/Regex.h"

#include <cstring>

using namespace attnemu;

constexpr unsigned kDepth = 16;

namespace {
struct Wgmma {
  void run(Block &block, Words *lanes) const;
  void readOperand(Block &block, uint64_t descriptor, bool isTransposed,
                   unsigned first, unsigned count, float *out) const;
  float decode(uint16_t bits) const { return table[bits]; }

  unsigned cols;
  const float *table;
  bool isInRegisters, accumulates, isRightTransposed;
};
} // namespace

static const float *getTable(attn_type type) {
  static const auto tables = [] {
    std::vector<float> values;
    for (attn_type each : {ATTN_F16, ATTN_BF16})
      for (uint32_t bits = 0; bits <= UINT16_MAX; ++bits)
        values.push_back(static_cast<float>(attnrt::readReal(each, &bits)));
    return values;
  }();
  return &tables[type == ATTN_F16 ? 0 : UINT16_MAX + 1];
}

/// Reads `count` rows of M or N from `first` on, as `out[k * count + row]`.
void Wgmma::readOperand(Block &block, uint64_t descriptor, bool isTransposed,
                        unsigned first, unsigned count, float *out) const {
  auto getField = [&](unsigned bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) << 4;
  };
  uint32_t start = getField(0), leading = getField(16), stride = getField(32);
  if (descriptor >> 62 != 1 || (descriptor >> 49 & 7) != 0)
    block.fail("uses a descriptor without the 128-byte swizzle that its slot "
               "was written with");
  // A piece is 16 bytes: 8 steps along k, or in a transposed operand 8 rows.
  for (unsigned row = 0; row < count; row += isTransposed ? 8 : 1)
    for (unsigned k = 0; k < kDepth; k += isTransposed ? 1 : 8) {
      unsigned at = first + row;
      uint32_t offset = isTransposed ? at / 64 * leading + at % 64 * 2 +
                                           k / 8 * stride + k % 8 * 128
                                     : at / 8 * stride + at % 8 * 128 + k * 2;
      uint16_t piece[8];
      std::memcpy(piece,
                  block.startAsyncRead({swizzle(start + offset), 16},
                                       *block.getWarp().dots.open),
                  16);
      for (unsigned i = 0; i < 8; ++i)
        out[isTransposed ? k * count + row + i : (k + i) * count + row] =
            decode(piece[i]);
    }
}

/// Operands: a descriptor or four registers, a descriptor, then the sums.
void Wgmma::run(Block &block, Words *lanes) const {
  Warp &warp = block.getWarp();
  if (!warp.isFenced)
    block.fail("starts a dot without a wgmma fence");
  warp.dots.open->sites.push_back(block.current->site);
  unsigned rightAt = isInRegisters ? 4 : 1;
  for (unsigned lane = 1; lane < kLanes; ++lane)
    if (lanes[lane][rightAt] != lanes[0][rightAt] ||
        (!isInRegisters && lanes[lane][0] != lanes[0][0]))
      block.fail("has lanes with different descriptors");

  float left[kDepth * 16], right[kDepth * 256];
  readOperand(block, lanes[0][rightAt], isRightTransposed, 0, cols, right);
  if (!isInRegisters)
    readOperand(block, lanes[0][0], false,
                block.current->index / kLanes % 4 * 16, 16, left);
  for (unsigned lane = 0; lane < kLanes && isInRegisters; ++lane)
    for (unsigned i = 0; i < 8; ++i)
      left[(i / 4 * 8 + lane % 4 * 2 + i % 2) * 16 + i / 2 % 2 * 8 + lane / 4] =
          decode(lanes[lane][i / 2] >> i % 2 * 16);

  float product[16][256];
  for (unsigned row = 0; row < 16; ++row) {
    std::fill_n(product[row], cols, 0.0F);
    for (unsigned k = 0; k < kDepth; ++k)
      for (unsigned col = 0; col < cols; ++col)
        product[row][col] += left[k * 16 + row] * right[k * cols + col];
  }
  for (unsigned lane = 0; lane < kLanes; ++lane)
    for (unsigned i = 0; i < cols / 2; ++i) {
      float sum = accumulates ? toFloat(lanes[lane][rightAt + 1 + i]) : 0;
      lanes[lane][i] = toWord(
          sum +
          product[i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2]);
    }
}

Handler attnemu::findWgmmaInstruction(StringRef text) {
  auto together = [](auto action) {
    return [=](Block &block, Words w) {
      block.meet(w, [&](Words *lanes) { action(block, lanes); });
    };
  };
  if (text == "wgmma.fence.sync.aligned")
    return together(
        [](Block &block, Words *) { block.getWarp().isFenced = true; });
  if (text == "wgmma.commit_group.sync.aligned")
    return together([](Block &block, Words *) {
      block.commit(block.getWarp().dots);
      block.getWarp().isFenced = false;
    });
  if (text == "wgmma.wait_group.sync.aligned")
    return together([](Block &block, Words *lanes) {
      block.waitForGroups(block.getWarp().dots, lanes[0][0]);
    });

  static const llvm::Regex kPattern(
      R"(^wgmma\.mma_async\.sync\.aligned\.m64n([0-9]+)k16\.f32\.(b?f16)\.b?f16 \{[^}]*\}, )"
      R"((\{[^}]*\}|\$[0-9]+), \$[0-9]+, ([01]), 1, 1, (0, )?([01]);$)");
  llvm::SmallVector<StringRef> parts;
  unsigned cols = 0;
  if (!kPattern.match(text, &parts) || parts[1].getAsInteger(10, cols) ||
      cols % 8 != 0 || cols > 256)
    return nullptr;
  Wgmma wgmma{cols, getTable(parts[2] == "f16" ? ATTN_F16 : ATTN_BF16),
              parts[3].starts_with("{"), parts[4] == "1", parts[6] == "1"};
  return together([=](Block &block, Words *lanes) { wgmma.run(block, lanes); });
}

Handler attnemu::makeResultCheck(const Site *site) {
  return [=](Block &block, Words) {
    const GroupQueue &dots = block.getWarp().dots;
    auto holdsSite = [&](const std::shared_ptr<Group> &group) {
      return std::ranges::count(group->sites, site) > 0;
    };
    if (holdsSite(dots.open) || std::ranges::any_of(dots.committed, holdsSite))
      block.fail("reads the result of a dot before its wait");
  };
}
