//===- FuseTiles.cpp - Folds work into the ops that do it for free --------===//
//
//   %x = select %mask, (%s * %scale), -inf       %w = softmax.step %s
//   %p = softmax.step %x                    =>        scale %scale mask %mask
//   %w = truncf %p                               %o = dot %w, %v plus %acc
//   %o = %acc + dot %w, %v
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Masks.h"
#include "attn/Dialect/Attn/IR/IntegerRanges.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::attn {
#define GEN_PASS_DEF_FUSETILESPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// Puts the constant of a select last, so that its condition reads as a mask.
static LogicalResult putFillLast(arith::SelectOp op,
                                 PatternRewriter &rewriter) {
  if (!isMasking(op) || !hidesWhereTrue(op))
    return failure();
  Value negated = TileBuilder(op.getLoc(), rewriter).negate(op.getCondition());
  rewriter.replaceOpWithNewOp<arith::SelectOp>(op, negated, op.getFalseValue(),
                                               op.getTrueValue());
  return success();
}

/// A mask that is added as 0 or -inf, or multiplied as 1 or 0, becomes a
/// select.
template <typename Op>
static LogicalResult selectByMask(Op op, PatternRewriter &rewriter) {
  constexpr bool kAdds = std::is_same_v<Op, arith::AddFOp>;
  for (unsigned i : {0, 1}) {
    Operation *source = getUnrepeated(op->getOperand(i)).getDefiningOp();
    auto select = dyn_cast_or_null<arith::SelectOp>(source);
    bool isMask =
        select ? getConstantNumber(select.getTrueValue()) == (kAdds ? 0 : 1) &&
                     getConstantNumber(select.getFalseValue()) ==
                         (kAdds ? -INFINITY : 0)
               : !kAdds && isa_and_nonnull<arith::UIToFPOp>(source);
    if (!isMask ||
        source->getOperand(0).getType() !=
            getMaskType(source->getResult(0).getType()) ||
        !isTile(source->getOperand(0).getType()))
      continue;
    ScalarBuilder b(op.getLoc(), rewriter);
    rewriter.replaceOp(op,
                       b.select(b.spread(source->getOperand(0), op.getType()),
                                op->getOperand(1 - i),
                                b.splat(op.getType(), kAdds ? -INFINITY : 0)));
    return success();
  }
  return failure();
}

static LogicalResult mergeFills(arith::SelectOp op, PatternRewriter &rewriter) {
  auto inner = op.getTrueValue().getDefiningOp<arith::SelectOp>();
  std::optional<double> fill = getConstantNumber(op.getFalseValue());
  if (!inner || !fill || !inner->hasOneUse() || !isMasking(op) ||
      !isMasking(inner) || getConstantNumber(inner.getFalseValue()) != fill)
    return failure();
  Value both = arith::AndIOp::create(rewriter, op.getLoc(),
                                     inner.getCondition(), op.getCondition());
  rewriter.replaceOpWithNewOp<arith::SelectOp>(op, both, inner.getTrueValue(),
                                               op.getFalseValue());
  return success();
}

/// An FMA could negate a row for free, but LLVM spends an instruction on each
/// element of one that was loaded. Whoever computes the row can negate it once.
static LogicalResult negateRowFirst(arith::SubFOp op,
                                    PatternRewriter &rewriter) {
  auto repeated = op.getRhs().getDefiningOp<BroadcastOp>();
  if (!repeated || !op.getLhs().getDefiningOp<arith::MulFOp>() ||
      !isMatrix(op.getType()) || getCols(repeated.getSource().getType()) == 1 ||
      repeated.getSource().getDefiningOp<arith::SIToFPOp>())
    return failure();
  ScalarBuilder b(op.getLoc(), rewriter);
  rewriter.replaceOpWithNewOp<arith::AddFOp>(
      op, op.getLhs(),
      b.spread(b.emit<arith::NegFOp>(repeated.getSource()), op.getType()));
  return success();
}

static LogicalResult fuseMask(SoftmaxStepOp op, PatternRewriter &rewriter) {
  auto select = op.getScores().getDefiningOp<arith::SelectOp>();
  if (!select || op.getScale() || !isMasking(select) ||
      getConstantNumber(select.getFalseValue()) != -INFINITY)
    return failure();
  Value mask = select.getCondition();
  if (op.getMask())
    mask = arith::AndIOp::create(rewriter, select.getLoc(), mask, op.getMask());
  rewriter.modifyOpInPlace(op, [&] {
    op.getScoresMutable().assign(select.getTrueValue());
    op.getMaskMutable().assign(mask);
  });
  return success();
}

