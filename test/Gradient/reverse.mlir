// RUN: attn-opt %s --attn-derive=step=reverse | FileCheck %s

!rows = !attn.range<128, rows>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!vector = !attn.view<f32[N]>

// The store becomes a load of its gradient, and the load an add-store.
// CHECK: %[[E:.*]] = math.exp
// CHECK: %[[D:.*]] = attn.load %d_y
// CHECK: %[[SLOPE:.*]] = arith.mulf %[[D]], %[[E]]
// CHECK: attn.store %[[SLOPE]] adds, %d_x
attn.kernel @k(%x: !vector) -> (%y: !vector) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %t = attn.load %x[%rows] : !vector[!rows] -> !column
    %e = math.exp %t : !column
    attn.store %e, %y[%rows] : !column, !vector[!rows]
    attn.yield
  }
}
