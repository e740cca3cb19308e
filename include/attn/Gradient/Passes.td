//===- Passes.td - The pass that derives gradients ---------*- tablegen -*-===//

#ifndef ATTN_GRADIENT_PASSES_TD
#define ATTN_GRADIENT_PASSES_TD

include "mlir/Pass/PassBase.td"

def DerivePass : Pass<"attn-derive", "::mlir::ModuleOp"> {
  let summary = "Replaces an open kernel by the program that computes its gradients";
  let description = [{
    The program takes the kernel's inputs and `d_y` for each output `y`, and gives `d_x` for
    each input `x`. Its first kernel is the forward pass, which saves what the others need.

    With `step`, it runs only that step of the derivation, on a kernel that is written as the step
    before would leave it. The gradient of `x` is then the argument `d_x`, if there is one.
  }];
  let options = [
    ListOption<"inputs", "inputs", "std::string", "The inputs to differentiate (default: all floats)">,
    ListOption<"outputs", "outputs", "std::string", "The outputs that have gradients (default: all floats)">,
    Option<"isDeterministic", "deterministic", "bool", "false", "Give every sum a fixed order">,
    Option<"mergesLoops", "merge-loops", "bool", "true", "Compute all gradients in one loop where possible">,
    Option<"workspaceBytes", "workspace-bytes", "int64_t", "GradientOptions().workspaceBytes",
           "The most memory that kept tiles may take">,
    Option<"step", "step", "std::string", "", "Run one step alone, such as `reverse`">];
}

#endif // ATTN_GRADIENT_PASSES_TD
