//===- HopperDialect.cpp - The hopper dialect, its types and verifiers ----===//

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

#include "mlir/IR/DialectImplementation.h"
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

SharedLayout::SharedLayout(Type holder) {
  RankedTensorType tile = getTileType(holder);
  elementBytes = llvm::divideCeilSigned(tile.getElementTypeBitWidth(), 8);
  rows = llvm::divideCeilSigned(getRows(tile), 16) * 16;
  panelCols = kPanelBytes / elementBytes;
  panels = llvm::divideCeilSigned(getCols(tile), panelCols);
}

RankedTensorType hopper::getPlainType(Type holder) {
  return getTileType(holder).dropEncoding();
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
    return isa<scf::IfOp, ReadOp, ReadVectorOp, PickOp>(inner) ||
           (inner->getNumRegions() == 0 && isPure(inner));
  };
  return isa<scf::IfOp>(op) && llvm::all_of(attn::listOps(op), isQuiet) &&
         llvm::none_of(op->getResultTypes(),
                       llvm::IsaPred<SlotType, PendingType>);
}

SmallVector<Block *> hopper::listBlocksWithDots(attn::KernelOp kernel) {
  SmallVector<Block *> blocks;
  kernel.walk([&](Block *block) {
    if (llvm::any_of(*block, llvm::IsaPred<MmaOp, VoteOp>))
      blocks.push_back(block);
  });
  return blocks;
}

bool hopper::hasPartner(attn::KernelOp kernel) {
  return llvm::any_of(attn::listOps(kernel), [](Operation *op) {
    auto role = dyn_cast<RoleOp>(op);
    return role ? role.getKind() == RoleKind::Partner
                : !op->getRawDictionaryAttrs().empty() &&
                      op->getDiscardableAttr(kPartnerAttribute);
  });
}

bool hopper::isPaired(attn::KernelOp kernel) {
  return attn::Schedule::of(kernel).consumers == 1 && hasPartner(kernel);
}

RingOp hopper::getRingOf(Value slot) {
  RingOp found;
  for (Value origin : attn::getOrigins(slot)) {
    Operation *source = origin.getDefiningOp();
    if (!isa_and_nonnull<FetchOp, StageOp, ColumnsOp, ConsumeOp>(source))
      continue;
    auto ring = source->getOperand(0).getDefiningOp<RingOp>();
    if (found && found != ring)
      return {};
    found = ring;
  }
  return found;
}

//===----------------------------------------------------------------------===//
// Verifiers
//===----------------------------------------------------------------------===//

