//===- AttnOps.td - Operations of the attn dialect ---------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_ATTNOPS_TD
#define ATTN_DIALECT_ATTN_IR_ATTNOPS_TD

include "attn/Dialect/Attn/IR/AttnBase.td"

def Attn_Combiner : I32EnumAttr<"Combiner", "how two elements combine", [
    I32EnumAttrCase<"Sum", 0, "sum">,
    I32EnumAttrCase<"Product", 1, "product">,
    I32EnumAttrCase<"Max", 2, "max">,
    I32EnumAttrCase<"Min", 3, "min">]> {
  let cppNamespace = "::mlir::attn";
}

class Attn_Op<string mnemonic, list<Trait> traits = []>
    : Op<Attn_Dialect, mnemonic, traits>;

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

def Attn_KernelOp : Attn_Op<"kernel", [
    IsolatedFromAbove, Symbol, SingleBlockImplicitTerminator<"YieldOp">,
    HasParent<"::mlir::ModuleOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "A program with named inputs and outputs";
  let description = [{
    Callers pass arguments by the names they have here. `schedule` holds the
    options that later passes read. An `i32` argument is signed, unless
    `unsigned_names` lists it.

    ```mlir
    attn.kernel @scale(%x: !attn.view<f32[N]>, %by: f32) -> (%y: !attn.view<f32[N]>) {
      ...
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrArrayAttr:$names,
                       I32Attr:$input_count, OptionalAttr<StrAttr>:$schedule,
                       OptionalAttr<StrArrayAttr>:$unsigned_names);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    StringRef getArgumentName(Value argument);
    bool isOutput(Value argument);
    /// The names of the run-time sizes, in order of first appearance.
    SmallVector<StringRef> getSizeNames();
  }];
}

def Attn_YieldOp : Attn_Op<"yield", [Pure, Terminator]> {
  let summary = "Ends a region";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
  let builders = [OpBuilder<(ins), [{}]>];
}

def Attn_SizeOp : Attn_Op<"size", [Pure]> {
  let summary = "The value of a run-time size, from 0 to 2^31 - 1";
  let arguments = (ins StrAttr:$size_name);
  let results = (outs I64:$result);
  let assemblyFormat = "$size_name attr-dict";
  let hasVerifier = 1;
}

def Attn_AssertOp : Attn_Op<"assert", [HasParent<"KernelOp">]> {
  let summary = "A condition on sizes and scalars, checked before launch";
  let arguments = (ins I1:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict";
}

def Attn_DefineOp : Attn_Op<"define", [HasParent<"KernelOp">]> {
  let summary = "Gives a scalar argument its default, or derives a size";
  let description = [{
    The value is computed before launch from sizes and scalars. A scalar takes
    it when the caller passes none. A size must equal it.
  }];
  let arguments = (ins StrAttr:$target, AnyTypeOf<[I1, I32, I64, F32]>:$value);
  let assemblyFormat = "$target `=` $value attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def Attn_ParallelOp : Attn_Op<"parallel", [
    RecursiveMemoryEffects, SingleBlockImplicitTerminator<"YieldOp">,
    ParentOneOf<["KernelOp", "ParallelOp"]>]> {
  let summary = "Independent iterations, in any order";
  let description = [{
    Runs the body once for each combination of indices below the counts.
    Neighbouring iterations differ in the last index, whose high values start first.

    ```mlir
    attn.parallel %h, %i in %heads, %tiles { ... }
    ```
  }];
  let arguments = (ins Variadic<I32>:$counts);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

def Attn_PrintOp : Attn_Op<"print"> {
  let summary = "Prints a value in the interpreter";
  let arguments = (ins StrAttr:$label, Attn_Value:$value);
  let assemblyFormat = "$label `,` $value attr-dict `:` type($value)";
}

//===----------------------------------------------------------------------===//
// Ranges and memory
//===----------------------------------------------------------------------===//

def Attn_RangeOp : Attn_Op<"range", [Pure]> {
  let summary = "The positions of one tile along an axis";
  let description = [{
    Covers `size` positions from `first`. Only those below `stop`, and not
    below `start`, exist.

    ```mlir
    %cols = attn.range %first to %n : <128>
    ```
  }];
  let arguments = (ins I64:$first, I64:$stop, Optional<I64>:$start);
  let results = (outs Attn_Range:$result);
  let assemblyFormat = "$first (`from` $start^)? `to` $stop attr-dict `:` type($result)";
  let extraClassDeclaration = [{
    int64_t getSize() { return getType().getSize(); }
  }];
}

class Attn_RangeVectorOp<string mnemonic, Type type> : Attn_Op<mnemonic, [Pure]> {
  let arguments = (ins Attn_Range:$range);
  let results = (outs type:$result);
  let assemblyFormat = "$range attr-dict `:` type($range) `->` type($result)";
  let hasVerifier = 1;
}

def Attn_IotaOp : Attn_RangeVectorOp<"iota", Attn_IndexTile> {
  let summary = "A range's positions, as a column or a row";
}

def Attn_ExistsOp : Attn_RangeVectorOp<"exists", Attn_Mask> {
  let summary = "Which of a range's positions exist, as a column or a row";
}

def Attn_LoadOp : Attn_Op<"load", [Pure]> {
  let summary = "Reads a scalar, a vector or a tile from an input";
  let description = [{
    Each range among the indices gives one axis of the result. An index outside
    the view reads zero. A position that does not exist holds any value, unless
    `zero_rows` or `zero_cols` asks for zero, as a dot over that axis must.
    Copies of one load have the same `stream`, and so share a ring of buffers.
    8-bit floats may be loaded as 16-bit ones.

    With `page_table`, which names an input of `si32`, the view holds pages of
    `page_size` rows. The first index then picks a row of that table, and the
    last but one counts rows along the pages that it lists.

    ```mlir
    %t = attn.load %k[%h, %cols, %all] : <f16[H, N, 64]>[i64, !attn.range<128>, !attn.range<64>] -> tensor<128x64xf16>
    ```
  }];
  let arguments = (ins Attn_View:$view, Variadic<Attn_Index>:$indices,
                       UnitAttr:$zero_rows, UnitAttr:$zero_cols,
                       OptionalAttr<I32Attr>:$stream,
                       OptionalAttr<StrAttr>:$page_table, OptionalAttr<I64Attr>:$page_size);
  let results = (outs Attn_Value:$result);
  let builders = [OpBuilder<(ins "Type":$type, "Value":$view, "ValueRange":$indices), [{
    build($_builder, $_state, type, view, indices, false, false, nullptr, nullptr, nullptr);
  }]>];
  let assemblyFormat = [{
    $view `[` $indices `]` attr-dict `:` type($view) `` `[` type($indices) `]` `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_GatherOp : Attn_Op<"gather", [Pure]> {
  let summary = "Reads one element for each element of the index tiles";
  let description = [{ An index outside the view reads zero. }];
  let arguments = (ins Attn_View:$view, Variadic<Attn_IndexTile>:$indices);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = [{
    $view `[` $indices `]` attr-dict `:` type($view) `` `[` type($indices) `]` `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_StoreOp : Attn_Op<"store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes the positions that exist and lie inside an output";
  let arguments = (ins Attn_Value:$value, Attn_View:$view, Variadic<Attn_Index>:$indices);
  let assemblyFormat = [{
    $value `,` $view `[` $indices `]` attr-dict `:` type($value) `,` type($view) `` `[` type($indices) `]`
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

class Attn_DivisionOp<string mnemonic>
    : Attn_Op<mnemonic, [Pure, Elementwise, AllTypesMatch<["lhs", "rhs", "result"]>]> {
  let arguments = (ins AnyTypeOf<[I64, Attn_IndexTile]>:$lhs,
                       AnyTypeOf<[I64, Attn_IndexTile]>:$rhs);
  let results = (outs AnyTypeOf<[I64, Attn_IndexTile]>:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
}

def Attn_DivOp : Attn_DivisionOp<"div"> {
  let summary = "The quotient rounded down, or 0 for a divisor of 0";
}

def Attn_ModOp : Attn_DivisionOp<"mod"> {
  let summary = "The remainder with the divisor's sign, or 0 for a divisor of 0";
}

def Attn_BroadcastOp : Attn_Op<"broadcast", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Repeats a scalar, or a tile's axes of size 1";
  let arguments = (ins Attn_Value:$source);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Attn_TransposeOp : Attn_Op<"transpose", [Pure,
    TypesMatchWith<"the result has the source's axes swapped", "source", "result",
                   "::mlir::attn::getTransposedType($_self)">]> {
  let summary = "Swaps rows and columns";
  let arguments = (ins Attn_Tile:$source);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
  let hasFolder = 1;
}

def Attn_SliceOp : Attn_Op<"slice", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Consecutive columns of a tile, from `offset`";
  let arguments = (ins Attn_Tile:$source, I64Attr:$offset);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$source `[` $offset `]` attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Attn_ConcatOp : Attn_Op<"concat", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Two tiles side by side";
  let arguments = (ins Attn_Tile:$left, Attn_Tile:$right);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$left `,` $right attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Attn_ReduceOp : Attn_Op<"reduce", [Pure]> {
  let summary = "Combines the elements of each row into a column";
  let description = [{
    `max` and `min` propagate NaN. To reduce columns, transpose first.
  }];
  let arguments = (ins Attn_Combiner:$combiner, Attn_F32Tile:$source);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$combiner $source attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Attn_ScanOp : Attn_Op<"scan", [Pure, AllTypesMatch<["source", "result"]>]> {
  let summary = "Combines each element with all before it in its row, or all after it";
  let arguments = (ins Attn_Combiner:$combiner, Attn_F32Tile:$source, UnitAttr:$reverse);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$combiner $source (`reverse` $reverse^)? attr-dict `:` type($result)";
}

def Attn_DotOp : Attn_Op<"dot", [Pure,
    OptionalTypesMatchWith<"the accumulator has the result's type", "result", "acc", "$_self">]> {
  let summary = "A matrix product in f32: `lhs @ rhs + acc`";
  let description = [{
    ```mlir
    %s = attn.dot %q, %kt : tensor<128x64xf16>, tensor<64x128xf16> -> tensor<128x128xf32>
    ```
  }];
  let arguments = (ins Attn_NarrowTile:$lhs, Attn_NarrowTile:$rhs, Optional<Attn_F32Tile>:$acc);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs (`plus` $acc^)? attr-dict `:` type($lhs) `,` type($rhs) `->` type($result)
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Online softmax
//===----------------------------------------------------------------------===//

def Attn_SoftmaxInitOp : Attn_Op<"softmax.init", [Pure]> {
  let summary = "A softmax that has seen no scores";
  let results = (outs Attn_Softmax:$state);
  let assemblyFormat = "attr-dict `:` type($state)";
}

def Attn_SoftmaxStepOp : Attn_Op<"softmax.step", [
    Pure, AttrSizedOperandSegments, AllTypesMatch<["state", "next"]>,
    TypesMatchWith<"the factor is a column of f32", "scores", "factor",
                   "::mlir::attn::getColumnType($_self)">,
    OptionalTypesMatchWith<"the mask has the shape of the scores", "scores", "mask",
                           "::mlir::attn::getMaskType($_self)">]> {
  let summary = "Takes in one block of scores";
  let description = [{
    With `x = mask ? scores * scale : -inf`, the weights are `exp(x - r)` for a
    per-row reference `r` chosen so that they fit their type. `factor` is
    `exp(old r - r)`. Weights of type f32 are at most 1, and those of
    type e4m3 reach 256, so that small ones do not vanish.

    ```mlir
    %next, %w, %f = attn.softmax.step %state, %s scale %c mask %m
        : <128>, tensor<128x64xf32> -> tensor<128x64xf16>
    ```
  }];
  let arguments = (ins Attn_Softmax:$state, Attn_F32Tile:$scores,
                       Optional<F32>:$scale, Optional<Attn_Mask>:$mask);
  let results = (outs Attn_Softmax:$next, Attn_FloatTile:$weights, Attn_F32Tile:$factor);
  let assemblyFormat = [{
    $state `,` $scores (`scale` $scale^)? (`mask` $mask^)? attr-dict `:`
    type($state) `,` type($scores) `->` type($weights)
  }];
  let hasVerifier = 1;
  let hasCanonicalizeMethod = 1;
  let extraClassDeclaration = [{
    /// Whether the weights' type has room for scores far above the reference.
    bool hasHeadroom() {
      return !isa<Float32Type, Float8E4M3FNType>(getWeights().getType().getElementType());
    }
  }];
}

def Attn_SoftmaxRescaleOp : Attn_Op<"softmax.rescale", [
    Pure, AllTypesMatch<["source", "result"]>,
    TypesMatchWith<"the factor is a column of f32", "result", "factor",
                   "::mlir::attn::getColumnType($_self)">]> {
  let summary = "Multiplies an accumulator by a step's factor, which is mostly 1";
  let arguments = (ins Attn_F32Tile:$source, Attn_F32Tile:$factor);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$source `,` $factor attr-dict `:` type($result)";
  let hasFolder = 1;
}

def Attn_SoftmaxNormalizeOp : Attn_Op<"softmax.normalize", [
    Pure, AllTypesMatch<["source", "result"]>]> {
  let summary = "Divides each row by its sum of weights; an empty row gives 0";
  let arguments = (ins Attn_Softmax:$state, Attn_F32Tile:$source);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$state `,` $source attr-dict `:` type($state) `,` type($result)";
  let hasVerifier = 1;
}

def Attn_SoftmaxLseOp : Attn_Op<"softmax.lse", [Pure]> {
  let summary = "Each row's log-sum-exp; an empty row gives -inf";
  let arguments = (ins Attn_Softmax:$state);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$state attr-dict `:` type($state) `->` type($result)";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Planning: what passes make of loops
//===----------------------------------------------------------------------===//

def Attn_PlanOp : Attn_Op<"plan", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "Scalars that steer the kernel, computed once for all its threads";
  let description = [{
    In a sequential program this just runs its body. On the GPU one warp runs
    it, ahead of the others, and mails them the results.
  }];
  let results = (outs Variadic<I32>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$region attr-dict `:` type($results)";
  let hasVerifier = 1;
}

def Attn_ClaimOp : Attn_Op<"claim"> {
  let summary = "The number of a parallel iteration that nobody has taken";
  let description = [{
    Numbers count up from 0. A thread block's `first` claim is its own index.
    Every block must claim until it gets a number past the end, then `attn.retire`.
  }];
  let arguments = (ins UnitAttr:$first);
  let results = (outs I32:$result);
  let assemblyFormat = "(`first` $first^)? attr-dict";
}

def Attn_RetireOp : Attn_Op<"retire"> {
  let summary = "Makes no more claims; the last block to retire resets the count";
  let assemblyFormat = "attr-dict";
}

def Attn_SweepOp : Attn_Op<"sweep", [
    RecursiveMemoryEffects, SingleBlock, AttrSizedOperandSegments]> {
  let summary = "A loop over blocks that may skip the empty ones";
  let description = [{
    Visits the blocks from `begin` up to `count`. `classify` takes the first and
    last of a span of blocks and yields two flags: some block may be visible, and
    all are surely unmasked. The body takes a block, whether it is unmasked, and
    the carried values. It must change nothing for a block that is not visible.
    `run`, if present, is the result of `attn.find_run` for the run that holds `begin`.
  }];
  let arguments = (ins I32:$begin, I32:$count, Variadic<I32>:$run, Variadic<AnyType>:$inits);
  let results = (outs Variadic<AnyType>:$results);
  let regions = (region SizedRegion<1>:$classify, SizedRegion<1>:$body);
  let assemblyFormat = [{
    $begin `to` $count (`run` `(` $run^ `)`)? (`carrying` `(` $inits^ `:` type($inits) `)`)?
    (`->` type($results)^)? `classify` $classify `do` $body attr-dict
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    Value getBlockIndex() { return getBody().getArgument(0); }
    Value getIsFull() { return getBody().getArgument(1); }
    Block::BlockArgListType getCarried() { return getBody().getArguments().drop_front(2); }
  }];
}

def Attn_FindRunOp : Attn_Op<"find_run", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "Finds the next masked blocks and the unmasked ones that follow them";
  let description = [{
    Searches from block `from`, with the `classify` region of `attn.sweep`.
    Blocks from `begin` to `middle` need their mask, and those from there to
    `end` do not. `next` is the first visible block after them. Each is `count`
    if there is no such block. With `spans`, `classify` may be asked about many
    blocks at once; otherwise its two arguments are equal.
  }];
  let arguments = (ins I32:$from, I32:$count, UnitAttr:$spans);
  let results = (outs I32:$begin, I32:$middle, I32:$end, I32:$next);
  let regions = (region SizedRegion<1>:$classify);
  let assemblyFormat = "$from `to` $count (`spans` $spans^)? $classify attr-dict";
  let hasVerifier = 1;
}

def Attn_FindOwnerOp : Attn_Op<"find_owner", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "Finds which of several groups holds an item, when their items are numbered in a row";
  let description = [{
    `size` takes a group and yields its number of items. The search starts at the
    group `from`, which `skipped` items precede. It gives the group and the items
    before it; for an item past the end, `count` and the total.
  }];
  let arguments = (ins I32:$item, I32:$from, I32:$skipped, I32:$count);
  let results = (outs I32:$owner, I32:$before);
  let regions = (region SizedRegion<1>:$size);
  let assemblyFormat = "$item `from` $from `after` $skipped `to` $count $size attr-dict";
  let hasVerifier = 1;
}

def Attn_WorkersOp : Attn_Op<"workers", [Pure]> {
  let summary = "The number of thread blocks, which is at most 144";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Attn_SplitOp : Attn_Op<"split", [Pure]> {
  let summary = "Lets the loop that runs to its result be split over the GPU";
  let description = [{
    Gives `count`. The tiles that the loop carries lie along `rows`. `blocks`
    fixes the size of a part, so that results do not depend on the other tiles.
  }];
  let arguments = (ins I32:$count, Optional<Attn_Range>:$rows, OptionalAttr<I32Attr>:$blocks);
  let results = (outs I32:$result);
  let assemblyFormat = "$count (`rows` $rows^ `:` type($rows))? attr-dict";
}

def Attn_JoinOp : Attn_Op<"join", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Hands in one part's results; the last part to do so gets them all, merged";
  let description = [{
    The `parts` of a loop use the workspace from `slot` on. Only their first `rows`
    rows count. Each value has a rule: "softmax", "sum", "max", "min", or the
    position of the softmax whose accumulator it is. The order of merging is fixed.
  }];
  let arguments = (ins Attn_View:$workspace, I32:$slot, I32:$part, I32:$parts, I32:$rows,
                       Variadic<AnyTypeOf<[Attn_F32Tile, Attn_Softmax]>>:$values, ArrayAttr:$rules);
  let results = (outs I1:$is_last, Variadic<AnyType>:$merged);
  let assemblyFormat = [{
    $workspace `[` $slot `]` `part` $part `of` $parts `rows` $rows `(` $values `)` $rules attr-dict
    `:` type($workspace) `,` `(` type($values) `)` `->` type($merged)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The position of the softmax that a value is or belongs to, if any.
    std::optional<unsigned> getSoftmaxOf(unsigned position);
    /// How any other value merges.
    Combiner getCombiner(unsigned position);
    /// The floats of the workspace that one row of these values takes.
    static int64_t getRowFloats(TypeRange types);
  }];
}

def Attn_BoundsOp : Attn_Op<"bounds", [Pure]> {
  let summary = "The least and greatest of consecutive integers in an input";
  let description = [{
    Covers `length` elements, from `indices` along `axis`. Those outside the view count as 0.
  }];
  let arguments = (ins Attn_View:$view, Variadic<I64>:$indices, I64:$length, I32Attr:$axis);
  let results = (outs I64:$low, I64:$high);
  let assemblyFormat = "$view `[` $indices `]` `length` $length `axis` $axis attr-dict `:` type($view)";
  let hasVerifier = 1;
}

#endif // ATTN_DIALECT_ATTN_IR_ATTNOPS_TD
