// RUN: attn-opt %s --attn-number-streams --attn-make-persistent --attn-rotate-loops | FileCheck %s
// RUN: attn-opt %s --attn-number-streams --attn-make-persistent --attn-rotate-loops --attn-split-masked --canonicalize \
// RUN:   --convert-attn-to-hopper --hopper-gather-products --hopper-split-roles > %t
// RUN: FileCheck %s --check-prefix=ROLES < %t
// RUN: attn-opt %t --convert-hopper-to-nvvm | FileCheck %s --check-prefix=NVVM
// RUN: sed '/role signaller/,/role partner/{/attn.queue/d}' %t | not attn-opt --convert-hopper-to-nvvm 2>&1 \
// RUN:   | FileCheck %s --check-prefix=SILENT

// SILENT: has a queue, so one helper warp must signal it

!r = !attn.range<64>
!half = tensor<64x64xf16>
!tile = tensor<64x64xf32>
!x = !attn.view<f16[N, 64]>
!y = !attn.view<f32[N, 64]>
!turns = !attn.view<ui32[N]>

// A step stores the product of the one before it, and the last is stored after the loop.
// CHECK: } do {
// CHECK: attn.dot
// CHECK: %[[LAST:.*]] = attn.transpose %arg
// CHECK: %[[P:.*]] = attn.dot %[[LAST]]
// CHECK: attn.queue {{.*}} at %arg
// CHECK: attn.store %[[P]] adds
// CHECK: attn.yield
// CHECK: attn.store {{.*}} adds

// A helper warp tells later tiles how far the queue has come.
// ROLES: hopper.role signaller first_warp 3 warps 1
// ROLES: attn.queue

// The consumers only hand over the operand. Their partner computes the product and adds it.
// ROLES: hopper.role partner first_warp 12 warps 4
// ROLES: hopper.mma
// ROLES: attn.queue
// ROLES: hopper.await
// ROLES: hopper.release
// ROLES: hopper.store {{.*}} adds
// ROLES: hopper.role consumer
// ROLES: hopper.publish
// ROLES-NOT: {{hopper.store|attn.queue}}

// No thread block starts at the tile of its own index.
// NVVM-NOT: sreg.ctaid.x
// NVVM: st.release.gpu
// NVVM: nvvm.setmaxregister{{ +}}decrease 64
// NVVM: ld.acquire.gpu
// NVVM-NOT: st.release.gpu
// NVVM: nvvm.setmaxregister{{ +}}increase 208
attn.kernel @k(%x: !x, %count: i32) -> (%y: !y, %turns: !turns) stage(sized)
    attributes {schedule = #attn.schedule<gatherer=1>, zeroed = ["y", "turns"]} {
  %zero = arith.constant 0 : i64
  %width = arith.constant 64 : i64
  %n = attn.size "N"
  %all = attn.range %zero to %width : <64>
  %c0 = arith.constant 0 : i32
  attn.parallel %i in %count {
    %ahead = arith.extui %i : i32 to i64
    %own = attn.range %ahead to %n : <64>
    %k = attn.load %x[%own, %all] : !x[!r, !r] -> !half
    attn.sweep %c0 to %count classify {
    ^bb0(%first: i32, %last: i32):
      %true = arith.constant true
      attn.yield %true, %true : i1, i1
    } do {
    ^bb0(%j: i32, %is_full: i1):
      %wide = arith.extui %j : i32 to i64
      %block = attn.range %wide to %n : <64>
      %q = attn.load %x[%block, %all] : !x[!r, !r] -> !half
      %s = attn.dot %k, %q : !half, !half -> !tile
      %w = arith.truncf %s : !tile to !half
      %flipped = attn.transpose %w : !half
      %product = attn.dot %flipped, %k : !half, !half -> !tile
      attn.queue %turns[%own] behind %ahead at %j : !turns[!r]
      attn.store %product adds, %y[%block, %all] : !tile, !y[!r, !r]
      attn.yield
    }
    attn.queue %turns[%own] behind %ahead : !turns[!r]
  }
}
