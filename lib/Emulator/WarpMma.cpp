//===- WarpMma.cpp - Dots of one warp, from its registers -----------------===//

#include "Block.h"

#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/Regex.h"

using namespace attnemu;

/// Operands: four registers of the left tile, two of the right, and four sums.
static void multiplyInWarp(Words *lanes, const float *leftTable,
                           const float *rightTable, unsigned depth) {
  float left[16][32], right[32][8];
  unsigned packing = depth / 8, bits = 32 / packing;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    for (unsigned i = 0; i < packing; ++i) {
      auto getBits = [&](unsigned word) {
        return lanes[lane][word] >> bits * i & ((1U << bits) - 1);
      };
      for (unsigned half : {0, 1}) {
        unsigned k = (4 * half + lane % 4) * packing + i;
        left[lane / 4][k] = leftTable[getBits(2 * half)];
        left[lane / 4 + 8][k] = leftTable[getBits(2 * half + 1)];
        right[k][lane / 4] = rightTable[getBits(4 + half)];
      }
    }
  float product[16][8] = {};
  for (unsigned row = 0; row < 16; ++row)
    for (unsigned k = 0; k < depth; ++k)
      for (unsigned col = 0; col < 8; ++col)
        product[row][col] += left[row][k] * right[k][col];
  for (unsigned lane = 0; lane < kLanes; ++lane)
    for (unsigned i = 0; i < 4; ++i) {
      float sum = toFloat(lanes[lane][6 + i]),
            terms = product[i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2];
      lanes[lane][i] =
          toWord(depth == 32 ? addCoarsely(sum, terms) : sum + terms);
    }
}

Handler attnemu::findWarpMma(StringRef text) {
  auto [name, operands] = text.split(' ');
  static const llvm::Regex kPattern(
      R"(^mma\.sync\.aligned\.m16n8k(16|32)\.row\.col\.f32)"
      R"(\.(b?f16|e4m3|e5m2)\.(b?f16|e4m3|e5m2)\.f32$)");
  llvm::SmallVector<StringRef> parts;
  if (!kPattern.match(name, &parts) ||
      operands != "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};")
    return nullptr;
  return together(
      [left = getTable(parts[2]), right = getTable(parts[3]),
       depth = parts[1] == "16" ? 16U : 32U](Block &, Words *lanes) {
        multiplyInWarp(lanes, left, right, depth);
      });
}
