// RUN: attn-opt %s --attn-derive=step=pin-cuts | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!vector = !attn.view<f32[N]>
!matrix = !attn.view<f32[N, N]>

// A square of each block's sum depends on the blocks, so they get the schedule's size.
// CHECK: attn.domain {{.*}} open rows
// CHECK: attn.domain %{{[a-z0-9_]+}} to %{{[0-9]+}} : <!attn.range<32, cols>>
attn.kernel @k(%x: !matrix) -> (%y: !vector) stage(open) attributes {schedule = #attn.schedule<block=32>} {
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
      %square = arith.mulf %own, %own : !column
      %next = arith.addf %so_far, %square : !column
      attn.yield %next : !column
    }
    attn.store %last, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
