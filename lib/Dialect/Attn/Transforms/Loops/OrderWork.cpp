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
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_ORDERWORKPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// Shares of a consumer's registers. Up to the first, the source's own order
/// stays. Beyond the second, a dot is repeated where that lets its result go.
constexpr double kEnough = 0.6, kTooMany = 0.835;
/// The shared memory that stores, exchanges and barriers are expected to take.
constexpr int64_t kOtherBytes = 19 << 10;
constexpr size_t kBeamWidth = 48, kMostSteps = 600;

namespace {
/// An op that takes registers or has an effect, or a carried value.
struct Step {
  Operation *op = nullptr;
  int64_t registers = 0, bytes = 0;
  SmallVector<unsigned> inputs, users;
  /// The store before this one, or -1.
  int earlier = -1;
};

/// The start of an order.
struct Order {
  bool operator<(const Order &other) const {
    return std::tie(overdraft, peak, strain, steps) <
           std::tie(other.overdraft, other.peak, other.strain, other.steps);
  }

  llvm::BitVector isDone;
  SmallVector<unsigned> steps;
  /// Registers. The peak starts at what is few enough, as less gains nothing.
  int64_t held = 0, peak = 0;
  /// The bytes of shared memory that are left, and the most that were missing.
  int64_t spare = 0, overdraft = 0;
  /// The sum of the squares of what was held after each choice.
  int64_t strain = 0;
};

class Orderer {
public:
  explicit Orderer(Block &body);
  /// False if the body still holds too much.
  bool run();

private:
  bool isReady(const Order &order, unsigned step) const;
  int64_t countFreed(const Order &order, unsigned step,
                     int64_t Step::*unit = &Step::registers) const;
  void take(Order &order, unsigned step) const;
  void takeFreeSteps(Order &order) const;
  Order search() const;

  Block &body;
  std::vector<Step> steps;
  int64_t registers = getChip(body.getParentOp()).getConsumerRegisters(2);
  /// Only the carried values are held, and each load has one buffer.
  Order start{.peak = std::lround(kEnough * registers),
              .spare =
                  getChip(body.getParentOp()).getSharedBytes() - kOtherBytes};
};
} // namespace

/// Whether `op` takes no registers until its result is used.
static bool isLazy(Operation *op) {
  if (isa<arith::ExtFOp>(op))
    return !!op->getOperand(0).getDefiningOp<LoadOp>();
  return isPure(op) && op->getNumRegions() == 0 && op->getNumResults() == 1 &&
         (isa<LoadOp, BroadcastOp, TransposeOp>(op) ||
          !isa<FloatType, SoftmaxType>(getElementTypeOrSelf(op->getResult(0))));
}

/// Whether all users of a tile are dots that read it from shared memory.
static bool isStaged(Value tile) {
  return isMatrix(tile.getType()) &&
         llvm::all_of(tile.getUses(), [&](OpOperand &use) {
           Operation *user = use.getOwner();
           if (isa<TransposeOp>(user))
             return llvm::all_of(user->getUsers(), llvm::IsaPred<DotOp>);
           return isa<DotOp>(user) && (use.getOperandNumber() == 1 ||
                                       (use.getOperandNumber() == 0 &&
                                        getCols(tile.getType()) % 128 == 0));
         });
}

/// Two consumers share a tile by its rows or by 64 columns each, if they can.
static int64_t countHeld(Type type) {
  if (!isTile(type))
    return 0;
  if (!isMatrix(type))
    return std::max<int64_t>(Holding(type, 2).ownCols, 2);
  if (getRows(type) <= kConsumerRows && getCols(type) % 128 == 0)
    type = cast<RankedTensorType>(type).cloneWithEncoding(
        HeldAttr::get(type.getContext(), /*isByColumns=*/true));
  return countRegisters(type, 2);
}

