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
#include "llvm/Support/SaveAndRestore.h"

namespace mlir::attn {
#define GEN_PASS_DEF_HOPPERTONVVMPASS
#include "attn/Conversion/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::hopper;

static bool hasRole(attn::KernelOp kernel, RoleKind kind) {
  return llvm::any_of(kernel.getOps<RoleOp>(),
                      [&](RoleOp role) { return role.getKind() == kind; });
}

static void emitRoles(Emitter &b) {
  Value thread = NVVM::ThreadIdXOp::create(b, b.getI32Type());
  // The shuffle tells ptxas that the index is uniform, so descriptors stay in
  // uniform registers.
  Value warp = b.andi(b.shuffle(b.udiv(thread, 32), b.i32(0)), 15);
  b.when(b.eq(thread, 0), [&] { b.shared.initBarriers(); });
  auto prefetcher = scf::IfOp::create(b, b.eq(thread, 32));
  // Up to here it may overlap the kernel before it, and the next may then
  // start. One that runs beside that kernel needs only what came before both.
  auto awaitEarlier = [&] {
    if (b.chip->hasTma)
      b.inlinePtx("griddepcontrol.wait;", "~{memory}", {}, {});
  };
  b.kernel.getBeside() ? b.fenceAcquire() : awaitEarlier();
  b.syncThreads(b.i32(0), b.abi.launch.threads);
  if (b.chip->hasTma)
    b.inlinePtx("griddepcontrol.launch_dependents;", "", {}, {});

  auto setRegisters = [&](int count, NVVM::SetMaxRegisterAction action) {
    if (b.chip->hasSetmaxnreg &&
        b.abi.launch.threads * b.abi.launch.residents > 256)
      NVVM::SetMaxRegisterOp::create(b, count, action);
  };
  // No role's code may lead into another's, or ptxas takes the warp to have
  // diverged there. So all that follows a branch is on its other side.
  auto branchOff = [&](Value condition, function_ref<void()> emit) {
    auto branch = scf::IfOp::create(b, condition, /*withElseRegion=*/true);
    b.setInsertionPointToStart(branch.thenBlock());
    emit();
    b.setInsertionPointToStart(branch.elseBlock());
  };
  auto emitHelper = [&](RoleOp role) {
    Value own = b.sub(warp, role.getFirstWarp());
    branchOff(b.below(own, role.getWarps()), [&] {
      b.lane = b.urem(thread, 32);
      b.warp = own;
      b.lowerBlock(*role.getBody());
      if (attn::containsOp<CopyRowsOp>(role))
        b.inlinePtx("cp.async.wait_all;", "~{memory}", {}, {});
    });
  };
  auto emitKind = [&](RoleKind kind) {
    for (RoleOp role : b.kernel.getOps<RoleOp>())
      if (role.getKind() == kind)
        b.lowerBlock(*role.getBody());
    // Shared memory must outlive the stores that read it.
    if (attn::containsOp<StoreOp>(b.kernel))
      NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, b.getUnitAttr());
  };

  OpBuilder::InsertionGuard guard(b);
  branchOff(b.below(warp, 4), [&] {
    setRegisters(getHelperRegisters(b.kernel),
                 NVVM::SetMaxRegisterAction::decrease);
    for (RoleOp role : b.kernel.getOps<RoleOp>())
      if (!role.holdsTiles())
        emitHelper(role);
  });
  if (hasPartner(b.kernel))
    branchOff(b.ge(warp, 4 + 4 * b.consumers), [&] {
      if (isPaired(b.kernel))
        setRegisters(getConsumerRegisters(b.kernel),
                     NVVM::SetMaxRegisterAction::increase);
      else
        setRegisters(kSmallPartnerRegisters,
                     NVVM::SetMaxRegisterAction::decrease);
      b.lane = b.urem(thread, 32);
      b.warp = b.urem(warp, 4);
      llvm::SaveAndRestore alone(b.consumers, int64_t{1});
      emitKind(RoleKind::Partner);
    });
  setRegisters(getConsumerRegisters(b.kernel),
               NVVM::SetMaxRegisterAction::increase);
  b.lane = b.urem(thread, 32);
  b.warp = b.andi(b.sub(warp, 4), 15);
  if (attn::containsOp<TakeTurnOp>(b.kernel))
    b.when(b.eq(b.getConsumer(), b.consumers - 1), [&] { passTurn(b); });
  if (hasRole(b.kernel, RoleKind::Follower))
    branchOff(b.ge(warp, 8), [&] { emitKind(RoleKind::Follower); });
  emitKind(RoleKind::Consumer);
  // Whoever waits for this kernel then also waits for the one before it.
  if (b.kernel.getBeside())
    awaitEarlier();

