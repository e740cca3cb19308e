//===- CutColumns.cpp - Cuts up products that are too wide to hold --------===//
//
//   scatter (dot %w, %x) : 64 x 576    =>    scatter (dot %w, %x[:, 0:256])
//                                            scatter (dot %w, %x[:, 256:512])
//                                            scatter (dot %w, %x[:, 512:576])
//
// A loop then holds one part at a time of what it adds to memory, and consumers
// can share the columns of all parts of a sum but the last.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Two consumers share so many columns of a dot.
constexpr int64_t kSharedColumns = 128;

namespace {
/// Computes only some columns of tiles.
struct Columns {
  Value of(Value tile) const;
  Value ofRange(Value range) const {
    return b.wholeRange(b.add(range.getDefiningOp<RangeOp>().getFirst(), first),
                        count);
  }

  TileBuilder &b;
  int64_t first, count;
};
} // namespace

static bool isWholeRange(Value index) {
  auto range = index.getDefiningOp<RangeOp>();
  return range && isWhole(range);
}

Value Columns::of(Value tile) const {
  if (!isTile(tile.getType()) || getCols(tile.getType()) == 1 ||
      getCols(tile.getType()) == count)
    return tile;
  Operation *op = tile.getDefiningOp();
  Type type = makeTileType(getSide(tile.getType(), 0), {count},
                           getElementTypeOrSelf(tile));
  if (Value repeated = getRepeated(b, tile))
    return b.spread(repeated, type);
  if (auto dot = dyn_cast_or_null<DotOp>(op); dot && !dot.getAcc())
    return b.reapply(op, {dot.getLhs(), b.columns(dot.getRhs(), first, count)},
                     type);
  if (auto both = dyn_cast_or_null<ConcatOp>(op)) {
    int64_t seam = getCols(both.getLeft().getType());
    if (first + count <= seam)
      return of(both.getLeft());
    if (first >= seam)
      return Columns{b, first - seam, count}.of(both.getRight());
  }
  auto flipped = dyn_cast_or_null<TransposeOp>(op);
  auto iota = flipped ? flipped.getSource().getDefiningOp<IotaOp>() : nullptr;
  if (iota && isWholeRange(iota.getRange()))
    return b.positions(ofRange(iota.getRange()), /*isRow=*/true);
  if (!op || !(isa<BroadcastOp>(op) || op->hasTrait<OpTrait::Elementwise>()))
    return b.columns(tile, first, count);
  return b.reapply(
      op,
      llvm::map_to_vector(op->getOperands(),
                          [&](Value operand) { return of(operand); }),
      type);
}

static bool isWide(Value tile) {
  return isMatrix(tile.getType()) && !getSide(tile.getType(), 1).axis &&
         getCols(tile.getType()) > getChip(getOwner(tile)).widestDot;
}

/// None for a tile that is narrow enough.
static std::vector<Columns> listParts(TileBuilder &b, Value tile,
                                      bool mustFit) {
  int64_t cols = getCols(tile.getType()),
          widest = getChip(getOwner(tile)).widestDot;
  std::vector<Columns> parts;
  if (isWide(tile) && (mustFit || cols % kSharedColumns != 0) &&
      cols % kConsumerRows == 0)
    for (int64_t first = 0; first < cols; first += widest)
      parts.push_back({b, first, std::min(cols - first, widest)});
  return parts;
}

static void cutSums(ForOp loop) {
  TileBuilder b(loop.getLoc(), loop);
  Operation *yield = loop.getBody()->getTerminator();
  SmallVector<std::pair<size_t, size_t>> cut;
  for (size_t i = 0; i < loop.getNumResults(); ++i) {
    arith::AddFOp next = findPlainSum(loop, i);
    if (!next)
      continue;
    for (const Columns &part : listParts(b, next, /*mustFit=*/false)) {
      b.setInsertionPoint(loop);
      Value init = part.of(loop.getInits()[i]);
      loop.getInitsMutable().append(init);
      b.setInsertionPoint(next);
      Value own = loop.getBody()->addArgument(init.getType(), loop.getLoc());
      cut.emplace_back(i, yield->getNumOperands());
      yield->insertOperands(yield->getNumOperands(),
                            b.plus(own, part.of(next.getRhs())));
    }
  }
  if (cut.empty())
    return;
  Operation *longer = loop->clone();
  b.setInsertionPoint(loop);
  ValueRange results =
      b.finish(b.insert(longer), yield->getOperands())->getResults();
  Values whole = results.take_front(loop.getNumResults());
  DenseSet<size_t> started;
  for (auto [sum, part] : cut)
    whole[sum] = started.insert(sum).second
                     ? results[part]
                     : b.sideBySide(whole[sum], results[part]);
  loop.replaceAllUsesWith(whole);
  loop.erase();
}

static void cutWrite(Operation *write) {
  TileBuilder b(write->getLoc(), write);
  auto store = dyn_cast<StoreOp>(write);
  if (store && (store.getSteps() || !isWholeRange(store.getIndices().back())))
    return;
  std::vector<Columns> parts =
      listParts(b, write->getOperand(0), isa<ForOp>(write->getParentOp()));
  for (const Columns &part : parts) {
    Values operands = write->getOperands();
    for (Value &operand : operands)
      operand = part.of(operand);
    if (store)
      operands.back() = part.ofRange(operands.back());
    b.clone(*write)->setOperands(operands);
  }
  if (!parts.empty())
    write->erase();
}

static void splitOffProducts(Draft &draft, KernelOp kernel) {
  SetVector<StringRef> targets;
  SetVector<ForOp> loops;
  for (ForOp loop : listOps<ForOp>(kernel))
    for (Operation *write : listWrites(loop))
      if (isAdding(write) && isWide(write->getOperand(0)) &&
          llvm::any_of(listProducts(loop), isWide))
        targets.insert(getTarget(write)), loops.insert(loop);
  if (targets.empty())
    return;
  // Pieces would change the order of a fixed sum.
  if (loops.size() == 1 && !draft.options.isDeterministic &&
      !findKeepingStore(kernel))
    if (StoreOp store = keepOperand(draft, loops[0], /*isTransposed=*/false))
      targets.insert(getTarget(store));
  tidy(draft.addKernelBefore(kernel, "products", targets.getArrayRef()));
  eraseWrites(kernel, [&](Operation *write) {
    return targets.contains(getTarget(write));
  });
  tidy(kernel);
}

void gradient::splitProducts(Draft &draft, KernelOp) {
  SmallVector<KernelOp> kernels = draft.getKernels();
  for (KernelOp kernel : llvm::drop_begin(kernels))
    splitOffProducts(draft, kernel);
}

void gradient::cutColumns(Draft &draft, KernelOp) {
  SmallVector<KernelOp> kernels = draft.getKernels();
  for (KernelOp kernel : llvm::drop_begin(kernels)) {
    if (llvm::none_of(listOps<DotOp>(kernel), [](DotOp dot) {
          return isWide(dot) && dot->getParentOfType<ForOp>();
        }))
      continue;
    llvm::for_each(listOps<ForOp>(kernel), cutSums);
    llvm::for_each(listWrites(kernel), cutWrite);
    polish(kernel);
  }
}
