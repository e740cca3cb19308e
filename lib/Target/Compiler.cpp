//===- Compiler.cpp - From a file to any stage ----------------------------===//

#include "attn/Target/Compiler.h"

#include "Backend.h"
#include "Explain.h"
#include "ScheduleSearch.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Formats/StoredIr.h"
#include "attn/Frontend/Frontend.h"
#include "attn/Target/Pipeline.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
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
  SmallVector<Entry, 0> entries;
  /// The entries that might do much work on single elements, and their cubin.
  SmallVector<std::string> suspects;
  std::string cubin;
  /// For each entry, what ptxas adds to the cost of its schedule.
  llvm::StringMap<double> losses;
  bool succeeded = false;
};

class Compilation {
public:
  explicit Compilation(CompileRequest request)
      : request(std::move(request)), context(MLIRContext::Threading::DISABLED) {
  }

  CompileResult run();

private:
  bool isIr() const { return StringRef(request.path).ends_with(".mlir"); }
  LogicalResult fail(const Twine &message) {
    return emitError(UnknownLoc::get(&context), message);
  }
  LogicalResult check(llvm::Error error) {
    return error ? fail(toString(std::move(error))) : success();
  }
  LogicalResult runPasses(Operation *op,
                          function_ref<void(OpPassManager &)> addPasses);

  LogicalResult readSource();
  LogicalResult describeSignature();
  LogicalResult load();
  LogicalResult derive(KernelOp kernel, bool isObserved);
  std::string getOptions();
  LogicalResult distribute();
  LogicalResult chooseSchedules();
  std::string printProgram();
  LogicalResult lowerKernel(KernelOp kernel, Attempt &attempt);
  LogicalResult lower(ModuleOp copy, Attempt &attempt);
  /// Whether the user has fixed nothing that could make its tiles not fit.
  bool isLeftOpen(KernelOp kernel) const {
    std::string options = getOptionsFor(kernel, request.schedule);
    return options.empty() || options == "prepare=1";
  }
  bool isPart(KernelOp kernel) {
    return whole && !whole->lookupSymbol(kernel.getSymName()) &&
           module->lookupSymbol(kernel.getSymName());
  }
  LogicalResult finish(Attempt &attempt);
  LogicalResult finishBest();
  LogicalResult reachStage();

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
  /// The same before recurrences were taken apart. Null if it has none.
  OwningOpRef<ModuleOp> whole;
  /// By the kernel's name. There is none if the input gave its schedule.
  llvm::StringMap<std::optional<ScheduleSearch>> searches;
};
} // namespace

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

