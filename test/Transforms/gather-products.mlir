// RUN: attn-opt %s --hopper-gather-products | FileCheck %s
// RUN: sed s/gatherer=1/gatherer=0/ %s | attn-opt --hopper-gather-products | FileCheck %s --check-prefix=OFF
// RUN: sed '/store %again/d' %s | attn-opt --hopper-gather-products | FileCheck %s --check-prefix=OFF

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>

// Both operands lie in shared memory, so a warpgroup that holds no tile can compute the product.
// CHECK: %[[OWN:.*]] = hopper.ring "sum"
// It takes all products of one staged tile, or none.
// CHECK-COUNT-2: hopper.store %{{.*}} adds, %[[OWN]]{{.*}}hopper.partner
// OFF-NOT: hopper.partner
attn.kernel @k(%x: !x) -> (%y: !y) stage(async) attributes {schedule = #attn.schedule<gatherer=1>, zeroed = ["y"]} {
  %loaded = hopper.ring "x" : <2, !half>
  %staged = hopper.ring "operand" : <2, !half>
  %output = hopper.ring "output" : <1, tensor<128x64xf16>>
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %r = attn.range %zero to %n : <64>
  %ones = arith.constant dense<1.0> : !half
  %left = hopper.stage %staged, %ones : <2, !half>, !half
  %right = hopper.fetch %loaded, %x[%r, %r] : <2, !half>, !x[!r, !r]
  %pending = hopper.mma %left, %right : !hopper.slot<!half>, <!half> -> <!tile>
  %product = hopper.await %pending : <!tile>
  hopper.store %product adds, %output, %y[%r, %r] : !tile, <1, tensor<128x64xf16>>, !y[!r, !r]
  %other = hopper.mma %left, %right : !hopper.slot<!half>, <!half> -> <!tile>
  %again = hopper.await %other : <!tile>
  hopper.store %again adds, %output, %y[%r, %r] : !tile, <1, tensor<128x64xf16>>, !y[!r, !r]
}
