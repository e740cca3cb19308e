//===- ShareDiagonals.cpp - Computes each diagonal once in a warp ---------===//
//
//   %d = %rows - %cols                   %m = diagonals slope -1 (%k) {
//   %m = %d % 3 == 0 : 128 x 128    =>     yield (row - (col + %k)) % 3 == 0
//                                        }
//
// A warp holds 16 x 128 elements, 64 in each lane, but only 143 diagonals,
// which is five for each lane.
//
//===----------------------------------------------------------------------===//

#include "Elements.h"
#include "Utils.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "llvm/ADT/SmallSet.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SHAREDIAGONALSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

/// What handing the values round costs, in the units of `Variation::cost`.
constexpr int64_t kSharingCost = 3;

namespace {
/// How a tile varies: as `byRow * row + byCol * column` plus a scalar, or as
/// some function of that.
struct Variation {
  bool isUniform() const { return byRow == 0 && byCol == 0; }
  std::optional<int> getSlope() const {
    if (byCol == 0 || (byRow != 0 && std::abs(byRow) != std::abs(byCol)))
      return std::nullopt;
    return static_cast<int>(byRow / byCol);
  }

  int64_t byRow = 0, byCol = 0;
  bool isLinear = true;
  /// Roughly, of computing it for each element, up to `kSharingCost`.
  int64_t cost = 0;
};

/// Nothing for a tile that varies in some other way.
using Variations = DenseMap<Value, std::optional<Variation>>;
} // namespace

static std::optional<Variation> combineLinear(Operation *op, Variation x,
                                              Variation y) {
  if (!getElementTypeOrSelf(op->getOperand(0)).isInteger(64) || !x.isLinear ||
      !y.isLinear)
    return std::nullopt;
  int64_t sign = isa<arith::AddIOp>(op) ? 1 : -1;
  Variation sum{x.byRow + sign * y.byRow, x.byCol + sign * y.byCol};
  if (!llvm::isInt<32>(sum.byRow) || !llvm::isInt<32>(sum.byCol))
    return std::nullopt;
  if (isa<arith::AddIOp, arith::SubIOp>(op))
    return sum;
  if (double factor =
          attn::getConstantNumber(op->getOperand(1)).value_or(INFINITY);
      isa<arith::MulIOp>(op) && std::abs(factor) < 1024)
    return Variation{x.byRow * static_cast<int64_t>(factor),
                     x.byCol * static_cast<int64_t>(factor)};
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  if (!comparison || comparison.getPredicate() > arith::CmpIPredicate::sge ||
      !sum.getSlope() || llvm::any_of(op->getOperands(), [&](Value side) {
        return attn::IntegerRanges().get(side).getMinSignedBits() > 62;
      }))
    return std::nullopt;
  // The lowering finds such a bound a word at a time.
  bool isBound = comparison.getPredicate() > arith::CmpIPredicate::ne &&
                 std::abs(sum.byCol) == 1;
  return Variation{sum.byRow, sum.byCol, false, isBound ? 1 : kSharingCost};
}

static std::optional<Variation> findVariation(Operation *op,
                                              const Variations &known) {
  Type type = op->getResult(0).getType();
  if (attn::getConstantNumber(op->getResult(0)))
    return Variation();
  if (isa<attn::IotaOp>(op))
    return Variation{attn::getRows(type) > 1, attn::getCols(type) > 1};
  if (!op->hasTrait<OpTrait::Elementwise>() &&
      !isa<attn::BroadcastOp, attn::GatherOp>(op))
    return std::nullopt;
  SmallVector<Variation> operands;
  for (Value operand : op->getOperands()) {
    std::optional<Variation> variation =
        attn::isTile(operand.getType()) ? known.lookup(operand) : Variation();
    if (!variation)
      return std::nullopt;
    operands.push_back(*variation);
  }
  if (isa<attn::BroadcastOp>(op))
    return operands[0];
  if (operands.size() == 2)
    if (std::optional<Variation> linear =
            combineLinear(op, operands[0], operands[1]))
      return linear;
  llvm::erase_if(operands, std::mem_fn(&Variation::isUniform));
  if (operands.empty())
    return Variation();
  bool isLogic = getElementTypeOrSelf(op->getOperand(0)).isInteger(1) &&
                 getElementTypeOrSelf(type).isInteger(1);
  Variation result{operands[0].byRow, operands[0].byCol, false,
                   isLogic                    ? 0
                   : isa<attn::GatherOp>(op)  ? kSharingCost
                   : isa<arith::SIToFPOp>(op) ? 1
                                              : 2};
  for (const Variation &operand : operands) {
    if (!operand.getSlope() || operand.getSlope() != result.getSlope())
      return std::nullopt;
    result.cost = std::min(result.cost + operand.cost, kSharingCost);
  }
  return result;
}

