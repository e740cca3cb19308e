// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: f32) -> (%y: !x) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "x" : <2, !half>
  hopper.role consumer first_warp 4 warps 4 {
    %t = arith.constant dense<1.0> : !half
    // CHECK-COUNT-4: stmatrix
    // CHECK: mbarrier.arrive
    hopper.publish %ring, %t : <2, !half>, !half
    %a = hopper.consume %ring : <2, !half>
    // CHECK-COUNT-4: ldmatrix{{.*}}{{trans|col}}
    %flipped = hopper.read %a transpose : <!half> -> !half
    hopper.release %a : <!half>
  }
}
