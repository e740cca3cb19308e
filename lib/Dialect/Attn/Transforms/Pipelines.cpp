//===- Pipelines.cpp - The order of the passes on the attn dialect --------===//
//
// Tiles become persistent before loops rotate, so that tiles can overlap. Loops
// rotate before they split, or the pipeline would drain at each split.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Transforms/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

static void addCleanUp(OpPassManager &pm) {
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createCSEPass());
}

void attn::addFirstKernels(OpPassManager &pm) {
  pm.addPass(createSummarizeMasksPass());
  pm.addPass(createPrepareOperandsPass());
}

void attn::addClosing(OpPassManager &pm) {
  pm.addPass(createSizeTilesPass());
  pm.addPass(createSplitF32DotsPass());
  pm.addPass(createCSEPass());
  pm.addPass(createOrderStoresPass());
}

void attn::addMaskAnalysis(OpPassManager &pm) {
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
}

void attn::addLoopShaping(OpPassManager &pm) {
  pm.addPass(createOrderWorkPass());
  pm.addPass(createMarkReadOncePass());
  pm.addPass(createNumberStreamsPass());
  pm.addPass(createSplitLoopsPass());
  pm.addPass(createMakePersistentPass());
  pm.addPass(createRotateLoopsPass());
  pm.addPass(createSplitMaskedPass());
  addCleanUp(pm);
}