Orderer::Orderer(Block &body) : body(body) {
  // The steps whose results each value needs.
  DenseMap<Value, SetVector<unsigned>> needs;
  for (Value carried : body.getArguments()) {
    needs[carried].insert(steps.size());
    steps.push_back({.registers = countHeld(carried.getType())});
  }
  int lastEffect = -1;
  for (Operation &op : body) {
    SetVector<unsigned> inputs;
    for (Value input : getInputs(&op))
      inputs.insert_range(needs.lookup(input));
    if (isa<LoadOp>(op) && isMatrix(op.getResult(0).getType()))
      start.spare -= countBytes(op.getResult(0).getType());
    if (isLazy(&op)) {
      needs[op.getResult(0)] = inputs;
      continue;
    }
    Step step{.op = &op, .inputs = llvm::to_vector(inputs)};
    for (Value result : op.getResults()) {
      int64_t held = countHeld(result.getType());
      // Buffers count a little too, or the search would hoard them.
      step.registers += isStaged(result) ? held / 4 : held;
      step.bytes += isStaged(result) ? countBytes(result.getType()) : 0;
      needs[result].insert(steps.size());
    }
    for (unsigned input : inputs)
      steps[input].users.push_back(steps.size());
    if (!isMemoryEffectFree(&op))
      step.earlier = std::exchange(lastEffect, steps.size());
    steps.push_back(step);
  }
  start.isDone.resize(steps.size());
  for (unsigned step = 0; step < body.getNumArguments(); ++step)
    take(start, step);
}

/// The terminator is never taken, so what it passes on stays held.
bool Orderer::isReady(const Order &order, unsigned step) const {
  auto isDone = [&](unsigned other) { return order.isDone[other]; };
  return step + 1 < steps.size() && !isDone(step) &&
         (steps[step].earlier < 0 || isDone(steps[step].earlier)) &&
         llvm::all_of(steps[step].inputs, isDone);
}

int64_t Orderer::countFreed(const Order &order, unsigned step,
                            int64_t Step::*unit) const {
  int64_t freed = 0;
  for (unsigned input : steps[step].inputs)
    if (llvm::all_of(steps[input].users, [&](unsigned user) {
          return user == step || order.isDone[user];
        }))
      freed += steps[input].*unit;
  return freed;
}

void Orderer::take(Order &order, unsigned step) const {
  order.held += steps[step].registers - countFreed(order, step);
  order.peak = std::max(order.peak, order.held);
  order.spare += countFreed(order, step, &Step::bytes) - steps[step].bytes;
  order.overdraft = std::max(order.overdraft, -order.spare);
  order.isDone.set(step);
  order.steps.push_back(step);
}

/// Vectors count as free, since they are what lets large tiles go.
void Orderer::takeFreeSteps(Order &order) const {
  for (size_t before = 0; before != order.steps.size();) {
    before = order.steps.size();
    for (unsigned step = 0; step < steps.size(); ++step)
      if (isReady(order, step) &&
          steps[step].bytes <= std::max<int64_t>(order.spare, 0) &&
          steps[step].registers <= countFreed(order, step) + 2)
        take(order, step);
  }
}

Order Orderer::search() const {
  Order first = start;
  takeFreeSteps(first);
  // Orders compete with those that have come as far.
  std::vector<std::vector<Order>> byLength(steps.size());
  byLength[first.steps.size()].push_back(first);
  for (std::vector<Order> &orders : byLength) {
    llvm::sort(orders);
    DenseSet<llvm::BitVector> seen;
    for (const Order &order : orders) {
      if (seen.size() == kBeamWidth || !seen.insert(order.isDone).second)
        continue;
      for (unsigned step = 0; step < steps.size(); ++step) {
        if (!isReady(order, step))
          continue;
        Order next = order;
        take(next, step);
        takeFreeSteps(next);
        next.strain += next.held * next.held;
        byLength[next.steps.size()].push_back(std::move(next));
      }
    }
    if (&orders != &byLength.back())
      orders = {};
  }
  return byLength.back().front();
}

bool Orderer::run() {
  Order own = start;
  for (size_t step = start.steps.size(); step + 1 < steps.size(); ++step)
    take(own, step);
  bool searches = own.peak > start.peak && steps.size() <= kMostSteps;
  Order best = searches ? search() : own;
  if (std::tie(best.overdraft, best.peak) >= std::tie(own.overdraft, own.peak))
    return own.peak <= kTooMany * registers;
  reorder(body, llvm::map_to_vector(
                    best.steps, [&](unsigned step) { return steps[step].op; }));
  return best.peak <= kTooMany * registers;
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
    kernel.walk([](SweepOp sweep) {
      Block &body = sweep.getBody().front();
      if (llvm::none_of(body.getOps<DotOp>(), multipliesState) ||
          Orderer(body).run())
        return;
      repeatDots(body);
      Orderer(body).run();
    });
  }
};
} // namespace
