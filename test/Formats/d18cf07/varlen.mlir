module {
  attn.kernel @varlen(%q: !attn.view<f16[N, H, 64]>, %k: !attn.view<f16[N, H, 64]>, %v: !attn.view<f16[N, H, 64]>, %offsets: !attn.view<si32[B]>, %scale: f32) -> (%o: !attn.view<f16[N, H, 64]>) attributes {schedule = "consumers=3,block=128,width=256,stages=4,tile_stages=2,store_cols=256,skip=1,rotate=1,ping_pong=1,overlap=0,guard=1,side_by_side=0"} {
    %0 = attn.size "N"
    %1 = attn.size "H"
    %2 = attn.size "B"
    %cst = arith.constant 1.250000e-01 : f32
    attn.define "scale" = %cst : f32
    %c1_i64 = arith.constant 1 : i64
    %3 = arith.subi %2, %c1_i64 : i64
    %c0_i64 = arith.constant 0 : i64
    %c0_i64_0 = arith.constant 0 : i64
    %4 = arith.maxsi %3, %c0_i64_0 : i64
    %c2147483647_i64 = arith.constant 2147483647 : i64
    %5 = arith.minsi %4, %c2147483647_i64 : i64
    %6 = arith.trunci %5 : i64 to i32
    attn.parallel %arg0 in %6 {
      %7 = arith.extui %arg0 : i32 to i64
      %8 = attn.load %offsets[%7] : <si32[B]>[i64] -> i64
      %c1_i64_1 = arith.constant 1 : i64
      %9 = arith.addi %7, %c1_i64_1 : i64
      %10 = attn.load %offsets[%9] : <si32[B]>[i64] -> i64
      %c0_i64_2 = arith.constant 0 : i64
      %c0_i64_3 = arith.constant 0 : i64
      %11 = arith.maxsi %1, %c0_i64_3 : i64
      %c2147483647_i64_4 = arith.constant 2147483647 : i64
      %12 = arith.minsi %11, %c2147483647_i64_4 : i64
      %13 = arith.trunci %12 : i64 to i32
      %14 = arith.subi %10, %8 : i64
      %c0_i64_5 = arith.constant 0 : i64
      %15 = arith.maxsi %14, %c0_i64_5 : i64
      %c2147483647_i64_6 = arith.constant 2147483647 : i64
      %16 = arith.minsi %15, %c2147483647_i64_6 : i64
      %c191_i64 = arith.constant 191 : i64
      %17 = arith.addi %16, %c191_i64 : i64
      %c192_i64 = arith.constant 192 : i64
      %18 = arith.divui %17, %c192_i64 : i64
      %19 = arith.trunci %18 : i64 to i32
      attn.parallel %arg1, %arg2 in %13, %19 {
        %20 = arith.extui %arg1 : i32 to i64
        %21 = arith.extui %arg2 : i32 to i64
        %c192_i64_7 = arith.constant 192 : i64
        %22 = arith.muli %21, %c192_i64_7 : i64
        %23 = arith.addi %8, %22 : i64
        %24 = arith.extui %19 : i32 to i64
        %c192_i64_8 = arith.constant 192 : i64
        %25 = arith.muli %24, %c192_i64_8 : i64
        %26 = arith.subi %10, %8 : i64
        %27 = arith.subi %25, %26 : i64
        %28 = arith.trunci %27 : i64 to i32
        %c64_i32 = arith.constant 64 : i32
        %29 = arith.divui %28, %c64_i32 : i32
        %30 = arith.extui %29 : i32 to i64
        %c64_i64 = arith.constant 64 : i64
        %31 = arith.muli %30, %c64_i64 : i64
        %32 = arith.subi %23, %31 : i64
        %33 = attn.range %32 from %8 to %10 : <192>
        %c0_i64_9 = arith.constant 0 : i64
        %c64_i64_10 = arith.constant 64 : i64
        %34 = attn.range %c0_i64_9 to %c64_i64_10 : <64>
        %35 = attn.load %q[%33, %20, %34] : <f16[N, H, 64]>[!attn.range<192>, i64, !attn.range<64>] -> tensor<192x64xf16>
        %cst_11 = arith.constant 0.000000e+00 : f32
        %cst_12 = arith.constant dense<0.000000e+00> : tensor<192x64xf32>
        %36 = attn.softmax.init : <192>
        %37 = arith.subi %10, %8 : i64
        %c0_i64_13 = arith.constant 0 : i64
        %38 = arith.maxsi %37, %c0_i64_13 : i64
        %c2147483647_i64_14 = arith.constant 2147483647 : i64
        %39 = arith.minsi %38, %c2147483647_i64_14 : i64
        %c127_i64 = arith.constant 127 : i64
        %40 = arith.addi %39, %c127_i64 : i64
        %c128_i64 = arith.constant 128 : i64
        %41 = arith.divui %40, %c128_i64 : i64
        %42 = arith.trunci %41 : i64 to i32
        %c0_i32 = arith.constant 0 : i32
        %c1_i32 = arith.constant 1 : i32
        %43:2 = scf.for %arg3 = %c0_i32 to %42 step %c1_i32 iter_args(%arg4 = %cst_12, %arg5 = %36) -> (tensor<192x64xf32>, !attn.softmax<192>)  : i32 {
          %47 = arith.extui %arg3 : i32 to i64
          %48 = arith.extui %42 : i32 to i64
          %c1_i64_17 = arith.constant 1 : i64
          %49 = arith.subi %48, %c1_i64_17 : i64
          %50 = arith.subi %49, %47 : i64
          %c128_i64_18 = arith.constant 128 : i64
          %51 = arith.muli %50, %c128_i64_18 : i64
          %52 = arith.addi %8, %51 : i64
          %53 = attn.range %52 to %10 : <128>
          %c0_i64_19 = arith.constant 0 : i64
          %c64_i64_20 = arith.constant 64 : i64
          %54 = attn.range %c0_i64_19 to %c64_i64_20 : <64>
          %55 = attn.load %k[%53, %20, %54] : <f16[N, H, 64]>[!attn.range<128>, i64, !attn.range<64>] -> tensor<128x64xf16>
          %56 = attn.transpose %55 : tensor<128x64xf16>
          %57 = attn.dot %35, %56 : tensor<192x64xf16>, tensor<64x128xf16> -> tensor<192x128xf32>
          %58 = attn.broadcast %scale : f32 -> tensor<192x128xf32>
          %59 = arith.mulf %57, %58 : tensor<192x128xf32>
          %60 = attn.iota %53 : <128> -> tensor<128x1xi64>
          %61 = attn.transpose %60 : tensor<128x1xi64>
          %62 = attn.iota %33 : <192> -> tensor<192x1xi64>
          %63 = attn.broadcast %61 : tensor<1x128xi64> -> tensor<192x128xi64>
          %64 = attn.broadcast %62 : tensor<192x1xi64> -> tensor<192x128xi64>
          %65 = arith.cmpi sle, %63, %64 : tensor<192x128xi64>
          %cst_21 = arith.constant 0xFF800000 : f32
          %cst_22 = arith.constant dense<0xFF800000> : tensor<192x128xf32>
          %66 = arith.select %65, %59, %cst_22 : tensor<192x128xi1>, tensor<192x128xf32>
          %c0_i64_23 = arith.constant 0 : i64
          %c64_i64_24 = arith.constant 64 : i64
          %67 = attn.range %c0_i64_23 to %c64_i64_24 : <64>
          %68 = attn.load %v[%53, %20, %67] {zero_rows} : <f16[N, H, 64]>[!attn.range<128>, i64, !attn.range<64>] -> tensor<128x64xf16>
          %69 = attn.exists %53 : <128> -> tensor<1x128xi1>
          %cst_25 = arith.constant 0xFF800000 : f32
          %70 = attn.broadcast %69 : tensor<1x128xi1> -> tensor<192x128xi1>
          %cst_26 = arith.constant dense<0xFF800000> : tensor<192x128xf32>
          %71 = arith.select %70, %66, %cst_26 : tensor<192x128xi1>, tensor<192x128xf32>
          %next, %weights, %factor = attn.softmax.step %arg5, %71 : <192>, tensor<192x128xf32> -> tensor<192x128xf32>
          %72 = attn.softmax.rescale %arg4, %factor : tensor<192x64xf32>
          %73 = arith.truncf %weights : tensor<192x128xf32> to tensor<192x128xf16>
          %74 = attn.dot %73, %68 : tensor<192x128xf16>, tensor<128x64xf16> -> tensor<192x64xf32>
          %75 = arith.addf %72, %74 : tensor<192x64xf32>
          scf.yield %75, %next : tensor<192x64xf32>, !attn.softmax<192>
        }
        %44 = attn.softmax.normalize %43#1, %43#0 : <192>, tensor<192x64xf32>
        %45 = arith.truncf %44 : tensor<192x64xf32> to tensor<192x64xf16>
        %c0_i64_15 = arith.constant 0 : i64
        %c64_i64_16 = arith.constant 64 : i64
        %46 = attn.range %c0_i64_15 to %c64_i64_16 : <64>
        attn.store %45, %o[%33, %20, %46] : tensor<192x64xf16>, <f16[N, H, 64]>[!attn.range<192>, i64, !attn.range<64>]
      }
    }
  }
}

