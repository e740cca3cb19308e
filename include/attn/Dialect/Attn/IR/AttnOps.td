//===- AttnOps.td - Operations of the attn dialect ---------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_ATTNOPS_TD
#define ATTN_DIALECT_ATTN_IR_ATTNOPS_TD

include "attn/Dialect/Attn/IR/KernelOps.td"
include "attn/Dialect/Attn/IR/OpenOps.td"
include "attn/Dialect/Attn/IR/PlanningOps.td"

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

def Attn_PagedOp : Attn_Op<"paged", [
    Pure, HasParent<"KernelOp">, AllTypesMatch<["pages", "result"]>]> {
  let summary = "A view whose rows are found through a table";
  let description = [{
    `pages` holds pages of `page_size` rows. In the result, the first index picks a row
    of the table, and the last but one counts rows along the pages that it lists.

    ```mlir
    %cache = attn.paged %pages, %table size 16 : <f16[P, 16, 64]>, <si32[B, L]>
    ```
  }];
  let arguments = (ins Attn_View:$pages, Attn_View:$table, ConfinedAttr<I64Attr, [IntPositive]>:$page_size);
  let results = (outs Attn_View:$result);
  let assemblyFormat = "$pages `,` $table `size` $page_size attr-dict `:` type($pages) `,` type($table)";
  let hasVerifier = 1;
}

def Attn_IotaOp : Attn_RangeVectorOp<"iota", Attn_IndexTile> {
  let summary = "A range's positions, as a column or a row";
  let description = [{
    ```mlir
    %i = attn.iota %rows : <64> -> tensor<64x1xi64>
    ```
  }];
}

def Attn_ExistsOp : Attn_RangeVectorOp<"exists", Attn_Mask> {
  let summary = "Which of a range's positions exist, as a column or a row";
  let description = [{
    ```mlir
    %m = attn.exists %cols : <64> -> tensor<1x64xi1>
    ```
  }];
}

