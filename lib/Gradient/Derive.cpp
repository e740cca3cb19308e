//===- Derive.cpp - Derives the backward pass of a kernel -----------------===//
//
// No step knows attention. Steps.h lists them, and docs/compiler.md follows one
// kernel through.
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
class Derivation {
public:
  Derivation(KernelOp source, const GradientOptions &options)
      : source(source), options(options), draft(source) {}

  OwningOpRef<ModuleOp> run();

private:
  LogicalResult nameGradients();
  LogicalResult buildBackward(KernelOp backward);
  void remarkOnRecords();
  OwningOpRef<ModuleOp> finish(KernelOp forward);

  KernelOp source;
  const GradientOptions &options;
  Draft draft;
  SmallVector<StringRef> inputs, outputs, saved;
  Gradients wanted, given;
};
} // namespace

/// Every tensor of floats takes its name, so that the names do not depend on
/// which are asked for.
LogicalResult Derivation::nameGradients() {
  for (BlockArgument argument : source.getBody()->getArguments()) {
    StringRef name = source.getArgumentName(argument);
    bool isOutput = source.isOutput(argument);
    (isOutput ? outputs : inputs).push_back(name);
    auto view = dyn_cast<ViewType>(argument.getType());
    if (!view || !isa<FloatType>(view.getElementType()))
      continue;
    Type element =
        isOutput ? view.getElementType() : Float32Type::get(view.getContext());
    StringRef own =
        draft.addTensor("d_" + name, ViewType::get(view.getContext(), element,
                                                   view.getExtents()));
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

static void dropStandIns(KernelOp kernel) {
  for (DetachOp detach : listOps<DetachOp>(kernel)) {
    detach.replaceAllUsesWith(detach.getValue());
    detach.erase();
  }
}

LogicalResult Derivation::buildBackward(KernelOp backward) {
  normalize(backward);
  freezeExtremes(draft, backward, wanted);
  tidy(backward);
  freezeSoftmax(backward, wanted, options.mergesLoops);
  eraseWrites(backward, [&](Operation *write) {
    return llvm::is_contained(saved, getTarget(write));
  });
  tidy(backward);
  record(draft, backward, wanted);
  if (failed(reverse(draft, backward, wanted, given)))
    return failure();
  for (KernelOp kernel : draft.getKernels())
    dropStandIns(kernel);
  polishLoops(backward);
  if (getWork(backward))
    interchange(draft, backward, options);
  llvm::for_each(llvm::drop_begin(draft.getKernels()), polishLoops);
  settleStores(draft, wanted, options.isDeterministic);
  return success();
}

void Derivation::remarkOnRecords() {
  llvm::MapVector<Operation *, int64_t> bytes;
  for (KernelOp kernel : draft.getKernels())
    kernel.walk([&](Operation *op) {
      if (auto own =
              dyn_cast_or_null<IntegerAttr>(op->removeAttr(kTapeAttribute)))
        bytes[op->getParentOp()] += own.getInt();
      op->removeAttr(kLenderAttribute);
      op->removeAttr(kDisjointAttribute);
      op->removeAttr(kDivisibleAttribute);
      if (op->removeAttr(kReplayAttribute))
        emitRemark(op->getLoc(), "the gradient of this loop runs it again up "
                                 "to each block, which takes quadratic time, "
                                 "because its order matters and its bounds are "
                                 "not known before the launch");
    });
  for (auto [loop, count] : bytes)
    emitRemark(loop->getLoc(),
               "the order of this loop matters, so its gradient keeps what it "
               "carries in a temporary: ")
        << count << " bytes for each block of each parallel iteration";
}

OwningOpRef<ModuleOp> Derivation::finish(KernelOp forward) {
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
  remarkOnRecords();
  llvm::append_range(inputs, llvm::make_second_range(given));
  if (options.part == Part::Backward)
    for (ArrayRef<StringRef> names : {outputs, saved})
      llvm::append_range(inputs, llvm::make_filter_range(names, isRead));
  return draft.finish(inputs, results, options.part == Part::Whole ? 1 : 0);
}

OwningOpRef<ModuleOp> Derivation::run() {
  if (!isOpen(source) || !getWork(source)) {
    emitError(source.getLoc(), "a gradient is derived from .attn source, or "
                               "from IR whose tile sizes are still open");
    return nullptr;
  }
  if (failed(nameGradients()))
    return nullptr;
  KernelOp forward = draft.addKernel(source, "forward");
  pinCuts(forward);
  KernelOp backward = saveResults(draft, forward, saved);
  backward.removeScheduleAttr();
  if (failed(buildBackward(backward)))
    return nullptr;
  OwningOpRef<ModuleOp> module = finish(forward);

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
    OwningOpRef<ModuleOp> derived =
        derive(kernels[0],
               {inputs, outputs, Part::Whole, isDeterministic, mergesLoops});
    if (!derived)
      return signalPassFailure();
    getOperation().getBodyRegion().takeBody(derived->getBodyRegion());
  }
};
} // namespace
