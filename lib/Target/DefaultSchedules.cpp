//===- DefaultSchedules.cpp - Which schedules to try, in order ------------===//
//
// The compiler takes the first one whose tiles fit an SM. So the program's own
// shape decides: narrow accumulators leave room for a third consumer, which
// hides more elementwise work, and wide ones force narrower blocks.
//
//===----------------------------------------------------------------------===//

#include "Backend.h"

#include "attn/Dialect/Attn/IR/AttnDialect.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
struct Tiling {
  int consumers, block, rotate, guard, sideBySide = 0;
};
struct Buffering {
  int stages, tileStages, storeCols;
};
} // namespace

static constexpr Tiling kTilings[] = {
    {3, 128, 1, 1},   {2, 128, 1, 1},   {2, 64, 1, 1}, {2, 64, 1, 0},
    {2, 128, 0, 0},   {2, 64, 0, 0},    {2, 32, 1, 1}, {2, 32, 0, 0},
    {2, 64, 0, 0, 1}, {2, 32, 0, 0, 1}, {1, 64, 1, 1}, {1, 64, 0, 0},
    {1, 32, 0, 0},    {1, 16, 0, 0},
};
static constexpr Buffering kBufferings[] = {
    {4, 2, 256}, {2, 2, 256}, {2, 2, 64}, {2, 1, 128}, {2, 1, 64}};

bool attn::hasEightBitDot(ModuleOp program) {
  return program
      .walk([](DotOp dot) {
        return WalkResult(failure(isEightBit(dot.getLhs().getType())));
      })
      .wasInterrupted();
}

// An 8-bit dot needs registers beside its accumulator. Consumers that take
// turns with one set of them beat a rotated loop with two.
static constexpr Tiling kEightBitTilings[] = {
    {3, 128, 0, 1}, {3, 96, 0, 1}, {2, 128, 0, 1}};
static constexpr Buffering kEightBitBufferings[] = {
    {4, 2, 256}, {3, 2, 128}, {3, 2, 64}, {2, 2, 64}, {2, 1, 128}, {2, 1, 64}};

// A loop is split because it is bound by memory. Overlapping dots gains
// nothing there, and deeper rings only make some SMs finish before others.
static constexpr Tiling kSplitTilings[] = {
    {3, 64, 0, 0},    {2, 128, 0, 0}, {2, 64, 0, 0},
    {1, 128, 0, 0},   {1, 64, 0, 0},  {2, 64, 0, 0, 1},
    {2, 32, 0, 0, 1}, {1, 32, 0, 0},  {1, 16, 0, 0},
};
static constexpr Buffering kSplitBufferings[] = {{2, 1, 64}};

std::vector<Schedule> attn::listDefaultSchedules(ModuleOp program) {
  std::vector<Schedule> schedules;
  auto add = [&](ArrayRef<Tiling> tilings, ArrayRef<Buffering> bufferings) {
    for (auto [consumers, block, rotate, guard, sideBySide] : tilings)
      for (int width : {256, 128})
        // With three consumers, two others fill the tensor cores while one
        // waits.
        for (int overlap = rotate && consumers < 3 && block > 64 ? 1 : 0;
             overlap >= 0; --overlap)
          for (auto [stages, tileStages, storeCols] : bufferings)
            schedules.push_back({.consumers = consumers,
                                 .block = block,
                                 .width = width,
                                 .stages = stages,
                                 .tileStages = tileStages,
                                 .storeCols = storeCols,
                                 .rotate = rotate,
                                 .pingPong = rotate,
                                 .overlap = overlap,
                                 .guard = guard,
                                 .sideBySide = sideBySide});
  };
  if (containsOp<SplitOp>(program))
    add(kSplitTilings, kSplitBufferings);
  else if (hasEightBitDot(program))
    add(kEightBitTilings, kEightBitBufferings);
  add(kTilings, kBufferings);
  schedules.push_back({.consumers = 1,
                       .block = 16,
                       .width = 32,
                       .stages = 1,
                       .storeCols = 0,
                       .rotate = 0,
                       .guard = 0});
  return schedules;
}
