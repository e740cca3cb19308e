// RUN: attn-opt %s --attn-derive=step=flatten-branches | FileCheck %s
// RUN: sed 's/yield %zeros/yield %ones/' %s | attn-opt --attn-derive=step=flatten-branches | FileCheck %s --check-prefix=KEPT

!cols = !attn.range<64, cols>
!all = !attn.range<64>
!half = tensor<64x64xf16, #attn.axes<cols, _>>
!square = tensor<64x64xf16>
!sum = tensor<64x64xf32, #attn.axes<cols, _>>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

// CHECK: attn.for
// CHECK: %[[FLAG:.*]] = attn.load %flags
// CHECK: attn.skip
// CHECK-NOT: scf.if
// CHECK: attn.dot
// CHECK-NOT: scf.if
// CHECK: attn.store {{.*}} adds, %y

// A block that adds something on both sides cannot be skipped.
// KEPT-NOT: attn.skip
// KEPT: scf.if
attn.kernel @k(%x: !x, %flags: !attn.view<f32[N]>) -> (%y: !y, %z: !attn.view<f32[64, 64]>) stage(open)
    attributes {zeroed = ["y"]} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %width = arith.constant 64 : i64
  %half = arith.constant 0.5 : f32
  %n = attn.size "N"
  %all = attn.range %zero to %width : <64>
  %once = attn.domain %zero to %one : <i64>
  %keys = attn.domain %zero to %n : <!cols>
  %zeros = arith.constant dense<0.0> : tensor<64x64xf32>
  %ones = arith.constant dense<1.0> : tensor<64x64xf32>
  attn.forall %once : !attn.domain<i64> {
  ^bb0(%i: i64):
    %first = attn.load %x[%all, %all] : !x[!all, !all] -> !square
    %sum = attn.for %keys : !attn.domain<!cols> carrying(%zeros : tensor<64x64xf32>) -> tensor<64x64xf32> {
    ^bb0(%cols: !cols, %before: tensor<64x64xf32>):
      %start, %stop = attn.ends %cols : !cols
      %flag = attn.load %flags[%start] : <f32[N]>[i64] -> f32
      %wanted = arith.cmpf ogt, %flag, %half : f32
      %term = scf.if %wanted -> tensor<64x64xf32> {
        %key = attn.load %x[%cols, %all] : !x[!cols, !all] -> !half
        %product = attn.dot %key, %first : !half, !square -> !sum
        attn.store %product adds, %y[%cols, %all] : !sum, !y[!cols, !all]
        %flipped = attn.transpose %key : !half
        %own = attn.dot %flipped, %key : tensor<64x64xf16, #attn.axes<_, cols>>, !half -> tensor<64x64xf32>
        scf.yield %own : tensor<64x64xf32>
      } else {
        scf.yield %zeros : tensor<64x64xf32>
      }
      %after = arith.addf %before, %term : tensor<64x64xf32>
      attn.yield %after : tensor<64x64xf32>
    }
    attn.store %sum, %z[%all, %all] : tensor<64x64xf32>, <f32[64, 64]>[!all, !all]
    attn.yield
  }
}
