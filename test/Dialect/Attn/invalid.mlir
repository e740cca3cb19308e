// RUN: attn-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{a view holds}}
attn.kernel @k() -> (%y: !attn.view<f64[N]>) {}

// -----

// expected-error @+1 {{an extent lies between}}
attn.kernel @k() -> (%y: !attn.view<f32[4294967296]>) {}

// -----

// expected-error @+1 {{argument 'y' must be a view}}
attn.kernel @k() -> (%y: f32) {}

// -----

// expected-error @+1 {{'schedule' failed to satisfy constraint}}
attn.kernel @k() -> (%y: !attn.view<f32[N]>) attributes {schedule = "block=7"} {}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{a range covers 1 to}}
  %a = attn.range %zero to %zero : <0>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %true = arith.constant true
  %r = attn.range %zero to %zero : <64>
  // expected-error @+1 {{a range cannot be carried or selected}}
  %a = arith.select %true, %r, %r : !attn.range<64>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %true = arith.constant true
  // expected-error @+1 {{a view cannot be carried or selected}}
  %a = arith.select %true, %x, %x : !attn.view<f16[N, 64]>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  // expected-error @+1 {{a tile has two sides}}
  %a = arith.constant dense<0.0> : tensor<4xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  // expected-error @+1 {{values are i1, i32}}
  %a = arith.constant 0.0 : f64
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  // expected-error @+1 {{names 'M', which no view of the kernel has}}
  %a = attn.size "M"
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{finds no size or scalar 'M'}}
  attn.define "M" = %zero : i64
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  // expected-error @+1 {{gives a column or a row of 64}}
  %a = attn.iota %r : <64> -> tensor<8x1xi64>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{reads an output}}
  %a = attn.load %y[%zero, %zero] : <f16[N, 64]>[i64, i64] -> f16
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  // expected-error @+1 {{writes an input}}
  attn.store %h, %x[%r, %r] : tensor<64x64xf16>, <f16[N, 64]>[!attn.range<64>, !attn.range<64>]
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{needs 2 indices, not 1}}
  %a = attn.load %x[%zero] : <f16[N, 64]>[i64] -> f16
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{needs elements of type}}
  %a = attn.load %x[%zero, %zero] : <f16[N, 64]>[i64, i64] -> f32
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  // expected-error @+1 {{accesses a scalar through no range}}
  %a = attn.load %x[%r, %r] : <f16[N, 64]>[!attn.range<64>, !attn.range<64>] -> f16
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  // expected-error @+1 {{needs a tile of 64 x 64}}
  %a = attn.load %x[%r, %r] : <f16[N, 64]>[!attn.range<64>, !attn.range<64>] -> tensor<8x8xf16>
}

// -----

// expected-error @+1 {{has ops of the open form, so its stage must be 'open'}}
attn.kernel @k() -> (%y: !attn.view<f16[N, 64]>) stage(sized) {
  %zero = arith.constant 0 : i64
  %none = attn.domain %zero to %zero : <i64>
}

// -----

