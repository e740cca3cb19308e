//===- ScheduleSearch.cpp - Finds schedules that fit ----------------------===//

#include "ScheduleSearch.h"

#include "Explain.h"
#include "Schedules.h"
#include "attn/Target/Compiler.h"
#include "attn/Target/Pipeline.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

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

/// Replaces each option by what `rewrite` makes of its prefix and itself, which
/// may be nothing.
static std::string
rewriteOptions(StringRef options,
               function_ref<std::string(StringRef, StringRef)> rewrite) {
  SmallVector<std::string> items;
  for (StringRef item : llvm::split(options, ','))
    if (auto [prefix, option] = splitPrefix(item); !option.empty())
      items.push_back(rewrite(prefix, option));
  llvm::erase(items, "");
  return llvm::join(items, ",");
}

std::string attn::getOptionsFor(KernelOp kernel, StringRef options) {
  return rewriteOptions(options, [&](StringRef prefix, StringRef option) {
    return namesAny(prefix, kernel) ? option.str() : "";
  });
}

std::string attn::getForwardOptions(StringRef options) {
  return rewriteOptions(options, [](StringRef prefix, StringRef option) {
    return prefix.empty() || prefix.ends_with("forward") ? option.str() : "";
  });
}

std::string attn::shareOutOptions(StringRef options, ArrayRef<KernelOp> kernels,
                                  bool isGradient) {
  return rewriteOptions(options, [&](StringRef prefix, StringRef option) {
    if (prefix.empty() || prefix.ends_with("_forward"))
      prefix = isGradient ? "_forward" : "";
    return namesAny(prefix, kernels) ? (prefix + "." + option).str() : "";
  });
}

/// Whether each open size is one that the source allows.
static bool isAllowed(KernelOp kernel, const Schedule &schedule) {
  return llvm::all_of(listOps<DomainOp>(kernel), [&](DomainOp domain) {
    return !domain.getDivides() || !domain.getOpen() ||
           *domain.getDivides() % getOpenSize(schedule, *domain.getOpen()) == 0;
  });
}

ScheduleSearch::ScheduleSearch(KernelOp kernel, StringRef options)
    : kernel(kernel) {
  for (Schedule schedule : Profile(kernel).listSchedules()) {
    bool sharesSm = schedule.residents > 1;
    llvm::cantFail(schedule.apply(options));
    schedule.paired &= schedule.consumers == 1;
    // Gathers for each score need the registers that a gatherer would take.
    schedule.gatherer &= !kernel.getFallback();
    // Tiles that are meant for half an SM would leave a whole one idle.
    if (sharesSm && (schedule.residents == 1 || schedule.consumers > 1))
      continue;
    if (!llvm::is_contained(waiting, schedule) && isAllowed(kernel, schedule))
      waiting.push_back(schedule);
  }
}

FailureOr<hopper::Resources> ScheduleSearch::measure(const Schedule &schedule) {
  MLIRContext *context = kernel.getContext();
  OwningOpRef<ModuleOp> scratch = ModuleOp::create(kernel.getLoc());
  setChip(*scratch, getChip(kernel));
  KernelOp copy = kernel.clone();
  scratch->push_back(copy);
  copy.setScheduleAttr(ScheduleAttr::get(context, schedule));
  Messages messages;
  {
    ScopedDiagnosticHandler quiet = keepMessages(*context, messages);
    // A first kernel changes what this one computes and holds. Only the
    // schedule that wins is verified, when it is lowered.
    PassManager onModule(context);
    onModule.enableVerifier(false);
    addFirstKernels(onModule);
    auto pm = PassManager::on<KernelOp>(context);
    pm.enableVerifier(false);
    addSequentialPasses(pm, KernelStage::Open);
    if (succeeded(onModule.run(*scratch)) && succeeded(pm.run(copy))) {
      hopper::Resources needs(copy);
      needs.peakTiles.clear();
      needs.registersBefore.clear();
      return needs;
    }
  }
  // For a pass that has failed without a word.
  messages.emplace_back(kernel.getLoc(), DiagnosticSeverity::Error)
      << "a pass failed";
  Diagnostic &problem = *std::ranges::find(messages, DiagnosticSeverity::Error,
                                           &Diagnostic::getSeverity);
  InFlightDiagnostic error =
      emitError(problem.getLocation(), "internal error: ") << problem.str();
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

/// Drops the schedules with the tiles of `least`, and at least its buffers.
static void dropBuffers(std::deque<Schedule> &schedules, Schedule least) {
  llvm::erase_if(schedules, [&](const Schedule &other) {
    return withoutBuffers(other) == withoutBuffers(least) &&
           other.stages >= least.stages &&
           other.tileStages >= least.tileStages &&
           other.storeCols >= least.storeCols;
  });
}

/// Whether it spends registers on a tile, for which the same schedule with
/// fewer stages could have a buffer.
static bool tradesTileForStages(const Schedule &schedule) {
  return schedule.tileStages == 0 && schedule.stages > 1;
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
    FailureOr<hopper::Resources> fit = measure(schedule);
    if (failed(fit))
      return failure();
    if (!tradesTileForStages(schedule))
      dropBuffers(schedules,
                  fit->fitsShared() ? withoutBuffers(schedule) : schedule);
    if (!fit->fitsShared())
      continue;
    if (int64_t excess = fit->tileRegisters - fit->availableRegisters;
        excess < worthwhile) {
      give(schedule);
      worthwhile = excess * 3 / 4;
    }
  }
  return success();
}

