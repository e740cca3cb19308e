// RUN: attn-opt %s --hopper-verify-ownership --split-input-file --verify-diagnostics

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  %dot = hopper.mma %h, %slot : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x64xf32>>
  %a = hopper.await %dot : <tensor<64x64xf32>>
  hopper.release %slot : <tensor<64x64xf16>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  // expected-error @+1 {{this slot must be released, or passed on once}}
  %a = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  hopper.release %slot : <tensor<64x64xf16>>
  // expected-error @+1 {{this uses a slot that was already released}}
  hopper.release %slot : <tensor<64x64xf16>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  %dot = hopper.mma %h, %slot : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x64xf32>>
  // expected-error @+1 {{this slot is released while a dot still reads it}}
  hopper.release %slot : <tensor<64x64xf16>>
  %a = hopper.await %dot : <tensor<64x64xf32>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{this dot is never awaited}}
  %dot = hopper.mma %h, %slot : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x64xf32>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  %first = hopper.mma %h, %slot : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x64xf32>>
  %second = hopper.mma %h, %slot : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x64xf32>>
  // expected-error @+1 {{in the order they were started}}
  %a = hopper.await %second : <tensor<64x64xf32>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %a = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  %b = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{must be released in the order of its fetches}}
  hopper.release %b : <tensor<64x64xf16>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %a = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  %b = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{ring 'x' has 2 buffers, all held here}}
  %c = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %true = arith.constant true
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{must be awaited before the next loop or branch}}
  %dot = hopper.mma %h, %slot : tensor<64x64xf16>, <tensor<64x64xf16>> -> <tensor<64x64xf32>>
  scf.if %true {
    hopper.drain
  }
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %true = arith.constant true
  %r = attn.range %zero to %zero : <64>
  %ring = hopper.ring "x" : <2, tensor<64x64xf16>>
  %slot = hopper.fetch %ring, %x[%r, %r] : <2, tensor<64x64xf16>>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
  // expected-error @+1 {{differ from path to path}}
  scf.if %true {
    hopper.release %slot : <tensor<64x64xf16>>
  }
}

// -----

// Both kinds of loop may carry a slot.
attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %true = arith.constant true
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <1, tensor<64x64xf16>>
  %a = hopper.stage %ring, %h : <1, tensor<64x64xf16>>, tensor<64x64xf16>
  %b = scf.for %i = %zero to %one step %one iter_args(%old = %a) -> !hopper.slot<tensor<64x64xf16>> : i64 {
    hopper.release %old : <tensor<64x64xf16>>
    %new = hopper.stage %ring, %h : <1, tensor<64x64xf16>>, tensor<64x64xf16>
    scf.yield %new : !hopper.slot<tensor<64x64xf16>>
  }
  %c = scf.while (%held = %b) : (!hopper.slot<tensor<64x64xf16>>) -> !hopper.slot<tensor<64x64xf16>> {
    scf.condition(%true) %held : !hopper.slot<tensor<64x64xf16>>
  } do {
  ^bb0(%old: !hopper.slot<tensor<64x64xf16>>):
    hopper.release %old : <tensor<64x64xf16>>
    %new = hopper.stage %ring, %h : <1, tensor<64x64xf16>>, tensor<64x64xf16>
    scf.yield %new : !hopper.slot<tensor<64x64xf16>>
  }
  hopper.release %c : <tensor<64x64xf16>>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <1, tensor<64x64xf16>>
  %slot = hopper.stage %ring, %h : <1, tensor<64x64xf16>>, tensor<64x64xf16>
  // expected-error @+1 {{differ from path to path}}
  scf.for %i = %zero to %one step %one : i64 {
    hopper.release %slot : <tensor<64x64xf16>>
  }
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) stage(async) {
  %true = arith.constant true
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %ring = hopper.ring "x" : <1, tensor<64x64xf16>>
  %slot = hopper.stage %ring, %h : <1, tensor<64x64xf16>>, tensor<64x64xf16>
  // expected-error @+1 {{differ from path to path}}
  scf.while : () -> () {
    hopper.release %slot : <tensor<64x64xf16>>
    scf.condition(%true)
  } do {
    scf.yield
  }
}
