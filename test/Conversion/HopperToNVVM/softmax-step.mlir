// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !y, %scale: f32) -> (%y: !x) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    %t = attn.load %x[%r, %r] : !y[!r, !r] -> !tile
    %state = attn.softmax.init : <64>
    // CHECK-DAG: nvvm.vote.sync
    // CHECK-DAG: llvm.intr.fma
    // CHECK-DAG: ex2.approx
    %next, %w, %factor = attn.softmax.step %state, %t scale %scale : <64>, !tile -> !half
    attn.store %w, %y[%r, %r] : !half, !x[!r, !r]
  }
}
