//===- SettleStores.cpp - From add-stores to gradients --------------------===//
//
//   store %x adds, %d_k[%h, %cols]     =>     store f16(%x), %d_k[%h, %cols]
//
// That is for a store that owns its place. Otherwise the sum stays in f32, in a
// temporary if need be, which a last kernel rounds.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

#include "attn/Dialect/Attn/Analysis/Coverage.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Whether `index` lies in a stretch of its own for each iteration of an outer
/// parallel loop. With `trustsOffsets`, stretches between two entries of one
/// tensor count as that.
static bool isOwnStretch(Value index, Value item, bool trustsOffsets) {
  DomainOp domain = getDomain(index);
  if (!domain || !getSources(domain.getResult()).contains(item) ||
      !isa<KernelOp>(getOwner(item)->getParentOp()))
    return false;
  LoadOp start = findOffset(domain.getStart()),
         stop = findOffset(domain.getStop());
  return domain.getDisjoint() ||
         (trustsOffsets && start && stop && start.getView() == stop.getView());
}

/// Whether different values of `item` never meet at one place.
static bool owns(Value item, const Writes &writes, bool trustsOffsets) {
  auto getIndex = [](Operation *write, size_t axis) {
    Value index = getIndicesOf(write)[axis];
    auto repeated = index.getDefiningOp<BroadcastOp>();
    return repeated && !isTile(repeated.getSource().getType())
               ? repeated.getSource()
               : index;
  };
  // Two sequences may list the same page.
  bool isPaged = writes[0]->getOperand(1).getDefiningOp();
  size_t rank = getIndicesOf(writes[0]).size();
  return runsOnce(item) || llvm::any_of(llvm::seq(rank), [&](size_t axis) {
           Value index = getIndex(writes[0], axis);
           return !isTile(index.getType()) &&
                  !(isPaged && (axis == 0 || axis + 2 == rank)) &&
                  llvm::all_of(writes,
                               [&](Operation *write) {
                                 return getIndex(write, axis) == index;
                               }) &&
                  (separates(index, item) ||
                   isOwnStretch(index, item, trustsOffsets));
         });
}

/// Whether one parallel iteration may add twice to a place.
static bool repeats(const Writes &writes) {
  return llvm::any_of(writes, [&](Operation *first) {
    return isa<ScatterOp>(first) || first->getOperand(1).getDefiningOp() ||
           llvm::any_of(writes, [&](Operation *second) {
             return isa<ScatterOp>(second) ||
                    mayOverwrite(cast<StoreOp>(first), cast<StoreOp>(second));
           });
  });
}

static bool races(const Writes &writes, bool trustsOffsets) {
  return !llvm::all_of(
      getLoopIndices(writes[0], /*parallel=*/true),
      [&](Value item) { return owns(item, writes, trustsOffsets); });
}

/// Moves the items of `loop` that `staysParallel` refuses into a sequential
/// loop inside it.
static void sequentialize(ForallOp loop,
                          function_ref<bool(Value)> staysParallel) {
  TileBuilder b(loop.getLoc(), loop);
  Values domains[2], items[2];
  for (auto [domain, item] :
       llvm::zip(loop.getDomains(), loop.getBody()->getArguments())) {
    bool isSequential = !staysParallel(item);
    domains[isSequential].push_back(domain);
    items[isSequential].push_back(item);
  }
  if (items[1].empty())
    return;
  if (items[0].empty() && isa<KernelOp>(loop->getParentOp()))
    domains[0].push_back(b.domain(b.i64(0), b.i64(1)));
  IRMapping mapping;
  if (!domains[0].empty())
    mapping.map(items[0], b.enterParallel(domains[0]));
  LoopBuilder inOrder(b, domains[1]);
  mapping.map(items[1], inOrder.items);
  cloneBody(b, *loop.getBody(), {}, mapping);
  inOrder.finish();
  loop.erase();
}

/// Gives the sum into `tensor` a fixed order, in a kernel of its own if it must
/// be less parallel.
static void fixOrder(Draft &draft, KernelOp kernel, StringRef tensor) {
  Writes writes = findWrites(kernel, tensor);
  bool isRacing = races(writes, /*trustsOffsets=*/true);
  for (Operation *write : writes)
    if (isRacing || repeats(writes))
      write->setAttr("ordered", UnitAttr::get(kernel.getContext()));
  if (!isRacing)
    return;
  emitRemark(writes[0]->getLoc(), Cost::Multiple)
      << "for bits that repeat, this gradient is summed in order, on few SMs";
  KernelOp own = draft.addKernelBefore(kernel, tensor, tensor);
  llvm::for_each(writes, std::mem_fn(&Operation::erase));
  llvm::for_each(listOps<QueueOp>(own), std::mem_fn(&QueueOp::erase));
  auto isOwner = [&](Value item) {
    return owns(item, findWrites(own, tensor), /*trustsOffsets=*/true);
  };
  auto outer = getWork(own)->getParentOfType<ForallOp>();
  bool isOuterWhole =
      !outer || llvm::all_of(outer.getBody()->getArguments(), isOwner);
  sequentialize(getWork(own),
                [&](Value item) { return isOuterWhole && isOwner(item); });
  if (!isOuterWhole)
    sequentialize(outer, isOwner);
}

static bool canStorePlainly(const Writes &writes) {
  return !races(writes, /*trustsOffsets=*/false) && !repeats(writes);
}

/// Whether each block of each iteration has a tile of its own, which a mask may
/// make zero.
static bool storesScores(Operation *write) {
  Type type = write->getOperand(0).getType();
  return write->getParentOfType<ForOp>() && getSide(type, 0).axis &&
         getSide(type, 1).axis;
}

