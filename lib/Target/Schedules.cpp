//===- Schedules.cpp - The schedules that are tried by default ------------===//
//
// The compiler takes the first one whose tiles fit an SM. So the program's own
// shape decides: narrow accumulators leave room for a third consumer, which
// hides more elementwise work, and wide ones force narrower blocks.
//
//===----------------------------------------------------------------------===//

#include "Schedules.h"

#include "attn/Dialect/Attn/IR/Flow.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
struct Tiling {
  int consumers, block, rotate, guard, sideBySide = 0, gatherer = 0,
                                       residents = 1;
};
struct Buffering {
  int stages, tileStages, storeCols;
};
} // namespace

static constexpr Tiling kTilings[] = {{3, 128, 1, 1}, {2, 128, 1, 1},
                                      {2, 64, 1, 1},  {2, 64, 1, 0},
                                      {2, 128, 0, 0}, {2, 64, 0, 0}};
static constexpr Tiling kSmallTilings[] = {
    {2, 48, 0, 0},    {2, 32, 1, 1},    {2, 32, 0, 0},
    {2, 64, 0, 0, 1}, {2, 32, 0, 0, 1}, {1, 64, 1, 1},
    {1, 64, 0, 0},    {1, 32, 0, 0},    {1, 16, 0, 0},
};
static constexpr Buffering kBufferings[] = {
    {4, 2, 256}, {2, 2, 256}, {2, 2, 64}, {2, 1, 128}, {2, 1, 64}, {2, 1, 0}};

// An exact sum of 8-bit products needs registers beside its accumulator.
// Consumers that take turns with one set of them beat a rotated loop with two.
static constexpr Tiling kFlushingTilings[] = {
    {3, 128, 0, 1}, {3, 96, 0, 1}, {2, 128, 0, 1}};
static constexpr Tiling kEightBitTilings[] = {{3, 128, 1, 1},
                                              {3, 96, 1, 1},
                                              {3, 64, 1, 1},
                                              {2, 128, 1, 1},
                                              {2, 96, 1, 1}};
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
// With few rows, a second thread block keeps loading while the first changes
// tiles or merges parts.
static constexpr Tiling kShortSplitTilings[] = {{1, 128, 0, 0, 0, 0, 2},
                                                {1, 96, 0, 0, 0, 0, 2},
                                                {1, 64, 0, 0, 0, 0, 2},
                                                {1, 32, 0, 0, 0, 0, 2}};
// Four blocks of so many bytes, in flight on each SM, saturate the memory.
constexpr int64_t kSaturatingBytes = 16 << 10;

// A loop that adds a product to memory has registers for two consumers at most.
static constexpr Tiling kAddingTilings[] = {
    {2, 128, 1, 0, 0, 1}, {2, 128, 0, 0}, {2, 64, 1, 0, 0, 1}, {2, 64, 0, 0}};
static constexpr Buffering kAddingBufferings[] = {
    {4, 2, 64}, {3, 2, 64}, {3, 1, 64}, {2, 2, 64}, {2, 1, 64}};
// Single buffers hide no load, so they are for tiles that cannot shrink.
static constexpr Tiling kCrampedTilings[] = {{2, 128, 0, 0}};
static constexpr Buffering kCrampedBufferings[] = {{1, 1, 64}};

// Tiles of few rows keep one consumer busy, whose dots and softmax wait for
// each other. A second thread block on the SM fills the gaps.
static constexpr Tiling kShortTilings[] = {{1, 64, 1, 1, 0, 0, 2}};
static constexpr Buffering kShortBufferings[] = {
    {4, 2, 64}, {3, 2, 64}, {3, 1, 64}};

// Beside very wide queries, blocks of 64 in single buffers beat blocks of 32,
// whose dots wait for shared memory.
static constexpr Tiling kDeepTilings[] = {{2, 64, 0, 1}};
static constexpr Buffering kDeepBufferings[] = {{1, 1, 64}, {1, 1, 0}};

// Where each block's dots need the state that the block before left, there is
// nothing to rotate, and the consumers meet too often to take turns.
static constexpr Tiling kRecurrentTilings[] = {
    {2, 128, 0, 0}, {2, 64, 0, 0}, {1, 128, 0, 0}};
static constexpr Buffering kRecurrentBufferings[] = {
    {2, 1, 64}, {1, 1, 64}, {1, 1, 0}};

namespace {
/// What decides which schedules can suit a kernel.
struct Profile {
  explicit Profile(KernelOp kernel);

