//===- AttnToHopper.cpp - Loads to rings, and dots to the tensor cores ----===//
//
//   %k = attn.load %view[...]            %k = hopper.fetch %ring, %view[...]
//   %t = attn.transpose %k         =>    %f = hopper.mma %q, %k transpose
//   %s = attn.dot %q, %t                 %s = hopper.await %f
//                                        hopper.release %k
//
//===----------------------------------------------------------------------===//

#include "attn/Conversion/Passes.h"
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

static RangeOp getRange(ValueRange indices, unsigned side) {
  return indices[getRangeAxes(indices)[side]].getDefiningOp<RangeOp>();
}

/// Whether the positions of one side that lie outside its range lie outside the
/// view too.
template <typename Access>
static bool endsWithView(Access access, unsigned side) {
  ValueRange indices = access.getIndices();
  RangeOp range = getRange(indices, side);
  return stopsAtExtent(access, access.getView(), indices,
                       getRangeAxes(indices)[side]) &&
         (!range.getStart() || getConstantNumber(range.getStart()) == 0);
}

/// Whether the tile reaches the end of the view along one side, so that padding
/// it reads zeros.
template <typename Access>
static bool fillsView(Access access, unsigned side) {
  RangeOp range = getRange(access.getIndices(), side);
  return endsWithView(access, side) && isWhole(range) &&
         *getConstantNumber(range.getFirst()) +
                 static_cast<double>(range.getSize()) ==
             getConstantNumber(range.getStop());
}

/// 8-bit tensor cores take the right operand only transposed.
static bool needsTransposing(LoadOp load) {
  return isEightBit(load.getType()) && getRows(load.getType()) % 32 == 0 &&
         llvm::all_of(load->getUses(), [](OpOperand &use) {
           return isa<DotOp>(use.getOwner()) && use.getOperandNumber() == 1;
         });
}

static bool needsClip(LoadOp load) {
  return load.getZeroRows() && !endsWithView(load, 0);
}

static StringRef whyNotFetch(LoadOp load) {
  if (StringRef reason = whyNotTma(load, load.getView(), load.getIndices());
      !reason.empty())
    return reason;
  if (load.getZeroCols() && !endsWithView(load, 1))
    return "a dot sums over its columns, whose range ends before the tensor "
           "does";

  return {};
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
  Value createRing(StringRef label, int64_t depth, Type tile,
                   Value source = {});
  Value getScratch(StringRef label, Type tile, Attribute owner = {});
  void convertLoads();
  Value fetch(LoadOp load, bool isInLoop);
  void carrySlot(LoadOp load);
  Value getSlot(Value tile, unsigned summedSide);
  bool fitsEightBitCores(DotOp dot);
  void widenOperands(DotOp dot);
  void convertDot(DotOp dot);
  void convertTranspose(TransposeOp transpose);
  void convertStore(attn::StoreOp store);
  void readWhereNeeded(Value tile, Value slot);
  void release(Value slot);

  KernelOp kernel;
  Schedule schedule;
  ImplicitLocOpBuilder b;
  DenseMap<unsigned, Value> streamRings;
  DenseMap<std::tuple<StringRef, Type, Attribute>, Value> scratchRings;
  /// The slot that holds a tile, and a load that it may come from.
  llvm::MapVector<Value, std::pair<Value, LoadOp>> slots;
};
} // namespace

Value Converter::createRing(StringRef label, int64_t depth, Type tile,
                            Value source) {
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(
      &*llvm::find_if_not(*kernel.getBody(), llvm::IsaPred<RingOp>));
  return RingOp::create(
      b, RingType::get(b.getContext(), depth, cast<RankedTensorType>(tile)),
      label, source);
}

Value Converter::getScratch(StringRef label, Type tile, Attribute owner) {
  Value &ring = scratchRings[{label, tile, owner}];
  return ring ? ring : ring = createRing(label, 1, tile);
}

