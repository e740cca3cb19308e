//===- Target.h - What depends on the kind of GPU ---------------*- C++ -*-===//

#ifndef ATTN_TARGET_TARGET_H
#define ATTN_TARGET_TARGET_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"
#include "mlir/Pass/PassManager.h"

namespace mlir::attn {

/// How a kernel's tiles compare with what an SM has.
struct Fit {
  bool fitsRegisters() const { return tileRegisters <= availableRegisters; }

  bool fitsShared;
  int64_t tileRegisters, availableRegisters;
};

/// Its pipeline follows `addLoopShaping`, in three parts.
class Target {
public:
  virtual ~Target() = default;

  virtual StringRef getArchitecture() const = 0;
  /// The schedules worth trying for a kernel in the open form, best first.
  virtual std::vector<Schedule> listSchedules(KernelOp kernel) const = 0;

  /// Whether the kernel's schedule can keep an SM busy with useful work.
  virtual bool fillsSm(KernelOp kernel) const = 0;

  /// How many bytes of spills cost less than the next schedule would.
  virtual int64_t getHarmlessSpill(KernelOp kernel) const = 0;

  /// These take a pass manager of a kernel. After the first the kernel is still
  /// one sequential program, which `measure` takes. It does only what is left
  /// to do for `kernel`, or everything for null.
  virtual void addSequentialPasses(OpPassManager &pm,
                                   KernelOp kernel) const = 0;
  virtual Fit measure(KernelOp kernel) const = 0;
  virtual void addParallelPasses(OpPassManager &pm, bool allowSpills) const = 0;
  /// This takes a pass manager of a module.
  virtual void addLowering(OpPassManager &pm) const = 0;
};

const Target &getHopperTarget();

} // namespace mlir::attn

#endif // ATTN_TARGET_TARGET_H
