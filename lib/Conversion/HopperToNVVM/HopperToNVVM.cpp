//===- HopperToNVVM.cpp - From kernels to LLVM functions ------------------===//

#include "Lowering.h"

#include "attn/Conversion/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

namespace mlir::attn {
#define GEN_PASS_DEF_HOPPERTONVVMPASS
#include "attn/Conversion/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::hopper;

static bool holdsTiles(RoleOp role) {
  return role.getKind() == RoleKind::Consumer ||
         role.getKind() == RoleKind::Gatherer;
}

static void emitRoles(Lowering &lowering) {
  FragmentBuilder &b = lowering.b;
  attn::KernelOp kernel = lowering.kernel;
  Value thread = NVVM::ThreadIdXOp::create(b, b.getI32Type());

  // The shuffle tells ptxas that the index is uniform, so descriptors stay in
  // uniform registers.
  Value warp = b.andi(b.shuffle(b.udiv(thread, 32), b.i32(0)), 15);
  b.when(b.eq(thread, 0), [&] { lowering.shared.initBarriers(); });
  b.when(b.eq(thread, 32), [&] { lowering.abi.prefetchTensorMaps(); });
  b.syncThreads(b.i32(0), lowering.abi.launch.threads);

  auto setRegisters = [&](int count, NVVM::SetMaxRegisterAction action) {
    if (b.consumers > 1 || lowering.abi.launch.residents > 1)
      NVVM::SetMaxRegisterOp::create(b, count, action);
  };
  auto branch = scf::IfOp::create(b, b.below(warp, 4), /*withElseRegion=*/true);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(branch.thenBlock());
  setRegisters(getHelperRegisters(kernel),
               NVVM::SetMaxRegisterAction::decrease);
  // No role's code may lead into another's, or ptxas takes the warp to have
  // diverged there.
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    if (holdsTiles(role))
      continue;
    auto own = scf::IfOp::create(
        b, b.below(b.sub(warp, role.getFirstWarp()), role.getWarps()),
        /*withElseRegion=*/true);
    b.setInsertionPointToStart(own.thenBlock());
    b.lane = b.urem(thread, 32);
    b.warp = b.sub(warp, role.getFirstWarp());
    lowering.lowerBlock(*role.getBody());
    if (attn::containsOp<CopyRowsOp>(role))
      b.inlinePtx("cp.async.wait_all;", "~{memory}", {}, {});
    b.setInsertionPointToStart(own.elseBlock());
  }

  b.setInsertionPointToStart(branch.elseBlock());
  auto emitKind = [&](RoleKind kind) {
    for (RoleOp role : kernel.getOps<RoleOp>())
      if (role.getKind() == kind)
        lowering.lowerBlock(*role.getBody());
    // Shared memory must outlive the stores that read it.
    if (attn::containsOp<StoreOp>(kernel))
      NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, b.getUnitAttr());
  };
  if (hasGatherer(kernel)) {
    auto own = scf::IfOp::create(b, b.ge(warp, 4 + 4 * b.consumers),
                                 /*withElseRegion=*/true);
    b.setInsertionPointToStart(own.thenBlock());
    setRegisters(kGathererRegisters, NVVM::SetMaxRegisterAction::decrease);
    b.lane = b.urem(thread, 32);
    b.warp = b.urem(warp, 4);
    emitKind(RoleKind::Gatherer);
    b.setInsertionPointToStart(own.elseBlock());
  }
  setRegisters(getConsumerRegisters(kernel),
               NVVM::SetMaxRegisterAction::increase);
  b.lane = b.urem(thread, 32);
  b.warp = b.andi(b.sub(warp, 4), 15);

  if (attn::containsOp<TakeTurnOp>(kernel))
    b.when(b.eq(b.getConsumer(), b.consumers - 1), [&] { passTurn(b); });
  emitKind(RoleKind::Consumer);
}

static bool hasLowering(Operation *op) {
  using namespace attn;
  if (isa<DotOp, TransposeOp, SweepOp, PlanOp, PrintOp, ParallelOp, DomainOp,
          ForOp, ForallOp, SpanOp, ShiftOp, EndsOp, DetachOp, AnyOp,
          attn::PickOp, SummaryOp, FetchOp, StageOp, ColumnsOp>(op))
    return false;
  return isa<AttnDialect, HopperDialect>(op->getDialect()) ||
         isLowerableElementwise(op) ||
         isa<scf::ForOp, scf::WhileOp, scf::IfOp, scf::YieldOp,
             scf::ConditionOp>(op);
}

