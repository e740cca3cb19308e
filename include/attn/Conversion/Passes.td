//===- Passes.td - Conversions between dialects ------------*- tablegen -*-===//

include "attn/Dialect/Attn/IR/KernelPass.td"

def AttnToHopperPass : KernelPass<"convert-attn-to-hopper", "Sized", "Async"> {
  let summary = "Puts loads into TMA rings and dots onto the tensor cores";
  let description = [{
    Each stream of loads gets a ring, as deep as the schedule asks. Every dot is
    awaited at once and every slot released after its last use. What TMA cannot
    copy is loaded by the threads, with a remark.
  }];
  let dependentDialects = ["::mlir::hopper::HopperDialect"];
}

def HopperToNVVMPass : Pass<"convert-hopper-to-nvvm", "::mlir::ModuleOp"> {
  let summary = "Lowers a kernel that is split into roles to the code of one thread";
  let description = [{
    Every tile becomes the scalars that a thread holds of it in the wgmma
    accumulator layout. The module also gets the kernel's launch description.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect", "::mlir::NVVM::NVVMDialect",
                           "::mlir::cf::ControlFlowDialect"];
}
