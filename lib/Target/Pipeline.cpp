//===- Pipeline.cpp - The passes, in order --------------------------------===//

#include "attn/Target/Pipeline.h"
#include "attn/Gradient/Derive.h"

#include "ScheduleSearch.h"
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

namespace {
struct ChooseSchedule : PassWrapper<ChooseSchedule, OperationPass<KernelOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ChooseSchedule)

  StringRef getArgument() const override { return "attn-choose-schedule"; }
  StringRef getDescription() const override {
    return "Gives an open kernel that has no schedule the first that fits";
  }
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<hopper::HopperDialect>();
  }
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    if (isOpen(kernel) && !kernel.getSchedule() &&
        failed(ScheduleSearch(kernel, getHopperTarget(), "").advance()))
      signalPassFailure();
  }
};
} // namespace

void attn::registerPasses() {
  registerAttnPasses();
  registerAttnGradientPasses();
  PassRegistration<ChooseSchedule>();
  hopper::registerHopperPasses();
  registerAttnConversionPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  registerLoopInvariantCodeMotionPass();
  PassPipelineRegistration<>(
      "attn-pipeline", "Lowers the attn dialect all the way to NVVM",
      [](OpPassManager &pm) {
        pm.addNestedPass<KernelOp>(std::make_unique<ChooseSchedule>());
        addFirstKernels(pm);
        OpPassManager &kernel = pm.nest<KernelOp>();
        getHopperTarget().addSequentialPasses(kernel, nullptr);
        getHopperTarget().addParallelPasses(kernel, /*allowSpills=*/false);
        getHopperTarget().addLowering(pm);
      });
}
