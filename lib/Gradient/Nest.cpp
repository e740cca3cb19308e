//===- Nest.cpp - Builds the kernel of an interchanged loop ---------------===//

#include "Nest.h"

#include <set>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// So many entries of a batch sum a tile that they share, before it is added to
/// memory.
constexpr int64_t kBatchSummed = 16;

namespace {
class NestBuilder {
public:
  NestBuilder(Draft &draft, KernelOp source, const Nest &nest);
  void run();

private:
  bool isGrouped(Value item) { return group && group.getLhs() == item; }
  DomainOp copyDomain(Value item, std::optional<OpenSize> open);
  Value copyOwnerDomain(Value item);
  Value copyInnerDomain(Value item);
  Value hideOutside(Value term, Value mask);
  Value copyTerm(Value value);
  QueueOp joinQueue();
  void enterOwners();
  void addRows(StoreOp place, Value terms, Value rows);

  Draft &draft;
  const Nest &nest;
  ForOp loop;
  Value block, batch;
  DivOp group;
  KernelOp kernel;
  TileBuilder b;
  LazyCopy copy;
  /// Whether the loop's bounds depend on a range that becomes an inner one.
  bool needsHull;
};
} // namespace

static Value getExtentAt(TileBuilder &b, StoreOp store, Value index) {
  size_t axis =
      llvm::find(store.getIndices(), index) - store.getIndices().begin();
  return b.getExtent(store.getView().getType().getExtents()[axis]);
}

static std::string getName(const Nest &nest) {
  std::set<StringRef> targets;
  for (StoreOp store : nest.stores)
    targets.insert(getTarget(store));
  return llvm::join(targets, "_");
}

NestBuilder::NestBuilder(Draft &draft, KernelOp source, const Nest &nest)
    : draft(draft), nest(nest), loop(nest.loop), block(loop.getItems()[0]),
      batch(nest.ownership.batch), group(nest.ownership.group),
      kernel(draft.addKernelBefore(source, getName(nest), {})),
      b(loop.getLoc(), kernel), copy{b},
      needsHull(llvm::any_of(getBoundItems(loop), getAxis)) {
  replaceWork(copy, source, kernel);
}

DomainOp NestBuilder::copyDomain(Value item, std::optional<OpenSize> open) {
  auto domain = cast<DomainOp>(copy.clone(getDomain(item)));
  if (domain.getOpen())
    domain.setOpen(open);
  return domain;
}

Value NestBuilder::copyOwnerDomain(Value item) {
  StoreOp store = nest.stores[0];
  if (isGrouped(item)) {
    Value size = copy.get(group.getRhs()),
          count = copy.get(getDomain(item).getStop());
    Value groups = b.add(b.emit<DivOp>(b.sub(count, 1), size), 1);
    return b.domain(b.i64(0), b.max(getExtentAt(b, store, group), groups));
  }
  if (item == batch) {
    DomainOp all = getDomain(item);
    Value count = b.sub(copy.get(all.getStop()), copy.get(all.getStart()));
    return b.domain(b.i64(0), b.emit<DivOp>(b.add(count, kBatchSummed - 1),
                                            b.i64(kBatchSummed)));
  }
  bool isSecond = llvm::count_if(nest.ownership.owners, getAxis) > 1 &&
                  getSide(store.getValue().getType(), 1).axis == getAxis(item);
  OpenSize open = !isSecond ? OpenSize::Rows
                  : batch   ? OpenSize::Block
                            : OpenSize::Width;
  DomainOp domain =
      item == block && needsHull
          ? b.domain(b.i64(0), getExtentAt(b, store, item), getSide(item), open)
                .getDefiningOp<DomainOp>()
          : copyDomain(item, open);
  domain.setDivides(getDomain(item).getDivides());
  // Under a causal mask the first keys have the most work, and the last items
  // start first.
  if (item == block)
    domain.setReversed(true);
  return domain;
}

