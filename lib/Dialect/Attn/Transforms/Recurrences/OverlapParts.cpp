//===- OverlapParts.cpp - Runs two loops in order side by side ------------===//
//
//   record_carry, backward_ahead,     =>     backward_ahead, record_carry,
//   backward_carry                           backward_carry {beside}
//
// A part that carries a state has few parallel iterations, and may leave most
// SMs idle. If two such parts need nothing of each other, they become
// neighbours, and the second does not wait for the first.
//
//===----------------------------------------------------------------------===//

#include "Parts.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"

using namespace mlir;
using namespace mlir::attn;

/// The first part takes all inputs of its kernel, even those that it ignores.
static void forgetOutputs(KernelOp kernel, KernelOp writer) {
  for (Value output :
       writer.getBody()->getArguments().drop_front(writer.getInputCount()))
    if (BlockArgument idle =
            kernel.findArgument(writer.getArgumentName(output));
        idle && !kernel.isOutput(idle))
      kernel.eraseArgument(idle);
}

void attn::overlapParts(ProgramOp program, ArrayRef<KernelOp> carriers) {
  auto carries = [&](KernelOp kernel) {
    return llvm::is_contained(carriers, kernel);
  };
  SmallVector<KernelOp> kernels =
      getKernels(program->getParentOfType<ModuleOp>());
  for (size_t i = kernels.size(); i > program.getReplays(); --i) {
    auto *at = &kernels[i - 1];
    auto *next = std::find_if(at + 1, kernels.end(), [&](KernelOp other) {
      return carries(other) || !areIndependent(*at, other);
    });
    if (!carries(*at) || next == kernels.end() || !carries(*next))
      continue;
    for (KernelOp passed : llvm::make_range(at + 1, next))
      forgetOutputs(passed, *at);
    (*at)->moveBefore(*next);
    std::rotate(at, at + 1, next);
  }

  SmallVector<Attribute> order;
  SmallVector<KernelOp> waiting;
  for (KernelOp kernel : kernels) {
    order.push_back(FlatSymbolRefAttr::get(kernel));
    if (!carries(kernel))
      waiting.clear();
    else if (llvm::any_of(waiting, [&](KernelOp earlier) {
               return areIndependent(earlier, kernel);
             }))
      kernel.setBeside(true);
    else
      waiting.push_back(kernel);
  }
  program.setKernelsAttr(ArrayAttr::get(program.getContext(), order));
}
