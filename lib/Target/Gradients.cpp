//===- Gradients.cpp - Derives the backward pass that suits the chip ------===//

#include "ScheduleSearch.h"

#include "Schedules.h"
#include "attn/Gradient/Derive.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn;

/// Whether the kernel's schedule can keep an SM busy with useful work.
static bool fillsSm(KernelOp kernel) {
  Schedule schedule = Schedule::of(kernel);
  // Waiting in a queue pays only off the consumers' path, and in a loop of many
  // steps.
  if (containsOp<QueueOp>(kernel) &&
      (!schedule.gatherer || schedule.block > kConsumerRows))
    return false;
  return schedule.consumers > 1 && schedule.stages > 1 &&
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
    text += "  " + kernel.getSymName().str() + llvm::join(jobs, ", and") + "\n";
  }
  return text;
}

OwningOpRef<ModuleOp> attn::deriveToFit(KernelOp kernel,
                                        GradientOptions options,
                                        std::string &explanation) {
  OwningOpRef<ModuleOp> module = derive(kernel, options);
  if (!module)
    return nullptr;
  std::string how =
      "each sum has a loop of its own, since no loop has products "
      "of a kind and width that one kernel could share";
  for (KernelOp merged : getKernels(*module)) {
    if (!merged.removeMergedAttr())
      continue;
    FailureOr<bool> fits = ScheduleSearch(merged, "").advance();
    if (failed(fits))
      return nullptr;
    if (*fits && fillsSm(merged)) {
      merged.removeScheduleAttr();
      how = "one loop computes several sums, and adds those that it does not "
            "own to memory";
      how += containsOp<QueueOp>(merged) ? ", in a fixed order" : "";
      continue;
    }
    how = "each sum has a loop of its own, since the tiles of one loop for all "
          "would not suit an SM";
    options.mergesLoops = false;
    if (!(module = derive(kernel, options)))
      return nullptr;
    break;
  }
  explanation = llvm::formatv("gradient of {0}: {1}\n{2}", kernel.getSymName(),
                              how, explainSums(kernel, *module));
  return module;
}
