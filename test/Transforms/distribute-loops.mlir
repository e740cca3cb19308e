// RUN: attn-opt %s --attn-distribute-loops | FileCheck %s
// RUN: sed 's/keys, .state16/keys, %%square16/' %s \
// RUN:   | attn-opt --attn-distribute-loops | FileCheck %s --check-prefix=MIXED

!c = !attn.range<64, c>
!all = !attn.range<128>
!x = !attn.view<f16[N, 128]>
!chunk = tensor<64x128xf16, #attn.axes<c, _>>
!product = tensor<64x128xf32, #attn.axes<c, _>>
!state = tensor<128x128xf32>
!narrow = tensor<128x128xf16>

// The keys need no state, so all chunks compute them at once.
// CHECK: attn.kernel @k_ahead(
// CHECK-NOT: attn.for {{%}}
// CHECK: math.tanh
// CHECK: attn.store {{.*}}, %[[KEYS:k.kept[0-9]+]]

// Each strip of the state's columns has an iteration, and is its rows.
// CHECK: attn.kernel @k_carry(
// CHECK: attn.domain {{.*}}!attn.range<64, attn.strip>
// CHECK: attn.for {{.*}} carrying({{.*}} : tensor<64x128xf32, #attn.axes<attn.strip, _>>)
// CHECK: attn.load %[[KEYS]]
// CHECK: %[[STRIP:.*]] = arith.truncf
// CHECK: attn.dot %[[STRIP]],
// CHECK-NOT: attn.store {{.*}}, %y

// A call that fills the GPU anyway takes both strips on one SM.
// CHECK: attn.kernel @k_carry_wide(
// CHECK: attn.for {{.*}} carrying({{.*}} : tensor<128x128xf32, #attn.axes<attn.strip, _>>)

// The output sums over all columns, so it runs behind.
// CHECK: attn.kernel @k_behind(
// CHECK-NOT: attn.for {{%}}
// CHECK: attn.store {{.*}}, %y
// CHECK: attn.program "k" (["x", "w"]) -> (["y"]) runs [@k_ahead, @k_carry, @k_carry_wide, @k_behind]

// A state that multiplies itself has no strips, and stays whole.
// MIXED: attn.kernel @k(
// MIXED-NOT: attn.program
attn.kernel @k(%x: !x, %w: !attn.view<f16[128, 128]>) -> (%y: !attn.view<f32[N, 128]>) stage(open) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %width = arith.constant 128 : i64
  %n = attn.size "N"
  %once = attn.domain %zero to %one : <i64>
  attn.forall %once : !attn.domain<i64> {
  ^bb0(%h: i64):
    %none = arith.constant dense<0.0> : !state
    %all = attn.range %zero to %width : <128>
    %chunks = attn.domain %zero to %n : <!c>
    %last = attn.for %chunks : !attn.domain<!c> carrying(%none : !state) -> !state {
    ^bb0(%c: !c, %state: !state):
      %raw = attn.load %x[%c, %all] : !x[!c, !all] -> !chunk
      %wide = arith.extf %raw : !chunk to !product
      %bent = math.tanh %wide : !product
      %keys = arith.truncf %bent : !product to !chunk
      %state16 = arith.truncf %state : !state to !narrow
      %square = attn.dot %state16, %state16 : !narrow, !narrow -> !state
      %square16 = arith.truncf %square : !state to !narrow
      %read = attn.dot %keys, %state16 : !chunk, !narrow -> !product
      %read16 = arith.truncf %read : !product to !chunk
      %mix = attn.load %w[%all, %all] : <f16[128, 128]>[!all, !all] -> !narrow
      %out = attn.dot %read16, %mix : !chunk, !narrow -> !product
      attn.store %out, %y[%c, %all] : !product, <f32[N, 128]>[!c, !all]
      %missing = arith.subf %wide, %read : !product
      %written = arith.truncf %missing : !product to !chunk
      %turned = attn.transpose %keys : !chunk
      %term = attn.dot %turned, %written : tensor<128x64xf16, #attn.axes<_, c>>, !chunk -> !state
      %next = arith.addf %state, %term : !state
      attn.yield %next : !state
    }
    attn.yield
  }
}