static LogicalResult verifyInRole(Operation *op, RoleOp role) {
  if (!hasLowering(op))
    return op->emitOpError("has no lowering to NVVM");
  if (!holdsTiles(role) && llvm::any_of(op->getResultTypes(), attn::isTile))
    return op->emitOpError("makes a tile, which only consumers can hold");
  if (isa<SendOp, ReceiveOp>(op) &&
      op->getNumOperands() + op->getNumResults() > kMessageWords)
    return op->emitOpError("takes at most 32 values");
  for (Value operand : op->getOperands()) {
    if (operand.getDefiningOp() &&
        !isa<RingType, attn::ViewType>(operand.getType()) &&
        !role->isAncestor(operand.getDefiningOp()))
      return op->emitOpError("uses a value from outside its role");
    if (isa<RingType>(operand.getType()) && !operand.getDefiningOp<RingOp>())
      return op->emitOpError("needs its ring straight from hopper.ring");
    if (isa<SlotType>(operand.getType()) && !getRingOf(operand))
      return op->emitOpError("uses a slot that does not come from one ring");
    if (isa<PendingType>(operand.getType()) &&
        (!isa<AwaitOp>(op) || operand.getParentBlock() != op->getBlock()))
      return op->emitOpError(
          "uses a pending tile, which must be awaited in its own block");
  }
  return success();
}

/// Checks what the lowering assumes, so that it cannot fail halfway.
static LogicalResult verifyLowerable(attn::KernelOp kernel) {
  if (failed(kernel.expectStage(attn::KernelStage::Roles,
                                "convert-hopper-to-nvvm")))
    return failure();
  auto isConsumers = [&](RoleOp role) {
    return role.getKind() == RoleKind::Consumer && role.getFirstWarp() == 4 &&
           role.getWarps() == 4U * attn::Schedule::of(kernel).consumers;
  };
  if (llvm::count_if(kernel.getOps<RoleOp>(), isConsumers) != 1)
    return kernel.emitOpError("needs one consumer role with the schedule's "
                              "warps");
  for (RoleOp role : kernel.getOps<RoleOp>())
    for (Operation *op : attn::listOps(role))
      if (op != role && failed(verifyInRole(op, role)))
        return failure();
  return success();
}

/// Puts the kernel's function before it.
static FailureOr<attn::LaunchRecipe> lowerKernel(attn::KernelOp kernel) {
  if (failed(verifyLowerable(kernel)))
    return failure();
  attn::Schedule schedule = attn::Schedule::of(kernel);
  FragmentBuilder b(kernel.getLoc(), kernel);
  b.consumers = schedule.consumers;
  KernelAbi abi(b, kernel);
  SharedPlan shared(b, kernel);
  if (int64_t limit = attn::getChip(kernel).getSharedBytes();
      shared.bytes > limit)
    return emitError(kernel.getLoc(), "this kernel needs ")
           << shared.bytes << " bytes of shared memory, and an SM has "
           << limit;
  abi.launch.sharedBytes = shared.bytes;

  LoweredValues lowered;
  Lowering lowering{kernel, schedule, b, abi, shared, lowered};
  for (auto [argument, scalar] : abi.scalars)
    lowering.set(argument, scalar);
  emitRoles(lowering);
  LLVM::ReturnOp::create(b, kernel.getLoc(), ValueRange());
  return abi.launch;
}

/// Replaces the kernels by their functions and the launch description.
static LogicalResult lowerModule(ModuleOp module) {
  SmallVector<attn::KernelOp> kernels = attn::getKernels(module);
  attn::ProgramOp program = attn::getProgram(module);
  if (kernels.size() != 1 && !program)
    return module.emitError("a module must hold exactly one kernel, or a "
                            "program, to become a cubin");
  SmallVector<attn::LaunchRecipe> launches;
  for (attn::KernelOp kernel : kernels) {
    FailureOr<attn::LaunchRecipe> launch = lowerKernel(kernel);
    if (failed(launch))
      return failure();
    launches.push_back(*launch);
  }
  FailureOr<std::string> description = attn::describe(module, launches);
  if (failed(description))
    return failure();

  auto b = OpBuilder::atBlockBegin(module.getBody());
  LLVM::GlobalOp::create(
      b, kernels[0].getLoc(),
      LLVM::LLVMArrayType::get(b.getI8Type(), description->size()), false,
      LLVM::Linkage::External, attn::kDescriptionSymbol,
      b.getStringAttr(*description), 1, 1);
  llvm::for_each(kernels, std::mem_fn(&attn::KernelOp::erase));
  if (program)
    program.erase();
  return success();
}

namespace {
struct HopperToNVVM : attn::impl::HopperToNVVMPassBase<HopperToNVVM> {
  void runOnOperation() override {
    if (failed(lowerModule(getOperation())))
      return signalPassFailure();

    IRRewriter rewriter(&getContext());
    DominanceInfo dominance;
    eliminateCommonSubExpressions(rewriter, dominance, getOperation());

    LLVMTypeConverter converter(&getContext());
    RewritePatternSet patterns(&getContext());
    arith::populateArithToLLVMConversionPatterns(converter, patterns);
    populateSCFToControlFlowConversionPatterns(patterns);
    cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
    LLVMConversionTarget target(getContext());
    target.addLegalDialect<NVVM::NVVMDialect>();
    target.addLegalOp<ModuleOp>();
    ConversionConfig config;
    config.foldingMode = DialectConversionFoldingMode::Never;
    if (failed(applyFullConversion(getOperation(), target, std::move(patterns),
                                   config)))
      signalPassFailure();
  }
};
} // namespace
