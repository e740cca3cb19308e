// What earlier releases wrote is upgraded as it is read. Python tests run their real files.
// RUN: attn-translate %s | FileCheck %s
// RUN: sed 's/page_size = 64, //' %s > %t.mlir
// RUN: not attn-translate %t.mlir 2>&1 | FileCheck %s --check-prefix=ERROR

!r = !attn.range<64>
!half = tensor<64x64xf16>
!pages = !attn.view<f16[P, 64, 64]>
!y = !attn.view<f32[N, 64]>

// CHECK: stage(sized) attributes {schedule = #attn.schedule<consumers=1,block=32,
// CHECK: %[[PAGED:.*]] = attn.paged %x
// CHECK: attn.load %[[PAGED]]
// CHECK: attn.dot {{.*}} {swapped}
// ERROR: needs a page size, and a page table
attn.kernel @k(%x: !pages, %table: !attn.view<si32[B, T]>) -> (%y: !y) attributes {schedule = "consumers=1,block=32"} {
  %zero = arith.constant 0 : i64
  %width = arith.constant 64 : i64
  %r = attn.range %zero to %width : <64>
  %t = attn.load %x[%zero, %r, %r] {page_size = 64, page_table = "table"} : !pages[i64, !r, !r] -> !half
  %s = attn.dot %t, %t {attn.swapped} : !half, !half -> tensor<64x64xf32>
  attn.store %s, %y[%r, %r] : tensor<64x64xf32>, !y[!r, !r]
}
