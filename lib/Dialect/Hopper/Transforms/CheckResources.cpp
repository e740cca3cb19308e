//===- CheckResources.cpp - Refuses tiles that do not fit an SM -----------===//
//
// Registers are counted only at dots, softmax steps, scans, loads and loop
// edges. Between them, elementwise chains work on one element at a time.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

#include "mlir/Transforms/RegionUtils.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_CHECKRESOURCESPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

using ValueSet = llvm::SetVector<Value>;

/// Whether the lowering keeps no registers for this op's result, only for its
/// operands.
static bool isVirtual(Operation *op) {
  if (isa<attn::BroadcastOp, attn::IotaOp, attn::ExistsOp, attn::SliceOp,
          arith::ConstantOp>(op))
    return true;
  if (!op->hasTrait<OpTrait::Elementwise>())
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

static int64_t countRegisters(Value value, int64_t blockRows) {
  if (Operation *op = value.getDefiningOp(); op && isVirtual(op))
    return 0;
  if (isa<attn::SoftmaxType>(value.getType()))
    return 4;
  if (!isa<RankedTensorType, PendingType>(value.getType()))
    return 0;
  RankedTensorType tile = getTileType(value.getType());
  int64_t rows =
      attn::getRows(tile) == 1
          ? 1
          : 2 * llvm::divideCeilSigned(attn::getRows(tile), blockRows);
  int64_t cols = attn::getCols(tile) == 1
                     ? 1
                     : 2 * llvm::divideCeilSigned(attn::getCols(tile), 8);
  if (auto dot = value.getDefiningOp<MmaOp>();
      dot && dot.getAcc() &&
      attn::isEightBit(getTileType(dot.getRhs().getType())))
    return rows * cols + std::min(rows * cols, kMaxPartialCols / 2);
  return llvm::divideCeilSigned(
      rows * cols * std::min(tile.getElementTypeBitWidth(), 32U), 32);
}

/// Walks `block` backwards. `live` is what outlives it.
static void measure(Block &block, ValueSet live, const attn::Schedule &schedule,
                    Resources &resources) {
  auto record = [&](const ValueSet &values) {
    SmallVector<std::pair<Value, int64_t>> tiles;
    int64_t total = 0;
    for (Value value : values)
      if (int64_t registers = countRegisters(value, schedule.getRows())) {
        tiles.emplace_back(value, registers);
        total += registers;
      }
    if (total > resources.tileRegisters) {
      resources.tileRegisters = total;
      resources.peakTiles = tiles;
    }
  };
  for (Operation &op : llvm::reverse(block)) {
    // Weights take the place of their scores, unless a guard may need those
    // again.
    if (auto step = dyn_cast<attn::SoftmaxStepOp>(op)) {
      if (!schedule.guard || !step.hasHeadroom())
        live.remove(step.getWeights());
      live.insert(step.getScores());
    }
    if (isa<MmaOp, attn::SoftmaxStepOp, attn::ScanOp>(op) ||
        (isa<attn::LoadOp>(op) && attn::getCols(op.getResult(0).getType()) > 1))
      record(live);
    for (Value result : op.getResults())
      live.remove(result);
    ValueSet captured;
    getUsedValuesDefinedAbove(op.getRegions(), captured);
    for (Value value : captured)
      addLive(value, live);
    for (Region &region : op.getRegions())
      if (!region.empty())
        measure(region.front(), live, schedule, resources);
    for (Value operand : op.getOperands())
      addLive(operand, live);
    if (auto await = dyn_cast<AwaitOp>(op))
      if (auto dot = await.getPending().getDefiningOp<MmaOp>())
        addLive(dot.getLhs(), live);
    if (op.hasTrait<OpTrait::IsTerminator>())
      record(live);
  }
}

Resources::Resources(attn::KernelOp kernel) {
  for (RingOp ring : kernel.getOps<RingOp>())
    sharedBytes += getSharedBytes(ring.getType());
  attn::Schedule schedule = attn::Schedule::of(kernel);
  measure(*kernel.getBody(), {}, schedule, *this);
  // A rotated loop holds the indices of two tiles.
  availableRegisters =
      getConsumerRegisters(kernel) - (schedule.rotate ? 20 : 10);
}

static std::string describe(RankedTensorType tile) {
  return llvm::formatv("{0} x {1} {2}", attn::getRows(tile),
                       attn::getCols(tile), tile.getElementType());
}

namespace {
struct CheckResources : hopper::impl::CheckResourcesPassBase<CheckResources> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    attn::KernelOp kernel = getOperation();
    Resources resources(kernel);
    // Fewer buffers cannot cure the registers, so those are reported first.
    int64_t available = resources.availableRegisters;
    bool fitsRegisters = resources.tileRegisters <= available || allowSpills;
    if (fitsRegisters && resources.sharedBytes > kSharedBytes) {
      InFlightDiagnostic error =
          emitError(kernel.getLoc(), "this schedule needs ")
          << resources.sharedBytes << " bytes of shared memory, and an SM has "
          << kSharedBytes
          << "; lower 'block', 'stages', 'tile_stages', 'store_cols' or "
             "'consumers'";
      for (RingOp ring : kernel.getOps<RingOp>())
        error.attachNote(ring.getLoc())
            << "'" << ring.getLabel() << "' takes "
            << getSharedBytes(ring.getType())
            << " bytes: " << ring.getType().getDepth() << " of "
            << describe(ring.getType().getTile());
      return signalPassFailure();
    }
    if (fitsRegisters)
      return;
    InFlightDiagnostic error =
        emitError(kernel.getLoc(), "this schedule needs ")
        << resources.tileRegisters << " registers a thread for tiles, and has "
        << available
        << "; lower 'block' or 'consumers', or turn off 'overlap', 'guard' or "
           "'rotate'";
    for (auto [value, registers] : resources.peakTiles)
      if (registers >= 8)
        error.attachNote(value.getLoc())
            << "this tile of " << describe(getTileType(value.getType()))
            << " takes " << registers;
    signalPassFailure();
  }
  using CheckResourcesPassBase::CheckResourcesPassBase;
};
} // namespace
