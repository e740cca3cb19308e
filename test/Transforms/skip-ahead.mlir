// RUN: attn-opt %s --attn-skip-blocks --canonicalize | FileCheck %s
// RUN: sed s/skip=1/skip=0/ %s | attn-opt --attn-skip-blocks --canonicalize | FileCheck %s

!r = !attn.range<64>
!tile = tensor<64x64xf32>
!y = !attn.view<f32[N, 64]>

// The condition of a skip moves into the classifier. It is part of the program's meaning, so no schedule drops it.
// CHECK: attn.sweep {{.*}} classify {
// CHECK: attn.load %times
// CHECK: } do {
// CHECK-NOT: {{attn.skip|%times}}
// CHECK: attn.store
attn.kernel @k(%times: !attn.view<f32[N]>, %count: i32) -> (%y: !y) stage(sized)
    attributes {schedule = #attn.schedule<skip=1>, zeroed = ["y"]} {
  %zero = arith.constant 0 : i64
  %none = arith.constant 0.0 : f32
  %ones = arith.constant dense<1.0> : !tile
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  attn.parallel %i in %c1 {
    scf.for %j = %c0 to %count step %c1 : i32 {
      %wide = arith.extui %j : i32 to i64
      %listed = attn.load %times[%wide] : <f32[N]>[i64] -> f32
      %never = arith.cmpf oeq, %listed, %none : f32
      attn.skip %never
      attn.store %ones adds, %y[%r, %r] : !tile, !y[!r, !r]
    }
  }
}
