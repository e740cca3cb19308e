//===- HopperDialect.cpp - The hopper dialect, its types and verifiers ----===//

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

#include "attn/Dialect/Attn/IR/Schedule.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;
using attn::getRows;

#include "attn/Dialect/Hopper/IR/HopperDialect.cpp.inc"
#include "attn/Dialect/Hopper/IR/HopperEnums.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "attn/Dialect/Hopper/IR/HopperTypes.cpp.inc"
#define GET_OP_CLASSES
#include "attn/Dialect/Hopper/IR/HopperOps.cpp.inc"

void HopperDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "attn/Dialect/Hopper/IR/HopperTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "attn/Dialect/Hopper/IR/HopperOps.cpp.inc"
      >();
}

RankedTensorType hopper::getTileType(Type holder) {
  return llvm::TypeSwitch<Type, RankedTensorType>(holder)
      .Case<RingType, SlotType, PendingType>(
          [](auto type) { return type.getTile(); })
      .Default([](Type type) { return dyn_cast<RankedTensorType>(type); });
}

Type hopper::getSlotType(Type ring) {
  return SlotType::get(ring.getContext(), getTileType(ring));
}

SharedLayout::SharedLayout(RankedTensorType tile)
    : elementBytes(llvm::divideCeilSigned(tile.getElementTypeBitWidth(), 8)),
      rows(llvm::divideCeilSigned(getRows(tile), 16) * 16),
      panelCols(kPanelBytes / elementBytes),
      panels(llvm::divideCeilSigned(getCols(tile), panelCols)) {}

int hopper::getHelperRegisters(attn::KernelOp kernel) {
  // Reading indices from memory takes more than the least there can be.
  WalkResult result = kernel.walk([](Operation *op) {
    return WalkResult(failure(isa<attn::BoundsOp, attn::LoadOp>(op) &&
                              op->getResult(0).getType().isInteger()));
  });
  return attn::Schedule::of(kernel).consumers == 3 ? 32
         : result.wasInterrupted()                 ? 40
                                                   : 24;
}

int hopper::getConsumerRegisters(attn::KernelOp kernel) {
  int consumers = attn::Schedule::of(kernel).consumers;
  return consumers == 1   ? 255
         : consumers == 2 ? (504 - getHelperRegisters(kernel)) / 2
                          : 160;
}

LogicalResult RingType::verify(function_ref<InFlightDiagnostic()> emitError,
                               int64_t depth, RankedTensorType tile) {
  if (depth < 1 || depth > 8)
    return emitError() << "a ring has 1 to 8 buffers";
  if (tile.getRank() != 2 || !tile.hasStaticShape() ||
      !tile.getElementType().isIntOrFloat())
    return emitError() << "a ring holds tiles";
  return success();
}

//===----------------------------------------------------------------------===//
// Following values through control flow
//===----------------------------------------------------------------------===//

SmallVector<Value> hopper::getIncomingValues(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  Operation *op =
      argument ? argument.getOwner()->getParentOp() : value.getDefiningOp();
  unsigned index = argument ? argument.getArgNumber()
                            : cast<OpResult>(value).getResultNumber();
  if (auto loop = dyn_cast<scf::ForOp>(op);
      loop && value != loop.getInductionVar()) {
    index -= argument ? 1 : 0;
    return {loop.getInitArgs()[index], loop.getYieldedValues()[index]};
  }
  if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    if (argument && argument.getOwner() == loop.getBeforeBody())
      return {loop.getInits()[index], loop.getYieldOp().getOperand(index)};
    return {loop.getConditionOp().getArgs()[index]};
  }
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return {branch.thenYield().getOperand(index),
            branch.elseYield().getOperand(index)};
  return {};
}

SmallVector<Value> hopper::getReceivingValues(OpOperand &use) {
  Operation *user = use.getOwner();
  Operation *op =
      user->hasTrait<OpTrait::IsTerminator>() ? user->getParentOp() : user;
  unsigned index = use.getOperandNumber();
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    unsigned skipped = user == op ? loop.getNumControlOperands() : 0;
    if (index >= skipped)
      return {loop.getRegionIterArg(index - skipped),
              loop.getResult(index - skipped)};
  } else if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    if (!isa<scf::ConditionOp>(user))
      return {loop.getBeforeArguments()[index]};
    if (index > 0)
      return {loop.getAfterArguments()[index - 1], loop.getResult(index - 1)};
  } else if (isa<scf::IfOp>(op) && user != op) {
    return {op->getResult(index)};
  }
  return {};
}

