// RUN: attn-opt %s --attn-derive=step=factor-dots | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!left = tensor<128x16xf16, #attn.axes<rows, _>>
!right = tensor<16x128xf16, #attn.axes<_, cols>>

// The value stays. Its slope has a dot for the left operand with the factor, and one for the right.
// CHECK: arith.truncf
// CHECK: attn.for {{%}}
// CHECK: %[[VALUE:.*]] = arith.mulf
// CHECK-COUNT-2: attn.dot
// CHECK: %[[SLOPE:.*]] = arith.addf
// CHECK: attn.detach %[[VALUE]]{{.*}}%[[SLOPE]]
attn.kernel @k(%q: !attn.view<f16[N, 16]>, %k: !attn.view<f16[16, N]>, %c: !attn.view<f32[N]>)
    -> (%y: !attn.view<f32[N, N]>) stage(open) {
  %zero = arith.constant 0 : i64
  %width = arith.constant 16 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %all = attn.range %zero to %width : <16>
    %query = attn.load %q[%rows, %all] : <f16[N, 16]>[!rows, !attn.range<16>] -> !left
    %factor = attn.load %c[%rows] : <f32[N]>[!rows] -> !column
    attn.for %keys : !attn.domain<!cols> {
    ^bb0(%cols: !cols):
      %key = attn.load %k[%all, %cols] : <f16[16, N]>[!attn.range<16>, !cols] -> !right
      %product = attn.dot %query, %key : !left, !right -> !scores
      %factors = attn.broadcast %factor : !column -> !scores
      %s = arith.mulf %product, %factors : !scores
      attn.store %s, %y[%rows, %cols] : !scores, <f32[N, N]>[!rows, !cols]
      attn.yield
    }
    attn.yield
  }
}
