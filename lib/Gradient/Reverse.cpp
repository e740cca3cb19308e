//===- Reverse.cpp - Runs blocks, loops and branches backwards ------------===//
//
//   %x = load %in[%i]                     %x = load %in[%i]
//   store exp %x, %out[%j]       =>       %d = load %d_out[%j]
//                                         store %d * exp %x adds, %d_in[%i]
//
// A loop that only adds runs again in the same order. Any other runs backwards,
// and carries the gradients of its carried values.
//
//===----------------------------------------------------------------------===//

#include "Rules.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

static void reverseBlock(Scope &scope, Block &block);

static bool hasGradient(Scope &scope, Operation *op) {
  return llvm::any_of(
             op->getResults(),
             [&](Value result) { return scope.cotangents.contains(result); }) ||
         llvm::any_of(listOps<StoreOp>(op), [&](StoreOp store) {
           return scope.draft.given.contains(getTarget(store)) &&
                  scope.varying.contains(store.getValue());
         });
}

/// Clones `op` without its stores. A copy of a loop around it may have mapped
/// its inner values already, and MLIR would then leave out those block
/// arguments.
static Operation *computeAgain(OpBuilder &b, Operation *op,
                               IRMapping &mapping) {
  for (Value inner : listValues(op))
    mapping.erase(inner);
  Operation *copy = b.clone(*op, mapping);
  eraseWrites(copy);
  return copy;
}

/// Computes a block's values again. What no rule asks for is deleted later.
static void copyBlock(Scope &scope, Block &block) {
  TileBuilder &b = scope.b;
  for (Operation &op : block.without_terminator())
    if (isTape(&op)) {
      Value kept = reload(b, cast<StoreOp>(op), scope.primal);
      auto narrowed = op.getOperand(0).getDefiningOp<arith::TruncFOp>();
      scope.primal.map(op.getOperand(0), kept);
      if (narrowed)
        scope.primal.map(narrowed.getIn(), b.convert(kept, b.getF32Type()));
    } else if (!isWrite(&op)) {
      computeAgain(b, &op, scope.primal);
    }
}

/// The view of a tensor's gradient that `view` is of the tensor.
static Value getGradientView(Draft &draft, Value view) {
  KernelOp kernel = view.getParentRegion()->getParentOfType<KernelOp>();
  const Gradients &names = kernel.isOutput(view) ? draft.given : draft.wanted;
  return draft.getTensorLike(view, names.lookup(kernel.getArgumentName(view)));
}

static void reverseStore(Scope &scope, StoreOp store) {
  TileBuilder &b = scope.b;
  Value value = store.getValue();
  auto d = LoadOp::create(b, value.getType(),
                          getGradientView(scope.draft, store.getView()),
                          scope.getAll(store.getIndices()));
  d.setLender(llvm::is_contained(scope.lenders, store));
  scope.give(value, Cotangent{b.spread(b.convert(d, b.getF32Type()),
                                       getGradientType(value.getType()))});
}

/// A gradient belongs to the indices of its load, and is summed over all
/// others.
static void reverseLoad(Scope &scope, Operation *load) {
  TileBuilder &b = scope.b;
  Value view = getGradientView(scope.draft, load->getOperand(0));
  Values indices = scope.getAll(load->getOperands().drop_front());
  if (!isTile(load->getResult(0).getType()))
    indices.back() = b.wholeRange(indices.back(), 1);
  Value d = scope.getGradient(load->getResult(0));
  if (isa<GatherOp>(load))
    ScatterOp::create(b, d, view, indices);
  else
    StoreOp::create(b, d, view, indices, /*adds=*/true);
}

static void reverseBranch(Scope &scope, scf::IfOp branch) {
  TileBuilder &b = scope.b;
  // A dot passes its gradient to what its operand is the transpose of.
  Values captured = llvm::filter_to_vector<6>(
      getSources(getInputs(branch).getArrayRef(),
                 std::not_fn(isResultOf<TransposeOp>)),
      [&](Value value) { return scope.varying.contains(value); });
  auto types = llvm::map_to_vector(
      captured, [](Value value) { return getGradientType(value.getType()); });
  auto back =
      scf::IfOp::create(b, types, scope.get(branch.getCondition()), true, true);
  ValueSet reached;
  for (auto [region, own] :
       llvm::zip(branch->getRegions(), back->getRegions())) {
    b.setInsertionPointToStart(&own.front());
    Scope side{scope.draft, b, scope.varying, scope.primal};
    if (!region.empty()) {
      copyBlock(side, region.front());
      for (auto [value, result] :
           llvm::zip(region.front().back().getOperands(), branch.getResults()))
        if (Cotangent d = scope.cotangents.lookup(result))
          side.give(value, d);
      reverseBlock(side, region.front());
    }
    reached.insert_range(llvm::make_first_range(side.cotangents));
    scf::YieldOp::create(b, llvm::map_to_vector(captured, [&](Value value) {
                           return side.getGradient(value);
                         }));
  }
  b.setInsertionPointAfter(back);
  for (auto [value, d] : llvm::zip(captured, back.getResults()))
    if (reached.contains(value))
      scope.give(value, Cotangent{.value = d, .mayBeUnused = true});
}

