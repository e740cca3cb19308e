//===- AttnEnums.td - Enums of the attn dialect ------------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_ATTNENUMS_TD
#define ATTN_DIALECT_ATTN_IR_ATTNENUMS_TD

include "mlir/IR/EnumAttr.td"

def Attn_Combiner : I32EnumAttr<"Combiner", "how two elements combine", [
    I32EnumAttrCase<"Sum", 0, "sum">,
    I32EnumAttrCase<"Product", 1, "product">,
    I32EnumAttrCase<"Max", 2, "max">,
    I32EnumAttrCase<"Min", 3, "min">]> {
  let cppNamespace = "::mlir::attn";
}

def Attn_OpenSize : I32EnumAttr<"OpenSize", "the schedule option that sizes a range", [
    I32EnumAttrCase<"Rows", 0, "rows">,
    I32EnumAttrCase<"Width", 1, "width">,
    I32EnumAttrCase<"Block", 2, "block">]> {
  let cppNamespace = "::mlir::attn";
}

def Attn_KernelStage : I32EnumAttr<"KernelStage", "how far a kernel is compiled", [
    I32EnumAttrCase<"Open", 0, "open">,
    I32EnumAttrCase<"Sized", 1, "sized">,
    I32EnumAttrCase<"Async", 2, "async">,
    I32EnumAttrCase<"Roles", 3, "roles">]> {
  let cppNamespace = "::mlir::attn";
}

#endif // ATTN_DIALECT_ATTN_IR_ATTNENUMS_TD
