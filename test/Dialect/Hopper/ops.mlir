// RUN: attn-opt %s | attn-opt | FileCheck %s

!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!range = !attn.range<64>

// CHECK-LABEL: @sequential
attn.kernel @sequential(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  // CHECK: %[[RING:.*]] = hopper.ring "x" : <2, tensor<64x64xf16>>
  %ring = hopper.ring "x" : <2, !half>
  %one = hopper.ring "one" : <1, !half>
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  // CHECK: %[[SLOT:.*]] = hopper.fetch %[[RING]], %x[{{.*}}] clip
  %slot = hopper.fetch %ring, %x[%r, %r] clip : <2, !half>, <f16[N, 64]>[!range, !range]
  // CHECK: %[[T:.*]] = hopper.read %[[SLOT]] transpose
  %t = hopper.read %slot transpose : <!half> -> !half
  // CHECK: %[[STAGED:.*]] = hopper.stage %{{.*}}, %[[T]] : <1, tensor<64x64xf16>>
  %staged = hopper.stage %one, %t : <1, !half>, !half
  // CHECK: %[[PENDING:.*]] = hopper.mma %[[SLOT]], %[[STAGED]] transpose : {{.*}} -> <tensor<64x64xf32>>
  %pending = hopper.mma %slot, %staged transpose : !hopper.slot<!half>, <!half> -> <!tile>
  // CHECK: hopper.await %[[PENDING]]
  %s = hopper.await %pending : <!tile>
  // CHECK: hopper.release %[[SLOT]]
  hopper.release %slot : <!half>
  // CHECK: hopper.store %[[T]], %{{.*}}, %y[
  hopper.store %t, %one, %y[%r, %r] : !half, <1, !half>, <f16[N, 64]>[!range, !range]
}

// CHECK-LABEL: @roles
attn.kernel @roles(%x: !attn.view<f8E4M3FN[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %landing = hopper.ring "x" : <2, tensor<64x64xf8E4M3FN>>
  // CHECK: %[[RING:.*]] = hopper.ring "wide" from %{{.*}} : !hopper.ring<2, tensor<64x64xf8E4M3FN>> : <2, tensor<64x64xf16>>
  %ring = hopper.ring "wide" from %landing : !hopper.ring<2, tensor<64x64xf8E4M3FN>> : <2, !half>
  // CHECK: hopper.role planner first_warp 0 warps 1 {
  hopper.role planner first_warp 0 warps 1 {
    // CHECK: hopper.expect_fetch %[[RING]] lead 1
    hopper.expect_fetch %ring lead 1 : <2, !half>
    %claim = attn.claim
    // CHECK: hopper.send %
    hopper.send %claim
  }
  hopper.role loader first_warp 1 warps 1 {
    %zero = arith.constant 0 : i64
    %r = attn.range %zero to %zero : <64>
    // CHECK: hopper.produce %[[RING]], %x[
    hopper.produce %ring, %x[%r, %r] : <2, !half>, <f8E4M3FN[N, 64]>[!range, !range]
  }
  hopper.role copier first_warp 2 warps 2 {
    // CHECK: hopper.relay %[[RING]]
    hopper.relay %ring : <2, !half>
  }
  hopper.role consumer first_warp 4 warps 8 {
    // CHECK: hopper.receive : i32
    %claim = hopper.receive : i32
    
    // CHECK: hopper.consume %[[RING]]
    %slot = hopper.consume %ring : <2, !half>
    // CHECK: hopper.take_turn
    hopper.take_turn
    // CHECK: hopper.pass_turn
    hopper.pass_turn
  }
}
