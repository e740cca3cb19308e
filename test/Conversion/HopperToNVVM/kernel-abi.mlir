// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: !x, %by: f32) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    // The size, x's address and stride, the scalar, y's address, and the counters.
    // CHECK-DAG: llvm.func @k_kernel(%arg0: i32 {{.*}}, %arg1: i64, %arg2: i64, %arg3: f32, %arg4: i64, %arg5: !llvm.ptr<1>)
    // CHECK-DAG: llvm.mlir.global {{.*}} @attn_description({{.*}}launches
    attn.store %by, %y[%n] : f32, <f32[N]>[i64]
  }
}