def Attn_LoadOp : Attn_Op<"load", [Pure]> {
  let summary = "Reads a scalar, a vector or a tile from an input, or from an output that is `updated`";
  let description = [{
    Each range among the indices gives one axis of the result. An index outside
    the view reads zero. A position that does not exist holds any value, unless
    `zero_rows` or `zero_cols` asks for zero, as a dot over that axis must.
    Copies of one load have the same `stream`, and so share a ring of buffers.
    They differ in `copy` where CSE must not merge them. A derivation marks as a `lender` the load
    of an output's gradient whose indices can also address what the iteration saves.
    `read_once` is a hint that no cache should keep the tile.
    8-bit numbers may be loaded as 16-bit floats, and integers in their own width.
    In the closed form, columns of indices may give the rows, if the last index is the only range.

    ```mlir
    %t = attn.load %k[%h, %cols, %all] : <f16[H, N, 64]>[i64, !attn.range<128>, !attn.range<64>] -> tensor<128x64xf16>
    ```
  }];
  let arguments = (ins Attn_View:$view, Variadic<Attn_ReadIndex>:$indices,
                       UnitAttr:$zero_rows, UnitAttr:$zero_cols,
                       OptionalAttr<I32Attr>:$stream, UnitAttr:$read_once,
                       OptionalAttr<I32Attr>:$copy, UnitAttr:$lender);
  let results = (outs Attn_Value:$result);
  let builders = [OpBuilder<(ins "Type":$type, "Value":$view, "ValueRange":$indices), [{
    build($_builder, $_state, type, view, indices, false, false, nullptr, false, nullptr);
  }]>];
  let assemblyFormat = [{
    $view `[` $indices `]` attr-dict `:` type($view) `` `[` type($indices) `]` `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_GatherOp : Attn_Op<"gather", [Pure]> {
  let summary = "Reads one element for each element of the index tiles";
  let description = [{
    An index outside the view reads zero.

    ```mlir
    %t = attn.gather %table[%i] : <f32[N]>[tensor<64x8xi64>] -> tensor<64x8xf32>
    ```
  }];
  let arguments = (ins Attn_View:$view, Variadic<Attn_IndexTile>:$indices);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = [{
    $view `[` $indices `]` attr-dict `:` type($view) `` `[` type($indices) `]` `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_RecallOp : Attn_Op<"recall", [MemoryEffects<[MemRead]>]> {
  let summary = "A gather from an output that is `updated`, which sees its iteration's earlier writes";
  let description = [{
    ```mlir
    %t = attn.recall %best[%i] : <f32[N]>[tensor<64x8xi64>] -> tensor<64x8xf32>
    ```
  }];
  let arguments = (ins Attn_View:$view, Variadic<Attn_IndexTile>:$indices);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = [{
    $view `[` $indices `]` attr-dict `:` type($view) `` `[` type($indices) `]` `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_StoreOp : Attn_Op<"store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes the positions that exist and lie inside an output";
  let description = [{
    With `adds`, it adds to an f32 output that is `zeroed`, and other iterations may
    too. `ordered` says that an earlier store of its iteration may touch the same
    place, and so must land first. With `steps`, it writes only every so many rows and columns.
    With `transposed`, it writes the tile's transpose.
    A store to a `tape` keeps a value of each block for a later kernel, in a place of its own. A `sparse` store fills a
    temporary of which nobody reads the places that get a constant NaN, or that do not exist. A store
    `onto_zeros` is the only one to its places in an output that is `zeroed`, so it may leave out zeros.
    If a side of the tile has a name and its range has none, the positions that do not exist get zeros.

    ```mlir
    attn.store %t adds, %y[%rows, %all] : tensor<64x8xf32>, <f32[N, 8]>[!attn.range<64>, !attn.range<8>]
    ```
  }];
  let arguments = (ins Attn_Value:$value, Attn_View:$view, Variadic<Attn_Index>:$indices,
                       UnitAttr:$adds, UnitAttr:$ordered, OptionalAttr<DenseI64ArrayAttr>:$steps,
                       UnitAttr:$tape, UnitAttr:$sparse, UnitAttr:$onto_zeros, UnitAttr:$transposed);
  let builders = [OpBuilder<(ins "Value":$value, "Value":$view, "ValueRange":$indices,
                                 CArg<"bool", "false">:$adds), [{
    build($_builder, $_state, value, view, indices, adds, false, nullptr);
  }]>];
  let extraClassDeclaration = [{
    int64_t getStep(unsigned side) { return getSteps() ? (*getSteps())[side] : 1; }
  }];
  let assemblyFormat = [{
    $value (`adds` $adds^)? `,` $view `[` $indices `]` attr-dict `:`
    type($value) `,` type($view) `` `[` type($indices) `]`
  }];
  let hasVerifier = 1;
}

def Attn_QueueOp : Attn_Op<"queue", [MemoryEffects<[MemRead, MemWrite]>, AttrSizedOperandSegments]> {
  let summary = "Makes parallel iterations add in the order of their ranges";
  let description = [{
    In a loop, it waits until the iterations whose ranges lie before this one's have left
    that `step` behind, by doing its add-stores or by skipping it. After the loop, it says
    that this iteration is done. `attn-size-tiles` fills in the step.

    The one range among the indices is the last of the parallel loop, which must be
    `reversed`, and `ahead` of its positions come before this iteration's. The view is a
    zeroed output of `u32`, in which the iterations tell each other how far they are. Run
    one after another, they need none of this.

    ```mlir
    attn.queue %turns[%h, %cols] behind %ahead at %j : <ui32[H, N]>[i64, !attn.range<128>]
    ```
  }];
  let arguments = (ins Attn_View:$view, Variadic<Attn_Index>:$indices, I64:$ahead, Optional<I32>:$step);
  let assemblyFormat = [{
    $view `[` $indices `]` `behind` $ahead (`at` $step^)? attr-dict `:` type($view) `` `[` type($indices) `]`
  }];
  let hasVerifier = 1;
}

def Attn_SkipOp : Attn_Op<"skip", [
    MemoryEffects<[MemWrite]>, ParentOneOf<["ForOp", "::mlir::scf::ForOp"]>]> {
  let summary = "Ends a loop's iteration if a condition holds, and keeps the carried values";
  let description = [{
    It comes before the writes of its loop. Within the loop, the condition takes only
    loads of scalars and arithmetic on them and on the loop's items, so that
    `attn-skip-blocks` can compute it ahead of time.

    ```mlir
    attn.skip %is_unlisted
    ```
  }];
  let arguments = (ins I1:$condition);
  let assemblyFormat = "$condition attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Whether `loop` computes `value` as it must compute such a condition.
    static bool isKnownAhead(Value value, Operation *loop);
  }];
}

def Attn_ScatterOp : Attn_Op<"scatter", [MemoryEffects<[MemWrite]>]> {
  let summary = "Adds each element to the place that the index tiles give it";
  let description = [{
    The reverse of `attn.gather`. The output is `zeroed`. With `ordered`, the elements are
    added one at a time in a fixed order, after the earlier stores of the iteration.
    A scatter that `replaces` stores elements of any type, and is `ordered` as a store is.

    ```mlir
    attn.scatter %t, %y[%i] : tensor<64x8xf32>, <f32[N]>[tensor<64x8xi64>]
    ```
  }];
  let arguments = (ins Attn_Tile:$value, Attn_View:$view, Variadic<Attn_IndexTile>:$indices,
                       UnitAttr:$ordered, UnitAttr:$replaces);
  let assemblyFormat = [{
    $value `,` $view `[` $indices `]` attr-dict `:` type($value) `,` type($view) `` `[` type($indices) `]`
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

class Attn_ColumnOf<string tile, string column> : TypesMatchWith<
    "the " # column # " is a column with the rows of the " # tile, tile, column, "getColumnType($_self)">;

class Attn_DivisionOp<string mnemonic>
    : Attn_Op<mnemonic, [Pure, Elementwise, AllTypesMatch<["lhs", "rhs", "result"]>]> {
  let arguments = (ins AnyTypeOf<[I64, Attn_IndexTile]>:$lhs,
                       AnyTypeOf<[I64, Attn_IndexTile]>:$rhs);
  let results = (outs AnyTypeOf<[I64, Attn_IndexTile]>:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
}

def Attn_DivOp : Attn_DivisionOp<"div"> {
  let summary = "The quotient rounded down, or 0 for a divisor of 0";
  let description = [{
    ```mlir
    %q = attn.div %i, %chunk : i64
    ```
  }];
}

def Attn_ModOp : Attn_DivisionOp<"mod"> {
  let summary = "The remainder with the divisor's sign, or 0 for a divisor of 0";
  let description = [{
    ```mlir
    %r = attn.mod %i, %chunk : i64
    ```
  }];
}

def Attn_BroadcastOp : Attn_Op<"broadcast", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Repeats a scalar, or a tile's axes of size 1";
  let description = [{
    ```mlir
    %t = attn.broadcast %column : tensor<64x1xf32> -> tensor<64x8xf32>
    ```
  }];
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
  let description = [{
    ```mlir
    %kt = attn.transpose %k : tensor<128x64xf16>
    ```
  }];
  let arguments = (ins Attn_Tile:$source);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
  let hasFolder = 1;
}

def Attn_SliceOp : Attn_Op<"slice", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Consecutive columns of a tile, from `offset`";
  let description = [{
    ```mlir
    %right = attn.slice %t[32] : tensor<64x64xf32> -> tensor<64x32xf32>
    ```
  }];
  let arguments = (ins Attn_Tile:$source, I64Attr:$offset);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$source `[` $offset `]` attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Attn_PermuteOp : Attn_Op<"permute", [Pure, SameOperandsAndResultElementType]> {
  let summary = "The listed columns of a tile, each at most once; -1 gives zeros";
  let description = [{
    ```mlir
    %odd = attn.permute %t [1, 3] : tensor<64x4xf32> -> tensor<64x2xf32>
    ```
  }];
  let arguments = (ins Attn_Tile:$source, DenseI64ArrayAttr:$columns);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$source $columns attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Attn_PickOp : Attn_Op<"pick", [Pure, AllElementTypesMatch<["source", "result"]>]> {
  let summary = "For each index, that column of the same row of a tile";
  let description = [{
    The source's columns are of fixed size. An index outside them gives zero.

    ```mlir
    %t = attn.pick %table[%i] : tensor<64x8xf32>[tensor<64x128xi64>] -> tensor<64x128xf32>
    ```
  }];
  let arguments = (ins Attn_Tile:$source, Attn_IndexTile:$index);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = [{
    $source `[` $index `]` attr-dict `:` type($source) `` `[` type($index) `]` `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_PutOp : Attn_Op<"put", [Pure]> {
  let summary = "For each column, the sum of the elements of the same row whose index names it";
  let description = [{
    The reverse of `attn.pick`. The result's columns are of fixed size.

    ```mlir
    %sums = attn.put %t[%i] : tensor<64x128xf32>[tensor<64x128xi64>] -> tensor<64x8xf32>
    ```
  }];
  let arguments = (ins Attn_F32Tile:$source, Attn_IndexTile:$index);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = [{
    $source `[` $index `]` attr-dict `:` type($source) `` `[` type($index) `]` `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_AnyOp : Attn_Op<"any", [Pure]> {
  let summary = "Whether a mask holds somewhere";
  let description = [{
    This is the one op that turns a tile into a scalar.

    ```mlir
    %matters = attn.any %mask : tensor<64x128xi1>
    ```
  }];
  let arguments = (ins Attn_Mask:$mask);
  let results = (outs I1:$result);
  let assemblyFormat = "$mask attr-dict `:` type($mask)";
}

def Attn_ConcatOp : Attn_Op<"concat", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Two tiles side by side";
  let description = [{
    ```mlir
    %t = attn.concat %x, %y : (tensor<64x8xf32>, tensor<64x8xf32>) -> tensor<64x16xf32>
    ```
  }];
  let arguments = (ins Attn_Tile:$left, Attn_Tile:$right);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$left `,` $right attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Attn_ReduceOp : Attn_Op<"reduce", [Pure, Attn_ColumnOf<"source", "result">]> {
  let summary = "Combines the elements of each row into a column";
  let description = [{
    `max` and `min` propagate NaN. To reduce columns, transpose first.

    ```mlir
    %peak = attn.reduce max %s : tensor<64x128xf32> -> tensor<64x1xf32>
    ```
  }];
  let arguments = (ins Attn_Combiner:$combiner, Attn_F32Tile:$source);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$combiner $source attr-dict `:` type($source) `->` type($result)";
}

def Attn_ScanOp : Attn_Op<"scan", [Pure, AllTypesMatch<["source", "result"]>]> {
  let summary = "Combines each element with all before it in its row, or all after it";
  let description = [{
    ```mlir
    %rest = attn.scan product %kept reverse : tensor<64x128xf32>
    ```
  }];
  let arguments = (ins Attn_Combiner:$combiner, Attn_F32Tile:$source, UnitAttr:$reverse);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$combiner $source (`reverse` $reverse^)? attr-dict `:` type($result)";
}

def Attn_DotOp : Attn_Op<"dot", [Pure,
    OptionalTypesMatchWith<"the accumulator has the result's type", "result", "acc", "$_self">]> {
  let summary = "A matrix product in f32: `lhs @ rhs + acc`";
  let description = [{
    Copies of one dot have the same `stream`, and so share the buffers of its operands.
    With `fast_accumulation`, a sum of 8-bit products and `acc` may keep only about 13 bits.
    A `swapped` dot is the transpose of another kernel's, and must give the same bits.

    ```mlir
    %s = attn.dot %q, %kt : tensor<128x64xf16>, tensor<64x128xf16> -> tensor<128x128xf32>
    ```
  }];
  let arguments = (ins Attn_FloatTile:$lhs, Attn_FloatTile:$rhs, Optional<Attn_F32Tile>:$acc,
                       OptionalAttr<I32Attr>:$stream, UnitAttr:$fast_accumulation, UnitAttr:$swapped);
  let builders = [OpBuilder<(ins "Value":$lhs, "Value":$rhs, CArg<"Value", "{}">:$acc,
                                 CArg<"bool", "false">:$fastAccumulation), [{
    Type product = makeTileType(getSide(lhs.getType(), 0), getSide(rhs.getType(), 1), $_builder.getF32Type());
    build($_builder, $_state, product, lhs, rhs, acc, nullptr, fastAccumulation);
  }]>];
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs (`plus` $acc^)? attr-dict `:` type($lhs) `,` type($rhs) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_SolveOp : Attn_Op<"solve", [Pure, AllElementTypesMatch<["matrix", "rhs"]>]> {
  let summary = "The `x` for which `L @ x = rhs`, where `L` is unit lower triangular";
  let description = [{
    `L` is `matrix` below the diagonal, and 1 on it. With `transposed`, it solves `L.T @ x = rhs`.
    `attn-size-tiles` turns this into dots of the operands' type.

    ```mlir
    %x = attn.solve %a, %b : tensor<64x64xbf16>, tensor<64x128xbf16> -> tensor<64x128xf32>
    ```
  }];
  let arguments = (ins Attn_TileOf<[F16, BF16, F32]>:$matrix, Attn_FloatTile:$rhs, UnitAttr:$transposed);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = [{
    $matrix (`transposed` $transposed^)? `,` $rhs attr-dict `:` type($matrix) `,` type($rhs) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Attn_InvertOp : Attn_Op<"invert", [Pure, AllTypesMatch<["matrix", "result"]>]> {
  let summary = "The inverse of the `L` that `attn.solve` makes of `matrix`";
  let description = [{
    A solve is the dot of this and its `rhs`. It has no rule for a gradient.

    ```mlir
    %x = attn.invert %a : tensor<64x64xbf16>
    ```
  }];
  let arguments = (ins Attn_TileOf<[F16, BF16, F32]>:$matrix);
  let results = (outs Attn_TileOf<[F16, BF16, F32]>:$result);
  let assemblyFormat = "$matrix attr-dict `:` type($result)";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Online softmax
//===----------------------------------------------------------------------===//

class Attn_StateOf<string tile> : TypesMatchWith<
    "the state has the rows of the " # tile, tile, "state", "SoftmaxType::getFor($_self)">;

def Attn_SoftmaxInitOp : Attn_Op<"softmax.init", [Pure]> {
  let summary = "A softmax that has seen no scores";
  let description = [{
    ```mlir
    %state = attn.softmax.init : <128>
    ```
  }];
  let results = (outs Attn_Softmax:$state);
  let assemblyFormat = "attr-dict `:` type($state)";
}

def Attn_SoftmaxStepOp : Attn_Op<"softmax.step", [
    Pure, AttrSizedOperandSegments, AllTypesMatch<["state", "next"]>,
    AllShapesMatch<["scores", "weights"]>, Attn_StateOf<"scores">, Attn_ColumnOf<"scores", "factor">,
    OptionalTypesMatchWith<"the mask has the shape of the scores", "scores", "mask",
                           "::mlir::attn::getMaskType($_self)">]> {
  let summary = "Takes in one block of scores";
  let description = [{
    With `x = mask ? scores * scale : -inf`, the weights are `exp(x - r)` for a
    per-row reference `r` chosen so that they fit their type. `factor` is
    `exp(old r - r)`. Weights of type f32 are at most 1, and those of
    type e4m3 reach 256, so that small ones do not vanish. With `forks`, the rest of the loop's body
    is emitted once for each common path of the step.

    ```mlir
    %next, %w, %f = attn.softmax.step %state, %s scale %c mask %m
        : <128>, tensor<128x64xf32> -> tensor<128x64xf16>
    ```
  }];
  let arguments = (ins Attn_Softmax:$state, Attn_F32Tile:$scores,
                       Optional<F32>:$scale, Optional<Attn_Mask>:$mask, UnitAttr:$forks);
  let results = (outs Attn_Softmax:$next, Attn_FloatTile:$weights, Attn_F32Tile:$factor);
  let assemblyFormat = [{
    $state `,` $scores (`scale` $scale^)? (`mask` $mask^)? attr-dict `:`
    type($state) `,` type($scores) `->` type($weights)
  }];
  let hasCanonicalizeMethod = 1;
  let extraClassDeclaration = [{
    /// Whether the weights' type has room for scores far above the reference.
    bool hasHeadroom() {
      return !isa<Float32Type, Float8E4M3FNType>(getWeights().getType().getElementType());
    }
  }];
}

def Attn_SoftmaxRescaleOp : Attn_Op<"softmax.rescale", [
    Pure, AllTypesMatch<["source", "result"]>, Attn_ColumnOf<"result", "factor">]> {
  let summary = "Multiplies an accumulator by a step's factor, which is mostly 1";
  let description = [{
    ```mlir
    %next = attn.softmax.rescale %acc, %factor : tensor<128x64xf32>
    ```
  }];
  let arguments = (ins Attn_F32Tile:$source, Attn_F32Tile:$factor);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$source `,` $factor attr-dict `:` type($result)";
  let hasFolder = 1;
}

def Attn_SoftmaxNormalizeOp : Attn_Op<"softmax.normalize", [
    Pure, AllTypesMatch<["source", "result"]>, Attn_StateOf<"source">]> {
  let summary = "Divides each row by its sum of weights; an empty row gives 0";
  let description = [{
    ```mlir
    %o = attn.softmax.normalize %state, %acc : <128>, tensor<128x64xf32>
    ```
  }];
  let arguments = (ins Attn_Softmax:$state, Attn_F32Tile:$source);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$state `,` $source attr-dict `:` type($state) `,` type($result)";
}

def Attn_SoftmaxLseOp : Attn_Op<"softmax.lse", [
    Pure, Attn_StateOf<"result">, PredOpTrait<"it gives a column", CPred<"getCols(getType()) == 1">>]> {
  let summary = "Each row's log-sum-exp; an empty row gives -inf";
  let description = [{
    ```mlir
    %lse = attn.softmax.lse %state : <128> -> tensor<128x1xf32>
    ```
  }];
  let arguments = (ins Attn_Softmax:$state);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = "$state attr-dict `:` type($state) `->` type($result)";
}

def Attn_SoftmaxPartsOp : Attn_Op<"softmax.parts", [
    Pure, AllTypesMatch<["reference", "sum"]>,
    AllMatch<["$sum.getType()", "getShapeOf($state.getType())"], "it gives columns with the state's rows">]> {
  let summary = "Each row's reference and its sum of weights; an empty row has a sum of 0";
  let description = [{
    A score's share of its row is `exp(score - reference) / sum`. A rounded
    log-sum-exp would not make the shares of large scores add up to 1.

    ```mlir
    %r, %l = attn.softmax.parts %state : <128> -> tensor<128x1xf32>
    ```
  }];
  let arguments = (ins Attn_Softmax:$state);
  let results = (outs Attn_F32Tile:$reference, Attn_F32Tile:$sum);
  let assemblyFormat = "$state attr-dict `:` type($state) `->` type($sum)";
}

#endif // ATTN_DIALECT_ATTN_IR_ATTNOPS_TD
