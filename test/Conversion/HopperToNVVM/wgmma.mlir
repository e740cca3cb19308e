// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>
!slot = !hopper.slot<tensor<64x64xf16>>

attn.kernel @k(%x: !x) -> (%y: !y) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "x" : <2, !half>
  hopper.role consumer first_warp 4 warps 4 {
    %a = hopper.consume %ring : <2, !half>
    // CHECK: nvvm.wgmma.fence
    // CHECK-COUNT-4: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
    // CHECK: nvvm.wgmma.commit
    %f = hopper.mma %a, %a : !slot, <!half> -> <!tile>
    %g = hopper.mma %a, %a transpose : !slot, <!half> -> <!tile>
    // The second dot stays in flight.
    // CHECK: nvvm.wgmma.wait.group.sync.aligned 1
    %s = hopper.await %f : <!tile>
    // CHECK: nvvm.wgmma.wait.group.sync.aligned 0
    %t = hopper.await %g : <!tile>
    hopper.release %a : <!half>
  }
}
