//===- Attempts.cpp - Lowers schedules until ptxas favours one ------------===//

#include "Compilation.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Attn/IR/Flow.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn;

std::string Compilation::print(Operation *op, bool withLocations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream,
            OpPrintingFlags().enableDebugInfo(withLocations).assumeVerified());
  return text + "\n";
}

LLVM::GlobalOp Compilation::findDescription(ModuleOp module) {
  return module.lookupSymbol<LLVM::GlobalOp>(kDescriptionSymbol);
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
