// RUN: not attn-opt %s --attn-fuse-tiles 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: not attn-opt %s --attn-size-tiles --attn-summarize-masks 2>&1 | FileCheck %s --check-prefix=LATE
// RUN: sed 's/ stage(open)//' %s > %t.mlir
// RUN: not attn-opt %t.mlir --attn-size-tiles 2>&1 | FileCheck %s --check-prefix=NONE
// RUN: attn-translate %t.mlir | attn-opt --attn-size-tiles | FileCheck %s

// The pipeline goes on from any stage.
// RUN: attn-opt %s --attn-pipeline -o %t.whole
// RUN: attn-opt %s --attn-size-tiles | attn-opt --attn-pipeline | diff - %t.whole
// RUN: attn-opt %s --attn-size-tiles --attn-make-persistent --convert-attn-to-hopper -o %t.async
// RUN: attn-opt %t.async --attn-pipeline | FileCheck %s --check-prefix=NVVM
// RUN: attn-opt %t.async --hopper-split-roles | attn-opt --attn-pipeline | FileCheck %s --check-prefix=NVVM
// RUN: attn-opt %t.whole --attn-pipeline | diff - %t.whole

// EARLY: error: attn-fuse-tiles takes a kernel at stage 'sized', but 'k' is at 'open'; attn-size-tiles takes it to the next
// LATE: error: attn-summarize-masks takes a kernel at stage 'open', but 'k' is at 'sized'
// NONE: error: attn-size-tiles takes a kernel at stage 'open', but 'k' states none
// CHECK: stage(sized)
// NVVM: llvm.func @k_kernel
attn.kernel @k(%x: f32) -> (%y: !attn.view<f32[N]>) stage(open) attributes {schedule = #attn.schedule<>} {
  %zero = arith.constant 0 : i64
  %n = attn.size "N"
  %all = attn.domain %zero to %n : <i64>
  attn.forall %all : !attn.domain<i64> {
  ^bb0(%i: i64):
    attn.store %x, %y[%i] : f32, <f32[N]>[i64]
    attn.yield
  }
}
