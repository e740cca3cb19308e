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
struct Derivation {
  Derivation(KernelOp source, const GradientOptions &options)
      : source(source), options(options), draft(source) {}

  OwningOpRef<ModuleOp> run();
  OwningOpRef<ModuleOp> runStep(StringRef name);
  LogicalResult nameGradients(bool mayExist);
  OwningOpRef<ModuleOp> finish();

  KernelOp source;
  const GradientOptions &options;
  Draft draft;
  KernelOp forward, backward;
  SmallVector<StringRef> inputs, outputs, saved;
  Gradients wanted, given;
  bool hasFailed = false;
};

struct Step {
  StringLiteral name;
  void (*run)(Derivation &);
};
} // namespace

static void polishBackwardLoops(Derivation &d) {
  llvm::for_each(llvm::drop_begin(d.draft.getKernels()), polishLoops);
}

/// The first two work on the forward kernel, and leave a backward one.
static constexpr Step kSteps[] = {
    {"pin-cuts", [](Derivation &d) { pinCuts(d.forward); }},
    {"save-results",
     [](Derivation &d) {
       d.backward = saveResults(d.draft, d.forward, d.saved);
     }},
    {"normalize", [](Derivation &d) { normalize(d.backward); }},
    {"freeze-extremes",
     [](Derivation &d) {
       freezeExtremes(d.draft, d.backward, d.wanted);
       tidy(d.backward);
     }},
    {"freeze-softmax",
     [](Derivation &d) {
       freezeSoftmax(d.backward, d.wanted, d.options.mergesLoops);
       eraseWrites(d.backward, [&](Operation *write) {
         return llvm::is_contained(d.saved, getTarget(write));
       });
       tidy(d.backward);
     }},
    {"record", [](Derivation &d) { record(d.draft, d.backward, d.wanted); }},
    {"reverse",
     [](Derivation &d) {
       d.hasFailed = failed(reverse(d.draft, d.backward, d.wanted, d.given));
     }},
    {"polish-loops", polishBackwardLoops},
    {"interchange",
     [](Derivation &d) {
       if (getWork(d.backward))
         interchange(d.draft, d.backward, d.options);
     }},
    {"polish-loops", polishBackwardLoops},
    {"settle-stores",
     [](Derivation &d) {
       settleStores(d.draft, d.wanted, d.options.isDeterministic);
     }},
};

/// Every tensor of floats takes its name, so that the names do not depend on
/// which are asked for.
LogicalResult Derivation::nameGradients(bool mayExist) {
  if (!isOpen(source) || !getWork(source))
    return emitError(source.getLoc(),
                     "a gradient is derived from .attn source, or "
                     "from IR whose tile sizes are still open");
  for (BlockArgument argument : source.getBody()->getArguments()) {
    StringRef name = source.getArgumentName(argument);
    bool isOutput = source.isOutput(argument);
    (isOutput ? outputs : inputs).push_back(name);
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
            : draft.addTensor(
                  "d_" + name,
                  ViewType::get(view.getContext(), element, view.getExtents()));
    ArrayRef<std::string> chosen = isOutput ? options.outputs : options.inputs;
    if (chosen.empty() || llvm::is_contained(chosen, name) ||
        (isOutput && options.part == Part::Forward))
      (isOutput ? given : wanted).insert({name, own});
  }
  for (auto [names, found, kind] :
       {std::tuple(&options.inputs, &wanted, "input"),
        {&options.outputs, &given, "output"}}) {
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

OwningOpRef<ModuleOp> Derivation::finish() {
  SmallVector<StringRef> results =
      llvm::to_vector(llvm::make_second_range(wanted));
  if (options.part != Part::Whole)
    forward->remove();
  OwningOpRef<KernelOp> apart =
      options.part != Part::Whole ? forward : KernelOp();
  draft.prune(results);
  auto isRead = [&](StringRef name) { return draft.isRead(name); };
  if (options.part == Part::Forward) {
    saved = llvm::filter_to_vector(saved, isRead);
    llvm::append_range(outputs, saved);
    saved = llvm::filter_to_vector(outputs, isRead);
    llvm::for_each(draft.getKernels(), std::mem_fn(&KernelOp::erase));
    draft.addKernel(forward, "forward");
    draft.prune(outputs);
    OwningOpRef<ModuleOp> module = draft.finish(inputs, outputs, 0);
    getProgram(*module).setSavedAttr(Builder(source).getStrArrayAttr(saved));
    return module;
  }
  remarkOnTapes(draft);
  // What only the steps read would keep equal ops from merging.
  for (KernelOp kernel : draft.getKernels()) {
    kernel.walk([](LoadOp load) { load.setLender(false); });
    kernel.walk([](DomainOp domain) {
      domain.setDisjoint(false);
      domain.setDivisible(false);
    });
  }
  llvm::append_range(inputs, llvm::make_second_range(given));
  if (options.part == Part::Backward)
    for (ArrayRef<StringRef> names : {outputs, saved})
      llvm::append_range(inputs, llvm::make_filter_range(names, isRead));
  return draft.finish(inputs, results, options.part == Part::Whole ? 1 : 0);
}

/// Keeps every store, so that the step's own effect shows.
OwningOpRef<ModuleOp> Derivation::runStep(StringRef name) {
  const Step *step =
      llvm::find_if(kSteps, [&](const Step &s) { return s.name == name; });
  if (step == std::end(kSteps)) {
    SetVector<StringRef> names;
    for (const Step &each : kSteps)
      names.insert(each.name);
    emitError(source.getLoc(), "there is no step '")
        << name << "'; the steps are " << names;
    return nullptr;
  }
  if (failed(nameGradients(/*mayExist=*/true)))
    return nullptr;
  forward = draft.addKernel(source, "forward");
  bool isBackward = step >= kSteps + 2;
  if (isBackward)
    backward = draft.addKernel(source, "backward");
  if (step->run(*this); hasFailed)
    return nullptr;
  if (isBackward)
    forward.erase();
  return draft.finishAsItIs(inputs);
}

OwningOpRef<ModuleOp> Derivation::run() {
  // The backward part is compiled too, and its remarks would come twice.
  ScopedDiagnosticHandler quiet(source.getContext(), [&](Diagnostic &said) {
    return success(options.part == Part::Forward &&
                   said.getSeverity() == DiagnosticSeverity::Remark);
  });
  if (failed(nameGradients(/*mayExist=*/false)))
    return nullptr;
  forward = draft.addKernel(source, "forward");
  for (const Step &step : kSteps)
    if (step.run(*this); hasFailed)
      return nullptr;
  OwningOpRef<ModuleOp> module = finish();
  if (succeeded(verify(*module)))
    return module;
  emitError(source.getLoc(), "internal error: the derived program is not "
                             "valid; please report this, with the source");
  return nullptr;
}

OwningOpRef<ModuleOp> attn::derive(KernelOp kernel,
                                   const GradientOptions &options) {
  return Derivation(kernel, options).run();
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
    GradientOptions options{inputs, outputs, Part::Whole, isDeterministic,
                            mergesLoops};
    Derivation derivation(kernels[0], options);
    OwningOpRef<ModuleOp> derived =
        step.empty() ? derivation.run() : derivation.runStep(step);
    if (!derived)
      return signalPassFailure();
    getOperation().getBodyRegion().takeBody(derived->getBodyRegion());
  }
};
} // namespace
