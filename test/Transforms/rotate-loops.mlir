// RUN: attn-opt %s --attn-make-persistent --attn-rotate-loops | FileCheck %s
// RUN: sed s/rotate=1/rotate=0/ %s | attn-opt --attn-make-persistent --attn-rotate-loops | FileCheck %s --check-prefix=OFF
// RUN: attn-opt %s --attn-rotate-loops | FileCheck %s --check-prefix=ALONE

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

// A step multiplies this block's keys and the last block's weights, then makes new weights.
// CHECK: attn.sweep
// CHECK: } do {
// CHECK: %[[S:[0-9]+]] = attn.dot
// CHECK: attn.dot %arg{{[0-9]+}}, %{{.*}} plus %arg
// CHECK: arith.truncf %[[S]]

// A tile's first step finishes the tile before it.
// CHECK: attn.claim
// CHECK: attn.dot
// CHECK: attn.dot {{.*}} plus
// CHECK: attn.store

// Outside a loop over tiles, the first front and the last back run only if there is a block.
// ALONE: %[[SUM:.*]] = scf.if
// ALONE: attn.dot
// ALONE-NOT: attn.dot
// ALONE: %[[LAST:.*]]:{{[0-9]}} = attn.sweep
// ALONE: attn.dot
// ALONE: attn.dot %arg{{[0-9]+}}, %{{.*}} plus %arg
// ALONE: attn.dot %[[LAST]]#{{[0-9]}}, %{{.*}} plus %[[LAST]]#0
// ALONE: } else {
// ALONE: attn.store %[[SUM]]

// OFF: %[[W:.*]] = arith.truncf
// OFF: attn.dot %[[W]]
// OFF-NOT: attn.dot
attn.kernel @k(%x: !x, %v: !x, %count: i32) -> (%y: !y) stage(sized) attributes {schedule = #attn.schedule<rotate=1>} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %none = arith.constant dense<0.0> : !tile
  attn.parallel %i in %count {
    %sum = attn.sweep %c0 to %count carrying(%none : !tile) -> !tile classify {
    ^bb0(%first: i32, %last: i32):
      %true = arith.constant true
      %is_full = arith.cmpi sgt, %first, %c0 : i32
      attn.yield %true, %is_full : i1, i1
    } do {
    ^bb0(%j: i32, %is_full: i1, %acc: !tile):
      %wide = arith.extui %j : i32 to i64
      %block = attn.range %wide to %n : <64>
      %k = attn.load %x[%block, %r] : !x[!r, !r] -> !half
      %s = attn.dot %k, %k : !half, !half -> !tile
      %w = arith.truncf %s : !tile to !half
      %values = attn.load %v[%block, %r] : !x[!r, !r] -> !half
      %next = attn.dot %w, %values plus %acc : !half, !half -> !tile
      attn.yield %next : !tile
    }
    attn.store %sum, %y[%r, %r] : !tile, !y[!r, !r]
  }
}
