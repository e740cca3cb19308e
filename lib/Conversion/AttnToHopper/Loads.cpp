//===- Loads.cpp - Brings loaded tiles through rings ----------------------===//
//
//   %k = attn.load %view[...]     =>     %slot = hopper.fetch %ring, %view[...]
//                                        %k = hopper.read %slot
//
// A dot, a transpose or a pick then takes the slot itself. The reads that are
// left move to their users.
//
//===----------------------------------------------------------------------===//

#include "AttnToHopper.h"
#include "attn/Dialect/Attn/Analysis/Masks.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::hopper;

/// Puts a copy of `op` just before each user that wants one.
static void copyForUsers(Operation *op,
                         function_ref<bool(Operation *)> wantsCopy) {
  for (OpOperand &use : llvm::make_early_inc_range(op->getUses()))
    if (wantsCopy(use.getOwner()))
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
  if (!isVoted(branch))
    return;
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

static bool isRightOperand(Value tile) {
  return llvm::any_of(tile.getUses(), [](OpOperand &use) {
    return isa<TransposeOp, SliceOp>(use.getOwner())
               ? isRightOperand(use.getOwner()->getResult(0))
               : isa<DotOp>(use.getOwner()) && use.getOperandNumber() == 1;
  });
}

static bool getsRing(LoadOp load) {
  Schedule schedule = Schedule::of(load);
  // The first value of a state is not worth a buffer of its own.
  bool isFirstValue =
      getElementTypeOrSelf(load.getType()).isF32() &&
      llvm::all_of(load->getUsers(), llvm::IsaPred<scf::ForOp, scf::WhileOp>);
  if (!isMatrix(load.getType()) ||
      (!load->getParentOfType<scf::ForOp>() && !schedule.rotate &&
       isFirstValue) ||
      isCrowdedOut(load))
    return false;
  if (StringRef reason = whyNotFetch(load); !reason.empty()) {
    emitRemark(load.getLoc(), Cost::Multiple)
        << "this tile is loaded slowly, by the consumers, because " << reason;
    return false;
  }
  if (schedule.stages > 0 && (schedule.tileStages > 0 || isRightOperand(load)))
    return true;
  // mma.sync wants a left operand in registers anyway.
  if (!getChip(load).hasWgmma && schedule.stages > 1)
    return load->getParentOfType<scf::ForOp>();
  emitRemark(load.getLoc(), Cost::Fraction)
      << "this tile is loaded slowly, by the consumers, because the schedule "
         "has no "
         "buffer for it; smaller tiles would leave room for one";
  return false;
}

/// 8-bit tensor cores take the right operand only transposed.
static bool needsTransposing(LoadOp load) {
  return isEightBit(load.getType()) && getRows(load.getType()) % 32 == 0 &&
         llvm::all_of(load->getUses(), [](OpOperand &use) {
           return isa<DotOp>(use.getOwner()) && use.getOperandNumber() == 1;
         });
}

/// A ring of `held` tiles. If they lie otherwise in memory, they land in
/// another ring first.
static RingOp createRingFor(LoadOp load, Type held, bool isInLoop) {
  Schedule schedule = Schedule::of(load);
  OpBuilder b(load);
  StringRef name =
      load->getParentOfType<KernelOp>().getArgumentName(load.getView());
  int depth = isInLoop ? schedule.stages : std::max(schedule.tileStages, 1);
  Type landed = isReal(load)
                    ? withElement(load.getType(),
                                  load.getView().getType().getElementType())
                    : load.getType();
  // Transposing frees the first ring at once, so the second is the deep one.
  bool transposes = needsTransposing(load);
  RingOp landing =
      createRing(b, load.getLoc(), name,
                 transposes ? std::clamp(depth - 1, 1, 2) : depth, landed);
  landing.setReadOnce(load.getReadOnce());
  if (!transposes && landed == held)
    return landing;
  // Widened tiles take twice the room, so their ring only bridges consumers, or
  // blocks, that are out of step.
  if (!transposes)
    depth = std::min(depth, schedule.rotate || schedule.getRows() > 64 ? 2 : 1);
  RingOp relayed = createRing(b, load.getLoc(), name, depth, held);
  relayed.getSourceMutable().assign(landing);
  return relayed;
}

/// `ring` is that of the load's stream, and is renewed if it does not suit.
static void fetch(LoadOp load, Value &ring, bool isInLoop) {
  Type held = needsTransposing(load) ? getTransposedType(load.getType())
                                     : load.getType();
  auto goesAlike = [&](Operation *user) {
    auto other = cast<FetchOp>(user);
    return isCopiedByRows(other.getView(), other.getIndices()) ==
           isCopiedByRows(load.getView(), load.getIndices());
  };
  if (!ring || getTileType(ring.getType()) != held ||
      !llvm::all_of(ring.getUsers(), goesAlike))
    ring = createRingFor(load, held, isInLoop);
  IRRewriter b(load);
  Value slot =
      FetchOp::create(b, load.getLoc(), ring, load.getView(), load.getIndices(),
                      needsClip(load) ? b.getUnitAttr() : nullptr);
  b.replaceOpWithNewOp<ReadOp>(load, load.getType(), slot, false);
}

/// Where loops carry nothing but reads from one ring, makes them carry the
/// slots.
static void carrySlot(ReadOp read) {
  ValueSet web;
  web.insert(read);
  unsigned sources = 0;
  for (size_t i = 0; i < web.size(); ++i) {
    SmallVector<Value> incoming = getIncomingValues(web[i]);
    Value slot = getSlot(web[i]);
    if (incoming.empty() &&
        (!slot || getRingOf(slot) != getRingOf(read.getSlot())))
      return;
    sources += incoming.empty();
    web.insert_range(incoming);
    for (OpOperand &use : web[i].getUses())
      web.insert_range(getReceivingValues(use));
  }
  if (sources < 2)
    return;
  auto isPassed = [](OpOperand &use) {
    return !getReceivingValues(use).empty();
  };
  OpBuilder b(read);
  for (Value value : web) {
    if (Value slot = getSlot(value)) {
      value.replaceUsesWithIf(slot, isPassed);
      continue;
    }
    b.setInsertionPointAfterValue(value);
    value.setType(read.getSlot().getType());
    auto own = ReadOp::create(b, read.getLoc(), read.getType(), value, false);
    value.replaceUsesWithIf(own, [&](OpOperand &use) {
      return use.getOwner() != own && !isPassed(use);
    });
  }
}

void hopper::convertLoads(KernelOp kernel) {
  kernel.walk(fetchBeforeVote);
  kernel.walk(loadInOwnWidth);
  // A dot can take in a transpose or a slice that lies in its own block.
  kernel.walk([](Operation *op) {
    if (isa<TransposeOp, SliceOp>(op) &&
        op->getOperand(0).getDefiningOp<LoadOp>())
      copyForUsers(op, [&](Operation *user) {
        return isa<DotOp>(user) && user->getBlock() != op->getBlock();
      });
  });
  auto loads = llvm::filter_to_vector(listOps<LoadOp>(kernel), getsRing);
  DenseSet<unsigned> streamsInLoops;
  for (LoadOp load : loads)
    if (load->getParentOfType<scf::ForOp>())
      streamsInLoops.insert(*load.getStream());
  DenseMap<unsigned, Value> rings;
  for (LoadOp load : loads) {
    unsigned stream = *load.getStream();
    fetch(load, rings[stream], streamsInLoops.contains(stream));
  }
  llvm::for_each(listOps<ReadOp>(kernel), carrySlot);
}

void hopper::readWhereNeeded(ReadOp read) {
  if (read.getTranspose())
    return;
  for (Operation *widening : llvm::to_vector(read->getUsers()))
    if (isa<arith::ExtFOp>(widening))
      copyForUsers(widening, [&](Operation *user) {
        return user->getBlock() == widening->getBlock();
      });
  // A narrow left operand is not worth reading again for each block.
  bool stays = read.getSlot().getDefiningOp<FetchOp>() &&
               !Schedule::of(read).rotate &&
               getRows(read.getType()) < kWarpgroupRows &&
               getCols(read.getType()) <= 128 &&
               llvm::all_of(read->getUsers(), llvm::IsaPred<MmaOp>);
  copyForUsers(read, [&](Operation *) { return !stays; });
}

void hopper::holdLessAcross(Operation *loop) {
  Block *block = loop->getBlock();
  auto isCheap = [&](Operation *op) {
    return op->getBlock() == block && op->isBeforeInBlock(loop) &&
           isMatrix(op->getResult(0).getType()) &&
           (op->hasTrait<OpTrait::Elementwise>() ||
            isa<BroadcastOp, ReadOp>(op));
  };
  auto isFromSlots = [&](Value tile) {
    ValueSet sources = getSourcesIn(block, tile, isCheap);
    return llvm::any_of(sources, isResultOf<ReadOp>) &&
           llvm::all_of(sources, [&](Value source) {
             return !isMatrix(source.getType()) || getConstantNumber(source) ||
                    (source.getDefiningOp() && isCheap(source.getDefiningOp()));
           });
  };
  OpBuilder b(loop);
  LazyCopy copy{b, isCheap};
  for (Operation &op : llvm::make_range(++loop->getIterator(), block->end()))
    for (OpOperand &use : op.getOpOperands())
      if (Operation *source = use.get().getDefiningOp();
          source && isCheap(source) && isFromSlots(use.get())) {
        b.setInsertionPoint(&op);
        use.set(copy.get(use.get()));
      }
  for (Value input : getInputs(loop))
    if (auto widened = input.getDefiningOp<arith::ExtFOp>();
        widened && isResultOf<ReadOp>(widened.getIn()))
      copyForUsers(widened, [&](Operation *user) {
        return loop->isProperAncestor(user);
      });
}
