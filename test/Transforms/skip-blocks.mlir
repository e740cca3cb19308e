// RUN: attn-opt %s --attn-skip-blocks --canonicalize --cse | FileCheck %s
// RUN: sed s/skip=1/skip=0/ %s | attn-opt --attn-skip-blocks --canonicalize | FileCheck %s --check-prefix=OFF
// RUN: sed s/addf/mulf/ %s | attn-opt --attn-skip-blocks --canonicalize | FileCheck %s --check-prefix=OFF

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!mask = tensor<64x64xi1>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

// Some block of a span is visible if its first is, and all are if its last is.
// CHECK: attn.sweep {{.*}} classify {
// CHECK-NEXT: ^bb0(%[[FIRST:.*]]: i32, %[[LAST:.*]]: i32):
// CHECK-DAG: %[[LOW:.*]] = arith.extui %[[FIRST]]
// CHECK-DAG: %[[HIGH:.*]] = arith.extui %[[LAST]]
// CHECK-DAG: %[[SOME:.*]] = arith.cmpi slt, %[[LOW]], %limit
// CHECK-DAG: %[[ALL:.*]] = arith.cmpi slt, %[[HIGH]], %limit
// CHECK: %[[FULL:.*]] = arith.andi %[[ALL]], %[[SOME]]
// CHECK: attn.yield %[[SOME]], %[[FULL]]

// Nothing is skipped if the schedule says so, or if a hidden block changes the result.
// OFF-NOT: attn.yield %{{[0-9]+}}, %{{.*}} : i1, i1
// OFF: attn.store

attn.kernel @k(%x: !x, %count: i32, %limit: i64) -> (%y: !y) stage(sized) attributes {schedule = #attn.schedule<skip=1>} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %none = arith.constant dense<0.0> : !tile
  %zeros = arith.constant dense<0.0> : !half
  attn.parallel %i in %c1 {
    %sum = scf.for %j = %c0 to %count step %c1 iter_args(%acc = %none) -> !tile : i32 {
      %wide = arith.extui %j : i32 to i64
      %is_in = arith.cmpi slt, %wide, %limit : i64
      %m = attn.broadcast %is_in : i1 -> !mask
      %t = attn.load %x[%r, %r] : !x[!r, !r] -> !half
      %kept = arith.select %m, %t, %zeros : !mask, !half
      %part = attn.dot %kept, %t : !half, !half -> !tile
      %next = arith.addf %acc, %part : !tile
      scf.yield %next : !tile
    }
    attn.store %sum, %y[%r, %r] : !tile, !y[!r, !r]
  }
}
