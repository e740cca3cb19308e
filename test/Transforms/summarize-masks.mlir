// RUN: attn-opt %s --attn-summarize-masks | FileCheck %s

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!all = !attn.range<64>
!q = tensor<128x64xf16, #attn.axes<rows, _>>
!k = tensor<128x64xf16, #attn.axes<cols, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!mask = tensor<128x128xi1, #attn.axes<rows, cols>>
!x = !attn.view<f16[H, N, 64]>
!y = !attn.view<f32[H, N, N]>

// The mask is read from memory and is the same for all heads, so a first kernel reads it once.
// CHECK: attn.kernel @k_summary({{.*}}summarizes
// CHECK: attn.load %visible
// CHECK: attn.kernel @k(
// CHECK: attn.summary
// CHECK: runs [@k_summary, @k]
attn.kernel @k(%x: !x, %visible: !attn.view<i1[N, N]>) -> (%y: !y) stage(open) {
  %zero = arith.constant 0 : i64
  %width = arith.constant 64 : i64
  %none = arith.constant dense<0xFF800000> : !scores
  %n = attn.size "N"
  %h = attn.size "H"
  %all = attn.range %zero to %width : <64>
  %heads = attn.domain %zero to %h : <i64>
  %queries = attn.domain %zero to %n open rows : <!rows>
  %keys = attn.domain %zero to %n open block : <!cols>
  attn.forall %heads, %queries : !attn.domain<i64>, !attn.domain<!rows> {
  ^bb0(%head: i64, %rows: !rows):
    %q = attn.load %x[%head, %rows, %all] : !x[i64, !rows, !all] -> !q
    attn.for %keys : !attn.domain<!cols> {
    ^bb0(%cols: !cols):
      %k = attn.load %x[%head, %cols, %all] : !x[i64, !cols, !all] -> !k
      %kt = attn.transpose %k : !k
      %s = attn.dot %q, %kt : !q, tensor<64x128xf16, #attn.axes<_, cols>> -> !scores
      %mask = attn.load %visible[%rows, %cols] : <i1[N, N]>[!rows, !cols] -> !mask
      %kept = arith.select %mask, %s, %none : !mask, !scores
      attn.store %kept, %y[%head, %rows, %cols] : !scores, !y[i64, !rows, !cols]
      attn.yield
    }
    attn.yield
  }
}
