//===- Gradients.cpp - Derives the backward pass that suits the chip ------===//

#include "ScheduleSearch.h"

#include "Schedules.h"
#include "attn/Gradient/Derive.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn;

/// Whether a kernel adds the products of its loop to memory.
static bool addsProducts(KernelOp kernel) {
  return llvm::any_of(listOps<StoreOp>(kernel), [](StoreOp store) {
    return store.getAdds() && store->getParentOfType<ForOp>() &&
           isMatrix(store.getValue().getType());
  });
}

/// How many vectors or tables the kernel's loop sums from its scores.
static int64_t countSmallSums(KernelOp kernel) {
  return llvm::count_if(listOps(kernel), [](Operation *op) {
    return isa<ReduceOp, ScatterOp>(op) && op->getParentOfType<ForOp>() &&
           isMatrix(op->getOperand(0).getType());
  });
}

/// Whether the kernel's schedule can keep an SM busy with useful work.
static bool fillsSm(KernelOp kernel) {
  Schedule schedule = Schedule::of(kernel);
  // On mma.sync, even a lone consumer gains from the dots that it is spared.
  if (!getChip(kernel).hasWgmma && !addsProducts(kernel))
    return schedule.block >= 32 && !Profile(kernel).padsDot(schedule);
  // Waiting in a queue pays only off the consumers' path.
  if (containsOp<QueueOp>(kernel) && !schedule.gatherer)
    return false;
  // A loop that has too few registers to rotate would spill for several.
  if (addsProducts(kernel) && !schedule.rotate && countSmallSums(kernel) > 1)
    return false;
  // A loop for each sum does better than narrow blocks for all.
  if (schedule.block <= 32)
    return false;
  return schedule.consumers + schedule.paired > 1 && schedule.stages > 1 &&
         !schedule.sideBySide && !Profile(kernel).padsDot(schedule);
}

static std::string explainSums(KernelOp source, ModuleOp module) {
  auto results = getProgram(module).getOutputs().getAsValueRange<StringAttr>();
  std::string text;
  for (KernelOp kernel : getKernels(module)) {
    SetVector<StringRef> stored, added;
    for (Operation *op : listOps(kernel))
      if (isWrite(op)) {
        StringRef name = kernel.getArgumentName(op->getOperand(1));
        bool isPublic =
            source.findArgument(name) || llvm::is_contained(results, name);
        (isAdding(op) ? added : stored).insert(isPublic ? name : "temporaries");
      }
    SmallVector<std::string> jobs;
    if (!stored.empty())
      jobs.push_back(" stores " + llvm::join(stored, ", "));
    if (!added.empty())
      jobs.push_back(" adds to " + llvm::join(added, ", "));
    text += "  " + kernel.getSymName().str() + llvm::join(jobs, ", and") +
            (containsOp<RunOp>(kernel) ? ", for each piece\n"
             : kernel.getRuns()        ? ", only where a call needs it\n"
                                       : "\n");
  }
  return text;
}

static std::string explainSharing(KernelOp merged, int64_t workspaceBytes) {
  if (addsProducts(merged))
    return std::string("one loop computes several sums, and adds those that it "
                       "does not own to memory") +
           (containsOp<QueueOp>(merged) ? ", in a fixed order" : "");
  if (!merged.getRuns())
    return std::string("one loop computes the sums that it owns, and another "
                       "computes the dots again for the rest, since ") +
           (workspaceBytes > 0 ? "no tile can be kept for a loop of this form"
                               : "the workspace's limit is 0");
  return llvm::formatv(
      "one loop computes the sums that it owns, and keeps a tile of each block "
      "for the rest. The two kernels take turns, on pieces whose tiles fit {0} "
      "MiB. If not even one head's fit, a third kernel computes them again",
      workspaceBytes >> 20);
}

OwningOpRef<ModuleOp> attn::deriveToFit(KernelOp kernel,
                                        GradientOptions options,
                                        std::string &explanation) {
  bool hasFallenBack = false;
  while (OwningOpRef<ModuleOp> module = derive(kernel, options)) {
    KernelOp misfit;
    std::string shared;
    for (KernelOp merged : getKernels(*module)) {
      if (misfit || !merged.removeMergedAttr())
        continue;
      FailureOr<bool> fits = ScheduleSearch(merged, "").advance();
      if (failed(fits))
        return nullptr;
      misfit = *fits && fillsSm(merged) ? nullptr : merged;
      merged.removeScheduleAttr();
      shared = explainSharing(merged, options.workspaceBytes);
    }
    if (!misfit) {
      if (shared.empty() && hasFallenBack)
        emitRemark(kernel.getLoc(), Cost::Fraction)
            << "one loop for all gradients would not suit an SM, so several "
               "loops repeat the dots, which takes about 1.5 times as long; "
               "narrower heads, or fewer learned terms in the loop, would help"
            << (options.isDeterministic
                    ? ", and so may turning deterministic mode off"
                    : "");
      std::string how =
          std::string("each sum has a loop of its own, since ") +
          (hasFallenBack ? "the tiles of one loop for all would not suit an SM"
                         : "no loop has products of a kind and width that one "
                           "kernel could share");
      explanation = llvm::formatv(
          "gradient of {0}: {1}\n{2}", kernel.getSymName(),
          shared.empty() ? how : shared, explainSums(kernel, *module));
      return module;
    }
    hasFallenBack = true;
    // With wgmma, loops that keep nothing do about as well as those apart.
    if (options.sharing == Sharing::Add && addsProducts(misfit))
      options.sharing = Sharing::Keep;
    else if (options.sharing < Sharing::KeepApart && !getChip(kernel).hasWgmma)
      options.sharing = Sharing::KeepApart;
    else
      options.sharing = Sharing::None;
  }
  return nullptr;
}
