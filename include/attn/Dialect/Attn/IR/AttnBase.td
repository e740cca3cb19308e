//===- AttnBase.td - The attn dialect and its types --------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_ATTNBASE_TD
#define ATTN_DIALECT_ATTN_IR_ATTNBASE_TD

include "attn/Dialect/Attn/IR/AttnEnums.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/ControlFlowInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::mlir::attn";
  let summary = "Sequential programs over tiles";
  let description = [{
    The mathematics of a kernel, with no threads, shared memory or barriers.
    Tiles are builtin tensors of rank 2. Elementwise work and control flow come
    from `arith`, `math` and `scf`. Signed integers are `i64`, unsigned ones are
    `i32`, and loops count in `i32`. Integers wrap.

    A kernel starts in the *open* form, with `attn.forall` and `attn.for`. There a
    tile's type names the ranges that its sides run over, positions outside them
    do not exist, and a size may be a placeholder. `attn-size-tiles` closes it.

    The dialect puts six attributes on other dialects' ops:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `attn.chip` | A module | The chip to compile for. The default is `sm_90a`. |
    | `attn.guard` | `arith.cmpf` | It compares a running maximum with -inf. While the maximum is -inf, the sums that it scales are 0. |
    | `attn.program` | A module | The IR that goes into the cubin, for the interpreter. |
    | `attn.rounded` | `arith.mulf` | The product is rounded before it is added, so it never joins an FMA. |
    | `attn.target` | A module | The compute capability to assemble for, such as 100, if that is not the chip's own. |
    | `attn.unrounded` | `arith.truncf` | A gradient uses the softmax weights from before this cast to 8 bits. |
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let discardableAttrs = (ins "::mlir::StringAttr":$chip, "::mlir::StringAttr":$program,
                              "::mlir::UnitAttr":$guard, "::mlir::UnitAttr":$rounded,
                              "::mlir::UnitAttr":$unrounded, "::mlir::IntegerAttr":$target);
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect",
                           "::mlir::scf::SCFDialect"];
}

class Attn_Type<string name, string typeMnemonic> : TypeDef<Attn_Dialect, name> {
  let mnemonic = typeMnemonic;
}

class Attn_Attr<string name, string attrMnemonic> : AttrDef<Attn_Dialect, name> {
  let mnemonic = attrMnemonic;
}

def Attn_Axes : Attn_Attr<"Axes", "axes"> {
  let summary = "the ranges that a tile's rows and columns run over";
  let description = [{
    A tile's encoding in the open form, as in `tensor<128x64xf32, #attn.axes<rows, _>>`.
    A name stands for the nearest range of that name. `_` is a side of fixed size.
  }];
  let parameters = (ins OptionalParameter<"::mlir::StringAttr">:$rows,
                        OptionalParameter<"::mlir::StringAttr">:$cols);
  let assemblyFormat = "`<` custom<Axis>($rows) `,` custom<Axis>($cols) `>`";
}

def Attn_Held : Attn_Attr<"Held", "held"> {
  let summary = "which consumers hold which part of a tile";
  let description = [{
    A tile's encoding once dots are on the tensor cores. With none, each consumer holds
    64 rows in turn. With `#attn.held<by_columns>` each holds all rows and an equal share of
    the columns, and with `#attn.held<whole>` each holds everything.
  }];
  let parameters = (ins EnumParameter<Attn_HeldKind>:$kind);
  let builders = [AttrBuilder<(ins "bool":$isByColumns), [{ return $_get($_ctxt, HeldKind(isByColumns)); }]>];
  let assemblyFormat = "`<` $kind `>`";
}

def Attn_Schedule : Attn_Attr<"Schedule", "schedule"> {
  let summary = "how a kernel maps to the GPU";
  let description = [{
    As in `#attn.schedule<consumers=2,block=64>`. An option that is left out has its plain value.
  }];
  let parameters = (ins "::mlir::attn::Schedule":$value);
  let hasCustomAssemblyFormat = 1;
}

def Attn_StoredElement : AnyTypeOf<[F8E4M3FN, F8E5M2, F16, BF16, F32, I1, SI8, UI8, SI32, UI32, SI64],
    "a view holds f8E4M3FN, f8E5M2, f16, bf16, f32, i1, si8, ui8, si32, ui32 or si64">;

