// RUN: attn-opt %s --attn-skip-blocks --attn-split-loops | FileCheck %s

!r = !attn.range<64>
!tile = tensor<64x64xf32>
!y = !attn.view<f32[N, 64]>

// CHECK: attn.kernel @k({{.*}} -> (%y: {{.*}}, %[[PARTS:[a-z_]+]]: !attn.view<f32[
attn.kernel @k(%x: !y, %count: i32) -> (%y: !y) stage(sized) attributes {schedule = #attn.schedule<consumers=1>} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %none = arith.constant dense<0.0> : !tile
  // CHECK: attn.workers
  attn.parallel %i in %c1 {
    %stop = attn.split %count rows %r : !r
    // CHECK: arith.addf
    %sum = scf.for %j = %c0 to %stop step %c1 iter_args(%acc = %none) -> !tile : i32 {
      %t = attn.load %x[%r, %r] : !y[!r, !r] -> !tile
      %next = arith.addf %acc, %t : !tile
      scf.yield %next : !tile
    }
    // Only the last part to arrive goes on.
    // CHECK: %is_last, %merged = attn.join %[[PARTS]][{{.*}}["sum"]
    // CHECK: scf.if %is_last
    // CHECK: attn.store
    attn.store %sum, %y[%r, %r] : !tile, !y[!r, !r]
  }
}
