// RUN: attn-opt %s --hopper-share-diagonals | FileCheck %s

!indices = tensor<64x128xi64>
!mask = tensor<64x128xi1>

// The mask depends on the distance alone, so its remainder is taken once for each diagonal.
// CHECK: %[[MASK:.*]] = hopper.diagonals slope -1
// CHECK: attn.mod {{.*}} : i64
// CHECK: hopper.vote %{{.*}}, %[[MASK]]
attn.kernel @k(%period: i64) -> (%y: !attn.view<f32[N]>) stage(roles) attributes {schedule = #attn.schedule<consumers=1>} {
  %votes = hopper.ring "votes" vectors : <2, tensor<1x32xi32>>
  hopper.role consumer first_warp 4 warps 4 {
    %zero = arith.constant 0 : i64
    %n = attn.size "N"
    %own = attn.range %zero to %n : <64>
    %block = attn.range %zero to %n : <128>
    %rows = attn.iota %own : !attn.range<64> -> tensor<64x1xi64>
    %cols = attn.iota %block : !attn.range<128> -> tensor<1x128xi64>
    %i = attn.broadcast %rows : tensor<64x1xi64> -> !indices
    %j = attn.broadcast %cols : tensor<1x128xi64> -> !indices
    %periods = attn.broadcast %period : i64 -> !indices
    %none = arith.constant dense<0> : !indices
    %mixed = arith.subi %i, %j : !indices
    %rest = attn.mod %mixed, %periods : !indices
    %mask = arith.cmpi eq, %rest, %none : !indices
    %matters = hopper.vote %votes, %mask : <2, tensor<1x32xi32>>, !mask
  }
}
