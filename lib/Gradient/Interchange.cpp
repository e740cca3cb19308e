//===- Interchange.cpp - Gives each sum to the iterations that own it -----===//
//
//   forall %rows {                  forall %rows { store %p, %kept[%rows] }
//     %p = ...                      forall %cols {
//     %dq = for %cols {               %dk = for %rows { sum f(%kept[%rows]) }
//       %d_k[%cols] += f(%p)   =>     %d_k[%cols] += %dk
//       sum g(%p) }                 }
//     %d_q[%rows] += %dq            forall %rows {
//   }                                 %dq = for %cols { sum g(...) } ... }
//
// Merged, the second kernel also adds each g to a temporary, which the third
// loads in place of its loop. A store whose place cannot be inverted stays an
// add-store, in the merged loop if there is one.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// A value that takes more ops than this is computed once, and loaded by each
/// block.
constexpr unsigned kMostRepeatedOps = 6;

/// Nothing, unless the loop's own range picks the place, and a parallel item
/// does not.
static std::optional<Ownership> findOwnership(ForOp loop, StoreOp store) {
  Values items = getItems(loop), bounding = getBoundItems(loop);
  Ownership own{findItems(store.getIndices(), items)};
  if (!llvm::is_contained(own.owners, items.back()))
    return std::nullopt;
  if (llvm::count_if(own.owners, getAxis) == llvm::count_if(items, getAxis)) {
    for (Value item : items)
      if (!llvm::is_contained(join(own.owners, bounding), item) &&
          getOwner(item) == loop->getParentOp() && !runsOnce(item))
        own.batch = item;
    Type tile = store.getValue().getType();
    if (!own.batch || !bounding.empty() || !getSide(tile, 0).axis ||
        !getSide(tile, 1).axis)
      return std::nullopt;
    own.owners = items;
    return own;
  }
  for (Value index : store.getIndices())
    if (auto group = index.getDefiningOp<DivOp>();
        group && getDomain(group.getLhs()) &&
        getOwner(group.getLhs()) == loop->getParentOp() &&
        isKnownToHost(group.getRhs()) &&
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
  bool needsHull = llvm::any_of(bounding, getAxis);
  if (needsHull &&
      (!getDomain(items.back()).getOpen() ||
       !llvm::is_contained(store.getIndices(), items.back()) ||
       store.getView().getDefiningOp() ||
       !hasAxis(store.getValue().getType(), getAxis(items.back()))))
    return std::nullopt;
  return own;
}

/// Collects the tiles behind `value` that are too expensive to compute again in
/// each block.
static void findExpensive(Value value, ValueSet &expensive) {
  auto isFree = [](Value source) {
    return !isTile(source.getType()) ||
           isResultOf<LoadOp, IotaOp, arith::ConstantOp>(source);
  };
  Operation *op = value.getDefiningOp();
  if (isFree(value))
    return;
  if (isa<BroadcastOp, TransposeOp, SliceOp, arith::ExtFOp>(op))
    return findExpensive(op->getOperand(0), expensive);
  ValueSet work = getSources(value, isFree);
  work.remove_if(isFree);
  work.remove_if(isResultOf<BroadcastOp, TransposeOp>);
  if (work.size() > kMostRepeatedOps || llvm::any_of(work, [](Value source) {
        return isReal(source) && !source.getDefiningOp<GatherOp>();
      }))
    expensive.insert(value);
}

/// Has what `loop` needs from before it stashed. False if a whole loop would
/// have to run again.
static bool stashInputs(Draft &draft, ForOp loop,
                        SmallVectorImpl<StoreOp> &stashes) {
  ValueSet expensive;
  for (Value input : getInputs(loop))
    findExpensive(input, expensive);
  TileBuilder b(loop.getLoc(), loop);
  return llvm::all_of(expensive, [&](Value value) {
    if (!isDefinedIn(value, loop->getParentOp()) ||
        llvm::any_of(stashes,
                     [&](StoreOp known) { return known.getValue() == value; }))
      return true;
    b.setInsertionPointAfterValue(value);
    b.setLoc(value.getLoc());
    if (StoreOp store = stash(draft, b, value, "attn_prepared"))
      return stashes.push_back(store), true;
    return llvm::none_of(getSources(value), isResultOf<ForOp>);
  });
}

/// The registers that a consumer needs to sum what `store` adds.
static int64_t countSums(StoreOp store) {
  Type type = store.getValue().getType();
  bool hasF32Dot =
      llvm::any_of(store->getBlock()->getOps<DotOp>(), [](DotOp dot) {
        return dot.getLhs().getType().getElementType().isF32();
      });
  // Terms with different factors cannot all go straight into their sum.
  auto terms = store.getValue().getDefiningOp<arith::AddFOp>();
  bool hasFactors =
      terms && llvm::any_of(terms->getOperands(), isResultOf<arith::MulFOp>);
  Type rows = makeTileType({kConsumerRows}, {getCols(type)},
                           getElementTypeOrSelf(type));
  return !isMatrix(type)
             ? 0
             : countRegisters(rows, 1) * (hasF32Dot || hasFactors ? 2 : 1);
}

static SmallVector<Nest, 0> findNests(ForOp loop, Sharing sharing) {
  SmallVector<Nest, 0> nests;
  bool hasOtherRanges = containsOp<SpanOp>(loop->getParentOfType<KernelOp>()) ||
                        containsOp<ScanOp, SolveOp>(loop) ||
                        listOps<ForOp>(loop).size() > 1;
  if (hasOtherRanges || !getAxis(loop.getItems()[0]) || !hasOnlyPlainSums(loop))
    return nests;
  // A block's tiles need the other half.
  int64_t available = llvm::divideCeil(getChip(loop).threadRegisters, 2);
  for (StoreOp store : loop.getOps<StoreOp>()) {
    std::optional<Ownership> ownership = findOwnership(loop, store);
    if (!ownership)
      continue;
    auto countWith = [&](const Nest &other) {
      return llvm::sum_of(llvm::map_range(other.stores, countSums)) +
             countSums(store);
    };
    auto *nest = llvm::find_if(nests, [&](const Nest &other) {
      return other.ownership == ownership &&
             countWith(other) <=
                 available * (sharing >= Sharing::KeepApart ? 1 : 2);
    });
    if (nest == nests.end())
      nest = &nests.emplace_back(loop, *ownership);
    else
      nest->isWide = countWith(*nest) > available;
    nest->stores.push_back(store);
  }
  return nests;
}

/// Whether the nest's tiles would be those of one range, whose bounds are known
/// before the launch.
static bool canQueue(Nest &nest) {
  DomainOp blocks = getDomain(nest.loop.getItems()[0]);
  return !nest.loop->getParentOp()->getParentOfType<ForallOp>() &&
         llvm::count_if(nest.ownership.owners, getAxis) == 1 &&
         blocks.getOpen() && !blocks.getAligned() &&
         isKnownToHost(blocks.getStart()) && isKnownToHost(blocks.getStop());
}

static bool sumsOnlyVectors(const Nest &nest) {
  return llvm::none_of(nest.stores, [](StoreOp store) {
    return isMatrix(store.getValue().getType());
  });
}

/// Whether `value` has an element for each row and each column of a block.
static bool isOfScores(Value value, ForOp loop) {
  return getSide(value.getType(), 0).axis &&
         getSide(value.getType(), 1).axis == getAxis(loop.getItems()[0]);
}

/// The writes of a loop that only `nest` could take over from it. Nothing, if
/// it cannot take all.
static std::optional<Writes> findOtherWrites(Nest &nest, ArrayRef<Nest> nests) {
  Writes others;
  for (Operation *write : listWrites(nest.loop)) {
    const auto *owner = llvm::find_if(nests, [&](const Nest &each) {
      return llvm::is_contained(each.stores, write);
    });
    if (owner == &nest || (owner != nests.end() && (owner->ownership.batch ||
                                                    !sumsOnlyVectors(*owner))))
      continue;
    Value terms = write->getOperand(0);
    if (write->getParentOp() != nest.loop ||
        (isMatrix(terms.getType()) &&
         !(isa<ScatterOp>(write) && isOfScores(terms, nest.loop))))
      return std::nullopt;
    others.push_back(write);
  }
  return others;
}

/// Whether the nest needs the left operand of its loop's own first product.
static bool computesOperand(const Nest &nest) {
  Values products = listProducts(nest.loop);
  return !products.empty() && llvm::any_of(nest.stores, [&](StoreOp store) {
    return getSources(store.getValue())
        .contains(getAddend(products[0]).getDefiningOp()->getOperand(0));
  });
}

/// Stashes all of `sums`, or none.
static bool stashAll(Draft &draft, ForOp loop, ValueRange sums,
                     SmallVectorImpl<StoreOp> &stores) {
  TileBuilder b(loop.getLoc(), loop->getNextNode());
  for (Value sum : sums)
    if (StoreOp store = stash(draft, b, sum, "attn_sum"))
      stores.push_back(store);
  if (stores.size() == sums.size())
    return true;
  llvm::for_each(stores, std::mem_fn(&StoreOp::erase));
  stores.clear();
  return false;
}

/// Lets the one nest of a loop that sums products do the rest of the loop too,
/// so that no dot runs twice. Its own products are added to memory, or with
/// `keeps` computed from a kept tile.
static void merge(Draft &draft, SmallVectorImpl<Nest> &nests, bool keeps) {
  bool isApart = draft.options.sharing == Sharing::KeepApart;
  auto isMain = [&](const Nest &each) {
    return !each.ownership.batch && !sumsOnlyVectors(each) &&
           (!isApart || computesOperand(each));
  };
  if (llvm::count_if(nests, isMain) != 1)
    return;
  // Its kernel must be the last, to take turns with the loop's own.
  if (auto *own = llvm::find_if(nests, isMain); isApart)
    std::rotate(own, own + 1, nests.end());
  Nest &nest = *llvm::find_if(nests, isMain);
  ForOp loop = nest.loop;
  Values products = listProducts(loop), rows;
  for (Value sum : loop.getResults())
    if (auto reduce = getAddend(sum).getDefiningOp<ReduceOp>();
        reduce && reduce.getCombiner() == Combiner::Sum &&
        isOfScores(reduce.getSource(), loop))
      rows.push_back(sum);
  std::optional<Writes> others = findOtherWrites(nest, nests);
  bool isOrdered = draft.options.isDeterministic;
  if (products.empty() ||
      products.size() + rows.size() < loop.getNumResults() || !others ||
      llvm::any_of(getBoundItems(loop), getAxis) ||
      (isOrdered && !(others->empty() && rows.empty())) ||
      (keeps ? !canShareOutPieces(nest)
             : nest.isWide || (isOrdered && !canQueue(nest))) ||
      !stashAll(draft, loop, rows, nest.rowSums))
    return;
  if (keeps ? !(nest.keeping = keepOperand(draft, loop, /*isTransposed=*/true))
            : !stashAll(draft, loop, products, nest.spills)) {
    llvm::for_each(std::exchange(nest.rowSums, {}),
                   std::mem_fn(&StoreOp::erase));
    return;
  }
  nest.taken = *others;
  llvm::erase_if(nests, [&](const Nest &each) {
    return each.loop == loop && sumsOnlyVectors(each);
  });
}

/// A flag in memory says whether a condition holds anywhere. Gives the store
/// that counts into it.
static ScatterOp countInto(Draft &draft, AnywhereOp question) {
  TileBuilder b(question.getLoc(), question);
  StringRef flag =
      draft.addTensor("attn_flag", b.getF32Type(), b.getI64IntegerAttr(1));
  draft.zeroed.insert(flag);
  Value count = b.count(question.getMask());
  return ScatterOp::create(
      b, count, draft.getTensor(question->getParentOfType<KernelOp>(), flag),
      b.spread(b.i64(0), count.getType()));
}

/// Two kernels may round one value differently. So a test for equality with an
/// extreme gets its own, which no stash replaces.
static void copyComparedExtremes(KernelOp kernel) {
  auto isMoved = isResultOf<BroadcastOp, TransposeOp>;
  for (arith::CmpFOp test : listOps<arith::CmpFOp>(kernel))
    for (OpOperand &operand : test->getOpOperands()) {
      ValueSet way = getSources(operand.get(), std::not_fn(isMoved));
      Operation *extreme = way.back().getDefiningOp();
      if (!isa_and_nonnull<ReduceOp, ScanOp>(extreme) ||
          extreme->getBlock() != test->getBlock())
        continue;
      OpBuilder b(test);
      LazyCopy copy{
          b, [&](Operation *op) { return way.contains(op->getResult(0)); }};
      operand.set(copy.get(operand.get()));
    }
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
  auto prepared = llvm::map_to_vector(stashes, getTarget);
  for (auto [question, count] : flags)
    prepared.push_back(getTarget(count));
  draft.addKernelBefore(kernel, "prepare", prepared);

  copyComparedExtremes(kernel);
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

void gradient::interchange(Draft &draft, KernelOp kernel) {
  if (!getWork(kernel))
    return;
  SmallVector<Nest, 0> nests;
  SmallVector<StoreOp> stashes;
  for (ForOp loop : llvm::to_vector(getWork(kernel).getOps<ForOp>())) {
    if (!containsOp<DotOp>(loop) || !stashInputs(draft, loop, stashes))
      continue;
    Sharing sharing = draft.options.sharing;
    SmallVector<Nest, 0> own = findNests(loop, sharing);
    if (sharing == Sharing::Add)
      merge(draft, own, /*keeps=*/false);
    nests.append(own);
  }
  splitOffPreparation(draft, kernel, stashes);
  if (draft.options.sharing != Sharing::None &&
      llvm::all_of(nests, [](const Nest &nest) { return nest.spills.empty(); }))
    merge(draft, nests, /*keeps=*/true);
  for (const Nest &nest : nests)
    buildNest(draft, kernel, nest);
  for (const Nest &nest : nests) {
    for (StoreOp store : nest.stores)
      store.erase();
    if (nest.keeping)
      nest.keeping->erase();
    llvm::for_each(nest.taken, std::mem_fn(&Operation::erase));
    for (StoreOp spill :
         llvm::concat<const StoreOp>(nest.spills, nest.rowSums)) {
      draft.zeroed.insert(getTarget(spill));
      replaceByLoad(spill);
    }
    // The last sums are still in the L2 cache.
    if (!nest.spills.empty())
      for (Value item : getWork(kernel).getBody()->getArguments())
        if (!getAxis(item))
          getDomain(item).setReversed(true);
  }
}
