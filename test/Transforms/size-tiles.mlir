// RUN: attn-opt %s --attn-size-tiles --canonicalize | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>

!row = tensor<1x128xf32, #attn.axes<_, cols>>
!sum = tensor<1x1xf32>

// CHECK-LABEL: @sum
attn.kernel @sum(%x: !attn.view<f32[N]>) -> (%y: !attn.view<f32[N]>) stage(open) attributes {schedule = #attn.schedule<consumers=1,block=32>} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %all = attn.domain %zero to %n open rows : <!rows>
  // CHECK: attn.parallel
  // CHECK: attn.range %{{.*}} : <64>
  attn.forall %all : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %none = arith.constant dense<0.0> : !sum
    %blocks = attn.domain %zero to %n reversed open block : <!cols>
    // CHECK: scf.for
    // CHECK: arith.subi
    // CHECK: %[[COLS:.*]] = attn.range %{{.*}} : <32>
    %total = attn.for %blocks : !attn.domain<!cols> carrying(%none : !sum) -> !sum {
    ^bb0(%cols: !cols, %so_far: !sum):
      %t = attn.load %x[%cols] : <f32[N]>[!cols] -> !row
      %e = math.exp %t : !row
      // The tail must not count.
      // CHECK: attn.exists %[[COLS]]
      // CHECK: %[[KEPT:.*]] = arith.select
      // CHECK: attn.reduce sum %[[KEPT]] : tensor<1x32xf32>
      %s = attn.reduce sum %e : !row -> !sum
      %next = arith.addf %so_far, %s : !sum
      attn.yield %next : !sum
    }
    %column = attn.broadcast %total : !sum -> tensor<128x1xf32, #attn.axes<rows, _>>
    // CHECK: attn.store {{.*}} : tensor<64x1xf32>
    attn.store %column, %y[%rows] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[N]>[!rows]
    attn.yield
  }
}
