//===- Passes.td - Passes on the hopper dialect ------------*- tablegen -*-===//

include "attn/Dialect/Attn/IR/KernelPass.td"

def GatherProductsPass : KernelPass<"hopper-gather-products", "Async"> {
  let summary = "Gives the products that are only added to memory to a partner";
  let description = [{
    With the schedule's `gatherer` and two consumers, it marks as `hopper.partner` each add-store
    of a product whose left operand is staged.
  }];
}

def PairConsumersPass : KernelPass<"hopper-pair-consumers", "Async"> {
  let summary = "Divides a loop's dots between one consumer and a partner with the same rows";
  let description = [{
    With the schedule's `paired` and one consumer, the consumer keeps the sum that takes the fewest
    dots. The pass marks the other stores as `hopper.partner`, and stages the tiles that both need.
  }];
}

def ShareColumnsPass : KernelPass<"hopper-share-columns", "Async"> {
  let summary = "Has a helper warp compute, once a block, what depends on the column alone";
  let description = [{
    Beside dots, a row that is loaded or is expensive to compute goes through a ring of vectors.
    Otherwise each thread would load or compute a quarter of it.
  }];
}

def ShareDiagonalsPass : KernelPass<"hopper-share-diagonals", "Roles"> {
  let summary = "Has each warp compute once what depends only on the distance of row and column";
  let description = [{
    The same goes for their sum, and for a mask of the column alone. It follows the split into roles.
  }];
}

def RollMasksPass : KernelPass<"hopper-roll-masks", "Roles"> {
  let summary = "Computes in a loop the masks that take work for each element";
  let description = [{
    It follows `hopper-share-diagonals`.
  }];
}

def RerollLoopsPass : KernelPass<"hopper-reroll-loops", "Roles"> {
  let summary = "Merges the copies of a loop's body that do the same in a role";
  let description = [{
    These are the loops for masked and for full blocks, and the first or last block that
    rotation took out of them.
  }];
}

def SizeRingsPass : KernelPass<"hopper-size-rings", "Async"> {
  let summary = "Gives the rings as many buffers as the program needs and the SM has";
  let description = [{
    It deepens each ring that has fewer buffers than the program holds at once. If shared memory
    is short, staged tiles that are never held together then share a ring. If there is some to
    spare, a lone buffer that a partner holds for a whole tile gets a second one.
  }];
}

def ScheduleAsyncPass : KernelPass<"hopper-schedule-async", "Async"> {
  let summary = "Delays each await, so that dots run while other work goes on";
}

def VerifyOwnershipPass : KernelPass<"hopper-verify-ownership", "Async"> {
  let summary = "Proves that the program can be split into roles without a deadlock or a race";
  let description = [{
    On every path, each slot is released once and each dot is awaited once; a
    release follows the awaits of the slot's readers; dots are awaited in issue
    order and slots released in fetch order; and no ring holds more slots than
    it has buffers. Control flow is uniform by construction, since only a vote turns
    a tile into a scalar, and all roles get its result.
  }];
}

def HoldOperandsPass : KernelPass<"hopper-hold-operands", "Async"> {
  let summary = "Reads a left operand that a loop does not change into registers, on chips without wgmma";
}

def SplitColumnsPass : KernelPass<"hopper-split-columns", "Async"> {
  let summary = "Deals the columns of short dots to the consumers, in place of their rows";
  let description = [{
    A dot of at most 64 rows would leave all consumers but one with padding. If its
    columns never mix, it is held `by_columns`, and the other tiles with its rows `whole`.
  }];
}

def HandOverPass : KernelPass<"hopper-hand-over", "Async"> {
  let summary = "Has the first of two consumers compute the scores and their softmax for both";
  let description = [{
    It applies with `side_by_side` and without `ping_pong`, on chips with wgmma, if shared memory
    has room for the weights of one block.
  }];
}

def CheckResourcesPass : KernelPass<"hopper-check-resources", "Async"> {
  let summary = "Refuses a schedule whose tiles overflow shared memory or registers";
  let options = [Option<"allowSpills", "allow-spills", "bool", "false",
                        "Accept tiles that overflow the registers">];
}

def SteerPtxasPass : KernelPass<"hopper-steer-ptxas", "Roles"> {
  let summary = "Shapes the consumers' loops for the machine code that ptxas makes of them";
  let description = [{
    It forks a loop's end after a softmax step, takes maxima under a dot in flight, folds
    a rescale into an 8-bit dot's sum, and keeps a new left operand out of the old one's
    registers. None of this changes a result.
  }];
}

def SplitRolesPass : KernelPass<"hopper-split-roles", "Async", "Roles"> {
  let dependentDialects = ["::mlir::hopper::HopperDialect"];
  let summary = "Splits the program among a planner, helpers and consumers";
  let description = [{
    Each role is the same program with the other roles' ops deleted. With
    `ping_pong`, the consumers take turns at starting their dots.
  }];
}
