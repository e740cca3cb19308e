// RUN: attn-opt %s --hopper-split-columns | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!column = tensor<64x1xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>
!slot = !hopper.slot<tensor<64x64xf16>>

attn.kernel @k(%x: !x) -> (%y: !y) stage(async) attributes {schedule = #attn.schedule<consumers=2>} {
  %ring = hopper.ring "x" : <2, !half>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %a = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  // A scan needs whole rows, so each consumer computes all of this dot.
  // CHECK: hopper.mma {{.*}} -> <tensor<64x64xf32, #attn.held<whole>>>
  %f = hopper.mma %a, %a transpose : !slot, <!half> -> <!tile>
  %s = hopper.await %f : <!tile>
  %sums = attn.scan sum %s : !tile
  %peak = attn.reduce max %sums : !tile -> !column
  // CHECK: hopper.mma {{.*}} -> <tensor<64x64xf32, #attn.held<by_columns>>>
  %g = hopper.mma %a, %a transpose : !slot, <!half> -> <!tile>
  %t = hopper.await %g : <!tile>
  hopper.release %a : <!half>
  %peaks = attn.broadcast %peak : !column -> !tile
  %d = arith.subf %t, %peaks : !tile
  attn.store %d, %y[%r, %r] : !tile, !y[!r, !r]
  // CHECK: %[[OWN:.*]] = attn.reduce sum {{.*}}by_columns
  // CHECK-NEXT: hopper.merge_shares sum %{{.*}}, %[[OWN]]
  %total = attn.reduce sum %d : !tile -> !column
  attn.store %total, %y[%r, %zero] : !column, !y[!r, i64]
}
