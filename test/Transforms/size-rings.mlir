// RUN: attn-opt %s --hopper-size-rings | FileCheck %s

!r = !attn.range<64>
!half = tensor<64x64xf16>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

attn.kernel @k(%x: !x) -> (%y: !y) stage(async) {
  // CHECK: hopper.ring "x" : <3,
  %ring = hopper.ring "x" : <2, !half>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %a = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  %b = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  %c = hopper.fetch %ring, %x[%r, %r] : <2, !half>, !x[!r, !r]
  hopper.release %a : <!half>
  hopper.release %b : <!half>
  hopper.release %c : <!half>
}
