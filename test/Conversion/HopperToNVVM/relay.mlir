// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: !attn.view<f8E4M3FN[N, 64]>) -> (%y: !x) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %narrow = hopper.ring "x" : <2, tensor<64x64xf8E4M3FN>>
  %ring = hopper.ring "wide" from %narrow : !hopper.ring<2, tensor<64x64xf8E4M3FN>> : <2, !half>
  hopper.role consumer first_warp 4 warps 4 {
  }
  hopper.role copier first_warp 2 warps 2 {
    // CHECK: e4m3x2
    // CHECK: nvvm.fence.proxy
    // CHECK: mbarrier.arrive
    hopper.relay %ring : <2, !half>
  }
}
