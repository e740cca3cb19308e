//===- Compiler.cpp - From a file to any stage ----------------------------===//

#include "Compilation.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Formats/StoredIr.h"
#include "attn/Frontend/Frontend.h"
#include "mlir/IR/Verifier.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/Process.h"

#include <future>

using namespace mlir;
using namespace mlir::attn;

constexpr uint64_t kMaxIrBytes = uint64_t{64} << 20;

llvm::Expected<std::string> attn::readFile(StringRef path, uint64_t limit) {
  llvm::sys::fs::file_status status;
  if (std::error_code error = llvm::sys::fs::status(path, status))
    return llvm::createStringError("cannot read " + path + ": " +
                                   error.message());
  if (!llvm::sys::fs::is_regular_file(status))
    return llvm::createStringError("cannot read " + path +
                                   ": it is not a regular file");
  if (status.getSize() > limit)
    return llvm::createStringError(path + " is larger than " +
                                   Twine(limit / 1024) + " KiB");
  auto buffer = llvm::MemoryBuffer::getFile(path);
  if (!buffer)
    return llvm::createStringError("cannot read " + path + ": " +
                                   buffer.getError().message());
  return (*buffer)->getBuffer().str();
}

LogicalResult
Compilation::runPasses(Operation *op,
                       function_ref<void(OpPassManager &)> addPasses) {
  if (request.isCancelled && *request.isCancelled)
    return fail("the compilation was interrupted");
  PassManager pm(op->getName());
  // Verifying after each pass, as attn-opt does, would take as long as they do.
  pm.enableVerifier(false);
  addPasses(pm);
  return failure(failed(pm.run(op)) || failed(verify(op)));
}

LogicalResult Compilation::readSource() {
  llvm::Expected<std::string> text =
      request.text
          ? *request.text
          : readFile(request.path, isIr() ? kMaxIrBytes : kMaxSourceBytes);
  if (!text)
    return check(text.takeError());
  StringRef contents = *text;
  contents.consume_front("\xEF\xBB\xBF");
  request.text = contents.str();
  if (!isIr() || request.stage == Stage::Signature)
    sources.AddNewSourceBuffer(
        llvm::MemoryBuffer::getMemBufferCopy(contents, request.path), SMLoc());
  if (!request.tuning.empty() &&
      failed(
          check(Tuning::read(request.tuning, request.files).moveInto(tuning))))
    return failure();
  return check(checkOptions(request.schedule, {}));
}

LogicalResult Compilation::describeSignature() {
  std::optional<SourceSignature> signature =
      readSignature(sources, context, {request.kernel, {}, request.files});
  if (signature)
    result.output =
        llvm::formatv("{0}", llvm::json::Value(llvm::json::Object{
                                 {"parameters", signature->parameters},
                                 {"inputs", signature->inputs},
                                 {"optional", signature->optional},
                                 {"outputs", signature->outputs},
                                 {"text", signature->text}}));
  for (unsigned buffer = 2; buffer <= sources.getNumBuffers(); ++buffer) {
    const llvm::MemoryBuffer *file = sources.getMemoryBuffer(buffer);
    result.imports.emplace(file->getBufferIdentifier(), file->getBuffer());
  }
  return success(signature.has_value());
}

