//===- ScheduleSearch.h - Finds schedules that fit --------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_SCHEDULESEARCH_H
#define ATTN_LIB_TARGET_SCHEDULESEARCH_H

#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "attn/Gradient/Options.h"
#include "llvm/Support/Error.h"

#include <deque>
#include <map>

namespace mlir::attn {

/// Checks options as `--schedule` takes them. One that starts with `NAME.` is
/// only for the kernel whose name ends so.
llvm::Error checkOptions(StringRef options, ArrayRef<KernelOp> kernels);
/// Those that are for `kernel`, without their prefixes. They must have been
/// checked.
std::string getOptionsFor(KernelOp kernel, StringRef options);

/// Options that serve a kernel and its gradient alike, as `kernels` take them.
/// One without a prefix is for the forward pass, and one for a kernel that is
/// not there is dropped.
std::string shareOutOptions(StringRef options, ArrayRef<KernelOp> kernels,
                            bool isGradient);

/// Options for the tuner, cheapest first: each tiling with its buffers left
/// open, and the kernel's own with all buffers. No two differ only in what
/// `fixed` sets.
std::vector<std::string> listAlternatives(KernelOp kernel, StringRef fixed);

/// Goes through the default schedules for one kernel in the open form, with
/// some options fixed.
class ScheduleSearch {
public:
  ScheduleSearch(KernelOp kernel, StringRef options);

  /// Leaves only `schedule`, and the same with other buffers, which all round
  /// alike.
  void keepTo(const Schedule &schedule);

  /// Gives the kernel the next schedule that fits, with `wanted` registers to
  /// spare. False if there is none. The first call then gives it one that comes
  /// close. Failure is a bug in a pass, and is reported.
  FailureOr<bool> advance(int64_t wanted = 0);
  /// Adds what ptxas lost to the cost of the kernel's schedule. Gives it the
  /// next one that could be cheaper, or else the cheapest of those compiled.
  void reconsider(double loss);

  /// Says for `--explain` what the kernel's schedule costs, and why no cheaper
  /// one was taken.
  std::string explain() const;
  /// Whether a schedule that rotates was passed over.
  bool lackedRoomToRotate() const {
    return llvm::any_of(passedOver,
                        [](const auto &entry) { return entry.first.rotate; });
  }

private:
  FailureOr<hopper::Resources> measure(const Schedule &schedule);
  void give(const Schedule &schedule);
  LogicalResult settleForSpills(std::deque<Schedule> schedules);

  KernelOp kernel;
  std::deque<Schedule> waiting;
  /// The tilings that were tried in vain, each with the reason.
  SmallVector<std::pair<Schedule, std::string>> passedOver;
  /// The registers that the last schedule given leaves spare.
  std::optional<int64_t> given;
  /// The schedules that were compiled, by their whole cost.
  std::multimap<double, Schedule> compiled;
};

/// Merges loops only if the result fits an SM. `explanation` says how each
/// gradient is summed.
OwningOpRef<ModuleOp> deriveToFit(KernelOp kernel, GradientOptions options,
                                  std::string &explanation);

/// docs/formats.md defines the file.
struct Tuning {
  /// `files` may have its contents.
  static llvm::Expected<Tuning>
  read(llvm::StringRef path, const std::map<std::string, std::string> &files);

  std::string kernel, schedule;
};

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_SCHEDULESEARCH_H
