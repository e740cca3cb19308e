// RUN: attn-opt %s --split-input-file --verify-diagnostics

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  // expected-error @+1 {{can only widen 8-bit numbers}}
  %a = hopper.ring "a" from %ring : !hopper.ring<2, tensor<64x64xf16>> : <2, tensor<64x64xf16>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  // expected-error @+1 {{needs a ring with a source}}
  hopper.relay %ring : <2, tensor<64x64xf16>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %three = arith.constant 3 : i64
  %odd = attn.range %three to %zero : <64>
  // expected-error @+1 {{cannot use TMA}}
  %a = hopper.fetch %ring, %x[%r, %odd] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x32xf16>>
  // expected-error @+1 {{all of {ring, tile} have same shape and elements}}
  %a = hopper.stage %ring, %h : <2, tensor<64x32xf16>>, tensor<64x64xf16>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  // expected-error @+1 {{needs a ring of one buffer with}}
  hopper.store %h, %ring, %y[%r, %r] : tensor<64x64xf16>, <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{must give}}
  %a = hopper.read %slot : <tensor<64x64xf16>> -> tensor<64x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{must take columns that the slot has}}
  %a = hopper.mma %h, %slot {first_col = 64} : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x64xf32>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{needs shapes M x K and K x N}}
  %a = hopper.mma %h, %slot : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x32xf32>>
}
