//===- Pipeline.cpp - The passes, in order --------------------------------===//
//
// Tiles become persistent before loops rotate, so that tiles can overlap. Loops
// rotate before they split, or the pipeline would drain at each split. Roles
// split last, so that everything before is one program that can be interpreted.
//
//===----------------------------------------------------------------------===//

#include "attn/Target/Pipeline.h"

#include "attn/Conversion/Passes.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::attn;

void attn::registerDialects(DialectRegistry &registry) {
  registry.insert<AttnDialect, hopper::HopperDialect, arith::ArithDialect,
                  math::MathDialect, scf::SCFDialect, LLVM::LLVMDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

static void addCleanUp(OpPassManager &kernel) {
  kernel.addPass(createCanonicalizerPass());
  kernel.addPass(createCSEPass());
}

void attn::addMaskAnalysis(OpPassManager &pm) {
  OpPassManager &kernel = pm.nest<KernelOp>();
  addCleanUp(kernel);
  kernel.addPass(createFuseTilesPass());
  kernel.addPass(createLoopInvariantCodeMotionPass());
  addCleanUp(kernel);
  kernel.addPass(createSkipBlocksPass());
  addCleanUp(kernel);
}

void attn::addPipelining(OpPassManager &pm) {
  OpPassManager &kernel = pm.nest<KernelOp>();
  kernel.addPass(createSplitLoopsPass());
  kernel.addPass(createMakePersistentPass());
  kernel.addPass(createRotateLoopsPass());
  kernel.addPass(createSplitMaskedPass());
  addCleanUp(kernel);
  kernel.addPass(createAttnToHopperPass());
  addAsyncScheduling(pm);
}

void attn::addAsyncScheduling(OpPassManager &pm) {
  pm.addNestedPass<KernelOp>(hopper::createScheduleAsyncPass());
  pm.addNestedPass<KernelOp>(hopper::createVerifyOwnershipPass());
  pm.addNestedPass<KernelOp>(hopper::createSplitColumnsPass());
}

void attn::addRoleSplitting(OpPassManager &pm, bool allowSpills) {
  pm.addNestedPass<KernelOp>(hopper::createCheckResourcesPass({allowSpills}));
  pm.addNestedPass<KernelOp>(hopper::createSplitRolesPass());
}

void attn::registerPasses() {
  registerAttnPasses();
  hopper::registerHopperPasses();
  registerAttnConversionPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  registerLoopInvariantCodeMotionPass();
  PassPipelineRegistration<>("attn-pipeline",
                             "Lowers the attn dialect all the way to NVVM",
                             [](OpPassManager &pm) {
                               addMaskAnalysis(pm);
                               addPipelining(pm);
                               addRoleSplitting(pm);
                               pm.addPass(createHopperToNVVMPass());
                             });
}
