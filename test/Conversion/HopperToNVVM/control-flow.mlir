// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

attn.kernel @k(%x: f32, %count: i32, %is_on: i1) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    // CHECK: llvm.br ^[[HEAD:.*]](%{{.*}}, %{{.*}} : i32, f32)
    %sum = scf.for %j = %c0 to %count step %c1 iter_args(%so_far = %x) -> f32 : i32 {
      // CHECK: llvm.cond_br
      %next = scf.if %is_on -> f32 {
        // CHECK: llvm.fadd
        %twice = arith.addf %so_far, %so_far : f32
        scf.yield %twice : f32
      } else {
        scf.yield %so_far : f32
      }
      scf.yield %next : f32
    }
    attn.store %sum, %y[%zero] : f32, <f32[N]>[i64]
  }
}
