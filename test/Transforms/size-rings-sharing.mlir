// RUN: attn-opt %s --hopper-size-rings | FileCheck %s
// RUN: sed s/128x512/128x64/ %s | attn-opt --hopper-size-rings | FileCheck %s --check-prefix=ROOMY

!half = tensor<128x512xf16>

// Two rings of 128 KiB do not fit an SM, and the first tile is released before the second is staged.
// CHECK: %[[RING:.*]] = hopper.ring "first"
// CHECK-NOT: hopper.ring
// CHECK-COUNT-2: hopper.stage %[[RING]]
// ROOMY: hopper.ring "second"
attn.kernel @k() -> (%y: !attn.view<f32[N]>) stage(async) {
  %first = hopper.ring "first" : <1, !half>
  %second = hopper.ring "second" : <1, !half>
  %ones = arith.constant dense<1.0> : !half
  %a = hopper.stage %first, %ones : <1, !half>, !half
  hopper.release %a : <!half>
  %b = hopper.stage %second, %ones : <1, !half>, !half
  hopper.release %b : <!half>
}
