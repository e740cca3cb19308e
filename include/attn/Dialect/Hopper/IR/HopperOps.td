//===- HopperOps.td - The hopper dialect -------------------*- tablegen -*-===//

#ifndef ATTN_DIALECT_HOPPER_IR_HOPPEROPS_TD
#define ATTN_DIALECT_HOPPER_IR_HOPPEROPS_TD

include "attn/Dialect/Attn/IR/AttnBase.td"
include "attn/Dialect/Hopper/IR/HopperEnums.td"

def Hopper_Dialect : Dialect {
  let name = "hopper";
  let cppNamespace = "::mlir::hopper";
  let summary = "Shared memory, asynchronous copies and asynchronous dots";
  let description = [{
    These ops replace the loads, dots and stores of an `attn` kernel. The
    program stays sequential and has no stage index, phase bit or wait count:
    slots and pending tiles are values that are used up exactly once, and the
    lowering derives the rest.
  }];
  let useDefaultTypePrinterParser = 1;
  let dependentDialects = ["::mlir::attn::AttnDialect"];
}

class Hopper_Type<string name, string typeMnemonic> : TypeDef<Hopper_Dialect, name> {
  let mnemonic = typeMnemonic;
}

def Hopper_Ring : Hopper_Type<"Ring", "ring"> {
  let summary = "buffers in shared memory that are filled in turn";
  let parameters = (ins "int64_t":$depth, "::mlir::RankedTensorType":$tile);
  let assemblyFormat = "`<` $depth `,` $tile `>`";
  let genVerifyDecl = 1;
}

def Hopper_Slot : Hopper_Type<"Slot", "slot"> {
  let summary = "one filled buffer of a ring, which must be released once";
  let parameters = (ins "::mlir::RankedTensorType":$tile);
  let assemblyFormat = "`<` $tile `>`";
}

def Hopper_Pending : Hopper_Type<"Pending", "pending"> {
  let summary = "a tile that a dot is still writing, which must be awaited once";
  let parameters = (ins "::mlir::RankedTensorType":$tile);
  let assemblyFormat = "`<` $tile `>`";
}

class Hopper_Op<string mnemonic, list<Trait> traits = []>
    : Op<Hopper_Dialect, mnemonic, traits>;

def Hopper_GivesSlot : TypesMatchWith<
    "the slot holds the ring's tile", "ring", "slot", "SlotType::get($_self.getContext(), getTileType($_self))">;

//===----------------------------------------------------------------------===//
// The sequential program
//===----------------------------------------------------------------------===//

def Hopper_RingOp : Hopper_Op<"ring", [
    MemoryEffects<[MemAlloc]>, HasParent<"::mlir::attn::KernelOp">]> {
  let summary = "Reserves shared memory for a ring";
  let description = [{
    A buffer is made of panels 128 bytes wide, each with the 128-byte swizzle.

    TMA does not fill a ring that has a `source`. It fills the source, and copier
    warps relay each tile: widened if the ring's elements are wider, and otherwise
    transposed, in the order that an 8-bit dot from registers needs.
    A ring of `vectors` has no swizzle: `hopper.columns` fills it. All rings that are
    `overlaid` share one buffer, into which only `hopper.stage` writes. What TMA brings
    to a ring with `read_once` is the first to leave the L2 cache. A ring of `fragments` holds
    64 rows of floats as a warpgroup's registers do, so only `hopper.read` can read it.

    ```mlir
    %keys = hopper.ring "k" : <2, tensor<128x64xf16>>
    ```
  }];
  let arguments = (ins StrAttr:$label, Optional<Hopper_Ring>:$source, UnitAttr:$vectors,
                       UnitAttr:$overlaid, UnitAttr:$read_once, UnitAttr:$fragments);
  let results = (outs Hopper_Ring:$ring);
  let assemblyFormat = "$label (`vectors` $vectors^)? (`overlaid` $overlaid^)? (`from` $source^ `:` type($source))? attr-dict `:` type($ring)";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The ring that TMA fills on this one's behalf.
    RingOp getLanding();
    bool isTransposing();
    bool sharesBuffers(RingOp other) { return other == *this || (other && getOverlaid() && other.getOverlaid()); }
    int64_t getBufferBytes();
    int64_t getBytes() { return getType().getDepth() * getBufferBytes(); }
  }];
}

