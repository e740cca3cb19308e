// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!tile = tensor<64x64xf32>
!column = tensor<64x1xf32>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !y) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    %t = attn.load %x[%r, %r] : !y[!r, !r] -> !tile
    // Four lanes share each of a thread's two rows.
    // CHECK-COUNT-4: nvvm.shfl.sync {{ *}}bfly
    // CHECK-NOT: bfly
    %sum = attn.reduce sum %t : !tile -> !column
    attn.store %sum, %y[%r] : !column, <f32[N]>[!r]
  }
}
