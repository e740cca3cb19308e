// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: f32) -> (%y: !y) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
  }
  hopper.role planner first_warp 0 warps 1 {
    // CHECK: llvm.atomicrmw add
    %tile = attn.claim
    // The last block resets the counters, after every other's last claim.
    // CHECK: {{fence|membar}}
    // CHECK: llvm.atomicrmw
    attn.retire
  }
}
