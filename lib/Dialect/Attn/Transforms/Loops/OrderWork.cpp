//===- OrderWork.cpp - Finds an order that holds few tiles at once --------===//
//
//   %x = dot ...                 %x = dot ...
//   %y = dot ...         =>      %s = reduce %x
//   %s = reduce %x               %y = dot ...
//
// A state leaves few registers for the rest of a chunk, and a derived loop has
// dozens of tiles. A step that frees as much as it takes is done at once, and a
// beam search chooses among the others.
//
// A consumer with a strip of its own waits for nobody. If its registers allow,
// it starts each dot as soon as it can, and does the other work under it.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

#include <map>

namespace mlir::attn {
#define GEN_PASS_DEF_ORDERWORKPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// Shares of a consumer's registers. Up to the first, the source's own order
/// stays. Beyond the second, a dot is repeated where that lets its result go.
constexpr double kEnough = 0.45, kTooMany = 0.835;
/// The shared memory that stores, exchanges and barriers are expected to take.
constexpr int64_t kOtherBytes = 19 << 10;
constexpr size_t kBeamWidth = 48, kMostSteps = 600;
/// A parallel iteration with so many dots of its own is ordered too.
constexpr unsigned kManyDots = 4;

namespace {
/// An op that takes registers or has an effect, or a carried value.
struct Step {
  Operation *op = nullptr;
  int64_t registers = 0, bytes = 0;
  SmallVector<unsigned> inputs, users;
  /// The effects that must stay before this one.
  SmallVector<unsigned> earlier;
};

/// The start of an order.
struct Order {
  bool isReady(unsigned step) const;
  int64_t countFreed(unsigned step, int64_t Step::*unit) const;
  void take(unsigned step);
  void takeFreeSteps();
  bool operator<(const Order &other) const {
    return std::tie(overdraft, peak, strain, taken) <
           std::tie(other.overdraft, other.peak, other.strain, other.taken);
  }

