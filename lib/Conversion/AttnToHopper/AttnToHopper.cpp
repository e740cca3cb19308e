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
#include "attn/Dialect/Attn/Analysis/Masks.h"
#include "attn/Dialect/Attn/IR/Schedule.h"

#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::attn {
#define GEN_PASS_DEF_ATTNTOHOPPERPASS
#include "attn/Conversion/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::hopper;

static bool isRightOperand(Value tile) {
  return llvm::any_of(tile.getUses(), [](OpOperand &use) {
    return isa<TransposeOp, SliceOp>(use.getOwner())
               ? isRightOperand(use.getOwner()->getResult(0))
               : isa<DotOp>(use.getOwner()) && use.getOperandNumber() == 1;
  });
}

namespace {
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
  Value getStaging(int64_t panels);
  Value stage(DotOp dot, unsigned operand, Value tile);
  bool isWorthSharing(DotOp dot) const;
  Value getLeftOperand(DotOp dot);
  void convertLoads();
  Value fetch(LoadOp load, bool isInLoop);
  void carrySlot(LoadOp load);
  Value getSlot(Value tile, unsigned summedSide);
  /// Whether each consumer finds 64 rows of a slot of this tile, or none.
  bool hasWholeGroups(Value tile) const {
    int64_t rows = getRows(tile.getType()),
            slab = kWarpgroupRows * schedule.consumers;
    return rows % (rows < slab ? kWarpgroupRows : slab) == 0;
  }
  bool isInRegisterOrder(DotOp dot);
  bool fitsEightBitCores(DotOp dot);
  void widenOperands(DotOp dot);
  void convertDot(DotOp dot);
  void convertTranspose(TransposeOp transpose);
  void convertPick(attn::PickOp pick);
  void convertStore(attn::StoreOp store);
  void readWhereNeeded(Value tile, Value slot);
  void release(Value slot);

  KernelOp kernel;
  Schedule schedule;
  /// Whether shared memory holds one tile at a time, while an op reads it.
  bool hasOneBuffer = schedule.stages == 0;
  ImplicitLocOpBuilder b;
  Value staging;

