//===- Schedules.cpp - The schedules of a kernel, and their cost ----------===//
//
// The compiler takes the cheapest one whose tiles fit an SM. So the program's
// own shape decides: narrow accumulators leave room for a third consumer, which
// hides more elementwise work, and wide ones force narrower blocks.
//
//===----------------------------------------------------------------------===//

#include "Schedules.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/IR/Flow.h"

#include <map>

using namespace mlir;
using namespace mlir::attn;

/// Four blocks of so many bytes, in flight on each SM, saturate the memory.
constexpr int64_t kSaturatingBytes = 16 << 10;

Profile::Profile(KernelOp kernel) : chip(getChip(kernel)) {
  takesTurns = containsOp<RunOp>(kernel);
  ValueSet scores;
  for (Operation *op : listOps(kernel))
    if (isa<SoftmaxStepOp, math::Exp2Op>(op))
      scores.insert_range(
          getSources(op->getOperand(isa<SoftmaxStepOp>(op)), [](Value value) {
            return isa<BlockArgument>(value) || value.getDefiningOp<DotOp>();
          }));
  for (DomainOp domain : listOps<DomainOp>(kernel))
    if (domain.getOpen() && domain.getRangeType())
      openSizes[domain.getRangeType().getAxis()] = *domain.getOpen();
  DenseMap<Value, int64_t> widths;
  for (DotOp dot : listOps<DotOp>(kernel)) {
    products.push_back(dot.getType());
    if (!openSizes.contains(getSide(dot.getType(), 1).axis))
      widestProduct = std::max(widestProduct,
                               widths[dot.getLhs()] += getCols(dot.getType()));
    bool isNarrow = isEightBit(dot.getLhs().getType()) && chip.hasFp8;
    hasEightBitDot |= isNarrow;
    flushes |= isNarrow && !dot.getFastAccumulation() && !scores.contains(dot);
    isRecurrent |= multipliesState(dot);
  }
  for (InvertOp inverse : listOps<InvertOp>(kernel))
    products.push_back(inverse.getType());
  // Without dots, the loads and stores tell how many rows there are to share.
  if (products.empty() && openSizes.empty())
    for (Operation *op : listOps(kernel))
      if (isa<LoadOp, StoreOp>(op))
        if (Type type = isa<LoadOp>(op) ? op->getResultTypes()[0]
                                        : op->getOperand(0).getType();
            isTile(type))
          products.push_back(type);
  isOneBlock = openSizes.empty() && !products.empty();
  for (ForOp loop : listOps<ForOp>(kernel)) {
    isOneBlock &= llvm::none_of(loop.getItems(), getAxis) && !isRecurrent &&
                  !containsOp<SoftmaxStepOp, LoadOp>(loop);
    if (loop.getSplit())
      measureStream(loop);
    measureDots(loop);
    hasSoftmax |= containsOp<SoftmaxStepOp>(loop);
    hasSeveralSums |= llvm::count_if(loop.getResultTypes(), isMatrix) > 1;
    for (StoreOp store : loop.getOps<StoreOp>()) {
      if (containsOp<DotOp>(loop) && store.getAdds() &&
          isMatrix(store.getValue().getType())) {
        addsInLoop = true;
        addedRows = getSide(store.getValue().getType(), 0);
      }
      keepsTiles |= store.getSparse();
    }
  }
}

/// Scores are the products from which another dot's operand is computed.
void Profile::measureDots(ForOp loop) {
  SmallVector<Value> operands;
  for (DotOp dot : loop.getOps<DotOp>())
    operands.append({dot.getLhs(), dot.getRhs()});
  ValueSet sources = getSourcesIn(loop.getBody(), operands);
  int64_t scores = 0, work = 0;
  for (DotOp dot : loop.getOps<DotOp>()) {
    scores += sources.contains(dot);
    work +=
        getCols(sources.contains(dot) ? dot.getLhs().getType() : dot.getType());
  }
  hasScores |= scores > 0;
  hasSeveralScores |= scores > 1;
  workPerScore = std::max(workPerScore, work);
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
    handlesRows |= !chip.hasTma || element != 2 ||
                   gathersRows(load.getIndices()) ||
                   (pages && pages.getPageSize() % 8 != 0);
  }
  rowBytes = std::max(rowBytes, bytes);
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
    return widestProduct <= chip.widestDot;
  return !products.empty() && llvm::all_of(products, [&](Type type) {
    return getSize(getSide(type, 0), schedule) <=
           schedule.getRows() - kConsumerRows;
  });
}

