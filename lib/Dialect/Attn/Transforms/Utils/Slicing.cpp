//===- Slicing.cpp - Copies, orders or keeps a part of some code ----------===//

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;
using namespace mlir::attn;

Value LazyCopy::get(Value value) {
  Operation *op = value.getDefiningOp();
  if (!mapping.contains(value) && op && needsCopy(op))
    eraseWrites(clone(op));
  return mapping.lookupOrDefault(value);
}

Operation *LazyCopy::clone(Operation *op) {
  get(getInputs(op).getArrayRef());
  return b.clone(*op, mapping);
}

LazyCopy LazyCopy::with(ValueRange from, ValueRange to) const {
  LazyCopy copy = *this;
  copy.mapping.map(from, to);
  return copy;
}

Values attn::cloneBody(OpBuilder &b, Block &block, ValueRange arguments,
                       IRMapping mapping) {
  mapping.map(block.getArguments(), arguments);
  for (Operation &op : block.without_terminator())
    b.clone(op, mapping);
  return llvm::map_to_vector<6>(block.back().getOperands(), [&](Value value) {
    return mapping.lookupOrDefault(value);
  });
}

void attn::reorder(llvm::iterator_range<Block::iterator> ops,
                   ArrayRef<Operation *> wanted) {
  auto all = llvm::to_vector(llvm::make_pointer_range(ops));
  DenseSet<Operation *> left(llvm::from_range, all);
  std::function<void(Operation *)> place = [&](Operation *op) {
    if (!left.erase(op))
      return;
    // A mask is made just before it is used.
    for (bool wantsReal : {true, false})
      for (Value input : getInputs(op))
        if (isReal(input) == wantsReal)
          place(input.getDefiningOp());
    op->moveBefore(op->getBlock(), ops.end());
  };
  llvm::for_each(wanted, place);
  llvm::for_each(all, place);
}

void attn::eraseWrites(Operation *root,
                       function_ref<bool(Operation *)> isDoomed) {
  root->walk([&](Operation *op) {
    if (isWrite(op) && (!isDoomed || isDoomed(op)))
      op->erase();
  });
}

namespace {
/// What some ops need.
struct Slice {
  void keep(Operation *op);
  void keep(Value value);
  /// Whether a loop or a branch passes on `value`, or `use`, for nothing.
  bool isIdle(Value value) const {
    return !values.contains(value) && !getIncoming(value).empty();
  }
  bool isIdle(OpOperand &use) const {
    return llvm::any_of(getReceivingValues(use),
                        [&](Value next) { return !values.contains(next); });
  }

  Operation *scope;
  bool hasSpans = containsOp<SpanOp>(scope);
  DenseSet<Operation *> ops;
  DenseSet<Value> values;
};
} // namespace

void Slice::keep(Operation *op) {
  if (!scope->isAncestor(op) || !ops.insert(op).second)
    return;
  keep(op->getParentOp());
  for (OpOperand &use : op->getOpOperands())
    if (getReceivingValues(use).empty())
      keep(use.get());
  for (Region &region : op->getRegions())
    for (Block &block : region) {
      keep(block.getTerminator());
      for (SkipOp skip : block.getOps<SkipOp>())
        keep(skip.getOperation());
    }
}

void Slice::keep(Value value) {
  if (!values.insert(value).second)
    return;
  keep(getOwner(value));
  // The values that one operand flows into stay or go together.
  for (OpOperand *use : getIncoming(value))
    for (Value tied : join(use->get(), getReceivingValues(*use)))
      keep(tied);
  // A span counts while a type names it.
  Type shape = getShapeOf(value.getType());
  if (hasSpans)
    for (unsigned side : {0, 1})
      if (Value range = findRange(getOwner(value), getSide(shape, side).axis))
        keep(range);
}

template <typename Range, typename Test>
static BitVector markIf(Range &&items, Test test) {
  BitVector marks;
  for (auto &&item : items)
    marks.push_back(test(item));
  return marks;
}

void attn::keepOnly(Operation *scope, function_ref<bool(Operation *)> isRoot) {
  Slice slice{scope};
  SmallVector<Operation *> all = listOps(scope);
  for (Operation *op : all)
    if (op == scope || isRoot(op))
      slice.keep(op);

  // Which values pass where can be told only while all are there.
  auto isIdle = [&](auto &item) { return slice.isIdle(item); };
  DenseMap<Block *, BitVector> arguments;
  DenseMap<Operation *, BitVector> operands, results;
  scope->walk([&](Block *block) {
    arguments[block] = markIf(block->getArguments(), isIdle);
  });
  for (Operation *op : slice.ops) {
    operands[op] = markIf(op->getOpOperands(), isIdle);
    results[op] = markIf(op->getResults(), isIdle);
  }
  for (Operation *op : all) {
    if (!slice.ops.contains(op)) {
      op->dropAllUses();
      op->erase();
    } else if (operands[op].any()) {
      op->eraseOperands(operands[op]);
      if (auto loop = dyn_cast<ForOp>(op))
        loop.getProperties().operandSegmentSizes[1] -= operands[op].count();
    }
  }
  scope->walk([&](Block *block) { block->eraseArguments(arguments[block]); });
  for (Operation *op : all)
    if (results.lookup(op).any())
      IRRewriter(op->getContext()).eraseOpResults(op, results[op]);
}

static void eraseDead(KernelOp kernel) {
  keepOnly(
      kernel,
      llvm::IsaPred<StoreOp, ScatterOp, AssertOp, DefineOp, PrintOp, QueueOp>);
}

void attn::tidy(KernelOp kernel) {
  MLIRContext *context = kernel.getContext();
  eraseDead(kernel);
  RewritePatternSet patterns(context);
  arith::TruncFOp::getCanonicalizationPatterns(patterns, context);
  std::ignore =
      applyPatternsGreedily(kernel, std::move(patterns),
                            GreedyRewriteConfig().setRegionSimplificationLevel(
                                GreedySimplifyRegionLevel::Disabled));
  IRRewriter rewriter(context);
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, kernel);
  eraseDead(kernel);
}

ForallOp attn::getWork(KernelOp kernel) {
  SmallVector<ForallOp> loops = listOps<ForallOp>(kernel);
  return loops.empty() ? ForallOp() : loops.front();
}

Writes attn::listWrites(Operation *root) {
  return llvm::filter_to_vector(listOps(root), isWrite);
}
