//===- Compiler.cpp - From a file to any stage ----------------------------===//

#include "attn/Target/Compiler.h"

#include "Backend.h"
#include "Explain.h"
#include "Messages.h"
#include "ScheduleSearch.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Formats/StoredIr.h"
#include "attn/Frontend/Frontend.h"
#include "attn/Target/Pipeline.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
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

static std::string print(Operation *op, bool withLocations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream,
            OpPrintingFlags().enableDebugInfo(withLocations).assumeVerified());
  return text + "\n";
}

namespace {
/// What one pass through the backend gave.
struct Attempt {
  std::string output, description;
  Messages messages;
  /// The functions that might do much work on single elements, and their cubin.
  SmallVector<std::string> suspects;
  std::string cubin;
  /// For each kernel, what ptxas adds to the cost of its schedule.
  SmallVector<double> losses;
  bool succeeded = false;
};

/// What the later steps must know of one kernel.
struct Entry {
  std::string name;
  Location loc;
  /// How messages call it.
  std::string subject = "this kernel";
  /// The most spilled bytes that cost nothing, and that get no warning.
  int64_t freeBytes = 0, harmlessBytes = 0;
  bool isHelper = false;
  std::string explanation, liveTiles;
};

class Compilation {
public:
  explicit Compilation(CompileRequest request)
      : request(std::move(request)), context(MLIRContext::Threading::DISABLED) {
  }

  CompileResult run();

private:
  bool isIr() const { return StringRef(request.path).ends_with(".mlir"); }
  LogicalResult fail(llvm::Error error) {
    return emitError(UnknownLoc::get(&context), toString(std::move(error)));
  }
  LogicalResult runPasses(Operation *op,
                          function_ref<void(OpPassManager &)> addPasses);

  llvm::Error readSource();
  LogicalResult describeSignature();
  LogicalResult load();
  LogicalResult findPlainSchedule();
  LogicalResult derive(KernelOp kernel, bool isObserved);
  LogicalResult chooseSchedules();
  LogicalResult lowerKernel(KernelOp kernel, const ScheduleSearch *search,
                            Entry &entry, Attempt &attempt);
  LogicalResult lower(ModuleOp copy, Attempt &attempt,
                      SmallVectorImpl<Entry> &entries);
  /// Whether the user has fixed nothing that could make its tiles not fit.
  bool isLeftOpen(KernelOp kernel) const {
    std::string options = getOptionsFor(kernel, request.schedule);
    return options.empty() || options == "prepare=1";
  }
  LogicalResult finish(Attempt &attempt);
  void finishBest();
  std::string listSchedules();

  CompileRequest request;
  CompileResult result;
  llvm::SourceMgr sources;
  MLIRContext context;
  Tuning tuning;
  Messages messages;
  /// What `--explain` says about a gradient.
  std::string derivation;
  /// The schedule that the kernel gets without a gradient, where that matters.
  std::optional<Schedule> plain;
  /// As the frontend left it, but for the schedules.
  OwningOpRef<ModuleOp> module;
  /// One for each kernel, unless the input gave its schedule.
  std::vector<std::optional<ScheduleSearch>> searches;
};
} // namespace

LogicalResult
Compilation::runPasses(Operation *op,
                       function_ref<void(OpPassManager &)> addPasses) {
  if (request.isCancelled && *request.isCancelled)
    return fail(llvm::createStringError("the compilation was interrupted"));
  PassManager pm(op->getName());
  addPasses(pm);
  return pm.run(op);
}

llvm::Error Compilation::readSource() {
  llvm::Expected<std::string> text =
      request.text
          ? *request.text
          : readFile(request.path, isIr() ? kMaxIrBytes : kMaxSourceBytes);
  if (!text)
    return text.takeError();
  StringRef contents = *text;
  contents.consume_front("\xEF\xBB\xBF");
  request.text = contents.str();
  if (!isIr() || request.stage == Stage::Signature)
    sources.AddNewSourceBuffer(
        llvm::MemoryBuffer::getMemBufferCopy(contents, request.path), SMLoc());
  if (!request.tuning.empty())
    if (llvm::Error error =
            Tuning::read(request.tuning, request.files).moveInto(tuning))
      return error;

  return checkOptions(request.schedule, {});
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
  for (unsigned buffer = 2; buffer <= sources.getNumBuffers(); ++buffer)
    result.imports.push_back(
        sources.getMemoryBuffer(buffer)->getBufferIdentifier().str());
  return success(signature.has_value());
}