/// Null unless the last axis is narrow enough for one tile.
static std::optional<int64_t> getNarrowWidth(ViewType type) {
  int64_t width = type.getStaticExtent(type.getRank() - 1).value_or(0);
  return type.getRank() > 1 && width > 0 && width <= 256 ? std::optional(width)
                                                         : std::nullopt;
}

/// The tensors differ at most in a narrow last axis.
static KernelOp addRounding(Draft &draft, ArrayRef<Rounding> roundings) {
  KernelOp kernel = draft.addKernel(
      draft.getKernels().back(),
      "round_" +
          llvm::join(llvm::map_range(roundings, std::mem_fn(&Rounding::to)),
                     "_"));
  eraseWrites(kernel);
  tidy(kernel);
  TileBuilder b(kernel.getLoc(), kernel.getBody()->getTerminator());
  ViewType type = draft.getType(roundings[0].to);
  unsigned rank = type.getRank(), rowAxis = roundings[0].rowAxis;
  bool isNarrow = getNarrowWidth(type).has_value();
  // The ranges come last among the parallel indices.
  auto axes = llvm::to_vector(llvm::seq(rank - isNarrow));
  std::rotate(axes.begin() + rowAxis, axes.begin() + rowAxis + 1,
              axes.begin() + std::max(rank - 1, 1U));
  Values domains;
  Side sides[2];
  for (unsigned axis : axes) {
    bool isCols = axis != rowAxis, isRange = !isCols || axis + 1 == rank;
    if (isRange)
      sides[isCols] = {
          128, b.getStringAttr(isCols ? "rounded_cols" : "rounded_rows")};
    Value stop = b.getExtent(type.getExtents()[axis]);
    domains.push_back(isRange
                          ? b.domain(b.i64(0), stop, sides[isCols],
                                     isCols ? OpenSize::Width : OpenSize::Rows)
                          : b.domain(b.i64(0), stop));
  }
  Values indices(rank);
  for (auto [axis, item] : llvm::zip(axes, b.enterParallel(domains)))
    indices[axis] = item;
  for (const Rounding &rounding : roundings) {
    type = draft.getType(rounding.to);
    if (isNarrow)
      indices.back() =
          b.wholeRange(b.i64(0), sides[1].size = *getNarrowWidth(type));
    Value sum =
        LoadOp::create(b, makeTileType(sides[0], sides[1], b.getF32Type()),
                       draft.getTensor(kernel, rounding.from), indices);
    StoreOp::create(b, b.convert(sum, type.getElementType()),
                    draft.getTensor(kernel, rounding.to), indices);
  }
  return kernel;
}

SmallVector<KernelOp> gradient::addRoundings(Draft &draft,
                                             ArrayRef<Rounding> roundings) {
  SmallVector<KernelOp> kernels;
  while (!roundings.empty()) {
    ViewType first = draft.getType(roundings[0].to);
    auto isAlike = [&](const Rounding &other) {
      ViewType type = draft.getType(other.to);
      return other.rowAxis == roundings[0].rowAxis && getNarrowWidth(type) &&
             getNarrowWidth(first) &&
             type.getExtents().drop_back() == first.getExtents().drop_back();
    };
    size_t count = 1 + roundings.drop_front().take_while(isAlike).size();
    kernels.push_back(addRounding(draft, roundings.take_front(count)));
    roundings = roundings.drop_front(count);
  }
  return kernels;
}

static void settle(Draft &draft, StringRef tensor, Type element,
                   SmallVectorImpl<Rounding> &roundings) {
  SmallVector<KernelOp> writers =
      llvm::filter_to_vector(draft.getKernels(), [&](KernelOp kernel) {
        return !findWrites(kernel, tensor).empty();
      });
  Writes writes =
      writers.size() == 1 ? findWrites(writers[0], tensor) : Writes();
  if (writers.empty() || (!writes.empty() && canStorePlainly(writes))) {
    draft.retype(tensor, element);
    for (Operation *write : writes) {
      TileBuilder b(write->getLoc(), write);
      write->setOperand(0, b.convert(write->getOperand(0), element));
      cast<StoreOp>(write).setAdds(false);
      cast<StoreOp>(write).setOntoZeros(storesScores(write));
    }
    if (writes.size() != 1 || storesScores(writes[0]) ||
        findCoverage(cast<StoreOp>(writes[0]), writers) != Coverage())
      draft.zeroed.insert(tensor);
    return;
  }

  // The axis along which the sums were cut is likely a long one.
  ValueRange indices = getIndicesOf(findWrites(writers[0], tensor)[0]);
  SmallVector<unsigned, 2> ranges = getRangeAxes(indices);
  unsigned rowAxis = ranges.size() == 2 && ranges[0] + 1 < indices.size()
                         ? ranges[0]
                         : std::max<size_t>(indices.size(), 2) - 2;
  for (KernelOp kernel : writers)
    if (draft.options.isDeterministic)
      fixOrder(draft, kernel, tensor);
  if (element.isF32()) {
    draft.zeroed.insert(tensor);
    return;
  }
  ViewType type = draft.getType(tensor);
  StringRef sum =
      draft.addTensor("attn_sum", type.getElementType(), type.getExtents());
  draft.zeroed.insert(sum);
  for (KernelOp kernel : draft.getKernels())
    if (Value old = kernel.findArgument(tensor))
      old.replaceAllUsesWith(draft.getTensor(kernel, sum));
  draft.retype(tensor, element);
  roundings.push_back({sum, tensor, rowAxis});
}

void gradient::settleStores(Draft &draft, KernelOp) {
  SmallVector<Rounding> roundings;
  for (auto [input, tensor] : draft.wanted)
    settle(draft, tensor, draft.getType(input).getElementType(), roundings);
  addRoundings(draft, roundings);
}