LogicalResult Compilation::load() {
  if (isIr() && !request.defines.empty())
    return fail("-D sets a parameter of .attn source; IR has none");
  module =
      isIr()
          ? parseStoredIr(*request.text, request.path, sources, context)
          : translateSource(sources, context,
                            {request.kernel, request.defines, request.files});
  if (!module || failed(chooseChip(*module, request.arch, request.device)))
    return failure();
  if (!isIr() &&
      failed(runPasses(getKernels(*module)[0], [](OpPassManager &pm) {
        pm.addPass(createFindMistakesPass());
      })))
    return failure();
  if (findDescription(*module) && !request.gradient)
    return success();

  ProgramOp program = getProgram(*module);
  for (KernelOp kernel : getKernels(*module))
    if (!program && !request.kernel.empty() &&
        kernel.getSymName() != request.kernel)
      kernel.erase();
  SmallVector<KernelOp> kernels = getKernels(*module);
  if (request.gradient && (program || findDescription(*module)))
    return fail(
        "a gradient is derived from one kernel, in .attn source or in IR whose "
        "tile sizes are still open");
  if (!program && kernels.size() != 1)
    return fail(request.path +
                " must hold one kernel, or --kernel must name one of several");
  if (!request.tuning.empty() &&
      tuning.kernel != (program ? program.getTitle() : kernels[0].getSymName()))
    return emitError(kernels[0].getLoc())
           << request.tuning << " holds the schedule of another kernel, '"
           << tuning.kernel << "'";
  bool isObserved = !program && isOpen(kernels[0]) && markObserved(kernels[0]);
  if (request.gradient && failed(derive(kernels[0], isObserved)))
    return failure();
  if (failed(distribute()))
    return failure();
  request.schedule = getOptions();
  return check(checkOptions(request.schedule, getKernels(*module)));
}

/// Those of the request and of the tuning file, for the kernels as they are.
std::string Compilation::getOptions() {
  SmallVector<KernelOp> kernels = getKernels(*module);
  return shareOutOptions(tuning.schedule, kernels,
                         request.gradient.has_value()) +
         "," +
         (request.gradient && request.gradient->part != Part::Whole
              ? shareOutOptions(request.schedule, kernels, true)
              : request.schedule);
}

/// A solve, an inner loop, or dots that lead from a state to the next are a
/// long chain of steps, which parts hide or shorten. Other work does well
/// whole, if it fits an SM. Sequences of unequal length leave SMs idle at the
/// end, so for them that takes two buffers for each load.
static LogicalResult markIfSuitsWhole(KernelOp kernel) {
  ForOp loop = findRecurrence(kernel);
  if (containsOp<SolveOp, InvertOp>(kernel) ||
      listOps<ForOp>(kernel).size() > 1 ||
      llvm::any_of(getSources(loop.getYielded()), [](Value source) {
        auto dot = source.getDefiningOp<DotOp>();
        return dot && multipliesState(dot);
      }))
    return success();
  FailureOr<bool> fits = ScheduleSearch(kernel, "").advance();
  bool areEqual =
      llvm::none_of(getSources(loop.getDomains()), isResultOf<LoadOp>);
  bool suits =
      fits.value_or(false) && (areEqual || Schedule::of(kernel).stages > 1);
  kernel.removeScheduleAttr();
  if (suits)
    kernel->setAttr(kSuitsWhole, UnitAttr::get(kernel.getContext()));
  return success(succeeded(fits));
}

/// A recurrence stays whole if an option is for that very kernel.
LogicalResult Compilation::distribute() {
  DenseSet<StringRef> said;
  auto remark = [&](ForOp loop, StringRef reason) {
    if (said.insert(reason).second)
      emitRemark(loop.getLoc(), Cost::Multiple)
          << "this recurrence runs whole, on one SM for each parallel "
             "iteration, "
             "because "
          << reason;
  };
  SmallVector<KernelOp> recurrences;
  for (KernelOp kernel : getKernels(*module))
    if (ForOp loop = findRecurrence(kernel)) {
      StringRef reason = whyNotDistribute(kernel);
      reason.empty() ? recurrences.push_back(kernel) : remark(loop, reason);
    }
  std::string options = getOptions();
  // Its IR stays one kernel, from which a gradient can still be derived.
  if (recurrences.empty() || (request.stage == Stage::Mlir && options == ","))
    return success();
  SmallVector<StringAttr> kept;
  for (KernelOp kernel : recurrences)
    if (!kernel.getSchedule() && !getOptionsFor(kernel, options).empty()) {
      remark(findRecurrence(kernel),
             "an option is set for it; leave that out, or prefix it with a "
             "part's name, as in carry.stages=2");
      kernel.setScheduleAttr(ScheduleAttr::get(&context, {}));
      kept.push_back(kernel.getSymNameAttr());
    }
  whole = module->clone();
  for (KernelOp kernel : recurrences)
    if (!kernel.getSchedule() && failed(markIfSuitsWhole(kernel)))
      return failure();
  if (failed(runPasses(*module, [](OpPassManager &pm) {
        pm.addPass(createDistributeLoopsPass());
      })))
    return failure();
  for (StringAttr name : kept)
    module->lookupSymbol<KernelOp>(name).removeScheduleAttr();
  return success();
}