static LLVM::GlobalOp findDescription(ModuleOp module) {
  return dyn_cast_or_null<LLVM::GlobalOp>(
      module.lookupSymbol(kDescriptionSymbol));
}

LogicalResult Compilation::load() {
  if (isIr() && !request.defines.empty())
    return fail(llvm::createStringError(
        "-D sets a parameter of .attn source; IR has none"));
  module =
      isIr()
          ? parseStoredIr(*request.text, request.path, sources, context)
          : translateSource(sources, context,
                            {request.kernel, request.defines, request.files});
  if (!module)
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
    return fail(llvm::createStringError(
        "a gradient is derived from one kernel, in .attn source or in IR whose "
        "tile sizes are still open"));
  if (!program && kernels.size() != 1)
    return fail(llvm::createStringError(
        request.path +
        " must hold one kernel, or --kernel must name one of several"));
  if (!request.tuning.empty() &&
      tuning.kernel != (program ? program.getTitle() : kernels[0].getSymName()))
    return emitError(kernels[0].getLoc())
           << request.tuning << " holds the schedule of another kernel, '"
           << tuning.kernel << "'";
  bool isObserved = !program && isOpen(kernels[0]) && markObserved(kernels[0]);
  if (request.gradient && failed(derive(kernels[0], isObserved)))
    return failure();
  kernels = getKernels(*module);
  if (request.gradient && request.gradient->part != Part::Whole)
    request.schedule = shareOutOptions(request.schedule, kernels, true);
  request.schedule =
      shareOutOptions(tuning.schedule, kernels, request.gradient.has_value()) +
      "," + request.schedule;
  if (llvm::Error error = checkOptions(request.schedule, kernels))
    return fail(std::move(error));
  return success();
}

LogicalResult Compilation::findPlainSchedule() {
  CompileRequest alone = request;
  alone.gradient.reset();
  alone.schedule = getForwardOptions(request.schedule);
  // What ptxas says may change the schedule.
  alone.stage = request.stage < Stage::Ptx ? Stage::Description : Stage::Ptx;
  CompileResult compiled = Compilation(alone).run();
  if (compiled.succeeded)
    llvm::cantFail(plain.emplace().apply(compiled.schedule));
  else
    result.diagnostics += compiled.diagnostics;
  return success(compiled.succeeded);
}

/// Asking for a gradient changes no output, and the gradient is that of the
/// function that the kernel alone computes.
LogicalResult Compilation::derive(KernelOp kernel, bool isObserved) {
  if (!kernel.getSchedule() &&
      (isObserved || request.gradient->part == Part::Forward)) {
    if (failed(findPlainSchedule()))
      return failure();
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
    if (isOpen(kernel) && !kernel.getSchedule()) {
      ScheduleSearch search(kernel, options);
      if (plain && request.gradient->part == Part::Forward)
        search.keepTo(*plain);
      if (failed(searches.emplace_back(std::move(search))->advance()))
        return failure();
      continue;
    }
    Schedule schedule = Schedule::of(kernel);
    llvm::cantFail(schedule.apply(options));
    kernel.setScheduleAttr(ScheduleAttr::get(&context, schedule));
    searches.emplace_back();
  }
  return success();
}

static bool hasLoopWithTwoDots(KernelOp kernel) {
  return llvm::any_of(listOps<ForOp>(kernel), [](ForOp loop) {
    return llvm::hasNItemsOrMore(loop.getOps<DotOp>(), 2);
  });
}

