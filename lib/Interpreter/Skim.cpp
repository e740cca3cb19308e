//===- Skim.cpp - Counts a program's FLOPs and maps its blocks ------------===//
//
// Both need only the loops, ranges and masks to run. A dot counts by the share
// of its block that exists and is visible.
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

/// The first range that `index`, a loop's counter, moves.
static RangeOp findRange(Value index) {
  llvm::SetVector<Value> moved;
  moved.insert(index);
  for (Operation &op : *index.getParentBlock())
    if (auto range = dyn_cast<RangeOp>(op);
        range && moved.contains(range.getFirst()))
      return range;
    else if (llvm::any_of(
                 op.getOperands(),
                 [&](Value operand) { return moved.contains(operand); }) &&
             !isa<LoadOp>(op))
      moved.insert_range(op.getResults());
  return {};
}

namespace {
class Counter : public Machine {
public:
  Counter(attnrt::Call &call, KernelOp kernel);
  double flops = 0;
  /// If set, this gets the blocks, and the FLOPs are only theirs.
  std::vector<MappedBlock> *blocks = nullptr;

private:
  struct Loop {
    SmallVector<RangeOp> ranges;
    SmallVector<Value> masks;
  };

  void need(ValueRange roots);
  void runOp(Operation *op) override;
  void runParallel(ParallelOp op) override;
  double getVisibleShare(Operation *dot);

  DenseSet<Value> needed;
  DenseMap<Operation *, Loop> loops;
  /// How many parallel iterations the current one stands for.
  double weight = 1;
};
} // namespace

void Counter::need(ValueRange roots) {
  for (Value value : roots) {
    if (!needed.insert(value).second)
      continue;
    Operation *op = getOwner(value);
    bool isSwept =
        isa<SweepOp>(op) &&
        (isa<OpResult>(value) || cast<BlockArgument>(value).getArgNumber() > 1);
    if (isSwept || !getIncomingValues(value).empty())
      op->walk([&](Operation *inner) { need(inner->getOperands()); });
    else if (isa<OpResult>(value))
      need(op->getOperands());
  }
}

Counter::Counter(attnrt::Call &call, KernelOp kernel) : Machine(call, {}) {
  kernel.walk([&](Operation *op) {
    if (op->getNumRegions() == 0 || op == kernel)
      return;
    for (Value operand : op->getOperands())
      if (operand.getType().isIntOrIndex())
        need(operand);
    Loop &loop = loops[op];
    auto sweep = dyn_cast<SweepOp>(op);
    for (Value index : sweep ? sweep.getBody().getArguments().take_front()
                       : isa<ParallelOp>(op) ? op->getRegion(0).getArguments()
                                             : Block::BlockArgListType())
      if (RangeOp range = findRange(index))
        loop.ranges.push_back(range);
    if (sweep) {
      need(sweep.getClassify().front().back().getOperands());
      for (Operation &inner : sweep.getBody().front()) {
        auto repeated = isa<arith::OrIOp>(inner)
                            ? inner.getOperand(1).getDefiningOp<BroadcastOp>()
                            : BroadcastOp();
        if (repeated && repeated.getSource() == sweep.getIsFull())
          loop.masks.push_back(inner.getResult(0));
        if (auto step = dyn_cast<SoftmaxStepOp>(inner); step && step.getMask())
          loop.masks.push_back(step.getMask());
      }
    }
    llvm::for_each(loop.ranges, [&](Value range) { need(range); });
    need(loop.masks);
  });
}

double Counter::getVisibleShare(Operation *dot) {
  // From the inside out: a sweep's range, then the rows, which are a parallel
  // loop's last.
  SmallVector<RangeOp> ranges;
  for (Operation *op = dot; !isa<KernelOp>(op); op = op->getParentOp())
    for (RangeOp range : llvm::reverse(loops[op->getParentOp()].ranges))
      if (range->isBeforeInBlock(op))
        ranges.push_back(range);
  auto getExisting = [&](RangeOp range) {
    const std::vector<int64_t> &bounds = get(range).integers;
    return std::pair(
        std::clamp(bounds[1] - bounds[0], int64_t{0}, range.getSize()),
        std::clamp(bounds[2] - bounds[0], int64_t{0}, range.getSize()));
  };
  auto record = [&, all = ranges](bool isAllVisible) mutable {
    auto sweep = dyn_cast<SweepOp>(dot->getParentOp());
    if (!blocks || !sweep || all.size() < 2)
      return;
    auto [top, bottom] = getExisting(all[1]);
    auto [left, right] = getExisting(all[0]);
    int64_t row = getInteger(all[1]), col = getInteger(all[0]);
    blocks->push_back({describeLine(sweep), row + top, row + bottom, col + left,
                       col + right,
                       isAllVisible && getInteger(sweep.getIsFull())});
  };
  double share = 1;
  const Loop &loop = loops[dot->getParentOp()];
  auto fits = [&](Value mask) {
    return getRows(mask.getType()) == ranges[1].getSize() &&
           getCols(mask.getType()) == ranges[0].getSize();
  };
  if (ranges.size() > 1 && !loop.masks.empty() &&
      llvm::all_of(loop.masks, fits)) {
    Tiles masks = getAll(loop.masks);
    auto [top, bottom] = getExisting(ranges[1]);
    int64_t visible = 0, cols = getExisting(ranges[0]).second;
    for (int64_t i = top * masks[0]->cols; i < bottom * masks[0]->cols; ++i)
      visible +=
          i % masks[0]->cols < cols &&
          llvm::all_of(
              masks, [&](const TilePtr &mask) { return mask->integers[i]; });
    share =
        static_cast<double>(visible) / static_cast<double>(masks[0]->size());
    ranges.erase(ranges.begin(), ranges.begin() + 2);
    record(visible == (bottom - top) * cols);
  } else {
    record(true);
  }
  for (RangeOp range : ranges)
    share *= static_cast<double>(getExisting(range).second -
                                 getExisting(range).first) /
             static_cast<double>(range.getSize());
  return share;
}