Value Converter::fetch(LoadOp load, bool isInLoop) {
  moveTo(load);
  Value ring =
      load.getStream() ? streamRings.lookup(*load.getStream()) : Value();
  Type held = needsTransposing(load) ? getTransposedType(load.getType())
                                     : load.getType();
  if (!ring || getTileType(ring.getType()) != held) {
    StringRef name = kernel.getArgumentName(load.getView());
    int depth = isInLoop ? schedule.stages : schedule.tileStages;
    Type landed = cast<ShapedType>(load.getType())
                      .clone(load.getView().getType().getValueType());
    // Transposing frees the first ring at once, so the second is the deep one.
    // Widened tiles take twice the room, so theirs only bridges consumers, or
    // blocks, that are out of step.
    bool transposes = needsTransposing(load);
    ring = createRing(name, transposes ? std::clamp(depth - 1, 1, 2) : depth,
                      landed);
    if (!transposes)
      depth =
          std::min(depth, schedule.rotate || schedule.getRows() > 64 ? 2 : 1);
    if (transposes || landed != held)
      ring = createRing(name, depth, held, ring);
  }
  if (load.getStream())
    streamRings[*load.getStream()] = ring;
  return FetchOp::create(b, ring, load.getView(), load.getIndices(),
                         needsClip(load) ? b.getUnitAttr() : nullptr,
                         load.getPageTableAttr(), load.getPageSizeAttr());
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
         source.getStream() != load.getStream()))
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

void Converter::convertLoads() {
  SmallVector<LoadOp> loads;
  DenseSet<unsigned> streamsInLoops;
  kernel.walk([&](LoadOp load) {
    if (!isMatrix(load.getType()))
      return;
    if (StringRef reason = whyNotFetch(load); !reason.empty()) {
      emitRemark(load.getLoc(),
                 "this tile is loaded slowly, without TMA, because ")
          << reason;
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
    slots[load] = {fetch(load, isInLoop), load};
  }
  for (LoadOp load : loads)
    carrySlot(load);
}

/// The slot of `tile` if a dot can sum over its given side there, which is done
/// 32 bytes at a time.
Value Converter::getSlot(Value tile, unsigned summedSide) {
  auto [slot, load] = slots.lookup(tile);
  bool isPadded = cast<ShapedType>(tile.getType()).getDimSize(summedSide) %
                      (isEightBit(tile.getType()) ? 32 : 16) !=
                  0;
  return slot && (!isPadded || fillsView(load, summedSide)) ? slot : Value();
}

bool Converter::fitsEightBitCores(DotOp dot) {
  if (auto transpose = dot.getRhs().getDefiningOp<TransposeOp>())
    return getSlot(transpose.getSource(), 1) && getSlot(dot.getLhs(), 1) &&
           getRows(dot.getLhs().getType()) % schedule.getRows() == 0;
  Value slot = slots.lookup(dot.getRhs()).first;
  return slot && getRingOf(slot).isTransposing();
}

void Converter::widenOperands(DotOp dot) {
  emitRemark(dot.getLoc(),
             "this dot runs in f16: the 8-bit tensor cores take a loaded tile "
             "times a loaded tile's transpose, or any tile times a loaded one "
             "with a multiple of 32 rows and no other use");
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

void Converter::convertDot(DotOp dot) {
  moveTo(dot);
  if (isEightBit(dot.getLhs().getType()) && !fitsEightBitCores(dot))
    widenOperands(dot);
  Value lhs = getSlot(dot.getLhs(), 1);
  if (!lhs || getRows(dot.getLhs().getType()) % schedule.getRows() != 0)
    lhs = dot.getLhs();
  auto transpose = dot.getRhs().getDefiningOp<TransposeOp>();
  Value tile = transpose ? transpose.getSource() : dot.getRhs();
  Value rhs = getSlot(tile, transpose ? 1 : 0);
  bool isRelayed = rhs && getRingOf(rhs).isTransposing();
  // The copiers' order of rows is that of a left operand in registers.
  if (isRelayed)
    lhs = dot.getLhs();
  auto slice = dot.getRhs().getDefiningOp<SliceOp>();
  IntegerAttr firstCol;
  if (slice && slice.getOffset() % 64 == 0 &&
      (rhs = getSlot(slice.getSource(), 0)))
    firstCol = slice.getOffsetAttr();
  if (!rhs) {
    emitRemark(dot.getLoc(),
               "the right operand of this dot goes through registers into "
               "shared memory, and all "
               "warps wait for it; one that is loaded directly is faster");
    rhs = StageOp::create(
        b, getScratch("operand", tile.getType(), LocationAttr(dot.getLoc())),
        tile);
  }
  Value acc = dot.getAcc() && getConstantNumber(dot.getAcc()) != 0
                  ? dot.getAcc()
                  : Value();
  Value pending =
      MmaOp::create(b, PendingType::get(b.getContext(), dot.getType()), lhs,
                    rhs, transpose || isRelayed, acc, firstCol, false);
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
      emitRemark(transpose.getLoc(),
                 "this goes through shared memory, and all warps wait for it, "
                 "because it "
                 "transposes a computed tile or runs down its columns");
      slot = StageOp::create(b, getScratch("transpose", tile.getType()), tile);
    }
    transpose.replaceAllUsesWith(
        ReadOp::create(b, transpose.getType(), slot, true).getResult());
  }
  transpose.erase();
}

void Converter::convertStore(attn::StoreOp store) {
  Type type = store.getValue().getType();
  ValueRange indices = store.getIndices();
  if (!isMatrix(type) || !schedule.storeCols || schedule.sideBySide ||
      !isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(type)))
    return;
  bool fillsPanels = getCols(type) % 64 == 0 &&
                     (endsWithView(store, 1) || isWhole(getRange(indices, 1)));
  StringRef reason = whyNotTma(store, store.getView(), indices);
  if (reason.empty() && !fillsPanels && !fillsView(store, 1))
    reason = "its columns end neither with the tensor nor at a multiple of 64";
  if (reason.empty() && getRows(type) != schedule.getRows())
    reason = "its rows are not the 64 of each consumer";
  if (!reason.empty()) {
    emitRemark(store.getLoc(), "this tile is stored without TMA, because ")
        << reason;
    return;
  }
  moveTo(store);
  int64_t width = std::min<int64_t>(
      llvm::divideCeilSigned(getCols(type), 64) * 64, schedule.storeCols);
  Type staged =
      RankedTensorType::get({getRows(type), width}, getElementTypeOrSelf(type));
  hopper::StoreOp::create(b, store.getValue(), getScratch("output", staged),
                          store.getView(), indices);
  store.erase();
}

