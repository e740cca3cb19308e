//===- KernelLowering.cpp - The function, its roles and control flow ------===//

#include "KernelLowering.h"

#include "attn/Conversion/Passes.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

namespace mlir::attn {
#define GEN_PASS_DEF_HOPPERTONVVMPASS
#include "attn/Conversion/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::hopper;

constexpr StringLiteral kSharedSymbol = "attn_shared";
/// Dynamic shared memory follows the kilobyte that the system reserves.
constexpr int64_t kSharedBase = 1024;

KernelLowering::KernelLowering(attn::KernelOp kernel)
    : kernel(kernel), schedule(attn::Schedule::of(kernel)),
      b(kernel.getLoc(), kernel) {
  b.slabRows = schedule.getRows();
  launch.threads = 128 * (schedule.consumers + 1);
}

Values KernelLowering::flatten(ValueRange values) {
  Values registers;
  for (Value value : values)
    llvm::append_range(registers, b.flatten(get(value), value.getType()));
  return registers;
}

void KernelLowering::unflatten(ValueRange values, ValueRange registers) {
  for (Value value : values)
    set(value, b.unflatten(value.getType(), registers));
}

/// Declares the parameters in the order that docs/formats.md gives.
void KernelLowering::createFunction() {
  MLIRContext *context = b.getContext();
  auto shared = LLVM::GlobalOp::create(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), 0), false,
      LLVM::Linkage::External, kSharedSymbol, Attribute(), 1024, 3);
  Type nothing = LLVM::LLVMVoidType::get(context);
  function = LLVM::LLVMFuncOp::create(b, attn::getEntryName(kernel),
                                      LLVM::LLVMFunctionType::get(nothing, {}));
  b.entry = b.createBlock(&function.getBody());
  auto addParameter = [&](Type type) {
    return b.entry->addArgument(type, kernel.getLoc());
  };
  for ([[maybe_unused]] const attn::TensorMapRecipe &map : launch.maps)
    addParameter(LLVM::LLVMPointerType::get(context));
  for (StringRef name : kernel.getSizeNames())
    sizes[name] = b.widen(addParameter(b.getI32Type()));
  for (Value argument : kernel.getBody()->getArguments()) {
    auto type = dyn_cast<attn::ViewType>(argument.getType());
    if (!type) {
      bool isFlag = argument.getType().isInteger(1);
      set(argument, isFlag ? b.ne(addParameter(b.getI32Type()), 0)
                           : addParameter(argument.getType()));
      continue;
    }
    View &view = views[argument];
    view.address = addParameter(b.getI64Type());
    for (auto [axis, extent] : llvm::enumerate(type.getExtents())) {
      view.strides.push_back(axis + 1 < type.getRank()
                                 ? addParameter(b.getI64Type())
                                 : b.i64(type.getElementBytes()));
      auto name = dyn_cast<StringAttr>(extent);
      view.extents.push_back(name ? sizes[name]
                                  : b.i64(cast<IntegerAttr>(extent).getInt()));
    }
  }
  counters = addParameter(LLVM::LLVMPointerType::get(context, 1));

  function.setFunctionType(LLVM::LLVMFunctionType::get(
      nothing, llvm::to_vector(b.entry->getArgumentTypes())));
  for (unsigned i = 0; i < launch.maps.size(); ++i) {
    function.setArgAttr(
        i, "llvm.byval",
        TypeAttr::get(LLVM::LLVMArrayType::get(b.getI8Type(), 128)));
    function.setArgAttr(i, "llvm.align", b.getI64IntegerAttr(64));
    function.setArgAttr(i, "nvvm.grid_constant", b.getUnitAttr());
  }
  for (unsigned i = 0; i < sizes.size(); ++i)
    function.setArgAttr(
        launch.maps.size() + i, "llvm.range",
        LLVM::ConstantRangeAttr::get(context, APInt(32, 0),
                                     APInt::getSignedMinValue(32)));
  function->setAttr("nvvm.kernel", b.getUnitAttr());
  // Without these two, ptxas ignores setmaxnreg.
  function->setAttr("nvvm.maxntid", b.getDenseI32ArrayAttr({launch.threads}));
  function->setAttr("nvvm.minctasm", b.getI32IntegerAttr(1));
  // ptxas fixes this address but will not fold it, which costs a register and
  // work in every block.
  Value address = LLVM::AddressOfOp::create(b, shared);
  b.when(b.unlikely(b.ne(LLVM::PtrToIntOp::create(b, b.getI32Type(), address),
                         kSharedBase)),
         [&] { LLVM::Trap::create(b); });
  b.shared = LLVM::IntToPtrOp::create(b, address.getType(), b.i32(kSharedBase));
}

