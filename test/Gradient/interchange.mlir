// RUN: attn-opt %s --attn-derive=step=interchange | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!all = !attn.range<64>
!q = tensor<128x64xf16, #attn.axes<rows, _>>
!term = tensor<128x64xf32, #attn.axes<cols, _>>
!half = !attn.view<f16[N, 64]>
!wide = !attn.view<f32[N, 64]>

// All tiles of rows add to each tile of d_x. So those become parallel, and sum over the rows.
// CHECK-LABEL: attn.kernel @k_d_x
// CHECK: attn.forall {{.*}}cols>
// CHECK: %[[SUM:.*]] = attn.for {{.*}}rows>
// CHECK: attn.dot
// CHECK: attn.store %[[SUM]] adds, %d_x
attn.kernel @k(%x: !half, %w: !attn.view<f16[N, N]>) -> (%d_x: !wide) stage(open) attributes {zeroed = ["d_x"]} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  %width = arith.constant 64 : i64
  %all = attn.range %zero to %width : <64>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %q = attn.load %x[%rows, %all] : !half[!rows, !all] -> !q
    attn.for %keys : !attn.domain<!cols> {
    ^bb0(%cols: !cols):
      %weights = attn.load %w[%cols, %rows] : <f16[N, N]>[!cols, !rows] -> tensor<128x128xf16, #attn.axes<cols, rows>>
      %term = attn.dot %weights, %q : tensor<128x128xf16, #attn.axes<cols, rows>>, !q -> !term
      attn.store %term adds, %d_x[%cols, %all] : !term, !wide[!cols, !all]
      attn.yield
    }
    attn.yield
  }
}
