// RUN: attn-opt %s --attn-prepare-operands | FileCheck %s
// RUN: sed s/prepare=1/prepare=0/ %s | attn-opt --attn-prepare-operands | FileCheck %s --check-prefix=OFF

!rows = !attn.range<128, rows>
!cols = !attn.range<128, cols>
!all = !attn.range<64>
!q = tensor<128x64xf16, #attn.axes<rows, _>>
!k = tensor<128x64xf16, #attn.axes<cols, _>>
!scores = tensor<128x128xf32, #attn.axes<rows, cols>>
!narrow = !attn.view<f8E4M3FN[N, 64]>
!y = !attn.view<f32[N, N]>

// Each tile of rows would widen all keys again, so a first kernel widens them once.
// CHECK: attn.load %k[{{.*}}f8E4M3FN
// CHECK: attn.store {{.*}}, %[[WIDE:[a-z_0-9.]+]][{{.*}} <f16[
// CHECK: attn.kernel @k(
// CHECK: attn.load %[[WIDE]][
// OFF-NOT: attn.program
attn.kernel @k(%q: !attn.view<f16[N, 64]>, %k: !narrow) -> (%y: !y) stage(open)
    attributes {schedule = #attn.schedule<prepare=1>} {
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
      %key = attn.load %k[%cols, %all] : !narrow[!cols, !all] -> !k
      %kt = attn.transpose %key : !k
      %s = attn.dot %query, %kt : !q, tensor<64x128xf16, #attn.axes<_, cols>> -> !scores
      attn.store %s, %y[%rows, %cols] : !scores, !y[!rows, !cols]
      attn.yield
    }
    attn.yield
  }
}