void KernelLowering::emitRoles() {
  Value thread = NVVM::ThreadIdXOp::create(b, b.getI32Type());

  // The shuffle tells ptxas that the index is uniform, so descriptors stay in
  // uniform registers.
  Value warp = b.both(b.shuffle(b.udiv(thread, 32), b.i32(0)), 15);
  b.when(b.eq(thread, 0), [&] { initBarriers(); });
  b.when(b.eq(thread, 32), [&] { prefetchTensorMaps(); });
  b.syncThreads(b.i32(0), launch.threads);

  auto setRegisters = [&](int count, NVVM::SetMaxRegisterAction action) {
    if (schedule.consumers > 1)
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
    if (role.getKind() == RoleKind::Consumer)
      continue;
    auto own = scf::IfOp::create(
        b, b.below(b.sub(warp, role.getFirstWarp()), role.getWarps()),
        /*withElseRegion=*/true);
    b.setInsertionPointToStart(own.thenBlock());
    b.lane = b.urem(thread, 32);
    b.warp = b.sub(warp, role.getFirstWarp());
    lowerBlock(*role.getBody());
    b.setInsertionPointToStart(own.elseBlock());
  }

  b.setInsertionPointToStart(branch.elseBlock());
  setRegisters(getConsumerRegisters(kernel),
               NVVM::SetMaxRegisterAction::increase);
  b.lane = b.urem(thread, 32);
  b.warp = b.both(b.sub(warp, 4), 15);
  b.rowWarp = schedule.sideBySide ? b.urem(b.warp, 4) : b.warp;
  if (attn::containsOp<TakeTurnOp>(kernel))
    b.when(b.eq(b.udiv(b.warp, 4), schedule.consumers - 1),
           [&] { passTurn(); });
  for (RoleOp role : kernel.getOps<RoleOp>())
    if (role.getKind() == RoleKind::Consumer)
      lowerBlock(*role.getBody());
  // Shared memory must outlive the stores that read it.
  if (attn::containsOp<StoreOp>(kernel))
    NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, b.getUnitAttr());
}

void KernelLowering::lowerBlock(Block &block) {
  for (Operation &op : block.without_terminator())
    lowerOp(&op);
}

Values KernelLowering::lowerRegion(Region &region, ValueRange arguments) {
  unflatten(region.getArguments(), arguments);
  lowerBlock(region.front());
  return flatten(region.front().getTerminator()->getOperands());
}

static bool isScalarWork(Operation &op) {
  return isPure(&op) && op.getNumRegions() == 0 &&
         llvm::all_of(op.getResultTypes(),
                      [](Type type) { return type.isIntOrFloat(); });
}

/// The unmasked softmax step after which a loop's body only tidies up.
static attn::SoftmaxStepOp findClosingStep(scf::ForOp loop) {
  for (Operation &op : llvm::reverse(loop.getBody()->without_terminator())) {
    if (auto step = dyn_cast<attn::SoftmaxStepOp>(op))
      // Narrow blocks go with accumulators that leave no registers for copies.
      return step.getMask() || attn::getCols(step.getScores().getType()) <= 64
                 ? nullptr
                 : step;
    if (!isScalarWork(op) &&
        !isa<AwaitOp, ReleaseOp, attn::SoftmaxRescaleOp>(op))
      break;
  }
  return nullptr;
}

