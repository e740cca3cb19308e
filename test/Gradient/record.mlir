// RUN: attn-opt %s --attn-derive=step=record | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!vector = !attn.view<f32[N]>
!matrix = !attn.view<f32[N, N]>

// The order of the blocks matters, so a first kernel stores what each block starts from.
// CHECK-LABEL: attn.kernel @k_record
// CHECK: ^bb0(%{{.*}}: !attn.range<64, cols>, %[[CARRIED:.*]]: tensor
// CHECK: attn.store %[[CARRIED]], %attn_tape
// CHECK-NOT: %y[
// CHECK-LABEL: attn.kernel @k_backward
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
      %both = arith.addf %so_far, %own : !column
      %next = math.tanh %both : !column
      attn.yield %next : !column
    }
    attn.store %last, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