LogicalResult Compilation::lowerKernel(KernelOp kernel,
                                       const ScheduleSearch *search,
                                       Entry &entry, Attempt &attempt) {
  if (search && search->lackedRoomToRotate() && !Schedule::of(kernel).rotate &&
      hasLoopWithTwoDots(kernel))
    emitRemark(kernel.getLoc(),
               request.gradient ? Cost::Slight : Cost::Fraction)
        << "the dots of " << entry.subject
        << " do not overlap from block to block, because the tiles for that do "
           "not fit an SM"
        << (request.gradient ? "" : "; hold fewer or narrower ones");
  // A valid program compiles even if it spills, unless the user's own options
  // are the cause.
  bool allowSpills = request.allowSpills || kernel.getSummarizes() ||
                     (search && isLeftOpen(kernel));
  KernelStage from = *kernel.getStage();
  if (failed(runPasses(
          kernel, [&](OpPassManager &pm) { addSequentialPasses(pm, from); })))
    return failure();
  if (from != KernelStage::Roles) {
    entry.liveTiles = listLiveTiles(kernel);
    if (request.stage == Stage::Explanation)
      entry.explanation =
          explainSchedule(kernel, search ? search->explain() : "");
    if (hasMuchElementwiseWork(kernel))
      attempt.suspects.push_back(entry.name);
  }
  return runPasses(
      kernel, [&](OpPassManager &pm) { addRolePasses(pm, from, allowSpills); });
}

/// Takes a copy of the module to NVVM, or only as far as its description.
LogicalResult Compilation::lower(ModuleOp copy, Attempt &attempt,
                                 SmallVectorImpl<Entry> &entries) {
  if (llvm::none_of(getKernels(copy), [](KernelOp kernel) {
        return kernel.getStage() == KernelStage::Roles;
      }))
    copy->setAttr(
        kProgramAttribute,
        StringAttr::get(&context, print(copy, /*withLocations=*/true)));
  if (llvm::all_of(getKernels(copy), isOpen) &&
      failed(runPasses(copy, addFirstKernels)))
    return failure();
  if (request.stage == Stage::Description) {
    FailureOr<std::string> description = describe(copy);
    attempt.description = description.value_or("");
    return description;
  }
  auto search = searches.begin();
  for (KernelOp kernel : getKernels(copy)) {
    bool isNew = !module->lookupSymbol(kernel.getSymName());
    const ScheduleSearch *own = !isNew && *search ? &**search : nullptr;
    search += isNew ? 0 : 1;
    // A guard's rare path takes the first spills. Whoever chose a kernel's
    // options hears of every one.
    bool isGuarded = Schedule::of(kernel).guard && Schedule::of(kernel).rotate;
    Entry &entry = entries.emplace_back(
        getEntryName(kernel), kernel.getLoc(),
        getProgram(*module) ? "the kernel '" + kernel.getSymName().str() + "'"
                            : "this kernel",
        isGuarded ? 128 : 64,
        isNew                 ? INT64_MAX
        : !isLeftOpen(kernel) ? 0
        : isGuarded           ? 128
                              : 256,
        isNew);
    if (failed(lowerKernel(kernel, own, entry, attempt)))
      return failure();
  }
  LogicalResult lowered = runPasses(copy, addLowering);
  copy->removeAttr(kProgramAttribute);
  return lowered;
}