// expected-error @+1 {{there is no chip "sm_1"; the chips are sm_90a}}
module attributes {attn.chip = "sm_1"} {}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  %r = attn.range %zero to %zero : <64>
  %at = attn.iota %r : <64> -> tensor<64x1xi64>
  // expected-error @+1 {{needs indices of the result}}
  %a = attn.gather %x[%at, %at] : <f16[N, 64]>[tensor<64x1xi64>, tensor<64x1xi64>] -> tensor<64x64xf16>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{has no such axis}}
  %a, %b = attn.bounds %x[%zero, %zero] length %zero axis 2 : <f16[N, 64]>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{reads si32, si64 or i1}}
  %a, %b = attn.bounds %x[%zero, %zero] length %zero axis 0 : <f16[N, 64]>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  // expected-error @+1 {{can only repeat axes of size 1}}
  %a = attn.broadcast %t : tensor<64x64xf32> -> tensor<128x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  // expected-error @+1 {{stay inside the tile}}
  %a = attn.slice %t[8] : tensor<64x64xf32> -> tensor<64x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  // expected-error @+1 {{columns that add up}}
  %a = attn.concat %t, %t : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  // expected-error @+1 {{the result is a column with the rows of the source}}
  %a = attn.reduce sum %t : tensor<64x64xf32> -> tensor<64x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  %b = arith.constant dense<0.0> : tensor<64x64xbf16>
  // expected-error @+1 {{needs operands of one element type}}
  %a = attn.dot %h, %b : tensor<64x64xf16>, tensor<64x64xbf16> -> tensor<64x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %h = arith.constant dense<0.0> : tensor<64x64xf16>
  // expected-error @+1 {{needs shapes M x K and K x N}}
  %a = attn.dot %h, %h : tensor<64x64xf16>, tensor<64x64xf16> -> tensor<64x32xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  %state = attn.softmax.init : <32>
  // expected-error @+1 {{all of {scores, weights} have same shape}}
  %a, %b, %c = attn.softmax.step %state, %t : <32>, tensor<64x64xf32> -> tensor<64x32xf16>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  %state = attn.softmax.init : <32>
  // expected-error @+1 {{the state has the rows of the source}}
  %a = attn.softmax.normalize %state, %t : <32>, tensor<64x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %state = attn.softmax.init : <32>
  // expected-error @+1 {{gives a column}}
  %a = attn.softmax.lse %state : <32> -> tensor<32x2xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{needs a region that takes () and yields ('i32')}}
  %a = attn.plan {
    attn.yield %zero : i64
  } : i32
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %i = arith.constant 0 : i32
  // expected-error @+1 {{takes ('i32', 'i32') and yields ('i1', 'i1')}}
  %a:4 = attn.find_run %i to %i {
    attn.yield
  }
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %i = arith.constant 0 : i32
  // expected-error @+1 {{takes ('i32') and yields ('i32')}}
  %a:2 = attn.find_owner %i from %i after %i to %i {
    attn.yield
  }
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %i = arith.constant 0 : i32
  // expected-error @+1 {{must give the types that it carries}}
  attn.sweep %i to %i carrying(%i : i32) classify {
    attn.yield
  } do {
    attn.yield
  }
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %i = arith.constant 0 : i32
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  // expected-error @+1 {{needs a workspace of f32}}
  %a:2 = attn.join %y[%i] part %i of %i rows %i (%t) ["sum"] : <f16[N, 64]>, (tensor<64x64xf32>) -> tensor<64x64xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %t = arith.constant dense<0.0> : tensor<64x64xf32>
  %state = attn.softmax.init : <32>
  // expected-error @+1 {{the state has the rows of the scores}}
  %a, %b, %c = attn.softmax.step %state, %t : <32>, tensor<64x64xf32> -> tensor<64x64xf16>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %state = attn.softmax.init : <32>
  // expected-error @+1 {{the state has the rows of the result}}
  %a = attn.softmax.lse %state : <32> -> tensor<64x1xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %state = attn.softmax.init : <32>
  // expected-error @+1 {{gives columns with the state's rows}}
  %a, %b = attn.softmax.parts %state : <32> -> tensor<64x1xf32>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  // expected-error @+1 {{the view has that axis}}
  %a = attn.repeats %x axis 2 : <f16[N, 64]>
}

// -----

attn.kernel @k(%x: !attn.view<f16[N, 64]>) -> (%y: !attn.view<f16[N, 64]>) {
  %zero = arith.constant 0 : i64
  // expected-error @+1 {{or named range}}
  %a = attn.domain %zero to %zero : <!attn.range<64>>
}

// -----

attn.kernel @k(%count: i32, %flag: i1) -> (%y: !attn.view<f32[N]>) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %last = scf.for %j = %c0 to %count step %c1 iter_args(%is_done = %flag) -> i1 : i32 {
    // expected-error @+1 {{needs a condition of scalars that no loop carries}}
    attn.skip %is_done
    scf.yield %flag : i1
  }
}

// -----

attn.kernel @k(%count: i32, %flag: i1, %x: f32, %i: i64) -> (%y: !attn.view<f32[N]>) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %j = %c0 to %count step %c1 : i32 {
    attn.store %x, %y[%i] : f32, <f32[N]>[i64]
    // expected-error @+1 {{must come before the writes of its loop}}
    attn.skip %flag
  }
}
