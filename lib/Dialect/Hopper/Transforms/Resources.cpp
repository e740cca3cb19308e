//===- Resources.cpp - Counts shared memory and registers -----------------===//
//
// Registers are counted only at dots, softmax steps, scans, loads and loop
// edges. Between them, elementwise chains work on one element at a time.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Hopper/Transforms/Resources.h"

#include "Share.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::ValueSet;

/// For the operands on their way to mma.sync.
constexpr int64_t kPassingRegisters = 16;

int hopper::countResidents(attn::KernelOp kernel) {
  attn::Schedule schedule = attn::Schedule::of(kernel);
  return schedule.consumers == 1 && !hasPartner(kernel) &&
                 !attn::containsOp<attn::QueueOp>(kernel)
             ? schedule.residents
             : 1;
}

int hopper::getHelperRegisters(attn::KernelOp kernel) {
  // Reading indices, relaying tiles and dividing take more than the least.
  auto needsMore = [](Operation *op) {
    bool readsIndex =
        isa<attn::BoundsOp, attn::LoadOp, attn::FindOwnerOp>(op) &&
        op->getResult(0).getType().isInteger();
    bool relays = isa<RingOp>(op) && op->getNumOperands() > 0;
    bool divides = isa<attn::DivOp, attn::ModOp>(op) &&
                   !attn::getConstantNumber(op->getOperand(1)) &&
                   isa<ColumnsOp, ProduceColumnsOp>(op->getParentOp());
    bool copiesRows =
        isa<CopyRowsOp, attn::PagedOp>(op) ||
        (isa<FetchOp>(op) && attn::gathersRows(op->getOperands()));
    return readsIndex || relays || divides || copiesRows;
  };
  if (attn::Schedule::of(kernel).consumers + hasPartner(kernel) == 3)
    return 32;
  return llvm::any_of(attn::listOps(kernel), needsMore)
             ? 40
             : attn::getChip(kernel).fewestRegisters;
}

int hopper::getConsumerRegisters(attn::KernelOp kernel) {
  SmallVector<int> others{getHelperRegisters(kernel)};
  bool isPair = isPaired(kernel);
  if (hasPartner(kernel) && !isPair)
    others.push_back(kSmallPartnerRegisters);
  return attn::getChip(kernel).getConsumerRegisters(
      attn::Schedule::of(kernel).consumers + isPair, others,
      countResidents(kernel));
}

/// A mask takes a bit for each element, and frees what it was made from.
static bool isBits(Value value) {
  return attn::isMatrix(value.getType()) &&
         getElementTypeOrSelf(value).isInteger(1) &&
         llvm::any_of(
             attn::getSources(value, llvm::IsaPred<BlockArgument>),
             [](Value source) { return source.getDefiningOp<ReadVectorOp>(); });
}

/// Whether the lowering keeps no registers for this op's result, only for its
/// operands.
static bool isVirtual(Operation *op) {
  if (isa<attn::BroadcastOp, attn::IotaOp, attn::ExistsOp, attn::SliceOp,
          arith::ConstantOp>(op))
    return true;
  if (!op->hasTrait<OpTrait::Elementwise>() || isBits(op->getResult(0)))
    return false;
  auto isRepeated = [](Value value) {
    return isa_and_nonnull<attn::BroadcastOp, arith::ConstantOp>(
        value.getDefiningOp());
  };
  return isa<IntegerType>(getElementTypeOrSelf(op->getResult(0))) ||
         llvm::all_of(op->getOperands(), isRepeated);
}

static void addLive(Value value, ValueSet &live) {
  Operation *op = value.getDefiningOp();
  if (live.insert(value) && op && isVirtual(op))
    for (Value operand : op->getOperands())
      addLive(operand, live);
}

static int64_t countHeld(Value value, int64_t consumers) {
  if (Operation *op = value.getDefiningOp(); op && isVirtual(op))
    return 0;
  if (isa<attn::SoftmaxType>(value.getType()))
    return 4;
  if (!isa<RankedTensorType, PendingType>(value.getType()))
    return 0;
  int64_t registers =
      attn::countRegisters(getTileType(value.getType()), consumers);
  if (auto dot = value.getDefiningOp<MmaOp>(); dot && dot.addsAfterwards())
    return registers + std::min(registers, kMaxPartialCols / 2);
  return registers;
}

