//===- Updates.cpp - Outputs that a kernel reads --------------------------===//
//
// Passes move loads and start them early, as if they had no side effects. That
// stays right for an output if an iteration reads only the place that it then
// writes, and if that store is the last thing that it does.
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

/// Empty if `load` reads what its iteration is about to replace.
static StringRef whyNotUpdate(Operation *read, ArrayRef<StoreOp> stores) {
  auto load = dyn_cast<LoadOp>(read);
  if (!load || !isTile(load.getType()) || !isReal(load))
    return "this is no tile of floats, indexed by numbers, ranges and slices";
  StoreOp store = stores.size() == 1 ? stores[0] : nullptr;
  if (!store || store.getAdds() || store.getSteps())
    return "the kernel needs exactly one plain store to it";
  Block *block = load->getBlock();
  if (load->getParentOfType<ForOp>() || store->getBlock() != block ||
      block->getTerminator()->getNumOperands() > 0)
    return "this and the store must stand in one block, outside sequential "
           "loops and branches that set variables";
  if (store->isBeforeInBlock(load))
    return "the store comes first";
  if (!llvm::equal(load.getIndices(), store.getIndices(),
                   [](Value x, Value y) { return isSameIndex(x, y); }))
    return "the store has other indices";
  return {};
}

void Translator::checkUpdates(Value output) {
  SmallVector<StoreOp> stores;
  for (Operation *user : output.getUsers())
    if (isa<StoreOp>(user))
      stores.push_back(cast<StoreOp>(user));
  for (Operation *user : output.getUsers()) {
    if (isa<StoreOp>(user))
      continue;
    b.setLoc(user->getLoc());
    if (StringRef reason = whyNotUpdate(user, stores); !reason.empty())
      fail("'" + kernelOp.getArgumentName(output) +
           "' is an output, which cannot be read except to update it in "
           "place, and " +
           reason);
    stores[0]->moveBefore(stores[0]->getBlock()->getTerminator());
  }
  if (llvm::range_size(output.getUsers()) == stores.size())
    return;
  SmallVector<Attribute> names{
      b.getStringAttr(kernelOp.getArgumentName(output))};
  if (kernelOp.getUpdated())
    llvm::append_range(names, *kernelOp.getUpdated());
  kernelOp.setUpdatedAttr(b.getArrayAttr(names));
}
