// RUN: attn-opt %s --hopper-schedule-async | FileCheck %s
// RUN: sed s/overlap=1/overlap=0/ %s | attn-opt --hopper-schedule-async | FileCheck %s --check-prefix=EARLY

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>
!slot = !hopper.slot<tensor<64x64xf16>>

// CHECK: %[[FIRST:.*]] = hopper.mma
// CHECK-NEXT: %[[SECOND:.*]] = hopper.mma
// CHECK-NEXT: hopper.await %[[FIRST]]
// CHECK-NEXT: math.exp
// CHECK-NEXT: hopper.await %[[SECOND]]
// CHECK-NEXT: hopper.release

// EARLY-COUNT-2: hopper.mma
// EARLY-COUNT-2: hopper.await
// EARLY: math.exp
attn.kernel @k(%x: !x) -> (%y: !y) stage(async) attributes {schedule = #attn.schedule<overlap=1>} {
  %ring = hopper.ring "x" : <2, !half>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %a = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  %f = hopper.mma %a, %a : !slot, <!half> -> <!tile>
  %s = hopper.await %f : <!tile>
  %g = hopper.mma %a, %a transpose : !slot, <!half> -> <!tile>
  %t = hopper.await %g : <!tile>
  hopper.release %a : <!half>
  %e = math.exp %s : !tile
  %sum = arith.addf %e, %t : !tile
  attn.store %sum, %y[%r, %r] : !tile, !y[!r, !r]
}

// A dot that adds to another's product starts without a wait.
// CHECK-LABEL: @chained
// CHECK: %[[START:.*]] = hopper.mma
// CHECK-NEXT: hopper.mma {{.*}} after %[[START]]
attn.kernel @chained(%x: !x) -> (%y: !y) stage(async) attributes {schedule = #attn.schedule<overlap=1>} {
  %ring = hopper.ring "x" : <2, !half>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %a = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  %f = hopper.mma %a, %a : !slot, <!half> -> <!tile>
  %s = hopper.await %f : <!tile>
  %g = hopper.mma %a, %a transpose plus %s : !slot, <!half> -> <!tile>
  %t = hopper.await %g : <!tile>
  hopper.release %a : <!half>
  attn.store %t, %y[%r, %r] : !tile, !y[!r, !r]
}

// Beside exact quotients it waits, or ptxas would take minutes.
// CHECK-LABEL: @divided
// CHECK: hopper.mma
// CHECK-NEXT: hopper.await
// CHECK-NEXT: hopper.mma {{.*}} plus
attn.kernel @divided(%x: !x) -> (%y: !y) stage(async) attributes {schedule = #attn.schedule<overlap=1>} {
  %ring = hopper.ring "x" : <2, !half>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %a = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  %f = hopper.mma %a, %a : !slot, <!half> -> <!tile>
  %s = hopper.await %f : <!tile>
  %g = hopper.mma %a, %a transpose plus %s : !slot, <!half> -> <!tile>
  %t = hopper.await %g : <!tile>
  hopper.release %a : <!half>
  %u = arith.divf %t, %t : !tile
  attn.store %u, %y[%r, %r] : !tile, !y[!r, !r]
}