class Hopper_CopyOp<string mnemonic, list<Trait> traits = []> : Hopper_Op<mnemonic, traits> {
  let arguments = (ins Hopper_Ring:$ring, Attn_View:$view, Variadic<Attn_ReadIndex>:$indices, UnitAttr:$clip);
  let assemblyFormat = [{
    $ring `,` $view `[` $indices `]` (`clip` $clip^)? attr-dict `:`
    type($ring) `,` type($view) `` `[` type($indices) `]`
  }];
  let hasVerifier = 1;
}

def Hopper_FetchOp : Hopper_CopyOp<"fetch", [Hopper_GivesSlot]> {
  let summary = "Copies a tile into the ring's next buffer";
  let description = [{
    What lies outside the view reads as zero. With `clip`, so do the rows
    outside the row range. TMA does the copy, unless the chip has none, or the rows are
    gathered or lie in pages fewer than 8 at a time.

    ```mlir
    %k = hopper.fetch %ring, %x[%rows, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
    ```
  }];
  let results = (outs Hopper_Slot:$slot);
}

def Hopper_FitsRing : AllMatchSameOperatorTrait<
    ["ring", "tile"], "getPlainType($_self.getType())", "shape and elements">;

class Hopper_StagingOp<string mnemonic, list<Trait> traits = []>
    : Hopper_Op<mnemonic, traits # [Hopper_FitsRing]> {
  let arguments = (ins Hopper_Ring:$ring, Attn_Tile:$tile);
  let assemblyFormat = "$ring `,` $tile attr-dict `:` type($ring) `,` type($tile)";
}

def Hopper_StageOp : Hopper_StagingOp<"stage", [Hopper_GivesSlot]> {
  let summary = "Writes a computed tile into the ring's next buffer";
  let description = [{
    ```mlir
    %slot = hopper.stage %ring, %t : <2, tensor<64x64xf16>>, tensor<64x64xf16>
    ```
  }];
  let results = (outs Hopper_Slot:$slot);
}

class Hopper_ColumnWorkOp<string mnemonic, list<Trait> traits = []>
    : Hopper_Op<mnemonic, traits # [SingleBlock]> {
  let arguments = (ins Hopper_Ring:$ring);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$ring attr-dict `:` type($ring) $region";
  let hasVerifier = 1;
}

def Hopper_ColumnsOp : Hopper_ColumnWorkOp<"columns", [Hopper_GivesSlot]> {
  let summary = "Computes vectors into the ring's next buffer, once for each column";
  let description = [{
    The body takes a column's number and yields one word for each row of the buffer.

    ```mlir
    %slot = hopper.columns %ring : <2, tensor<1x64xi32>> {
    ^bb0(%column: i64):
      attn.yield %word : i32
    }
    ```
  }];
  let results = (outs Hopper_Slot:$slot);
}

def Hopper_ReadVectorOp : Hopper_Op<"read_vector"> {
  let summary = "Reads one row of what `hopper.columns` computed";
  let description = [{
    The result may be a column too, or the first element. With `first`, a multiple of 32, it reads only some
    columns from there on.

    ```mlir
    %bits = hopper.read_vector %slot[0] : <tensor<2x64xi32>> -> tensor<1x64xi32>
    ```
  }];
  let arguments = (ins Hopper_Slot:$slot, I64Attr:$row, Optional<I32>:$first);
  let results = (outs Attn_TileOf<[I32]>:$tile);
  let assemblyFormat = "$slot `[` $row `]` (`from` $first^)? attr-dict `:` type($slot) `->` type($tile)";
  let hasVerifier = 1;
}

def Hopper_ReadOp : Hopper_Op<"read"> {
  let summary = "Reads a slot into registers, perhaps transposed";
  let description = [{
    ```mlir
    %t = hopper.read %slot transpose : <tensor<64x64xf16>> -> tensor<64x64xf16>
    ```
  }];
  let arguments = (ins Hopper_Slot:$slot, UnitAttr:$transpose);
  let results = (outs Attn_Tile:$tile);
  let assemblyFormat = "$slot (`transpose` $transpose^)? attr-dict `:` type($slot) `->` type($tile)";
  let hasVerifier = 1;
}

def Hopper_PickOp : Hopper_Op<"pick"> {
  let summary = "`attn.pick` from a slot";
  let description = [{
    ```mlir
    %t = hopper.pick %slot[%i] : <tensor<64x8xf32>>[tensor<64x128xi64>] -> tensor<64x128xf32>
    ```
  }];
  let arguments = (ins Hopper_Slot:$slot, Attn_IndexTile:$index);
  let results = (outs Attn_Tile:$tile);
  let assemblyFormat = [{
    $slot `[` $index `]` attr-dict `:` type($slot) `` `[` type($index) `]` `->` type($tile)
  }];
  let hasVerifier = 1;
}

