//===- PairConsumers.cpp - Gives some of a loop's dots to a partner -------===//
//
//   %w = f(mma %k, %q)               %w = f(mma %k, %q)
//   %dv = mma %w, %do plus %dv       %slot = stage %ring, %w
//   %x = g(%w, mma %v, %do)     =>   %dv = mma %w, %do plus %dv
//   %dk = mma %x, %q plus %dk        %x = g(read %slot, mma %v, %do)
//   ...                              %dk = mma %x, %q plus %dk
//   store %dv                        ...
//   store %dk                        store %dv; store %dk {hopper.partner}
//
// Two wide sums do not fit one warpgroup. So the consumer keeps the sum that
// takes the fewest dots, and a partner with the same rows takes the others. No
// dot runs twice: what both need of one goes through a ring.
//
//===----------------------------------------------------------------------===//

#include "Share.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "llvm/ADT/SetOperations.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_PAIRCONSUMERSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;
using attn::Values;
using attn::ValueSet;
using DotSet = DenseSet<std::pair<Operation *, unsigned>>;

namespace {
class Pairing {
public:
  explicit Pairing(attn::KernelOp kernel) : kernel(kernel) {}

  /// Each is false if the work cannot be divided.
  bool divideEffects();
  bool chooseCut();
  void handOver();

private:
  std::optional<Values> findCut(function_ref<bool(Value)> mayCross);
  bool servesOnlyPartner(OpOperand &use);

  attn::KernelOp kernel;
  /// The partner's effects.
  SmallVector<Operation *> given;
  /// What the consumer computes, and the part of that which depends on a dot.
  ValueSet kept, costly;
  /// What the consumer hands over.
  Values cut;
};
} // namespace

static bool isProduct(Value value) { return !!value.getDefiningOp<AwaitOp>(); }

/// The values behind `effect`, through staged tiles too.
static ValueSet findAllNeeds(Operation *effect) {
  return attn::getSources(effect->getOperands(), [](Value value) {
    return !!value.getDefiningOp<VoteOp>();
  });
}

/// The dots among `values`, which tell the copies of one dot by its right
/// operand. None, unless one of them adds to a sum.
static DotSet findDots(const ValueSet &values, bool needsSum = false) {
  DotSet dots;
  for (Value value : values)
    if (auto dot = value.getDefiningOp<MmaOp>()) {
      dots.insert({getRingOf(dot.getRhs()), dot.getTranspose()});
      needsSum &= !dot.getAcc() || attn::getIncoming(dot.getAcc()).empty();
    }
  return needsSum ? DotSet() : dots;
}

bool Pairing::divideEffects() {
  SmallVector<std::pair<Operation *, ValueSet>> writes;
  DotSet fewest;
  for (Operation *op : attn::listOps(kernel)) {
    if (!attn::isWrite(op) && !isa<StoreOp>(op))
      continue;
    DotSet dots = findDots(writes.emplace_back(op, findAllNeeds(op)).second,
                           /*needsSum=*/true);
    if (fewest.empty() || (!dots.empty() && dots.size() < fewest.size()))
      fewest = dots;
  }
  for (auto &[write, needs] : writes)
    if (llvm::set_is_subset(findDots(needs), fewest))
      kept.insert_range(needs);
    else
      given.push_back(write);
  for (VoteOp vote : attn::listOps<VoteOp>(kernel))
    kept.insert_range(findAllNeeds(vote));
  for (StageOp stage : attn::listOps<StageOp>(kernel))
    if (!kept.contains(stage))
      given.push_back(stage);
  costly = attn::getDependents(
      llvm::filter_to_vector(kept, isProduct),
      [](OpOperand &use) { return !isa<VoteOp, StageOp>(use.getOwner()); });
  costly.remove_if([&](Value value) { return !kept.contains(value); });
  return !given.empty() && !fewest.empty();
}

/// The first values on the way back from the partner's effects that may cross.
/// Nothing, if the partner could not repeat the work that follows them.
std::optional<Values> Pairing::findCut(function_ref<bool(Value)> mayCross) {
  auto crosses = [&](Value value) {
    return costly.contains(value) && value.getDefiningOp() &&
           attn::isReal(value) &&
           attn::getRows(value.getType()) == kWarpgroupRows && mayCross(value);
  };
  Values crossing;
  for (Value value : Share::findNeeds(given, crosses)) {
    Operation *op = value.getDefiningOp();
    if (crosses(value))
      crossing.push_back(value);
    else if ((op && isExchange(op)) ||
             (costly.contains(value) &&
              !(op && (op->getNumRegions() ? isQuietBranch(op) : isPure(op)))))
      return std::nullopt;
  }
  return crossing;
}

