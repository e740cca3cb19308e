// RUN: attn-opt %s --hopper-steer-ptxas | FileCheck %s

!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!y = !attn.view<f32[N, 64]>
!slot = !hopper.slot<tensor<64x64xf16>>

!wide = tensor<64x128xf32>

attn.kernel @k(%count: i32) -> (%y: !y) stage(roles) {
  %ring = hopper.ring "x" : <2, !half>
  hopper.role consumer first_warp 4 warps 4 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %state = attn.softmax.init : <64>
    %h = arith.constant dense<1.0> : !half
    %a = hopper.consume %ring : <2, !half>
    %f = hopper.mma %a, %a : !slot, <!half> -> <!tile>
    %s = hopper.await %f : <!tile>
    %g = hopper.mma %h, %a : !half, <!half> -> <!tile>
    // CHECK: %[[NEXT:.*]] = arith.truncf
    %next = arith.truncf %s : !tile to !half
    // CHECK-NEXT: hopper.await {{.*}}maxima_first
    %t = hopper.await %g : <!tile>
    // CHECK-NEXT: %[[FRESH:.*]] = hopper.copy_registers %[[NEXT]]
    %after, %w, %factor = attn.softmax.step %state, %s : <64>, !tile -> !half
    // CHECK: hopper.mma %[[FRESH]]
    %later = hopper.mma %next, %a : !half, <!half> -> <!tile>
    %scores = arith.constant dense<1.0> : !wide
    scf.for %j = %c0 to %count step %c1 : i32 {
      // CHECK: attn.softmax.step {{.*}}{forks}
      %last:3 = attn.softmax.step %state, %scores : <64>, !wide -> tensor<64x128xf16>
    }
  }
}