/// Walks `block` backwards. `live` is what outlives it.
static void measure(Block &block, ValueSet live, const attn::Schedule &schedule,
                    const Share &share, Resources &resources) {
  auto record = [&](const ValueSet &values, int64_t total = 0) {
    SmallVector<std::pair<Value, int64_t>> tiles;
    for (Value value : values)
      if (int64_t registers = countHeld(value, schedule.consumers);
          registers && share.has(value)) {
        tiles.emplace_back(value, registers);
        total += registers;
      }
    if (total > resources.tileRegisters) {
      resources.tileRegisters = total;
      resources.peakTiles = tiles;
    }
  };
  for (Operation &op : llvm::reverse(block)) {
    if (!share.runs(&op) && op.getNumRegions() == 0 &&
        !op.hasTrait<OpTrait::IsTerminator>())
      continue;
    // Weights take the place of their scores, unless a guard may need those
    // again.
    if (auto step = dyn_cast<attn::SoftmaxStepOp>(op)) {
      if (!schedule.guard || !step.hasHeadroom())
        live.remove(step.getWeights());
      live.insert(step.getScores());
    }
    // Integers from a table go into a mask one by one.
    bool gathersFloats =
        isa<attn::GatherOp>(op) && attn::isReal(op.getResult(0));
    if (isa<MmaOp, attn::SoftmaxStepOp, attn::ScanOp, ScanDownOp>(op) ||
        ((isa<attn::LoadOp>(op) || gathersFloats) &&
         attn::getCols(op.getResult(0).getType()) > 1))
      record(live, isa<MmaOp>(op) && !attn::getChip(&op).hasWgmma
                       ? kPassingRegisters
                       : 0);
    for (Value result : op.getResults())
      live.remove(result);
    ValueSet captured;
    getUsedValuesDefinedAbove(op.getRegions(), captured);
    for (Value value : captured)
      addLive(value, live);
    for (Region &region : op.getRegions())
      if (!region.empty() && !isa<ColumnsOp>(op))
        measure(region.front(), live, schedule, share, resources);
    // The indices of a fetch are the loader's.
    bool holdsNothing =
        isa<FetchOp>(op) || (isa<AwaitOp>(op) && op.use_empty());
    for (Value operand : holdsNothing ? ValueRange() : op.getOperands())
      addLive(operand, live);
    if (auto await = dyn_cast<AwaitOp>(op))
      if (auto dot = await.getPending().getDefiningOp<MmaOp>())
        addLive(dot.getLhs(), live);
    for (Value value : live)
      resources.registersBefore[&op] +=
          share.has(value) ? countHeld(value, schedule.consumers) : 0;
    if (op.hasTrait<OpTrait::IsTerminator>() &&
        !isQuietBranch(op.getParentOp()))
      record(live);
  }
}

std::string hopper::describeTile(Type holder) {
  RankedTensorType tile = getTileType(holder);
  return llvm::formatv("{0} x {1} {2}", attn::getRows(tile),
                       attn::getCols(tile), tile.getElementType());
}

int64_t hopper::getOverlayBytes(attn::KernelOp kernel) {
  int64_t bytes = 0;
  for (RingOp ring : kernel.getOps<RingOp>())
    bytes = std::max(bytes, ring.getOverlaid() ? ring.getBytes() : 0);
  return bytes;
}

Resources::Resources(attn::KernelOp kernel)
    : isPaired(hopper::isPaired(kernel)),
      handsOver(attn::containsOp<HandOverOp>(kernel)) {
  availableBytes = attn::getChip(kernel).getSharedBytes(countResidents(kernel));
  sharedBytes += getOverlayBytes(kernel);
  // A queue has the barriers of two buffers.
  int64_t buffers = attn::containsOp<attn::QueueOp>(kernel) ? 2 : 0;
  for (RingOp ring : kernel.getOps<RingOp>()) {
    sharedBytes += ring.getOverlaid() ? 0 : ring.getBytes();
    buffers += ring.getType().getDepth();
  }
  // Each buffer has two barriers.
  sharedBytes += 16 * std::max<int64_t>(buffers - kControlledBuffers, 0);
  attn::Schedule schedule = attn::Schedule::of(kernel);
  for (bool isPartners : {false, true})
    if (!isPartners || isPaired)
      measure(*kernel.getBody(), {}, schedule, Share(kernel, isPartners),
              *this);
  // A rotated loop holds the indices of two tiles.
  availableRegisters = getConsumerRegisters(kernel) -
                       (schedule.rotate && !hasPartner(kernel) ? 20 : 10);
  // Those chips have fewer instructions for uniform registers.
  if (!attn::getChip(kernel).hasTma)
    availableRegisters -= 4;
}
