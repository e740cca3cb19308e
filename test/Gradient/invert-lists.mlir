// RUN: attn-opt %s --attn-derive=step=invert-lists | FileCheck %s
// RUN: sed 's/muli %entry, %width/addi %entry, %width/' %s | attn-opt --attn-derive=step=invert-lists \
// RUN:   | FileCheck %s --check-prefix=KEPT

!rows = !attn.range<64, rows>
!cols = !attn.range<64, cols>
!all = !attn.range<64>
!own = tensor<64x64xf16, #attn.axes<rows, _>>
!key = tensor<64x64xf16, #attn.axes<cols, _>>
!sum = tensor<64x64xf32, #attn.axes<cols, _>>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

// A first kernel counts how often each tile of rows lists each block.
// CHECK: attn.kernel @k_count
// CHECK: attn.gather %list
// CHECK: attn.scatter {{.*}}%attn_listed

// The loop visits all blocks, and its term counts that many times.
// CHECK: attn.kernel @k_backward(
// CHECK-NOT: attn.span
// CHECK: %[[TIMES:.*]] = attn.load %attn_listed
// CHECK: %[[NEVER:.*]] = arith.cmpf oeq, %[[TIMES]]
// CHECK: attn.skip %[[NEVER]]
// CHECK: attn.broadcast %[[TIMES]]
// CHECK: attn.store {{.*}} adds, %y

// Spans that may start anywhere are no blocks.
// KEPT-NOT: attn_listed
// KEPT: attn.span
attn.kernel @k(%x: !x, %list: !attn.view<si32[R, L]>) -> (%y: !y) stage(open) attributes {zeroed = ["y"]} {
  %zero = arith.constant 0 : i64
  %width = arith.constant 64 : i64
  %n = attn.size "N"
  %l = attn.size "L"
  %all = attn.range %zero to %width : <64>
  %queries = attn.domain %zero to %n : <!rows>
  %entries = attn.domain %zero to %l : <i64>
  attn.forall %queries : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %start, %stop = attn.ends %rows : !rows
    %tile = attn.div %start, %width : i64
    %query = attn.load %x[%rows, %all] : !x[!rows, !all] -> !own
    %flipped = attn.transpose %query : !own
    %gram = attn.dot %flipped, %query : tensor<64x64xf16, #attn.axes<_, rows>>, !own -> tensor<64x64xf32>
    %right = arith.truncf %gram : tensor<64x64xf32> to tensor<64x64xf16>
    attn.for %entries : !attn.domain<i64> {
    ^bb0(%i: i64):
      %entry = attn.load %list[%tile, %i] : <si32[R, L]>[i64, i64] -> i64
      %first = arith.muli %entry, %width : i64
      %cols = attn.span %first to %n : <64, cols>
      %key = attn.load %x[%cols, %all] : !x[!cols, !all] -> !key
      %term = attn.dot %key, %right : !key, tensor<64x64xf16> -> !sum
      attn.store %term adds, %y[%cols, %all] : !sum, !y[!cols, !all]
      attn.yield
    }
    attn.yield
  }
}