LogicalResult Compilation::finish(Attempt &attempt) {
  OwningOpRef<ModuleOp> copy = module->clone();
  SmallVector<Entry> entries;
  if (findDescription(*copy))
    for (auto function : copy->getOps<LLVM::LLVMFuncOp>())
      entries.emplace_back(function.getSymName().str(), function.getLoc());
  else if (failed(lower(*copy, attempt, entries)))
    return failure();
  else if (request.stage == Stage::Description)
    return success();
  if (auto description =
          dyn_cast_or_null<StringAttr>(findDescription(*copy).getValueOrNull()))
    attempt.description = description.str();
  if (request.stage == Stage::Nvvm)
    attempt.output = print(*copy, /*withLocations=*/true);
  if (request.stage <= Stage::Nvvm)
    return success();

  FailureOr<std::string> text =
      translateNvvm(*copy, request.stage > Stage::Llvm);
  attempt.output = text.value_or("");
  if (failed(text) || request.stage == Stage::Llvm)
    return text;
  llvm::Expected<Assembly> assembly =
      assemble(*text, getChip(*module), request.isCancelled);
  if (!assembly)
    return fail(assembly.takeError());
  for (const Entry &entry : entries) {
    for (const std::string &problem : assembly->findProblems(
             entry.name, entry.subject, entry.liveTiles, entry.harmlessBytes))
      emitWarning(entry.loc, problem);
    if (!entry.isHelper)
      attempt.losses.push_back(
          assembly->estimateLoss(entry.name, entry.freeBytes));
  }

  attempt.cubin = assembly->cubin;
  if (request.stage == Stage::Sass) {
    if (llvm::Error error = disassemble(attempt.cubin).moveInto(attempt.output))
      return fail(std::move(error));
  } else if (request.stage == Stage::Explanation) {
    std::string listing,
        problem = toString(disassemble(attempt.cubin).moveInto(listing));
    attempt.output = derivation;
    for (const Entry &entry : entries)
      attempt.output += llvm::formatv(
          "{0}spills: {1} bytes of registers\n{2}", entry.explanation,
          assembly->countSpilledBytes(entry.name),
          entry.isHelper    ? ""
          : problem.empty() ? explainMachineCode(listing, entry.name)
                            : "inner loop: unknown, since " + problem + "\n");
  } else if (request.stage == Stage::Cubin) {
    attempt.output = attempt.cubin;
  }
  return success();
}

std::string Compilation::listSchedules() {
  SmallVector<std::string> options;
  for (KernelOp kernel : getKernels(*module)) {
    std::string own = Schedule::of(kernel).str();
    for (StringRef option : llvm::split(own, ','))
      options.push_back(getProgram(*module)
                            ? (kernel.getSymName() + "." + option).str()
                            : option.str());
  }
  return llvm::join(options, ",");
}

/// Tries further schedules while they could beat what ptxas made of the last.
/// Only one that the user left wholly open is replaced.
void Compilation::finishBest() {
  std::map<std::string, Attempt> attempts;
  std::string schedule;
  while (schedule != listSchedules() || attempts.empty()) {
    auto [place, isNew] = attempts.try_emplace(schedule = listSchedules());
    Attempt &last = place->second;
    if (isNew)
      last.succeeded = succeeded(
          last.messages.capture(context, [&] { return finish(last); }));
    // A failure rules out a later schedule, and is the result of the first.
    if (!last.succeeded)
      last.losses.assign(attempts.size() > 1 ? searches.size() : 0, INFINITY);
    (void)messages.capture(context, [&] {
      for (auto [kernel, search, loss] :
           llvm::zip(getKernels(*module), searches, last.losses))
        if (search && isLeftOpen(kernel))
          search->reconsider(loss);
      return success();
    });
  }
  const Attempt &best = attempts[schedule];
  messages.append(best.messages);
  if (!best.suspects.empty() && !best.cubin.empty())
    (void)messages.capture(context, [&] {
      remarkOnElementwiseWork(
          context,
          llvm::expectedToOptional(disassemble(best.cubin)).value_or(""),
          best.suspects);
      return success();
    });
  result = {best.succeeded, best.output, "", best.description, schedule};
  ProgramOp program = getProgram(*module);
  for (auto [i, kernel] : llvm::enumerate(getKernels(*module)))
    if (request.listsAlternatives && isOpen(kernel) &&
        (!program || (i >= program.getReplays() && containsOp<DotOp>(kernel))))
      result.alternatives.emplace_back(program ? kernel.getSymName().str() + "."
                                               : "",
                                       listAlternatives(kernel));
}

CompileResult Compilation::run() {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.printOpOnDiagnostic(false);

  result.succeeded = succeeded(messages.capture(context, [&] {
    if (llvm::Error error = readSource())
      return fail(std::move(error));
    return request.stage == Stage::Signature
               ? describeSignature()
               : failure(failed(load()) || failed(chooseSchedules()));
  }));
  if (result.succeeded && request.stage == Stage::Mlir)
    result.output = print(*module, /*withLocations=*/false);
  else if (result.succeeded && request.stage != Stage::Signature)
    finishBest();
  result.diagnostics += messages.print(
      sources, context,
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