  ArrayRef<Step> steps;
  llvm::BitVector isDone = llvm::BitVector(steps.size());
  SmallVector<unsigned> taken;
  /// Registers. The peak starts at what is few enough, as less gains nothing.
  int64_t held = 0, peak = 0;
  /// The bytes of shared memory that are left, and the most that were missing.
  int64_t spare = 0, overdraft = 0;
  /// The sum of the squares of what was held after each choice.
  int64_t strain = 0;
};
} // namespace

/// Whether `op` takes no registers until its result is used.
static bool isLazy(Operation *op) {
  if (isa<arith::ExtFOp>(op))
    return !!op->getOperand(0).getDefiningOp<LoadOp>();
  if (auto load = dyn_cast<LoadOp>(op); load && isCrowdedOut(load))
    return false;
  return isPure(op) && op->getNumRegions() == 0 && op->getNumResults() == 1 &&
         (isa<LoadOp, BroadcastOp, TransposeOp>(op) ||
          !isa<FloatType, SoftmaxType>(getElementTypeOrSelf(op->getResult(0))));
}

/// Whether all users of a tile are dots that read it from shared memory.
static bool isStaged(Value tile, int64_t consumers) {
  return isMatrix(tile.getType()) &&
         llvm::all_of(tile.getUses(), [&](OpOperand &use) {
           Operation *user = use.getOwner();
           if (isa<TransposeOp>(user))
             return llvm::all_of(user->getUsers(), llvm::IsaPred<DotOp>);
           return isa<DotOp>(user) &&
                  (use.getOperandNumber() == 1 ||
                   (use.getOperandNumber() == 0 &&
                    getRows(tile.getType()) < kConsumerRows * consumers &&
                    getCols(tile.getType()) % 128 == 0));
         });
}

/// Two consumers share a tile by its rows or by 64 columns each, if they can.
static int64_t countHeld(Type type, int64_t consumers) {
  if (!isTile(type))
    return 0;
  if (!isMatrix(type))
    return std::max<int64_t>(Holding(type, consumers).ownCols, 2);
  if (getRows(type) <= kConsumerRows && getCols(type) % 128 == 0)
    type = cast<RankedTensorType>(type).cloneWithEncoding(
        HeldAttr::get(type.getContext(), /*isByColumns=*/true));
  return countRegisters(type, consumers);
}

/// Whether a loop takes many dots of tiles that it does not load itself.
static bool isOverOneBlock(Operation *loop) {
  return isa<SweepOp>(loop) && !containsOp<LoadOp, GatherOp>(loop) &&
         listOps<DotOp>(loop).size() >= kManyDots &&
         !containsOp<StoreOp, ScatterOp>(loop);
}

/// Writes to different tensors may pass each other, but in a loop that only
/// misleads the search. What is held across a loop competes with its own tiles.
static bool mustFollow(Operation *op, Operation *earlier) {
  if (isOverOneBlock(earlier))
    return true;
  return !isMemoryEffectFree(op) &&
         !(isWrite(op) && isWrite(earlier) &&
           isa<ParallelOp>(op->getParentOp()) &&
           getStorage(op->getOperand(1)) != getStorage(earlier->getOperand(1)));
}

static std::vector<Step> listSteps(Block &body, int64_t consumers) {
  std::vector<Step> steps;
  // The steps whose results each value needs.
  DenseMap<Value, SetVector<unsigned>> needs;
  for (Value carried : body.getArguments()) {
    needs[carried].insert(steps.size());
    steps.push_back({.registers = countHeld(carried.getType(), consumers)});
  }
  SmallVector<unsigned> effects;
  for (Operation &op : body) {
    SetVector<unsigned> inputs;
    for (Value input : getInputs(&op))
      inputs.insert_range(needs.lookup(input));
    if (isLazy(&op)) {
      needs[op.getResult(0)] = inputs;
      continue;
    }
    Step step{.op = &op, .inputs = llvm::to_vector(inputs)};
    for (Value result : op.getResults()) {
      int64_t held = countHeld(result.getType(), consumers);
      // Buffers count a little too, or the search would hoard them.
      step.registers += isStaged(result, consumers) ? held / 4 : held;
      step.bytes +=
          isStaged(result, consumers) ? countBytes(result.getType()) : 0;
      needs[result].insert(steps.size());
    }
    for (unsigned input : inputs)
      steps[input].users.push_back(steps.size());
    step.earlier = llvm::filter_to_vector(effects, [&](unsigned other) {
      return mustFollow(&op, steps[other].op);
    });
    if (!isMemoryEffectFree(&op) || isOverOneBlock(&op))
      effects.push_back(steps.size());
    steps.push_back(step);
  }
  return steps;
}

/// The terminator is never taken, so what it passes on stays held.
bool Order::isReady(unsigned step) const {
  return step + 1 < steps.size() && !isDone[step] &&
         llvm::all_of(llvm::concat<const unsigned>(steps[step].earlier,
                                                   steps[step].inputs),
                      [&](unsigned input) { return isDone[input]; });
}

int64_t Order::countFreed(unsigned step, int64_t Step::*unit) const {
  int64_t freed = 0;
  for (unsigned input : steps[step].inputs)
    if (llvm::all_of(steps[input].users, [&](unsigned user) {
          return user == step || isDone[user];
        }))
      freed += steps[input].*unit;
  return freed;
}

void Order::take(unsigned step) {
  held += steps[step].registers - countFreed(step, &Step::registers);
  peak = std::max(peak, held);
  spare += countFreed(step, &Step::bytes) - steps[step].bytes;
  overdraft = std::max(overdraft, -spare);
  isDone.set(step);
  taken.push_back(step);
}

/// Vectors count as free, since they are what lets large tiles go.
void Order::takeFreeSteps() {
  for (size_t before = 0; before != taken.size();) {
    before = taken.size();
    for (unsigned step = 0; step < steps.size(); ++step)
      if (isReady(step) && steps[step].bytes <= std::max<int64_t>(spare, 0) &&
          steps[step].registers <= countFreed(step, &Step::registers) + 2)
        take(step);
  }
}

static Order searchFrom(Order start) {
  for (unsigned carried = 0; !start.steps[carried].op; ++carried)
    start.take(carried);
  start.takeFreeSteps();
  // Orders compete with those that have come as far.
  std::vector<std::vector<Order>> byLength(start.steps.size());
  byLength[start.taken.size()].push_back(start);
  for (std::vector<Order> &orders : llvm::drop_end(byLength)) {
    llvm::sort(orders);
    DenseSet<llvm::BitVector> seen;
    for (const Order &order : std::exchange(orders, {})) {
      if (seen.size() == kBeamWidth || !seen.insert(order.isDone).second)
        continue;
      for (unsigned step = 0; step < order.steps.size(); ++step) {
        if (!order.isReady(step))
          continue;
        Order next = order;
        next.take(step);
        next.takeFreeSteps();
        next.strain += next.held * next.held;
        byLength[next.taken.size()].push_back(std::move(next));
      }
    }
  }
  return *llvm::min_element(byLength.back());
}

/// False if the body still holds too much.
static bool orderWork(Block &body) {
  const attnrt::Chip &chip = getChip(body.getParentOp());
  int64_t registers = chip.getConsumerRegisters(2);
  // A consumer that shares its SM holds whole tiles.
  int residents = Schedule::of(body.getParentOp()).residents;
  std::vector<Step> steps = listSteps(body, 2 / residents);
  Order empty{.steps = steps,
              .peak = std::lround(kEnough * registers),
              .spare = chip.getSharedBytes(residents) - kOtherBytes};
  // Each load needs one buffer at least.
  for (LoadOp load : body.getOps<LoadOp>())
    if (isMatrix(load.getType()) && !isCrowdedOut(load))
      empty.spare -= countBytes(load.getType());
  Order own = empty;
  for (unsigned step = 0; step + 1 < steps.size(); ++step)
    own.take(step);
  bool searches = own.peak > empty.peak && steps.size() <= kMostSteps;
  Order best = searches ? searchFrom(empty) : own;
  if (std::tie(best.overdraft, best.peak) >= std::tie(own.overdraft, own.peak))
    return own.peak <= kTooMany * registers;
  reorder(body, llvm::map_to_vector(
                    best.taken, [&](unsigned step) { return steps[step].op; }));
  return best.peak <= kTooMany * registers;
}

/// Takes the dots in rounds. Each round has those that wait only for earlier
/// rounds, and then all that can be done while they run.
static SmallVector<Operation *> orderByRounds(Block &body) {
  // How many dots, one after the other, an op waits for.
  DenseMap<Operation *, int64_t> depths;
  std::multimap<std::pair<int64_t, int>, Operation *> rounds;
  int64_t ofEffects = 0;
  for (Operation &op : body.without_terminator()) {
    int64_t depth = isMemoryEffectFree(&op) ? 0 : ofEffects;
    for (Value input : getInputs(&op))
      if (input.getParentBlock() == &body && input.getDefiningOp())
        depth = std::max(depth, depths[input.getDefiningOp()] +
                                    isResultOf<DotOp>(input));
    depths[&op] = depth;
    ofEffects = isMemoryEffectFree(&op) ? ofEffects : depth;
    // A loaded tile that is transposed into registers frees its buffer.
    bool freesBuffer = isa<TransposeOp>(op) &&
                       isMatrix(op.getResultTypes()[0]) &&
                       llvm::none_of(op.getUsers(), llvm::IsaPred<DotOp>);
    // ptxas would serialise the dots, if a state changed while they run.
    bool readsState =
        isPure(&op) && llvm::any_of(op.getOperands(), [](Value operand) {
          return isa<BlockArgument>(operand) && isMatrix(operand.getType());
        });
    if (freesBuffer || !(isLazy(&op) || isa<arith::ExtFOp>(op)))
      rounds.emplace(std::pair(depth, isa<DotOp>(op) ? 1
                                      : readsState   ? 0
                                                     : 2),
                     &op);
  }
  return llvm::to_vector(llvm::make_second_range(rounds));
}

static int64_t findPeak(Block &body, int64_t consumers) {
  std::vector<Step> steps = listSteps(body, consumers);
  Order order{.steps = steps};
  for (unsigned step = 0; step + 1 < steps.size(); ++step)
    order.take(step);
  return order.peak;
}

/// False, with the body as it was, if the registers do not suffice.
static bool overlapDots(Block &body) {
  auto before = llvm::to_vector(llvm::make_pointer_range(body));
  reorder(body, orderByRounds(body));
  bool fits = findPeak(body, Schedule::of(body.getParentOp()).consumers) <=
              getChip(body.getParentOp()).getConsumerRegisters(2);
  if (!fits)
    reorder(body, before);
  return fits;
}

/// Whether `value` is a dot of loaded tiles, perhaps combined with further
/// loads and with vectors, and so can be made again from what is there anyway.
static bool isRepeatable(Value value, unsigned depth = 0) {
  auto isAtHand = [](Value operand) {
    while (isa_and_nonnull<TransposeOp, arith::ExtFOp>(operand.getDefiningOp()))
      operand = operand.getDefiningOp()->getOperand(0);
    return isa_and_nonnull<LoadOp, BroadcastOp>(operand.getDefiningOp());
  };
  Operation *op = value.getDefiningOp();
  if (isa_and_nonnull<DotOp>(op))
    return llvm::all_of(op->getOperands(), isAtHand);
  if (depth == 2 ||
      !isa_and_nonnull<arith::MulFOp, arith::AddFOp, arith::SubFOp>(op))
    return false;
  auto others =
      llvm::filter_to_vector(op->getOperands(), std::not_fn(isAtHand));
  return others.size() == 1 && others[0].getParentBlock() == op->getBlock() &&
         isRepeatable(others[0], depth + 1);
}

/// Gives each user of such a value its own copy.
static void repeatDots(Block &body) {
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body))))
    if (op->getNumResults() == 1 && isRepeatable(op->getResult(0)))
      for (OpOperand *use : llvm::to_vector(
               llvm::make_pointer_range(llvm::drop_begin(op->getUses()))))
        use->set(OpBuilder(op).clone(*op)->getResult(0));
}

