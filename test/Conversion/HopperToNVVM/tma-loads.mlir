// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !x) -> (%y: !y) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "x" : <2, !half>
  hopper.role consumer first_warp 4 warps 4 {
  }
  hopper.role loader first_warp 1 warps 1 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    // CHECK: mbarrier.try_wait
    // CHECK: mbarrier.arrive.expect.tx
    // CHECK: nvvm.cp.async.bulk.tensor.shared.cluster.global
    hopper.produce %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  }
}
