// RUN: attn-opt %s --hopper-check-resources --verify-diagnostics -o /dev/null

!r = !attn.range<64>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

// expected-error-re @+1 {{this schedule needs {{[0-9]+}} bytes of shared memory, and an SM has 232448}}
attn.kernel @shared(%x: !x) -> (%y: !y) stage(async) {
  // expected-note @+1 {{'x'}}
  %ring = hopper.ring "x" : <8, tensor<256x64xf16>>
}

!wide = tensor<64x512xf32>

// expected-error @+1 {{this schedule needs 256 registers a thread for tiles}}
attn.kernel @registers(%x: !attn.view<f32[N, 512]>) -> (%y: !attn.view<f32[N, 512]>) stage(async) attributes {schedule = #attn.schedule<consumers=1>} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %all = attn.range %zero to %n : <512>
  // expected-note @+1 {{64 x 512}}
  %t = attn.load %x[%r, %all] : <f32[N, 512]>[!r, !attn.range<512>] -> !wide
  attn.store %t, %y[%r, %all] : !wide, <f32[N, 512]>[!r, !attn.range<512>]
}
