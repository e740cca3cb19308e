// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: f32) -> (%y: !x) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "x" : <1, !half>
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    %t = arith.constant dense<1.0> : !half
    // CHECK: stmatrix
    // CHECK: nvvm.fence.proxy
    // CHECK: nvvm.cp.async.bulk.tensor.global.shared.cta
    %width = arith.constant 64 : i64
    %all = attn.range %zero to %width : <64>
    hopper.store %t, %ring, %y[%r, %all] : !half, <1, !half>, !x[!r, !r]
  }
}
