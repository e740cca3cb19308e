//===- Interchange.cpp - Gives each sum to the iterations that own it -----===//
//
//   forall %rows {                         forall %rows { store %p,
//   %prepared[%rows] }
//     %p = ...                             forall %cols {
//     %dq = for %cols {                      %dk = for %rows { sum of f(load
//     %prepared[%rows]) }
//       store f(%p) adds, %dk[%cols]   =>    store %dk adds, %dk[%cols]
//       sum of g(%p) }                     }
//     store %dq adds, %dq[%rows]           forall %rows { %dq = for %cols { sum
//     of g(...) } ... }
//   }
//
// Merged, the second kernel also adds each g to a temporary, which the third
// loads in place of its loop. A store whose place cannot be inverted stays an
// add-store where it is.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

#include "attn/Gradient/Derive.h"

#include <set>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// The columns of sums that one consumer has registers for, beside a block's
/// tiles.
constexpr int64_t kMostSummedCols = 256;
/// A value that takes more ops than this is computed once, and loaded by each
/// block.
constexpr unsigned kMostRepeatedOps = 6;

namespace {
/// Which items of a nest a store's place depends on.
struct Ownership {
  bool operator==(const Ownership &) const = default;

  Values owners;
  /// If set, the place depends on the dividend only through this quotient, as
  /// with grouped heads.
  DivOp group;
};

/// The stores of one loop that one new kernel will sum.
struct Nest {
  ForOp loop;
  Ownership ownership;
  SmallVector<StoreOp> stores;
  /// It also adds the terms of the loop's own sums to memory, where these say.
  SmallVector<StoreOp> spills;
};

class NestBuilder {
public:
  NestBuilder(Draft &draft, KernelOp source, const Nest &nest);
  void run();

private:
  void enterParallel(ArrayRef<Value> items, ValueRange domains);
  DomainOp copyDomain(Value item, std::optional<OpenSize> open);
  Value copyOwnerDomain(Value item);
  Value copyInnerDomain(Value item);
  Value hideOutside(Value term, Value mask);
  Value getTerm(Value value);

  const Nest &nest;
  ForOp loop;
  Value block;
  KernelOp kernel;
  TileBuilder b;
  LazyCopy copy;
  /// Whether the loop's bounds depend on a range that becomes an inner one.
  bool needsHull;
};
} // namespace

static Values getItems(ForOp loop) {
  return join(getLoopIndices(loop, /*parallel=*/true), loop.getItems());
}

static Values findItems(ValueRange roots, ArrayRef<Value> items,
                        Value skipped = {}) {
  ValueSet sources = getSources(roots, [&](Value value) {
    return value == skipped || llvm::is_contained(items, value);
  });
  return llvm::filter_to_vector<6>(
      items, [&](Value item) { return sources.contains(item); });
}

static Values getBoundItems(ForOp loop) {
  return findItems(loop.getDomains(), getItems(loop));
}

static bool hasOnlyPlainSums(ForOp loop) {
  return llvm::all_of(llvm::seq(loop.getNumResults()), [&](size_t i) {
    return loop.getCarried()[i].hasOneUse() &&
           getConstantNumber(loop.getInits()[i]) == 0 &&
           loop.getYielded()[i].getDefiningOp<arith::AddFOp>() &&
           loop.getYielded()[i].getDefiningOp()->getOperand(0) ==
               loop.getCarried()[i];
  });
}