  DenseMap<unsigned, Value> streamRings;
  DenseMap<std::tuple<StringRef, Type, int64_t>, Value> scratchRings;
  /// Computed tiles that a block has written to shared memory.
  DenseMap<std::pair<Value, Block *>, Value> staged;
  /// The slot that holds a tile, and a load that it may come from.
  llvm::MapVector<Value, std::pair<Value, LoadOp>> slots;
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

/// All stores go through one buffer, which is as wide as any of them asks.
Value Converter::getStaging(int64_t panels) {
  auto type = RankedTensorType::get(
      {schedule.getRows(), panels * kPanelBytes / 2}, b.getF16Type());
  if (!staging)
    staging = createRing(b, b.getLoc(), "output", 1, type);
  if (getCols(type) > getCols(getTileType(staging.getType())))
    staging.setType(RingType::get(b.getContext(), 1, type));
  return staging;
}

Value Converter::fetch(LoadOp load, bool isInLoop) {
  moveTo(load);
  Value ring =
      load.getStream() ? streamRings.lookup(*load.getStream()) : Value();
  Type held = needsTransposing(load) ? getTransposedType(load.getType())
                                     : load.getType();
  auto goesAlike = [&](Operation *user) {
    auto other = cast<FetchOp>(user);
    return isCopiedByRows(other.getView(), other.getIndices()) ==
           isCopiedByRows(load.getView(), load.getIndices());
  };
  if (!ring || getTileType(ring.getType()) != held ||
      !llvm::all_of(ring.getUsers(), goesAlike)) {
    StringRef name = kernel.getArgumentName(load.getView());
    int depth = isInLoop ? schedule.stages : std::max(schedule.tileStages, 1);
    Type landed = isa<FloatType>(getElementTypeOrSelf(load.getType()))
                      ? withElement(load.getType(),
                                    load.getView().getType().getElementType())
                      : load.getType();
    // Transposing frees the first ring at once, so the second is the deep one.
    // Widened tiles take twice the room, so theirs only bridges consumers, or
    // blocks, that are out of step.
    bool transposes = needsTransposing(load);
    ring = createRing(b, b.getLoc(), name,
                      transposes ? std::clamp(depth - 1, 1, 2) : depth, landed);
    ring.getDefiningOp<RingOp>().setReadOnce(load.getReadOnce());
    if (!transposes)
      depth =
          std::min(depth, schedule.rotate || schedule.getRows() > 64 ? 2 : 1);
    if (transposes || landed != held) {
      RingOp relayed = createRing(b, b.getLoc(), name, depth, held);
      relayed.getSourceMutable().assign(ring);
      ring = relayed;
    }
  }
  if (load.getStream())
    streamRings[*load.getStream()] = ring;
  return FetchOp::create(b, ring, load.getView(), load.getIndices(),
                         needsClip(load) ? b.getUnitAttr() : nullptr);
}

/// Where loops carry nothing but the copies of one load, makes them carry its
/// slot.
void Converter::carrySlot(LoadOp load) {
  llvm::SetVector<Value> web;
  web.insert(load);
  unsigned sources = 0;
  for (size_t i = 0; i < web.size(); ++i) {
    SmallVector<Value> incoming = getIncomingValues(web[i]);
    auto source = web[i].getDefiningOp<LoadOp>();
    if (incoming.empty() &&
        (!source || !slots.contains(source) || !source.getStream() ||
         getRingOf(slots[source].first) != getRingOf(slots[load].first)))
      return;
    sources += incoming.empty();
    web.insert_range(incoming);
    for (OpOperand &use : web[i].getUses())
      web.insert_range(getReceivingValues(use));
  }
  if (sources < 2)
    return;
  for (Value value : web) {
    if (auto found = slots.find(value); found != slots.end()) {
      value.replaceUsesWithIf(found->second.first, [](OpOperand &use) {
        return !getReceivingValues(use).empty();
      });
      continue;
    }
    // A stand-in keeps the tile's type for the users that are not converted
    // yet.
    b.setInsertionPointAfterValue(value);
    auto standIn = UnrealizedConversionCastOp::create(b, load.getLoc(),
                                                      load.getType(), value);
    value.replaceUsesWithIf(standIn.getResult(0), [&](OpOperand &use) {
      return use.getOwner() != standIn && getReceivingValues(use).empty();
    });
    value.setType(slots[load].first.getType());
    slots[standIn.getResult(0)] = {value, load};
  }
}

/// Gives each user its own transpose or slice, which it can then take in.
static void copyForUsers(Operation *op) {
  for (OpOperand &use : llvm::make_early_inc_range(op->getUses()))
    if (use.getOwner()->getBlock() != op->getBlock() &&
        isa<DotOp>(use.getOwner()))
      use.set(OpBuilder(use.getOwner()).clone(*op)->getResult(0));
  if (op->use_empty())
    op->erase();
}

/// Shared memory holds integers in their own width.
static void loadInOwnWidth(LoadOp load) {
  Type wide = load.getType(),
       stored = load.getView().getType().getElementType();
  if (!isMatrix(wide) || !getElementTypeOrSelf(wide).isInteger(64) ||
      !whyNotFetch(load).empty())
    return;
  ImplicitLocOpBuilder b(load.getLoc(), load->getNextNode());
  load.getResult().setType(
      withElement(wide, b.getIntegerType(stored.getIntOrFloatBitWidth())));
  Operation *extended =
      stored.isUnsignedInteger()
          ? arith::ExtUIOp::create(b, wide, load).getOperation()
          : arith::ExtSIOp::create(b, wide, load);
  load.getResult().replaceAllUsesExcept(extended->getResult(0), extended);
}

/// A loader that waited for a vote would hide no latency, so it fetches anyway.
static void fetchBeforeVote(scf::IfOp branch) {
  for (Region &region : branch->getRegions())
    for (Operation &op : llvm::make_early_inc_range(region.getOps()))
      if ((isa<RangeOp>(op) ||
           (isa<LoadOp>(op)
                ? isMatrix(op.getResult(0).getType())
                : isScalarWork(&op) && !isa<AnyOp, scf::YieldOp>(op))) &&
          llvm::none_of(op.getOperands(), [&](Value operand) {
            return isDefinedIn(operand, branch);
          }))
        op.moveBefore(branch);
}

void Converter::convertLoads() {
  kernel.walk([](scf::IfOp branch) {
    if (isVoted(branch))
      fetchBeforeVote(branch);
  });
  kernel.walk(loadInOwnWidth);
  kernel.walk([](Operation *op) {
    if (isa<TransposeOp, SliceOp>(op) &&
        op->getOperand(0).getDefiningOp<LoadOp>())
      copyForUsers(op);
  });
  SmallVector<LoadOp> loads;
  DenseSet<unsigned> streamsInLoops;
  kernel.walk([&](LoadOp load) {
    // The first value of a state is not worth a buffer of its own.
    auto startsLoop = [](OpOperand &use) {
      return isa<scf::ForOp, scf::WhileOp>(use.getOwner());
    };
    if (!isMatrix(load.getType()) ||
        (getElementTypeOrSelf(load.getType()).isF32() &&
         !load->getParentOfType<scf::ForOp>() && schedule.rotate == 0 &&
         llvm::all_of(load->getUses(), startsLoop)))
      return;
    if (StringRef reason = whyNotFetch(load); !reason.empty()) {
      emitRemark(load.getLoc(), Cost::Multiple)
          << "this tile is loaded slowly, without TMA, because " << reason;
      return;
    }
    loads.push_back(load);
    if (load.getStream() && load->getParentOfType<scf::ForOp>())
      streamsInLoops.insert(*load.getStream());
  });
  for (LoadOp load : loads) {
    bool isInLoop = load.getStream()
                        ? streamsInLoops.contains(*load.getStream())
                        : !!load->getParentOfType<scf::ForOp>();
    if (!hasOneBuffer && (schedule.tileStages > 0 || isRightOperand(load)))
      slots[load] = {fetch(load, isInLoop), load};
    else
      emitRemark(load.getLoc(), Cost::Fraction)
          << "this tile is loaded slowly, without TMA, because the schedule "
             "has no "
             "buffer for it; smaller tiles would leave room for one";
  }
  for (LoadOp load : loads)
    if (slots.contains(load))
      carrySlot(load);
}

/// The slot of `tile` if a dot can sum over its given side there, which is done
/// 32 bytes at a time.
Value Converter::getSlot(Value tile, unsigned summedSide) {
  auto [slot, load] = slots.lookup(tile);
  bool isPadded = cast<ShapedType>(tile.getType()).getDimSize(summedSide) %
                      (isEightBit(tile.getType()) ? 32 : 16) !=
                  0;
  return slot && (!isPadded ||
                  fillsView(load.getView(), load.getIndices(), summedSide))
             ? slot
             : Value();
}

/// Whether the right operand lies transposed, with its rows in the order in
/// which registers hold a left one's columns.
bool Converter::isInRegisterOrder(DotOp dot) {
  auto transpose = dot.getRhs().getDefiningOp<TransposeOp>();
  auto [slot, load] =
      slots.lookup(transpose ? transpose.getSource() : dot.getRhs());
  return slot && (transpose ? isInterleaved(load.getView())
                            : getRingOf(slot).isTransposing());
}

bool Converter::fitsEightBitCores(DotOp dot) {
  if (isInRegisterOrder(dot))
    return true;
  if (auto transpose = dot.getRhs().getDefiningOp<TransposeOp>())
    return getSlot(transpose.getSource(), 1) && getSlot(dot.getLhs(), 1) &&
           hasWholeGroups(dot.getLhs());
  return false;
}

void Converter::widenOperands(DotOp dot) {
  emitRemark(dot.getLoc(), Cost::Multiple)
      << "this dot runs in f16: the 8-bit tensor cores take a loaded tile "
         "times a loaded tile's transpose, or any tile times a loaded one with "
         "a multiple of 32 rows and no other use";
  auto widen = [&](Value tile) -> Value {
    return arith::ExtFOp::create(
        b, cast<ShapedType>(tile.getType()).clone(b.getF16Type()), tile);
  };
  auto transpose = dot.getRhs().getDefiningOp<TransposeOp>();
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

/// One ring serves all the copies of a dot.
Value Converter::stage(DotOp dot, unsigned operand, Value tile) {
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
  return slot = StageOp::create(b, ring, tile);
}

/// Whether each consumer had better compute a share of the left operand's
/// columns, though they must then exchange those.
bool Converter::isWorthSharing(DotOp dot) const {
  Value tile = dot.getLhs();
  auto cast = tile.getDefiningOp<arith::TruncFOp>();
  if (!cast || cast->getBlock() != dot->getBlock() || schedule.consumers == 1 ||
      isEightBit(tile.getType()) || getRows(tile.getType()) != kWarpgroupRows ||
      getCols(tile.getType()) % (64L * schedule.consumers) != 0)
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
  if (!hasWholeGroups(tile) || hasOneBuffer)
    return tile;
  auto transpose = tile.getDefiningOp<TransposeOp>();
  if (!transpose || isEightBit(tile.getType()))
    return getSlot(tile, 1)      ? getSlot(tile, 1)
           : isWorthSharing(dot) ? stage(dot, 0, tile)
                                 : tile;
  Value slot = getSlot(transpose.getSource(), 0);
  return slot ? slot : stage(dot, 0, transpose.getSource());
}

void Converter::convertDot(DotOp dot) {
  moveTo(dot);
  if (isEightBit(dot.getLhs().getType()) && !fitsEightBitCores(dot))
    widenOperands(dot);
  Value lhs = isInRegisterOrder(dot) ? dot.getLhs() : getLeftOperand(dot);
  auto transpose = dot.getRhs().getDefiningOp<TransposeOp>();
  Value tile = transpose ? transpose.getSource() : dot.getRhs();
  Value rhs = getSlot(tile, transpose ? 1 : 0);
  bool isRelayed = rhs && getRingOf(rhs).isTransposing();
  auto slice = dot.getRhs().getDefiningOp<SliceOp>();
  IntegerAttr firstCol;
  if (slice && slice.getOffset() % 64 == 0 &&
      (rhs = getSlot(slice.getSource(), 0)))
    firstCol = slice.getOffsetAttr();
  if (!rhs)
    rhs = stage(dot, 1, tile);

  Value acc = dot.getAcc() && getConstantNumber(dot.getAcc()) != 0
                  ? dot.getAcc()
                  : Value();
  Value pending = MmaOp::create(
      b, PendingType::get(b.getContext(), dot.getType()), lhs, rhs, acc,
      nullptr, lhs != dot.getLhs() && dot.getLhs().getDefiningOp<TransposeOp>(),
      transpose || isRelayed, firstCol, dot.getFastAccumulation());
  dot.replaceAllUsesWith(AwaitOp::create(b, pending).getResult());
  dot.erase();
  if (slice && slice->use_empty())
    slice.erase();
}

void Converter::convertTranspose(TransposeOp transpose) {
  if (!transpose->use_empty()) {
    moveTo(transpose);
    Value tile = transpose.getSource();
    Value slot = slots.lookup(tile).first;
    if (!slot) {
      emitRemark(transpose.getLoc(), Cost::Fraction)
          << "transposing " << nameValue(tile)
          << " takes it through shared memory, and all warps wait for it; "
             "compute it transposed, or transpose the loaded tiles that it "
             "comes from";
      slot = StageOp::create(b, getScratch("transpose", tile.getType()), tile);
    }
    transpose.replaceAllUsesWith(
        ReadOp::create(b, transpose.getType(), slot, true).getResult());
  }
  transpose.erase();
}

/// A tile that a loop picks from is staged once, in a ring of its own.
void Converter::convertPick(attn::PickOp pick) {
  moveTo(pick);
  Value tile = pick.getSource(), slot = slots.lookup(tile).first;
  if (!slot && (hasOneBuffer || tile.getParentBlock() == pick->getBlock())) {
    slot = StageOp::create(b, getScratch("choices", tile.getType()), tile);
  } else if (!slot) {
    Value &kept = staged[{tile, nullptr}];
    b.setInsertionPointAfterValue(tile);
    slot = kept =
        kept ? kept
             : StageOp::create(
                   b, createRing(b, b.getLoc(), "choices", 1, tile.getType()),
                   tile);
    moveTo(pick);
  }
  pick.replaceAllUsesWith(
      hopper::PickOp::create(b, pick.getType(), slot, pick.getIndex())
          .getResult());
  pick.erase();
}

void Converter::convertStore(attn::StoreOp store) {
  Type type = store.getValue().getType();
  ValueRange indices = store.getIndices();
  Type element = getElementTypeOrSelf(type);
  // Fewer rows than a warp has are stored sooner from registers.
  if (!isMatrix(type) || getRows(type) < kWarpRows || !schedule.storeCols ||
      schedule.sideBySide || store.getView().getDefiningOp() ||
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
  int64_t panels = std::min<int64_t>(llvm::divideCeilSigned(cols, panelCols),
                                     schedule.storeCols / panelCols);

  hopper::StoreOp::create(b, store.getValue(), getStaging(panels),
                          store.getView(), indices, store.getAdds());
  store.erase();
}

/// Reads a slot as late as possible, so that it takes no registers until then.
void Converter::readWhereNeeded(Value tile, Value slot) {
  for (Operation *widening : llvm::to_vector(tile.getUsers())) {
    if (!isa<arith::ExtFOp>(widening))
      continue;
    for (OpOperand &use : llvm::make_early_inc_range(widening->getUses()))
      if (use.getOwner()->getBlock() == widening->getBlock())
        use.set(OpBuilder(use.getOwner()).clone(*widening)->getResult(0));
    if (widening->use_empty())
      widening->erase();
  }
  // But a narrow left operand is not worth reading again for each block.
  if (slot.getDefiningOp<FetchOp>() && !schedule.rotate && !tile.use_empty() &&
      getRows(tile.getType()) < kWarpgroupRows &&
      getCols(tile.getType()) <= 128 &&
      llvm::all_of(tile.getUsers(), llvm::IsaPred<MmaOp>)) {
    b.setInsertionPointAfterValue(slot);
    return tile.replaceAllUsesWith(
        ReadOp::create(b, tile.getLoc(), tile.getType(), slot, false));
  }
  for (OpOperand &use : llvm::make_early_inc_range(tile.getUses())) {
    b.setInsertionPoint(use.getOwner());
    use.set(ReadOp::create(b, tile.getLoc(), tile.getType(), slot, false));
  }
}

void Converter::release(Value slot) {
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
  b.setInsertionPoint(block,
                      last ? std::next(last->getIterator()) : block->begin());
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
  convertLoads();
  kernel.walk([&](DotOp dot) { convertDot(dot); });
  if (!hasOneBuffer)
    convertWorkDownColumns(kernel);
  kernel.walk([&](TransposeOp transpose) { convertTranspose(transpose); });
  kernel.walk([&](attn::PickOp pick) { convertPick(pick); });
  kernel.walk([&](AnyOp any) {
    moveTo(any);
    RingOp ring = createRing(b, b.getLoc(), "votes", 2,
                             RankedTensorType::get({1, 32}, b.getI32Type()));
    ring.setVectors(true);
    any.replaceAllUsesWith(VoteOp::create(b, ring, any.getMask()).getResult());
    any.erase();
  });
  kernel.walk([&](Operation *op) {
    moveTo(op);
    if (isWrite(op) && op->hasAttr("ordered"))
      DrainOp::create(b);
    if (auto store = dyn_cast<attn::StoreOp>(op))
      convertStore(store);
  });
  for (auto &[tile, source] : slots) {
    readWhereNeeded(tile, source.first);
    tile.getDefiningOp()->erase();
  }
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
  if (dot && !dot.getStream())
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
