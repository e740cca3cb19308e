//===- KernelOps.td - Kernels and programs -----------------*- tablegen -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_KERNELOPS_TD
#define ATTN_DIALECT_ATTN_IR_KERNELOPS_TD

include "attn/Dialect/Attn/IR/AttnBase.td"

def Attn_KernelOp : Attn_Op<"kernel", [
    IsolatedFromAbove, Symbol, SingleBlockImplicitTerminator<"YieldOp">,
    HasParent<"::mlir::ModuleOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "A program with named inputs and outputs";
  let description = [{
    Callers pass arguments by the names they have here. `schedule` holds the
    options that later passes read. An `i32` argument is signed, unless
    `unsigned_names` lists it. The outputs in `zeroed` start at zero, and the kernel reads those in
    `updated`, each iteration only the place that its last stores replace. `sizes`
    names run-time sizes that only other kernels of its program have views with.

    The `stage` says which passes may run on the kernel. At `open`, its tile sizes are not chosen
    yet. At `sized`, its loops count. At `async`, it has the rings and asynchronous dots of the
    `hopper` dialect, and is still one sequential program. At `roles`, it is split among warps.

    A kernel that `summarizes` only fills a mask's summary for the next one. In a `merged` one, a
    single loop computes several gradients. A `fallback` does the next kernel's work in the calls
    whose data that one cannot take.

    A kernel of a program `runs` as many times as that size says, or else once. Neighbours with
    the same size take turns: all have their first run before any has its second. One that runs
    `beside` another may start while the kernel before it runs, if it needs nothing of that one.

    ```mlir
    attn.kernel @scale(%x: !attn.view<f32[N]>, %by: f32) -> (%y: !attn.view<f32[N]>) stage(open) {
      ...
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrArrayAttr:$names,
                       I32Attr:$input_count, OptionalAttr<Attn_KernelStage>:$stage,
                       OptionalAttr<Attn_Schedule>:$schedule,
                       OptionalAttr<StrArrayAttr>:$unsigned_names,
                       OptionalAttr<StrArrayAttr>:$zeroed, OptionalAttr<StrArrayAttr>:$sizes,
                       OptionalAttr<StrAttr>:$runs, UnitAttr:$summarizes, UnitAttr:$merged,
                       UnitAttr:$fallback, OptionalAttr<StrArrayAttr>:$updated,
                       UnitAttr:$beside);
  let builders = [OpBuilder<(ins "StringRef":$name, "ArrayAttr":$names, "unsigned":$inputCount,
                                 "ArrayAttr":$unsignedNames), [{
    build($_builder, $_state, name, names, inputCount,
          KernelStageAttr::get($_builder.getContext(), KernelStage::Open), nullptr, unsignedNames, nullptr, nullptr,
          nullptr, false, false, false, nullptr, false);
  }]>];
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Fails with an error that names `pass`, unless the kernel is at that stage.
    LogicalResult expectStage(KernelStage expected, StringRef pass);
    /// These four also take a paged view of an argument.
    StringRef getArgumentName(Value argument);
    bool isOutput(Value argument);
    bool isZeroed(Value argument);
    bool isUpdated(Value argument);
    void markZeroed(Value argument);
    void unmarkZeroed(StringRef name);
    /// Null if there is none of that name.
    BlockArgument findArgument(StringRef name);
    BlockArgument addArgument(StringRef name, Type type, bool isOutput);
    /// It must have no uses.
    void eraseArgument(BlockArgument argument);
    /// The names of the run-time sizes, in order of first appearance.
    SmallVector<StringRef> getSizeNames();
    /// Lists in `sizes` those that the body names and no argument has.
    void declareSizes();
  }];
}

def Attn_ProgramOp : Attn_Op<"program", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Kernels that run one after another";
  let description = [{
    The kernels of one module share tensors, scalars and sizes by name. Whatever is
    neither an input nor an output of the program is a temporary: one kernel writes
    it and later ones read it. The first `replays` kernels only compute again what
    another program could have saved, and `saved` lists the outputs that a backward pass
    reads. A lone kernel needs no such op.

    ```mlir
    attn.program "variance" (["x"]) -> (["y"]) runs [@mean, @spread]
    ```
  }];
  let arguments = (ins StrAttr:$title, StrArrayAttr:$inputs, StrArrayAttr:$outputs,
                       FlatSymbolRefArrayAttr:$kernels, DefaultValuedAttr<I32Attr, "0">:$replays,
                       OptionalAttr<StrArrayAttr>:$saved);
  let assemblyFormat = "$title ` ` `(` $inputs `)` `->` `(` $outputs `)` `runs` $kernels attr-dict";
  let hasVerifier = 1;
}

def Attn_YieldOp : Attn_Op<"yield", [Pure, ReturnLike, Terminator]> {
  let summary = "Ends a region";
  let description = [{
    ```mlir
    attn.yield %sum : f32
    ```
  }];
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
  let builders = [OpBuilder<(ins), [{ /* It yields nothing. */ }]>];
}

def Attn_SizeOp : Attn_Op<"size", [Pure]> {
  let summary = "The value of a run-time size, from 0 to 2^31 - 1";
  let description = [{
    ```mlir
    %n = attn.size "N"
    ```
  }];
  let arguments = (ins StrAttr:$size_name);
  let results = (outs I64:$result);
  let assemblyFormat = "$size_name attr-dict";
  let hasVerifier = 1;
}

def Attn_RunOp : Attn_Op<"run", [Pure]> {
  let summary = "How many of the kernel's `runs` came before this one";
  let description = [{
    ```mlir
    %piece = attn.run
    ```
  }];
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def Attn_AssertOp : Attn_Op<"assert", [HasParent<"KernelOp">]> {
  let summary = "A condition on sizes and scalars, checked before launch";
  let description = [{
    ```mlir
    attn.assert %is_even, "N must be even"
    ```
  }];
  let arguments = (ins I1:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict";
}

def Attn_DefineOp : Attn_Op<"define", [HasParent<"KernelOp">]> {
  let summary = "Gives a scalar argument its default, or derives a size";
  let description = [{
    The value is computed before launch from sizes and scalars. A scalar takes
    it when the caller passes none. A size must equal it.

    ```mlir
    attn.define "scale" = %eighth : f32
    ```
  }];
  let arguments = (ins StrAttr:$target, AnyTypeOf<[I1, I32, I64, F32]>:$value);
  let assemblyFormat = "$target `=` $value attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def Attn_ParallelOp : Attn_Op<"parallel", [
    RecursiveMemoryEffects, SingleBlockImplicitTerminator<"YieldOp">,
    ParentOneOf<["KernelOp", "ParallelOp"]>]> {
  let summary = "Independent iterations, in any order";
  let description = [{
    Runs the body once for each combination of indices below the counts.
    Neighbouring iterations differ in the last index, whose high values start first.

    ```mlir
    attn.parallel %h, %i in %heads, %tiles { ... }
    ```
  }];
  let arguments = (ins Variadic<I32>:$counts);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

def Attn_PrintOp : Attn_Op<"print"> {
  let summary = "Prints a value in the interpreter";
  let description = [{
    ```mlir
    attn.print "scores", %s : tensor<64x64xf32>
    ```
  }];
  let arguments = (ins StrAttr:$label, Attn_Value:$value);
  let assemblyFormat = "$label `,` $value attr-dict `:` type($value)";
}

#endif // ATTN_DIALECT_ATTN_IR_KERNELOPS_TD
