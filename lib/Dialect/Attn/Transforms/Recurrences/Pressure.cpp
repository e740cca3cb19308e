//===- Pressure.cpp - Orders a block so that few tiles are live -----------===//
//
//   %a = dot; %b = dot; %c = dot            %a = dot; store %a
//   store %a; store %b + %c           =>    %b = dot; %c = dot; store %b + %c
//
// A derived block first computes all that its source did, and holds most of it
// to the end. The best order is hard to find, so this is a beam search.
//
//===----------------------------------------------------------------------===//

#include "Parts.h"

using namespace mlir;
using namespace mlir::attn;

constexpr size_t kBeamWidth = 512;
/// Two consumers share a tile's columns, but each holds at least so many.
constexpr int64_t kLeastShare = 64;

/// Loaded tiles stay in shared memory, and masks are made where they are used.
static bool isHeld(Value value) {
  Operation *op = value.getDefiningOp();
  return op && isMatrix(value.getType()) && isReal(value) &&
         !isa<BroadcastOp, TransposeOp, SliceOp, arith::ExtFOp,
              arith::ConstantOp>(op) &&
         !(isa<LoadOp>(op) && !getElementTypeOrSelf(value).isF32());
}

static int64_t countHeld(Value value) {
  Type type = value.getType();
  int64_t cols = std::max(getCols(type) / 2, kLeastShare);
  return isHeld(value)
             ? countRegisters(makeTileType({getRows(type)}, {cols},
                                           getElementTypeOrSelf(type)),
                              1)
             : 0;
}

namespace {
/// An op that makes, reduces or stores a tile. The others go with their users.
struct Step {
  Operation *op;
  int64_t registers = 0;
  SmallVector<unsigned> inputs, users;
};

struct Order {
  bool isReady(ArrayRef<Step> steps, unsigned i) const {
    return !done[i] && areDone(steps[i].inputs);
  }
  bool areDone(ArrayRef<unsigned> steps) const {
    return llvm::all_of(steps, [&](unsigned i) { return done[i]; });
  }
  void append(ArrayRef<Step> steps, unsigned i) {
    done.set(i);
    ops.push_back(steps[i].op);
    live += steps[i].registers;
    for (unsigned input : steps[i].inputs)
      live -= areDone(steps[input].users) ? steps[input].registers : 0;
    peak = std::max(peak, live);
    sum += live;
  }

  llvm::BitVector done;
  SmallVector<Operation *> ops;
  int64_t live = 0, peak = 0, sum = 0;
};
} // namespace

static SmallVector<Step> listSteps(Block &block) {
  SmallVector<Step> steps;
  DenseMap<Operation *, SetVector<unsigned>> nearest;
  for (Operation &op : block.without_terminator()) {
    SetVector<unsigned> inputs;
    for (Value input : getInputs(&op))
      inputs.insert_range(nearest.lookup(input.getDefiningOp()));
    if (!isa<ReduceOp>(op) && isMemoryEffectFree(&op) &&
        llvm::none_of(op.getResults(), isHeld)) {
      nearest[&op] = inputs;
      continue;
    }
    nearest[&op].insert(steps.size());
    for (unsigned input : inputs)
      steps[input].users.push_back(steps.size());
    // A loop's next value takes the place of the last.
    bool isNext = llvm::is_contained(op.getUsers(), block.getTerminator());
    steps.push_back(
        {&op,
         isNext ? 0 : llvm::sum_of(llvm::map_range(op.getResults(), countHeld)),
         inputs.takeVector()});
  }
  return steps;
}

static void orderBlock(Block &block, int64_t available) {
  // What is held across a loop competes with that loop's own tiles. So it runs
  // as early as it can.
  auto loops = llvm::to_vector_of<Operation *>(block.getOps<ForOp>());
  if (!loops.empty())
    reorder(block.without_terminator(), loops);
  SmallVector<Step> steps = listSteps(block);
  std::vector<Order> beam{{llvm::BitVector(steps.size())}};
  Order given = beam[0];
  for (unsigned i : llvm::seq(steps.size()))
    given.append(steps, i);
  if (given.peak <= available)
    return;
  for (auto [i, step] : llvm::enumerate(steps))
    if (!loops.empty() && !loops.back()->isBeforeInBlock(step.op))
      beam[0].append(steps, i);
  while (!beam[0].done.all()) {
    std::vector<Order> longer;
    for (const Order &order : std::exchange(beam, {}))
      for (unsigned i : llvm::seq(steps.size()))
        if (order.isReady(steps, i))
          longer.emplace_back(order).append(steps, i);
    llvm::stable_sort(longer, [&](const Order &x, const Order &y) {
      return std::pair(std::max(x.peak, available), x.sum) <
             std::pair(std::max(y.peak, available), y.sum);
    });
    DenseSet<llvm::BitVector> seen;
    for (Order &order : longer)
      if (beam.size() < kBeamWidth && seen.insert(order.done).second)
        beam.push_back(std::move(order));
  }
  if (beam[0].peak < given.peak)
    reorder(block.without_terminator(), beam[0].ops);
}

void attn::orderForRegisters(KernelOp part) {
  // The rest is for vectors, masks and addresses.
  int64_t available = getChip(part).threadRegisters * 3 / 4;
  // With few loads, two blocks share an SM, and one consumer holds whole tiles.
  int64_t bytes = 0;
  for (LoadOp load : listOps<LoadOp>(part))
    bytes += isMatrix(load.getType()) ? countBytes(load.getType()) : 0;
  if (bytes < getChip(part).getSharedBytes(2))
    available /= 2;
  orderBlock(*getWork(part).getBody(), available);
  for (ForOp loop : listOps<ForOp>(part))
    orderBlock(*loop.getBody(),
               available -
                   llvm::sum_of(llvm::map_range(getInputs(loop), countHeld)) -
                   llvm::sum_of(llvm::map_range(loop.getResults(), countHeld)));
}
