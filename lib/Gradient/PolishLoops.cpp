//===- PolishLoops.cpp - Shapes the loops of a derived kernel for speed ---===//
//
//   for { %sum += dot * %scale }     =>     for { %sum += dot }; %sum * %scale
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

#include <map>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Whether `op` is linear in its first operand, and needs nothing else that
/// `loop` computes.
static bool isLinear(Operation *op, ForOp loop) {
  if (auto sum = dyn_cast<ReduceOp>(op))
    return sum.getCombiner() == Combiner::Sum &&
           !isMatrix(sum.getSource().getType());
  if (!isa<arith::MulFOp>(op))
    return isa<TransposeOp, arith::NegFOp>(op);
  Value factor = op->getOperand(1);
  auto repeated = factor.getDefiningOp<BroadcastOp>();
  return !isDefinedIn(factor, loop) &&
         (getConstantNumber(factor) ||
          (repeated && !isTile(repeated.getSource().getType())));
}

static Value runsAtAll(TileBuilder &b, ForOp loop) {
  Value runs;
  for (Value each : loop.getDomains()) {
    auto domain = each.getDefiningOp<DomainOp>();
    runs = b.meet(runs, b.lt(domain.getStart(), domain.getStop()));
  }
  return runs;
}

/// The sum of f(x) becomes f of the sum of x.
static bool hoistLinear(ForOp loop, size_t i) {
  arith::AddFOp next = findPlainSum(loop, i);
  Value carried = loop.getCarried()[i], result = loop.getResult(i);
  Operation *op = next ? next.getRhs().getDefiningOp() : nullptr;
  if (!op || !loop->isProperAncestor(op) || !isLinear(op, loop))
    return false;
  Type type = op->getOperand(0).getType();
  for (Value item : loop.getItems())
    if (hasAxis(type, getAxis(item)))
      return false;
  TileBuilder b(next.getLoc(), loop);
  loop.getInitsMutable()[i].set(b.splat(type, 0));
  b.setInsertionPointAfter(loop);
  Operation *after = b.clone(*op);
  result.replaceAllUsesWith(after->getResult(0));
  after->setOperand(0, result);
  // A factor that no iteration met may be infinite.
  if (b.setInsertionPoint(after);
      isa<arith::MulFOp>(after) &&
      !std::isfinite(getConstantNumber(after->getOperand(1)).value_or(NAN)))
    after->setOperand(
        1, b.spread(b.where(runsAtAll(b, loop),
                            getRepeated(b, after->getOperand(1)), 0.0),
                    type));
  next.getRhsMutable().assign(op->getOperand(0));
  for (Value value : {carried, result, next.getResult()})
    value.setType(type);
  return true;
}

/// Each product of a sum of two can then go straight into the accumulator.
static void addInTurn(arith::AddFOp next) {
  auto terms = next.getRhs().getDefiningOp<arith::AddFOp>();
  if (!terms || !terms->hasOneUse() || !terms.getRhs().getDefiningOp<DotOp>())
    return;
  TileBuilder b(next.getLoc(), next);
  auto first = arith::AddFOp::create(b, next.getLhs(), terms.getLhs());
  next->setOperands({first, terms.getRhs()});
  addInTurn(first);
}

/// How many dots of its own block `op` waits for.
static int64_t countDotsInto(Operation *op) {
  return llvm::count_if(getSourcesIn(op->getBlock(), op->getOperands()),
                        [&](Value value) {
                          return isResultOf<DotOp>(value) &&
                                 value.getParentBlock() == op->getBlock();
                        });
}

/// Such a tile is large, and need not outlive the elementwise work.
static bool isScores(Value tile) {
  return getSide(tile.getType(), 0).axis && getSide(tile.getType(), 1).axis;
}

static bool scattersScores(Operation *write) {
  return isa<ScatterOp>(write) && isScores(write->getOperand(0));
}

/// The dots that wait for nothing start first, and the elementwise work follows
/// under them. Then come the dots from registers, and last those whose operand
/// the consumers must exchange. Several products that go to memory would not
/// fit the registers together, so each of those is finished before the next.
static void sortBody(ForOp loop) {
  Block *body = loop.getBody();
  if (!llvm::all_of(*body,
                    [](Operation &op) {
                      return isWrite(&op) || isa<SpanOp, QueueOp, SkipOp>(op) ||
                             isMemoryEffectFree(&op);
                    }) ||
      listOps<ForOp>(loop).size() > 1)
    return;
  auto order = llvm::to_vector_of<Operation *>(body->getOps<SpanOp>());
  llvm::append_range(order, body->getOps<SkipOp>());
  // A turn in a queue is awaited only once there is something to write.
  auto addWrite = [&](Operation *write) {
    for (Value operand : write->getOperands())
      order.push_back(operand.getDefiningOp());
    llvm::append_range(order, body->getOps<QueueOp>());
    order.push_back(write);
  };
  std::multimap<int64_t, Operation *> byCost;
  for (Operation *write : listWrites(loop))
    if (isMatrix(write->getOperand(0).getType()) && !scattersScores(write))
      byCost.emplace(countDotsInto(write), write);
  if (byCost.size() > 1)
    llvm::for_each(llvm::make_second_range(byCost), addWrite);

  SmallVector<Operation *> early, late, exchanged;
  for (DotOp dot : body->getOps<DotOp>())
    if (countDotsInto(dot) == 0)
      early.push_back(dot);
    else
      (isResultOf<TransposeOp>(dot.getLhs()) ? exchanged : late).push_back(dot);
  late.append(exchanged);
  // The more dots wait for one, the sooner it starts.
  auto countWaiting = [&](Operation *first) {
    return llvm::count_if(late, [&](Operation *dot) {
      return getSourcesIn(body, dot->getOperands())
          .contains(first->getResult(0));
    });
  };
  llvm::sort(early, [&](Operation *x, Operation *y) {
    auto first = countWaiting(x), second = countWaiting(y);
    return first != second ? first > second : x->isBeforeInBlock(y);
  });
  order.append(early);
  // Several tests of one product become a word of bits, which frees the
  // product.
  for (arith::OrIOp mask : body->getOps<arith::OrIOp>())
    if (countDotsInto(mask) == 1)
      order.push_back(mask);
  for (Operation *dot : late)
    order.push_back(dot->getOperand(0).getDefiningOp());
  llvm::append_range(order,
                     llvm::make_filter_range(listWrites(loop), scattersScores));
  for (ReduceOp sum : body->getOps<ReduceOp>())
    if (isScores(sum.getSource()))
      order.push_back(sum);
  for (Operation *dot : late) {
    order.push_back(dot);
    if (dot->hasOneUse() && isa<arith::AddFOp>(*dot->user_begin()))
      order.push_back(*dot->user_begin());
  }
  llvm::for_each(listWrites(loop), addWrite);
  reorder(*body, order);
}

void gradient::polish(KernelOp kernel) {
  hoistInvariants(kernel);
  tidy(kernel);
  for (ForOp loop : listOps<ForOp>(kernel))
    for (size_t i = 0; i < loop.getNumResults(); ++i) {
      while (hoistLinear(loop, i))
        ;
      if (auto next = loop.getYielded()[i].getDefiningOp<arith::AddFOp>())
        addInTurn(next);
    }
  tidy(kernel);
  llvm::for_each(listOps<ForOp>(kernel), sortBody);
}

void gradient::polishLoops(Draft &draft, KernelOp) {
  llvm::for_each(llvm::drop_begin(draft.getKernels()), polish);
}
