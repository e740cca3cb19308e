//===- Wgmma.cpp - Dots, through their descriptors ------------------------===//
//
// A warp computes its 16 rows when it starts the instruction. What it read then
// counts as being read, and its result as unwritten, until its group completes.
//
//===----------------------------------------------------------------------===//

#include "Block.h"

#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/Regex.h"

#include <cmath>
#include <cstring>
#include <map>

using namespace attnemu;

/// An instruction sums over 32 bytes of a row.
constexpr unsigned kMaxDepth = 32;

namespace {
struct Wgmma {
  void run(Block &block, Words *lanes) const;
  void readOperand(Block &block, const float *table, uint64_t descriptor,
                   bool isTransposed, unsigned first, unsigned count,
                   float *out) const;
  /// The element at `index` of some bytes.
  float decode(const float *table, const void *bytes, unsigned index) const {
    return table[depth == 32 ? static_cast<const uint8_t *>(bytes)[index]
                             : static_cast<const uint16_t *>(bytes)[index]];
  }

  unsigned cols, depth;
  const float *leftTable, *rightTable;
  bool isInRegisters, accumulates, isLeftTransposed, isRightTransposed;
};
} // namespace

const float *attnemu::getTable(StringRef name) {
  static std::map<attn_type, std::vector<float>> tables;
  attn_type type = *attnrt::parseType(name);
  std::vector<float> &table = tables[type];
  for (size_t bits = table.size(); bits >> 8 * attnrt::getTypeBytes(type) == 0;
       ++bits)
    table.push_back(static_cast<float>(attnrt::readReal(type, &bits)));
  return table.data();
}

float attnemu::addCoarsely(float sum, float terms) {
  if (sum == 0 || !std::isfinite(sum))
    return sum + terms;
  float step = std::ldexp(1.0F, std::ilogb(sum) - 13);
  return sum +
         (std::abs(terms) < 32 * step ? 0 : std::trunc(terms / step) * step);
}

/// Reads `count` rows of M or N from `first` on, as `out[k * count + row]`.
void Wgmma::readOperand(Block &block, const float *table, uint64_t descriptor,
                        bool isTransposed, unsigned first, unsigned count,
                        float *out) const {
  auto getField = [&](unsigned bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) << 4;
  };
  uint32_t start = getField(0), leading = getField(16), stride = getField(32);
  if (descriptor >> 62 != 1 || (descriptor >> 49 & 7) != 0)
    block.fail("uses a descriptor without the 128-byte swizzle that its slot "
               "was written with");
  // A piece is 16 bytes: along k, or in a transposed operand along the rows.
  unsigned inPiece = depth / 2;
  for (unsigned row = 0; row < count; row += isTransposed ? 8 : 1)
    for (unsigned k = 0; k < depth; k += isTransposed ? 1 : inPiece) {
      unsigned at = first + row;
      uint32_t offset =
          isTransposed
              ? at / 64 * leading + at % 64 * 2 + k / 8 * stride + k % 8 * 128
              : at / 8 * stride + at % 8 * 128 + k / inPiece * 16;
      uint16_t piece[8];
      std::memcpy(piece,
                  block.startAsyncRead({swizzle(start + offset), 16},
                                       *block.getWarp().dots.open),
                  16);
      for (unsigned i = 0; i < inPiece; ++i)
        out[isTransposed ? k * count + row + i : (k + i) * count + row] =
            decode(table, piece, i);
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

  float left[kMaxDepth * 16], right[kMaxDepth * 256];
  readOperand(block, rightTable, lanes[0][rightAt], isRightTransposed, 0, cols,
              right);
  if (!isInRegisters)
    readOperand(block, leftTable, lanes[0][0], isLeftTransposed,
                block.current->index / kLanes % 4 * 16, 16, left);
  unsigned packing = depth / 8;
  for (unsigned lane = 0; lane < kLanes && isInRegisters; ++lane)
    for (unsigned word = 0; word < 4; ++word) {
      auto halves = std::bit_cast<std::array<uint16_t, 4>>(lanes[lane][word]);
      for (unsigned i = 0; i < packing; ++i)
        left[((word / 2 * 4 + lane % 4) * packing + i) * 16 + word % 2 * 8 +
             lane / 4] = decode(leftTable, halves.data(), i);
    }

  float product[16][256];
  for (unsigned row = 0; row < 16; ++row) {
    std::fill_n(product[row], cols, 0.0F);
    for (unsigned k = 0; k < depth; ++k)
      for (unsigned col = 0; col < cols; ++col)
        product[row][col] += left[k * 16 + row] * right[k * cols + col];
  }
  for (unsigned lane = 0; lane < kLanes; ++lane)
    for (unsigned i = 0; i < cols / 2; ++i) {
      float sum = accumulates ? toFloat(lanes[lane][rightAt + 1 + i]) : 0;
      float terms =
          product[i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2];
      lanes[lane][i] =
          toWord(depth == 32 ? addCoarsely(sum, terms) : sum + terms);
    }
}

Handler attnemu::findWgmmaInstruction(StringRef text) {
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
      R"(^wgmma\.mma_async\.sync\.aligned\.m64n([0-9]+)k(16|32)\.f32)"
      R"(\.(b?f16|e4m3|e5m2)\.(b?f16|e4m3|e5m2) , )"
      R"((\{[^}]*\}|\$[0-9]+), \$[0-9]+, ([01]), 1, 1((, [01])?, [01])?;$)");
  llvm::SmallVector<StringRef> parts;
  unsigned cols = 0;
  // The list of sums is long, and would take the pattern most of its time.
  std::string brief = (text.split('{').first + text.split('}').second).str();
  if (!kPattern.match(brief, &parts) || parts[1].getAsInteger(10, cols) ||
      cols % 8 != 0 || cols > 256)
    return nullptr;
  Wgmma wgmma{cols,
              parts[2] == "16" ? 16U : 32U,
              getTable(parts[3]),
              getTable(parts[4]),
              parts[5].starts_with("{"),
              parts[6] == "1",
              parts[8].ends_with("1"),
              parts[7].ends_with("1")};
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