/// The partner takes the tiles that it uses, unless the products that they come
/// from are smaller. Then it repeats the elementwise work.
bool Pairing::chooseCut() {
  auto countBytes = [](const std::optional<Values> &tiles) {
    return tiles ? llvm::sum_of(llvm::map_range(ValueRange(*tiles).getTypes(),
                                                attn::countBytes))
                 : INT64_MAX;
  };
  std::optional<Values> best = std::ranges::min(
      {findCut([](Value) { return true; }), findCut(isProduct)}, {},
      countBytes);
  cut = best.value_or(Values());
  return best.has_value();
}

bool Pairing::servesOnlyPartner(OpOperand &use) {
  Operation *user = use.getOwner();
  Values served = attn::getReceivingValues(use);
  if (served.empty())
    served = user->getResults();
  return llvm::is_contained(given, user) ||
         (!served.empty() && llvm::none_of(served, [&](Value value) {
           return kept.contains(value);
         }));
}

void Pairing::handOver() {
  SmallVector<OpOperand *> uses;
  for (Operation *op : attn::listOps(kernel))
    for (OpOperand &use : op->getOpOperands())
      if (costly.contains(use.get()) && servesOnlyPartner(use))
        uses.push_back(&use);

  // The copies of one block share their rings.
  DenseMap<std::pair<Type, int64_t>, RingOp> rings;
  DenseMap<std::pair<Type, Block *>, int64_t> taken;
  OpBuilder b(kernel);
  auto stage = [&](Value tile) -> Value {
    b.setInsertionPointAfterValue(tile);
    Type type = tile.getType();
    RingOp &ring = rings[{type, taken[{type, tile.getParentBlock()}]++}];
    if (!ring)
      ring = createRing(b, tile.getLoc(), "handed over", 1, type);
    ring.setFragments(true);
    return StageOp::create(b, tile.getLoc(), ring, tile);
  };

  // The partner reads or repeats each value just before its first use.
  IRMapping own;
  std::function<Value(Value, Operation *)> get = [&](Value value,
                                                     Operation *user) {
    if (!costly.contains(value) || own.contains(value))
      return own.lookupOrDefault(value);
    Operation *place = value.getParentBlock()->findAncestorOpInBlock(*user);
    if (llvm::is_contained(cut, value)) {
      Value slot = stage(value);
      b.setInsertionPoint(place);
      own.map(value, ReadOp::create(b, value.getLoc(), value.getType(), slot));
      ReleaseOp::create(b, value.getLoc(), slot);
    } else {
      for (Value input : attn::getInputs(value.getDefiningOp()))
        get(input, place);
      b.setInsertionPoint(place);
      b.clone(*value.getDefiningOp(), own);
    }
    return own.lookup(value);
  };
  for (OpOperand *use : uses)
    use->set(get(use->get(), use->getOwner()));

  // Each side stores through a buffer of its own.
  DenseMap<Value, Value> buffers;
  for (Operation *effect : given) {
    effect->setAttr(kPartnerAttribute, b.getUnitAttr());
    if (!isa<StoreOp, StageOp>(effect))
      continue;
    OpOperand &ring = effect->getOpOperand(isa<StoreOp>(effect));
    Value &buffer = buffers[ring.get()];
    if (b.setInsertionPointAfterValue(ring.get()); !buffer)
      buffer = b.clone(*ring.get().getDefiningOp())->getResult(0);
    ring.set(buffer);
  }
  for (auto [old, buffer] : buffers)
    if (old.use_empty())
      old.getDefiningOp()->erase();
}

namespace {
struct PairConsumers : hopper::impl::PairConsumersPassBase<PairConsumers> {
  void runOnKernel(attn::KernelOp kernel) override {
    attn::Schedule schedule = attn::Schedule::of(kernel);
    // These keep only the stores of one role in order.
    if (!schedule.paired || schedule.consumers != 1 || schedule.stages == 0 ||
        hasPartner(kernel) ||
        attn::containsOp<DrainOp, attn::QueueOp, attn::JoinOp>(kernel))
      return;
    if (Pairing pairing(kernel); pairing.divideEffects() && pairing.chooseCut())
      pairing.handOver();
  }
};
} // namespace
