//===- Passes.td - Passes on the attn dialect --------------*- tablegen -*-===//

include "attn/Dialect/Attn/IR/KernelPass.td"

def FindMistakesPass : KernelPass<"attn-find-mistakes", "Open"> {
  let summary = "Warns of programs that are right only on small inputs";
  let description = [{
    It looks, in the open form, for accumulators that miss a softmax's rescaling, stores
    that race, and results that depend on a tile size that the schedule picks.
  }];
}

def DistributeLoopsPass : Pass<"attn-distribute-loops", "::mlir::ModuleOp"> {
  let summary = "Takes a recurrence apart, so that only the work on its state runs in order";
  let description = [{
    It works on the open kernels that have no schedule yet, and replaces each recurrence by several
    kernels. A lone kernel becomes a program. One with the attribute `attn.suits_whole` also keeps a copy
    of itself, which runs in a call with many parallel iterations.
  }];
}

def SummarizeMasksPass : Pass<"attn-summarize-masks", "::mlir::ModuleOp"> {
  let summary = "Adds a first kernel that finds the empty and full blocks of masks that are hard to bound";
  let description = [{
    It works on the open form. A lone kernel becomes a program.
  }];
}

def PrepareOperandsPass : Pass<"attn-prepare-operands", "::mlir::ModuleOp"> {
  let summary = "Adds first kernels that widen or transpose the 8-bit tensors which loops load";
  let description = [{
    It works on the open form, under the schedule option `prepare`. A lone kernel becomes a program.
  }];
}

def WidenDotsPass : Pass<"attn-widen-dots", "::mlir::ModuleOp"> {
  let summary = "Turns 8-bit dots into dots of f16, if the chip has none";
  let description = [{
    It works on the open form. Loads widen their tiles, and a softmax's weights round to f16.
  }];
}

def ClearGapsPass : Pass<"attn-clear-gaps", "::mlir::ModuleOp"> {
  let summary = "Zeroes only the rows of a `zeroed` output that no store reaches";
  let description = [{
    It works on the open form. If stores cover all packed sequences, a first kernel clears the rows
    before and after them, and a lone kernel becomes a program.
  }];
}

def MultiplyTablesPass : Pass<"attn-multiply-tables", "::mlir::ModuleOp"> {
  let summary = "Reads a table of each row's own with a dot, if the column picks the entry";
  let description = [{
    It works on the open form. It adds first kernels, and a `fallback` that has no schedule yet.
    A lone kernel becomes a program.
  }];
}

def SizeTilesPass : KernelPass<"attn-size-tiles", "Open", "Sized"> {
  let summary = "Closes the open form with the schedule's sizes";
  let description = [{
    Loops become `attn.parallel` and `scf.for` over counts, with arithmetic for their
    ranges. Each op that mixes positions gets a mask for those that do not exist.
  }];
}

def SplitF32DotsPass : KernelPass<"attn-split-f32-dots", "Sized"> {
  let summary = "Turns a dot of f32 tiles into six of bf16 tiles";
}

def OrderStoresPass : KernelPass<"attn-order-stores", "Sized"> {
  let summary = "Marks the stores that must wait for earlier ones of their iteration";
}

def RelaxMathPass : KernelPass<"attn-relax-math", "Sized"> {
  let summary = "Lets divisions and roots of whole tiles be approximate";
  let description = [{
    One stays correctly rounded if its result is compared, floored or cast to an integer.
  }];
}

def OrderWorkPass : KernelPass<"attn-order-work", "Sized"> {
  let summary = "Reorders the body of a recurrence that holds too many tiles at once";
}

def NumberStreamsPass : KernelPass<"attn-number-streams", "Sized"> {
  let summary = "Numbers the loads and dots, so that their copies can share buffers";
  let description = [{
    It also marks the loads whose tiles no other iteration or later kernel reads. It must come
    before the passes that copy a loop's body.
  }];
}

def HalveDotsPass : KernelPass<"attn-halve-dots", "Sized"> {
  let summary = "Cuts a dot of wide tiles in two, if they have single buffers or do not fit one";
}

def LoadRowsPass : KernelPass<"attn-load-rows", "Sized"> {
  let summary = "Turns a gather of whole rows into a load, which can go through a ring";
}

def FuseTilesPass : KernelPass<"attn-fuse-tiles", "Sized"> {
  let summary = "Folds scales, masks, casts and sums into the ops that do them for free";
  let description = [{
    A softmax step takes in the scale and mask of its scores and the cast of its
    weights. A dot takes in the sum that follows it. A transposed vector is
    computed as a row from the start. 
  }];
}

def SeparateIndicesPass : KernelPass<"attn-separate-indices", "Sized"> {
  let summary = "Makes comparisons of indices have the row on one side and the column on the other";
}

def SkipBlocksPass : KernelPass<"attn-skip-blocks", "Sized"> {
  let summary = "Derives from a loop's masks which blocks are empty and which are full";
  let description = [{
    Turns an `scf.for` into an `attn.sweep` whose classifier evaluates the masks
    on intervals. A block counts as empty only if a false mask provably leaves
    every carried value unchanged, and all that the loop stores is added zeros.
  }];
}

def SplitLoopsPass : KernelPass<"attn-split-loops", "Sized"> {
  let summary = "Deals the blocks of a loop that allows it to all thread blocks";
  let description = [{
    The blocks of all tiles form one row, of which each thread block takes an
    equal share, so uneven lengths balance. A tile that is shared merges its
    parts through a workspace. The loop may carry only softmax states, their
    accumulators, sums, maxima and minima; any other runs whole, with a remark.
  }];
}

def MakePersistentPass : KernelPass<"attn-make-persistent", "Sized"> {
  let summary = "Turns the parallel loop into a loop that claims one tile after another";
  let description = [{
    Tiles that share leading indices stay together, so that they share the cache.
    The last few hundred go in order of their last index, highest first, so that
    under a causal mask the cheap ones fill the gaps at the end.
  }];
}

def RotateLoopsPass : KernelPass<"attn-rotate-loops", "Sized"> {
  let summary = "Starts each block's first dots together with the last dots of the block before";
  let description = [{
    The back of a loop is each dot that feeds only a carried accumulator. A step
    then runs the front of one block and the back of the previous one. A tile's
    first step finishes the previous tile, so the tensor cores never drain.
  }];
}

def SplitMaskedPass : KernelPass<"attn-split-masked", "Sized"> {
  let summary = "Expands each sweep into a loop with masks and a loop without";
}
