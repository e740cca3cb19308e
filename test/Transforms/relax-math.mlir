// RUN: attn-opt %s --attn-relax-math | FileCheck %s

!r = !attn.range<64>
!tile = tensor<64x64xf32>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !y) -> (%y: !y) stage(sized) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %t = attn.load %x[%r, %r] : !y[!r, !r] -> !tile
  // CHECK: arith.divf %{{.*}} fastmath<
  %rough = arith.divf %t, %t : !tile
  // One unit of error would change a floor by a whole number.
  // CHECK: arith.divf %{{[0-9]+}}, %{{[0-9]+}} : tensor
  %exact = arith.divf %t, %t : !tile
  %whole = math.floor %exact : !tile
  %s = arith.addf %rough, %whole : !tile
  attn.store %s, %y[%r, %r] : !tile, !y[!r, !r]
}
