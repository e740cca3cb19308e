// RUN: attn-opt %s | attn-opt | FileCheck %s
// RUN: attn-opt %s --mlir-print-op-generic | attn-opt | FileCheck %s

!tile = tensor<64x64xf32>
!half = tensor<64x64xf16>
!range = !attn.range<64>

// CHECK: attn.kernel @tiles(%x: !attn.view<f16[N, 64]>, %by: f32) -> (%y: !attn.view<f32[N, 64]>)
attn.kernel @tiles(%x: !attn.view<f16[N, 64]>, %by: f32) -> (%y: !attn.view<f32[N, 64]>) {
  %zero = arith.constant 0 : i64
  %two = arith.constant 2 : i32
  %one = arith.constant 1.0 : f32
  %true = arith.constant true
  // CHECK: %[[N:.*]] = attn.size "N"
  %n = attn.size "N"
  // CHECK: attn.define "by" = %{{.*}} : f32
  attn.define "by" = %one : f32
  // CHECK: attn.assert %true, "holds"
  attn.assert %true, "holds"
  // CHECK: attn.parallel %{{.*}}, %{{.*}} in %c2_i32, %c2_i32 {
  attn.parallel %i, %j in %two, %two {
    // CHECK: %[[R:.*]] = attn.range %c0_i64 from %c0_i64 to %[[N]] : <64>
    %r = attn.range %zero from %zero to %n : <64>
    // CHECK: attn.iota %[[R]] : <64> -> tensor<64x1xi64>
    %at = attn.iota %r : <64> -> tensor<64x1xi64>
    // CHECK: attn.exists %[[R]] : <64> -> tensor<1x64xi1>
    %exists = attn.exists %r : <64> -> tensor<1x64xi1>
    // CHECK: attn.div %[[N]], %[[N]] : i64
    %quotient = attn.div %n, %n : i64
    // CHECK: attn.mod %{{.*}} : tensor<64x1xi64>
    %rest = attn.mod %at, %at : tensor<64x1xi64>
    // CHECK: attn.load %x[%[[R]], %[[R]]] {zero_rows} : <f16[N, 64]>[!attn.range<64>, !attn.range<64>] -> tensor<64x64xf16>
    %t = attn.load %x[%r, %r] {zero_rows} : <f16[N, 64]>[!range, !range] -> !half
    // CHECK: attn.gather %x[{{.*}}] -> tensor<64x1xf16>
    %diagonal = attn.gather %x[%at, %at] : <f16[N, 64]>[tensor<64x1xi64>, tensor<64x1xi64>] -> tensor<64x1xf16>
    // CHECK: %[[MASK:.*]] = attn.broadcast %{{.*}} : tensor<1x64xi1> -> tensor<64x64xi1>
    %mask = attn.broadcast %exists : tensor<1x64xi1> -> tensor<64x64xi1>
    // CHECK: attn.transpose %{{.*}} : tensor<64x64xf16>
    %tt = attn.transpose %t : !half
    // CHECK: %[[S:.*]] = attn.dot %{{.*}} : tensor<64x64xf16>, tensor<64x64xf16> -> tensor<64x64xf32>
    %s = attn.dot %t, %tt : !half, !half -> !tile
    // CHECK: attn.slice %[[S]][32] : tensor<64x64xf32> -> tensor<64x32xf32>
    %right = attn.slice %s[32] : !tile -> tensor<64x32xf32>
    // CHECK: attn.concat {{.*}} -> tensor<64x64xf32>
    %both = attn.concat %right, %right : (tensor<64x32xf32>, tensor<64x32xf32>) -> !tile
    // CHECK: attn.reduce max %[[S]] : tensor<64x64xf32> -> tensor<64x1xf32>
    %peak = attn.reduce max %s : !tile -> tensor<64x1xf32>
    // CHECK: attn.scan product %[[S]] reverse
    %scan = attn.scan product %s reverse : !tile
    // CHECK: %[[STATE:.*]] = attn.softmax.init : <64>
    %state = attn.softmax.init : <64>
    // CHECK: attn.softmax.step %[[STATE]], %[[S]] scale %by mask %[[MASK]] : <64>, tensor<64x64xf32> -> tensor<64x64xf16>
    %next, %w, %f = attn.softmax.step %state, %s scale %by mask %mask : <64>, !tile -> !half
    // CHECK: %[[OLD:.*]] = attn.softmax.rescale %[[S]],
    %old = attn.softmax.rescale %s, %f : !tile
    // CHECK: attn.dot {{.*}} plus %[[OLD]]
    %acc = attn.dot %w, %t plus %old : !half, !half -> !tile
    // CHECK: attn.softmax.normalize
    %o = attn.softmax.normalize %next, %acc : <64>, !tile
    // CHECK: attn.softmax.lse %{{.*}} : <64> -> tensor<64x1xf32>
    %lse = attn.softmax.lse %next : <64> -> tensor<64x1xf32>
    // CHECK: attn.print "lse",
    attn.print "lse", %lse : tensor<64x1xf32>
    // CHECK: attn.store %{{.*}}, %y[%[[R]], %[[R]]]
    attn.store %o, %y[%r, %r] : !tile, <f32[N, 64]>[!range, !range]
  }
}

// CHECK-LABEL: @planning
attn.kernel @planning(%ids: !attn.view<si32[N]>) -> (%space: !attn.view<f32[S, 64, 256]>) {
  %zero = arith.constant 0 : i64
  %true = arith.constant true
  // CHECK: attn.workers
  %n = attn.workers
  // CHECK: attn.plan {
  %i = attn.plan {
    // CHECK-NEXT: attn.claim first
    %claim = attn.claim first
    attn.yield %claim : i32
  } : i32
  // CHECK: attn.bounds %ids[%c0_i64] length %c0_i64 axis 0
  %low, %high = attn.bounds %ids[%zero] length %zero axis 0 : <si32[N]>
  // CHECK: attn.find_run %{{.*}} to %{{.*}} spans {
  %begin, %middle, %end, %next = attn.find_run %i to %n spans {
  ^bb0(%first: i32, %last: i32):
    attn.yield %true, %true : i1, i1
  }
  // CHECK: attn.find_owner %{{.*}} from %{{.*}} after %{{.*}} to %{{.*}} {
  %owner, %before = attn.find_owner %i from %i after %i to %n {
  ^bb0(%group: i32):
    attn.yield %group : i32
  }
  // CHECK: attn.split %{{.*}} {blocks = 4 : i32}
  %count = attn.split %n {blocks = 4 : i32}
  %state = attn.softmax.init : <64>
  // CHECK: attn.sweep %{{.*}} run(%{{.*}}) carrying(%{{.*}} : !attn.softmax<64>) -> !attn.softmax<64> classify {
  %swept = attn.sweep %begin to %count run(%middle, %end, %next) carrying(%state : !attn.softmax<64>) -> !attn.softmax<64> classify {
  ^bb0(%first: i32, %last: i32):
    attn.yield %true, %true : i1, i1
  } do {
  ^bb0(%block: i32, %full: i1, %carried: !attn.softmax<64>):
    attn.yield %carried : !attn.softmax<64>
  }
  // CHECK: attn.join %space[%{{.*}}] part %{{.*}} ["softmax"]
  %last, %merged = attn.join %space[%i] part %i of %n rows %n (%swept) ["softmax"] : <f32[S, 64, 256]>, (!attn.softmax<64>) -> !attn.softmax<64>
  // CHECK: attn.retire
  attn.retire
}
