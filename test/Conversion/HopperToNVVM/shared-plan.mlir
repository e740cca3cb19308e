// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !x) -> (%y: !y) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "x" : <2, !half>
  hopper.role consumer first_warp 4 warps 4 {
    // Two buffers of 8 KiB, and a full and an empty barrier for each.
    // CHECK-DAG: shared_bytes\22:{{17[0-9][0-9][0-9]}},
    // CHECK-DAG: nvvm.mbarrier.init
    %a = hopper.consume %ring : <2, !half>
    hopper.release %a : <!half>
  }
}
