// RUN: attn-opt %s --attn-choose-schedule | FileCheck %s

!rows = !attn.range<128, rows>

// CHECK: @open({{.*}} #attn.schedule<consumers=3,block=128,
attn.kernel @open(%x: !attn.view<f32[N]>) -> (%y: !attn.view<f32[N]>) stage(open) {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %all = attn.domain %zero to %n open rows : <!rows>
  attn.forall %all : !attn.domain<!rows> {
  ^bb0(%rows: !rows):
    %t = attn.load %x[%rows] : <f32[N]>[!rows] -> tensor<128x1xf32, #attn.axes<rows, _>>
    attn.store %t, %y[%rows] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[N]>[!rows]
    attn.yield
  }
}

// CHECK: @given({{.*}} #attn.schedule<consumers=1,block=16,
attn.kernel @given(%x: f32) -> (%y: !attn.view<f32[N]>) stage(open) attributes {schedule = #attn.schedule<consumers=1,block=16>} {
}
