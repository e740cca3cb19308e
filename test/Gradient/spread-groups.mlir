// RUN: attn-opt %s --attn-derive="step=spread-groups inputs=x" | FileCheck %s

!rows = !attn.range<128, rows>
!all = !attn.range<64>
!half = tensor<128x64xf16, #attn.axes<rows, _>>
!sum = tensor<128x64xf32, #attn.axes<rows, _>>
!x = !attn.view<f16[G, N, 64]>
!given = !attn.view<f32[H, N, 64]>

// With several parts to a group, each adds to a temporary, which a last kernel rounds.
// CHECK: %[[SUM:.*]] = attn.for
// CHECK: scf.if
// CHECK: attn.store %[[SUM]] adds, %attn_sum
// CHECK: else
// CHECK: attn.store %{{.*}}, %d_x
// CHECK: attn.kernel {{.*}}runs = "extent
// CHECK: attn.load %attn_sum
// CHECK: attn.store %{{.*}}, %d_x
attn.kernel @k(%x: !x, %given: !given) -> (%d_x: !x) stage(open) {
  %zero = arith.constant 0 : i64
  %four = arith.constant 4 : i64
  %width = arith.constant 64 : i64
  %g = attn.size "G"
  %n = attn.size "N"
  %groups = attn.domain %zero to %g : <i64>
  %keys = attn.domain %zero to %n open rows : <!rows>
  %all = attn.range %zero to %width : <64>
  attn.forall %groups, %keys : !attn.domain<i64>, !attn.domain<!rows> {
  ^bb0(%group: i64, %rows: !rows):
    %first = arith.muli %group, %four : i64
    %stop = arith.addi %first, %four : i64
    %heads = attn.domain %first to %stop {longest = 4} : <i64>
    %zeros = arith.constant dense<0.0> : !sum
    %sum = attn.for %heads : !attn.domain<i64> carrying(%zeros : !sum) -> !sum {
    ^bb0(%head: i64, %before: !sum):
      %term = attn.load %given[%head, %rows, %all] : !given[i64, !rows, !all] -> !sum
      %after = arith.addf %before, %term : !sum
      attn.yield %after : !sum
    }
    %rounded = arith.truncf %sum : !sum to !half
    attn.store %rounded, %d_x[%group, %rows, %all] : !half, !x[i64, !rows, !all]
    attn.yield
  }
}
