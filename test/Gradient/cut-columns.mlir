// RUN: attn-opt %s --attn-derive=step=cut-columns | FileCheck %s

!rows = !attn.range<64, rows>
!cols = !attn.range<64, cols>
!weights = tensor<64x64xf16, #attn.axes<rows, cols>>
!values = tensor<64x320xf16, #attn.axes<cols, _>>
!sum = tensor<64x320xf32, #attn.axes<rows, _>>

// Two consumers can share the first 256 columns, but not 320.
// CHECK: attn.for %
// CHECK-SAME: -> tensor<64x256xf32, {{.*}}>, tensor<64x64xf32,
// CHECK: attn.slice %{{.*}}[0]
// CHECK: attn.slice %{{.*}}[256]
// CHECK: attn.store {{.*}} : tensor<64x256xf32
// CHECK: attn.store {{.*}} : tensor<64x64xf32
attn.kernel @k(%w: !attn.view<f16[N, N]>, %v: !attn.view<f16[N, 320]>) -> (%y: !attn.view<f32[N, 320]>) stage(open) {
  %zero = arith.constant 0 : i64
  %width = arith.constant 320 : i64
  %n = attn.size "N"
  %queries = attn.domain %zero to %n : <!rows>
  %keys = attn.domain %zero to %n : <!cols>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %all = attn.range %zero to %width : <320>
    %none = arith.constant dense<0.0> : !sum
    %last = attn.for %keys : !attn.domain<!cols> carrying(%none : !sum) -> !sum {
    ^bb0(%cols: !cols, %so_far: !sum):
      %left = attn.load %w[%rows, %cols] : <f16[N, N]>[!rows, !cols] -> !weights
      %right = attn.load %v[%cols, %all] : <f16[N, 320]>[!cols, !attn.range<320>] -> !values
      %product = attn.dot %left, %right : !weights, !values -> !sum
      %next = arith.addf %so_far, %product : !sum
      attn.yield %next : !sum
    }
    attn.store %last, %y[%rows, %all] : !sum, <f32[N, 320]>[!rows, !attn.range<320>]
    attn.yield
  }
}
