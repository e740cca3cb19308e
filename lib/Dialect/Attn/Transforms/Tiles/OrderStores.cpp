//===- OrderStores.cpp - Keeps the stores of one iteration in order -------===//
//
//   store %x, %o[%rows, 0:64]          store %x, %o[%rows, 0:64]
//   store %y, %o[%rows, 0:8]     =>    store %y, %o[%rows, 0:8] {ordered}
//
// On the GPU, different threads and the copy engine write a tile's parts, each
// in its own time. Sums need no order among themselves.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DEF_ORDERSTORESPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

namespace {
struct OrderStores : attn::impl::OrderStoresPassBase<OrderStores> {
  void runOnKernel(KernelOp kernel) override {
    auto isAlone = [](Operation *write) {
      return write->getOperand(1).hasOneUse() &&
             getLoopIndices(write, /*parallel=*/false).empty();
    };
    for (Operation *op : listOps(kernel))
      if (isWrite(op) && isKeptInOrder(op->getOperand(1)) && !isAlone(op))
        op->setAttr("ordered", UnitAttr::get(&getContext()));
    SmallVector<StoreOp> stores = listOps<StoreOp>(kernel);
    for (StoreOp store : stores) {
      // Other threads may not have read the old value yet.
      if (kernel.isUpdated(store.getView()))
        store.setOrdered(true);
      if (store.getSparse() || isKeptInOrder(store.getView()) ||
          llvm::none_of(stores, [&](StoreOp earlier) {
            return !(earlier.getAdds() && store.getAdds()) &&
                   mayOverwrite(earlier, store);
          }))
        continue;
      store.setOrdered(true);
      emitRemark(store.getLoc(), Cost::Fraction)
          << "all warps wait here until their earlier stores have landed, "
             "since this one may write the same place of '"
          << kernel.getArgumentName(store.getView())
          << "'; store each place once";
    }
  }
};
} // namespace
