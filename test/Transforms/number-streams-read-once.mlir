// RUN: attn-opt %s --attn-number-streams | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: !x, %shared: !x, %count: i32) -> (%y: !x) stage(sized) {
  %zero = arith.constant 0 : i64
  %size = arith.constant 64 : i64
  %n = attn.size "N"
  %all = attn.range %zero to %size : <64>
  attn.parallel %i in %count {
    %wide = arith.extui %i : i32 to i64
    %first = arith.muli %wide, %size : i64
    %rows = attn.range %first to %n : <64>
    // CHECK: attn.load %x{{.*}} {read_once, stream = 0 : i32}
    %own = attn.load %x[%rows, %all] : !x[!r, !r] -> !half
    // CHECK: attn.load %shared[{{[^]]*}}] {stream = 1 : i32} :
    %common = attn.load %shared[%all, %all] : !x[!r, !r] -> !half
    %sum = arith.addf %own, %common : !half
    attn.store %sum, %y[%rows, %all] : !half, !x[!r, !r]
  }
}
