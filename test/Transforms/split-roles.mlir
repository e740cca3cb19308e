// RUN: attn-opt %s --hopper-split-roles | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>
!slot = !hopper.slot<tensor<64x64xf16>>

// CHECK: hopper.role planner first_warp 0 warps 1
// CHECK: attn.claim first
// CHECK: hopper.send
// CHECK-NOT: hopper.mma
// CHECK: hopper.role loader first_warp 1 warps 1
// CHECK: hopper.receive
// CHECK: hopper.produce %{{.*}}, %x[
// CHECK-NOT: hopper.mma
// CHECK: hopper.role consumer first_warp 4 warps 8
// CHECK-NOT: hopper.produce
// CHECK: %[[SLOT:.*]] = hopper.consume
// CHECK: hopper.take_turn
// CHECK-COUNT-2: hopper.mma %[[SLOT]]
// CHECK-NEXT: hopper.pass_turn
attn.kernel @k(%x: !x) -> (%y: !y) stage(async) attributes {schedule = #attn.schedule<consumers=2,ping_pong=1>} {
  %ring = hopper.ring "x" : <2, !half>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %count = attn.plan {
    %claim = attn.claim first
    attn.yield %claim : i32
  } : i32
  scf.for %j = %c0 to %count step %c1 : i32 {
    %a = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
    %f = hopper.mma %a, %a : !slot, <!half> -> <!tile>
    %g = hopper.mma %a, %a transpose : !slot, <!half> -> <!tile>
    %s = hopper.await %f : <!tile>
    %t = hopper.await %g : <!tile>
    hopper.release %a : <!half>
    %sum = arith.addf %s, %t : !tile
    attn.store %sum, %y[%r, %r] : !tile, !y[!r, !r]
  }
}