def Attn_View : Attn_Type<"View", "view"> {
  let summary = "a strided tensor in global memory";
  let description = [{
    Each extent is a number or the name of a run-time size, as in
    `!attn.view<f16[B, H, N, 128]>`. The last axis is dense. Integer elements
    are `i1`, `ui32`, which loads as `i32`, and `si8`, `ui8`, `si32` and `si64`, which load as `i64`.
  }];
  let parameters = (ins Attn_StoredElement:$elementType,
                        ArrayRefParameter<"::mlir::Attribute">:$extents);
  let assemblyFormat = "`<` $elementType `` `[` custom<Extents>($extents) `]` `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    unsigned getRank() const { return getExtents().size(); }
    /// The type of an element once it is loaded.
    Type getValueType() const;
    unsigned getElementBytes() const;
    std::optional<int64_t> getStaticExtent(unsigned axis) const;
  }];
}

def Attn_Range : Attn_Type<"Range", "range"> {
  let summary = "consecutive positions along one axis";
  let description = [{ In the open form it has a name, as in `!attn.range<128, rows>`, unless all of them exist. }];
  let parameters = (ins "int64_t":$size, OptionalParameter<"::mlir::StringAttr">:$axis);
  let builders = [TypeBuilder<(ins "int64_t":$size), [{ return $_get($_ctxt, size, StringAttr()); }]>];
  let assemblyFormat = "`<` $size (`,` custom<Axis>($axis)^)? `>`";
  let genVerifyDecl = 1;
}

def Attn_NamedRange : ConfinedType<Attn_Range, [CPred<"cast<RangeType>($_self).getAxis()">], "named range">;

def Attn_Domain : Attn_Type<"Domain", "domain"> {
  let summary = "what a loop runs over: numbers (`i64`) or ranges";
  let parameters = (ins AnyTypeOf<[I64, Attn_NamedRange]>:$item);
  let assemblyFormat = "`<` $item `>`";
}

def Attn_Softmax : Attn_Type<"Softmax", "softmax"> {
  let summary = "the running state of an online softmax";
  let description = [{
    Opaque, so that a lowering may choose the reference that it subtracts.
    The encoding is that of a column with its rows.
  }];
  let parameters = (ins "int64_t":$rows, OptionalParameter<"::mlir::Attribute">:$encoding);
  let assemblyFormat = "`<` $rows (`,` $encoding^)? `>`";
  let extraClassDeclaration = [{
    static SoftmaxType getFor(Type tile);
    RankedTensorType getColumn() const;
  }];
}

class Attn_TileOf<list<Type> elements> : Type<
    And<[2DTensorOf<elements>.predicate, HasStaticShapePred]>,
    "tile of " # AnyTypeOf<elements>.summary, "::mlir::RankedTensorType">;

def Attn_Scalar : AnyTypeOf<[I1, I8, I32, I64, F8E4M3FN, F8E5M2, F16, BF16, F32]>;
def Attn_Tile : Attn_TileOf<[I1, I8, I32, I64, F8E4M3FN, F8E5M2, F16, BF16, F32]>;
def Attn_F32Tile : Attn_TileOf<[F32]>;

def Attn_NarrowTile : Attn_TileOf<[F8E4M3FN, F8E5M2, F16, BF16]>;
def Attn_FloatTile : Attn_TileOf<[F8E4M3FN, F8E5M2, F16, BF16, F32]>;
def Attn_IndexTile : Attn_TileOf<[I64]>;
def Attn_Mask : Attn_TileOf<[I1]>;
def Attn_Value : AnyTypeOf<[Attn_Scalar, Attn_Tile], "scalar or tile">;
def Attn_Index : AnyTypeOf<[I64, Attn_Range], "i64 or range">;
def Attn_ReadIndex : AnyTypeOf<[I64, Attn_Range, Attn_IndexTile], "i64, range or column of i64">;

class Attn_Op<string mnemonic, list<Trait> traits = []>
    : Op<Attn_Dialect, mnemonic, traits>;

#endif // ATTN_DIALECT_ATTN_IR_ATTNBASE_TD
