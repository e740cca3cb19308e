// RUN: attn-opt %s --attn-halve-dots --canonicalize | FileCheck %s
// RUN: sed s/stages=1/stages=2/ %s | attn-opt --attn-halve-dots | FileCheck %s --check-prefix=DEEP

!r = !attn.range<64>
!all = !attn.range<512>
!wide = tensor<64x512xf16>
!x = !attn.view<f16[N, 512]>
!y = !attn.view<f32[N, 64]>

// CHECK: %[[FIRST:.*]] = attn.dot {{.*}} tensor<256x64xf16> ->
// CHECK: attn.dot {{.*}} plus %[[FIRST]] {{.*}} tensor<256x64xf16> ->
// With two buffers, the next tile loads anyway.
// DEEP: attn.dot {{.*}} tensor<512x64xf16> ->
attn.kernel @k(%x: !x, %count: i32) -> (%y: !y) stage(sized) attributes {schedule = #attn.schedule<stages=1>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant 0 : i64
  %width = arith.constant 512 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %all = attn.range %zero to %width : <512>
  %q = attn.load %x[%r, %all] : !x[!r, !all] -> !wide
  scf.for %j = %c0 to %count step %c1 : i32 {
    %k = attn.load %x[%r, %all] : !x[!r, !all] -> !wide
    %kt = attn.transpose %k : !wide
    %s = attn.dot %q, %kt : !wide, tensor<512x64xf16> -> tensor<64x64xf32>
    attn.store %s, %y[%r, %r] : tensor<64x64xf32>, !y[!r, !r]
  }
}
