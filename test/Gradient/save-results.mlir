// RUN: attn-opt %s --attn-derive=step=save-results | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!vector = !attn.view<f32[N]>
!matrix = !attn.view<f32[N, N]>

// The backward kernel loads the loop's result, and keeps the loop only as its stand-in.
// CHECK-LABEL: attn.kernel @k_forward
// CHECK: %[[SUM:.*]] = attn.for
// CHECK: attn.store %[[SUM]], %attn_saved
// CHECK-LABEL: attn.kernel @k_backward
// CHECK: %[[AGAIN:.*]] = attn.for
// CHECK: %[[SAVED:.*]] = attn.load %attn_saved
// CHECK: attn.detach %[[SAVED]] like %[[AGAIN]]
attn.kernel @k(%x: !matrix) -> (%y: !vector) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %start = arith.constant dense<0.0> : !column
    %last = attn.for %keys : !attn.domain<!cols> carrying(%start : !column) -> !column {
    ^bb0(%cols: !cols, %so_far: !column):
      %s = attn.load %x[%rows, %cols] : !matrix[!rows, !cols] -> !scores
      %own = attn.reduce sum %s : !scores -> !column
      %next = arith.addf %so_far, %own : !column
      attn.yield %next : !column
    }
    %e = math.exp %last : !column
    attn.store %e, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
