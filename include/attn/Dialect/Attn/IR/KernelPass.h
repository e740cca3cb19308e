//===- KernelPass.h - Passes that check a kernel's stage --------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_KERNELPASS_H
#define ATTN_DIALECT_ATTN_IR_KERNELPASS_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "mlir/Pass/Pass.h"

namespace mlir::attn {

/// A pass that takes a kernel at one stage, and leaves it at that or the next.
template <KernelStage Takes, KernelStage Gives>
class KernelPass : public OperationPass<KernelOp> {
protected:
  using OperationPass::OperationPass;

  virtual void runOnKernel(KernelOp kernel) = 0;

private:
  void runOnOperation() final {
    KernelOp kernel = getOperation();
    if (failed(kernel.expectStage(Takes, getArgument())))
      return signalPassFailure();
    runOnKernel(kernel);
    kernel.setStage(Gives);
  }
};

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_IR_KERNELPASS_H