  // Only now are the maps known.
  b.setLoc(b.kernel.getLoc());
  b.setInsertionPointToStart(prefetcher.thenBlock());
  b.abi.prefetchTensorMaps();
}

static LogicalResult verifyInRole(Operation *op, RoleOp role) {
  if (!hasLowering(op))
    return op->emitOpError("has no lowering to NVVM");
  const attnrt::Chip &chip = attn::getChip(op);
  auto dot = dyn_cast<MmaOp>(op);
  if ((isa<ProduceOp, StoreOp, attn::QueueOp>(op) && !chip.hasTma) ||
      (dot && attn::isEightBit(dot.getLeftTile()) && !chip.hasFp8))
    return op->emitOpError("cannot run on ")
           << chip.name << "; compile the source for that chip";
  if (!role.holdsTiles() && llvm::any_of(op->getResultTypes(), attn::isTile))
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
        (!isa<AwaitOp, MmaOp>(op) ||
         operand.getParentBlock() != op->getBlock()))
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
  auto hasOne = [&](RoleKind kind, unsigned firstWarp, unsigned warps) {
    return llvm::count_if(kernel.getOps<RoleOp>(), [&](RoleOp role) {
             return role.getKind() == kind &&
                    role.getFirstWarp() == firstWarp &&
                    role.getWarps() == warps;
           }) == 1;
  };
  unsigned warps = 4U * attn::Schedule::of(kernel).consumers;
  bool hasFollower = hasRole(kernel, RoleKind::Follower);
  if (hasFollower && (warps != 8 || !hasOne(RoleKind::Follower, 8, 4)))
    return kernel.emitOpError("can have only the second of two consumers as "
                              "its follower");
  if (!hasOne(RoleKind::Consumer, 4, hasFollower ? 4 : warps))
    return kernel.emitOpError("needs one consumer role with the schedule's "
                              "warps");
  // The warps that add would wait for ever.
  auto signals = [](RoleOp role) {
    return !role.holdsTiles() && role.getWarps() == 1 &&
           attn::containsOp<attn::QueueOp>(role);
  };
  if (attn::containsOp<attn::QueueOp>(kernel) &&
      llvm::count_if(kernel.getOps<RoleOp>(), signals) != 1)
    return kernel.emitOpError("has a queue, so one helper warp must signal it");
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
  Emitter b(kernel);
  if (int64_t limit = attn::getChip(kernel).getSharedBytes();
      b.shared.bytes > limit)
    return emitError(kernel.getLoc(), "this kernel needs ")
           << b.shared.bytes << " bytes of shared memory, and an SM has "
           << limit;
  b.abi.launch.sharedBytes = b.shared.bytes;
  emitRoles(b);
  protectLeftRegisters(b);
  b.abi.finish();
  return b.abi.launch;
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
    config.allowPatternRollback = false;
    config.foldingMode = DialectConversionFoldingMode::Never;
    if (failed(applyFullConversion(getOperation(), target, std::move(patterns),
                                   config)))
      signalPassFailure();
  }
};
} // namespace
