//===- ScheduleSearch.cpp - Finds schedules that fit ----------------------===//

#include "ScheduleSearch.h"

#include "Schedules.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "attn/Target/Compiler.h"
#include "attn/Target/Pipeline.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::attn;

/// The kernel that an option is for, or nothing, and the option itself.
static std::pair<StringRef, StringRef> splitPrefix(StringRef item) {
  return item.split('=').first.contains('.') ? item.trim().split('.')
                                             : std::pair(StringRef(), item);
}

static bool namesAny(StringRef prefix, ArrayRef<KernelOp> kernels) {
  return llvm::any_of(kernels, [&](KernelOp kernel) {
    return kernel.getSymName().ends_with(prefix);
  });
}

llvm::Error attn::checkOptions(StringRef options, ArrayRef<KernelOp> kernels) {
  for (StringRef item : llvm::split(options, ',')) {
    auto [prefix, option] = splitPrefix(item);
    if (llvm::Error error = Schedule().apply(option))
      return error;
    if (!kernels.empty() && !namesAny(prefix, kernels))
      return llvm::createStringError(
          "the schedule option '" + item +
          "' is for no kernel; --explain lists their names");
  }
  return llvm::Error::success();
}

std::string attn::getOptionsFor(KernelOp kernel, StringRef options) {
  SmallVector<StringRef> own;
  for (StringRef item : llvm::split(options, ','))
    if (auto [prefix, option] = splitPrefix(item);
        !option.empty() && kernel.getSymName().ends_with(prefix))
      own.push_back(option);
  return llvm::join(own, ",");
}

constexpr StringRef kForward = "_forward";

std::string attn::getForwardOptions(StringRef options) {
  SmallVector<StringRef> kept;
  for (StringRef item : llvm::split(options, ','))
    if (auto [prefix, option] = splitPrefix(item);
        prefix.empty() || prefix.ends_with(kForward.drop_front()))
      kept.push_back(option);
  return llvm::join(kept, ",");
}

std::string attn::shareOutOptions(StringRef options, ArrayRef<KernelOp> kernels,
                                  bool isGradient) {
  SmallVector<std::string> kept;
  for (StringRef item : llvm::split(options, ',')) {
    auto [prefix, option] = splitPrefix(item);
    if (prefix.empty() || prefix.ends_with(kForward))
      prefix = isGradient ? kForward : "";
    if (!option.empty() && namesAny(prefix, kernels))
      kept.push_back((prefix + (prefix.empty() ? "" : ".") + option).str());
  }
  return llvm::join(kept, ",");
}

/// Whether each open size is one that the source allows.
static bool isAllowed(KernelOp kernel, const Schedule &schedule) {
  WalkResult result = kernel.walk([&](DomainOp domain) {
    return WalkResult(failure(
        domain.getDivides() && domain.getOpen() &&
        *domain.getDivides() % getOpenSize(schedule, *domain.getOpen()) != 0));
  });
  return !result.wasInterrupted();
}

ScheduleSearch::ScheduleSearch(KernelOp kernel, StringRef options)
    : kernel(kernel) {
  for (Schedule schedule : listSchedules(kernel)) {
    bool sharesSm = schedule.residents > 1;
    llvm::cantFail(schedule.apply(options));
    // Tiles that are meant for half an SM would leave a whole one idle.
    if (sharesSm && (schedule.residents == 1 || schedule.consumers > 1))
      continue;
    if (isAllowed(kernel, schedule) && !llvm::is_contained(waiting, schedule))
      waiting.push_back(schedule);
  }
}