/// Nothing, unless the loop's own range picks the place, and a parallel range
/// does not.
static std::optional<Ownership> findOwnership(ForOp loop, StoreOp store) {
  Values items = getItems(loop), bounding = getBoundItems(loop);
  Ownership own{findItems(store.getIndices(), items)};
  auto isRange = [](Value item) { return !!getAxis(item); };
  if (!llvm::is_contained(own.owners, items.back()) ||
      llvm::count_if(own.owners, isRange) == llvm::count_if(items, isRange))
    return std::nullopt;
  for (Value index : store.getIndices())
    if (auto group = index.getDefiningOp<DivOp>();
        group && getDomain(group.getLhs()) &&
        getOwner(group.getLhs()) == loop->getParentOp() &&
        moveToHost(group.getRhs()) &&
        getConstantNumber(getDomain(group.getLhs()).getStart()) == 0 &&
        !llvm::is_contained(
            join(findItems(store.getIndices(), items, group), bounding),
            group.getLhs()))
      own.group = group;

  // Whatever the bounds of the new parallel loops depend on must stay outside
  // them.
  auto outer = loop->getParentOp()->getParentOfType<ForallOp>();
  for (Value item : bounding)
    if (outer && !getAxis(item) && getOwner(item) != outer)
      return std::nullopt;
  own.owners = llvm::filter_to_vector<6>(items, [&](Value item) {
    return llvm::is_contained(own.owners, item) || getOwner(item) == outer ||
           (!getAxis(item) && llvm::is_contained(bounding, item));
  });
  bool needsHull = llvm::any_of(bounding, isRange);
  if (needsHull &&
      (!getDomain(items.back()).getOpen() ||
       !llvm::is_contained(store.getIndices(), items.back()) ||
       store.getView().getDefiningOp() ||
       !hasAxis(store.getValue().getType(), getAxis(items.back()))))
    return std::nullopt;
  return own;
}

static Value getExtentAt(TileBuilder &b, StoreOp store, Value index) {
  size_t axis =
      llvm::find(store.getIndices(), index) - store.getIndices().begin();
  Attribute extent = store.getView().getType().getExtents()[axis];
  return isa<StringAttr>(extent) ? SizeOp::create(b, cast<StringAttr>(extent))
                                 : b.i64(cast<IntegerAttr>(extent).getInt());
}

static std::string getName(const Nest &nest) {
  std::set<StringRef> targets;
  for (StoreOp store : nest.stores)
    targets.insert(getTarget(store));
  return llvm::join(targets, "_");
}

NestBuilder::NestBuilder(Draft &draft, KernelOp source, const Nest &nest)
    : nest(nest), loop(nest.loop), block(loop.getItems()[0]),
      kernel(draft.addKernel(source, getName(nest), source)),
      b(loop.getLoc(), kernel), copy{b, [](Operation *) { return true; }},
      needsHull(llvm::any_of(getBoundItems(loop), getAxis)) {
  copy.mapping.map(source.getBody()->getArguments(),
                   kernel.getBody()->getArguments());
  for (auto [old, own] : llvm::zip(*source.getBody(), *kernel.getBody()))
    copy.mapping.map(old.getResults(), own.getResults());
  ForallOp old = *kernel.getOps<ForallOp>().begin();
  b.setInsertionPointAfter(old);
  old.erase();
}

void NestBuilder::enterParallel(ArrayRef<Value> items, ValueRange domains) {
  if (items.empty())
    return;
  Block *body = createLoopBody(b, ForallOp::create(b, domains));
  b.setInsertionPoint(YieldOp::create(b));
  for (auto [item, own] : llvm::zip(items, body->getArguments())) {
    DivOp group = nest.ownership.group;
    copy.mapping.map(group && group.getLhs() == item ? group.getResult() : item,
                     own);
  }
}

DomainOp NestBuilder::copyDomain(Value item, std::optional<OpenSize> open) {
  DomainOp old = getDomain(item);
  copy.get(old->getOperands());
  auto domain = cast<DomainOp>(b.clone(*old, copy.mapping));
  if (domain.getOpen())
    domain.setOpen(open);
  return domain;
}

Value NestBuilder::copyOwnerDomain(Value item) {
  StoreOp store = nest.stores[0];
  if (DivOp group = nest.ownership.group; group && group.getLhs() == item) {
    Value size = copy.get(group.getRhs()),
          count = copy.get(getDomain(item).getStop());
    Value groups = b.add(b.emit<DivOp>(b.sub(count, 1), size), 1);
    return b.numbers(b.i64(0), b.max(getExtentAt(b, store, group), groups));
  }
  bool isSecond = llvm::count_if(nest.ownership.owners, getAxis) > 1 &&
                  getSide(store.getValue().getType(), 1).axis == getAxis(item);
  OpenSize open = isSecond ? OpenSize::Width : OpenSize::Rows;
  DomainOp domain =
      item == block && needsHull
          ? DomainOp::create(b, getDomain(item).getType(), b.i64(0),
                             getExtentAt(b, store, item), false, false,
                             OpenSizeAttr::get(b.getContext(), open))
          : copyDomain(item, open);
  // Under a causal mask the first keys have the most work, and the last items
  // start first.
  if (item == block)
    domain.setReversed(true);
  return domain;
}