bool Profile::padsDot(const Schedule &schedule) const {
  int64_t all = int64_t{kConsumerRows} * schedule.consumers;
  return llvm::any_of(products, [&](Type type) {
    auto open = openSizes.find(getSide(type, 0).axis);
    return open != openSizes.end() && open->second == OpenSize::Block &&
           schedule.block % all != 0 &&
           (schedule.block != kConsumerRows ||
            (!hasGatherer(schedule) &&
             getSize(getSide(type, 1), schedule) % (chip.hasWgmma ? all : 64) !=
                 0));
  });
}

/// Leaves out the options that can do nothing for this kernel, or are known not
/// to pay.
bool Profile::makesSense(const Schedule &schedule) const {
  // Nothing runs under a dot that its warp waits for.
  if (!chip.hasWgmma && (schedule.rotate || schedule.overlap))
    return false;
  // A split loop waits for memory, a recurrence for its own state, and an exact
  // 8-bit sum needs the registers.
  if (schedule.rotate &&
      (splits || isRecurrent || isOneBlock || flushes || schedule.sideBySide))
    return false;
  if (schedule.guard &&
      (!hasSoftmax || splits || isRecurrent || schedule.sideBySide))
    return false;
  // With three consumers, two others fill the tensor cores while one waits.
  if (schedule.overlap && !isLoose(schedule) &&
      !(schedule.rotate && schedule.consumers == 2 &&
        (schedule.block > 64 || !hasSoftmax)))
    return false;
  if ((schedule.sideBySide && schedule.consumers != 2) ||
      ((addsInLoop || isRecurrent || isOneBlock) && schedule.consumers > 2))
    return false;
  // Each of a pair hides its own elementwise work under the other's dots.
  if (schedule.paired &&
      !(hasSeveralSums && schedule.consumers == 1 &&
        (isLoose(schedule) || (!chip.hasWgmma && !hasSoftmax)) &&
        !isRecurrent && !splits && !addsInLoop))
    return false;
  // Masks and 8-bit dots take 32 columns at a time.
  if (schedule.block == 48 && (hasSoftmax || hasEightBitDot))
    return false;
  // A second thread block fills the gaps of a lone consumer. In a split loop,
  // warps copy best in large blocks, and TMA in the least that saturates.
  bool hasOnlyShortDots =
      leavesConsumerIdle({.consumers = 2}) &&
      (isOneBlock || (hasSoftmax && leavesConsumerIdle({.sideBySide = 1})));
  // More real rows leave less time for each block's fixed costs.
  bool isTall =
      llvm::any_of(products, [](Type type) { return getRows(type) > 8; });
  bool streamsWell = handlesRows ? schedule.block > 32
                                 : (schedule.block - 32) * rowBytes <
                                       kSaturatingBytes << isTall;
  if (schedule.residents > 1 &&
      !(hasOnlyShortDots && streamsWell && schedule.consumers == 1))
    return false;
  auto isOpen = [&](OpenSize size) {
    return llvm::is_contained(llvm::make_second_range(openSizes), size);
  };
  return (!leavesConsumerIdle(schedule) ||
          (isOneBlock && !schedule.sideBySide)) &&
         (schedule.width == chip.widestDot || isOpen(OpenSize::Width)) &&
         (schedule.block == 128 || isOpen(OpenSize::Block));
}