FailureOr<bool> ScheduleSearch::advance(int64_t wanted) {
  if (waiting.empty() && !kernel.getSchedule())
    return emitError(kernel.getLoc(),
                     "the schedule's options give tiles a size that does not "
                     "divide what their 'divides' says");
  std::deque<Schedule> all = waiting;
  while (!waiting.empty()) {
    Schedule schedule = waiting.front();
    waiting.pop_front();
    FailureOr<hopper::Resources> fit = measure(schedule);
    if (failed(fit))
      return failure();
    if (schedule.paired && !fit->isPaired) {
      dropBuffers(waiting, withoutBuffers(schedule));
      continue;
    }
    // Consumers that both compute the softmax had better take turns.
    Schedule withTurns = schedule;
    withTurns.pingPong = 1;
    if (schedule.sideBySide && !fit->handsOver &&
        llvm::is_contained(waiting, withTurns))
      continue;
    // Fewer buffers free no registers.
    bool lacksOnlyMemory = fit->fitsRegisters() && !fit->fitsShared();
    if (fit->fitsRegisters() || !tradesTileForStages(schedule))
      dropBuffers(waiting,
                  lacksOnlyMemory ? schedule : withoutBuffers(schedule));
    int64_t spare = fit->availableRegisters - fit->tileRegisters;
    if (spare >= wanted && fit->fitsShared()) {
      give(schedule);
      given = spare;
      return true;
    }
    if (lacksOnlyMemory)
      passedOver.emplace_back(
          schedule,
          llvm::formatv("needs {0} bytes of shared memory, and has {1}",
                        fit->sharedBytes, fit->availableBytes));
    else if (!fit->fitsRegisters())
      passedOver.emplace_back(
          schedule, llvm::formatv("needs {0} registers for tiles, and has {1}",
                                  fit->tileRegisters, fit->availableRegisters));
  }
  if (!given && !all.empty() && failed(settleForSpills(all)))
    return failure();
  return false;
}

void ScheduleSearch::reconsider(double loss) {
  constexpr size_t kMostAttempts = 4;
  // A larger loss is not cured by the same tiles in another order.
  constexpr double kSlightLoss = 32;
  Profile profile(kernel);
  Schedule last = Schedule::of(kernel);
  // No other warp hides the latency of a pair's spills.
  loss *= last.paired && getChip(kernel).hasWgmma ? 4 : 1;
  compiled.emplace(profile.getCost(last) + loss, last);
  auto [least, best] = *compiled.begin();
  // Two consumers may then do better, though their tiles leave less room.
  bool leavesPairs = last.paired && loss > 4 * kSlightLoss;
  llvm::erase_if(waiting, [&](const Schedule &schedule) {
    return compiled.size() >= kMostAttempts ||
           (leavesPairs && schedule.paired && schedule.block >= last.block) ||
           profile.getCost(schedule) >= least;
  });
  int64_t wanted =
      loss > kSlightLoss && !leavesPairs ? given.value_or(0) + 1 : 0;
  if (advance(wanted).value_or(false))
    passedOver.emplace_back(
        last, llvm::formatv("ptxas makes it lose {0:f1} more", loss));
  else
    give(best);
}

/// The options in which `schedule` differs from `other`.
static std::string listDifferences(const Schedule &schedule,
                                   const Schedule &other) {
  std::string others = other.str();
  return rewriteOptions(schedule.str(), [&](StringRef, StringRef option) {
    return llvm::is_contained(llvm::split(others, ','), option) ? ""
                                                                : option.str();
  });
}

std::string ScheduleSearch::explain() const {
  constexpr size_t kMostRivals = 4;
  Profile profile(kernel);
  Schedule chosen = Schedule::of(kernel);
  std::string text =
      llvm::formatv("  why: {0}. It costs {1:f1}\n",
                    !given ? "no candidate fits, and this one comes close"
                           : "it is the cheapest candidate that fits",
                    profile.getCost(chosen));
  for (auto [cause, cost] : profile.listCosts(chosen))
    if (cost != 0)
      text += llvm::formatv("    {0:f1} for {1}\n", cost, cause);
  for (const auto &[rival, reason] :
       ArrayRef(passedOver).take_front(kMostRivals))
    text += llvm::formatv("  not with {0}: that costs {1:f1}, but {2}\n",
                          listDifferences(rival, chosen),
                          profile.getCost(rival), reason);
  if (passedOver.size() > kMostRivals)
    text += llvm::formatv("  nor {0} more that were tried\n",
                          passedOver.size() - kMostRivals);
  return text;
}

std::vector<std::string> attn::listAlternatives(KernelOp kernel,
                                                StringRef fixed) {
  Schedule chosen = Schedule::of(kernel);
  SetVector<std::string, std::vector<std::string>, std::set<std::string>>
      options;
  auto add = [&](Schedule schedule, bool isOwn) {
    llvm::cantFail(schedule.apply(fixed));
    options.insert(
        rewriteOptions(schedule.str(), [&](StringRef, StringRef option) {
          bool isBuffer =
              option.contains("stages") || option.starts_with("store_cols");
          return isBuffer && !isOwn ? "" : option.str();
        }));
  };
  for (Schedule schedule : Profile(kernel).listSchedules()) {
    llvm::cantFail(schedule.apply(fixed));
    bool isOwn = withoutBuffers(schedule) == withoutBuffers(chosen);
    add(schedule, isOwn);
    schedule.pingPong ^= 1;
    if (schedule.consumers > 1)
      add(schedule, isOwn);
  }
  return options.takeVector();
}
