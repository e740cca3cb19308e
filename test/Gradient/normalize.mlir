// RUN: attn-opt %s --attn-derive=step=normalize | FileCheck %s

!rows = !attn.range<128, rows>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!vector = !attn.view<f32[N]>

// Each iteration loads the gain itself, so that it has a gradient of its own for it.
// CHECK-NOT: attn.load
// CHECK: attn.forall
// CHECK: attn.load %x
attn.kernel @k(%x: !vector) -> (%y: !vector) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %gain = attn.load %x[%zero] : !vector[i64] -> f32
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %gains = attn.broadcast %gain : f32 -> !column
    attn.store %gains, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
