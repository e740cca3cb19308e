// RUN: attn-opt %s --hopper-share-columns | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>
!slot = !hopper.slot<tensor<64x64xf16>>

// CHECK: %[[RING:.*]] = hopper.ring "{{.*}}" vectors : <{{[0-9]}}, tensor<1x64xi32>>
attn.kernel @k(%x: !x, %bias: !attn.view<f32[N]>, %count: i32) -> (%y: !y) stage(async) {
  %ring = hopper.ring "x" : <2, !half>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %j = %c0 to %count step %c1 : i32 {
    %wide = arith.extui %j : i32 to i64
    %block = attn.range %wide to %n : <64>
    %a = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
    %f = hopper.mma %a, %a : !slot, <!half> -> <!tile>
    %s = hopper.await %f : <!tile>
    hopper.release %a : <!half>
    // CHECK: %[[SLOT:.*]] = hopper.columns %[[RING]]
    // CHECK: attn.load %bias[%{{.*}}] {{.*}} -> f32
    // CHECK: math.log %{{.*}} : f32
    // CHECK: hopper.read_vector %[[SLOT]][0]
    // CHECK: hopper.release %[[SLOT]]
    %row = attn.load %bias[%block] : <f32[N]>[!r] -> tensor<1x64xf32>
    %logs = math.log %row : tensor<1x64xf32>
    %all = attn.broadcast %logs : tensor<1x64xf32> -> !tile
    %sum = arith.addf %s, %all : !tile
    attn.store %sum, %y[%block, %r] : !tile, !y[!r, !r]
  }
}
