//===- Hopper.cpp - The Hopper target -------------------------------------===//
//
// Roles split last, so that everything before is one program that can be
// interpreted.
//
//===----------------------------------------------------------------------===//

#include "Hopper.h"

#include "attn/Conversion/Passes.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "attn/Runtime/Description.h"
#include "attn/Target/Target.h"

using namespace mlir;
using namespace mlir::attn;

namespace {
class Hopper : public Target {
  StringRef getArchitecture() const override { return attnrt::kArchitecture; }

  std::vector<Schedule> listSchedules(KernelOp kernel) const override {
    return listHopperSchedules(kernel);
  }

  bool fillsSm(KernelOp kernel) const override { return fillsHopperSm(kernel); }

  /// Without a guard or rotation to give up, the next schedule has smaller
  /// tiles.
  int64_t getHarmlessSpill(KernelOp kernel) const override {
    return Schedule::of(kernel).guard && Schedule::of(kernel).rotate ? 128
                                                                     : 256;
  }

  void addSequentialPasses(OpPassManager &pm, KernelOp kernel) const override {
    if (!kernel || !containsOp<hopper::RingOp, hopper::DrainOp>(kernel)) {
      addClosing(pm);
      addMaskAnalysis(pm);
      addLoopShaping(pm);
      pm.addPass(createAttnToHopperPass());
    }
    pm.addPass(hopper::createGatherProductsPass());
    pm.addPass(hopper::createShareColumnsPass());
    pm.addPass(hopper::createScheduleAsyncPass());
    pm.addPass(hopper::createSizeRingsPass());
    pm.addPass(hopper::createSplitColumnsPass());
    pm.addPass(hopper::createShareBuffersPass());
    pm.addPass(hopper::createVerifyOwnershipPass());
  }

  Fit measure(KernelOp kernel) const override {
    hopper::Resources resources(kernel);
    return {resources.fitsShared(), resources.tileRegisters,
            resources.availableRegisters};
  }

  void addParallelPasses(OpPassManager &pm, bool allowSpills) const override {
    pm.addPass(hopper::createCheckResourcesPass({allowSpills}));
    pm.addPass(hopper::createSplitRolesPass());
  }

  void addLowering(OpPassManager &pm) const override {
    pm.addNestedPass<KernelOp>(hopper::createShareDiagonalsPass());
    pm.addNestedPass<KernelOp>(hopper::createRollMasksPass());
    pm.addNestedPass<KernelOp>(hopper::createSteerPtxasPass());
    pm.addPass(createHopperToNVVMPass());
  }
};
} // namespace

const Target &attn::getHopperTarget() {
  static const Hopper target;
  return target;
}