/// Along the columns alone, a lane needs 32 shuffles for its 32 numbers.
static bool isWorthSharing(Value tile, std::optional<Variation> variation) {
  return variation && variation->cost >= kSharingCost &&
         !tile.getDefiningOp<attn::BroadcastOp>() &&
         (variation->getSlope() != 0 ||
          getElementTypeOrSelf(tile).isInteger(1));
}

/// With `scatter`, the result is an index for that alone.
static Value shareDiagonals(Value tile, const Variations &known,
                            Operation *scatter = nullptr) {
  int slope = *known.at(tile)->getSlope();
  attn::ScalarBuilder b(tile.getLoc(),
                        scatter ? scatter : tile.getDefiningOp());
  bool narrows = !scatter && getElementTypeOrSelf(tile).isInteger(64) &&
                 attn::IntegerRanges().fitsI32(tile);
  auto work = DiagonalsOp::create(
      b,
      narrows ? attn::withElement(tile.getType(), b.getI32Type())
              : tile.getType(),
      slope, scatter != nullptr, scatter && known.at(tile)->isLinear);
  Value diagonal = b.enter(work.getRegion(), b.getI64Type())[0];
  // The first row stands for all, so a position alone may be out of its range.
  auto isReal = [&](Value part) {
    return known.at(part)->isLinear && known.at(part)->getSlope() == slope;
  };
  Value element = ElementBuilder{b, diagonal, isReal}.compute(tile);
  attn::YieldOp::create(b, narrows ? b.narrow(element) : element);
  b.setInsertionPointAfter(work);
  return narrows ? b.emit<arith::ExtSIOp>(tile.getType(), work) : work;
}

/// Whether a scatter adds the elementwise results of a loop with dots, and not
/// whole rows.
static bool holdsScores(attn::ScatterOp scatter) {
  auto loop = scatter->getParentOfType<scf::ForOp>();
  auto last = attn::getUnrepeated(scatter.getIndices().back())
                  .getDefiningOp<attn::IotaOp>();
  auto range = last ? last.getRange().getDefiningOp<attn::RangeOp>() : nullptr;
  auto variesAlong = [&](unsigned side) {
    return llvm::any_of(scatter.getIndices(), [&](Value index) {
      return !attn::isUniform(index) &&
             attn::getSide(attn::getUnrepeated(index).getType(), side).size > 1;
    });
  };
  return loop && attn::containsOp<MmaOp>(loop) && variesAlong(0) &&
         variesAlong(1) &&
         !(range && attn::getConstantNumber(range.getFirst()));
}

static void sumAlongDiagonals(attn::ScatterOp scatter,
                              const Variations &known) {
  SmallVector<OpOperand *> varying;
  llvm::SmallSet<std::optional<int>, 2> slopes;
  for (OpOperand &index : scatter.getIndicesMutable())
    if (!attn::isUniform(index.get())) {
      varying.push_back(&index);
      slopes.insert(known.lookup(index.get()).value_or(Variation()).getSlope());
    }
  if (scatter.getOrdered() || !attn::isMatrix(scatter.getValue().getType()))
    return;
  if (slopes.size() == 1 && *slopes.begin())
    for (OpOperand *index : varying)
      index->set(shareDiagonals(index->get(), known, scatter));
  else if (holdsScores(scatter))
    attn::emitRemark(scatter.getLoc(), attn::Cost::Multiple)
        << "this table's gradient takes a pass over the scores for each entry "
           "that they meet, or else adds each score to memory. Unless "
           "neighbours mostly share an entry, the backward pass then takes 3 "
           "to 5 times as long; an index that depends on the distance alone is "
           "fast, and so is a 16-bit table[rows, f(cols)]";
}

namespace {
struct ShareDiagonals : hopper::impl::ShareDiagonalsPassBase<ShareDiagonals> {
  void runOnKernel(attn::KernelOp kernel) override {
    Variations known;
    for (Operation *op : listTileOps(kernel))
      known[op->getResult(0)] = findVariation(op, known);
    for (attn::ScatterOp scatter : attn::listOps<attn::ScatterOp>(kernel))
      if (attn::isAdding(scatter))
        sumAlongDiagonals(scatter, known);
    replaceTiles(kernel, [&](Operation *op) {
      if (Value tile = op->getResult(0); isWorthSharing(tile, known.at(tile)))
        tile.replaceAllUsesWith(shareDiagonals(tile, known));
    });
  }
};
} // namespace
