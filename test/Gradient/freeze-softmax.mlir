// RUN: attn-opt %s --attn-derive=step=freeze-softmax | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!softmax = !attn.softmax<128, #attn.axes<rows, _>>
!vector = !attn.view<f32[N]>
!matrix = !attn.view<f32[N, N]>

// With the final reference as a constant, a second loop only adds exponentials.
// CHECK: attn.softmax.step
// CHECK: attn.softmax.parts
// CHECK: attn.for
// CHECK-NOT: attn.softmax.step
// CHECK: math.exp2
// CHECK: attn.reduce sum
attn.kernel @k(%x: !matrix) -> (%y: !vector) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %start = attn.softmax.init : !softmax
    %last = attn.for %keys : !attn.domain<!cols> carrying(%start : !softmax) -> !softmax {
    ^bb0(%cols: !cols, %state: !softmax):
      %s = attn.load %x[%rows, %cols] : !matrix[!rows, !cols] -> !scores
      %next, %weights, %factor = attn.softmax.step %state, %s : !softmax, !scores -> !scores
      attn.yield %next : !softmax
    }
    %lse = attn.softmax.lse %last : !softmax -> !column
    attn.store %lse, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
