// RUN: attn-opt %s --attn-number-streams | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !x) -> (%y: !y) stage(sized) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  // CHECK: attn.load {{.*}}stream = 0
  %a = attn.load %x[%r, %r] : !x[!r, !r] -> !half
  // CHECK: attn.load {{.*}}stream = 1
  %b = attn.load %x[%r, %r] : !x[!r, !r] -> !half
  // CHECK: attn.dot {{.*}}stream = 0
  %s = attn.dot %a, %b : !half, !half -> !tile
  attn.store %s, %y[%r, %r] : !tile, !y[!r, !r]
}