def Hopper_VoteOp : Hopper_Op<"vote"> {
  let summary = "`attn.any`, for which the consumers' warps meet in a ring of vectors";
  let description = [{
    ```mlir
    %matters = hopper.vote %ring, %mask : <2, tensor<1x32xi32>>, tensor<64x128xi1>
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring, Attn_Mask:$mask);
  let results = (outs I1:$result);
  let assemblyFormat = "$ring `,` $mask attr-dict `:` type($ring) `,` type($mask)";
}

def Hopper_ToColumnOp : Hopper_Op<"to_column", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Transposes a row, which every warp holds whole";
  let description = [{
    ```mlir
    %column = hopper.to_column %row : tensor<1x64xf32> -> tensor<64x1xf32>
    ```
  }];
  let arguments = (ins Attn_Tile:$source);
  let results = (outs Attn_Tile:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

// The consumers' warps leave words in a ring of vectors, and meet once.
class Hopper_ExchangeOp<string mnemonic, dag attributes = (ins), string prefix = ""> : Hopper_Op<mnemonic> {
  let arguments = !con((ins Hopper_Ring:$ring, Attn_F32Tile:$source), attributes);
  let results = (outs Attn_F32Tile:$result);
  let assemblyFormat = prefix # "$ring `,` $source attr-dict `:` type($ring) `,` type($source) `->` type($result)";
  let hasVerifier = 1;
}

class Hopper_CombiningOp<string mnemonic, dag flags = (ins)>
    : Hopper_ExchangeOp<mnemonic, !con((ins Attn_Combiner:$combiner), flags), "$combiner ">;

def Hopper_ToRowOp : Hopper_ExchangeOp<"to_row"> {
  let summary = "Transposes a column, through a ring of vectors";
  let description = [{
    ```mlir
    %row = hopper.to_row %ring, %column : <2, tensor<1x64xi32>>, tensor<64x1xf32> -> tensor<1x64xf32>
    ```
  }];
}

def Hopper_ReduceDownOp : Hopper_CombiningOp<"reduce_down"> {
  let summary = "Combines the elements of each column, and gives them as a row or as a column";
  let description = [{
    ```mlir
    %sums = hopper.reduce_down sum %ring, %t : <2, tensor<1x512xi32>>, tensor<64x128xf32> -> tensor<1x128xf32>
    ```
  }];
}

def Hopper_ScanDownOp : Hopper_CombiningOp<"scan_down", (ins UnitAttr:$reverse)> {
  let summary = "`attn.scan` down the columns of a tile that has at most 64 rows for each consumer";
  let description = [{
    ```mlir
    %g = hopper.scan_down sum %ring, %t {reverse} : <2, tensor<1x512xi32>>, tensor<64x128xf32> -> tensor<64x128xf32>
    ```
  }];
}

def Hopper_MergeSharesOp : Hopper_CombiningOp<"merge_shares"> {
  let summary = "Ends an `attn.reduce` of which each consumer has done its share of the columns";
  let description = [{
    ```mlir
    %all = hopper.merge_shares sum %ring, %own : <2, tensor<1x128xi32>>, tensor<64x1xf32> -> tensor<64x1xf32>
    ```
  }];
}

def Hopper_HandOverOp : Hopper_Op<"hand_over", [
    RangedTypesMatchWith<"it gives what it takes", "values", "results",
                         "::llvm::make_range($_self.begin(), $_self.end())">]> {
  let summary = "Gives the second consumer the values that the first has computed";
  let description = [{
    They are tiles of floats, or softmaxes, that are held whole. Their registers go through a ring of
    vectors, which has a column for each thread of a warpgroup.

    ```mlir
    %both = hopper.hand_over %ring, %t : <1, tensor<16x128xi32>>, tensor<64x64xf16, #attn.held<whole>>
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring, Variadic<AnyType>:$values);
  let results = (outs Variadic<AnyType>:$results);
  let assemblyFormat = "$ring `,` $values attr-dict `:` type($ring) `,` type($values)";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    static bool canTake(Type type);
    /// How many words of each thread go over.
    static int64_t countWords(TypeRange types);
  }];
}

def Hopper_ReleaseOp : Hopper_Op<"release"> {
  let summary = "Gives a slot back to its ring";
  let description = [{
    ```mlir
    hopper.release %slot : <tensor<64x64xf16>>
    ```
  }];
  let arguments = (ins Hopper_Slot:$slot);
  let assemblyFormat = "$slot attr-dict `:` type($slot)";
}

