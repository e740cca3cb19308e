//===- HopperEnums.td - Enums of the hopper dialect --------*- tablegen -*-===//

#ifndef ATTN_DIALECT_HOPPER_IR_HOPPERENUMS_TD
#define ATTN_DIALECT_HOPPER_IR_HOPPERENUMS_TD

include "mlir/IR/EnumAttr.td"

def Hopper_RoleKind : I32EnumAttr<"RoleKind", "what a group of warps does", [
    I32EnumAttrCase<"Planner", 0, "planner">,
    I32EnumAttrCase<"Loader", 1, "loader">,
    I32EnumAttrCase<"Consumer", 2, "consumer">,
    I32EnumAttrCase<"Copier", 3, "copier">,
    I32EnumAttrCase<"ColumnProducer", 4, "column_producer">,
    I32EnumAttrCase<"Partner", 5, "partner">,
    I32EnumAttrCase<"Signaller", 6, "signaller">,
    I32EnumAttrCase<"Follower", 7, "follower">]> {
  let cppNamespace = "::mlir::hopper";
}

#endif // ATTN_DIALECT_HOPPER_IR_HOPPERENUMS_TD
