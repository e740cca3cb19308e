//===- HopperDialect.cpp - The hopper dialect, its types and verifiers ----===//

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

#include "attn/Dialect/Attn/IR/IntegerRanges.h"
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

RankedTensorType hopper::getPlainType(Type holder) {
  return getTileType(holder).dropEncoding();
}

Holding::Holding(Type type, int64_t consumers) {
  auto softmax = dyn_cast<attn::SoftmaxType>(type);
  RankedTensorType tile = softmax ? softmax.getColumn() : getTileType(type);
  auto held =
      tile ? dyn_cast_or_null<attn::HeldAttr>(tile.getEncoding()) : nullptr;
  hasAllRows = static_cast<bool>(held);
  isByColumns = held && held.getIsByColumns();
  slabRows = kWarpgroupRows * (held ? 1 : consumers);
  int64_t rows = tile ? getRows(tile) : 1;
  cols =
      tile ? llvm::divideCeilSigned(getCols(tile), isByColumns ? consumers : 1)
           : 1;
  rowSlots = rows == 1 ? 1 : 2 * llvm::divideCeilSigned(rows, slabRows);
  colSlots = cols == 1 ? 1 : 2 * llvm::divideCeilSigned(cols, 8);
}

LogicalResult RingType::verify(function_ref<InFlightDiagnostic()> emitError,
                               int64_t depth, RankedTensorType tile) {
  if (depth < 1 || depth > kMaxRingDepth)
    return emitError() << "a ring has 1 to 8 buffers";
  if (tile.getRank() != 2 || !tile.hasStaticShape() || tile.getEncoding() ||
      !tile.getElementType().isIntOrFloat())
    return emitError() << "a ring holds tiles";
  return success();
}

//===----------------------------------------------------------------------===//
// Following values through control flow
//===----------------------------------------------------------------------===//

bool hopper::isQuietBranch(Operation *op) {
  auto isQuiet = [](Operation *inner) {
    return WalkResult(
        success(isa<scf::IfOp, ReadOp, ReadVectorOp, PickOp>(inner) ||
                (inner->getNumRegions() == 0 && isPure(inner))));
  };
  return isa<scf::IfOp>(op) && !op->walk(isQuiet).wasInterrupted() &&
         llvm::none_of(op->getResultTypes(),
                       llvm::IsaPred<SlotType, PendingType>);
}

bool hopper::isGathered(Operation *op) {
  if (isa_and_nonnull<AwaitOp, StoreOp>(op))
    return isGathered(op->getOperand(0).getDefiningOp());
  return isa_and_nonnull<MmaOp>(op) && cast<MmaOp>(op).getGathered();
}

bool hopper::hasGatherer(attn::KernelOp kernel) {
  return kernel
      .walk([](MmaOp dot) { return WalkResult(failure(dot.getGathered())); })
      .wasInterrupted();
}

