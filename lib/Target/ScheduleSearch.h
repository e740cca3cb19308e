//===- ScheduleSearch.h - Finds schedules that fit --------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_SCHEDULESEARCH_H
#define ATTN_LIB_TARGET_SCHEDULESEARCH_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include <deque>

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

/// How a kernel's tiles compare with what an SM has.
struct Fit {
  bool fitsRegisters() const { return tileRegisters <= availableRegisters; }

  bool fitsShared;
  int64_t tileRegisters, availableRegisters;
};

/// Goes through the default schedules for one kernel in the open form, with
/// some options fixed.
class ScheduleSearch {
public:
  ScheduleSearch(KernelOp kernel, StringRef options);

  /// Leaves only `schedule`, and the same with other buffers, which all round
  /// alike.
  void keepTo(const Schedule &schedule);

  /// Gives the kernel the next schedule that fits, and that differs from the
  /// earlier ones in its use of registers. False if there is none. The first
  /// call then gives it one that comes close. Failure is a bug in a pass, and
  /// is reported.
  FailureOr<bool> advance();

  /// Whether a schedule that rotates was passed over for lack of room.
  bool lackedRoomToRotate = false;

private:
  FailureOr<Fit> measure(const Schedule &schedule);
  void give(const Schedule &schedule);
  LogicalResult settleForSpills(std::deque<Schedule> schedules);

  KernelOp kernel;
  std::deque<Schedule> waiting;
  /// The registers that each schedule given so far took, and had.
  SmallVector<std::pair<int64_t, int64_t>> given;
};

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_SCHEDULESEARCH_H
