// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!x = !attn.view<f16[N, 64]>

attn.kernel @k(%x: i32) -> (%y: !x) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "words" vectors : <2, tensor<1x64xi32>>
  hopper.role consumer first_warp 4 warps 4 {
  }
  hopper.role column_producer first_warp 1 warps 1 {
    // CHECK: mbarrier.try_wait
    // CHECK: llvm.store {{.*}} !llvm.ptr<3>
    // CHECK: mbarrier.arrive
    hopper.produce_columns %ring : <2, tensor<1x64xi32>> {
    ^bb0(%column: i64):
      attn.yield %x : i32
    }
  }
}
