//===- AttnToHopper.cpp - Loads to rings, and dots to the tensor cores ----===//
//
//   %k = attn.load %view[...]            %k = hopper.fetch %ring, %view[...]
//   %t = attn.transpose %k         =>    %f = hopper.mma %q, %k transpose
//   %s = attn.dot %q, %t                 %s = hopper.await %f
//                                        hopper.release %k
//
//===----------------------------------------------------------------------===//

#include "AttnToHopper.h"
#include "attn/Conversion/Passes.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

namespace mlir::attn {
#define GEN_PASS_DEF_ATTNTOHOPPERPASS
#include "attn/Conversion/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::hopper;

namespace {
/// Converts the ops that may take computed tiles through shared memory.
class Converter {
public:
  explicit Converter(KernelOp kernel)
      : kernel(kernel), schedule(Schedule::of(kernel)),
        b(kernel.getLoc(), kernel) {}
  void run();

private:
  void moveTo(Operation *op) {
    b.setInsertionPoint(op);
    b.setLoc(op->getLoc());
  }
  Value getScratch(StringRef label, Type tile, int64_t owner = 0);
  Value stage(DotOp dot, unsigned operand, Value tile);
  Value getLeftOperand(DotOp dot);
  void convertDot(DotOp dot);
  void convertTranspose(TransposeOp transpose);
  void transposeByHalves(TransposeOp transpose);
  void convertPick(attn::PickOp pick);
  void convertStore(attn::StoreOp store);

  KernelOp kernel;
  Schedule schedule;
  /// Whether shared memory holds one tile at a time, while an op reads it.
  bool hasOneBuffer = schedule.stages == 0;
  ImplicitLocOpBuilder b;

