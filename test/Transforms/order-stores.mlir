// RUN: attn-opt %s --attn-order-stores | FileCheck %s

attn.kernel @k(%x: f32, %count: i32) -> (%y: !attn.view<f32[N]>, %z: !attn.view<f32[N]>) stage(sized) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  attn.parallel %i in %count {
    // CHECK: attn.store %x, %y[%c0_i64] :
    attn.store %x, %y[%zero] : f32, <f32[N]>[i64]
    // CHECK: attn.store %x, %y[%c1_i64] :
    attn.store %x, %y[%one] : f32, <f32[N]>[i64]
    // CHECK: attn.store %x, %z[%c0_i64] :
    attn.store %x, %z[%zero] : f32, <f32[N]>[i64]
    // CHECK: attn.store %x, %y[%c0_i64] {ordered}
    attn.store %x, %y[%zero] : f32, <f32[N]>[i64]
  }
}