Value NestBuilder::copyInnerDomain(Value item) {
  if (isGrouped(item)) {
    Value count = copy.get(getDomain(item).getStop()),
          size = copy.get(group.getRhs());
    // A divisor of 0 puts everything in group 0.
    Value length = b.select(b.eq(size, 0), count, size),
          first = b.mul(copy.get(group.getResult()), length);
    Value members = b.domain(first, b.min(b.add(first, length), count));
    if (isKnownToHost(size, /*takesScalars=*/false))
      members.getDefiningOp<DomainOp>().setLongestAttr(draft.getExtent(size));
    return members;
  }
  if (item == batch) {
    DomainOp all = getDomain(item);
    Value first =
        b.add(copy.get(all.getStart()), b.mul(copy.get(item), kBatchSummed));
    return b.domain(first,
                    b.min(b.add(first, kBatchSummed), copy.get(all.getStop())));
  }
  DomainOp domain = copyDomain(item, OpenSize::Block);
  // Tiles that start together then read the same blocks at about the same time,
  // as a queue needs. But a loop that adds to memory is rotated, and its first
  // block is masked anyway. Under a causal mask, that had better be the
  // diagonal.
  domain.setReversed(getAxis(item) &&
                     (nest.spills.empty() || draft.options.isDeterministic));
  return domain;
}

/// Puts the mask inside the term's last dot, so that the dot can still add to
/// its sum, or be skipped. `mask` is a vector along the range that became
/// parallel.
Value NestBuilder::hideOutside(Value term, Value mask) {
  Operation *op = term.getDefiningOp();
  StringAttr axis = getAxis(block);
  // A factor that an iteration computes may be infinite where its loop is
  // empty.
  Value factor = isa_and_nonnull<arith::MulFOp>(op)
                     ? getRepeated(b, op->getOperand(1))
                     : Value();
  if (isa_and_nonnull<DotOp, TransposeOp, ReduceOp, arith::TruncFOp>(op) ||
      (factor && isKnownToHost(factor)))
    for (OpOperand &operand : op->getOpOperands().take_front(2))
      if (hasAxis(operand.get().getType(), axis) &&
          (!isa<ReduceOp>(op) ||
           cast<ReduceOp>(op).getCombiner() == Combiner::Sum)) {
        Value hidden = hideOutside(operand.get(), mask);
        Operation *again = b.clone(*op);
        again->setOperand(operand.getOperandNumber(), hidden);
        return again->getResult(0);
      }
  Value along =
      getSide(term.getType(), 0).axis == axis ? mask : b.transposed(mask);
  return b.select(b.spread(along, term.getType()), term,
                  b.splat(term.getType(), 0));
}

Value NestBuilder::copyTerm(Value value) {
  Value term = copy.get(value), range = copy.get(block);
  if (!needsHull)
    return term;
  Value positions = b.positions(range);
  auto bound = [&](Value limit) {
    return b.spread(copy.get(limit), positions.getType());
  };
  return hideOutside(
      term, b.andi(b.ge(positions, bound(getDomain(block).getStart())),
                   b.lt(positions, bound(getDomain(block).getStop()))));
}

QueueOp NestBuilder::joinQueue() {
  Value range = copy.get(block);
  StoreOp place = stash(
      draft, b,
      b.spread(b.i32(0), makeTileType(getSide(range), {}, b.getI32Type())),
      "attn_turns");
  draft.zeroed.insert(getTarget(place));
  auto queue = QueueOp::create(
      b, place.getView(), place.getIndices(),
      b.sub(EndsOp::create(b, range).getStart(), getDomain(range).getStart()),
      Value());
  place.erase();
  return queue;
}

/// Enters the parallel loops.
void NestBuilder::enterOwners() {
  if (group) {
    Value size = copy.get(group.getRhs());
    AssertOp::create(
        b, b.ge(size, 0),
        "for a gradient, an index must not be divided by a negative number");
  }
  // A range that is the rows of the sums comes before one that is their
  // columns.
  StringAttr rowAxis =
      getSide(StoreOp(nest.stores[0]).getValue().getType(), 0).axis;
  Values bounding = getBoundItems(loop), outer, numbers, rows, cols;
  for (Value item : nest.ownership.owners)
    if (item != block && (getOwner(item) != loop->getParentOp() ||
                          (!needsHull && llvm::is_contained(bounding, item))))
      outer.push_back(item);
    else if (!getAxis(item))
      numbers.push_back(item);
    else
      (getAxis(item) == rowAxis ? rows : cols).push_back(item);
  for (const Values &level : {outer, join(numbers, rows, cols)}) {
    if (level.empty())
      continue;
    Values domains = llvm::map_to_vector<6>(
        level, [&](Value item) { return copyOwnerDomain(item); });
    for (auto [item, own] : llvm::zip(level, b.enterParallel(domains)))
      copy.mapping.map(isGrouped(item) ? group.getResult() : item, own);
  }
}

