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
  // Reading indices from memory, or relaying tiles, takes more than the least.
  WalkResult result = kernel.walk([](Operation *op) {
    bool readsIndex =
        isa<attn::BoundsOp, attn::LoadOp, attn::FindOwnerOp>(op) &&
        op->getResult(0).getType().isInteger();
    bool relays = isa<RingOp>(op) && op->getNumOperands() > 0;
    return WalkResult(failure(readsIndex || relays || attn::Paging(op)));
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

int64_t hopper::getBoxRows(Operation *access, ValueRange indices) {
  auto range =
      indices[attn::getRangeAxes(indices)[0]].getDefiningOp<attn::RangeOp>();
  int64_t rows = llvm::divideCeilSigned(range.getSize(), 16) * 16;
  attn::Paging paging(access);
  if (!paging)
    return rows;
  rows = int64_t{1} << llvm::countr_zero(
             static_cast<uint64_t>(rows | paging.pageSize));
  while (rows > 1 && !isMultipleOf(range.getFirst(), rows))
    rows /= 2;
  return rows;
}

StringRef hopper::whyNotTma(Operation *access, Value tensor,
                            ValueRange indices) {
  auto view = cast<attn::ViewType>(tensor.getType());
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
  if (attn::Paging(access) &&
      (axes[0] + 1 != axes[1] ||
       !indices[axes[0]].getDefiningOp<attn::RangeOp>() ||
       getBoxRows(access, indices) < 8))
    return "its rows do not lie in pages 8 at a time; loop over tiles(..., "
           "aligned=True), and make the page size a multiple of 8";
  return {};
}

bool hopper::stopsAtExtent(Operation *access, Value tensor, ValueRange indices,
                           unsigned axis) {
  auto view = cast<attn::ViewType>(tensor.getType());
  auto range = indices[axis].getDefiningOp<attn::RangeOp>();
  if (attn::Paging(access) && axis + 2 == view.getRank())
    return false;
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
  if (StringRef reason = whyNotTma(op, view, indices); !reason.empty())
    return op->emitOpError("cannot use TMA: ") << reason;
  return success();
}

template <typename Op>
static LogicalResult verifyFetch(Op op) {
  auto ring = op.getRing().template getDefiningOp<RingOp>();
  if (!ring)
    return op.emitOpError("needs its ring straight from hopper.ring");
  return verifyCopy(op, op.getView(), op.getIndices(),
                    ring.getLanding().getType().getTile(), false);
}

RingOp RingOp::getLanding() {
  return getSource() ? getSource().getDefiningOp<RingOp>() : *this;
}

bool RingOp::isTransposing() {
  return getSource() && attn::isEightBit(getType().getTile());
}

LogicalResult RingOp::verify() {
  if (!getSource())
    return success();
  RankedTensorType from = getSource().getType().getTile(),
                   to = getType().getTile();
  bool fits =
      isTransposing()
          ? to == attn::getTransposedType(from) && getRows(from) % 32 == 0
          : to.getShape() == from.getShape() &&
                isa<Float16Type, BFloat16Type>(to.getElementType());
  if (!getLanding() || getLanding().getSource() || !attn::isEightBit(from) ||
      !fits)
    return emitOpError("can only widen 8-bit floats to 16 bits, or transpose a "
                       "multiple of 32 rows of them");
  return success();
}

LogicalResult RelayOp::verify() {
  auto ring = getRing().getDefiningOp<RingOp>();
  if (!ring || !ring.getSource())
    return emitOpError("needs a ring with a source");
  return success();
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
  RankedTensorType rhs = getRhs().getType().getTile();
  if (attn::isEightBit(rhs)
          ? !getTranspose()
          : !isa<Float16Type, BFloat16Type>(rhs.getElementType()))
    return emitOpError("multiplies f16 or bf16, or 8-bit floats with a "
                       "transposed right operand");
  if (getFirstCol() || getHalved()) {
    int64_t cols = getCols(getType().getTile());
    uint64_t first = getFirstCol().value_or(0);
    if (getTranspose() || first % 64 != 0 || first > attn::kMaxTileSide ||
        (getHalved() && cols % 64 != 0) ||
        static_cast<int64_t>(first) + (getHalved() ? 2 : 1) * cols >
            getCols(rhs))
      return emitOpError("must take columns that the slot has, from a multiple "
                         "of 64, with no transpose");
    rhs = rhs.clone({getRows(rhs), cols});
  }
  return attn::verifyProduct(
      *this, getTileType(getLhs().getType()),
      getTranspose() ? attn::getTransposedType(rhs) : rhs, getType().getTile());
}
