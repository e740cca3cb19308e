//===- AttnEnums.td - Enums of the attn dialect ------------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_ATTNENUMS_TD
#define ATTN_DIALECT_ATTN_IR_ATTNENUMS_TD

include "mlir/IR/EnumAttr.td"

class Attn_Enum<string name, string summary, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, summary, cases> {
  let cppNamespace = "::mlir::attn";
}

def Attn_Combiner : Attn_Enum<"Combiner", "how two elements combine", [
    I32EnumAttrCase<"Sum", 0, "sum">,
    I32EnumAttrCase<"Product", 1, "product">,
    I32EnumAttrCase<"Max", 2, "max">,
    I32EnumAttrCase<"Min", 3, "min">]>;

def Attn_OpenSize : Attn_Enum<"OpenSize", "the schedule option that sizes a range", [
    I32EnumAttrCase<"Rows", 0, "rows">,
    I32EnumAttrCase<"Width", 1, "width">,
    I32EnumAttrCase<"Block", 2, "block">]>;

def Attn_KernelStage : Attn_Enum<"KernelStage", "how far a kernel is compiled", [
    I32EnumAttrCase<"Open", 0, "open">,
    I32EnumAttrCase<"Sized", 1, "sized">,
    I32EnumAttrCase<"Async", 2, "async">,
    I32EnumAttrCase<"Roles", 3, "roles">]>;

def Attn_HeldKind : Attn_Enum<"HeldKind", "what each consumer holds of a tile's columns", [
    I32EnumAttrCase<"Whole", 0, "whole">,
    I32EnumAttrCase<"ByColumns", 1, "by_columns">]>;

#endif // ATTN_DIALECT_ATTN_IR_ATTNENUMS_TD