namespace {
struct OrderWork : attn::impl::OrderWorkPassBase<OrderWork> {
  void runOnKernel(KernelOp kernel) override {
    kernel.walk([&](Operation *loop) {
      // A load of an output must stay before the store.
      if (!isa<SweepOp, ParallelOp>(loop) || kernel.getUpdated())
        return;
      Block &body = loop->getRegions().back().front();
      auto dots = body.getOps<DotOp>();
      auto sweeps = llvm::to_vector_of<Operation *>(body.getOps<SweepOp>());
      if (isOverOneBlock(loop)) {
        orderWork(body);
        return;
      }
      if (!sweeps.empty() && llvm::all_of(sweeps, isOverOneBlock)) {
        reorder(body.without_terminator(), sweeps);
        orderWork(body);
        return;
      }
      if (isa<SweepOp>(loop)
              ? llvm::none_of(dots, multipliesState)
              : !llvm::hasNItemsOrMore(dots, sweeps.empty() ? 2 : kManyDots))
        return;
      // All of a strip's tiles have its rows.
      bool isStrip =
          isa<SweepOp>(loop) && llvm::all_of(dots, [](DotOp dot) {
            return getRows(dot.getType()) == Schedule::of(dot).getRows();
          });
      if ((isStrip && overlapDots(body)) || orderWork(body))
        return;
      repeatDots(body);
      orderWork(body);
    });
  }
};
} // namespace
