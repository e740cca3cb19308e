//===- OpenOps.td - Loops whose tile sizes are open --------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_OPENOPS_TD
#define ATTN_DIALECT_ATTN_IR_OPENOPS_TD

include "attn/Dialect/Attn/IR/AttnBase.td"

def Attn_DomainOp : Attn_Op<"domain", [Pure]> {
  let summary = "The numbers from `start` up to `stop`, one by one or cut into ranges";
  let description = [{
    With `open`, the size in the type is a placeholder for the schedule's. With
    `aligned`, the cuts fall on multiples of the size. The schedule must pick a size that
    `divides` that number.

    The other flags are facts that the compiler has found. A domain is `observed` if the program's
    results depend on where it is cut. It is `divisible` if only the ends of its ranges are read, so
    that a gradient may cut them further. Its ranges are `disjoint` if they differ between the
    iterations around it. It has no more numbers than its `longest`, which is an extent. If
    its bounds are loaded, `within` is the extent of the axis that its items index.

    ```mlir
    %keys = attn.domain %zero to %n reversed open block : <!attn.range<128, cols>>
    ```
  }];
  let arguments = (ins I64:$start, I64:$stop, UnitAttr:$reversed, UnitAttr:$aligned,
                       OptionalAttr<Attn_OpenSize>:$open, OptionalAttr<I64Attr>:$divides,
                       UnitAttr:$observed, UnitAttr:$divisible, UnitAttr:$disjoint,
                       OptionalAttr<AnyAttr>:$longest, OptionalAttr<AnyAttr>:$within);
  let builders = [OpBuilder<(ins "Type":$type, "Value":$start, "Value":$stop, "bool":$reversed,
                                 "bool":$aligned, "OpenSizeAttr":$open), [{
    build($_builder, $_state, type, start, stop, reversed, aligned, open, nullptr, false, false, false, nullptr,
          nullptr);
  }]>];
  let results = (outs Attn_Domain:$result);
  let assemblyFormat = [{
    $start `to` $stop oilist(`reversed` $reversed | `aligned` $aligned | `open` $open)
    attr-dict `:` type($result)
  }];
  let extraClassDeclaration = [{
    /// Null for numbers.
    RangeType getRangeType() { return dyn_cast<RangeType>(getType().getItem()); }
  }];
}

def Attn_ForallOp : Attn_Op<"forall", [
    RecursiveMemoryEffects, SingleBlock, ParentOneOf<["KernelOp", "ForallOp"]>]> {
  let summary = "Independent iterations over domains, in any order";
  let description = [{
    Neighbouring iterations differ in the last domain, whose last items start first.

    ```mlir
    attn.forall %heads, %queries : !attn.domain<i64>, !attn.domain<!attn.range<128, rows>> {
    ^bb0(%h: i64, %rows: !attn.range<128, rows>):
      attn.yield
    }
    ```
  }];
  let arguments = (ins Variadic<Attn_Domain>:$domains);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$domains attr-dict `:` type($domains) $region";
  let hasVerifier = 1;
}

def Attn_ForOp : Attn_Op<"for", [
    RecursiveMemoryEffects, SingleBlock, AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<RegionBranchOpInterface, ["getEntrySuccessorOperands"]>]> {
  let summary = "Iterations over domains in order, the last one fastest";
  let description = [{
    The body takes an item of each domain, then the carried values. `split` lets the loop be
    spread over the GPU, in parts of so many positions, or for 0 of any size. A gradient has a
    loop that `replays` the blocks before the current one, if it has no tape of the carried values.

    ```mlir
    %sum = attn.for %keys : !attn.domain<!attn.range<128, cols>> carrying(%none : f32) -> f32 {
    ^bb0(%cols: !attn.range<128, cols>, %so_far: f32):
      attn.yield %so_far : f32
    }
    ```
  }];
  let arguments = (ins Variadic<Attn_Domain>:$domains, Variadic<AnyType>:$inits,
                       OptionalAttr<I32Attr>:$split, UnitAttr:$replays);
  let results = (outs Variadic<AnyType>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $domains (`split` $split^)? attr-dict `:` type($domains)
    (`carrying` `(` $inits^ `:` type($inits) `)`)? (`->` type($results)^)? $region
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    Block::BlockArgListType getItems() { return getBody()->getArguments().take_front(getDomains().size()); }
    Block::BlockArgListType getCarried() { return getBody()->getArguments().drop_front(getDomains().size()); }
    OperandRange getYielded() { return getBody()->getTerminator()->getOperands(); }
  }];
}

// It has no side effect, but must stay while a type names it.
def Attn_SpanOp : Attn_Op<"span"> {
  let summary = "One named range, from `start` and below `stop`";
  let description = [{
    ```mlir
    %cols = attn.span %first to %n : <64, cols>
    ```
  }];
  let arguments = (ins I64:$start, I64:$stop);
  let results = (outs Attn_Range:$result);
  let assemblyFormat = "$start `to` $stop attr-dict `:` type($result)";
}

def Attn_ShiftOp : Attn_Op<"shift", [Pure, AllTypesMatch<["range", "result"]>]> {
  let summary = "A range moved along its axis, with its bounds";
  let description = [{
    ```mlir
    %later = attn.shift %rows by %five : <128, rows>
    ```
  }];
  let arguments = (ins Attn_Range:$range, I64:$distance);
  let results = (outs Attn_Range:$result);
  let assemblyFormat = "$range `by` $distance attr-dict `:` type($result)";
}

def Attn_EndsOp : Attn_Op<"ends", [Pure]> {
  let summary = "The first position of a range that exists, and the one after the last";
  let description = [{
    ```mlir
    %start, %stop = attn.ends %rows : <128, rows>
    ```
  }];
  let arguments = (ins Attn_Range:$range);
  let results = (outs I64:$start, I64:$stop);
  let assemblyFormat = "$range attr-dict `:` type($range)";
}

def Attn_AnywhereOp : Attn_Op<"anywhere", [Pure]> {
  let summary = "True if the mask holds anywhere in any iteration, and perhaps also if it does not";
  let description = [{
    It picks between two ways to one result, of which the first is always right. A derivation
    answers it in an earlier kernel where that pays. Otherwise it is just true.
    ```mlir
    %is_large = attn.anywhere %mask : tensor<64x1xi1>
    ```
  }];
  let arguments = (ins Attn_Mask:$mask);
  let results = (outs I1:$result);
  let assemblyFormat = "$mask attr-dict `:` type($mask)";
}

def Attn_DetachOp : Attn_Op<"detach", [
    Pure, AllTypesMatch<["value", "result"]>,
    OptionalTypesMatchWith<"the stand-in has the result's type", "result", "stand_in", "$_self">]> {
  let summary = "Gives `value`, but passes a gradient to `stand_in`, or to nothing";
  let description = [{
    ```mlir
    %reference = attn.detach %peak : tensor<64x1xf32>
    %rounded = attn.detach %floor like %x : tensor<64x1xf32>
    ```
  }];
  let arguments = (ins Attn_Value:$value, Optional<Attn_Value>:$stand_in);
  let results = (outs Attn_Value:$result);
  let assemblyFormat = "$value (`like` $stand_in^)? attr-dict `:` type($result)";
}

#endif // ATTN_DIALECT_ATTN_IR_OPENOPS_TD
