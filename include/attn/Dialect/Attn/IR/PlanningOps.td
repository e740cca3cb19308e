//===- PlanningOps.td - What passes make of loops ----------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_PLANNINGOPS_TD
#define ATTN_DIALECT_ATTN_IR_PLANNINGOPS_TD

include "attn/Dialect/Attn/IR/AttnBase.td"

def Attn_PlanOp : Attn_Op<"plan", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "Scalars that steer the kernel, computed once for all its threads";
  let description = [{
    In a sequential program this just runs its body. On the GPU one warp runs
    it, ahead of the others, and sends them the results.

    ```mlir
    %tile = attn.plan {
      %n = attn.claim
      attn.yield %n : i32
    } : i32
    ```
  }];
  let results = (outs Variadic<I32>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$region attr-dict `:` type($results)";
  let hasVerifier = 1;
}

def Attn_ClaimOp : Attn_Op<"claim"> {
  let summary = "The number of a parallel iteration that nobody has taken";
  let description = [{
    Numbers count up from 0. A thread block's `first` claim is its own index, unless
    the kernel has an `attn.queue`.
    Every block must claim until it gets a number past the end, then `attn.retire`.

    ```mlir
    %n = attn.claim first
    ```
  }];
  let arguments = (ins UnitAttr:$first);
  let results = (outs I32:$result);
  let assemblyFormat = "(`first` $first^)? attr-dict";
}

def Attn_RetireOp : Attn_Op<"retire"> {
  let summary = "Makes no more claims; the last block to retire resets the count";
  let description = [{
    ```mlir
    attn.retire
    ```
  }];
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

    ```mlir
    attn.sweep %zero to %count classify {
    ^bb0(%first: i32, %last: i32):
      attn.yield %visible, %full : i1, i1
    } do {
    ^bb0(%block: i32, %is_full: i1):
      attn.yield
    }
    ```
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

    ```mlir
    %begin, %middle, %end, %next = attn.find_run %from to %count spans {
    ^bb0(%first: i32, %last: i32):
      attn.yield %visible, %full : i1, i1
    }
    ```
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

    ```mlir
    %owner, %before = attn.find_owner %item from %zero after %zero to %groups {
    ^bb0(%group: i32):
      attn.yield %size : i32
    }
    ```
  }];
  let arguments = (ins I32:$item, I32:$from, I32:$skipped, I32:$count);
  let results = (outs I32:$owner, I32:$before);
  let regions = (region SizedRegion<1>:$size);
  let assemblyFormat = "$item `from` $from `after` $skipped `to` $count $size attr-dict";
  let hasVerifier = 1;
}

def Attn_WorkersOp : Attn_Op<"workers", [Pure]> {
  let summary = "The number of thread blocks, which the chip's SMs bound";
  let description = [{
    ```mlir
    %blocks = attn.workers
    ```
  }];
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Attn_SplitOp : Attn_Op<"split", [Pure]> {
  let summary = "Lets the loop that runs to its result be split over the GPU";
  let description = [{
    Gives `count`. The tiles that the loop carries lie along `rows`. `blocks`
    fixes the size of a part, so that results do not depend on the other tiles.

    ```mlir
    %stop = attn.split %count rows %heads : !attn.range<64>
    ```
  }];
  let arguments = (ins I32:$count, Optional<Attn_Range>:$rows, OptionalAttr<I32Attr>:$blocks);
  let results = (outs I32:$result);
  let assemblyFormat = "$count (`rows` $rows^ `:` type($rows))? attr-dict";
}

def Attn_JoinOp : Attn_Op<"join", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Hands in one part's results; the last part to do so gets them all, merged";
  let description = [{
    The `parts` of a loop use the workspace from `record` on. Only their first `rows`
    rows count. Each value has a rule: "softmax", "sum", "max", "min", or the
    position of the softmax whose accumulator it is. The order of merging is fixed.

    ```mlir
    %is_last, %all = attn.join %workspace[%record] part %p of %parts rows %n (%sum) ["sum"]
        : <f32[S, R, 16]>, (tensor<64x8xf32>) -> tensor<64x8xf32>
    ```
  }];
  let arguments = (ins Attn_View:$workspace, I32:$record, I32:$part, I32:$parts, I32:$rows,
                       Variadic<AnyTypeOf<[Attn_F32Tile, Attn_Softmax]>>:$values, ArrayAttr:$rules);
  let results = (outs I1:$is_last, Variadic<AnyType>:$merged);
  let assemblyFormat = [{
    $workspace `[` $record `]` `part` $part `of` $parts `rows` $rows `(` $values `)` $rules attr-dict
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
    Bounds beyond 32 bits may be wider than need be.

    ```mlir
    %low, %high = attn.bounds %ids[%first] length %n axis 0 : <si32[N]>
    ```
  }];
  let arguments = (ins Attn_View:$view, Variadic<I64>:$indices, I64:$length, I32Attr:$axis);
  let results = (outs I64:$low, I64:$high);
  let assemblyFormat = "$view `[` $indices `]` `length` $length `axis` $axis attr-dict `:` type($view)";
  let extraClassDeclaration = [{
    static bool canRead(ViewType view) {
      Type element = view.getElementType();
      return element.isSignedInteger(32) || element.isSignedInteger(64) || element.isInteger(1);
    }
  }];
  let hasVerifier = 1;
}

def Attn_SummaryOp : Attn_Op<"summary", [Pure, AllTypesMatch<["mask", "result"]>]> {
  let summary = "Gives `mask`, and says where a table sums it up";
  let description = [{
    The table's last two axes count cells of 128 x 128 positions of the two ranges. It holds
    0 for a cell where the mask is false everywhere, 2 where it is true everywhere, and 1 otherwise.
    Nothing is known of a cell outside the table.

    ```mlir
    %m = attn.summary %mask, %cells[%b] along %rows, %cols
        : tensor<64x64xi1>, <f32[B, I, J]>, !attn.range<64>, !attn.range<64>
    ```
  }];
  let arguments = (ins Attn_Mask:$mask, Attn_View:$table, Variadic<I64>:$indices,
                       Attn_Range:$rows, Attn_Range:$cols);
  let results = (outs Attn_Mask:$result);
  let assemblyFormat = [{
    $mask `,` $table `[` $indices `]` `along` $rows `,` $cols attr-dict `:`
    type($mask) `,` type($table) `,` qualified(type($rows)) `,` qualified(type($cols))
  }];
  let extraClassDeclaration = [{
    static constexpr int64_t kCellSide = 128;
  }];
  let hasVerifier = 1;
}

def Attn_RepeatsOp : Attn_Op<"repeats", [
    Pure, PredOpTrait<"the view has that axis", CPred<"getAxis() < getView().getType().getRank()">>]> {
  let summary = "Whether an axis of an input has stride 0";
  let description = [{
    ```mlir
    %is_shared = attn.repeats %mask axis 1 : <i1[B, H, M, N]>
    ```
  }];
  let arguments = (ins Attn_View:$view, I32Attr:$axis);
  let results = (outs I1:$result);
  let assemblyFormat = "$view `axis` $axis attr-dict `:` type($view)";
}

#endif // ATTN_DIALECT_ATTN_IR_PLANNINGOPS_TD
