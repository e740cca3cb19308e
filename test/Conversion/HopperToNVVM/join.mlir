// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!column = tensor<64x1xf32>

attn.kernel @k(%x: !attn.view<f32[N]>, %part: i32, %parts: i32) -> (%y: !attn.view<f32[N]>, %room: !attn.view<f32[S, R, 16]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    %t = attn.load %x[%r] : <f32[N]>[!r] -> !column
    // A part is written, then counted, and the last one reads them all.
    // CHECK: st.global
    // CHECK: {{atom|atomicrmw}}
    // CHECK: ld.global
    %is_last, %all = attn.join %room[%part] part %part of %parts rows %parts (%t) ["sum"]
        : <f32[S, R, 16]>, (!column) -> !column
    attn.store %all, %y[%r] : !column, <f32[N]>[!r]
  }
}
