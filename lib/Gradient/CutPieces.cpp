//===- CutPieces.cpp - Bounds the memory of kept tiles --------------------===//
//
//   @first   forall %b, %h { store %kept[%b, %h] }
//   @second  forall %b, %h { select %has_room, %kept[%b, %h], f(dot) }
//                                 =>
//   @first   runs(pieces)  forall %b, %h in a piece { store %kept[%i, %j] }
//   @kept    runs(pieces)  forall %b, %h in a piece { load %kept[%i, %j] }
//   @second  runs(1 if not even one item fits)  forall %b, %h { f(dot) }
//
// A piece is as many whole items as the workspace holds. So no sum crosses from
// one piece into the next, and no bit depends on where they are cut.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

StoreOp gradient::findKeepingStore(KernelOp kernel) {
  for (StoreOp store : listOps<StoreOp>(kernel))
    if (store.getSparse())
      return store;
  return {};
}

Value gradient::countKeptItems(Draft &draft, TileBuilder &b, StoreOp store) {
  ViewType type = store.getView().getType();
  Value bytes = b.i64(type.getElementBytes());
  for (Attribute extent : type.getExtents().take_back(3))
    bytes = b.mul(bytes, b.getExtent(extent));
  return b.min(b.udiv(b.i64(draft.options.workspaceBytes), b.max(bytes, 1)),
               INT32_MAX);
}

namespace {
/// How the numbers of a parallel loop are cut. All are sizes of the program.
struct Pieces {
  /// For each number, the pieces along it and the items of each.
  SmallVector<Attribute> counts, lengths;
  /// How many of the reader's last number make one of the writer's.
  Attribute group;
};
} // namespace

/// Confines the kernel to one piece, and counts the first indices of `access`
/// from the piece's start.
static void confine(KernelOp kernel, const Pieces &pieces, bool isGrouped,
                    MutableOperandRange access) {
  ForallOp work = getWork(kernel);
  TileBuilder b(work.getLoc(), work);
  Value run = RunOp::create(b), group = b.getExtent(pieces.group);
  for (size_t i : llvm::reverse(llvm::seq(pieces.counts.size()))) {
    b.setInsertionPoint(work);
    Value count = b.narrow(b.getExtent(pieces.counts[i])),
          length = b.getExtent(pieces.lengths[i]),
          piece = b.widen(b.urem(run, count));
    run = b.udiv(run, count);
    bool isLast = i + 1 == pieces.counts.size();
    Value whole = isLast ? b.mul(length, group) : length,
          own = isGrouped ? length : whole, start = b.mul(piece, own),
          first = b.mul(piece, whole);
    Value stop = getDomain(work.getBody()->getArgument(i)).getStop();
    work.setOperand(i, b.domain(start, b.min(b.add(start, own), stop)));
    b.setInsertionPoint(access.getOwner());
    access[i].set(b.sub(access[i].get(), first));
  }
}

/// Defines the pieces, and the temporary that holds one. Gives whether any
/// fits.
static Value definePieces(Draft &draft, TileBuilder &b, StoreOp store,
                          Pieces &pieces) {
  auto work = store->getParentOfType<ForallOp>();
  DomainOp grouped = findGroupDomain(work);
  pieces.group = grouped ? grouped.getLongestAttr() : b.getI64IntegerAttr(1);
  auto extents = llvm::to_vector(store.getView().getType().getExtents());
  size_t numbers = extents.size() - 3;
  auto getCount = [&](size_t i) {
    return getDomain(work.getBody()->getArgument(i)).getStop();
  };
  Value group = b.getExtent(pieces.group),
        room = b.udiv(countKeptItems(draft, b, store), b.max(group, 1));
  Value fits = b.andi(b.gt(room, 0), b.eq(b.mul(getCount(numbers - 1), group),
                                          b.getExtent(extents[numbers - 1])));
  auto divideUp = [&](Value x, Value y) {
    return b.udiv(b.add(x, b.sub(y, 1)), y);
  };
  for (size_t i : llvm::reverse(llvm::seq(numbers))) {
    Value all = b.max(getCount(i), 1),
          count = b.select(fits, divideUp(all, b.clamp(room, 1, all)), 1),
          length = divideUp(all, count);
    room = b.udiv(room, all);
    pieces.counts.insert(pieces.counts.begin(), draft.getExtent(count));
    pieces.lengths.insert(pieces.lengths.begin(), draft.getExtent(length));
    extents[i] = draft.getExtent(
        b.select(fits, i + 1 == numbers ? b.mul(length, group) : length, 0));
  }
  draft.reshape(getTarget(store), extents);
  return fits;
}

