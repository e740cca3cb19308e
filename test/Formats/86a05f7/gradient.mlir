module {
  attn.kernel @attention_forward(%q: !attn.view<f16[B, H, M, 64]>, %k: !attn.view<f16[B, G, N, 64]>, %v: !attn.view<f16[B, G, N, 64]>, %scale: f32, %d_o: !attn.view<f16[B, H, M, 64]>) -> (%o: !attn.view<f16[B, H, M, 64]>, %attn_saved: !attn.view<f32[B, H, M]>, %attn_saved_2: !attn.view<f32[B, H, M]>) attributes {schedule = #attn.schedule<consumers=3,block=128,width=256,stages=4,tile_stages=2,store_cols=256,skip=1,rotate=1,ping_pong=1,overlap=0,guard=1,side_by_side=0,gatherer=0,residents=1,prepare=0>} {
    %cst = arith.constant dense<0xFF800000> : tensor<128x128xf32, #attn.axes<rows, cols>>
    %cst_0 = arith.constant dense<0.000000e+00> : tensor<128x64xf32, #attn.axes<rows, _>>
    %c64_i64 = arith.constant 64 : i64
    %c0_i64 = arith.constant 0 : i64
    %cst_1 = arith.constant 1.250000e-01 : f32
    %0 = attn.size "B"
    %1 = attn.size "H"
    %2 = attn.size "M"
    %3 = attn.size "G"
    %4 = attn.size "N"
    attn.define "scale" = %cst_1 : f32
    %5 = attn.mod %1, %3 : i64
    %6 = arith.cmpi eq, %5, %c0_i64 : i64
    attn.assert %6, "query heads must be a multiple of key heads"
    %7 = attn.domain %c0_i64 to %0 : <i64>
    %8 = attn.domain %c0_i64 to %1 : <i64>
    %9 = attn.domain %c0_i64 to %2 open rows : <!attn.range<128, rows>>
    attn.forall %7, %8, %9 : !attn.domain<i64>, !attn.domain<i64>, !attn.domain<!attn.range<128, rows>> {
    ^bb0(%arg0: i64, %arg1: i64, %arg2: !attn.range<128, rows>):
      %10 = attn.div %1, %3 : i64
      %11 = attn.div %arg1, %10 : i64
      %12 = attn.range %c0_i64 to %c64_i64 : <64>
      %13 = attn.load %q[%arg0, %arg1, %arg2, %12] : <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<rows, _>>
      %14 = attn.softmax.init : <128, #attn.axes<rows, _>>
      %15 = attn.domain %c0_i64 to %4 reversed open block : <!attn.range<128, cols>>
      %16:2 = attn.for %15 : !attn.domain<!attn.range<128, cols>> carrying(%cst_0, %14 : tensor<128x64xf32, #attn.axes<rows, _>>, !attn.softmax<128, #attn.axes<rows, _>>) -> tensor<128x64xf32, #attn.axes<rows, _>>, !attn.softmax<128, #attn.axes<rows, _>> {
      ^bb0(%arg3: !attn.range<128, cols>, %arg4: tensor<128x64xf32, #attn.axes<rows, _>>, %arg5: !attn.softmax<128, #attn.axes<rows, _>>):
        %19 = attn.load %k[%arg0, %11, %arg3, %12] : <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<cols, _>>
        %20 = attn.transpose %19 : tensor<128x64xf16, #attn.axes<cols, _>>
        %21 = attn.dot %13, %20 : tensor<128x64xf16, #attn.axes<rows, _>>, tensor<64x128xf16, #attn.axes<_, cols>> -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %22 = attn.broadcast %scale : f32 -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %23 = arith.mulf %21, %22 : tensor<128x128xf32, #attn.axes<rows, cols>>
        %24 = attn.iota %arg3 : <128, cols> -> tensor<128x1xi64, #attn.axes<cols, _>>
        %25 = attn.transpose %24 : tensor<128x1xi64, #attn.axes<cols, _>>
        %26 = arith.subi %4, %2 : i64
        %27 = attn.shift %arg2 by %26 : <128, rows>
        %28 = attn.iota %27 : <128, rows> -> tensor<128x1xi64, #attn.axes<rows, _>>
        %29 = attn.broadcast %25 : tensor<1x128xi64, #attn.axes<_, cols>> -> tensor<128x128xi64, #attn.axes<rows, cols>>
        %30 = attn.broadcast %28 : tensor<128x1xi64, #attn.axes<rows, _>> -> tensor<128x128xi64, #attn.axes<rows, cols>>
        %31 = arith.cmpi sle, %29, %30 : tensor<128x128xi64, #attn.axes<rows, cols>>
        %32 = arith.select %31, %23, %cst : tensor<128x128xi1, #attn.axes<rows, cols>>, tensor<128x128xf32, #attn.axes<rows, cols>>
        %next, %weights, %factor = attn.softmax.step %arg5, %32 : <128, #attn.axes<rows, _>>, tensor<128x128xf32, #attn.axes<rows, cols>> -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %33 = attn.softmax.rescale %arg4, %factor : tensor<128x64xf32, #attn.axes<rows, _>>
        %34 = arith.truncf %weights : tensor<128x128xf32, #attn.axes<rows, cols>> to tensor<128x128xf16, #attn.axes<rows, cols>>
        %35 = attn.load %v[%arg0, %11, %arg3, %12] : <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<cols, _>>
        %36 = attn.dot %34, %35 : tensor<128x128xf16, #attn.axes<rows, cols>>, tensor<128x64xf16, #attn.axes<cols, _>> -> tensor<128x64xf32, #attn.axes<rows, _>>
        %37 = arith.addf %33, %36 : tensor<128x64xf32, #attn.axes<rows, _>>
        attn.yield %37, %next : tensor<128x64xf32, #attn.axes<rows, _>>, !attn.softmax<128, #attn.axes<rows, _>>
      }
      %reference, %sum = attn.softmax.parts %16#1 : <128, #attn.axes<rows, _>> -> tensor<128x1xf32, #attn.axes<rows, _>>
      attn.store %sum, %attn_saved_2[%arg0, %arg1, %arg2] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[B, H, M]>[i64, i64, !attn.range<128, rows>]
      attn.store %reference, %attn_saved[%arg0, %arg1, %arg2] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[B, H, M]>[i64, i64, !attn.range<128, rows>]
      %17 = attn.softmax.normalize %16#1, %16#0 : <128, #attn.axes<rows, _>>, tensor<128x64xf32, #attn.axes<rows, _>>
      %18 = arith.truncf %17 : tensor<128x64xf32, #attn.axes<rows, _>> to tensor<128x64xf16, #attn.axes<rows, _>>
      attn.store %18, %o[%arg0, %arg1, %arg2, %12] : tensor<128x64xf16, #attn.axes<rows, _>>, <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>]
      attn.yield
    }
  }
  attn.kernel @attention_prepare(%o: !attn.view<f16[B, H, M, 64]>, %attn_saved: !attn.view<f32[B, H, M]>, %attn_saved_2: !attn.view<f32[B, H, M]>, %d_o: !attn.view<f16[B, H, M, 64]>) -> (%attn_prepared: !attn.view<f32[B, H, M]>, %attn_prepared_2: !attn.view<f32[B, H, M]>, %attn_prepared_3: !attn.view<f32[B, H, M]>, %attn_flag: !attn.view<f32[1]>) attributes {schedule = #attn.schedule<consumers=3,block=128,width=256,stages=4,tile_stages=2,store_cols=256,skip=1,rotate=1,ping_pong=1,overlap=0,guard=0,side_by_side=0,gatherer=0,residents=1,prepare=0>, zeroed = ["attn_flag"]} {
    %cst = arith.constant dense<0> : tensor<128x1xi64, #attn.axes<rows, _>>
    %cst_0 = arith.constant dense<1.000000e+00> : tensor<128x1xf32, #attn.axes<rows, _>>
    %cst_1 = arith.constant dense<1.44269502> : tensor<128x1xf32, #attn.axes<rows, _>>
    %cst_2 = arith.constant dense<5.120000e+02> : tensor<128x1xf32, #attn.axes<rows, _>>
    %cst_3 = arith.constant dense<0xFF800000> : tensor<128x1xf32, #attn.axes<rows, _>>
    %cst_4 = arith.constant dense<0.000000e+00> : tensor<128x1xf32, #attn.axes<rows, _>>
    %c64_i64 = arith.constant 64 : i64
    %c0_i64 = arith.constant 0 : i64
    %0 = attn.size "B"
    %1 = attn.size "H"
    %2 = attn.size "M"
    %3 = attn.domain %c0_i64 to %0 : <i64>
    %4 = attn.domain %c0_i64 to %1 : <i64>
    %5 = attn.domain %c0_i64 to %2 open rows : <!attn.range<128, rows>>
    attn.forall %3, %4, %5 : !attn.domain<i64>, !attn.domain<i64>, !attn.domain<!attn.range<128, rows>> {
    ^bb0(%arg0: i64, %arg1: i64, %arg2: !attn.range<128, rows>):
      %6 = attn.range %c0_i64 to %c64_i64 : <64>
      %7 = attn.load %attn_saved_2[%arg0, %arg1, %arg2] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
      %8 = attn.load %attn_saved[%arg0, %arg1, %arg2] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
      %9 = attn.load %o[%arg0, %arg1, %arg2, %6] : <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<rows, _>>
      %10 = arith.extf %9 : tensor<128x64xf16, #attn.axes<rows, _>> to tensor<128x64xf32, #attn.axes<rows, _>>
      %11 = arith.cmpf oeq, %7, %cst_4 : tensor<128x1xf32, #attn.axes<rows, _>>
      %12 = arith.select %11, %cst_4, %8 : tensor<128x1xi1, #attn.axes<rows, _>>, tensor<128x1xf32, #attn.axes<rows, _>>
      %13 = math.log2 %7 : tensor<128x1xf32, #attn.axes<rows, _>>
      %14 = arith.negf %13 : tensor<128x1xf32, #attn.axes<rows, _>>
      %15 = arith.select %11, %cst_3, %14 : tensor<128x1xi1, #attn.axes<rows, _>>, tensor<128x1xf32, #attn.axes<rows, _>>
      %16 = math.absf %12 : tensor<128x1xf32, #attn.axes<rows, _>>
      %17 = arith.cmpf ogt, %16, %cst_2 : tensor<128x1xf32, #attn.axes<rows, _>>
      %18 = arith.select %17, %12, %cst_4 : tensor<128x1xi1, #attn.axes<rows, _>>, tensor<128x1xf32, #attn.axes<rows, _>>
      attn.store %18, %attn_prepared[%arg0, %arg1, %arg2] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[B, H, M]>[i64, i64, !attn.range<128, rows>]
      %19 = arith.mulf %12, %cst_1 : tensor<128x1xf32, #attn.axes<rows, _>>
      %20 = arith.subf %15, %19 : tensor<128x1xf32, #attn.axes<rows, _>>
      %21 = arith.select %17, %15, %20 : tensor<128x1xi1, #attn.axes<rows, _>>, tensor<128x1xf32, #attn.axes<rows, _>>
      attn.store %21, %attn_prepared_2[%arg0, %arg1, %arg2] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[B, H, M]>[i64, i64, !attn.range<128, rows>]
      %22 = arith.select %17, %cst_0, %cst_4 : tensor<128x1xi1, #attn.axes<rows, _>>, tensor<128x1xf32, #attn.axes<rows, _>>
      attn.scatter %22, %attn_flag[%cst] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[1]>[tensor<128x1xi64, #attn.axes<rows, _>>]
      %23 = attn.load %d_o[%arg0, %arg1, %arg2, %6] : <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<rows, _>>
      %24 = arith.extf %23 : tensor<128x64xf16, #attn.axes<rows, _>> to tensor<128x64xf32, #attn.axes<rows, _>>
      %25 = arith.negf %24 : tensor<128x64xf32, #attn.axes<rows, _>>
      %26 = arith.mulf %25, %10 : tensor<128x64xf32, #attn.axes<rows, _>>
      %27 = attn.reduce sum %26 : tensor<128x64xf32, #attn.axes<rows, _>> -> tensor<128x1xf32, #attn.axes<rows, _>>
      attn.store %27, %attn_prepared_3[%arg0, %arg1, %arg2] : tensor<128x1xf32, #attn.axes<rows, _>>, <f32[B, H, M]>[i64, i64, !attn.range<128, rows>]
      attn.yield
    }
  }
  attn.kernel @attention_d_k_d_v(%q: !attn.view<f16[B, H, M, 64]>, %k: !attn.view<f16[B, G, N, 64]>, %v: !attn.view<f16[B, G, N, 64]>, %scale: f32, %d_o: !attn.view<f16[B, H, M, 64]>, %attn_prepared: !attn.view<f32[B, H, M]>, %attn_prepared_2: !attn.view<f32[B, H, M]>, %attn_prepared_3: !attn.view<f32[B, H, M]>, %attn_flag: !attn.view<f32[1]>) -> (%d_v: !attn.view<f16[B, G, N, 64]>, %d_k: !attn.view<f16[B, G, N, 64]>) attributes {schedule = #attn.schedule<consumers=2,block=64,width=256,stages=4,tile_stages=2,store_cols=256,skip=1,rotate=1,ping_pong=1,overlap=0,guard=0,side_by_side=0,gatherer=0,residents=1,prepare=0>} {
    %cst = arith.constant dense<0.000000e+00> : tensor<128x128xf32, #attn.axes<cols, rows>>
    %cst_0 = arith.constant dense<0.000000e+00> : tensor<128x64xf32, #attn.axes<cols, _>>
    %c1_i64 = arith.constant 1 : i64
    %cst_1 = arith.constant 0.000000e+00 : f32
    %cst_2 = arith.constant 1.44269502 : f32
    %cst_3 = arith.constant 1.000000e+00 : f32
    %c64_i64 = arith.constant 64 : i64
    %c0_i64 = arith.constant 0 : i64
    %0 = attn.size "B"
    %1 = attn.size "H"
    %2 = attn.size "M"
    %3 = attn.size "G"
    %4 = attn.size "N"
    %5 = attn.load %attn_flag[%c0_i64] : <f32[1]>[i64] -> f32
    %6 = arith.cmpf ogt, %5, %cst_1 : f32
    %7 = attn.div %1, %3 : i64
    %8 = arith.cmpi sge, %7, %c0_i64 : i64
    attn.assert %8, "for a gradient, an index must not be divided by a negative number"
    %9 = attn.domain %c0_i64 to %0 : <i64>
    %10 = arith.subi %1, %c1_i64 : i64
    %11 = attn.div %10, %7 : i64
    %12 = arith.addi %11, %c1_i64 : i64
    %13 = arith.maxsi %3, %12 : i64
    %14 = attn.domain %c0_i64 to %13 : <i64>
    %15 = attn.domain %c0_i64 to %4 reversed open rows : <!attn.range<128, cols>>
    attn.forall %9, %14, %15 : !attn.domain<i64>, !attn.domain<i64>, !attn.domain<!attn.range<128, cols>> {
    ^bb0(%arg0: i64, %arg1: i64, %arg2: !attn.range<128, cols>):
      %16 = attn.range %c0_i64 to %c64_i64 : <64>
      %17 = attn.domain %c0_i64 to %2 reversed open block : <!attn.range<128, rows>>
      %18 = arith.muli %arg1, %7 : i64
      %19 = arith.cmpi eq, %arg1, %c0_i64 : i64
      %20 = arith.select %19, %1, %c0_i64 : i64
      %21 = arith.cmpi eq, %7, %c0_i64 : i64
      %22 = arith.addi %18, %7 : i64
      %23 = arith.minsi %22, %1 : i64
      %24 = arith.select %21, %20, %23 : i64
      %25 = attn.domain %18 to %24 : <i64>
      %26 = attn.iota %arg2 : <128, cols> -> tensor<128x1xi64, #attn.axes<cols, _>>
      %27 = arith.subi %4, %2 : i64
      %28 = attn.load %k[%arg0, %arg1, %arg2, %16] : <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<cols, _>>
      %29 = arith.select %6, %cst_3, %scale : f32
      %30 = arith.mulf %29, %cst_2 : f32
      %31 = attn.load %v[%arg0, %arg1, %arg2, %16] : <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<cols, _>>
      %32 = attn.broadcast %scale : f32 -> tensor<128x64xf32, #attn.axes<cols, _>>
      %33:2 = attn.for %17, %25 : !attn.domain<!attn.range<128, rows>>, !attn.domain<i64> carrying(%cst_0, %cst_0 : tensor<128x64xf32, #attn.axes<cols, _>>, tensor<128x64xf32, #attn.axes<cols, _>>) -> tensor<128x64xf32, #attn.axes<cols, _>>, tensor<128x64xf32, #attn.axes<cols, _>> {
      ^bb0(%arg3: !attn.range<128, rows>, %arg4: i64, %arg5: tensor<128x64xf32, #attn.axes<cols, _>>, %arg6: tensor<128x64xf32, #attn.axes<cols, _>>):
        %37 = attn.load %q[%arg0, %arg4, %arg3, %16] : <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<rows, _>>
        %38 = attn.transpose %37 : tensor<128x64xf16, #attn.axes<rows, _>>
        %39 = attn.dot %28, %38 {attn.swapped} : tensor<128x64xf16, #attn.axes<cols, _>>, tensor<64x128xf16, #attn.axes<_, rows>> -> tensor<128x128xf32, #attn.axes<cols, rows>>
        %40 = attn.load %d_o[%arg0, %arg4, %arg3, %16] : <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<rows, _>>
        %41 = attn.transpose %40 : tensor<128x64xf16, #attn.axes<rows, _>>
        %42 = attn.dot %31, %41 {attn.swapped} : tensor<128x64xf16, #attn.axes<cols, _>>, tensor<64x128xf16, #attn.axes<_, rows>> -> tensor<128x128xf32, #attn.axes<cols, rows>>
        %43 = attn.load %attn_prepared[%arg0, %arg4, %arg3] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
        %44 = scf.if %6 -> (tensor<128x128xf32, #attn.axes<cols, rows>>) {
          %71 = attn.broadcast %scale : f32 -> tensor<128x128xf32, #attn.axes<cols, rows>>
          %72 = arith.mulf %39, %71 {attn.rounded} : tensor<128x128xf32, #attn.axes<cols, rows>>
          %73 = attn.transpose %43 : tensor<128x1xf32, #attn.axes<rows, _>>
          %74 = attn.broadcast %73 : tensor<1x128xf32, #attn.axes<_, rows>> -> tensor<128x128xf32, #attn.axes<cols, rows>>
          %75 = arith.subf %72, %74 : tensor<128x128xf32, #attn.axes<cols, rows>>
          scf.yield %75 : tensor<128x128xf32, #attn.axes<cols, rows>>
        } else {
          scf.yield %39 : tensor<128x128xf32, #attn.axes<cols, rows>>
        }
        %45 = attn.broadcast %30 : f32 -> tensor<128x128xf32, #attn.axes<cols, rows>>
        %46 = arith.mulf %44, %45 : tensor<128x128xf32, #attn.axes<cols, rows>>
        %47 = attn.load %attn_prepared_2[%arg0, %arg4, %arg3] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
        %48 = attn.transpose %47 : tensor<128x1xf32, #attn.axes<rows, _>>
        %49 = attn.broadcast %48 : tensor<1x128xf32, #attn.axes<_, rows>> -> tensor<128x128xf32, #attn.axes<cols, rows>>
        %50 = arith.addf %46, %49 : tensor<128x128xf32, #attn.axes<cols, rows>>
        %51 = math.exp2 %50 : tensor<128x128xf32, #attn.axes<cols, rows>>
        %52 = attn.broadcast %26 : tensor<128x1xi64, #attn.axes<cols, _>> -> tensor<128x128xi64, #attn.axes<cols, rows>>
        %53 = attn.shift %arg3 by %27 : <128, rows>
        %54 = attn.iota %53 : <128, rows> -> tensor<128x1xi64, #attn.axes<rows, _>>
        %55 = attn.transpose %54 : tensor<128x1xi64, #attn.axes<rows, _>>
        %56 = attn.broadcast %55 : tensor<1x128xi64, #attn.axes<_, rows>> -> tensor<128x128xi64, #attn.axes<cols, rows>>
        %57 = arith.cmpi sle, %52, %56 : tensor<128x128xi64, #attn.axes<cols, rows>>
        %58 = arith.select %57, %51, %cst : tensor<128x128xi1, #attn.axes<cols, rows>>, tensor<128x128xf32, #attn.axes<cols, rows>>
        %59 = arith.truncf %58 : tensor<128x128xf32, #attn.axes<cols, rows>> to tensor<128x128xf16, #attn.axes<cols, rows>>
        %60 = attn.load %attn_prepared_3[%arg0, %arg4, %arg3] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
        %61 = attn.transpose %60 : tensor<128x1xf32, #attn.axes<rows, _>>
        %62 = attn.broadcast %61 : tensor<1x128xf32, #attn.axes<_, rows>> -> tensor<128x128xf32, #attn.axes<cols, rows>>
        %63 = arith.addf %42, %62 : tensor<128x128xf32, #attn.axes<cols, rows>>
        %64 = arith.mulf %63, %51 : tensor<128x128xf32, #attn.axes<cols, rows>>
        %65 = arith.select %57, %64, %cst : tensor<128x128xi1, #attn.axes<cols, rows>>, tensor<128x128xf32, #attn.axes<cols, rows>>
        %66 = arith.truncf %65 : tensor<128x128xf32, #attn.axes<cols, rows>> to tensor<128x128xf16, #attn.axes<cols, rows>>
        %67 = attn.dot %59, %40 : tensor<128x128xf16, #attn.axes<cols, rows>>, tensor<128x64xf16, #attn.axes<rows, _>> -> tensor<128x64xf32, #attn.axes<cols, _>>
        %68 = arith.addf %arg5, %67 : tensor<128x64xf32, #attn.axes<cols, _>>
        %69 = attn.dot %66, %37 : tensor<128x128xf16, #attn.axes<cols, rows>>, tensor<128x64xf16, #attn.axes<rows, _>> -> tensor<128x64xf32, #attn.axes<cols, _>>
        %70 = arith.addf %arg6, %69 : tensor<128x64xf32, #attn.axes<cols, _>>
        attn.yield %68, %70 : tensor<128x64xf32, #attn.axes<cols, _>>, tensor<128x64xf32, #attn.axes<cols, _>>
      }
      %34 = arith.mulf %33#1, %32 : tensor<128x64xf32, #attn.axes<cols, _>>
      %35 = arith.truncf %33#0 : tensor<128x64xf32, #attn.axes<cols, _>> to tensor<128x64xf16, #attn.axes<cols, _>>
      attn.store %35, %d_v[%arg0, %arg1, %arg2, %16] : tensor<128x64xf16, #attn.axes<cols, _>>, <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>]
      %36 = arith.truncf %34 : tensor<128x64xf32, #attn.axes<cols, _>> to tensor<128x64xf16, #attn.axes<cols, _>>
      attn.store %36, %d_k[%arg0, %arg1, %arg2, %16] : tensor<128x64xf16, #attn.axes<cols, _>>, <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>]
      attn.yield
    }
  }
  attn.kernel @attention_backward(%q: !attn.view<f16[B, H, M, 64]>, %k: !attn.view<f16[B, G, N, 64]>, %v: !attn.view<f16[B, G, N, 64]>, %scale: f32, %d_o: !attn.view<f16[B, H, M, 64]>, %attn_prepared: !attn.view<f32[B, H, M]>, %attn_prepared_2: !attn.view<f32[B, H, M]>, %attn_prepared_3: !attn.view<f32[B, H, M]>, %attn_flag: !attn.view<f32[1]>) -> (%d_q: !attn.view<f16[B, H, M, 64]>) attributes {schedule = #attn.schedule<consumers=2,block=128,width=256,stages=4,tile_stages=2,store_cols=256,skip=1,rotate=1,ping_pong=1,overlap=1,guard=0,side_by_side=0,gatherer=0,residents=1,prepare=0>} {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant dense<0.000000e+00> : tensor<128x64xf32, #attn.axes<rows, _>>
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<128x128xf32, #attn.axes<rows, cols>>
    %cst_2 = arith.constant 1.44269502 : f32
    %cst_3 = arith.constant 1.000000e+00 : f32
    %c64_i64 = arith.constant 64 : i64
    %c0_i64 = arith.constant 0 : i64
    %0 = attn.size "B"
    %1 = attn.size "H"
    %2 = attn.size "M"
    %3 = attn.size "G"
    %4 = attn.size "N"
    %5 = attn.domain %c0_i64 to %0 : <i64>
    %6 = attn.domain %c0_i64 to %1 : <i64>
    %7 = attn.domain %c0_i64 to %2 open rows : <!attn.range<128, rows>>
    %8 = attn.load %attn_flag[%c0_i64] : <f32[1]>[i64] -> f32
    %9 = arith.cmpf ogt, %8, %cst : f32
    attn.forall %5, %6, %7 : !attn.domain<i64>, !attn.domain<i64>, !attn.domain<!attn.range<128, rows>> {
    ^bb0(%arg0: i64, %arg1: i64, %arg2: !attn.range<128, rows>):
      %10 = attn.range %c0_i64 to %c64_i64 : <64>
      %11 = attn.load %attn_prepared[%arg0, %arg1, %arg2] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
      %12 = attn.load %attn_prepared_2[%arg0, %arg1, %arg2] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
      %13 = attn.div %1, %3 : i64
      %14 = attn.div %arg1, %13 : i64
      %15 = attn.load %q[%arg0, %arg1, %arg2, %10] : <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<rows, _>>
      %16 = arith.subi %4, %2 : i64
      %17 = attn.shift %arg2 by %16 : <128, rows>
      %18 = attn.iota %17 : <128, rows> -> tensor<128x1xi64, #attn.axes<rows, _>>
      %19 = attn.load %d_o[%arg0, %arg1, %arg2, %10] : <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<rows, _>>
      %20 = attn.load %attn_prepared_3[%arg0, %arg1, %arg2] : <f32[B, H, M]>[i64, i64, !attn.range<128, rows>] -> tensor<128x1xf32, #attn.axes<rows, _>>
      %21 = attn.domain %c0_i64 to %4 reversed open block : <!attn.range<128, cols>>
      %22 = arith.select %9, %cst_3, %scale : f32
      %23 = arith.mulf %22, %cst_2 : f32
      %24 = attn.broadcast %scale : f32 -> tensor<128x64xf32, #attn.axes<rows, _>>
      %25 = attn.for %21 : !attn.domain<!attn.range<128, cols>> carrying(%cst_0 : tensor<128x64xf32, #attn.axes<rows, _>>) -> tensor<128x64xf32, #attn.axes<rows, _>> {
      ^bb0(%arg3: !attn.range<128, cols>, %arg4: tensor<128x64xf32, #attn.axes<rows, _>>):
        %28 = attn.load %k[%arg0, %14, %arg3, %10] : <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<cols, _>>
        %29 = attn.transpose %28 : tensor<128x64xf16, #attn.axes<cols, _>>
        %30 = attn.dot %15, %29 : tensor<128x64xf16, #attn.axes<rows, _>>, tensor<64x128xf16, #attn.axes<_, cols>> -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %31 = attn.load %v[%arg0, %14, %arg3, %10] : <f16[B, G, N, 64]>[i64, i64, !attn.range<128, cols>, !attn.range<64>] -> tensor<128x64xf16, #attn.axes<cols, _>>
        %32 = attn.transpose %31 : tensor<128x64xf16, #attn.axes<cols, _>>
        %33 = attn.dot %19, %32 : tensor<128x64xf16, #attn.axes<rows, _>>, tensor<64x128xf16, #attn.axes<_, cols>> -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %34 = attn.broadcast %20 : tensor<128x1xf32, #attn.axes<rows, _>> -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %35 = arith.addf %33, %34 : tensor<128x128xf32, #attn.axes<rows, cols>>
        %36 = scf.if %9 -> (tensor<128x128xf32, #attn.axes<rows, cols>>) {
          %52 = attn.broadcast %scale : f32 -> tensor<128x128xf32, #attn.axes<rows, cols>>
          %53 = arith.mulf %30, %52 {attn.rounded} : tensor<128x128xf32, #attn.axes<rows, cols>>
          %54 = attn.broadcast %11 : tensor<128x1xf32, #attn.axes<rows, _>> -> tensor<128x128xf32, #attn.axes<rows, cols>>
          %55 = arith.subf %53, %54 : tensor<128x128xf32, #attn.axes<rows, cols>>
          scf.yield %55 : tensor<128x128xf32, #attn.axes<rows, cols>>
        } else {
          scf.yield %30 : tensor<128x128xf32, #attn.axes<rows, cols>>
        }
        %37 = attn.broadcast %23 : f32 -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %38 = arith.mulf %36, %37 : tensor<128x128xf32, #attn.axes<rows, cols>>
        %39 = attn.broadcast %12 : tensor<128x1xf32, #attn.axes<rows, _>> -> tensor<128x128xf32, #attn.axes<rows, cols>>
        %40 = arith.addf %38, %39 : tensor<128x128xf32, #attn.axes<rows, cols>>
        %41 = math.exp2 %40 : tensor<128x128xf32, #attn.axes<rows, cols>>
        %42 = arith.mulf %35, %41 : tensor<128x128xf32, #attn.axes<rows, cols>>
        %43 = attn.iota %arg3 : <128, cols> -> tensor<128x1xi64, #attn.axes<cols, _>>
        %44 = attn.transpose %43 : tensor<128x1xi64, #attn.axes<cols, _>>
        %45 = attn.broadcast %44 : tensor<1x128xi64, #attn.axes<_, cols>> -> tensor<128x128xi64, #attn.axes<rows, cols>>
        %46 = attn.broadcast %18 : tensor<128x1xi64, #attn.axes<rows, _>> -> tensor<128x128xi64, #attn.axes<rows, cols>>
        %47 = arith.cmpi sle, %45, %46 : tensor<128x128xi64, #attn.axes<rows, cols>>
        %48 = arith.select %47, %42, %cst_1 : tensor<128x128xi1, #attn.axes<rows, cols>>, tensor<128x128xf32, #attn.axes<rows, cols>>
        %49 = arith.truncf %48 : tensor<128x128xf32, #attn.axes<rows, cols>> to tensor<128x128xf16, #attn.axes<rows, cols>>
        %50 = attn.dot %49, %28 : tensor<128x128xf16, #attn.axes<rows, cols>>, tensor<128x64xf16, #attn.axes<cols, _>> -> tensor<128x64xf32, #attn.axes<rows, _>>
        %51 = arith.addf %arg4, %50 : tensor<128x64xf32, #attn.axes<rows, _>>
        attn.yield %51 : tensor<128x64xf32, #attn.axes<rows, _>>
      }
      %26 = arith.mulf %25, %24 : tensor<128x64xf32, #attn.axes<rows, _>>
      %27 = arith.truncf %26 : tensor<128x64xf32, #attn.axes<rows, _>> to tensor<128x64xf16, #attn.axes<rows, _>>
      attn.store %27, %d_q[%arg0, %arg1, %arg2, %10] : tensor<128x64xf16, #attn.axes<rows, _>>, <f16[B, H, M, 64]>[i64, i64, !attn.range<128, rows>, !attn.range<64>]
      attn.yield
    }
  }
  attn.program "attention" (["q", "k", "v", "scale", "d_o"]) -> (["d_q", "d_k", "d_v"]) runs [@attention_forward, @attention_prepare, @attention_d_k_d_v, @attention_backward] {replays = 1 : i32}
}