def Hopper_MmaOp : Hopper_Op<"mma", [
    AttrSizedOperandSegments,
    OptionalTypesMatchWith<"the accumulator has the result's type", "pending", "acc",
                           "::mlir::hopper::getTileType($_self)">,
    OptionalTypesMatchWith<"the earlier dot has the same type", "pending", "earlier", "$_self">,
    OptionalTypesMatchWith<"the factor is a column of f32", "pending", "factor",
                           "::mlir::attn::getColumnType(::mlir::hopper::getTileType($_self))">]> {
  let summary = "Starts `lhs @ rhs + acc` on the tensor cores";
  let description = [{
    The left operand is a slot or a tile in registers. The right one is a slot. Either
    slot may be read transposed. With `first_col`, the dot takes only some of the right
    one's columns, as they lie. 8-bit tensor cores keep few bits of a sum, so without `fast_accumulation`
    `acc` is added outside them, by an instruction that can multiply it by `factor` for free.
    A dot that comes `after` another goes on in that one's registers, with no wait between them.
    The other's own result must not be used.
    With `first_row`, the result takes only 64 rows of a left operand that is a slot.

    ```mlir
    %f = hopper.mma %q, %k transpose : !hopper.slot<tensor<128x64xf16>>, <tensor<96x64xf16>> -> <tensor<128x96xf32>>
    ```
  }];
  let arguments = (ins AnyTypeOf<[Hopper_Slot, Attn_NarrowTile]>:$lhs, Hopper_Slot:$rhs,
                       Optional<Attn_F32Tile>:$acc, Optional<Attn_F32Tile>:$factor,
                       Optional<Hopper_Pending>:$earlier,
                       UnitAttr:$transpose_lhs, UnitAttr:$transpose, OptionalAttr<I64Attr>:$first_col,
                       UnitAttr:$fast_accumulation, OptionalAttr<I64Attr>:$first_row);
  let results = (outs Hopper_Pending:$pending);
  let assemblyFormat = [{
    $lhs (`transpose` $transpose_lhs^)? `,` $rhs (`transpose` $transpose^)? (`plus` $acc^)?
    (`times` $factor^)? (`after` $earlier^)? attr-dict `:` type($lhs) `,` type($rhs) `->` type($pending)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The left operand as it is multiplied.
    RankedTensorType getLeftTile();
    bool addsAfterwards() {
      return getAcc() && !getFastAccumulation() && attn::isEightBit(getRhs().getType().getTile());
    }
  }];
}

def Hopper_AwaitOp : Hopper_Op<"await", [
    TypesMatchWith<"it gives the pending tile", "pending", "tile", "getTileType($_self)">]> {
  let summary = "Waits for a dot and names its result";
  let description = [{
    With `maxima_first`, the softmax step that follows takes its maxima before the wait.
    With `masks_first`, the masks that come before it are finished before the wait.

    ```mlir
    %s = hopper.await %f : <tensor<64x64xf32>>
    ```
  }];
  let arguments = (ins Hopper_Pending:$pending, UnitAttr:$maxima_first, UnitAttr:$masks_first);
  let results = (outs Attn_F32Tile:$tile);
  let assemblyFormat = "$pending attr-dict `:` type($pending)";
  let extraClassDeclaration = [{
    /// The unmasked step that comes next, if its scores are there without this wait.
    attn::SoftmaxStepOp getWaitingStep();
  }];
}

def Hopper_DrainOp : Hopper_Op<"drain"> {
  let summary = "Waits until all earlier stores of the thread block have landed";
  let description = [{
    `without_tma` says that only threads store, so that a barrier is enough.

    ```mlir
    hopper.drain
    ```
  }];
  let arguments = (ins UnitAttr:$without_tma);
  let assemblyFormat = "attr-dict";
}

