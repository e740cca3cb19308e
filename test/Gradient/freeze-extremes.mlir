// RUN: attn-opt %s --attn-derive=step=freeze-extremes | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!vector = !attn.view<f32[N]>
!matrix = !attn.view<f32[N, N]>

// Once it is known where the maximum lies, the loop only adds the element at that position.
// CHECK: attn.for
// CHECK: arith.maximumf
// CHECK: attn.for
// CHECK: arith.cmpf oeq
// CHECK: attn.reduce sum
// CHECK: arith.addf
attn.kernel @k(%x: !matrix) -> (%y: !vector) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %start = arith.constant dense<0xFF800000> : !column
    %last = attn.for %keys : !attn.domain<!cols> carrying(%start : !column) -> !column {
    ^bb0(%cols: !cols, %so_far: !column):
      %s = attn.load %x[%rows, %cols] : !matrix[!rows, !cols] -> !scores
      %own = attn.reduce max %s : !scores -> !column
      %next = arith.maximumf %so_far, %own : !column
      attn.yield %next : !column
    }
    attn.store %last, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
