// RUN: attn-opt %s --convert-hopper-to-nvvm | FileCheck %s

!r = !attn.range<64>
!column = tensor<64x1xf32>

attn.kernel @k(%x: !attn.view<f32[N]>) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>, zeroed = ["y"]} {
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %r = attn.range %zero to %n : <64>
    // CHECK-COUNT-2: ld.global.nc
    %t = attn.load %x[%r] : <f32[N]>[!r] -> !column
    // CHECK-COUNT-2: red.{{.*}}add
    attn.store %t adds, %y[%r] : !column, <f32[N]>[!r]
  }
}
