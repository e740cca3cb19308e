// RUN: attn-opt %s --attn-make-persistent | FileCheck %s

attn.kernel @k(%x: f32, %count: i32) -> (%y: !attn.view<f32[N]>) stage(sized) {
  // CHECK-NOT: attn.parallel
  // CHECK: attn.plan {
  // CHECK: attn.claim first
  // CHECK: scf.while
  attn.parallel %i in %count {
    %wide = arith.extui %i : i32 to i64
    // CHECK: attn.store
    attn.store %x, %y[%wide] : f32, <f32[N]>[i64]
  }
  // CHECK: attn.plan {
  // CHECK: attn.claim{{$}}
  // CHECK: attn.retire
}
