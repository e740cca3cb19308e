// RUN: attn-opt %s --hopper-pair-consumers | FileCheck %s
// RUN: sed s/paired=1/paired=0/ %s | attn-opt --hopper-pair-consumers | FileCheck %s --check-prefix=OFF

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>
!ring = !hopper.ring<2, !half>

// The first sum takes two dots, and the second a third, so that one goes to the partner.
// CHECK: %[[RING:.*]] = hopper.ring "handed over" {{.*}}fragments
// CHECK: scf.for
// CHECK: %[[WEIGHTS:.*]] = arith.truncf
// CHECK: %[[SLOT:.*]] = hopper.stage %[[RING]], %[[WEIGHTS]]
// CHECK: %[[COPY:.*]] = hopper.read %[[SLOT]]
// CHECK: hopper.release %[[SLOT]]
// CHECK: arith.mulf %[[COPY]]
// CHECK: attn.store %{{.*}}, %y[
// CHECK-NOT: hopper.partner
// CHECK: attn.store %{{.*}}, %z[{{.*}}hopper.partner
// OFF-NOT: hopper.partner
attn.kernel @k(%x: !x) -> (%y: !y, %z: !y) stage(async) attributes {schedule = #attn.schedule<consumers=1,paired=1>} {
  %keys = hopper.ring "keys" : <2, !half>
  %values = hopper.ring "values" : <2, !half>
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %zeros = arith.constant dense<0.0> : !tile
  %sums:2 = scf.for %i = %zero to %n step %one iter_args(%a = %zeros, %b = %zeros) -> (!tile, !tile) : i64 {
    %k = hopper.fetch %keys, %x[%r, %r] : <2, !half>, !x[!r, !r]
    %v = hopper.fetch %values, %x[%r, %r] : <2, !half>, !x[!r, !r]
    %scoring = hopper.mma %k, %k transpose : !hopper.slot<!half>, <!half> -> <!tile>
    %scores = hopper.await %scoring : <!tile>
    %weights = arith.truncf %scores : !tile to !half
    %first = hopper.mma %weights, %v plus %a : !half, <!half> -> <!tile>
    %next_a = hopper.await %first : <!tile>
    %squares = arith.mulf %weights, %weights : !half
    %second = hopper.mma %squares, %k plus %b : !half, <!half> -> <!tile>
    %next_b = hopper.await %second : <!tile>
    scf.yield %next_a, %next_b : !tile, !tile
  }
  attn.store %sums#0, %y[%r, %r] : !tile, !y[!r, !r]
  attn.store %sums#1, %z[%r, %r] : !tile, !y[!r, !r]
}