/// Takes one side of the choice between the kept tile and computing it again.
static void choose(KernelOp reader, StringRef tensor, bool takesKept) {
  Value view = reader.findArgument(tensor);
  for (arith::SelectOp select : listOps<arith::SelectOp>(reader))
    if (!isTile(select.getCondition().getType()) &&
        isMatrix(select.getType()) &&
        getSourcesIn(select->getBlock(), select.getTrueValue()).contains(view))
      select.replaceAllUsesWith(takesKept ? select.getTrueValue()
                                          : select.getFalseValue());
  tidy(reader);
}

static void cutPiecesOf(Draft &draft, StoreOp store) {
  auto writer = store->getParentOfType<KernelOp>();
  StringRef tensor = getTarget(store);
  auto findLoad = [&](KernelOp kernel) {
    Value view = kernel.findArgument(tensor);
    auto loads =
        llvm::filter_to_vector(listOps<LoadOp>(kernel), [&](LoadOp load) {
          return load.getView() == view;
        });
    return loads.empty() ? LoadOp() : loads.front();
  };
  TileBuilder b(store.getLoc(), getWork(writer));
  Pieces pieces;
  Value fits = definePieces(draft, b, store, pieces), runs = b.i64(1);
  for (Attribute count : pieces.counts)
    runs = b.mul(runs, b.getExtent(count));
  writer.setRunsAttr(draft.nameSize(runs));
  StringAttr fallbacks = draft.nameSize(b.select(fits, b.i64(0), 1));

  for (KernelOp reader : llvm::filter_to_vector(draft.getKernels(), findLoad)) {
    // Its other stores need no piece, and run once in any case.
    SmallVector<StringRef> targets;
    for (Operation *write : listWrites(reader))
      if (getSources(write->getOperand(0)).contains(findLoad(reader)))
        targets.push_back(getTarget(write));
    // An ordered sum's kernel runs through the numbers in loops of its own,
    // which cannot take turns with the writer's pieces.
    size_t numbers = pieces.counts.size();
    if (targets.empty() ||
        !llvm::equal(
            getWork(reader).getBody()->getArguments().take_front(numbers),
            findLoad(reader).getIndices().take_front(numbers))) {
      choose(reader, tensor, /*takesKept=*/false);
      continue;
    }
    KernelOp kept = draft.addKernelBefore(reader, "kept", targets),
             again = draft.addKernelBefore(reader, "again", targets);
    eraseWrites(reader, [&](Operation *write) {
      return llvm::is_contained(targets, getTarget(write));
    });
    choose(kept, tensor, /*takesKept=*/true);
    choose(again, tensor, /*takesKept=*/false);
    again.setRunsAttr(fallbacks);
    kept.setRunsAttr(writer.getRunsAttr());
    kept->moveAfter(writer);
    LoadOp load = findLoad(kept);
    confine(kept, pieces, /*isGrouped=*/false, load.getIndicesMutable());
    // Without room, it has nothing to do.
    ForallOp work = getWork(kept);
    DomainOp first = getDomain(work.getBody()->getArgument(0));
    b.setInsertionPoint(first);
    first.getStopMutable().assign(
        b.select(b.eq(b.getExtent(fallbacks), 0), first.getStop(), 0));
  }
  confine(writer, pieces, /*isGrouped=*/true, store.getIndicesMutable());
}

void gradient::cutPieces(Draft &draft, KernelOp) {
  SmallVector<KernelOp> kernels = draft.getKernels();
  for (KernelOp kernel : llvm::drop_begin(kernels))
    if (StoreOp store = findKeepingStore(kernel))
      cutPiecesOf(draft, store);
}
