// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!column = tensor<64x1xf32>

attn.kernel @k(%x: f32) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    %state = attn.softmax.init : <64>
    // The sums of four lanes meet only here.
    // CHECK: bfly
    // CHECK: lg2.approx
    %lse = attn.softmax.lse %state : <64> -> !column
    attn.store %lse, %y[%r] : !column, <f32[N]>[!r]
  }
}
