// RUN: attn-opt %s --attn-derive | FileCheck %s
// RUN: attn-opt %s --attn-derive=deterministic | FileCheck %s --check-prefix=FIXED
// RUN: not attn-opt %s --attn-derive=inputs=y 2>&1 | FileCheck %s --check-prefix=ERROR

!r = !attn.range<128, rows>
!column = tensor<128x1xf32, #attn.axes<rows, _>>
!vector = !attn.view<f32[N]>

// Each iteration owns its part of d_x, but all of them add to d_w.
// CHECK-LABEL: attn.kernel @k_backward
// CHECK: %[[E:.*]] = math.exp
// CHECK: %[[D:.*]] = attn.load %d_y
// CHECK: %[[SLOPE:.*]] = arith.mulf %[[D]], %[[E]]
// CHECK: attn.reduce sum
// CHECK: attn.store %{{.*}} adds, %d_w
// CHECK: arith.mulf %[[SLOPE]],

// CHECK: attn.store %{{[0-9]+}}, %d_x
// CHECK: attn.program "k" (["x", "w", "d_y"]) -> (["d_x", "d_w"])

// FIXED-LABEL: attn.kernel @k_d_w
// FIXED: attn.for
// FIXED: attn.store {{.*}} adds, %d_w{{.*}}ordered

// ERROR: 'y' is no input that is a tensor of floats
attn.kernel @k(%x: !vector, %w: !attn.view<f32[1]>) -> (%y: !vector) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %tiles = attn.domain %zero to %n open rows : <!r>
  attn.forall %tiles : !attn.domain<!r> {
  ^bb0(%rows: !r):
    %tile = attn.load %x[%rows] : !vector[!r] -> !column
    %e = math.exp %tile : !column
    %gain = attn.load %w[%zero] : <f32[1]>[i64] -> f32
    %gains = attn.broadcast %gain : f32 -> !column
    %product = arith.mulf %e, %gains : !column
    attn.store %product, %y[%rows] : !column, !vector[!r]
    attn.yield
  }
}