/// Adds each of `terms` to the vector of `place`, at its position in `rows`.
void NestBuilder::addRows(StoreOp place, Value terms, Value rows) {
  auto indices = llvm::map_to_vector(place.getIndices(), [&](Value index) {
    return b.spread(isa<RangeType>(index.getType()) ? rows : copy.get(index),
                    terms.getType());
  });
  ScatterOp::create(b, place.getLoc(), terms, copy.get(place.getView()),
                    indices);
}

/// The range along which `place` holds a vector.
static Value findRows(StoreOp place) {
  return place.getIndices()[getRangeAxes(place.getIndices())[0]];
}

/// Whether only the total of the rows of `sum` is used.
static bool isTotalled(Value sum, Operation *ignored = nullptr) {
  return llvm::all_of(sum.getUsers(), [&](Operation *user) {
    auto reduce = dyn_cast<ReduceOp>(user);
    bool isLinear =
        isa<TransposeOp, arith::NegFOp>(user) ||
        (isa<arith::MulFOp>(user) && isUniform(user->getOperand(1)));
    return user == ignored || (isLinear && isTotalled(user->getResult(0))) ||
           (reduce && reduce.getCombiner() == Combiner::Sum &&
            getRows(sum.getType()) == 1);
  });
}

void NestBuilder::run() {
  enterOwners();
  // The others become sequential. With the ranges outermost, masked blocks stay
  // together.
  Values inner, numbers;
  for (Value item : getItems(loop))
    if (!llvm::is_contained(nest.ownership.owners, item) || isGrouped(item) ||
        item == batch)
      (getAxis(item) ? inner : numbers).push_back(item);
  inner.append(numbers);
  for (StoreOp store : nest.stores)
    copy.get(store->getOperands().drop_front());
  QueueOp leaving = draft.options.isDeterministic && !nest.spills.empty()
                        ? joinQueue()
                        : nullptr;
  LoopBuilder sums(b, llvm::map_to_vector(inner, [&](Value item) {
                     return copyInnerDomain(item);
                   }));
  copy.mapping.map(inner, sums.items);
  for (SkipOp skip : loop.getOps<SkipOp>())
    copy.clone(skip);
  Values carried;
  for (StoreOp store : nest.stores) {
    carried.push_back(sums.carryZeros(store.getValue().getType()));
    sums.setNext(carried.back(),
                 b.plus(carried.back(), copyTerm(store.getValue())));
  }
  if (leaving)
    b.clone(*leaving);
  for (Operation *write : nest.taken)
    copy.clone(write);
  SmallVector<std::pair<StoreOp, Value>> totals;
  for (StoreOp place : nest.rowSums) {
    Value terms =
        copy.get(getAddend(place.getValue()).getDefiningOp()->getOperand(0));
    if (!isTotalled(place.getValue(), place) || !getDomain(findRows(place)) ||
        !llvm::all_of(findItems(place.getIndices(), inner), getAxis)) {
      addRows(place, terms, b.positions(copy.get(findRows(place))));
      continue;
    }
    // Any row may hold that, so the sum can stay in registers.
    terms = b.reduce(Combiner::Sum, b.transposed(terms));
    Value sum =
        totals.emplace_back(place, sums.carryZeros(terms.getType())).second;
    sums.setNext(sum, b.plus(sum, terms));
  }
  if (nest.keeping)
    copy.clone(nest.keeping);
  for (StoreOp spill : nest.spills)
    StoreOp::create(b, spill.getLoc(), copy.get(getAddend(spill.getValue())),
                    copy.get(spill.getView()), copy.get(spill.getIndices()),
                    /*adds=*/true);
  if (ForOp whole = sums.finish(); leaving)
    leaving->moveAfter(whole);
  for (auto [store, sum] : llvm::zip(nest.stores, carried))
    b.clone(*store, copy.mapping)->setOperand(0, sums.getResult(sum));
  for (auto [place, sum] : totals)
    addRows(place, b.sumTo(sums.getResult(sum), b.getF32Type()),
            copy.get(getDomain(findRows(place)).getStart()));
  orient(kernel);
  divideCuts(kernel);
  kernel.setMerged(!nest.spills.empty() || nest.keeping || nest.isWide);
}

void gradient::buildNest(Draft &draft, KernelOp source, const Nest &nest) {
  NestBuilder(draft, source, nest).run();
}
