//===- Pipeline.cpp - The passes, in order --------------------------------===//
//
// Tiles become persistent before loops rotate, so that tiles can overlap. Loops
// rotate before they split, or the pipeline would drain at each split. Roles
// split last, so that everything before is one program that can be interpreted.
//
//===----------------------------------------------------------------------===//

#include "attn/Target/Pipeline.h"

#include "ScheduleSearch.h"
#include "attn/Conversion/Passes.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Formats/StoredIr.h"
#include "attn/Gradient/Derive.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::attn {
#define GEN_PASS_DECL
#define GEN_PASS_DEF_CHOOSESCHEDULEPASS
#define GEN_PASS_DEF_PIPELINEPASS
#define GEN_PASS_REGISTRATION
#include "attn/Target/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

static void addCleanUp(OpPassManager &pm) {
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createCSEPass());
}

void attn::addFirstKernels(OpPassManager &pm) {
  pm.addPass(createWidenDotsPass());
  pm.addPass(createClearGapsPass());
  pm.addPass(createSummarizeMasksPass());
  pm.addPass(createPrepareOperandsPass());
  pm.addPass(createMultiplyTablesPass());
}

void attn::addSequentialPasses(OpPassManager &pm, KernelStage from) {
  if (from <= KernelStage::Open)
    pm.addPass(createSizeTilesPass());
  if (from <= KernelStage::Sized) {
    pm.addPass(createSplitF32DotsPass());
    pm.addPass(createCSEPass());
    pm.addPass(createOrderStoresPass());
    addCleanUp(pm);
    pm.addPass(createLoadRowsPass());
    pm.addPass(createHalveDotsPass());
    pm.addPass(createFuseTilesPass());
    pm.addPass(createSeparateIndicesPass());
    pm.addPass(createRelaxMathPass());
    pm.addPass(createLoopInvariantCodeMotionPass());
    addCleanUp(pm);
    pm.addPass(createSkipBlocksPass());
    addCleanUp(pm);
    pm.addPass(createOrderWorkPass());
    pm.addPass(createNumberStreamsPass());
    pm.addPass(createSplitLoopsPass());
    pm.addPass(createMakePersistentPass());
    pm.addPass(createRotateLoopsPass());
    pm.addPass(createSplitMaskedPass());
    addCleanUp(pm);
    pm.addPass(createAttnToHopperPass());
  }
  if (from <= KernelStage::Async) {
    pm.addPass(hopper::createGatherProductsPass());
    pm.addPass(hopper::createPairConsumersPass());
    pm.addPass(hopper::createShareColumnsPass());
    pm.addPass(hopper::createScheduleAsyncPass());
    pm.addPass(hopper::createHoldOperandsPass());
    pm.addPass(hopper::createSplitColumnsPass());
    pm.addPass(hopper::createSizeRingsPass());
    pm.addPass(hopper::createHandOverPass());
    pm.addPass(hopper::createVerifyOwnershipPass());
  }
}

void attn::addRolePasses(OpPassManager &pm, KernelStage from,
                         bool allowSpills) {
  if (from <= KernelStage::Async) {
    pm.addPass(hopper::createCheckResourcesPass({allowSpills}));
    pm.addPass(hopper::createSplitRolesPass());
  }
  pm.addPass(hopper::createRerollLoopsPass());
  pm.addPass(hopper::createShareDiagonalsPass());
  pm.addPass(hopper::createRollMasksPass());
  pm.addPass(hopper::createSteerPtxasPass());
}

void attn::addLowering(OpPassManager &pm) {
  pm.addPass(createHopperToNVVMPass());
}

void attn::registerDialects(DialectRegistry &registry) {
  registry.insert<AttnDialect, hopper::HopperDialect, arith::ArithDialect,
                  math::MathDialect, scf::SCFDialect, LLVM::LLVMDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

namespace {
struct ChooseSchedule : attn::impl::ChooseSchedulePassBase<ChooseSchedule> {
  void runOnKernel(KernelOp kernel) override {
    if (!kernel.getSchedule() && failed(ScheduleSearch(kernel, "").advance()))
      signalPassFailure();
  }
};

struct Pipeline : attn::impl::PipelinePassBase<Pipeline> {
  void runOnOperation() override {
    if (failed(lower(getOperation())))
      signalPassFailure();
  }
  LogicalResult run(Operation *op, function_ref<void(OpPassManager &)> add) {
    OpPassManager pm(op->getName());
    add(pm);
    return runPipeline(pm, op);
  }
  LogicalResult lower(ModuleOp module);
};
} // namespace

LogicalResult Pipeline::lower(ModuleOp module) {
  if (module.lookupSymbol(kDescriptionSymbol))
    return success();
  if (failed(upgradeStoredIr(module)))
    return failure();
  auto chooseSchedules = [&] {
    return success(llvm::all_of(getKernels(module), [&](KernelOp kernel) {
      return !isOpen(kernel) || succeeded(run(kernel, [](OpPassManager &pm) {
        pm.addPass(createChooseSchedulePass());
      }));
    }));
  };
  if (failed(run(module,
                 [](OpPassManager &pm) {
                   pm.addPass(createDistributeLoopsPass());
                 })) ||
      failed(chooseSchedules()) ||
      (llvm::all_of(getKernels(module), isOpen) &&
       (failed(run(module, addFirstKernels)) || failed(chooseSchedules()))))
    return failure();
  // The whole program can be interpreted until its first kernel is split.
  for (bool isSplit : {false, true})
    for (KernelOp kernel : getKernels(module))
      if (failed(run(kernel, [&](OpPassManager &pm) {
            if (isSplit)
              addRolePasses(pm, *kernel.getStage(), /*allowSpills=*/true);
            else
              addSequentialPasses(pm, *kernel.getStage());
          })))
        return failure();
  return run(module, addLowering);
}

void attn::registerPasses() {
  registerAttnPasses();
  registerAttnGradientPasses();
  registerAttnTargetPasses();
  hopper::registerHopperPasses();
  registerAttnConversionPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  registerLoopInvariantCodeMotionPass();
}