  /// All stores go through one buffer, which is as wide as any of them asks.
  Value staging;
  DenseMap<std::tuple<StringRef, Type, int64_t>, Value> scratchRings;
  /// Computed tiles that a block has written to shared memory.
  DenseMap<std::pair<Value, Block *>, Value> staged;
  /// The tiles whose transpose is a dot's left operand.
  DenseSet<Value> flippedOperands;
};
} // namespace

Value Converter::getScratch(StringRef label, Type tile, int64_t owner) {
  Value &ring = scratchRings[{label, tile, hasOneBuffer ? 0 : owner}];
  if (!ring) {
    ring = createRing(b, b.getLoc(), label, 1, tile);
    ring.getDefiningOp<RingOp>().setOverlaid(hasOneBuffer);
  }
  return ring;
}

/// The slot of `tile` if a dot can sum over its given side there, which is done
/// 32 bytes at a time.
static Value getSummableSlot(Value tile, unsigned side) {
  Value slot = getSlot(tile);
  int64_t step = isEightBit(tile.getType()) ? 32 : 16;
  if (!slot || getSide(tile.getType(), side).size % step == 0)
    return slot;
  auto padsWithZeros = [&](Value origin) {
    auto fetch = origin.getDefiningOp<FetchOp>();
    return fillsView(fetch.getView(), fetch.getIndices(), side);
  };
  return llvm::all_of(getOrigins(slot), padsWithZeros) ? slot : Value();
}

/// Whether each consumer finds 64 rows of a slot of the left operand, or none.
static bool hasWholeGroups(DotOp dot) {
  int64_t rows = getRows(dot.getType()),
          slab = kWarpgroupRows * Schedule::of(dot).consumers;
  return rows % (rows < slab ? kWarpgroupRows : slab) == 0;
}

/// Whether the right operand lies transposed, with its rows in the order in
/// which registers hold a left one's columns.
static bool isInRegisterOrder(DotOp dot) {
  auto transpose = dot.getRhs().getDefiningOp<TransposeOp>();
  Value slot = getSlot(transpose ? transpose.getSource() : dot.getRhs());
  if (!slot)
    return false;
  auto fetch = getOrigins(slot).front().getDefiningOp<FetchOp>();
  return transpose ? isInterleaved(fetch.getView())
                   : getRingOf(slot).isTransposing();
}

/// Widens 8-bit operands that do not lie as the 8-bit tensor cores need them.
static void widenOperands(ImplicitLocOpBuilder &b, DotOp dot) {
  if (!isEightBit(dot.getLhs().getType()) || isInRegisterOrder(dot))
    return;
  auto transpose = dot.getRhs().getDefiningOp<TransposeOp>();
  if (transpose && getSummableSlot(transpose.getSource(), 1) &&
      getSummableSlot(dot.getLhs(), 1) && hasWholeGroups(dot))
    return;
  emitRemark(dot.getLoc(), Cost::Multiple)
      << "this dot runs in f16: the 8-bit tensor cores take a loaded tile "
         "times a loaded tile's transpose, or any tile times a loaded one with "
         "a multiple of 32 rows and no other use";
  auto widen = [&](Value tile) -> Value {
    return arith::ExtFOp::create(b, withElement(tile.getType(), b.getF16Type()),
                                 tile);
  };
  dot.getLhsMutable().assign(widen(dot.getLhs()));
  dot.getRhsMutable().assign(
      transpose ? TransposeOp::create(b, widen(transpose.getSource()))
                : widen(dot.getRhs()));
}

/// Whether a loop or a branch between `from` and `dot` fills `ring`. A slot
/// that was held across it would be released out of order.
static bool isFilledBetween(Value ring, Operation *from, DotOp dot) {
  return llvm::any_of(ring.getUsers(), [&](Operation *other) {
    Operation *place = dot->getBlock()->findAncestorOpInBlock(*other);
    return place && place != other && from->isBeforeInBlock(place);
  });
}

/// Whether an iteration of the parallel loop computes `tile` once, outside a
/// loop around `dot`.
static bool isInvariant(Value tile, DotOp dot) {
  auto loop = dot->getParentOfType<scf::ForOp>();
  return loop && !isDefinedIn(tile, loop) && !Schedule::of(dot).rotate &&
         !isa<KernelOp>(tile.getParentBlock()->getParentOp());
}

/// One ring serves all the copies of a dot.
Value Converter::stage(DotOp dot, unsigned operand, Value tile) {
  // What a loop does not change is written once, to a ring of its own.
  if (tile.getDefiningOp() && !hasOneBuffer && isInvariant(tile, dot)) {
    Value &kept = staged[{tile, nullptr}];
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointAfterValue(tile);
    if (!kept)
      kept = StageOp::create(
          b, createRing(b, b.getLoc(), "operand", 1, tile.getType()), tile);
    return kept;
  }
  Value &slot = staged[{tile, dot->getBlock()}];
  if (slot && !hasOneBuffer &&
      !isFilledBetween(getRingOf(slot), slot.getDefiningOp(), dot))
    return slot;
  // A left operand of a deferred product is there long before it is needed.
  if (!schedule.gatherer || operand != 0)
    emitRemark(dot.getLoc(), Cost::Slight)
        << "an operand of this dot goes from registers through shared memory, "
           "where the consumers wait for each other's rows";
  Value ring =
      getScratch("operand", tile.getType(), 2 * *dot.getStream() + operand);
  // The sooner a consumer writes its part, the less the others wait for it.
  OpBuilder::InsertionGuard guard(b);
  auto follow = [&](Operation *op) {
    if (!hasOneBuffer && op->getBlock() == dot->getBlock() &&
        !isFilledBetween(ring, op, dot))
      b.setInsertionPointAfter(op);
  };
  Operation *source = tile.getDefiningOp();
  if (source && source->hasTrait<OpTrait::Elementwise>())
    follow(source);
  // One from an earlier step is written under the dot that reads its registers.
  for (Operation *user : tile.getUsers())
    if (isa<MmaOp>(user) && !isa_and_nonnull<arith::TruncFOp>(source))
      follow(user);
  // But a partner waits for it, and dots would starve the writes.
  if (schedule.gatherer && isa<BlockArgument>(tile) &&
      tile.getParentBlock() == dot->getBlock() && !hasOneBuffer &&
      !isFilledBetween(ring, &dot->getBlock()->front(), dot))
    b.setInsertionPointToStart(dot->getBlock());
  return slot = StageOp::create(b, ring, tile);
}

/// Whether each consumer had better compute a share of the left operand's
/// columns, though they must then exchange those.
static bool isWorthSharing(DotOp dot, int64_t consumers) {
  Value tile = dot.getLhs();
  auto cast = tile.getDefiningOp<arith::TruncFOp>();
  if (!cast || cast->getBlock() != dot->getBlock() || consumers == 1 ||
      isEightBit(tile.getType()) || getRows(tile.getType()) != kWarpgroupRows ||
      getCols(tile.getType()) % (64 * consumers) != 0)
    return false;
  return llvm::none_of(
      getSources(tile, llvm::IsaPred<BlockArgument>), [](Value source) {
        return isa_and_nonnull<SoftmaxStepOp, SliceOp, ConcatOp, PermuteOp>(
            source.getDefiningOp());
      });
}

/// A slot if the tensor cores can read it as it lies, or the tile. Only a slot
/// can be read transposed.
Value Converter::getLeftOperand(DotOp dot) {
  Value tile = dot.getLhs();
  if (isInRegisterOrder(dot) || !hasWholeGroups(dot) || hasOneBuffer)
    return tile;
  auto transpose = tile.getDefiningOp<TransposeOp>();
  bool isFlipped = transpose && !isEightBit(tile.getType());
  if (isFlipped)
    tile = transpose.getSource();
  if (Value slot = getSummableSlot(tile, isFlipped ? 0 : 1))
    return slot;
  // Where consumers share the rows, a tile that is staged for another dot need
  // not stay in the registers of each.
  bool isStagedAnyway = schedule.consumers > 1 && !schedule.rotate &&
                        getRows(tile.getType()) == kWarpgroupRows &&
                        flippedOperands.contains(tile);
  return isFlipped || isStagedAnyway || isWorthSharing(dot, schedule.consumers)
             ? stage(dot, 0, tile)
             : tile;
}

void Converter::convertDot(DotOp dot) {
  moveTo(dot);
  widenOperands(b, dot);
  Value lhs = getLeftOperand(dot);
  auto transpose = dot.getRhs().getDefiningOp<TransposeOp>();
  Value tile = transpose ? transpose.getSource() : dot.getRhs();
  Value rhs = getSummableSlot(tile, transpose ? 1 : 0);
  bool isRelayed = rhs && getRingOf(rhs).isTransposing();
  auto slice = tile.getDefiningOp<SliceOp>();
  IntegerAttr firstCol;
  if (slice && slice.getOffset() % 64 == 0 &&
      (!transpose ||
       (getCols(slice.getType()) % 16 == 0 && !isEightBit(slice.getType()))) &&
      (rhs = transpose ? getSlot(slice.getSource())
                       : getSummableSlot(slice.getSource(), 0)))
    firstCol = slice.getOffsetAttr();
  if (!rhs)
    rhs = stage(dot, 1, tile);

  Value acc = dot.getAcc() && getConstantNumber(dot.getAcc()) != 0
                  ? dot.getAcc()
                  : Value();
  Value pending = MmaOp::create(
      b, PendingType::get(b.getContext(), dot.getType()), lhs, rhs, acc,
      nullptr, nullptr,
      lhs != dot.getLhs() && dot.getLhs().getDefiningOp<TransposeOp>(),
      transpose || isRelayed, firstCol, dot.getFastAccumulation(), nullptr);
  dot.replaceAllUsesWith(AwaitOp::create(b, pending).getResult());
  dot.erase();
  if (slice && transpose && transpose->use_empty())
    transpose.erase();
  if (slice && slice->use_empty())
    slice.erase();
}

/// For 64-bit integers that shared memory cannot hold at once.
void Converter::transposeByHalves(TransposeOp transpose) {
  ScalarBuilder own(transpose.getLoc(), transpose);
  Value tile = transpose.getSource();
  Value both = own.splat(transpose.getType(), 0);
  for (double shift : {0, 32}) {
    auto half = TransposeOp::create(
        own,
        own.emit<arith::TruncIOp>(
            withElement(tile.getType(), own.getI32Type()),
            own.emit<arith::ShRSIOp>(tile, own.splat(tile.getType(), shift))));
    both = own.emit<arith::OrIOp>(
        both, own.emit<arith::ShLIOp>(
                  own.emit<arith::ExtUIOp>(transpose.getType(), half),
                  own.splat(transpose.getType(), shift)));
    convertTranspose(half);
  }
  transpose.replaceAllUsesWith(both);
  transpose.erase();
}

void Converter::convertTranspose(TransposeOp transpose) {
  if (transpose->use_empty())
    return transpose.erase();
  moveTo(transpose);
  Value tile = transpose.getSource(), slot = getSlot(tile);
  if (getElementTypeOrSelf(tile).isInteger(64) &&
      countBytes(tile.getType()) > getChip(kernel).getSharedBytes() * 7 / 8)
    return transposeByHalves(transpose);
  if (!slot) {
    emitRemark(transpose.getLoc(), Cost::Fraction)
        << "transposing " << nameValue(tile)
        << " takes it through shared memory, and all warps wait for it; "
           "compute it transposed, or transpose the loaded tiles that it "
           "comes from";
    slot = StageOp::create(b, getScratch("transpose", tile.getType()), tile);
  }
  IRRewriter(transpose).replaceOpWithNewOp<ReadOp>(
      transpose, transpose.getType(), slot, true);
}

/// A tile that a loop picks from is staged once, in a ring of its own.
void Converter::convertPick(attn::PickOp pick) {
  moveTo(pick);
  Value tile = pick.getSource(), slot = getSlot(tile);
  if (!slot && (hasOneBuffer || tile.getParentBlock() == pick->getBlock())) {
    slot = StageOp::create(b, getScratch("choices", tile.getType()), tile);
  } else if (!slot) {
    Value &kept = staged[{tile, nullptr}];
    b.setInsertionPointAfterValue(tile);
    if (!kept)
      kept = StageOp::create(
          b, createRing(b, b.getLoc(), "choices", 1, tile.getType()), tile);
    slot = kept;
  }
  IRRewriter(pick).replaceOpWithNewOp<hopper::PickOp>(pick, pick.getType(),
                                                      slot, pick.getIndex());
}

/// Threads store a tile of f32 from their registers, which they can do in
/// either direction. One of 16 bits may turn on its way into shared memory.
static void storeTransposed(attn::StoreOp store) {
  auto transpose = store.getValue().getDefiningOp<TransposeOp>();
  if (!transpose || !isMatrix(transpose.getType()) || store.getAdds() ||
      store.getSteps() || getSlot(transpose.getSource()))
    return;
  Schedule schedule = Schedule::of(store);
  if (!transpose.getType().getElementType().isF32() && getChip(store).hasTma &&
      !(canStoreTransposed(transpose.getSource().getType(), schedule) &&
        schedule.storeCols && whyNotStore(store).empty()))
    return;
  store.getValueMutable().assign(transpose.getSource());
  store.setTransposed(true);
}

static void convertAny(AnyOp any) {
  IRRewriter b(any);
  RingOp ring = createRing(b, any.getLoc(), "votes", 2,
                           RankedTensorType::get({1, 32}, b.getI32Type()));
  ring.setVectors(true);
  b.replaceOpWithNewOp<VoteOp>(any, ring, any.getMask());
}

void Converter::convertStore(attn::StoreOp store) {
  // Blocks have been skipped by now, and the rest may hold anything.
  if (auto select = store.getValue().getDefiningOp<arith::SelectOp>();
      select && store.getSparse() &&
      std::isnan(getConstantNumber(select.getFalseValue()).value_or(0)))
    store.getValueMutable().assign(select.getTrueValue());
  Type type = getStoredType(store), element = getElementTypeOrSelf(type);
  // Fewer rows than a warp has are stored sooner from registers.
  if (!isMatrix(type) || getRows(type) < kWarpRows || !schedule.storeCols ||
      !getChip(store).hasTma || schedule.sideBySide ||
      store.getView().getDefiningOp() || isKeptInOrder(store.getView()) ||
      !(store.getAdds() || isa<Float16Type, BFloat16Type>(element) ||
        isInterleaved(store.getView())))
    return;
  int64_t panelCols = SharedLayout(type).panelCols;
  if (StringRef reason = whyNotStore(store); !reason.empty()) {
    emitRemark(store.getLoc(), Cost::Fraction)
        << "this tile is stored without TMA, because " << reason;
    return;
  }

  // The consumers will share the columns of a short tile.
  bool isShort = getRows(type) == kWarpgroupRows;
  int64_t cols =
      llvm::divideCeilSigned(getCols(type), isShort ? schedule.consumers : 1);
  // A sum that is added once in a tile does not widen the buffer.
  int64_t unit = store.getAdds() && !store->getParentOfType<scf::ForOp>() &&
                         store->getParentOfType<scf::IfOp>() &&
                         !schedule.gatherer
                     ? kPanelBytes / 2
                     : panelCols;
  int64_t panels = std::min<int64_t>(llvm::divideCeilSigned(cols, panelCols),
                                     schedule.storeCols / unit);
  auto buffer = RankedTensorType::get(
      {schedule.getRows(), panels * kPanelBytes / 2}, b.getF16Type());
  if (!staging)
    staging = createRing(b, b.getLoc(), "output", 1, buffer);
  if (getCols(buffer) > getCols(getTileType(staging.getType())))
    staging.setType(RingType::get(b.getContext(), 1, buffer));
  hopper::StoreOp::create(b, store.getValue(), staging, store.getView(),
                          store.getIndices(), store.getAdds(),
                          store.getSparse(), store.getTransposed());
  store.erase();
}

static void release(Value slot) {
  Block *block = slot.getParentBlock();
  Operation *last = slot.getDefiningOp();
  for (OpOperand &use : slot.getUses()) {
    if (!getReceivingValues(use).empty())
      return;
    Operation *user = use.getOwner();
    user = block->findAncestorOpInBlock(isa<MmaOp>(user) ? **user->user_begin()
                                                         : *user);
    if (!last || last->isBeforeInBlock(user))
      last = user;
  }
  OpBuilder b(block, last ? std::next(last->getIterator()) : block->begin());
  ReleaseOp::create(b, slot.getLoc(), slot);
}

/// A ring frees its buffers in the order in which it filled them.
static void releaseInOrder(Block *block) {
  DenseMap<Value, Operation *> latest;
  for (StageOp stage : block->getOps<StageOp>()) {
    auto own = llvm::find_if(stage->getUsers(), llvm::IsaPred<ReleaseOp>);
    if (own == stage->user_end())
      continue;
    if (Operation *before = std::exchange(latest[stage.getRing()], *own);
        before && own->isBeforeInBlock(before))
      own->moveAfter(before);
  }
}

void Converter::run() {
  convertLoads(kernel);
  for (DotOp dot : listOps<DotOp>(kernel))
    if (auto transpose = dot.getLhs().getDefiningOp<TransposeOp>();
        transpose && !isEightBit(transpose.getType()))
      flippedOperands.insert(transpose.getSource());
  kernel.walk([&](DotOp dot) { convertDot(dot); });
  if (!hasOneBuffer)
    convertWorkDownColumns(kernel);
  kernel.walk(storeTransposed);
  kernel.walk([&](TransposeOp transpose) { convertTranspose(transpose); });
  kernel.walk([&](attn::PickOp pick) { convertPick(pick); });
  kernel.walk(convertAny);
  kernel.walk([&](Operation *op) {
    moveTo(op);
    if (isa<RecallOp>(op) || (isWrite(op) && op->hasAttr("ordered")))
      DrainOp::create(b);
    if (auto store = dyn_cast<attn::StoreOp>(op))
      convertStore(store);
  });
  for (DrainOp drain : listOps<DrainOp>(kernel))
    drain.setWithoutTma(!containsOp<hopper::StoreOp>(kernel));
  for (Operation *op : listOps(kernel))
    if (isa<scf::ForOp, scf::WhileOp>(op) && !schedule.rotate &&
        llvm::count_if(op->getResultTypes(), isMatrix) > 1)
      holdLessAcross(op);
  llvm::for_each(listOps<ReadOp>(kernel), readWhereNeeded);
  SmallVector<Value> values = listValues(kernel);
  for (Value value : llvm::reverse(values))
    if (isa<SlotType>(value.getType()))
      release(value);
  kernel.walk(releaseInOrder);
}

/// Threads would find an interleaved tensor's elements in the wrong places.
static LogicalResult verifyInterleaved(KernelOp kernel) {
  for (Value view : kernel.getBody()->getArguments()) {
    if (!isInterleaved(view))
      continue;
    for (Operation *user : view.getUsers()) {
      auto fetch = dyn_cast<FetchOp>(user);
      auto isRead = [&](ReadOp read) {
        return getRingOf(read.getSlot()) == getRingOf(fetch.getSlot());
      };
      if (fetch ? llvm::any_of(listOps<ReadOp>(kernel), isRead)
                : !isa<hopper::StoreOp>(user))
        return user->emitError(
            "only TMA and dots can use an interleaved tensor");
    }
  }
  return success();
}

static LogicalResult verifyConvertible(Operation *op) {
  auto dot = dyn_cast<DotOp>(op);
  if (dot && dot.getLhs().getType().getElementType().isF32())
    return op->emitOpError("must be split first, by attn-split-f32-dots");
  auto load = dyn_cast<LoadOp>(op);
  if ((dot && !dot.getStream()) ||
      (load && isMatrix(load.getType()) && !load.getStream()))
    return op->emitOpError("must be numbered first, by attn-number-streams");
  if (isa<HopperDialect>(op->getDialect()))
    return op->emitOpError("cannot be in a kernel at stage 'sized'");
  if (isa<ParallelOp, SweepOp>(op))
    return op->emitOpError("must be expanded first, by attn-make-persistent "
                           "and attn-split-masked");
  return success();
}

namespace {
struct AttnToHopper : attn::impl::AttnToHopperPassBase<AttnToHopper> {
  void runOnKernel(KernelOp kernel) override {
    for (Operation *op : listOps(kernel))
      if (failed(verifyConvertible(op)))
        return signalPassFailure();
    Converter(kernel).run();
    if (failed(verifyInterleaved(kernel)))
      signalPassFailure();
  }
};
} // namespace