Value NestBuilder::copyInnerDomain(Value item) {
  if (DivOp group = nest.ownership.group; group && group.getLhs() == item) {
    Value count = copy.get(getDomain(item).getStop()),
          size = copy.get(group.getRhs());
    Value first = b.mul(copy.get(group.getResult()), size);
    // A divisor of 0 puts everything in group 0.
    Value all = b.select(b.eq(copy.get(group.getResult()), 0), count, 0);
    return b.numbers(
        first, b.select(b.eq(size, 0), all, b.min(b.add(first, size), count)));
  }
  DomainOp domain = copyDomain(item, OpenSize::Block);
  // Tiles that start together then read the same blocks at about the same time.
  domain.setReversed(!!getAxis(item));
  return domain;
}

/// Puts the mask inside the term's last dot, so that the dot can still add to
/// its sum, or be skipped. `mask` is a vector along the range that became
/// parallel.
Value NestBuilder::hideOutside(Value term, Value mask) {
  Operation *op = term.getDefiningOp();
  StringAttr axis = getAxis(block);
  if (isa_and_nonnull<DotOp, TransposeOp, ReduceOp, arith::TruncFOp>(op) ||
      (isa_and_nonnull<arith::MulFOp>(op) && getRepeated(b, op->getOperand(1))))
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

Value NestBuilder::getTerm(Value value) {
  Value term = copy.get(value), range = copy.get(block);
  if (!needsHull)
    return term;
  auto type = cast<RangeType>(range.getType());
  Value positions = IotaOp::create(
      b, makeTileType({type.getSize(), type.getAxis()}, {}, b.getI64Type()),
      range);
  auto bound = [&](Value limit) {
    return b.spread(copy.get(limit), positions.getType());
  };
  return hideOutside(
      term, b.both(b.ge(positions, bound(getDomain(block).getStart())),
                   b.lt(positions, bound(getDomain(block).getStop()))));
}

static Values sortByRank(ArrayRef<Value> items, function_ref<int(Value)> rank) {
  Values sorted;
  for (int each : {0, 1, 2})
    llvm::copy_if(items, std::back_inserter(sorted),
                  [&](Value item) { return rank(item) == each; });
  return sorted;
}

void NestBuilder::run() {
  Values owners = nest.ownership.owners, bounding = getBoundItems(loop),
         levels[2], inner;
  DivOp group = nest.ownership.group;
  if (group) {
    Value size = copy.get(group.getRhs());
    AssertOp::create(
        b, b.ge(size, 0),
        "for a gradient, an index must not be divided by a negative number");
  }
  for (Value item : getItems(loop)) {
    bool isOuter =
        item != block && (getOwner(item) != loop->getParentOp() ||
                          (!needsHull && llvm::is_contained(bounding, item)));
    if (llvm::is_contained(owners, item))
      levels[isOuter ? 0 : 1].push_back(item);
    if (!llvm::is_contained(owners, item) || (group && group.getLhs() == item))
      inner.push_back(item);
  }
  // A range that is the rows of the sums comes before one that is their
  // columns.
  StringAttr rows =
      getSide(StoreOp(nest.stores[0]).getValue().getType(), 0).axis;
  levels[1] = sortByRank(levels[1], [&](Value item) {
    return !getAxis(item) ? 0 : getAxis(item) == rows ? 1 : 2;
  });
  for (const Values &level : levels)
    enterParallel(level, llvm::map_to_vector(level, [&](Value item) {
                    return copyOwnerDomain(item);
                  }));

  // With the ranges outermost, masked blocks stay together.
  inner = sortByRank(inner, [](Value item) { return getAxis(item) ? 0 : 1; });
  for (StoreOp store : nest.stores)
    copy.get(store->getOperands().drop_front());
  LoopBuilder sums(b, llvm::map_to_vector(inner, [&](Value item) {
                     return copyInnerDomain(item);
                   }));
  copy.mapping.map(inner, sums.items);
  Values carried;
  for (StoreOp store : nest.stores) {
    carried.push_back(sums.carryZeros(store.getValue().getType()));
    sums.setNext(carried.back(),
                 b.plus(carried.back(), getTerm(store.getValue())));
  }
  for (StoreOp spill : nest.spills) {
    Value next = getIncomingValues(spill.getValue())[1];
    StoreOp::create(
        b, spill.getLoc(), copy.get(next.getDefiningOp()->getOperand(1)),
        copy.get(spill.getView()), copy.get(spill.getIndices()), /*adds=*/true);
  }
  sums.finish();
  for (auto [store, sum] : llvm::zip(nest.stores, carried))
    b.clone(*store, copy.mapping)->setOperand(0, sums.getResult(sum));
  orient(kernel);
  if (!nest.spills.empty())
    kernel->setAttr(kMergedAttribute, b.getUnitAttr());
}

/// Collects the tiles behind `value` that are too dear to compute again in each
/// block.
static void findDear(Value value, ValueSet &dear) {
  auto isFree = [](Value source) {
    return !isTile(source.getType()) ||
           isa_and_nonnull<LoadOp, IotaOp, arith::ConstantOp>(
               source.getDefiningOp());
  };
  Operation *op = value.getDefiningOp();
  if (isFree(value))
    return;
  if (isa<BroadcastOp, TransposeOp, SliceOp, arith::ExtFOp>(op))
    return findDear(op->getOperand(0), dear);
  auto work =
      llvm::filter_to_vector(getSources(value, isFree), [&](Value source) {
        return !isFree(source) && !isa_and_nonnull<BroadcastOp, TransposeOp>(
                                      source.getDefiningOp());
      });
  if (work.size() > kMostRepeatedOps || llvm::any_of(work, [](Value source) {
        return isReal(source) && !source.getDefiningOp<GatherOp>();
      }))
    dear.insert(value);
}

/// Has what `loop` needs from before it stashed. False if a whole loop would
/// have to run again.
static bool stashInputs(Draft &draft, ForOp loop,
                        SmallVectorImpl<StoreOp> &stashes) {
  ValueSet dear;
  for (Value input : getInputs(loop))
    findDear(input, dear);
  TileBuilder b(loop.getLoc(), loop);
  return llvm::all_of(dear, [&](Value value) {
    if (!isDefinedIn(value, loop->getParentOp()) ||
        llvm::any_of(stashes,
                     [&](StoreOp known) { return known.getValue() == value; }))
      return true;
    b.setInsertionPointAfterValue(value);
    b.setLoc(value.getLoc());
    if (StoreOp store = stash(draft, b, value, "attn_prepared"))
      return stashes.push_back(store), true;
    return llvm::none_of(getSources(value), [](Value source) {
      return source.getDefiningOp<ForOp>();
    });
  });
}

static int64_t countCols(StoreOp store) {
  Type type = store.getValue().getType();
  bool hasF32Dot =
      llvm::any_of(store->getBlock()->getOps<DotOp>(), [](DotOp dot) {
        return dot.getLhs().getType().getElementType().isF32();
      });
  // Terms with different factors cannot all go straight into their sum.
  auto terms = store.getValue().getDefiningOp<arith::AddFOp>();
  bool hasFactors = terms && llvm::any_of(terms->getOperands(), [](Value term) {
                      return term.getDefiningOp<arith::MulFOp>();
                    });
  return !isMatrix(type) ? 0
                         : getCols(type) * (hasF32Dot || hasFactors ? 2 : 1);
}

static SmallVector<Nest> findNests(ForOp loop) {
  SmallVector<Nest> nests;
  bool hasOtherRanges = containsOp<SpanOp>(loop->getParentOfType<KernelOp>()) ||
                        containsOp<ScanOp>(loop) ||
                        listOps<ForOp>(loop).size() > 1;
  if (hasOtherRanges || !getAxis(loop.getItems()[0]) || !hasOnlyPlainSums(loop))
    return nests;
  for (StoreOp store : loop.getOps<StoreOp>()) {
    std::optional<Ownership> ownership = findOwnership(loop, store);
    if (!ownership)
      continue;
    auto *nest = llvm::find_if(nests, [&](const Nest &other) {
      return other.ownership == ownership &&
             llvm::sum_of(llvm::map_range(other.stores, countCols)) +
                     countCols(store) <=
                 kMostSummedCols;
    });
    (nest == nests.end() ? nests.emplace_back(loop, *ownership) : *nest)
        .stores.push_back(store);
  }
  return nests;
}

/// Lets one nest do all of its loop's work, if the loop's own sums are products
/// that can be added to memory.
static void merge(Draft &draft, Nest &nest) {
  auto isProduct = [&](Value next) {
    Value term = next.getDefiningOp()->getOperand(1);
    return isMatrix(term.getType()) && term.getDefiningOp<DotOp>();
  };
  if (listWrites(nest.loop).size() != nest.stores.size() ||
      nest.loop.getNumResults() == 0 ||
      !llvm::all_of(nest.loop.getYielded(), isProduct) ||
      llvm::any_of(getBoundItems(nest.loop), getAxis))
    return;
  TileBuilder b(nest.loop.getLoc(), nest.loop->getNextNode());
  for (Value sum : nest.loop.getResults())
    if (StoreOp spill = stash(draft, b, sum, "attn_sum"))
      nest.spills.push_back(spill);
  if (nest.spills.size() == nest.loop.getNumResults())
    return;
  for (StoreOp spill : std::exchange(nest.spills, {}))
    spill.erase();
}

/// A flag in memory says whether a condition holds anywhere. Gives the store
/// that counts into it.
static ScatterOp countInto(Draft &draft, AnywhereOp question) {
  TileBuilder b(question.getLoc(), question);
  StringRef flag =
      draft.addTensor("attn_flag", ViewType::get(b.getContext(), b.getF32Type(),
                                                 b.getI64IntegerAttr(1)));
  draft.zeroed.insert(flag);
  Value count = b.count(question.getMask());
  return ScatterOp::create(
      b, count, draft.getTensor(question->getParentOfType<KernelOp>(), flag),
      b.spread(b.i64(0), count.getType()));
}

/// Moves the stashes and the flags into a kernel that runs first.
static void splitOffPreparation(Draft &draft, KernelOp kernel,
                                ArrayRef<StoreOp> stashes) {
  SmallVector<std::pair<AnywhereOp, ScatterOp>> flags;
  for (AnywhereOp question :
       llvm::to_vector(getWork(kernel).getOps<AnywhereOp>()))
    if (llvm::any_of(question->getUsers(), [](Operation *user) {
          return isa<ForOp>(user->getParentOp()) &&
                 containsOp<DotOp>(user->getParentOp());
        }))
      flags.emplace_back(question, countInto(draft, question));
  llvm::StringSet<> prepared;
  prepared.insert_range(llvm::map_range(stashes, getTarget));
  prepared.insert_range(
      llvm::map_range(llvm::make_second_range(flags), getTarget));
  eraseWrites(
      draft.addKernel(kernel, "prepare", kernel),
      [&](Operation *write) { return !prepared.contains(getTarget(write)); });

  llvm::for_each(stashes, replaceByLoad);
  TileBuilder b(kernel.getLoc(), *kernel.getOps<ForallOp>().begin());
  for (auto [question, count] : flags) {
    question.replaceAllUsesWith(
        b.above(LoadOp::create(b, b.getF32Type(), count.getView(), b.i64(0))
                    .getResult(),
                0.0));
    count.erase();
  }
}

void gradient::interchange(Draft &draft, KernelOp kernel, bool merges) {
  SmallVector<Nest> nests;
  SmallVector<StoreOp> stashes;

  for (ForOp loop : llvm::to_vector(getWork(kernel).getOps<ForOp>())) {
    if (!containsOp<DotOp>(loop) || !stashInputs(draft, loop, stashes))
      continue;
    SmallVector<Nest> own = findNests(loop);
    if (merges && own.size() == 1)
      merge(draft, own[0]);
    nests.append(own);
  }
  splitOffPreparation(draft, kernel, stashes);
  for (const Nest &nest : nests)
    NestBuilder(draft, kernel, nest).run();
  for (const Nest &nest : nests) {
    for (StoreOp store : nest.stores)
      store.erase();
    for (StoreOp spill : nest.spills) {
      draft.zeroed.insert(getTarget(spill));
      replaceByLoad(spill);
    }
  }
}