RingOp hopper::getRingOf(Value slot) {
  RingOp found;
  llvm::SetVector<Value> web;
  web.insert(slot);
  for (size_t i = 0; i < web.size(); ++i) {
    Operation *source = web[i].getDefiningOp();
    if (!isa_and_nonnull<FetchOp, StageOp, ConsumeOp>(source)) {
      web.insert_range(getIncomingValues(web[i]));
      continue;
    }
    auto ring = source->getOperand(0).getDefiningOp<RingOp>();
    if (found && found != ring)
      return {};
    found = ring;
  }
  return found;
}

//===----------------------------------------------------------------------===//
// What TMA can copy
//===----------------------------------------------------------------------===//

bool hopper::isMultipleOf(Value value, int64_t divisor) {
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    return *constant % divisor == 0;
  Operation *op = value.getDefiningOp();
  auto isMultiple = [&](Value operand) {
    return isMultipleOf(operand, divisor);
  };
  if (isa_and_nonnull<arith::SelectOp>(op))
    return llvm::all_of(op->getOperands().drop_front(), isMultiple);
  if (isa_and_nonnull<arith::MulIOp>(op))
    return llvm::any_of(op->getOperands(), isMultiple);
  return isa_and_nonnull<arith::AddIOp, arith::SubIOp>(op) &&
         llvm::all_of(op->getOperands(), isMultiple);
}

StringRef hopper::whyNotTma(attn::ViewType view, ValueRange indices) {
  SmallVector<unsigned, 2> axes = attn::getRangeAxes(indices);
  if (axes.size() != 2 || axes[1] + 1 != view.getRank())
    return "its columns are not the tensor's last axis";
  if (view.getRank() > 5)
    return "the tensor has more than five axes";
  if (view.getElementBytes() > 4 || view.getElementType().isSignedInteger())
    return "its elements are signed integers";
  int64_t perChunk = 16 / view.getElementBytes();
  if (view.getStaticExtent(axes[1]).value_or(0) % perChunk != 0)
    return "the tensor's rows are not a multiple of 16 bytes";
  auto rows = cast<attn::RangeType>(indices[axes[0]].getType());
  if (rows.getSize() > kMaxBoxSide)
    return "it has more than 256 rows";
  auto cols = indices.back().getDefiningOp<attn::RangeOp>();
  if (!cols || !isMultipleOf(cols.getFirst(), perChunk))
    return "its first column is not known to be a multiple of 16 bytes";
  return {};
}

bool hopper::stopsAtExtent(attn::RangeOp range, attn::ViewType view,
                           unsigned axis) {
  if (auto size = range.getStop().getDefiningOp<attn::SizeOp>())
    return size.getSizeNameAttr() == view.getExtents()[axis];
  std::optional<int64_t> stop = getConstantIntValue(range.getStop());
  std::optional<int64_t> extent = view.getStaticExtent(axis);
  return stop && extent && *stop >= *extent;
}

//===----------------------------------------------------------------------===//
// Verifiers
//===----------------------------------------------------------------------===//

static LogicalResult verifyCopy(Operation *op, Value view, ValueRange indices,
                                Type tile, bool isWrite) {
  if (failed(attn::verifyAccess(op, view, indices, tile, isWrite)))
    return failure();
  if (StringRef reason =
          whyNotTma(cast<attn::ViewType>(view.getType()), indices);
      !reason.empty())
    return op->emitOpError("cannot use TMA: ") << reason;
  return success();
}

template <typename Op>
static LogicalResult verifyFetch(Op op) {
  if (op.getClip() && op.getView().getType().getRank() > 4)
    return op.emitOpError("can clip tensors of up to four axes");
  return verifyCopy(op, op.getView(), op.getIndices(),
                    op.getRing().getType().getTile(), false);
}

LogicalResult FetchOp::verify() { return verifyFetch(*this); }
LogicalResult ProduceOp::verify() { return verifyFetch(*this); }

LogicalResult StoreOp::verify() {
  RingType ring = getRing().getType();
  if (ring.getDepth() != 1 ||
      getRows(ring.getTile()) != getRows(getTile().getType()) ||
      ring.getTile().getElementType() != getTile().getType().getElementType())
    return emitOpError(
        "needs a ring of one buffer with the tile's rows and element type");
  return verifyCopy(*this, getView(), getIndices(), getTile().getType(), true);
}

LogicalResult StageOp::verify() {
  if (getRing().getType().getDepth() != 1)
    return emitOpError("needs a ring of one buffer");
  return success();
}

LogicalResult ReadOp::verify() {
  Type held = getSlot().getType().getTile();
  if (getTranspose())
    held = attn::getTransposedType(held);
  if (held != getType())
    return emitOpError("must give ") << held;
  return success();
}

LogicalResult MmaOp::verify() {
  Type rhs = getRhs().getType().getTile();
  if (!isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(rhs)))
    return emitOpError("multiplies f16 or bf16");
  return attn::verifyProduct(
      *this, getTileType(getLhs().getType()),
      getTranspose() ? attn::getTransposedType(rhs) : rhs, getType().getTile());
}