/// A warp reads all of each right operand from shared memory, whatever the
/// schedule. So little is left to gain, and that is mostly in wide blocks.
Profile::Costs Profile::listCostsOfWarpDots(const Schedule &schedule) const {
  int consumers = schedule.consumers * schedule.residents + schedule.paired;
  // A second warp hides the first's elementwise work, and its waits.
  double exposed = consumers > 1 ? (consumers == 2 ? 2 : 0)
                                 : (addsInLoop  ? 9000.0
                                    : hasScores ? 5000.0
                                                : 1000.0) /
                                       std::max<int64_t>(workPerScore, 128);
  // A lone buffer refills while another dot runs, if there is one.
  double lone = splits || isRecurrent           ? 55
                : schedule.paired || !hasScores ? 25
                                                : 6;
  return {
      {"the barriers and left operands of each block", 1200.0 / schedule.block},
      {"blocks that do not divide the usual lengths",
       llvm::isPowerOf2_32(schedule.block) ? 0 : 5},
      {"narrow dots", schedule.width < chip.widestDot ? 2.5 : 0},
      {"elementwise work that no dot hides", exposed},
      {"a maximum in every block", hasSoftmax && !schedule.guard ? 4 : 0},
      {"work that both consumers do",
       schedule.sideBySide || leavesConsumerIdle(schedule) ? 130 : 0},
      {"blocks that serve only 64 rows", schedule.paired ? 3 : 0},
      {"few tiles in each turn",
       takesTurns && !hasScores && consumers > 1 ? 4 : 0},
      {"waiting for loads",
       schedule.stages < 2 ? lone : 0.25 * (4 - schedule.stages)},
      {"changing tiles", (schedule.tileStages == 0   ? 5
                          : schedule.tileStages == 1 ? 0.6
                                                     : 0) +
                             (chip.hasTma && schedule.storeCols == 0 ? 1 : 0)},
      {"padded dots", padsDot(schedule) ? 1000 : 0}};
}

Profile::Costs Profile::listCosts(const Schedule &schedule) const {
  if (!chip.hasWgmma)
    return listCostsOfWarpDots(schedule);
  // By the consumers on an SM: without rotation, and with it.
  constexpr double kExposed[][2] = {{310, 300}, {30, 10}, {26, 0}};
  int consumers =
      std::min(schedule.consumers * schedule.residents + schedule.paired, 3);
  double exposed = kExposed[consumers - 1][schedule.rotate] - schedule.overlap;
  // A softmax takes about as long as dots with 256 products for each score.
  if (hasSoftmax && schedule.rotate && schedule.consumers == 2)
    exposed += std::max<int64_t>(256 - workPerScore, 0) / 4.0;
  bool suitsGatherer = addsInLoop && schedule.block >= kConsumerRows &&
                       getSize(addedRows, schedule) >= kConsumerRows;
  bool groupsTooMuch =
      schedule.rotate && hasSeveralScores && !hasSoftmax && !suitsGatherer;
  double ragged = llvm::isPowerOf2_32(schedule.block) ? 0
                  : hasEightBitDot || splits          ? 5
                  : schedule.rotate                   ? 40
                                                      : 10;
  double stage = addsInLoop || schedule.paired || schedule.residents > 1
                     ? 2
                     : hasEightBitDot;
  double directStores = addsInLoop || keepsTiles || isRecurrent ? 200
                        : hasSoftmax && schedule.block == 128   ? 3
                                                                : 25;
  return {
      {"the barriers of each block", 640.0 * consumers / schedule.block},
      {"blocks that do not divide the usual lengths", ragged},
      {"narrow dots", (schedule.block <= 32 ? 120 : 0) +
                          (schedule.width < chip.widestDot ? 2.5 : 0)},
      {"elementwise work that no dot hides", exposed * (addsInLoop       ? 0.25
                                                        : hasEightBitDot ? 4
                                                                         : 1)},
      {"waiting for several dots at once", groupsTooMuch ? 25 : 0},
      {"a maximum in every block", hasSoftmax && !schedule.guard ? 11 : 0},
      {"work that both consumers do",
       handsOver(schedule)                                   ? 110
       : schedule.sideBySide || leavesConsumerIdle(schedule) ? 130
                                                             : 0},
      {"blocks that serve only 64 rows", schedule.paired ? 15 : 0},
      {"waiting for loads",
       schedule.stages < 2 ? 55 : stage * std::max(4 - schedule.stages, 0)},
      {"changing tiles",
       (schedule.tileStages < 2 ? 1.5 : 0) +
           (schedule.storeCols ? (256 - schedule.storeCols) / 320.0
                               : directStores)},
      {"padded dots", padsDot(schedule) ? 1000 : 0}};
}