/// Reads a slot as late as possible, so that it takes no registers until then.
void Converter::readWhereNeeded(Value tile, Value slot) {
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

void Converter::run() {
  convertLoads();
  kernel.walk([&](DotOp dot) { convertDot(dot); });
  kernel.walk([&](TransposeOp transpose) { convertTranspose(transpose); });
  kernel.walk([&](attn::StoreOp store) { convertStore(store); });
  for (auto &[tile, source] : slots) {
    readWhereNeeded(tile, source.first);
    tile.getDefiningOp()->erase();
  }
  SmallVector<Value> held;
  kernel.walk([&](Block *block) {
    llvm::append_range(held, block->getArguments());
    for (Operation &op : *block)
      llvm::append_range(held, op.getResults());
  });
  for (Value value : llvm::reverse(held))
    if (isa<SlotType>(value.getType()))
      release(value);
}

namespace {
struct AttnToHopper : attn::impl::AttnToHopperPassBase<AttnToHopper> {
  void runOnOperation() override {
    WalkResult result = getOperation().walk([](Operation *op) {
      if (isa<ParallelOp, SweepOp>(op))
        return WalkResult(
            op->emitOpError("must be expanded first, by attn-make-persistent "
                            "and attn-split-masked"));
      return WalkResult::advance();
    });
    if (result.wasInterrupted())
      return signalPassFailure();
    Converter(getOperation()).run();
  }
};
} // namespace
