// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: !x) -> (%y: !x) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "x" : <2, !half>
  hopper.role loader first_warp 1 warps 1 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    hopper.produce %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  }
  hopper.role consumer first_warp 4 warps 4 {
    // CHECK: mbarrier.try_wait
    %a = hopper.consume %ring : <2, !half>
    %t = hopper.read %a transpose : <!half> -> !half
    // TMA may overwrite what the threads have just read.
    // CHECK: ldmatrix
    // CHECK: nvvm.fence.proxy
    // CHECK: mbarrier.arrive
    hopper.release %a : <!half>
  }
}
