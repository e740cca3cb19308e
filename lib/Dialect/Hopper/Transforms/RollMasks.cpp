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

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Hopper/IR/HopperDialect.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "mlir/IR/IRMapping.h"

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

class Roller {
public:
  explicit Roller(Block &block)
      : block(block), b(block.front().getLoc(), block.front().getContext()) {}
  void run();

private:
  Work get(Value value);
  Work classify(Operation *op);
  Value cut(Value value, Value first, IRMapping &pieces);
  void roll(Value mask);

  Block &block;
  attn::ScalarBuilder b;
  DenseMap<Value, Work> known;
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
            llvm::none_of(start.getRing().getUsers(), [&](Operation *user) {
              Operation *place = end->getBlock()->findAncestorOpInBlock(*user);
              return place && start->isBeforeInBlock(place) &&
                     place->isBeforeInBlock(end);
            }));
  });
}

Work Roller::get(Value value) {
  if (getCols(value.getType()) == 1 || attn::getConstantNumber(value))
    return Work::None;
  if (auto found = known.find(value); found != known.end())
    return found->second;
  Work work =
      value.getDefiningOp() ? classify(value.getDefiningOp()) : Work::Other;
  return known[value] = work;
}

Work Roller::classify(Operation *op) {
  if (isa<attn::IotaOp>(op))
    return Work::Linear;
  if (isa<ReadVectorOp>(op))
    return Work::Expensive;
  if (!op->hasTrait<OpTrait::Elementwise>() &&
      !isa<attn::BroadcastOp, attn::GatherOp>(op))
    return Work::Other;
  Work most = *llvm::max_element(llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return get(operand); }));
  if (most != Work::Linear ||
      isa<attn::BroadcastOp, arith::AddIOp, arith::SubIOp>(op))
    return most;
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  return comparison && comparison.getPredicate() > arith::CmpIPredicate::ne
             ? Work::Other
             : Work::Expensive;
}

/// The 32 columns from `first`.
Value Roller::cut(Value value, Value first, IRMapping &pieces) {
  if (getCols(value.getType()) == 1 || pieces.contains(value))
    return pieces.lookupOrDefault(value);
  Operation *op = value.getDefiningOp();
  for (Value operand : op->getOperands())
    cut(operand, first, pieces);
  auto type = cast<RankedTensorType>(value.getType())
                  .clone({attn::getRows(value.getType()), PiecesOp::kCols});
  Operation *piece = b.clone(*op, pieces);
  attn::retype(piece->getResult(0), type);
  if (auto read = dyn_cast<ReadVectorOp>(piece))
    read.getFirstMutable().assign(first);
  if (auto iota = dyn_cast<attn::IotaOp>(piece)) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(iota);
    auto range = iota.getRange().getDefiningOp<attn::RangeOp>();
    iota.getRangeMutable().assign(attn::RangeOp::create(
        b, attn::RangeType::get(b.getContext(), PiecesOp::kCols),
        b.add(range.getFirst(), b.widen(first)), range.getStop(),
        range.getStart()));
  }
  return piece->getResult(0);
}

/// The vectors are now read where the mask is made, so their slots stay until
/// then.
void Roller::roll(Value mask) {
  b.setInsertionPointAfterValue(mask);
  b.setLoc(mask.getLoc());
  auto loop = PiecesOp::create(b, mask.getType());
  Value first = b.enter(loop.getRegion(), b.getI32Type())[0];
  IRMapping pieces;
  attn::YieldOp::create(b, cut(mask, first, pieces));
  mask.replaceAllUsesWith(loop);
  for (ReadVectorOp read : loop.getOps<ReadVectorOp>())
    for (Operation *user : read.getSlot().getUsers())
      if (isa<ReleaseOp>(user) && user->isBeforeInBlock(loop))
        user->moveAfter(loop);
}

void Roller::run() {
  auto isExpensiveMask = [&](Value value) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    return type && attn::isMatrix(type) && type.getElementType().isInteger(1) &&
           !type.getEncoding() && PiecesOp::canMake(type) &&
           get(value) == Work::Expensive && canKeepSlots(value);
  };
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block))) {
    if (op.getNumResults() != 1 || !attn::isTile(op.getResult(0).getType()))
      continue;
    Value tile = op.getResult(0);
    if (tile.use_empty() && (isPure(&op) || isa<ReadVectorOp>(op))) {
      op.erase();
    } else if (isExpensiveMask(tile) && !isa<attn::BroadcastOp>(op) &&
               llvm::none_of(op.getUsers(), [&](Operation *user) {
                 return user->getNumResults() == 1 &&
                        get(user->getResult(0)) == Work::Expensive;
               })) {
      roll(tile);
      op.erase();
    }
  }
}

namespace {
struct RollMasks : hopper::impl::RollMasksPassBase<RollMasks> {
  void runOnKernel(attn::KernelOp kernel) override {
    for (Block *block : listBlocksWithDots(kernel))
      Roller(*block).run();
  }
};
} // namespace