static LogicalResult fuseScale(SoftmaxStepOp op, PatternRewriter &rewriter) {
  auto product = op.getScores().getDefiningOp<arith::MulFOp>();
  if (!product || op.getScale())
    return failure();
  ScalarBuilder b(op.getLoc(), rewriter);
  for (unsigned i : {0, 1}) {
    Value scale = emitUniform(b, product.getOperand(i));
    if (!scale)
      continue;
    rewriter.modifyOpInPlace(op, [&] {
      op.getScoresMutable().assign(product.getOperand(1 - i));
      op.getScaleMutable().assign(scale);
    });
    return success();
  }
  return failure();
}

/// Weights that are only cast need not be at most 1.
static LogicalResult fuseCast(arith::TruncFOp op, PatternRewriter &rewriter) {
  auto step = op.getIn().getDefiningOp<SoftmaxStepOp>();
  if (!step || op.getIn() != step.getWeights() || !op.getIn().hasOneUse())
    return failure();
  rewriter.modifyOpInPlace(step, [&] {
    step.getWeights().setType(cast<RankedTensorType>(op.getType()));
  });
  rewriter.replaceOp(op, step.getWeights());
  return success();
}

/// Whether `op` lies in a gradient's loop whose dots a partner shares. Each
/// instruction between two of them then shows in the loop's time.
static bool isBetweenSharedDots(Operation *op) {
  Schedule schedule = Schedule::of(op);
  return (schedule.paired || (schedule.gatherer && schedule.rotate)) &&
         llvm::any_of(op->getBlock()->getOps<DotOp>(),
                      std::mem_fn(&DotOp::getSwapped));
}

/// Two bf16 multiply in one instruction, and need not be unpacked first. They
/// have the range of f32, so this adds only a rounding.
static LogicalResult multiplyNarrow(arith::TruncFOp op,
                                    PatternRewriter &rewriter) {
  SmallVector<Value> masks;
  Value wide = op.getIn();
  for (arith::SelectOp select;
       (select = wide.getDefiningOp<arith::SelectOp>()) && wide.hasOneUse() &&
       getConstantNumber(select.getFalseValue()) == 0;
       wide = select.getTrueValue())
    masks.push_back(select.getCondition());
  auto product = wide.getDefiningOp<arith::MulFOp>();
  auto factor =
      product ? product.getRhs().getDefiningOp<arith::ExtFOp>() : nullptr;
  Type type = op.getType();
  if (!factor || !wide.hasOneUse() || factor.getIn().getType() != type ||
      !getElementTypeOrSelf(type).isBF16() || !isBetweenSharedDots(op))
    return failure();
  ScalarBuilder b(op.getLoc(), rewriter);
  Value narrow =
      b.fmul(b.emit<arith::TruncFOp>(type, product.getLhs()), factor.getIn());
  for (Value mask : llvm::reverse(masks))
    narrow = b.select(mask, narrow, b.splat(type, 0));
  rewriter.replaceOp(op, narrow);
  return success();
}

/// Adding a bias afterwards is cheaper than holding it while the dot runs. But
/// a recurrence has no registers for the term and the product side by side. And
/// a row that starts the sum is read before the dot, which starves such reads.
static bool mayStartSum(Value term, DotOp dot) {
  Operation *op = term.getDefiningOp();
  Block &block = *dot->getBlock();
  if (auto row = dyn_cast_or_null<BroadcastOp>(op))
    return isBetweenSharedDots(dot) && isTile(row.getSource().getType()) &&
           getRows(row.getSource().getType()) == 1 &&
           !isEightBit(dot.getLhs().getType());
  if (!op || isa<SoftmaxRescaleOp, DotOp>(op) ||
      (isa<arith::MulFOp>(op) &&
       llvm::any_of(op->getOperands(), llvm::IsaPred<BlockArgument>)))
    return true;
  return isa<arith::MulFOp, arith::AddFOp>(op) && term.hasOneUse() &&
         (isa<ParallelOp>(block.getParentOp()) ||
          llvm::any_of(block.getOps<DotOp>(), multipliesState));
}