/// Asking for a gradient changes no output, and the gradient is that of the
/// function that the kernel alone computes.
LogicalResult Compilation::derive(KernelOp kernel, bool isObserved) {
  // The parts of a recurrence have fixed tiles, and the same names either way.
  bool hasParts =
      canDistribute(kernel) &&
      getForwardOptions(tuning.schedule + "," + request.schedule).empty();
  if (!kernel.getSchedule() && !hasParts &&
      (isObserved || request.gradient->part == Part::Forward)) {
    CompileRequest alone = request;
    alone.gradient.reset();
    alone.schedule = getForwardOptions(request.schedule);
    // What ptxas says may change the schedule.
    alone.stage = request.stage < Stage::Ptx ? Stage::Description : Stage::Ptx;
    CompileResult compiled = Compilation(alone).run();
    if (!compiled.succeeded) {
      result.diagnostics = compiled.diagnostics;
      return failure();
    }
    llvm::cantFail(plain.emplace().apply(compiled.schedule));
    kernel.setScheduleAttr(ScheduleAttr::get(&context, *plain));
  }
  module = deriveToFit(kernel, *request.gradient, derivation);
  if (module && plain)
    module->walk([](KernelOp each) { each.removeScheduleAttr(); });
  return success(!!module);
}

LogicalResult Compilation::chooseSchedules() {
  for (KernelOp kernel : getKernels(*module)) {
    std::string options = getOptionsFor(kernel, request.schedule);
    if (options.empty() && !kernel.getSchedule() && canDistribute(kernel) &&
        request.stage == Stage::Mlir)
      continue;
    // The interpreter has no use for the schedule of a part.
    if (request.stage == Stage::Description && isPart(kernel))
      continue;
    if (isOpen(kernel) && !kernel.getSchedule()) {
      auto &search = searches[kernel.getSymName()].emplace(kernel, options);
      if (plain && request.gradient->part == Part::Forward)
        search.keepTo(*plain);
      if (failed(search.advance()))
        return failure();
      continue;
    }
    Schedule schedule = Schedule::of(kernel);
    llvm::cantFail(schedule.apply(options));
    kernel.setScheduleAttr(ScheduleAttr::get(&context, schedule));
  }
  return success();
}

LogicalResult Compilation::reachStage() {
  if (failed(readSource()))
    return failure();
  if (request.stage == Stage::Signature)
    return describeSignature();
  if (failed(load()) || failed(chooseSchedules()))
    return failure();
  if (request.stage != Stage::Mlir)
    return finishBest();
  result.output = print(*module, /*withLocations=*/false);
  return success();
}

CompileResult Compilation::run() {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.printOpOnDiagnostic(false);

  ScopedDiagnosticHandler keep = keepMessages(context, messages);
  result.succeeded = succeeded(reachStage());
  // A `#line` may name one of these.
  for (const auto &[path, text] : request.files)
    sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBuffer(text, path),
                               SMLoc());
  result.diagnostics += printMessages(
      std::move(messages), sources, context,
      request.stage == Stage::Explanation ? Cost::Slight : Cost::Fraction);
  return result;
}

CompileResult attn::compile(const CompileRequest &request) {
  std::promise<void> done;
  std::future<void> notice;
  if (request.saysIfSlow && llvm::sys::Process::StandardErrIsDisplayed())
    notice = std::async(std::launch::async, [&, end = done.get_future()] {
      if (end.wait_for(std::chrono::seconds(2)) == std::future_status::timeout)
        llvm::errs() << "attn: still compiling "
                     << (request.gradient ? "the gradient of " : "")
                     << request.path << "\n";
    });
  CompileResult result = Compilation(request).run();
  done.set_value();
  return result;
}
