// RUN: attn-opt %s --attn-fuse-tiles --canonicalize | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!mask = tensor<64x64xi1>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !x, %z: !x, %visible: !attn.view<i1[N, 64]>, %scale: f32) -> (%y: !y) stage(sized) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %t = attn.load %x[%r, %r] : !x[!r, !r] -> !half
  %other = attn.load %z[%r, %r] : !x[!r, !r] -> !half
  // CHECK: %[[MASK:.*]] = attn.load %visible
  %m = attn.load %visible[%r, %r] : <i1[N, 64]>[!r, !r] -> !mask
  // CHECK: %[[OLD:.*]] = attn.dot
  %old = attn.dot %t, %other : !half, !half -> !tile
  %state = attn.softmax.init : <64>
  // CHECK: %[[S:.*]] = attn.dot
  %s = attn.dot %t, %t : !half, !half -> !tile
  %scales = attn.broadcast %scale : f32 -> !tile
  %scaled = arith.mulf %s, %scales : !tile
  %hidden = arith.constant dense<0xFF800000> : !tile
  %masked = arith.select %m, %scaled, %hidden : !mask, !tile
  // CHECK-NEXT: attn.softmax.step %{{.*}}, %[[S]] scale %scale mask %[[MASK]] {{.*}} -> tensor<64x64xf16>
  %next, %w, %factor = attn.softmax.step %state, %masked : <64>, !tile -> !tile
  %narrow = arith.truncf %w : !tile to !half
  // CHECK-NEXT: attn.dot %weights, %{{.*}} plus %[[OLD]]
  %part = attn.dot %narrow, %t : !half, !half -> !tile
  %sum = arith.addf %old, %part : !tile
  // CHECK-NEXT: attn.store
  attn.store %sum, %y[%r, %r] : !tile, !y[!r, !r]
}

// CHECK-LABEL: @quotients
attn.kernel @quotients(%block: i64) -> (%y: !attn.view<si64[N]>, %z: !attn.view<si64[N]>) stage(sized) {
  %size = arith.constant 64 : i64
  %divisor = arith.constant dense<128> : tensor<64x1xi64>
  %n = attn.size "N"
  %first = arith.muli %block, %size : i64
  %aligned = attn.range %first to %n : <64>
  %i = attn.iota %aligned : <64> -> tensor<64x1xi64>
  // CHECK: attn.div %{{.*}} : i64
  %once = attn.div %i, %divisor : tensor<64x1xi64>
  attn.store %once, %y[%aligned] : tensor<64x1xi64>, <si64[N]>[!r]
  %any = attn.range %block to %n : <64>
  %j = attn.iota %any : <64> -> tensor<64x1xi64>
  // CHECK: attn.div %{{.*}} : tensor<64x1xi64>
  %each = attn.div %j, %divisor : tensor<64x1xi64>
  attn.store %each, %z[%any] : tensor<64x1xi64>, <si64[N]>[!r]
}
