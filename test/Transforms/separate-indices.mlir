// RUN: attn-opt %s --attn-separate-indices --canonicalize | FileCheck %s

!r = !attn.range<64>
!indices = tensor<64x64xi64>
!y = !attn.view<i1[N, N]>

// `cols // 8 <= rows` becomes `cols < (rows + 1) * 8`, which takes no division.
// CHECK-NOT: attn.div
// CHECK: arith.muli {{.*}} tensor<64x1xi64>
// CHECK: arith.cmpi slt
attn.kernel @k() -> (%y: !y) stage(sized) {
  %zero = arith.constant 0 : i64
  %eight = arith.constant dense<8> : tensor<1x64xi64>
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %rows = attn.iota %r : !r -> tensor<64x1xi64>
  %cols = attn.iota %r : !r -> tensor<1x64xi64>
  %groups = attn.div %cols, %eight : tensor<1x64xi64>
  %left = attn.broadcast %groups : tensor<1x64xi64> -> !indices
  %right = attn.broadcast %rows : tensor<64x1xi64> -> !indices
  %mask = arith.cmpi sle, %left, %right : !indices
  attn.store %mask, %y[%r, %r] : tensor<64x64xi1>, !y[!r, !r]
}