void Counter::runOp(Operation *op) {
  if (op->getNumRegions() > 0 ||
      llvm::any_of(op->getResults(),
                   [&](Value result) { return needed.contains(result); }))
    Machine::runOp(op);
  // By the last op of a block, its masks are known.
  if (op->getNextNode() != op->getBlock()->getTerminator())
    return;
  std::optional<double> share;
  for (Operation &dot : *op->getBlock())
    if (isa<DotOp, hopper::MmaOp>(dot)) {
      RankedTensorType lhs = hopper::getTileType(dot.getOperand(0).getType());
      share = share ? *share : getVisibleShare(&dot);
      flops += 2 * weight * *share *
               static_cast<double>(
                   lhs.getNumElements() *
                   getCols(hopper::getTileType(dot.getResult(0).getType())));
    }
}

/// An index that steers nothing gives the same count for each of its values.
void Counter::runParallel(ParallelOp op) {
  Tiles indices(op.getNumOperands());
  std::function<void(size_t)> nest = [&](size_t axis) {
    if (axis == indices.size()) {
      runRegion(op.getRegion(), indices);
      return;
    }
    int64_t count = getInteger(op.getCounts()[axis]);
    Value index = op.getBody()->getArgument(axis);
    bool steers = needed.contains(index) && (!blocks || findRange(index));
    llvm::SaveAndRestore scaled(
        weight, steers ? weight : weight * static_cast<double>(count));
    for (int64_t i = 0; i < (steers ? count : std::min<int64_t>(count, 1));
         ++i) {
      indices[axis] = makeInteger(i);
      nest(axis + 1);
    }
  };
  nest(0);
}

static LogicalResult addSweeps(KernelOp kernel) {
  if (kernel.getOps<ParallelOp>().empty())
    return kernel.emitError(
        "FLOPs are counted on a parallel loop, and this IR has none left");
  auto pm = PassManager::on<KernelOp>(kernel.getContext());
  pm.addPass(createFuseTilesPass());
  pm.addPass(createSeparateIndicesPass());
  pm.addPass(createLoopInvariantCodeMotionPass());
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createCSEPass());
  pm.addPass(createSkipBlocksPass());
  return pm.run(kernel);
}

double attn::countFlops(attnrt::Call &call) {
  double flops = 0;
  withProgram(call, [&](ModuleOp module) {
    SmallVector<KernelOp> kernels = getKernels(module);
    ArrayRef counted = ArrayRef(kernels).drop_front(
        getProgram(module) ? getProgram(module).getReplays() : 0);
    for (KernelOp kernel : counted) {
      // Counting must not depend on whether the schedule skips blocks.
      Schedule schedule = Schedule::of(kernel);
      schedule.skip = 1;
      kernel.setScheduleAttr(ScheduleAttr::get(kernel.getContext(), schedule));
      if (failed(addSweeps(kernel)))
        return failure();
    }
    for (auto [kernel, run] : listRuns(call, counted)) {
      Counter counter(call, kernel);
      counter.run(kernel, run);
      flops += counter.flops;
    }
    return success();
  });
  return flops;
}

std::vector<MappedBlock> attn::mapBlocks(attnrt::Call &call,
                                         const InterpreterOptions &options) {
  std::vector<MappedBlock> blocks;
  auto map = [&](ModuleOp module) {
    SmallVector<KernelOp> kernels = getKernels(module);
    prepareMemory(call, kernels);
    for (auto [kernel, run] : listRuns(call, kernels)) {
      if (kernel.getSummarizes()) {
        Machine(call, options).run(kernel, run);
      } else if (run == 0) {
        if (failed(addSweeps(kernel)))
          return failure();
        Counter counter(call, kernel);
        counter.options = options;
        counter.blocks = &blocks;
        counter.run(kernel, run);
      }
    }
    return success();
  };
  withProgram(call, map, /*summarizesMasks=*/true);
  return blocks;
}
