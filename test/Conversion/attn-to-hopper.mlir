// RUN: attn-opt %s --attn-number-streams --attn-make-persistent --convert-attn-to-hopper | FileCheck %s
// RUN: not attn-opt %s --attn-make-persistent --convert-attn-to-hopper 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: error: 'attn.load' op must be numbered first, by attn-number-streams

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>

// CHECK-DAG: %[[RING:.*]] = hopper.ring "k" : <3, tensor<64x64xf16>>
attn.kernel @k(%q: !x, %k: !x, %count: i32) -> (%y: !x) stage(sized) attributes {schedule = #attn.schedule<consumers=1,stages=3>} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %none = arith.constant dense<0.0> : !tile
  attn.parallel %i in %c1 {
    // CHECK: %[[Q:.*]] = hopper.fetch %{{.*}}, %q[
    %query = attn.load %q[%r, %r] : !x[!r, !r] -> !half
    %sum = scf.for %j = %c0 to %count step %c1 iter_args(%acc = %none) -> !tile : i32 {
      // CHECK: %[[K:.*]] = hopper.fetch %[[RING]], %k[
      %keys = attn.load %k[%r, %r] : !x[!r, !r] -> !half
      %flipped = attn.transpose %keys : !half
      // CHECK: %[[DOT:.*]] = hopper.mma %[[Q]], %[[K]] transpose plus
      // CHECK-NEXT: hopper.await %[[DOT]]
      // CHECK-NEXT: hopper.release %[[K]]
      %next = attn.dot %query, %flipped plus %acc : !half, !half -> !tile
      scf.yield %next : !tile
    }
    // CHECK: hopper.release %[[Q]]
    %narrow = arith.truncf %sum : !tile to !half
    %width = arith.constant 64 : i64
    %all = attn.range %zero to %width : <64>
    // CHECK: hopper.store {{.*}} %y[
    attn.store %narrow, %y[%r, %all] : !half, !x[!r, !r]
  }
}
