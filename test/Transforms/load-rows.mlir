// RUN: attn-opt %s --attn-load-rows --canonicalize | FileCheck %s

!r = !attn.range<64>
!indices = tensor<64x64xi64>
!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: !x, %ids: !attn.view<si32[N]>) -> (%y: !x) stage(sized) {
  %zero = arith.constant 0 : i64
  %width = arith.constant 64 : i64
  %r = attn.range %zero to %width : <64>
  // CHECK: %[[IDS:.*]] = attn.load %ids
  %own = attn.load %ids[%r] : <si32[N]>[!r] -> tensor<64x1xi64>
  %rows = attn.broadcast %own : tensor<64x1xi64> -> !indices
  %positions = attn.iota %r : !r -> tensor<1x64xi64>
  %cols = attn.broadcast %positions : tensor<1x64xi64> -> !indices
  // CHECK: attn.load %x[%[[IDS]], %{{.*}}] : {{.*}}[tensor<64x1xi64>, !attn.range<64>]
  %whole_rows = attn.gather %x[%rows, %cols] : !x[!indices, !indices] -> !half
  // CHECK: attn.gather
  %columns = attn.gather %x[%cols, %rows] : !x[!indices, !indices] -> !half
  %sum = arith.addf %whole_rows, %columns : !half
  attn.store %sum, %y[%r, %r] : !half, !x[!r, !r]
}