  int64_t getSize(Side side, const Schedule &schedule) const;
  bool leavesConsumerIdle(const Schedule &schedule) const;
  bool padsDot(const Schedule &schedule) const;
  bool hasOnlyShortDots() const;
  bool streamsWell(int64_t block) const;
  void measureStream(ForOp loop);

  DenseMap<StringAttr, OpenSize> openSizes;
  SmallVector<Type> products;
  /// What a split loop loads for each row of a block, and whether warps must
  /// copy or convert that.
  int64_t rowBytes = 0;
  bool handlesRows = false;
  bool splits = false, hasEightBitDot = false, flushes = false,
       hasWidth = false, hasBlock = false, hasDeepDot = false,
       addsInLoop = false, hasSoftmax = false, isRecurrent = false;
};
} // namespace

Profile::Profile(KernelOp kernel) {
  ValueSet scores;
  kernel.walk([&](SoftmaxStepOp step) {
    scores.insert_range(getSources(step.getScores(), [](Value value) {
      return isa<BlockArgument>(value) || value.getDefiningOp<DotOp>();
    }));
  });
  kernel.walk([&](Operation *op) {
    if (auto domain = dyn_cast<DomainOp>(op);
        domain && domain.getOpen() && domain.getRangeType()) {
      openSizes[domain.getRangeType().getAxis()] = *domain.getOpen();
      hasWidth |= domain.getOpen() == OpenSize::Width;
      hasBlock |= domain.getOpen() == OpenSize::Block;
    } else if (auto dot = dyn_cast<DotOp>(op)) {
      products.push_back(dot.getType());
      hasEightBitDot |= isEightBit(dot.getLhs().getType());
      flushes |= isEightBit(dot.getLhs().getType()) &&
                 !dot.getFastAccumulation() && !scores.contains(dot);
      isRecurrent |= multipliesState(dot);
      hasDeepDot |= !getSide(dot.getLhs().getType(), 1).axis &&
                    getCols(dot.getLhs().getType()) >= 384;
    } else if (auto loop = dyn_cast<ForOp>(op)) {
      if (loop.getSplit())
        measureStream(loop);
      hasSoftmax |= !!containsOp<SoftmaxStepOp>(loop);
      addsInLoop |=
          containsOp<DotOp>(loop) &&
          llvm::any_of(loop.getOps<StoreOp>(), [](StoreOp store) {
            return store.getAdds() && isMatrix(store.getValue().getType());
          });
    }
  });
}

void Profile::measureStream(ForOp loop) {
  splits = true;
  int64_t bytes = 0;
  for (LoadOp load : loop.getOps<LoadOp>()) {
    if (!isMatrix(load.getType()) || getSide(load.getType(), 1).axis)
      continue;
    int64_t element = load.getView().getType().getElementBytes();
    auto pages = load.getView().getDefiningOp<PagedOp>();
    bytes += element * getCols(load.getType());
    handlesRows |= element != 2 || gathersRows(load.getIndices()) ||
                   (pages && pages.getPageSize() % 8 != 0);
  }
  rowBytes = std::max(rowBytes, bytes);
}

/// Warps work best on large blocks. TMA does on the least that saturates.
bool Profile::streamsWell(int64_t block) const {
  return handlesRows ? block > 32 : (block - 32) * rowBytes < kSaturatingBytes;
}

int64_t Profile::getSize(Side side, const Schedule &schedule) const {
  auto open = openSizes.find(side.axis);
  return open == openSizes.end() ? side.size
                                 : getOpenSize(schedule, open->second);
}

/// Side by side, consumers are busy only if they share a dot that is too wide
/// for one.
bool Profile::leavesConsumerIdle(const Schedule &schedule) const {
  if (schedule.sideBySide)
    return llvm::none_of(products, [&](Type type) {
      return getSize(getSide(type, 1), schedule) > 256;
    });
  return !products.empty() && llvm::all_of(products, [&](Type type) {
    return getSize(getSide(type, 0), schedule) <=
           schedule.getRows() - kConsumerRows;
  });
}

bool Profile::hasOnlyShortDots() const {
  return hasSoftmax && leavesConsumerIdle({.consumers = 2}) &&
         leavesConsumerIdle({.sideBySide = 1});
}

/// Whether a dot whose rows are a block's fills neither the consumers' rows nor
/// their columns.
bool Profile::padsDot(const Schedule &schedule) const {
  int64_t all = int64_t{kConsumerRows} * schedule.consumers;
  return llvm::any_of(products, [&](Type type) {
    auto open = openSizes.find(getSide(type, 0).axis);
    return open != openSizes.end() && open->second == OpenSize::Block &&
           schedule.block % all != 0 &&
           (schedule.block != kConsumerRows ||
            getSize(getSide(type, 1), schedule) % all != 0);
  });
}