/// Replaces each schedule by one for each of the `values` of an option.
static void vary(std::vector<Schedule> &schedules, int Schedule::*option,
                 ArrayRef<int> values) {
  for (const Schedule &schedule : std::exchange(schedules, {}))
    for (int value : values)
      schedules.emplace_back(schedule).*option = value;
}

std::vector<Schedule> Profile::listSchedules() const {
  std::vector<Schedule> tilings(1);
  std::multimap<double, Schedule> byCost;
  vary(tilings, &Schedule::consumers,
       llvm::to_vector(llvm::seq_inclusive(1, chip.mostConsumers)));
  vary(tilings, &Schedule::block, {128, 192, 96, 64, 48, 32, 16});
  vary(tilings, &Schedule::width, {chip.widestDot, chip.widestDot / 2});
  vary(tilings, &Schedule::residents, {2, 1});
  for (auto flag : {&Schedule::rotate, &Schedule::guard, &Schedule::overlap,
                    &Schedule::sideBySide, &Schedule::paired})
    vary(tilings, flag, {1, 0});
  llvm::erase_if(tilings,
                 [&](const Schedule &tiling) { return !makesSense(tiling); });

  // Stages, tile stages and columns of stores.
  SmallVector<std::array<int, 3>, 16> buffers = {
      {4, 2, 256}, {4, 1, 64}, {2, 2, 256}, {3, 2, 128}, {2, 2, 64}, {3, 2, 64},
      {2, 1, 128}, {2, 1, 64}, {3, 1, 64},  {2, 1, 0},   {1, 1, 64}, {1, 1, 0}};
  // Left operands can go straight to the registers of mma.sync.
  if (!chip.hasWgmma && !isOneBlock && !isRecurrent)
    buffers.append({{2, 0, 64}, {2, 0, 0}});
  for (Schedule schedule : tilings) {
    // In a gradient's narrow loops, a turn only delays the elementwise work.
    bool isNarrow = hasSeveralScores && !addsInLoop && workPerScore < 512;
    schedule.pingPong =
        isLoose(schedule) ? !isRecurrent && !isOneBlock && !isNarrow
                          : schedule.rotate || (schedule.sideBySide && !splits);
    schedule.pingPong &= chip.hasWgmma;
    schedule.gatherer = hasGatherer(schedule);
    // Where loads or a state set the pace, deeper rings only make some SMs
    // finish before others. But a strip's block takes less time than a load.
    int mostStages = splits ? 2 : !isRecurrent ? 4 : 4 - schedule.consumers;
    bool isPaced = splits || isRecurrent;
    for (auto [stages, tileStages, storeCols] : buffers) {
      schedule.stages = std::min(stages, mostStages);
      schedule.tileStages = std::min(tileStages, isPaced ? 1 : 2);
      schedule.storeCols = std::min(
          chip.hasTma ? storeCols : 0,
          isPaced || addsInLoop || keepsTiles || schedule.residents > 1 ? 64
                                                                        : 256);
      // A rotated loop holds one block while it loads the next.
      if (stages == 1 && schedule.rotate)
        continue;
      byCost.emplace(getCost(schedule), schedule);
      Schedule withoutTurns = schedule;
      withoutTurns.pingPong = 0;
      if (schedule.pingPong && handsOver(withoutTurns))
        byCost.emplace(getCost(withoutTurns), withoutTurns);
    }
  }
  std::vector<Schedule> schedules;
  llvm::append_range(schedules, llvm::make_second_range(byCost));
  if (isOneBlock)
    schedules.push_back({.consumers = 2,
                         .stages = 1,
                         .tileStages = 0,
                         .storeCols = 0,
                         .rotate = 0,
                         .pingPong = 0,
                         .guard = 0});
  // The last resorts hold less and less in shared memory.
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
