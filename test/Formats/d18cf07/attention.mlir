module {
  attn.kernel @attention(%q: !attn.view<f16[B, H, M, 64]>, %k: !attn.view<f16[B, G, N, 64]>, %v: !attn.view<f16[B, G, N, 64]>, %scale: f32) -> (%o: !attn.view<f16[B, H, M, 64]>, %lse: !attn.view<f32[B, H, M]>) attributes {schedule = "consumers=3,block=128,width=256,stages=4,tile_stages=2,store_cols=256,skip=1,rotate=1,ping_pong=1,overlap=0,guard=1,side_by_side=0"} {
    %0 = attn.size "B"
    %1 = attn.size "H"
    %2 = attn.size "M"
    %3 = attn.size "G"
    %4 = attn.size "N"
    %cst = arith.constant 1.250000e-01 : f32
    attn.define "scale" = %cst : f32
    %5 = attn.mod %1, %3 : i64
    %c0_i64 = arith.constant 0 : i64
    %6 = arith.cmpi eq, %5, %c0_i64 : i64
    attn.assert %6, "query heads must be a multiple of key heads"
    %c0_i64_0 = arith.constant 0 : i64
    %c0_i64_1 = arith.constant 0 : i64
    %c0_i64_2 = arith.constant 0 : i64
    %c0_i64_3 = arith.constant 0 : i64
    %7 = arith.maxsi %0, %c0_i64_3 : i64
    %c2147483647_i64 = arith.constant 2147483647 : i64
    %8 = arith.minsi %7, %c2147483647_i64 : i64
    %9 = arith.trunci %8 : i64 to i32
    %c0_i64_4 = arith.constant 0 : i64
    %10 = arith.maxsi %1, %c0_i64_4 : i64
    %c2147483647_i64_5 = arith.constant 2147483647 : i64
    %11 = arith.minsi %10, %c2147483647_i64_5 : i64
    %12 = arith.trunci %11 : i64 to i32
    %c0_i64_6 = arith.constant 0 : i64
    %13 = arith.maxsi %2, %c0_i64_6 : i64
    %c2147483647_i64_7 = arith.constant 2147483647 : i64
    %14 = arith.minsi %13, %c2147483647_i64_7 : i64
    %c191_i64 = arith.constant 191 : i64
    %15 = arith.addi %14, %c191_i64 : i64
    %c192_i64 = arith.constant 192 : i64
    %16 = arith.divui %15, %c192_i64 : i64
    %17 = arith.trunci %16 : i64 to i32
    attn.parallel %arg0, %arg1, %arg2 in %9, %12, %17 {
      %18 = arith.extui %arg0 : i32 to i64
      %19 = arith.extui %arg1 : i32 to i64
      %20 = arith.extui %arg2 : i32 to i64
      %c192_i64_8 = arith.constant 192 : i64
      %21 = arith.muli %20, %c192_i64_8 : i64
      %22 = arith.extui %17 : i32 to i64
      %c192_i64_9 = arith.constant 192 : i64
      %23 = arith.muli %22, %c192_i64_9 : i64
      %24 = arith.subi %23, %2 : i64
      %25 = arith.trunci %24 : i64 to i32
      %c64_i32 = arith.constant 64 : i32
      %26 = arith.divui %25, %c64_i32 : i32
      %27 = arith.extui %26 : i32 to i64
      %c64_i64 = arith.constant 64 : i64
      %28 = arith.muli %27, %c64_i64 : i64
      %29 = arith.subi %21, %28 : i64
      %30 = attn.range %29 from %c0_i64_0 to %2 : <192>
      %31 = attn.div %1, %3 : i64
      %32 = attn.div %19, %31 : i64
      %c0_i64_10 = arith.constant 0 : i64
      %c64_i64_11 = arith.constant 64 : i64
      %33 = attn.range %c0_i64_10 to %c64_i64_11 : <64>
      %34 = attn.load %q[%18, %19, %30, %33] : <f16[B, H, M, 64]>[i64, i64, !attn.range<192>, !attn.range<64>] -> tensor<192x64xf16>
      %cst_12 = arith.constant 0.000000e+00 : f32
      %cst_13 = arith.constant dense<0.000000e+00> : tensor<192x64xf32>
      %35 = attn.softmax.init : <192>
      %c0_i64_14 = arith.constant 0 : i64
      %c0_i64_15 = arith.constant 0 : i64
      %36 = arith.maxsi %4, %c0_i64_15 : i64
      %c2147483647_i64_16 = arith.constant 2147483647 : i64
      %37 = arith.minsi %36, %c2147483647_i64_16 : i64
      %c127_i64 = arith.constant 127 : i64
      %38 = arith.addi %37, %c127_i64 : i64
      %c128_i64 = arith.constant 128 : i64
      %39 = arith.divui %38, %c128_i64 : i64
      %40 = arith.trunci %39 : i64 to i32
      %c0_i32 = arith.constant 0 : i32
      %c1_i32 = arith.constant 1 : i32
      %41:2 = scf.for %arg3 = %c0_i32 to %40 step %c1_i32 iter_args(%arg4 = %cst_13, %arg5 = %35) -> (tensor<192x64xf32>, !attn.softmax<192>)  : i32 {
        %46 = arith.extui %arg3 : i32 to i64
        %47 = arith.extui %40 : i32 to i64
        %c1_i64 = arith.constant 1 : i64
        %48 = arith.subi %47, %c1_i64 : i64
        %49 = arith.subi %48, %46 : i64
        %c128_i64_19 = arith.constant 128 : i64
        %50 = arith.muli %49, %c128_i64_19 : i64
        %51 = attn.range %50 to %4 : <128>
        %c0_i64_20 = arith.constant 0 : i64
        %c64_i64_21 = arith.constant 64 : i64
        %52 = attn.range %c0_i64_20 to %c64_i64_21 : <64>
        %53 = attn.load %k[%18, %32, %51, %52] : <f16[B, G, N, 64]>[i64, i64, !attn.range<128>, !attn.range<64>] -> tensor<128x64xf16>
        %54 = attn.transpose %53 : tensor<128x64xf16>
        %55 = attn.dot %34, %54 : tensor<192x64xf16>, tensor<64x128xf16> -> tensor<192x128xf32>
        %56 = attn.broadcast %scale : f32 -> tensor<192x128xf32>
        %57 = arith.mulf %55, %56 : tensor<192x128xf32>
        %58 = attn.iota %51 : <128> -> tensor<128x1xi64>
        %59 = attn.transpose %58 : tensor<128x1xi64>
        %60 = arith.subi %4, %2 : i64
        %61 = arith.addi %29, %60 : i64
        %62 = arith.addi %2, %60 : i64
        %63 = arith.addi %c0_i64_0, %60 : i64
        %64 = attn.range %61 from %63 to %62 : <192>
        %65 = attn.iota %64 : <192> -> tensor<192x1xi64>
        %66 = attn.broadcast %59 : tensor<1x128xi64> -> tensor<192x128xi64>
        %67 = attn.broadcast %65 : tensor<192x1xi64> -> tensor<192x128xi64>
        %68 = arith.cmpi sle, %66, %67 : tensor<192x128xi64>
        %cst_22 = arith.constant 0xFF800000 : f32
        %cst_23 = arith.constant dense<0xFF800000> : tensor<192x128xf32>
        %69 = arith.select %68, %57, %cst_23 : tensor<192x128xi1>, tensor<192x128xf32>
        %70 = attn.exists %51 : <128> -> tensor<1x128xi1>
        %cst_24 = arith.constant 0xFF800000 : f32
        %71 = attn.broadcast %70 : tensor<1x128xi1> -> tensor<192x128xi1>
        %cst_25 = arith.constant dense<0xFF800000> : tensor<192x128xf32>
        %72 = arith.select %71, %69, %cst_25 : tensor<192x128xi1>, tensor<192x128xf32>
        %next, %weights, %factor = attn.softmax.step %arg5, %72 : <192>, tensor<192x128xf32> -> tensor<192x128xf32>
        %73 = attn.softmax.rescale %arg4, %factor : tensor<192x64xf32>
        %74 = arith.truncf %weights : tensor<192x128xf32> to tensor<192x128xf16>
        %c0_i64_26 = arith.constant 0 : i64
        %c64_i64_27 = arith.constant 64 : i64
        %75 = attn.range %c0_i64_26 to %c64_i64_27 : <64>
        %76 = attn.load %v[%18, %32, %51, %75] {zero_rows} : <f16[B, G, N, 64]>[i64, i64, !attn.range<128>, !attn.range<64>] -> tensor<128x64xf16>
        %77 = attn.dot %74, %76 : tensor<192x128xf16>, tensor<128x64xf16> -> tensor<192x64xf32>
        %78 = arith.addf %73, %77 : tensor<192x64xf32>
        scf.yield %78, %next : tensor<192x64xf32>, !attn.softmax<192>
      }
      %42 = attn.softmax.normalize %41#1, %41#0 : <192>, tensor<192x64xf32>
      %43 = arith.truncf %42 : tensor<192x64xf32> to tensor<192x64xf16>
      %c0_i64_17 = arith.constant 0 : i64
      %c64_i64_18 = arith.constant 64 : i64
      %44 = attn.range %c0_i64_17 to %c64_i64_18 : <64>
      attn.store %43, %o[%18, %19, %30, %44] : tensor<192x64xf16>, <f16[B, H, M, 64]>[i64, i64, !attn.range<192>, !attn.range<64>]
      %45 = attn.softmax.lse %41#1 : <192> -> tensor<192x1xf32>
      attn.store %45, %lse[%18, %19, %30] : tensor<192x1xf32>, <f32[B, H, M]>[i64, i64, !attn.range<192>]
    }
  }
}

