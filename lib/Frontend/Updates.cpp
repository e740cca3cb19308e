//===- Updates.cpp - Outputs that a kernel reads --------------------------===//
//
// Passes move loads and start them early, as if they had no side effects. That
// stays right for an output if an iteration reads only the place that it then
// writes, and if that store is the last thing that it does. Any other read of
// an output becomes a recall, which stays where it is.
//
//===----------------------------------------------------------------------===//

#include "Translator.h"

#include "attn/Dialect/Attn/IR/Flow.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

/// Whether two indices are computed alike.
static bool isSameIndex(Value first, Value second, unsigned depth = 0) {
  Operation *x = first.getDefiningOp(), *y = second.getDefiningOp();
  return first == second ||
         (x && y && depth < 12 && isPure(x) && x->getNumRegions() == 0 &&
          x->getName() == y->getName() && first.getType() == second.getType() &&
          cast<OpResult>(first).getResultNumber() ==
              cast<OpResult>(second).getResultNumber() &&
          x->getAttrDictionary() == y->getAttrDictionary() &&
          llvm::equal(
              x->getOperands(), y->getOperands(),
              [&](Value a, Value b) { return isSameIndex(a, b, depth + 1); }));
}

/// Whether `read` loads what its iteration is about to replace with `write`.
static bool readsOldValue(Operation *read, Operation *write) {
  auto load = dyn_cast<LoadOp>(read);
  auto store = dyn_cast<StoreOp>(write);
  Block *block = read->getBlock();
  return load && isReal(load) && store && !store.getSteps() &&
         !load->getParentOfType<ForOp>() && store->getBlock() == block &&
         block->getTerminator()->getNumOperands() == 0 &&
         load->isBeforeInBlock(store) &&
         llvm::equal(load.getIndices(), store.getIndices(),
                     [](Value x, Value y) { return isSameIndex(x, y); });
}

/// The item or range that an access has as the index of one axis.
static Value getOwnIndex(Operation *access, size_t axis) {
  Value index = access->getOperand(axis + (isWrite(access) ? 2 : 1));
  while (isResultOf<BroadcastOp, TransposeOp, IotaOp>(index))
    index = index.getDefiningOp()->getOperand(0);
  return index;
}

/// Whether each parallel iteration keeps to a part of the tensor.
static bool isDividedUp(Value output) {
  auto isOwn = [&](Value item) {
    return llvm::any_of(llvm::seq(cast<ViewType>(output.getType()).getRank()),
                        [&](size_t axis) {
                          return llvm::all_of(
                              output.getUsers(), [&](Operation *access) {
                                return getOwnIndex(access, axis) == item;
                              });
                        });
  };
  return llvm::all_of(output.getUsers(), [&](Operation *access) {
    for (auto loop = access->getParentOfType<ForallOp>(); loop;
         loop = loop->getParentOfType<ForallOp>())
      if (!llvm::all_of(loop.getBody()->getArguments(), isOwn))
        return false;
    return true;
  });
}

static void turnIntoRecall(Operation *read) {
  ScalarBuilder b(read->getLoc(), read);
  Type type = read->getResult(0).getType();
  Values indices = read->getOperands().drop_front();
  SmallVector<unsigned, 2> ranges = getRangeAxes(indices);
  for (auto [side, axis] : llvm::enumerate(ranges)) {
    Side own = getSide(indices[axis]);
    indices[axis] = IotaOp::create(
        b,
        makeTileType(side ? Side() : own, side ? own : Side(), b.getI64Type()),
        indices[axis]);
  }
  for (Value &index : indices)
    index = b.spread(index, type);
  IRRewriter(read).replaceOpWithNewOp<RecallOp>(read, type, read->getOperand(0),
                                                indices);
}

void Translator::checkUpdates(Value output) {
  SmallVector<Operation *> reads, writes;
  for (Operation *user : output.getUsers())
    (isWrite(user) ? writes : reads).push_back(user);
  if (reads.empty())
    return;
  auto refuse = [&](Operation *read, const Twine &reason) {
    b.setLoc(read->getLoc());
    fail("'" + kernelOp.getArgumentName(output) +
         "' is an output, which cannot be read " + reason);
  };
  if (writes.empty() || llvm::any_of(writes, isAdding))
    refuse(reads[0], "unless the kernel stores to it, and never adds");
  for (Operation *read : reads)
    if (!isTile(read->getResult(0).getType()) ||
        !read->getParentOfType<ForallOp>())
      refuse(read, "except as a tile, inside the parallel loop");
  if (writes.size() == 1 && llvm::all_of(reads, [&](Operation *read) {
        return readsOldValue(read, writes[0]);
      }))
    writes[0]->moveBefore(writes[0]->getBlock()->getTerminator());
  else if (isDividedUp(output))
    llvm::for_each(reads, turnIntoRecall);
  else
    refuse(
        reads[0],
        "where another iteration may write; give all its loads and stores "
        "each parallel index itself, or load one place and then store to it");
  SmallVector<Attribute> names{
      b.getStringAttr(kernelOp.getArgumentName(output))};
  if (kernelOp.getUpdated())
    llvm::append_range(names, *kernelOp.getUpdated());
  kernelOp.setUpdatedAttr(b.getArrayAttr(names));
}
