//===- KernelAbi.h - A kernel's function and its parameters -----*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELABI_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELABI_H

#include "Builders/ThreadBuilder.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

struct View {
  Value address;
  /// In bytes, for all axes.
  Values strides;
  Values extents;
};

/// Declares the parameters in the order that docs/formats.md gives.
class KernelAbi {
public:
  /// Leaves `b` at the start of the new function.
  KernelAbi(ThreadBuilder &b, attn::KernelOp kernel);

  const View &getView(Value view) const {
    return views.at(attn::getStorage(view));
  }
  /// Adds the parameter, if no earlier copy has the same map.
  Value getTensorMap(Value view, ValueRange indices, int64_t boxRows,
                     bool adds = false);
  /// As a tensor map would, has the runtime check where the view's rows start.
  void requireAligned(Value view) {
    launch.aligned.insert(attn::getStorage(view).getArgNumber());
  }
  /// Only those that the copies so far have added.
  void prefetchTensorMaps();
  /// A zero that neither LLVM nor ptxas can see.
  Value getHiddenZero();
  /// Ends the function, and gives it its type and attributes.
  void finish();

  attn::LaunchRecipe launch;
  llvm::StringMap<Value> sizes;
  DenseMap<Value, Value> scalars;
  /// In global memory: tiles claimed, blocks retired, then the arrivals at each
  /// record of a join, for each consumer warp.
  Value run, counters;

private:
  void addParameters();
  void findSharedMemory();

  ThreadBuilder &b;
  attn::KernelOp kernel;
  LLVM::LLVMFuncOp function;
  DenseMap<Value, View> views;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELABI_H
