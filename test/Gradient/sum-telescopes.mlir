// RUN: attn-opt %s --attn-derive=step=sum-telescopes | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!vector = !attn.view<f32[N]>
!matrix = !attn.view<f32[N, N]>

// The first loop finds the maximum. The second only adds, and the maximum cancels from the result.
// CHECK: %[[PEAK:.*]]:2 = attn.for
// CHECK: arith.maximumf
// CHECK: attn.detach %[[PEAK]]#0 :
// CHECK: attn.for %
// CHECK-NEXT: ^bb0(%{{.*}}, %[[SUM:[^:]*]]: tensor
// CHECK-NOT: arith.maximumf
// CHECK: %[[TERM:.*]] = attn.reduce sum
// CHECK-NEXT: arith.addf %[[SUM]], %[[TERM]]
attn.kernel @k(%x: !matrix) -> (%y: !vector) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %least = arith.constant dense<0xFF800000> : !column
    %none = arith.constant dense<0.0> : !column
    %last:2 = attn.for %keys : !attn.domain<!cols> carrying(%least, %none : !column, !column) -> !column, !column {
    ^bb0(%cols: !cols, %peak: !column, %total: !column):
      %s = attn.load %x[%rows, %cols] : !matrix[!rows, !cols] -> !scores
      %own = attn.reduce max %s : !scores -> !column
      %top = arith.maximumf %peak, %own : !column
      %tops = attn.broadcast %top : !column -> !scores
      %less = arith.subf %s, %tops : !scores
      %weights = math.exp %less : !scores
      %rise = arith.subf %peak, %top : !column
      %shrink = math.exp %rise : !column
      %kept = arith.mulf %total, %shrink : !column
      %term = attn.reduce sum %weights : !scores -> !column
      %next = arith.addf %kept, %term : !column
      attn.yield %top, %next : !column, !column
    }
    %log = math.log %last#1 : !column
    %lse = arith.addf %last#0, %log : !column
    attn.store %lse, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