/// Gives each common path of `step` its own copy of the loop's end, in which
/// there is no rescale to jump over. The paths must meet before the loop's
/// test, or ptxas takes the whole loop to be divergent.
void KernelLowering::lowerForked(scf::ForOp op, attn::SoftmaxStepOp step) {
  SmallVector<Operation *> end;
  for (Operation &inner : op.getBody()->without_terminator())
    if (inner.isBeforeInBlock(step) || isScalarWork(inner))
      lowerOp(&inner);
    else if (&inner != step)
      end.push_back(&inner);
  auto paths = scf::ExecuteRegionOp::create(
      b, ValueRange(flatten(op.getRegionIterArgs())).getTypes());
  scf::YieldOp::create(b, paths.getResults());
  b.createBlock(&paths.getRegion());
  lowerStep(step, /*forks=*/true, [&](ValueRange results) {
    llvm::SaveAndRestore ownCopy(fragments);
    bindStep(step, results);
    for (Operation *inner : end)
      lowerOp(inner);
    scf::YieldOp::create(b, flatten(op.getYieldedValues()));
  });
}

void KernelLowering::lower(scf::ForOp op) {
  auto loop = scf::ForOp::create(
      b, getScalar(op.getLowerBound()), getScalar(op.getUpperBound()),
      getScalar(op.getStep()), flatten(op.getInitArgs()),
      [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  if (attn::SoftmaxStepOp step = findClosingStep(op)) {
    unflatten(op.getBody()->getArguments(), loop.getBody()->getArguments());
    lowerForked(op, step);
  } else {
    scf::YieldOp::create(
        b, lowerRegion(op.getRegion(), loop.getBody()->getArguments()));
  }
  unflatten(op.getResults(), loop.getResults());
}

void KernelLowering::lower(scf::WhileOp op) {
  unflatten(op.getResults(), b.loop(
                                 flatten(op.getInits()),
                                 [&](ValueRange values) {
                                   return lowerRegion(op.getBefore(), values);
                                 },
                                 [&](ValueRange values) {
                                   return lowerRegion(op.getAfter(), values);
                                 }));
}

void KernelLowering::lower(scf::IfOp op) {
  auto lowerBranch = [&](Region &region) {
    return region.empty() ? Values() : lowerRegion(region, {});
  };
  unflatten(op.getResults(),
            b.choose(
                getScalar(op.getCondition()),
                [&] { return lowerBranch(op.getThenRegion()); },
                [&] { return lowerBranch(op.getElseRegion()); }));
}

void KernelLowering::lowerOp(Operation *op) {
  using namespace attn;
  b.setLoc(op->getLoc());
  // ptxas would compute addresses and indices before the tile loop, and then
  // spill them. It cannot hoist a shuffle.
  bool usesLane = isa<attn::StoreOp, hopper::StoreOp, IotaOp, JoinOp>(op);
  llvm::SaveAndRestore ownLane(
      b.lane, usesLane ? b.urem(b.shuffle(b.lane, b.lane), 32) : b.lane);
  llvm::TypeSwitch<Operation *>(op)
      .Case<scf::ForOp, scf::WhileOp, scf::IfOp, arith::ConstantOp,
            arith::SelectOp, ReduceOp, ScanOp, SliceOp, ConcatOp, SoftmaxInitOp,
            SoftmaxStepOp, SoftmaxRescaleOp, SoftmaxNormalizeOp, SoftmaxLseOp,
            IotaOp, ExistsOp, LoadOp, GatherOp, attn::StoreOp, ConsumeOp,
            ReleaseOp, SendOp, ReceiveOp, TakeTurnOp, PassTurnOp, ProduceOp,
            hopper::StoreOp, StageOp, ReadOp, MmaOp, AwaitOp, ClaimOp, RetireOp,
            AnticipateOp, FindOwnerOp, FindRunOp, BoundsOp, JoinOp, RelayOp>(
          [&](auto typed) { lower(typed); })
      .Case([&](SizeOp size) { set(size, sizes[size.getSizeName()]); })
      .Case([&](BroadcastOp broadcast) {
        set(broadcast, get(broadcast.getSource()));
      })
      .Case([&](SplitOp split) { set(split, get(split.getCount())); })
      .Case([&](WorkersOp workers) {
        set(workers, NVVM::GridDimXOp::create(b, b.getI32Type()).getResult());
      })
      .Case([&](SideOp side) { set(side, b.widen(b.udiv(b.warp, 4))); })
      .Case([](RangeOp) {}) // Its users read its operands.
      .Default([&](Operation *) { lowerElementwise(op); });
}

/// Checks what the lowering assumes, so that it cannot fail halfway.
static LogicalResult verifyLowerable(attn::KernelOp kernel, int64_t consumers) {
  auto roles = kernel.getOps<RoleOp>();
  auto isConsumers = [&](RoleOp role) {
    return role.getKind() == RoleKind::Consumer &&
           role.getWarps() == 4 * consumers;
  };
  if (llvm::count_if(roles, isConsumers) != 1)
    return kernel.emitOpError("needs one consumer role with the schedule's "
                              "warps; run hopper-split-roles first");
  return failure(
      kernel
          .walk([&](Operation *op) {
            auto role = op->getParentOfType<RoleOp>();
            if (!role)
              return WalkResult::advance();
            bool isEarlier = isa<attn::DotOp, attn::TransposeOp, attn::SweepOp,
                                 attn::PlanOp, attn::PrintOp, FetchOp>(op);
            bool isKnown =
                isa<attn::AttnDialect, HopperDialect>(op->getDialect()) ||
                isLowerableElementwise(op) ||
                isa<scf::ForOp, scf::WhileOp, scf::IfOp, scf::YieldOp,
                    scf::ConditionOp>(op);
            if (isEarlier || !isKnown)
              return WalkResult(op->emitOpError("has no lowering to NVVM"));
            if (role.getKind() != RoleKind::Consumer &&
                llvm::any_of(op->getResultTypes(), attn::isTile))
              return WalkResult(op->emitOpError(
                  "makes a tile, which only consumers can hold"));
            for (Value operand : op->getOperands()) {
              if (operand.getDefiningOp() &&
                  !isa<RingType>(operand.getType()) &&
                  !role->isAncestor(operand.getDefiningOp()))
                return WalkResult(
                    op->emitOpError("uses a value from outside its role"));
              if (isa<SlotType>(operand.getType()) && !getRingOf(operand))
                return WalkResult(op->emitOpError(
                    "uses a slot that does not come from one ring"));
              if (isa<PendingType>(operand.getType()) &&
                  (!isa<AwaitOp>(op) ||
                   operand.getParentBlock() != op->getBlock()))
                return WalkResult(
                    op->emitOpError("uses a pending tile, which must be "
                                    "awaited in its own block"));
            }
            return WalkResult::advance();
          })
          .wasInterrupted());
}

LogicalResult KernelLowering::run() {
  if (failed(verifyLowerable(kernel, schedule.consumers)))
    return failure();
  collectTensorMaps();
  createFunction();
  if (failed(allocateChannels()))
    return failure();
  emitRoles();
  LLVM::ReturnOp::create(b, kernel.getLoc(), ValueRange());

  FailureOr<std::string> description = attn::describeKernel(kernel, &launch);
  if (failed(description))
    return failure();
  b.setInsertionPoint(function);
  LLVM::GlobalOp::create(
      b, kernel.getLoc(),
      LLVM::LLVMArrayType::get(b.getI8Type(), description->size()), false,
      LLVM::Linkage::External, attn::kDescriptionSymbol,
      b.getStringAttr(*description), 1, 1);
  kernel.erase();
  return success();
}

namespace {
struct HopperToNVVM : attn::impl::HopperToNVVMPassBase<HopperToNVVM> {
  void runOnOperation() override {
    auto kernels = getOperation().getOps<attn::KernelOp>();
    if (!llvm::hasSingleElement(kernels)) {
      getOperation().emitError(
          "a module must hold exactly one kernel to become a cubin");
      return signalPassFailure();
    }
    if (failed(KernelLowering(*kernels.begin()).run()))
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
