// RUN: attn-opt %s --attn-derive="step=cut-pieces inputs=x workspace-bytes=65536" | FileCheck %s

!rows = !attn.range<128, rows>
!all = !attn.range<128>
!tile = tensor<128x128xf16, #attn.axes<rows, _>>
!x = !attn.view<f16[H, N, 128]>
!kept = !attn.view<f16[H, 1, N, 128]>

// The kernel runs once for each piece of heads, and counts the temporary's heads from the piece's first.
// CHECK: attn.kernel @k_backward{{.*}}%kept: !attn.view<f16["extent{{.*}}runs = "extent
// CHECK: arith.constant 65536
// CHECK: attn.run
// CHECK: ^bb0(%[[HEAD:.*]]: i64,
// CHECK: %[[OWN:.*]] = arith.subi %[[HEAD]]
// CHECK: attn.store %{{.*}}, %kept[%[[OWN]], {{.*}}sparse
attn.kernel @k(%x: !x) -> (%kept: !kept) stage(open) {
  %zero = arith.constant 0 : i64
  %width = arith.constant 128 : i64
  %h = attn.size "H"
  %n = attn.size "N"
  %heads = attn.domain %zero to %h : <i64>
  %keys = attn.domain %zero to %n open rows : <!rows>
  %all = attn.range %zero to %width : <128>
  attn.forall %heads, %keys : !attn.domain<i64>, !attn.domain<!rows> {
  ^bb0(%head: i64, %rows: !rows):
    %tile = attn.load %x[%head, %rows, %all] : !x[i64, !rows, !all] -> !tile
    attn.store %tile, %kept[%head, %zero, %rows, %all] {sparse} : !tile, !kept[i64, i64, !rows, !all]
    attn.yield
  }
}
