// RUN: attn-opt %s --hopper-reroll-loops | FileCheck %s

!ring = !hopper.ring<2, tensor<64x64xf16>>
!x = !attn.view<f16[N, 64]>
!range = !attn.range<64>

attn.kernel @k(%x: !x) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>

  // The first block joins the others, in one loop.
  // CHECK-LABEL: hopper.role loader first_warp 1
  // CHECK: %[[PLAN:.*]]:3 = hopper.receive
  // CHECK-NOT: hopper.produce
  // CHECK: scf.while (%{{.*}} = %[[PLAN]]#0,
  // CHECK: scf.for
  // CHECK: hopper.produce
  // CHECK-NOT: scf.for
  hopper.role loader first_warp 1 warps 1 {
    %one = arith.constant 1 : i32
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %all = attn.range %zero to %n : <64>
    %run:3 = hopper.receive : i32, i32, i32
    %row = arith.extui %run#0 : i32 to i64
    %rows = attn.range %row to %n : <64>
    hopper.produce %ring, %x[%rows, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!range, !range]
    %second = arith.addi %run#0, %one : i32
    scf.while (%begin = %second, %middle = %run#1, %end = %run#2) : (i32, i32, i32) -> () {
      scf.for %j = %begin to %middle step %one : i32 {
        %first = arith.extui %j : i32 to i64
        %block = attn.range %first to %n : <64>
        hopper.produce %ring, %x[%block, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!range, !range]
      }
      scf.for %j = %middle to %end step %one : i32 {
        %first = arith.extui %j : i32 to i64
        %block = attn.range %first to %n : <64>
        hopper.produce %ring, %x[%block, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!range, !range]
      }
      %goes_on = arith.cmpi slt, %begin, %end : i32
      scf.condition(%goes_on)
    } do {
      %next:3 = hopper.receive : i32, i32, i32
      scf.yield %next#0, %next#1, %next#2 : i32, i32, i32
    }
  }

  // This one lags by a block, so its last run takes one more. The load before it is no copy.
  // CHECK-LABEL: hopper.role loader first_warp 2
  // CHECK: hopper.produce
  // CHECK: scf.while
  // CHECK: %[[END:.*]] = arith.select
  // CHECK: scf.for %{{.*}} to %[[END]]
  // CHECK: hopper.produce
  // CHECK-NOT: hopper.produce
  hopper.role loader first_warp 2 warps 1 {
    %one = arith.constant 1 : i32
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %all = attn.range %zero to %n : <64>
    %run:2 = hopper.receive : i32, i32
    hopper.produce %ring, %x[%all, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!range, !range]
    %second = arith.addi %run#0, %one : i32
    %last = scf.while (%begin = %second, %end = %run#1, %before = %run#0) : (i32, i32, i32) -> i32 {
      %after = scf.for %j = %begin to %end step %one iter_args(%previous = %before) -> i32 : i32 {
        %first = arith.extui %previous : i32 to i64
        %block = attn.range %first to %n : <64>
        hopper.produce %ring, %x[%block, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!range, !range]
        scf.yield %j : i32
      }
      %goes_on = arith.cmpi slt, %begin, %end : i32
      scf.condition(%goes_on) %after : i32
    } do {
    ^bb0(%after: i32):
      %next:2 = hopper.receive : i32, i32
      scf.yield %next#0, %next#1, %after : i32, i32, i32
    }
    %row = arith.extui %last : i32 to i64
    %rows = attn.range %row to %n : <64>
    hopper.produce %ring, %x[%rows, %all] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!range, !range]
  }
}
