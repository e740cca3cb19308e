//===- Passes.td - Passes on the hopper dialect ------------*- tablegen -*-===//

include "mlir/Pass/PassBase.td"

def ScheduleAsyncPass : Pass<"hopper-schedule-async", "::mlir::attn::KernelOp"> {
  let summary = "Delays each await, so that dots run while other work goes on";
}

def VerifyOwnershipPass : Pass<"hopper-verify-ownership", "::mlir::attn::KernelOp"> {
  let summary = "Proves that the program can be split into roles without a deadlock or a race";
  let description = [{
    On every path, each slot is released once and each dot is awaited once; a
    release follows the awaits of the slot's readers; dots are awaited in issue
    order and slots released in fetch order; and no ring holds more slots than
    it has buffers. Control flow is uniform by construction, since no op turns a
    tile into a scalar.
  }];
}

def SplitColumnsPass : Pass<"hopper-split-columns", "::mlir::attn::KernelOp"> {
  let summary = "Gives each of two consumers half the columns of the widest tiles";
  let description = [{
    Does nothing unless the schedule has `side_by_side`. Both consumers then hold
    the same 64 rows, and both compute every tile of up to 256 columns.
  }];
}

def CheckResourcesPass : Pass<"hopper-check-resources", "::mlir::attn::KernelOp"> {
  let summary = "Refuses a schedule whose tiles overflow shared memory or registers";
  let options = [Option<"allowSpills", "allow-spills", "bool", "false",
                        "Accept tiles that overflow the registers">];
}

def SplitRolesPass : Pass<"hopper-split-roles", "::mlir::attn::KernelOp"> {
  let summary = "Splits the program among a planner, loaders and consumers";
  let description = [{
    Each role is the same program with the other roles' ops deleted. With
    `ping_pong`, the consumers take turns at starting their dots.
  }];
}
