// RUN: attn-opt %s --hopper-split-columns --hopper-hand-over | FileCheck %s
// RUN: attn-opt %s --hopper-split-columns --hopper-hand-over --hopper-split-roles | FileCheck %s --check-prefix=ROLES
// RUN: sed s/ping_pong=0/ping_pong=1/ %s | attn-opt --hopper-split-columns --hopper-hand-over | FileCheck %s --check-prefix=OFF
// With seven buffers, shared memory has no room for the weights.
// RUN: sed 's/<2, /<7, /' %s | attn-opt --hopper-split-columns --hopper-hand-over | FileCheck %s --check-prefix=OFF

// OFF: attn.kernel
// OFF-NOT: {{hand_over|vectors}}

!r = !attn.range<64>
!all = !attn.range<256>
!block = tensor<64x256xf16>
!scores = tensor<64x64xf32>
!weights = tensor<64x64xf16>
!sum = tensor<64x256xf32>
!x = !attn.view<f16[N, 256]>
!y = !attn.view<f32[N, 256]>

attn.kernel @k(%x: !x, %scale: f32) -> (%y: !y) stage(async)
    attributes {schedule = #attn.schedule<consumers=2,side_by_side=1,ping_pong=0>} {
  %ring = hopper.ring "x" : <2, !block>
  // CHECK: %[[RING:.*]] = hopper.ring "weights" vectors : <1, tensor<16x128xi32>>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %all = attn.range %zero to %n : <256>
  %a = hopper.fetch %ring, %x[%r, %all] : <2, !block>, !x[!r, !all]
  %f = hopper.mma %a, %a transpose : !hopper.slot<!block>, <!block> -> <!scores>
  %s = hopper.await %f : <!scores>
  %state = attn.softmax.init : <64>
  %next, %weights, %factor = attn.softmax.step %state, %s scale %scale : <64>, !scores -> !weights
  // CHECK: %[[WEIGHTS:.*]] = hopper.hand_over %[[RING]], %weights
  // CHECK: hopper.mma %[[WEIGHTS]], {{.*}}by_columns
  %g = hopper.mma %weights, %a : !weights, <!block> -> <!sum>
  %t = hopper.await %g : <!sum>
  hopper.release %a : <!block>
  attn.store %t, %y[%r, %all] : !sum, !y[!r, !all]
}

// ROLES: hopper.role follower first_warp 8 warps 4
// ROLES-NOT: {{hopper.mma|attn.softmax}}
// ROLES: %[[TAKEN:.*]] = hopper.take_over
// ROLES-NEXT: hopper.mma %[[TAKEN]]
// ROLES: hopper.role consumer first_warp 4 warps 4
// ROLES: attn.softmax.step
// ROLES-NEXT: hopper.hand_over