RingOp hopper::getRingOf(Value slot) {
  RingOp found;
  llvm::SetVector<Value> web;
  web.insert(slot);
  for (size_t i = 0; i < web.size(); ++i) {
    Operation *source = web[i].getDefiningOp();
    if (!isa_and_nonnull<FetchOp, StageOp, ColumnsOp, ConsumeOp>(source)) {
      web.insert_range(attn::getIncomingValues(web[i]));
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

int64_t hopper::getBoxRows(Value view, ValueRange indices) {
  auto range =
      indices[attn::getRangeAxes(indices)[0]].getDefiningOp<attn::RangeOp>();
  int64_t rows = llvm::divideCeilSigned(range.getSize(), 16) * 16;
  auto paging = view.getDefiningOp<attn::PagedOp>();
  if (!paging)
    return rows;
  rows = int64_t{1} << llvm::countr_zero(rows | paging.getPageSize());
  while (rows > 1 && !attn::isMultipleOf(range.getFirst(), rows))
    rows /= 2;
  return rows;
}

StringRef hopper::whyNotTma(Value tensor, ValueRange indices) {
  auto view = cast<attn::ViewType>(tensor.getType());
  SmallVector<unsigned, 2> axes = attn::getRangeAxes(indices);
  if (axes.size() != 2 || axes[1] + 1 != view.getRank())
    return "its columns are not the tensor's last axis";
  if (view.getRank() > 5)
    return "the tensor has more than five axes";
  if (view.getElementBytes() > 4)
    return "its elements have 64 bits";
  int64_t perChunk = 16 / view.getElementBytes();
  if (view.getStaticExtent(axes[1]).value_or(0) % perChunk != 0)
    return "the tensor's rows are not a multiple of 16 bytes";
  auto rows = cast<attn::RangeType>(indices[axes[0]].getType());
  if (rows.getSize() > kMaxBoxSide)
    return "it has more than 256 rows";
  auto cols = indices.back().getDefiningOp<attn::RangeOp>();
  if (!cols || !attn::isMultipleOf(cols.getFirst(), perChunk))
    return "its first column is not known to be a multiple of 16 bytes";
  if (tensor.getDefiningOp<attn::PagedOp>() &&
      (axes[0] + 1 != axes[1] ||
       !indices[axes[0]].getDefiningOp<attn::RangeOp>() ||
       getBoxRows(tensor, indices) < 8))
    return "its rows do not lie in pages 8 at a time; loop over tiles(..., "
           "aligned=True), and make the page size a multiple of 8";
  return {};
}

bool hopper::stopsAtExtent(Value tensor, ValueRange indices, unsigned axis) {
  auto view = cast<attn::ViewType>(tensor.getType());
  auto range = indices[axis].getDefiningOp<attn::RangeOp>();
  if (!range ||
      (tensor.getDefiningOp<attn::PagedOp>() && axis + 2 == view.getRank()))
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
  if (StringRef reason = whyNotTma(view, indices); !reason.empty())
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

RingOp hopper::createRing(OpBuilder &b, Location loc, StringRef label,
                          int64_t depth, Type tile) {
  OpBuilder::InsertionGuard guard(b);
  auto kernel =
      b.getInsertionBlock()->getParent()->getParentOfType<attn::KernelOp>();
  b.setInsertionPoint(
      &*llvm::find_if_not(*kernel.getBody(), llvm::IsaPred<RingOp>));
  return RingOp::create(
      b, loc,
      RingType::get(b.getContext(), depth, cast<RankedTensorType>(tile)), label,
      nullptr);
}

RingOp RingOp::getLanding() {
  return getSource() ? getSource().getDefiningOp<RingOp>() : *this;
}

bool RingOp::isTransposing() {
  return getSource() && attn::isEightBit(getType().getTile());
}

int64_t RingOp::getBufferBytes() {
  RankedTensorType tile = getType().getTile();
  return getVectors() ? 4 * getRows(tile) *
                            llvm::divideCeilSigned(getCols(tile), 32) * 32
                      : SharedLayout(tile).getBytes();
}

LogicalResult RingOp::verify() {
  if (getOverlaid() &&
      (getSource() || getVectors() || getType().getDepth() != 1 ||
       llvm::any_of((*this)->getUsers(),
                    llvm::IsaPred<FetchOp, ProduceOp, StoreOp>)))
    return emitOpError("that is overlaid has one buffer, for staged tiles");
  if (getVectors() &&
      (getSource() || !getType().getTile().getElementType().isInteger(32)))
    return emitOpError("of vectors holds i32, and has no source");
  if (!getSource())
    return success();
  RankedTensorType from = getSource().getType().getTile(),
                   to = getType().getTile();
  bool fits =
      isTransposing()
          ? to == attn::getTransposedType(from) && getRows(from) % 32 == 0
          : to.getShape() == from.getShape() &&
                isa<Float16Type, BFloat16Type>(to.getElementType());
  if (!getLanding() || getLanding().getSource() ||
      !attn::isWidenable(from.getElementType()) || !fits)
    return emitOpError(
        "can only widen 8-bit numbers to 16 bits, or transpose a "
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
  Type element = getTile().getType().getElementType();
  if (ring.getDepth() != 1 ||
      getRows(ring.getTile()) < getRows(getTile().getType()))
    return emitOpError("needs a ring of one buffer with the tile's rows");
  if (getAdds() != element.isF32() || getView().getDefiningOp())
    return emitOpError("writes 16-bit floats or adds f32, and not to pages");
  return verifyCopy(*this, getView(), getIndices(), getTile().getType(), true);
}

template <typename Op>
static LogicalResult verifyStaging(Op op) {
  if (op.getRing().getType().getTile() != getPlainType(op.getTile().getType()))
    return op.emitOpError("needs a ring of its tile");
  return success();
}

LogicalResult StageOp::verify() { return verifyStaging(*this); }
LogicalResult PublishOp::verify() { return verifyStaging(*this); }

template <typename Op>
static LogicalResult verifyColumnWork(Op op) {
  auto ring = op.getRing().template getDefiningOp<RingOp>();
  Builder builder(op.getContext());
  Block *body = op.getBody();
  auto yield =
      body->empty() ? attn::YieldOp() : dyn_cast<attn::YieldOp>(body->back());
  SmallVector<Type> words(getRows(op.getRing().getType().getTile()),
                          builder.getI32Type());
  if (!ring || !ring.getVectors() || !yield ||
      yield.getOperandTypes() != TypeRange(words) ||
      body->getArgumentTypes() != TypeRange(builder.getI64Type()))
    return op.emitOpError("needs a ring of vectors, and a body that takes an "
                          "i64 and yields an i32 for each");
  return success();
}

LogicalResult ColumnsOp::verify() { return verifyColumnWork(*this); }
LogicalResult InscribeOp::verify() { return verifyColumnWork(*this); }

LogicalResult ReadVectorOp::verify() {
  Type held = getSlot().getType().getTile();
  if (getRow() >= static_cast<uint64_t>(getRows(held)) ||
      getRows(getType()) != 1 ||
      (getFirst() ? getCols(getType()) > getCols(held)
                  : getCols(getType()) != getCols(held)))
    return emitOpError("gives one of the slot's rows");
  return success();
}

LogicalResult ReadOp::verify() {
  Type held = getSlot().getType().getTile();
  if (getTranspose())
    held = attn::getTransposedType(held);
  if (held != getPlainType(getType()))
    return emitOpError("must give ") << held;
  return success();
}

LogicalResult PickOp::verify() {
  return attn::verifyPick(*this, getSlot().getType().getTile(),
                          getIndex().getType(), getType());
}

LogicalResult PiecesOp::verify() {
  Block *body = getBody();
  auto yield =
      body->empty() ? attn::YieldOp() : dyn_cast<attn::YieldOp>(body->back());
  if (!canMake(getType()) || getType().getEncoding() || !yield ||
      yield.getOperandTypes() !=
          TypeRange(getType().clone({getRows(getType()), kCols})) ||
      body->getArgumentTypes() != TypeRange(Builder(*this).getI32Type()))
    return emitOpError(
        "needs up to four pieces, and a body that takes an i32 and yields one");
  return success();
}

LogicalResult DiagonalsOp::verify() {
  Block *body = getBody();
  auto yield =
      body->empty() ? attn::YieldOp() : dyn_cast<attn::YieldOp>(body->back());
  if (std::abs(getSlope()) > 1 || !yield ||
      yield.getOperandTypes() != TypeRange(getType().getElementType()) ||
      body->getArgumentTypes() != TypeRange(Builder(*this).getI64Type()))
    return emitOpError("needs a slope from -1 to 1, and a body that takes an "
                       "i64 and yields an element");
  return success();
}

attn::SoftmaxStepOp AwaitOp::getWaitingStep() {
  Operation *next = (*this)->getNextNode();
  while (isa_and_nonnull<ReleaseOp, RenewOp>(next))
    next = next->getNextNode();
  auto step = dyn_cast_or_null<attn::SoftmaxStepOp>(next);
  return step && !step.getMask() && step.getScores() != getTile() ? step
                                                                  : nullptr;
}

RankedTensorType MmaOp::getLeftTile() {
  RankedTensorType tile = getTileType(getLhs().getType());
  return getTransposeLhs()
             ? cast<RankedTensorType>(attn::getTransposedType(tile))
             : tile;
}

LogicalResult MmaOp::verify() {
  RankedTensorType rhs = getRhs().getType().getTile();
  if (attn::isEightBit(rhs)
          ? !getTranspose()
          : !isa<Float16Type, BFloat16Type>(rhs.getElementType()))
    return emitOpError("multiplies f16 or bf16, or 8-bit floats with a "
                       "transposed right operand");
  if (getTransposeLhs() &&
      (attn::isEightBit(rhs) || !isa<SlotType>(getLhs().getType())))
    return emitOpError(
        "transposes its left operand only if that is a slot of 16-bit floats");
  if (getFactor() && !addsAfterwards())
    return emitOpError(
        "takes a factor only for the accumulator of an 8-bit dot");
  if (std::optional<uint64_t> first = getFirstCol()) {
    int64_t cols = getCols(getType().getTile());
    if (getTranspose() || *first % 64 != 0 || *first > attn::kMaxTileSide ||
        static_cast<int64_t>(*first) + cols > getCols(rhs))
      return emitOpError("must take columns that the slot has, from a multiple "
                         "of 64, with no transpose");
    rhs = rhs.clone({getRows(rhs), cols});
  }
  return attn::verifyProduct(
      *this, getLeftTile(), getTranspose() ? attn::getTransposedType(rhs) : rhs,
      getType().getTile());
}