FailureOr<Fit> ScheduleSearch::measure(const Schedule &schedule) {
  MLIRContext *context = kernel.getContext();
  OwningOpRef<ModuleOp> scratch = ModuleOp::create(kernel.getLoc());
  scratch.get()->setAttr(kChipAttribute,
                         StringAttr::get(context, getChip(kernel).name));
  KernelOp copy = kernel.clone();
  scratch->push_back(copy);
  copy.setScheduleAttr(ScheduleAttr::get(context, schedule));
  std::optional<Diagnostic> problem;
  {
    ScopedDiagnosticHandler quiet(context, [&](Diagnostic &diagnostic) {
      if (diagnostic.getSeverity() == DiagnosticSeverity::Error && !problem)
        problem.emplace(diagnostic.getLocation(), DiagnosticSeverity::Error)
            << diagnostic.str();
    });
    // A first kernel changes what this one computes and holds. The program is
    // not whole here, so is not verified.
    PassManager onModule(context);
    onModule.enableVerifier(false);
    addFirstKernels(onModule);
    auto pm = PassManager::on<KernelOp>(context);
    addSequentialPasses(pm, KernelStage::Open);
    if (succeeded(onModule.run(*scratch)) && succeeded(pm.run(copy))) {
      hopper::Resources needs(copy);
      return Fit{needs.fitsShared(), needs.tileRegisters,
                 needs.availableRegisters};
    }
  }
  InFlightDiagnostic error =
      emitError(problem ? problem->getLocation() : kernel.getLoc(),
                "internal error: ")
      << (problem ? problem->str() : "a pass failed");
  error.attachNote(kernel.getLoc())
      << "for .attn source this is a bug in attn; please report it, with the "
         "source and the schedule "
      << schedule.str();
  return error;
}

static Schedule withoutBuffers(Schedule schedule) {
  schedule.stages = schedule.tileStages = schedule.storeCols = 0;
  return schedule;
}

void ScheduleSearch::keepTo(const Schedule &schedule) {
  for (const Schedule &other : std::exchange(waiting, {schedule})) {
    Schedule own = schedule;
    own.stages = other.stages;
    own.tileStages = other.tileStages;
    own.storeCols = other.storeCols;
    if (own.stages <= schedule.stages && !llvm::is_contained(waiting, own))
      waiting.push_back(own);
  }
}

void ScheduleSearch::give(const Schedule &schedule) {
  kernel.setScheduleAttr(ScheduleAttr::get(kernel.getContext(), schedule));
}

static void dropOtherBuffers(std::deque<Schedule> &schedules, Schedule like) {
  llvm::erase_if(schedules, [&](const Schedule &other) {
    return withoutBuffers(other) == withoutBuffers(like);
  });
}

/// Gives the first that fits shared memory, unless a later one spills much
/// less. If none fits, the last shows best what is too large.
LogicalResult ScheduleSearch::settleForSpills(std::deque<Schedule> schedules) {
  give(schedules.back());
  // Rotation would only add to what is spilled.
  if (!schedules.back().rotate)
    llvm::erase_if(schedules, std::mem_fn(&Schedule::rotate));
  for (int64_t worthwhile = INT64_MAX; !schedules.empty();) {
    Schedule schedule = schedules.front();
    schedules.pop_front();
    FailureOr<Fit> fit = measure(schedule);
    if (failed(fit))
      return failure();
    if (!fit->fitsShared)
      continue;
    dropOtherBuffers(schedules, schedule);
    if (int64_t excess = fit->tileRegisters - fit->availableRegisters;
        excess < worthwhile) {
      give(schedule);
      worthwhile = excess * 3 / 4;
    }
  }
  return success();
}

FailureOr<bool> ScheduleSearch::advance() {
  if (waiting.empty() && !kernel.getSchedule())
    return emitError(kernel.getLoc(),
                     "the schedule's options give tiles a size that does not "
                     "divide what their 'divides' says");
  std::deque<Schedule> all = waiting;
  while (!waiting.empty()) {
    Schedule schedule = waiting.front();
    waiting.pop_front();
    FailureOr<Fit> fit = measure(schedule);
    if (failed(fit))
      return failure();
    // Fewer buffers free no registers.
    if (!fit->fitsRegisters() || fit->fitsShared)
      dropOtherBuffers(waiting, schedule);
    // Options that this kernel does not use make no new schedule.
    std::pair footprint(fit->tileRegisters, fit->availableRegisters);
    if (fit->fitsRegisters() && fit->fitsShared &&
        !llvm::is_contained(given, footprint)) {
      give(schedule);
      given.push_back(footprint);
      return true;
    }
    lackedRoomToRotate |= schedule.rotate != 0;
  }
  if (given.empty() && !all.empty() && failed(settleForSpills(all)))
    return failure();
  return false;
}
