// RUN: attn-opt %s --attn-order-work | FileCheck %s

!r = !attn.range<128>
!half = tensor<128x128xf16>
!tile = tensor<128x128xf32>
!column = tensor<128x1xf32>
!x = !attn.view<f16[N, 128]>
!y = !attn.view<f32[N, 128]>

// Three products and the state would not fit, so each is reduced before the next one starts.
// CHECK: attn.dot
// CHECK-NOT: attn.dot
// CHECK: attn.reduce
// CHECK: attn.dot
// CHECK-NOT: attn.dot
// CHECK: attn.reduce
attn.kernel @k(%x: !x, %count: i32) -> (%y: !y) stage(sized) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <128>
  %ones = arith.constant dense<1.0> : !tile
  %t = attn.load %x[%r, %r] : !x[!r, !r] -> !half
  %last = attn.sweep %c0 to %count carrying(%ones : !tile) -> !tile classify {
  ^bb0(%first: i32, %final: i32):
    %true = arith.constant true
    attn.yield %true, %true : i1, i1
  } do {
  ^bb0(%j: i32, %is_full: i1, %state: !tile):
    %narrow = arith.truncf %state : !tile to !half
    %a = attn.dot %narrow, %t : !half, !half -> !tile
    %b = attn.dot %narrow, %t : !half, !half -> !tile
    %c = attn.dot %narrow, %t : !half, !half -> !tile
    %most = attn.reduce max %a : !tile -> !column
    %least = attn.reduce min %b : !tile -> !column
    %total = attn.reduce sum %c : !tile -> !column
    %spread = arith.subf %most, %least : !column
    %factor = arith.mulf %spread, %total : !column
    %factors = attn.broadcast %factor : !column -> !tile
    %next = arith.mulf %state, %factors : !tile
    attn.yield %next : !tile
  }
  attn.store %last, %y[%r, %r] : !tile, !y[!r, !r]
}
