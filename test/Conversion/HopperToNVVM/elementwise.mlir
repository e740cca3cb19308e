// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!column = tensor<64x1xf32>

attn.kernel @k(%x: !attn.view<f32[N]>) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    %t = attn.load %x[%r] : <f32[N]>[!r] -> !column
    // A thread holds two rows of a column.
    // CHECK-COUNT-2: ex2.approx
    // CHECK-NOT: ex2.approx
    %e = math.exp2 %t : !column
    attn.store %e, %y[%r] : !column, <f32[N]>[!r]
  }
}
