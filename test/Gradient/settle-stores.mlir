// RUN: attn-opt %s --attn-derive="step=settle-stores inputs=x" | FileCheck %s

!rows = !attn.range<128, rows>
!all = !attn.range<64>
!sum = tensor<128x64xf32, #attn.axes<rows, _>>
!half = !attn.view<f16[N, 64]>
!wide = !attn.view<f32[N, 64]>

// Each iteration owns its rows, so it can round them to the input's type and store them plainly.
// CHECK: %[[ROUNDED:.*]] = arith.truncf
// CHECK: attn.store %[[ROUNDED]], %d_x{{.*}}<f16[N, 64]>
attn.kernel @k(%x: !half, %given: !wide) -> (%d_x: !wide) stage(open) attributes {zeroed = ["d_x"]} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n open rows : <!rows>
  %width = arith.constant 64 : i64
  %all = attn.range %zero to %width : <64>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %d = attn.load %given[%rows, %all] : !wide[!rows, !all] -> !sum
    attn.store %d adds, %d_x[%rows, %all] : !sum, !wide[!rows, !all]
    attn.yield
  }
}
