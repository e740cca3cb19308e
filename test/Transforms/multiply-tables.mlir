// RUN: attn-opt %s --attn-multiply-tables | FileCheck %s
// RUN: sed 's/N, 24]/N, 300]/' %s | attn-opt --attn-multiply-tables | FileCheck %s --check-prefix=WIDE

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!all = !attn.range<64>
!q = tensor<128x64xf16, #attn.axes<rows, _>>
!k = tensor<64x128xf16, #attn.axes<_, cols>>
!row = tensor<1x128xi64, #attn.axes<_, cols>>
!indices = tensor<128x128xi64, #attn.axes<rows, cols>>
!bias = tensor<128x128xf16, #attn.axes<rows, cols>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!table = !attn.view<f16[N, 24]>
!y = !attn.view<f32[N, N]>

// First kernels pad the table to a multiple of 16, and give each key a row with a 1 at its entry.
// CHECK: attn.kernel @k_pads_t({{.*}}f16[N, 32]
// CHECK: attn.kernel @k_marks_t(

// A copy still gathers, for calls with an entry that 0 does not cancel.
// CHECK: attn.kernel @k_gathers({{.*}}fallback
// CHECK: attn.gather %t

// CHECK: attn.kernel @k(
// CHECK: %[[S:.*]] = attn.dot
// CHECK-NOT: attn.gather
// CHECK: %[[BIAS:.*]] = attn.dot {{.*}} tensor<128x32xf16
// CHECK: arith.addf %[[S]], %[[BIAS]]

// WIDE-NOT: attn.program
// WIDE: attn.gather %t
attn.kernel @k(%q: !attn.view<f16[N, 64]>, %k: !attn.view<f16[64, N]>, %ids: !attn.view<si32[N]>, %t: !table) -> (%y: !y)
    stage(open) attributes {schedule = #attn.schedule<block=128>} {
  %zero = arith.constant 0 : i64
  %width = arith.constant 64 : i64
  %n = attn.size "N"
  %all = attn.range %zero to %width : <64>
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %query = attn.load %q[%rows, %all] : <f16[N, 64]>[!rows, !all] -> !q
    attn.for %keys : !attn.domain<!cols> {
    ^bb0(%cols: !cols):
      %key = attn.load %k[%all, %cols] : <f16[64, N]>[!all, !cols] -> !k
      %s = attn.dot %query, %key : !q, !k -> !scores
      %own = attn.iota %rows : !rows -> tensor<128x1xi64, #attn.axes<rows, _>>
      %i = attn.broadcast %own : tensor<128x1xi64, #attn.axes<rows, _>> -> !indices
      %column = attn.load %ids[%cols] : <si32[N]>[!cols] -> tensor<128x1xi64, #attn.axes<cols, _>>
      %entries = attn.transpose %column : tensor<128x1xi64, #attn.axes<cols, _>>
      %j = attn.broadcast %entries : !row -> !indices
      %narrow = attn.gather %t[%i, %j] : !table[!indices, !indices] -> !bias
      %bias = arith.extf %narrow : !bias to !scores
      %sum = arith.addf %s, %bias : !scores
      attn.store %sum, %y[%rows, %cols] : !scores, !y[!rows, !cols]
      attn.yield
    }
    attn.yield
  }
}
