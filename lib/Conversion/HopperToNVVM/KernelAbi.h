//===- KernelAbi.h - A kernel's function and its parameters -----*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELABI_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELABI_H

#include "Builders/ThreadBuilder.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// The heights of the boxes that a box falls into where a range cuts it.
constexpr int64_t kClipRows[] = {8, 1};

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
  /// The copy must be one of the kernel's.
  Value getTensorMap(Value view, ValueRange indices, int64_t boxRows,
                     bool adds = false);
  void prefetchTensorMaps();
  /// A zero that neither LLVM nor ptxas can see.
  Value getHiddenZero();

  LLVM::LLVMFuncOp function;
  attn::LaunchRecipe launch;
  llvm::StringMap<Value> sizes;
  DenseMap<Value, Value> scalars;
  /// In global memory: tiles claimed, blocks retired, then the arrivals at each
  /// record of a join, for each consumer warp.
  Value counters;

private:
  void collectTensorMaps();
  void addParameters();
  void setAttributes();
  void findSharedMemory();

  ThreadBuilder &b;
  attn::KernelOp kernel;
  DenseMap<Value, View> views;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELABI_H