static LogicalResult fuseSum(arith::AddFOp op, PatternRewriter &rewriter) {
  for (unsigned i : {1, 0}) {
    auto dot = op.getOperand(i).getDefiningOp<DotOp>();
    Value other = op.getOperand(1 - i);
    if (!dot || dot.getAcc() || !dot->hasOneUse() ||
        dot->getBlock() != op->getBlock() || !mayStartSum(other, dot))
      continue;
    Value acc = getConstantNumber(other) == 0 ? Value() : other;
    rewriter.replaceOp(op, DotOp::create(rewriter, dot.getLoc(), dot.getLhs(),
                                         dot.getRhs(), acc,
                                         dot.getFastAccumulation()));
    return success();
  }
  return failure();
}

/// Whether the transpose of `value` can be computed without moving data between
/// threads.
static bool isFreeToTranspose(Value value, unsigned depth = 0) {
  Operation *op = value.getDefiningOp();
  if (!isTile(value.getType()) || getConstantNumber(value) ||
      isa_and_nonnull<IotaOp, ExistsOp, TransposeOp>(op))
    return true;
  if (isa_and_nonnull<LoadOp>(op))
    return getRangeAxes(cast<LoadOp>(op).getIndices()).size() == 1 &&
           !isMatrix(value.getType());
  // A scan runs down the columns as well as along the rows, and a vector is
  // cheaper to transpose than its copies.
  if (isa_and_nonnull<ScanOp>(op))
    return depth > 0 && isMatrix(value.getType()) &&
           op->getOperand(0).getDefiningOp<TransposeOp>();
  if (isa_and_nonnull<BroadcastOp>(op) && isMatrix(value.getType()))
    return true;
  return op && depth < 12 &&
         (isa<BroadcastOp, GatherOp>(op) ||
          op->hasTrait<OpTrait::Elementwise>()) &&
         llvm::all_of(
             op->getOperands(),
             [&](Value operand) {
               return isFreeToTranspose(operand, depth + 1);
             });
}

static LogicalResult transposeAtSource(TransposeOp op,
                                       PatternRewriter &rewriter) {
  Operation *source = op.getSource().getDefiningOp();
  if (!isFreeToTranspose(op.getSource()) ||
      isa<TransposeOp, arith::ConstantOp>(source))
    return failure();
  // What a branch only uses stays outside it, where one warp can do it for all.
  if (isa<scf::IfOp>(op->getParentOp()) && source->getBlock() != op->getBlock())
    rewriter.setInsertionPoint(source);
  auto operands =
      llvm::map_to_vector(source->getOperands(), [&](Value operand) {
        return isTile(operand.getType())
                   ? rewriter.createOrFold<TransposeOp>(op.getLoc(), operand)
                   : operand;
      });
  rewriter.replaceOp(op, ScalarBuilder(op.getLoc(), rewriter)
                             .reapply(source, operands, op.getType()));
  return success();
}

/// The positions of an aligned range all lie in one larger block.
static LogicalResult divideOnce(DivOp op, PatternRewriter &rewriter) {
  auto iota = op.getLhs().getDefiningOp<IotaOp>();
  auto range = iota ? iota.getRange().getDefiningOp<RangeOp>() : nullptr;
  double divisor = getConstantNumber(op.getRhs()).value_or(0);
  if (!range || divisor <= 0 || divisor > INT32_MAX ||
      static_cast<int64_t>(divisor) % range.getSize() != 0 ||
      !isMultipleOf(range.getFirst(), range.getSize()))
    return failure();
  ScalarBuilder b(op.getLoc(), rewriter);
  rewriter.replaceOpWithNewOp<BroadcastOp>(
      op, op.getType(),
      b.emit<DivOp>(range.getFirst(), b.i64(static_cast<int64_t>(divisor))));
  return success();
}

namespace {
struct FuseTiles : attn::impl::FuseTilesPassBase<FuseTiles> {
  void runOnKernel(KernelOp kernel) override {
    IRRewriter rewriter(&getContext());
    DominanceInfo dominance;
    eliminateCommonSubExpressions(rewriter, dominance, kernel);

    RewritePatternSet patterns(&getContext());
    patterns.add(putFillLast)
        .add(selectByMask<arith::AddFOp>)
        .add(selectByMask<arith::MulFOp>)
        .add(mergeFills)
        .add(negateRowFirst)
        .add(fuseMask)
        .add(fuseScale)
        .add(fuseCast)
        .add(multiplyNarrow)
        .add(fuseSum)
        .add(transposeAtSource)
        .add(divideOnce);
    if (failed(applyPatternsGreedily(kernel, std::move(patterns))))
      return signalPassFailure();
  }
};
} // namespace
