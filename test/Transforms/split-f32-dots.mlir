// RUN: attn-opt %s --attn-split-f32-dots | FileCheck %s

!r = !attn.range<64>
!tile = tensor<64x64xf32>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !y) -> (%y: !y) stage(sized) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %t = attn.load %x[%r, %r] : !y[!r, !r] -> !tile
  // CHECK-COUNT-6: attn.dot {{.*}} : tensor<64x64xbf16>, tensor<64x64xbf16>
  // CHECK-NOT: attn.dot
  %s = attn.dot %t, %t : !tile, !tile -> !tile
  attn.store %s, %y[%r, %r] : !tile, !y[!r, !r]
}