def Hopper_StoreOp : Hopper_Op<"store"> {
  let summary = "Writes a 16-bit tile, or adds an f32 one, by TMA";
  let description = [{
    Means the same as `attn.store`. Each warp stages its own 16 rows, as many
    bytes of them at a time as the ring's one buffer is wide, so warps need not meet.
    An 8-bit tile can go only to an interleaved temporary. A tile of 64 columns and 16 bits
    can be stored `transposed`, for which the warps of each consumer do meet.

    ```mlir
    hopper.store %t, %ring, %y[%rows, %all]
        : tensor<64x64xf16>, <1, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
    ```
  }];
  let arguments = (ins Attn_FloatTile:$tile, Hopper_Ring:$ring, Attn_View:$view,
                       Variadic<Attn_Index>:$indices, UnitAttr:$adds, UnitAttr:$sparse,
                       UnitAttr:$transposed);
  let assemblyFormat = [{
    $tile (`adds` $adds^)? `,` $ring `,` $view `[` $indices `]` attr-dict `:`
    type($tile) `,` type($ring) `,` type($view) `` `[` type($indices) `]`
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// The program split into roles
//===----------------------------------------------------------------------===//

def Hopper_RoleOp : Hopper_Op<"role", [
    SingleBlockImplicitTerminator<"::mlir::attn::YieldOp">, HasParent<"::mlir::attn::KernelOp">]> {
  let summary = "The program of some warps; all roles run at once";
  let description = [{
    ```mlir
    hopper.role loader first_warp 1 warps 1 { ... }
    ```
  }];
  let arguments = (ins Hopper_RoleKind:$kind, I32Attr:$first_warp, I32Attr:$warps);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$kind `first_warp` $first_warp `warps` $warps $region attr-dict";
  let extraClassDeclaration = [{
    bool holdsTiles() { return llvm::is_contained({RoleKind::Consumer, RoleKind::Follower, RoleKind::Partner}, getKind()); }
  }];
}

def Hopper_ProduceOp : Hopper_CopyOp<"produce"> {
  let summary = "A loader's half of a fetch: waits for a free buffer and starts the copy";
  let description = [{
    ```mlir
    hopper.produce %ring, %x[%rows, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
    ```
  }];
}

def Hopper_CopyRowsOp : Hopper_Op<"copy_rows", [SingleBlock]> {
  let summary = "A loader's half of a fetch that TMA cannot do: its lanes copy 16 bytes at a time";
  let description = [{
    The body takes the number of a row of the tile, and yields the indices of its first element.
    With `aligned`, the runtime checks that all rows start at multiples of 16 bytes.

    ```mlir
    hopper.copy_rows %ring, %x : <2, tensor<64x64xf16>>, <f16[N, 64]> {
    ^bb0(%row: i64):
      attn.yield %id, %zero : i64, i64
    }
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring, Attn_View:$view, UnitAttr:$aligned);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$ring `,` $view attr-dict `:` type($ring) `,` type($view) $region";
  let hasVerifier = 1;
}

def Hopper_RelayOp : Hopper_Op<"relay"> {
  let summary = "The copiers' part of a fetch: moves the next tile from the ring's source into it";
  let description = [{
    ```mlir
    hopper.relay %wide : <2, tensor<64x64xf16>>
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring);
  let assemblyFormat = "$ring attr-dict `:` type($ring)";
  let hasVerifier = 1;
}

def Hopper_PublishOp : Hopper_StagingOp<"publish"> {
  let summary = "The first half of a stage: waits for a free buffer and writes this warp's part";
  let description = [{
    If this role reads the ring too, a `hopper.consume` follows before its next `hopper.publish`.

    ```mlir
    hopper.publish %ring, %t : <2, tensor<64x64xf16>>, tensor<64x64xf16>
    ```
  }];
}

def Hopper_ProduceColumnsOp : Hopper_ColumnWorkOp<"produce_columns"> {
  let summary = "The column producer's half of `hopper.columns`: computes the vectors and writes them";
  let description = [{
    ```mlir
    hopper.produce_columns %ring : <2, tensor<1x64xi32>> {
    ^bb0(%column: i64):
      attn.yield %word : i32
    }
    ```
  }];
}

def Hopper_ReadVoteOp : Hopper_Op<"read_vote"> {
  let summary = "Another role's half of a vote: waits for its result";
  let description = [{
    ```mlir
    %matters = hopper.read_vote %ring : <2, tensor<1x32xi32>>
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring);
  let results = (outs I1:$result);
  let assemblyFormat = "$ring attr-dict `:` type($ring)";
}

def Hopper_TakeOverOp : Hopper_Op<"take_over"> {
  let summary = "The second consumer's half of a hand-over: waits for the values";
  let description = [{
    ```mlir
    %t = hopper.take_over %ring : <1, tensor<16x128xi32>> -> tensor<64x64xf16, #attn.held<whole>>
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring);
  let results = (outs Variadic<AnyType>:$results);
  let assemblyFormat = "$ring attr-dict `:` type($ring) `->` type($results)";
  let hasVerifier = 1;
}

def Hopper_DiagonalsOp : Hopper_Op<"diagonals", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "A tile that depends only on `column + slope * row`, of which each lane computes a few values";
  let description = [{
    The slope is -1, 0 or 1. One that `scatters` is only the index of a scatter, which sums its
    terms along the diagonals first. The scatter's other indices are of the same kind and slope,
    or the same for all elements. With `distinct`, no two diagonals have the same value.

    ```mlir
    %m = hopper.diagonals slope -1 : tensor<64x128xi1> {
    ^bb0(%diagonal: i64):
      attn.yield %is_visible : i1
    }
    ```
  }];
  let arguments = (ins SI32Attr:$slope, UnitAttr:$scatters, UnitAttr:$distinct);
  let results = (outs Attn_Tile:$tile);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "`slope` $slope attr-dict `:` type($tile) $region";
  let hasVerifier = 1;
}

def Hopper_PiecesOp : Hopper_Op<"pieces", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "A mask that a loop makes, 32 columns at a time";
  let description = [{
    The body takes the first column of a piece. The mask has up to 128.

    ```mlir
    %m = hopper.pieces : tensor<64x128xi1> {
    ^bb0(%first: i32):
      attn.yield %piece : tensor<64x32xi1>
    }
    ```
  }];
  let results = (outs Attn_Mask:$mask);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "attr-dict `:` type($mask) $region";
  let extraClassDeclaration = [{
    static constexpr int64_t kCols = 32;
    static bool canMake(Type mask) { return attn::getCols(mask) % kCols == 0 && attn::getCols(mask) <= 128; }
  }];
  let hasVerifier = 1;
}

def Hopper_CopyRegistersOp : Hopper_Op<"copy_registers", [AllTypesMatch<["source", "result"]>]> {
  let summary = "Copies a tile into other registers, in a way that ptxas cannot undo";
  let description = [{
    ```mlir
    %fresh = hopper.copy_registers %weights : tensor<64x64xf16>
    ```
  }];
  let arguments = (ins Attn_NarrowTile:$source);
  let results = (outs Attn_NarrowTile:$result);
  let assemblyFormat = "$source attr-dict `:` type($result)";
}

def Hopper_ConsumeOp : Hopper_Op<"consume", [Hopper_GivesSlot]> {
  let summary = "The consumers' half of filling a buffer: waits until it is full";
  let description = [{
    ```mlir
    %k = hopper.consume %ring : <2, tensor<64x64xf16>>
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring);
  let results = (outs Hopper_Slot:$slot);
  let assemblyFormat = "$ring attr-dict `:` type($ring)";
}

def Hopper_ExpectFetchOp : Hopper_Op<"expect_fetch"> {
  let summary = "Tells the planner that a fetch will happen here";
  let description = [{
    A claim waits until the ring's loader is at most `lead` fetches behind. Work
    that is claimed too early cannot go to whichever block is free first.

    ```mlir
    hopper.expect_fetch %ring lead 1 : <2, tensor<64x64xf16>>
    ```
  }];
  let arguments = (ins Hopper_Ring:$ring, I32Attr:$lead);
  let assemblyFormat = "$ring `lead` $lead attr-dict `:` type($ring)";
}

def Hopper_SendOp : Hopper_Op<"send"> {
  let summary = "Sends the results of a plan to every other role";
  let description = [{
    ```mlir
    hopper.send %more, %tile
    ```
  }];
  let arguments = (ins Variadic<I32>:$values);
  let assemblyFormat = "$values attr-dict";
}

def Hopper_ReceiveOp : Hopper_Op<"receive"> {
  let summary = "Waits for the planner's next message";
  let description = [{
    ```mlir
    %more, %tile = hopper.receive : i32, i32
    ```
  }];
  let results = (outs Variadic<I32>:$values);
  let assemblyFormat = "attr-dict `:` type($values)";
}

def Hopper_TakeTurnOp : Hopper_Op<"take_turn"> {
  let summary = "Waits until it is this warpgroup's turn to start dots";
  let description = [{
    ```mlir
    hopper.take_turn
    ```
  }];
  let assemblyFormat = "attr-dict";
}

def Hopper_PassTurnOp : Hopper_Op<"pass_turn"> {
  let summary = "Lets the next warpgroup start its dots";
  let description = [{
    ```mlir
    hopper.pass_turn
    ```
  }];
  let assemblyFormat = "attr-dict";
}

#endif // ATTN_DIALECT_HOPPER_IR_HOPPEROPS_TD
