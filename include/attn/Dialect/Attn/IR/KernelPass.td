//===- KernelPass.td - Passes that check a kernel's stage --*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_KERNELPASS_TD
#define ATTN_DIALECT_ATTN_IR_KERNELPASS_TD

include "mlir/Pass/PassBase.td"

class KernelPass<string name, string takes, string gives = takes> : Pass<name> {
  defvar stage = "::mlir::attn::KernelStage::";
  let baseClass = "::mlir::attn::KernelPass<" # stage # takes # ", " # stage # gives # ">";
}

#endif // ATTN_DIALECT_ATTN_IR_KERNELPASS_TD