bool attn::fillsSm(KernelOp kernel) {
  Schedule schedule = Schedule::of(kernel);
  // Waiting in a queue pays only off the consumers' path, and in a loop of many
  // steps.
  if (containsOp<QueueOp>(kernel) &&
      (!schedule.gatherer || schedule.block > kConsumerRows))
    return false;
  return schedule.consumers > 1 && schedule.stages > 1 &&
         !schedule.sideBySide && !Profile(kernel).padsDot(schedule);
}

std::vector<Schedule> attn::listSchedules(KernelOp kernel) {
  Profile profile(kernel);
  std::vector<Schedule> schedules;
  auto add = [&](ArrayRef<Tiling> tilings, ArrayRef<Buffering> bufferings) {
    for (auto [consumers, block, rotate, guard, sideBySide, gatherer,
               residents] : tilings)
      for (int width = 256; width >= (profile.hasWidth ? 128 : 256); width /= 2)
        // With three consumers, two others fill the tensor cores while one
        // waits.
        for (int overlap =
                 rotate && consumers < 3 && (block > 64 || profile.addsInLoop)
                     ? 1
                     : 0;
             overlap >= 0; --overlap)
          for (auto [stages, tileStages, storeCols] : bufferings)
            schedules.push_back(
                {.consumers = consumers,
                 .block = block,
                 .width = width,
                 .stages = stages,
                 .tileStages = tileStages,
                 .storeCols = storeCols,
                 .rotate = rotate,
                 .pingPong = rotate || (sideBySide && !profile.splits),
                 .overlap = overlap,
                 .guard = guard,
                 .sideBySide = sideBySide,
                 .gatherer = gatherer,
                 .residents = residents});
  };
  if (profile.splits) {
    if (profile.hasOnlyShortDots())
      for (const Tiling &tiling : kShortSplitTilings)
        if (profile.streamsWell(tiling.block))
          add(tiling, kSplitBufferings);
    add(kSplitTilings, kSplitBufferings);
  } else if (profile.isRecurrent) {
    add(kRecurrentTilings, kRecurrentBufferings);
  } else if (profile.flushes) {
    add(kFlushingTilings, kEightBitBufferings);
  } else if (profile.hasEightBitDot && !profile.addsInLoop) {
    add(kEightBitTilings, kEightBitBufferings);
  } else if (profile.addsInLoop) {
    add(kAddingTilings, kAddingBufferings);
    add(kCrampedTilings, kCrampedBufferings);
  }
  if (!profile.splits && profile.hasOnlyShortDots())
    add(kShortTilings, kShortBufferings);
  add(kTilings, kBufferings);
  if (profile.hasSoftmax && profile.hasDeepDot)
    add(kDeepTilings, kDeepBufferings);
  add(kSmallTilings, kBufferings);
  // Without a softmax's chain of steps, consumers do well to take turns even if
  // nothing rotates.
  for (Schedule &schedule : schedules) {
    schedule.guard &= profile.hasSoftmax;
    if (!profile.hasSoftmax && !schedule.rotate && schedule.block > 32) {
      schedule.overlap = 1;
      schedule.pingPong = !profile.isRecurrent;
    }
  }

  llvm::erase_if(schedules, [&](const Schedule &schedule) {
    // Two stationary tiles of 256 columns leave room for blocks of 48 only, and
    // none for stores.
    bool isTight = schedule.block == 48;
    // A bias of 128 x 128, or a wider block, gains more than a buffer for
    // stores.
    bool mayStoreDirectly =
        profile.hasSoftmax && schedule.consumers == 2 &&
        ((schedule.block == 128 && schedule.rotate) || schedule.stages == 1);
    return profile.leavesConsumerIdle(schedule) ||
           (profile.isRecurrent &&
            (schedule.rotate ||
             (!profile.hasBlock && schedule.block != 128))) ||
           (isTight ? profile.hasSoftmax
                    : !schedule.storeCols && !mayStoreDirectly &&
                          !profile.isRecurrent);
  });
  auto pads = [&](const Schedule &schedule) {
    return profile.padsDot(schedule);
  };
  auto lastResorts = llvm::filter_to_vector(schedules, pads);
  llvm::erase_if(schedules, pads);
  llvm::append_range(schedules, lastResorts);
  for (auto [stages, tileStages] : {std::pair(1, 1), {1, 0}, {0, 0}})
    schedules.push_back({.consumers = 1,
                         .block = 16,
                         .width = 32,
                         .stages = stages,
                         .tileStages = tileStages,
                         .storeCols = 0,
                         .rotate = 0,
                         .guard = 0});
  return schedules;
}
