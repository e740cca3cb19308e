// RUN: attn-opt %s --attn-split-masked --canonicalize | FileCheck %s

!r = !attn.range<64>
!tile = tensor<64x64xf32>
!y = !attn.view<f32[N, 64]>

// CHECK-NOT: attn.sweep
// CHECK: attn.find_run
// CHECK: scf.for %{{.*}} = %{{.*}} to %[[MIDDLE:[a-z0-9]+]] step
// CHECK-NEXT: math.exp
// CHECK: scf.for %{{.*}} = %[[MIDDLE]] to
// CHECK-NEXT: math.sqrt
attn.kernel @k(%count: i32) -> (%y: !y) stage(sized) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %none = arith.constant dense<0.0> : !tile
  attn.parallel %i in %c1 {
    %sum = attn.sweep %c0 to %count carrying(%none : !tile) -> !tile classify {
    ^bb0(%first: i32, %last: i32):
      %true = arith.constant true
      %is_full = arith.cmpi sgt, %first, %c0 : i32
      attn.yield %true, %is_full : i1, i1
    } do {
    ^bb0(%j: i32, %is_full: i1, %acc: !tile):
      %if_full = math.sqrt %acc : !tile
      %if_masked = math.exp %acc : !tile
      %next = arith.select %is_full, %if_full, %if_masked : !tile
      attn.yield %next : !tile
    }
    attn.store %sum, %y[%r, %r] : !tile, !y[!r, !r]
  }
}