static LogicalResult verifyCopy(Operation *op, Value view, ValueRange indices,
                                Type tile, bool isWrite) {
  if (failed(attn::verifyAccess(op, view, indices, tile, isWrite)))
    return failure();
  if (StringRef reason = isa<FetchOp>(op) ? whyNotCopy(view, indices)
                                          : whyNotTma(view, indices);
      !reason.empty())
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

RingOp hopper::getExchangeRing(OpBuilder &b, Location loc, int64_t words) {
  auto type = RankedTensorType::get({1, words}, b.getI32Type());
  auto kernel =
      b.getInsertionBlock()->getParent()->getParentOfType<attn::KernelOp>();
  for (RingOp ring : kernel.getOps<RingOp>()) {
    if (llvm::none_of(ring->getUsers(), isExchange))
      continue;
    if (getCols(ring.getType().getTile()) < words)
      ring.getResult().setType(RingType::get(b.getContext(), 2, type));
    return ring;
  }
  RingOp ring = createRing(b, loc, "exchange", 2, type);
  ring.setVectors(true);
  return ring;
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
  if (getFragments() &&
      (getRows(getType().getTile()) != kWarpgroupRows ||
       !isa<FloatType>(getType().getTile().getElementType()) ||
       !llvm::all_of((*this)->getUsers(),
                     llvm::IsaPred<StageOp, PublishOp, ConsumeOp>)))
    return emitOpError("of fragments holds 64 staged rows of floats");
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

bool HandOverOp::canTake(Type type) {
  return isHeldWhole(type) &&
         isa<attn::SoftmaxType, FloatType>(getElementTypeOrSelf(type));
}

int64_t HandOverOp::countWords(TypeRange types) {
  int64_t words = 0;
  for (Type type : types) {
    attn::Holding holding(type, 1);
    // A softmax has a reference and a sum for each row.
    int64_t bits =
        isa<attn::SoftmaxType>(type)
            ? 64
            : holding.ownCols * getTileType(type).getElementTypeBitWidth();
    words += holding.ownRows * llvm::divideCeilSigned(bits, 32);
  }
  return words;
}

static LogicalResult verifyHandOver(Operation *op) {
  if (!llvm::all_of(op->getResultTypes(), HandOverOp::canTake))
    return op->emitOpError("takes tiles of floats, or softmaxes, held whole");
  auto ring = op->getOperand(0).getDefiningOp<RingOp>();
  int64_t words = HandOverOp::countWords(op->getResultTypes());
  if (!ring || !ring.getVectors() || ring.getBufferBytes() < 4 * 128 * words)
    return op->emitOpError("needs a ring of vectors with ")
           << words << " x 128 words";
  return success();
}

LogicalResult HandOverOp::verify() { return verifyHandOver(*this); }
LogicalResult TakeOverOp::verify() { return verifyHandOver(*this); }

LogicalResult RelayOp::verify() {
  auto ring = getRing().getDefiningOp<RingOp>();
  if (!ring || !ring.getSource())
    return emitOpError("needs a ring with a source");
  return success();
}

LogicalResult FetchOp::verify() { return verifyFetch(*this); }
LogicalResult ProduceOp::verify() { return verifyFetch(*this); }

LogicalResult CopyRowsOp::verify() {
  SharedLayout layout(getRing().getType());
  if (!attn::getStorage(getView()) || layout.rows > kMaxBoxSide ||
      layout.elementBytes > 4 ||
      layout.elementBytes != getView().getType().getElementBytes())
    return emitOpError("needs a ring of the view's elements");
  Type index = Builder(*this).getI64Type();
  return attn::verifyRegion(
      getRegion(), index,
      SmallVector<Type>(getView().getType().getRank(), index));
}

LogicalResult ToColumnOp::verify() {
  Type source = getSource().getType();
  if (getRows(source) != 1 || getCols(getType()) != 1 ||
      getRows(getType()) != getCols(source))
    return emitOpError("takes a row, and gives a column of its length");
  return success();
}

/// `parts` vectors of `length` words must fit a buffer.
static LogicalResult verifyExchange(Operation *op, bool hasRightShape,
                                    int64_t parts, int64_t length) {
  auto ring = op->getOperand(0).getDefiningOp<RingOp>();
  if (!hasRightShape)
    return op->emitOpError("cannot give this shape from its source's");
  if (!ring || !ring.getVectors() || ring.getType().getDepth() != 2 ||
      ring.getBufferBytes() < 4 * parts * getExchangeStride(length) ||
      !llvm::all_of(ring->getUsers(), isExchange))
    return op->emitOpError("needs a ring of vectors that only exchanges use, "
                           "with two buffers of ")
           << parts * getExchangeStride(length) << " words";
  return success();
}

int64_t hopper::countRowWarps(Operation *op, Type tile) {
  return std::min<int64_t>(llvm::divideCeilSigned(getRows(tile), kWarpRows),
                           4L * attn::Schedule::of(op).consumers);
}

LogicalResult ToRowOp::verify() {
  Type source = getSource().getType();
  return verifyExchange(*this,
                        getCols(source) == 1 &&
                            getPlainType(getType()) ==
                                attn::getTransposedType(getPlainType(source)),
                        1, getRows(source));
}

LogicalResult ReduceDownOp::verify() {
  Type source = getSource().getType();
  return verifyExchange(*this,
                        getRows(source) > 1 && !attn::isMatrix(getType()) &&
                            getRows(getType()) * getCols(getType()) ==
                                getCols(source),
                        countRowWarps(*this, source), getCols(source));
}

LogicalResult ScanDownOp::verify() {
  return verifyExchange(
      *this,
      getSource().getType() == getType() && getRows(getType()) > 1 &&
          getRows(getType()) <=
              kWarpgroupRows * attn::Schedule::of(*this).consumers,
      countRowWarps(*this, getType()), getCols(getType()));
}

LogicalResult MergeSharesOp::verify() {
  return verifyExchange(*this,
                        getSource().getType() == getType() &&
                            getCols(getType()) == 1 &&
                            getRows(getType()) <= kWarpgroupRows,
                        attn::Schedule::of(*this).consumers, kWarpgroupRows);
}

bool hopper::canStoreTransposed(Type tile, const attn::Schedule &schedule) {
  return isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(tile)) &&
         getCols(tile) == kWarpgroupRows &&
         getRows(tile) == kWarpgroupRows * schedule.consumers;
}

LogicalResult StoreOp::verify() {
  RingType ring = getRing().getType();
  Type element = getTile().getType().getElementType();
  // A partner stores 64 rows at a time.
  if (ring.getDepth() != 1 ||
      getRows(ring.getTile()) < ((*this)->hasAttr(kPartnerAttribute)
                                     ? kWarpgroupRows
                                     : getRows(getTile().getType())))
    return emitOpError("needs a ring of one buffer with the tile's rows");
  if (getAdds() != element.isF32() || getView().getDefiningOp() ||
      attn::isEightBit(element) != attn::isInterleaved(getView()))
    return emitOpError("writes 16-bit floats or adds f32, and not to pages");
  Type tile = getTile().getType();
  if (getTransposed() && !canStoreTransposed(tile, attn::Schedule::of(*this)))
    return emitOpError("transposes only 64 columns of 16 bits, with 64 rows "
                       "for each consumer");
  return verifyCopy(*this, getView(), getIndices(),
                    getTransposed() ? attn::getTransposedType(tile) : tile,
                    true);
}

template <typename Op>
static LogicalResult verifyColumnWork(Op op) {
  auto ring = op.getRing().template getDefiningOp<RingOp>();
  if (!ring || !ring.getVectors())
    return op.emitOpError("needs a ring of vectors");
  RankedTensorType words = ring.getType().getTile();
  return attn::verifyRegion(
      op.getRegion(), Builder(op).getI64Type(),
      SmallVector<Type>(getRows(words), words.getElementType()));
}

LogicalResult ColumnsOp::verify() { return verifyColumnWork(*this); }
LogicalResult ProduceColumnsOp::verify() { return verifyColumnWork(*this); }

LogicalResult ReadVectorOp::verify() {
  Type held = getSlot().getType().getTile();
  int64_t length = getType().getNumElements();
  if (getRow() >= static_cast<uint64_t>(getRows(held)) ||
      attn::isMatrix(getType()) || length > getCols(held) ||
      (length != getCols(held) && length != 1 && !getFirst()))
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
  if (!canMake(getType()) || getType().getEncoding())
    return emitOpError("needs up to four pieces");
  return attn::verifyRegion(getRegion(), Builder(*this).getI32Type(),
                            getType().clone({getRows(getType()), kCols}));
}

LogicalResult DiagonalsOp::verify() {
  if (std::abs(getSlope()) > 1)
    return emitOpError("needs a slope from -1 to 1");
  auto isAlike = [&](Value index) {
    auto other = index.getDefiningOp<DiagonalsOp>();
    return other ? other.getScatters() && other.getSlope() == getSlope()
                 : attn::isUniform(index);
  };
  if (getScatters() && !llvm::all_of((*this)->getUses(), [&](OpOperand &use) {
        auto scatter = dyn_cast<attn::ScatterOp>(use.getOwner());
        return scatter && use.getOperandNumber() > 0 && !scatter.getOrdered() &&
               attn::isMatrix(getType()) &&
               llvm::all_of(scatter.getIndices(), isAlike);
      }))
    return emitOpError("scatters, so it must be an index of a scatter whose "
                       "other indices do so too or are the same everywhere");
  return attn::verifyRegion(getRegion(), Builder(*this).getI64Type(),
                            getType().getElementType());
}

attn::SoftmaxStepOp AwaitOp::getWaitingStep() {
  Operation *next = (*this)->getNextNode();
  while (isa_and_nonnull<ReleaseOp, CopyRegistersOp>(next))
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
  if (getEarlier() &&
      (getAcc() || llvm::any_of(getEarlier().getUsers(), [&](Operation *user) {
         return user != *this && !(isa<AwaitOp>(user) && user->use_empty());
       })))
    return emitOpError("must be alone in going on from the earlier dot");
  if (getFactor() && !addsAfterwards())
    return emitOpError(
        "takes a factor only for the accumulator of an 8-bit dot");
  if (std::optional<uint64_t> first = getFirstCol()) {
    int64_t cols =
        getCols(getTranspose() ? getLeftTile() : getType().getTile());
    if ((getTranspose() && (cols % 16 != 0 || attn::isEightBit(rhs))) ||
        *first % 64 != 0 || *first > attn::kMaxTileSide ||
        static_cast<int64_t>(*first) + cols > getCols(rhs))
      return emitOpError(
          "must take columns that the slot has, from a multiple "
          "of 64, and to sum over them 16 floats of 16 bits at a time");
    rhs = rhs.clone({getRows(rhs), cols});
  }
  RankedTensorType lhs = getLeftTile();
  if (std::optional<uint64_t> first = getFirstRow()) {
    if (!isa<SlotType>(getLhs().getType()) ||
        !(*this)->getParentOfType<RoleOp>() || *first % kWarpgroupRows != 0 ||
        *first > attn::kMaxTileSide ||
        static_cast<int64_t>(*first) + kWarpgroupRows > getRows(lhs))
      return emitOpError("must take 64 rows that the slot has, from a multiple "
                         "of 64, in a role");
    lhs = lhs.clone({kWarpgroupRows, getCols(lhs)});
  }
  return attn::verifyProduct(
      *this, lhs, getTranspose() ? attn::getTransposedType(rhs) : rhs,
      getType().getTile());
}