/// Finds the carried values of one iteration by running all those before it
/// again. A tape, where there is one, takes their place.
static void replayCarried(Scope &body, ForOp loop) {
  TileBuilder &b = body.b;
  Value item = body.get(loop.getItems()[0]);
  auto domain =
      cast<DomainOp>(b.clone(*body.get(loop.getDomains()[0]).getDefiningOp()));
  b.setInsertionPoint(domain);
  Values ends = getAxis(item) ? join(EndsOp::create(b, item).getResults())
                              : Values{item, b.add(item, 1)};
  domain.getReversed() ? domain.getStartMutable().assign(ends[1])
                       : domain.getStopMutable().assign(ends[0]);
  b.setInsertionPointAfter(domain);
  IRMapping mapping = body.primal;
  mapping.map(loop.getDomains()[0], domain.getResult());
  Operation *earlier = computeAgain(b, loop, mapping);
  cast<ForOp>(earlier).setReplays(true);
  body.primal.map(loop.getCarried(), earlier->getResults());
}

/// Where a state's gradient meets the state from a tape of 16 bits, it is
/// rounded alike. Then only the loop itself needs it in f32.
static void roundLikeTape(Value gradient, Value state) {
  auto widened = state.getDefiningOp<arith::ExtFOp>();
  for (OpOperand &use : llvm::make_early_inc_range(gradient.getUses()))
    if (Operation *user = use.getOwner();
        widened && isa<arith::MulFOp>(user) &&
        llvm::is_contained(user->getOperands(), state)) {
      TileBuilder b(user->getLoc(), user);
      use.set(arith::ExtFOp::create(
          b, gradient.getType(),
          b.convert(gradient, getElementTypeOrSelf(widened.getIn()))));
    }
}

static void reverseLoop(Scope &scope, ForOp loop) {
  TileBuilder &b = scope.b;
  auto isOrdered = [&](size_t i) {
    return scope.varying.contains(loop.getCarried()[i]) && !isSum(loop, i);
  };
  bool needsOrder = llvm::any_of(llvm::seq(loop.getNumResults()), isOrdered);
  auto domain =
      cast<DomainOp>(b.clone(*scope.get(loop.getDomains()[0]).getDefiningOp()));
  domain.setReversed(domain.getReversed() != needsOrder);
  Values finals;
  for (auto [i, result] : llvm::enumerate(loop.getResults()))
    finals.push_back(isOrdered(i) ? scope.getGradient(result) : Value());

  LoopBuilder back(b, domain.getResult());
  Scope body{scope.draft, b, scope.varying, scope.primal};
  body.primal.map(loop.getItems()[0], back.items[0]);
  if (needsOrder)
    replayCarried(body, loop);
  else
    for (auto [carried, init] : llvm::zip(loop.getCarried(), loop.getInits()))
      body.primal.map(carried, back.carry(scope.get(init)));
  copyBlock(body, *loop.getBody());

  // Each block of a sum gets the gradient of the whole.
  llvm::MapVector<Value, Value> receivers;
  for (auto [i, next] : llvm::enumerate(loop.getYielded())) {
    if (!needsOrder)
      back.setNext(body.get(loop.getCarried()[i]), body.get(next));
    if (finals[i])
      body.give(next, Cotangent{receivers[loop.getCarried()[i]] =
                                    back.carry(finals[i])});
    else if (Cotangent d = scope.cotangents.lookup(loop.getResult(i)))
      body.give(next, Cotangent{d.value, d.mask, d.factor});
  }
  reverseBlock(body, *loop.getBody());
  for (auto [carried, own] : receivers) {
    back.setNext(own, body.getGradient(carried));
    roundLikeTape(own, body.get(carried));
  }
  for (auto &[value, d] : body.cotangents)
    if (!isDefinedIn(value, loop)) {
      Value sum = receivers[value] = back.carryZeros(d.value.getType());
      back.setNext(sum, b.plus(sum, d.apply(b)));
    }
  back.finish();

  for (auto [i, init] : llvm::enumerate(loop.getInits()))
    if (Cotangent d = scope.cotangents.lookup(loop.getResult(i));
        d && !finals[i])
      scope.give(init, d);
  for (auto [value, own] : receivers)
    scope.give(isDefinedIn(value, loop) ? getIncomingValues(value)[0] : value,
               Cotangent{.value = back.getResult(own), .mayBeUnused = true});
}

static void reverseBlock(Scope &scope, Block &block) {
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(
           llvm::reverse(block.without_terminator())))) {
    if (!hasGradient(scope, op))
      continue;
    scope.b.setLoc(op->getLoc());
    if (auto store = dyn_cast<StoreOp>(op))
      reverseStore(scope, store);
    else if (auto loop = dyn_cast<ForOp>(op))
      reverseLoop(scope, loop);
    else if (auto branch = dyn_cast<scf::IfOp>(op))
      reverseBranch(scope, branch);
    else if (isa<LoadOp, GatherOp>(op))
      reverseLoad(scope, op);
    else if (!applyRule(scope, op) &&
             !std::exchange(scope.draft.hasFailed, true))
      op->emitOpError("has no rule for its gradient");
  }
}

void gradient::reverse(Draft &draft, KernelOp kernel) {
  Writes forwardWrites = listWrites(kernel);
  ValueSet varying = findVarying(kernel, draft.wanted);
  Block &work = *getWork(kernel).getBody();
  TileBuilder b(kernel.getLoc(), work.getTerminator());
  Scope scope{draft, b, varying};
  scope.lenders = llvm::filter_to_vector(listOps<StoreOp>(kernel), canLend);
  reverseBlock(scope, work);
  llvm::for_each(forwardWrites, std::mem_fn(&Operation::erase));
  for (KernelOp each : draft.getKernels())
    for (DetachOp detach : listOps<DetachOp>(each)) {
      detach.replaceAllUsesWith(detach.getValue());
      detach.erase();
    }
}
