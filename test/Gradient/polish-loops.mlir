// RUN: attn-opt %s --attn-derive=step=polish-loops | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!vector = !attn.view<f32[N]>
!matrix = !attn.view<f32[N, N]>

// A factor that is the same in each block is applied once, after the loop.
// CHECK: %[[SUM:.*]] = attn.for
// CHECK-NOT: arith.mulf
// CHECK: attn.yield
// CHECK: arith.mulf %[[SUM]]
attn.kernel @k(%x: !matrix, %scale: f32) -> (%y: !vector) stage(open) {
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
      %scales = attn.broadcast %scale : f32 -> !column
      %term = arith.mulf %own, %scales : !column
      %next = arith.addf %so_far, %term : !column
      attn.yield %next : !column
    }
    attn.store %last, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
