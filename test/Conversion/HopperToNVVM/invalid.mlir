// RUN: attn-opt %s --convert-hopper-to-nvvm --split-input-file --verify-diagnostics

attn.kernel @k(%x: f32) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    // expected-error @below {{has no lowering to NVVM}}
    %t = math.tan %x : f32
  }
}

// -----

attn.kernel @k(%x: f32) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    // expected-error @below {{has no lowering to NVVM}}
    %tile = attn.plan {
      %n = attn.claim
      attn.yield %n : i32
    } : i32
  }
}
