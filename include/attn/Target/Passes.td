//===- Passes.td - The passes that run other passes --------*- tablegen -*-===//

include "attn/Dialect/Attn/IR/KernelPass.td"

def ChooseSchedulePass : KernelPass<"attn-choose-schedule", "Open"> {
  let summary = "Gives a kernel that has no schedule the first that fits";
  let dependentDialects = ["::mlir::hopper::HopperDialect"];
}

def PipelinePass : Pass<"attn-pipeline", "::mlir::ModuleOp"> {
  let summary = "Lowers a kernel or a program all the way to NVVM";
  let description = [{
    Like `attn-translate`, it takes IR at any stage and runs the passes that are left. It does not
    run ptxas, so it neither reports spills nor tries another schedule because of them.
  }];
  let dependentDialects = ["::mlir::hopper::HopperDialect", "::mlir::LLVM::LLVMDialect",
                           "::mlir::NVVM::NVVMDialect", "::mlir::cf::ControlFlowDialect"];
}
