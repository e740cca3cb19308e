//===- RollMasks.cpp - Makes expensive masks in a loop --------------------===//
//
//   %ids = read_vector %slot             %m = pieces (%first) {
//   %m = %ids == %own : 128 x 128   =>     %ids = read_vector %slot from %first
//                                          yield %ids == %own : 128 x 32
//                                        }
//
// Written out, such a mask is hundreds of instructions in each copy of a block,
// and ptxas reads all its vectors at once, which spills.
//
//===----------------------------------------------------------------------===//

#include "Utils.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_ROLLMASKSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;

namespace {
/// In the order in which they spread to the users of a tile.
enum class Work : uint8_t {
  /// The same in all columns.
  None,
  /// Positions, and sums of them.
  Linear,
  /// Something for each column or element.
  Expensive,
  /// A mask that is made a word at a time, or what no loop could make.
  Other
};
} // namespace

/// Whether all the vectors of `mask` can stay in their slots until it is made.
static bool canKeepSlots(Value mask) {
  Operation *end = mask.getDefiningOp();
  auto isOutside = [&](Value value) { return getCols(value.getType()) == 1; };
  return llvm::all_of(attn::getSources(mask, isOutside), [&](Value slot) {
    auto start = slot.getDefiningOp<ConsumeOp>();
    return !isa<SlotType>(slot.getType()) ||
           (start && start->getBlock() == end->getBlock() &&
            !isUsedBetween(start.getRing(), start, end));
  });
}

static Work classifyWork(Operation *op,
                         const DenseMap<Operation *, Work> &known) {
  if (attn::getConstantNumber(op->getResult(0)))
    return Work::None;
  if (isa<attn::IotaOp>(op))
    return Work::Linear;
  if (isa<ReadVectorOp>(op))
    return Work::Expensive;
  if (!op->hasTrait<OpTrait::Elementwise>() &&
      !isa<attn::BroadcastOp, attn::GatherOp>(op))
    return Work::Other;
  Work most = Work::None;
  for (Value operand : op->getOperands())
    if (getCols(operand.getType()) > 1)
      most =
          std::max(most, known.lookup_or(operand.getDefiningOp(), Work::Other));
  if (most != Work::Linear ||
      isa<attn::BroadcastOp, arith::AddIOp, arith::SubIOp>(op))
    return most;
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  return comparison && comparison.getPredicate() > arith::CmpIPredicate::ne
             ? Work::Other
             : Work::Expensive;
}

/// Narrows the tile of `piece` to the 32 columns from `first`.
static void cutPiece(Operation *piece, Value first) {
  Value tile = piece->getResult(0);
  attn::retype(tile,
               cast<RankedTensorType>(tile.getType())
                   .clone({attn::getRows(tile.getType()), PiecesOp::kCols}));
  if (auto read = dyn_cast<ReadVectorOp>(piece))
    read.getFirstMutable().assign(first);
  if (auto iota = dyn_cast<attn::IotaOp>(piece)) {
    attn::ScalarBuilder b(first.getLoc(), iota);
    auto range = iota.getRange().getDefiningOp<attn::RangeOp>();
    iota.getRangeMutable().assign(attn::RangeOp::create(
        b, attn::RangeType::get(b.getContext(), PiecesOp::kCols),
        b.add(range.getFirst(), b.widen(first)), range.getStop(),
        range.getStart()));
  }
}

/// The vectors are now read where the mask is made, so their slots stay until
/// then.
static void roll(Value mask) {
  attn::ScalarBuilder b(mask.getLoc(), mask.getDefiningOp());
  auto loop = PiecesOp::create(b, mask.getType());
  Value first = b.enter(loop.getRegion(), b.getI32Type())[0];
  auto isWide = [](Operation *op) {
    return op->getNumResults() == 1 && getCols(op->getResult(0).getType()) > 1;
  };
  attn::YieldOp::create(b, attn::LazyCopy{b, isWide}.get(mask));
  for (Operation &piece : loop.getBody()->without_terminator())
    cutPiece(&piece, first);
  mask.replaceAllUsesWith(loop);
  for (ReadVectorOp read : loop.getOps<ReadVectorOp>())
    for (Operation *user : read.getSlot().getUsers())
      if (isa<ReleaseOp>(user) && user->isBeforeInBlock(loop))
        user->moveAfter(loop);
}

static bool canRoll(Value mask) {
  auto type = cast<RankedTensorType>(mask.getType());
  return attn::isMatrix(type) && type.getElementType().isInteger(1) &&
         !type.getEncoding() && PiecesOp::canMake(type) &&
         !mask.getDefiningOp<attn::BroadcastOp>() && canKeepSlots(mask);
}

namespace {
struct RollMasks : hopper::impl::RollMasksPassBase<RollMasks> {
  void runOnKernel(attn::KernelOp kernel) override {
    DenseMap<Operation *, Work> known;
    for (Operation *op : listTileOps(kernel))
      known[op] = classifyWork(op, known);
    auto isExpensive = [&](Operation *op) {
      return known.lookup(op) == Work::Expensive;
    };
    SmallVector<Block *> blocks = listBlocksWithDots(kernel);
    replaceTiles(kernel, [&](Operation *op) {
      if (llvm::is_contained(blocks, op->getBlock()) && isExpensive(op) &&
          llvm::none_of(op->getUsers(), isExpensive) &&
          canRoll(op->getResult(0)))
        roll(op->getResult(0));
    });
  }
};
} // namespace
