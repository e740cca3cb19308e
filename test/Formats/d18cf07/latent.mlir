module {
  attn.kernel @latent(%q: !attn.view<f16[B, H, 576]>, %pages: !attn.view<f16[P, 64, 576]>, %table: !attn.view<si32[B, L]>, %lengths: !attn.view<si32[B]>, %scale: f32) -> (%o: !attn.view<f16[B, H, 512]>) attributes {schedule = "consumers=2,block=64,width=256,stages=2,tile_stages=1,store_cols=64,skip=1,rotate=0,ping_pong=0,overlap=0,guard=0,side_by_side=1"} {
    %0 = attn.size "B"
    %1 = attn.size "H"
    %2 = attn.size "P"
    %3 = attn.size "L"
    %cst = arith.constant 0.0416666679 : f32
    attn.define "scale" = %cst : f32
    %true = arith.constant true
    attn.assert %true, "'pages' must have pages of 64 rows"
    %c0_i64 = arith.constant 0 : i64
    %c0_i64_0 = arith.constant 0 : i64
    %c0_i64_1 = arith.constant 0 : i64
    %4 = arith.maxsi %0, %c0_i64_1 : i64
    %c2147483647_i64 = arith.constant 2147483647 : i64
    %5 = arith.minsi %4, %c2147483647_i64 : i64
    %6 = arith.trunci %5 : i64 to i32
    %c0_i64_2 = arith.constant 0 : i64
    %7 = arith.maxsi %1, %c0_i64_2 : i64
    %c2147483647_i64_3 = arith.constant 2147483647 : i64
    %8 = arith.minsi %7, %c2147483647_i64_3 : i64
    %c63_i64 = arith.constant 63 : i64
    %9 = arith.addi %8, %c63_i64 : i64
    %c64_i64 = arith.constant 64 : i64
    %10 = arith.divui %9, %c64_i64 : i64
    %11 = arith.trunci %10 : i64 to i32
    attn.parallel %arg0, %arg1 in %6, %11 {
      %12 = arith.extui %arg0 : i32 to i64
      %13 = arith.extui %arg1 : i32 to i64
      %c64_i64_4 = arith.constant 64 : i64
      %14 = arith.muli %13, %c64_i64_4 : i64
      %15 = attn.range %14 to %1 : <64>
      %c0_i64_5 = arith.constant 0 : i64
      %c576_i64 = arith.constant 576 : i64
      %16 = attn.range %c0_i64_5 to %c576_i64 : <576>
      %17 = attn.load %q[%12, %15, %16] : <f16[B, H, 576]>[i64, !attn.range<64>, !attn.range<576>] -> tensor<64x576xf16>
      %cst_6 = arith.constant 0.000000e+00 : f32
      %cst_7 = arith.constant dense<0.000000e+00> : tensor<64x512xf32>
      %18 = attn.softmax.init : <64>
      %19 = attn.load %lengths[%12] : <si32[B]>[i64] -> i64
      %c64_i64_8 = arith.constant 64 : i64
      %20 = arith.muli %3, %c64_i64_8 : i64
      %21 = arith.minsi %19, %20 : i64
      %c0_i64_9 = arith.constant 0 : i64
      %c0_i64_10 = arith.constant 0 : i64
      %22 = arith.maxsi %21, %c0_i64_10 : i64
      %c2147483647_i64_11 = arith.constant 2147483647 : i64
      %23 = arith.minsi %22, %c2147483647_i64_11 : i64
      %c63_i64_12 = arith.constant 63 : i64
      %24 = arith.addi %23, %c63_i64_12 : i64
      %c64_i64_13 = arith.constant 64 : i64
      %25 = arith.divui %24, %c64_i64_13 : i64
      %26 = arith.trunci %25 : i64 to i32
      %27 = attn.split %26 rows %15 : !attn.range<64>
      %c0_i32 = arith.constant 0 : i32
      %c1_i32 = arith.constant 1 : i32
      %28:2 = scf.for %arg2 = %c0_i32 to %27 step %c1_i32 iter_args(%arg3 = %cst_7, %arg4 = %18) -> (tensor<64x512xf32>, !attn.softmax<64>)  : i32 {
        %32 = arith.extui %arg2 : i32 to i64
        %c64_i64_15 = arith.constant 64 : i64
        %33 = arith.muli %32, %c64_i64_15 : i64
        %34 = attn.range %33 to %21 : <64>
        %c0_i64_16 = arith.constant 0 : i64
        %c576_i64_17 = arith.constant 576 : i64
        %35 = attn.range %c0_i64_16 to %c576_i64_17 : <576>
        %36 = attn.load %pages[%12, %34, %35] {page_size = 64 : i64, page_table = "table", zero_rows} : <f16[P, 64, 576]>[i64, !attn.range<64>, !attn.range<576>] -> tensor<64x576xf16>
        %37 = attn.transpose %36 : tensor<64x576xf16>
        %38 = attn.dot %17, %37 : tensor<64x576xf16>, tensor<576x64xf16> -> tensor<64x64xf32>
        %39 = attn.broadcast %scale : f32 -> tensor<64x64xf32>
        %40 = arith.mulf %38, %39 : tensor<64x64xf32>
        %41 = attn.slice %36[0] : tensor<64x576xf16> -> tensor<64x512xf16>
        %42 = attn.exists %34 : <64> -> tensor<1x64xi1>
        %cst_18 = arith.constant 0xFF800000 : f32
        %43 = attn.broadcast %42 : tensor<1x64xi1> -> tensor<64x64xi1>
        %cst_19 = arith.constant dense<0xFF800000> : tensor<64x64xf32>
        %44 = arith.select %43, %40, %cst_19 : tensor<64x64xi1>, tensor<64x64xf32>
        %next, %weights, %factor = attn.softmax.step %arg4, %44 : <64>, tensor<64x64xf32> -> tensor<64x64xf32>
        %45 = attn.softmax.rescale %arg3, %factor : tensor<64x512xf32>
        %46 = arith.truncf %weights : tensor<64x64xf32> to tensor<64x64xf16>
        %47 = attn.dot %46, %41 : tensor<64x64xf16>, tensor<64x512xf16> -> tensor<64x512xf32>
        %48 = arith.addf %45, %47 : tensor<64x512xf32>
        scf.yield %48, %next : tensor<64x512xf32>, !attn.softmax<64>
      }
      %29 = attn.softmax.normalize %28#1, %28#0 : <64>, tensor<64x512xf32>
      %30 = arith.truncf %29 : tensor<64x512xf32> to tensor<64x512xf16>
      %c0_i64_14 = arith.constant 0 : i64
      %c512_i64 = arith.constant 512 : i64
      %31 = attn.range %c0_i64_14 to %c512_i64 : <512>
      attn.store %30, %o[%12, %15, %31] : tensor<64x512xf16>, <f16[B, H, 512]>[i64, !attn.range<64>, !attn.range<512>]
    }
  }
}