static LLVM::GlobalOp findDescription(ModuleOp module) {
  return module.lookupSymbol<LLVM::GlobalOp>(kDescriptionSymbol);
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

static bool hasLoopWithTwoDots(KernelOp kernel) {
  return llvm::any_of(listOps<ForOp>(kernel), [](ForOp loop) {
    return llvm::hasNItemsOrMore(loop.getOps<DotOp>(), 2);
  });
}

LogicalResult Compilation::lowerKernel(KernelOp kernel, Attempt &attempt) {
  Entry &entry =
      attempt.entries.emplace_back(getEntryName(kernel), kernel.getLoc());
  if (getProgram(*module))
    entry.subject = "the kernel '" + kernel.getSymName().str() + "'";
  entry.isHelper = !module->lookupSymbol(kernel.getSymName());
  // A guard's rare path takes the first spills. Whoever chose a kernel's
  // options hears of every one.
  Schedule schedule = Schedule::of(kernel);
  bool isGuarded = schedule.guard && schedule.rotate;
  entry.freeBytes = isGuarded ? 128 : 64;
  if (entry.isHelper)
    entry.harmlessBytes = INT64_MAX;
  else if (isLeftOpen(kernel))
    entry.harmlessBytes = isGuarded ? 128 : 256;

  // The kernel that a fallback stands in for has said what a user can act on.
  // So has the forward pass, of the lesser costs of a derived kernel's form.
  bool isDerived =
      isPart(kernel) ||
      (request.gradient && !kernel.getSymName().ends_with("_forward"));
  ScopedDiagnosticHandler quiet(&context, [&](Diagnostic &said) {
    if (said.getSeverity() != DiagnosticSeverity::Remark)
      return failure();
    if (isDerived && getCost(said) == Cost::Fraction)
      setCost(said, Cost::Slight);
    return success(kernel.getFallback());
  });
  if (!kernel.getSchedule() && failed(ScheduleSearch(kernel, "").advance()))
    return failure();
  const auto &search = searches[kernel.getSymName()];
  if (search && search->lackedRoomToRotate() && !schedule.rotate &&
      !schedule.paired && hasLoopWithTwoDots(kernel))
    emitRemark(kernel.getLoc(), Cost::Fraction)
        << "the dots of " << entry.subject
        << " do not overlap from block to block, because the tiles for that do "
           "not fit an SM"
        << (request.gradient ? "" : "; hold fewer or narrower ones");
  // A valid program compiles even if it spills, unless the user's own options
  // are the cause. The schedule in saved IR may be the compiler's choice too,
  // and so may the one that won a tuning.
  bool allowSpills = request.allowSpills || entry.isHelper ||
                     !request.tuning.empty() ||
                     ((search || isIr()) && isLeftOpen(kernel));
  KernelStage from = *kernel.getStage();
  if (failed(runPasses(
          kernel, [&](OpPassManager &pm) { addSequentialPasses(pm, from); })))
    return failure();
  if (from != KernelStage::Roles) {
    entry.liveTiles = listLiveTiles(kernel);
    if (request.stage == Stage::Explanation)
      entry.explanation =
          explainSchedule(kernel, search ? search->explain() : "");
    if (!kernel.getFallback() && hasMuchElementwiseWork(kernel))
      attempt.suspects.push_back(entry.name);
  }
  return runPasses(
      kernel, [&](OpPassManager &pm) { addRolePasses(pm, from, allowSpills); });
}

/// The interpreter runs a lone recurrence as it was written, and so checks its
/// parts. Several kernels need the temporaries as the description lays them
/// out.
std::string Compilation::printProgram() {
  bool isLone = whole && getKernels(*whole).size() == 1 &&
                !module->lookupSymbol(getKernels(*whole)[0].getSymName());
  return print(isLone ? *whole : *module, /*withLocations=*/true);
}

/// Takes a copy of the module to NVVM, or only as far as its description.
LogicalResult Compilation::lower(ModuleOp copy, Attempt &attempt) {
  if (llvm::none_of(getKernels(copy), [](KernelOp kernel) {
        return kernel.getStage() == KernelStage::Roles;
      }))
    copy->setAttr(kProgramAttribute, StringAttr::get(&context, printProgram()));
  if (llvm::all_of(getKernels(copy), isOpen) &&
      failed(runPasses(copy, addFirstKernels)))
    return failure();
  if (request.stage == Stage::Description) {
    FailureOr<std::string> description = describe(copy);
    attempt.description = description.value_or("");
    return description;
  }
  for (KernelOp kernel : getKernels(copy))
    if (failed(lowerKernel(kernel, attempt)))
      return failure();
  LogicalResult lowered = runPasses(copy, addLowering);
  copy->removeAttr(kProgramAttribute);
  return lowered;
}

LogicalResult Compilation::finish(Attempt &attempt) {
  OwningOpRef<ModuleOp> copy = module->clone();
  if (findDescription(*copy))
    for (auto function : copy->getOps<LLVM::LLVMFuncOp>())
      attempt.entries.emplace_back(function.getSymName().str(),
                                   function.getLoc());
  else if (failed(lower(*copy, attempt)))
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
      assemble(*text, getAssemblyTarget(*module), request.isCancelled);
  if (!assembly)
    return check(assembly.takeError());
  for (const Entry &entry : attempt.entries)
    attempt.losses[entry.name] = assembly->review(entry);

  attempt.cubin = assembly->cubin;
  if (request.stage == Stage::Cubin)
    attempt.output = attempt.cubin;
  if (request.stage == Stage::Sass)
    return check(disassemble(attempt.cubin).moveInto(attempt.output));
  if (request.stage == Stage::Explanation) {
    std::string listing,
        problem = toString(disassemble(attempt.cubin).moveInto(listing));
    attempt.output = derivation;
    for (const Entry &entry : attempt.entries)
      attempt.output += llvm::formatv(
          "{0}spills: {1} bytes of registers\n{2}", entry.explanation,
          assembly->countSpilledBytes(entry.name),
          entry.isHelper    ? ""
          : problem.empty() ? explainMachineCode(listing, entry.name)
                            : "inner loop: unknown, since " + problem + "\n");
  }
  return success();
}

/// What starts the options that are for this kernel alone.
static std::string getOptionPrefix(KernelOp kernel) {
  return getProgram(kernel->getParentOfType<ModuleOp>())
             ? kernel.getSymName().str() + "."
             : "";
}

static std::string listOptions(ModuleOp module) {
  SmallVector<std::string> options;
  for (KernelOp kernel : getKernels(module)) {
    std::string own = Schedule::of(kernel).str();
    for (StringRef option : llvm::split(own, ','))
      options.push_back(getOptionPrefix(kernel) + option.str());
  }
  return llvm::join(options, ",");
}

/// Tries further schedules while they could beat what ptxas made of the last.
/// Only one that the user left wholly open is replaced.
LogicalResult Compilation::finishBest() {
  // Another GPU runs the very schedule that the chip itself would.
  Attribute target = request.stage < Stage::Ptx
                         ? nullptr
                         : module.get()->removeAttr(kTargetAttribute);
  std::map<std::string, Attempt> attempts;
  do {
    result.schedule = listOptions(*module);
    auto [place, isNew] = attempts.try_emplace(result.schedule);
    Attempt &last = place->second;
    if (isNew) {
      ScopedDiagnosticHandler keep = keepMessages(context, last.messages);
      last.succeeded = succeeded(finish(last));
    }
    // A failure rules out a later schedule, and is the result of the first.
    if (request.stage < Stage::Ptx || (!last.succeeded && attempts.size() == 1))
      break;
    for (KernelOp kernel : getKernels(*module))
      if (auto &search = searches[kernel.getSymName()];
          search && isLeftOpen(kernel))
        search->reconsider(last.succeeded ? last.losses[getEntryName(kernel)]
                                          : INFINITY);
  } while (result.schedule != listOptions(*module));

  Attempt &best = attempts[result.schedule];
  llvm::move(best.messages, std::back_inserter(messages));
  if (!best.suspects.empty() && !best.cubin.empty())
    remarkOnElementwiseWork(
        context, llvm::expectedToOptional(disassemble(best.cubin)).value_or(""),
        best.suspects);
  if (target && best.succeeded) {
    module.get()->setAttr(kTargetAttribute, target);
    ScopedDiagnosticHandler quiet(&context, [](Diagnostic &said) {
      return success(said.getSeverity() != DiagnosticSeverity::Error);
    });
    best = {};
    best.succeeded = succeeded(finish(best));
  }
  result.output = best.output;
  result.description = best.description;
  ProgramOp program = getProgram(*module);
  for (auto [i, kernel] : llvm::enumerate(getKernels(*module)))
    if (request.listsAlternatives && isOpen(kernel) &&
        (!program || (i >= program.getReplays() && containsOp<DotOp>(kernel))))
      result.alternatives.emplace_back(
          getEntryName(kernel), getOptionPrefix(kernel),
          listAlternatives(kernel, getOptionsFor(kernel, request.schedule)));
  return success(best.succeeded);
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
