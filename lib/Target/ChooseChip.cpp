//===- ChooseChip.cpp - Whose code to generate, and for which GPU ---------===//

#include "Backend.h"

#include "attn/Runtime/Element.h"

using namespace mlir;
using namespace mlir::attn;

static LogicalResult chooseOrThrow(ModuleOp module, StringRef arch,
                                   StringRef device) {
  Location nowhere = UnknownLoc::get(module.getContext());
  bool isNamed = module->hasAttr(kChipAttribute);
  attnrt::Target asked = !arch.empty() ? attnrt::Target::parse(arch)
                         : isNamed ? attnrt::Target{getChip(module).capability}
                                   : attnrt::Target::parse(device),
                 target =
                     device.empty() ? asked : attnrt::Target::parse(device);
  const attnrt::Chip &chip = asked.getChip();
  // IR that names no chip is for the default one, unless it is still open.
  bool isOther = &chip != &getChip(module);
  if (isOther && (isNamed || getKernels(module).empty() ||
                  !llvm::all_of(getKernels(module), isOpen)))
    return emitError(nowhere, "this IR is for ")
           << getChip(module).name << ", and not for " << chip.name
           << "; compile its source again for that chip";
  if (!target.getChip().covers(chip))
    return emitError(nowhere, "the GPU is ")
           << target.getName() << ", which cannot run the code for "
           << chip.name << "; leave the choice of the chip to attn";
  if (asked.capability != chip.capability)
    emitRemark(nowhere, Cost::Multiple)
        << "attn has no code of its own for " << asked.getName()
        << ", so it uses the portable code for " << chip.name;
  if (isOther)
    for (KernelOp kernel : getKernels(module))
      kernel.removeScheduleAttr();
  setChip(module, chip);
  module->removeAttr(kTargetAttribute);
  if (target.capability != chip.capability)
    module->setAttr(kTargetAttribute,
                    Builder(module).getI64IntegerAttr(target.capability));
  return success();
}

LogicalResult attn::chooseChip(ModuleOp module, StringRef arch,
                               StringRef device) {
  try {
    return success((arch.empty() && device.empty()) ||
                   succeeded(chooseOrThrow(module, arch, device)));
  } catch (const std::exception &error) {
    return emitError(UnknownLoc::get(module.getContext()), error.what());
  }
}
