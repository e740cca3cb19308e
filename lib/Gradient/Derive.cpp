//===- Derive.cpp - Derives the backward pass of a kernel -----------------===//
//
// No step knows attention. Steps.h describes them, and docs/compiler.md follows
// one kernel through.
//
//===----------------------------------------------------------------------===//

#include "attn/Gradient/Derive.h"

#include "Steps.h"
#include "mlir/IR/Verifier.h"

namespace mlir::attn {
#define GEN_PASS_DEF_DERIVEPASS
#include "attn/Gradient/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

namespace {
struct Step {
  StringLiteral name;
  void (*run)(Draft &, KernelOp);
};
} // namespace

/// The first three work on the forward kernel, and leave a backward one.
static constexpr Step kSteps[] = {
    {"pin-cuts", pinCuts},
    {"balance-means", balanceMeans},
    {"save-results", saveResults},
    {"normalize", normalize},
    {"sum-telescopes", sumTelescopes},
    {"freeze-extremes", freezeExtremes},
    {"freeze-softmax", freezeSoftmax},
    {"fold-weights", foldWeights},
    {"factor-dots", factorDots},
    {"record", record},
    {"reverse", gradient::reverse},
    {"flatten-branches", flattenBranches},
    {"invert-lists", invertLists},
    {"polish-loops", polishLoops},
    {"interchange", interchange},
    {"polish-loops", polishLoops},
    {"settle-stores", settleStores},
    {"spread-groups", spreadGroups},
    {"split-products", splitProducts},
    {"cut-pieces", cutPieces},
    {"cut-columns", cutColumns},
};

/// Every tensor of floats takes its name, so that the names do not depend on
/// which are asked for.
static LogicalResult nameGradients(Draft &draft, bool mayExist) {
  KernelOp source = draft.source;
  const GradientOptions &options = draft.options;
  if (!isOpen(source) || !getWork(source))
    return emitError(source.getLoc(),
                     "a gradient is derived from .attn source, or "
                     "from IR whose tile sizes are still open");
  if (source.getUpdated())
    return emitError(source.getLoc(),
                     "this kernel updates an output in place, so it has no "
                     "gradient; read the old value from an input");
  for (ScatterOp scatter : listOps<ScatterOp>(source))
    if (scatter.getReplaces())
      return emitError(scatter.getLoc(),
                       "a kernel that stores at computed indices has no "
                       "gradient; gather from the other side instead");
  for (BlockArgument argument : source.getBody()->getArguments()) {
    StringRef name = source.getArgumentName(argument);
    bool isOutput = source.isOutput(argument);
    auto view = dyn_cast<ViewType>(argument.getType());
    if (!view || !isa<FloatType>(view.getElementType()))
      continue;
    Type element =
        isOutput ? view.getElementType() : Float32Type::get(view.getContext());
    Value existing =
        mayExist ? source.findArgument(("d_" + name).str()) : Value();
    StringRef own =
        existing && isa<ViewType>(existing.getType())
            ? source.getArgumentName(existing)
            : draft.addTensor("d_" + name, element, view.getExtents());
    ArrayRef<std::string> chosen = isOutput ? options.outputs : options.inputs;
    if (chosen.empty() || llvm::is_contained(chosen, name) ||
        (isOutput && options.part == Part::Forward))
      (isOutput ? draft.given : draft.wanted).insert({name, own});
  }
  for (auto [names, found, kind] :
       {std::tuple(&options.inputs, &draft.wanted, "input"),
        {&options.outputs, &draft.given, "output"}}) {
    for (StringRef name : *names)
      if (!found->contains(name))
        return emitError(source.getLoc())
               << "'" << name << "' is no " << kind
               << " that is a tensor of floats, so it has no gradient";
    if (found->empty() && options.part != Part::Forward)
      return emitError(source.getLoc())
             << "this kernel has no " << kind
             << " that is a tensor of floats, so it has no gradient";
  }
  return success();
}

/// The backward kernels only tell what the forward one must save.
static OwningOpRef<ModuleOp> finishForward(Draft &draft,
                                           SmallVector<StringRef> results) {
  SmallVector<StringRef> outputs = draft.sourceOutputs;
  results.append(outputs);
  draft.prune(results);
  outputs.append(draft.findRead(draft.saved));
  ArrayAttr read =
      Builder(draft.source).getStrArrayAttr(draft.findRead(outputs));
  llvm::for_each(llvm::drop_begin(draft.getKernels()),
                 std::mem_fn(&KernelOp::erase));
  OwningOpRef<ModuleOp> module = draft.finish(draft.sourceInputs, outputs);
  getProgram(*module).setSavedAttr(read);
  return module;
}

static OwningOpRef<ModuleOp> finishPart(Draft &draft) {
  auto results = llvm::to_vector(llvm::make_second_range(draft.wanted));
  if (draft.options.part == Part::Forward)
    return finishForward(draft, results);
  draft.prune(results);
  remarkOnLoops(draft);
  // What only the steps read would keep equal ops from merging.
  for (KernelOp kernel : draft.getKernels()) {
    kernel.walk([](LoadOp load) { load.setLender(false); });
    kernel.walk([](DomainOp domain) {
      domain.setDisjoint(domain.getDisjoint() && domain.getWithin());
      domain.setDivisible(false);
      domain.removeLongestAttr();
    });
  }
  SmallVector<StringRef> inputs = draft.sourceInputs;
  llvm::append_range(inputs, llvm::make_second_range(draft.given));
  if (draft.options.part == Part::Whole)
    return draft.finish(inputs, results, /*replays=*/1);
  draft.getKernels().front().erase();
  inputs.append(draft.findRead(draft.sourceOutputs));
  inputs.append(draft.findRead(draft.saved));
  return draft.finish(inputs, results);
}

/// Keeps every store, so that the step's own effect shows.
static OwningOpRef<ModuleOp>
runStep(KernelOp source, const GradientOptions &options, StringRef name) {
  const Step *step = std::ranges::find(kSteps, name, &Step::name);
  if (step == std::end(kSteps)) {
    SetVector<StringRef> names;
    for (const Step &each : kSteps)
      names.insert(each.name);
    emitError(source.getLoc(), "there is no step '")
        << name << "'; the steps are " << names;
    return nullptr;
  }
  Draft draft(source, options);
  if (failed(nameGradients(draft, /*mayExist=*/true)))
    return nullptr;
  KernelOp forward = draft.addKernel(source, "forward");
  bool isBackward = step >= kSteps + 3;
  step->run(draft, isBackward ? draft.addKernel(source, "backward") : forward);
  if (isBackward)
    forward.erase();
  return draft.hasFailed ? nullptr : draft.finishAsItIs();
}

OwningOpRef<ModuleOp> attn::derive(KernelOp source,
                                   const GradientOptions &options) {
  // The backward part is compiled too, and its remarks would come twice.
  ScopedDiagnosticHandler quiet(source.getContext(), [&](Diagnostic &said) {
    return success(options.part == Part::Forward &&
                   said.getSeverity() == DiagnosticSeverity::Remark);
  });
  Draft draft(source, options);
  if (failed(nameGradients(draft, /*mayExist=*/false)))
    return nullptr;
  draft.addKernel(source, "forward");
  for (const Step &step : kSteps)
    if (step.run(draft, draft.getKernels().back()); draft.hasFailed)
      return nullptr;
  OwningOpRef<ModuleOp> module = finishPart(draft);
  if (succeeded(verify(*module)))
    return module;
  emitError(source.getLoc(), "internal error: the derived program is not "
                             "valid; please report this, with the source");
  return nullptr;
}

namespace {
struct Derive : attn::impl::DerivePassBase<Derive> {
  using DerivePassBase::DerivePassBase;

  void runOnOperation() override {
    SmallVector<KernelOp> kernels = getKernels(getOperation());
    if (kernels.size() != 1 || getProgram(getOperation())) {
      emitError(getOperation().getLoc(),
                "a gradient is derived from one kernel");
      return signalPassFailure();
    }
    GradientOptions options{inputs,
                            outputs,
                            Part::Whole,
                            isDeterministic,
                            mergesLoops ? Sharing::Add : Sharing::None,
                            workspaceBytes};
    OwningOpRef<ModuleOp> derived = step.empty()
                                        ? derive(kernels[0], options)
                                        : runStep(kernels[0], options, step);
    if (!derived)
      return signalPassFailure();
    getOperation().getBodyRegion().takeBody(derived->getBodyRegion());
  }
};
} // namespace
