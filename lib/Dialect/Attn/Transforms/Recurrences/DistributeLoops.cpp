//===- DistributeLoops.cpp - Takes a recurrence apart ---------------------===//
//
//   forall %h {                      forall %h, %c { store f(%k), %kept }
//     for %c carrying %s {           forall %h, %strip {
//       %x = f(%k[%c])         =>      for %c carrying %s {
//       store g(%s, %x)                  store %s, %tape
//       yield h(%s, %x)                  yield h(%s, load %kept) } }
//   } }                              forall %h, %c {
//                                      store g(load %tape, load %kept) }
//
// Only what both follows from the state and feeds it must run in order. What
// does not follow from it runs *ahead*, for all blocks at once. What does not
// feed it runs *behind*, unless each strip of the state can do its own share.
// Carried values that need each other's results are taken in turn.
//
//===----------------------------------------------------------------------===//

#include "Parts.h"
#include "Strips.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/Transforms/Ordinals.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

namespace mlir::attn {
#define GEN_PASS_DEF_DISTRIBUTELOOPSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// A bit for each carried value of a loop.
using Group = llvm::SmallBitVector;

/// The carried values on which `roots` depend.
static Group findGroup(ForOp loop, ValueRange roots) {
  ValueSet sources = getSources(roots);
  Group group(loop.getNumResults());
  for (auto [i, carried] : llvm::enumerate(loop.getCarried()))
    group[i] = sources.contains(carried) || sources.contains(loop.getResult(i));
  return group;
}

/// What a write needs, with the branches and inner loops around it.
static Values getNeeds(ForOp loop, Operation *write) {
  Block *block = loop->isAncestor(write) ? loop.getBody() : loop->getBlock();
  return getInputs(block->findAncestorOpInBlock(*write)).takeVector();
}

static bool hasMatrix(ForOp loop, const Group &group) {
  return llvm::any_of(group.set_bits(), [&](unsigned i) {
    return isMatrix(loop.getResultTypes()[i]);
  });
}

/// Whether the loop does more with a carried value than pass it on to itself.
static bool isWatched(ForOp loop, unsigned carried) {
  Values roots = loop.getYielded();
  roots.erase(roots.begin() + carried);
  for (Operation *write : listWrites(loop))
    roots.append(getNeeds(loop, write));
  return findGroup(loop, roots)[carried];
}

/// Among the carried matrices that are no mere sums, the one that needs the
/// fewest others. Null if there is none.
static BlockArgument findState(ForOp loop) {
  BlockArgument state;
  ValueSet operands;
  for (DotOp dot : loop.getOps<DotOp>())
    operands.insert_range(getSources({dot.getLhs(), dot.getRhs()}));
  for (auto [i, carried] : llvm::enumerate(loop.getCarried()))
    if (isMatrix(carried.getType()) &&
        (operands.contains(carried) || isWatched(loop, i)) &&
        (!state ||
         findGroup(loop, carried).count() < findGroup(loop, state).count()))
      state = carried;
  return state;
}

/// The carried values that run next: first the vectors that others wait for,
/// then a state, and at last all that is left.
static Group chooseGroup(ForOp loop, BlockArgument state) {
  if (!state)
    return Group(loop.getNumResults(), true);
  Group vectors(loop.getNumResults());
  for (auto [i, carried] : llvm::enumerate(loop.getCarried()))
    if (Group own = findGroup(loop, carried);
        !hasMatrix(loop, own) && isWatched(loop, i))
      vectors |= own;
  return vectors.any() ? vectors : findGroup(loop, state);
}

/// Divides what `roots` need of a block into what follows from `seeds`, and
/// what meets that.
static std::pair<ValueSet, ValueSet> findChain(ForOp loop, ValueRange seeds,
                                               ValueRange roots) {
  DenseSet<Value> following(llvm::from_range, seeds);
  auto follows = [&](Value value) { return following.contains(value); };
  for (Operation &op : *loop.getBody())
    if (llvm::any_of(getInputs(&op), follows))
      following.insert_range(op.getResults());
  ValueSet chain, inputs;
  for (Value value : getSourcesIn(loop.getBody(), roots, [&](Operation *op) {
         return follows(op->getResult(0));
       }))
    (follows(value) ? chain : inputs).insert(value);
  return {chain, inputs};
}

/// The computed tiles of floats behind `inputs`.
static Values findWorthKeeping(ForOp loop, const ValueSet &inputs) {
  auto isMadeAgain = [](Operation *op) {
    return isa<BroadcastOp, TransposeOp, arith::ExtFOp>(op) ||
           llvm::none_of(op->getResults(), [](Value result) {
             return isReal(result) && isTile(result.getType());
           });
  };
  return llvm::filter_to_vector<6>(
      getSourcesIn(loop.getBody(), inputs.getArrayRef(), isMadeAgain),
      [&](Value value) {
        Operation *op = value.getDefiningOp();
        return op && op->getBlock() == loop.getBody() && !isMadeAgain(op) &&
               !isa<LoadOp>(op) && isReal(value) &&
               !isEightBit(value.getType());
      });
}

namespace {
/// The writes that the part for one group of carried values does itself.
struct Turn {
  explicit Turn(ForOp loop);

  Group group;
  Writes own;
  /// What runs ahead of it.
  Writes ahead;
  ValueSet inputs;
};
} // namespace

Turn::Turn(ForOp loop) {
  BlockArgument state = findState(loop);
  group = chooseGroup(loop, state);
  if (state && (!hasMatrix(loop, group) || !Strips::of(state, {})))
    state = nullptr;
  Writes inside, independent, after;
  Values roots, needs;
  for (Operation *write : listWrites(loop->getParentOp())) {
    Group needed = findGroup(loop, getNeeds(loop, write));
    if (loop->isAncestor(write))
      (needed.any() ? inside : independent).push_back(write);
    else if (needed.any() && needed.reset(group).none())
      after.push_back(write);
  }
  for (unsigned i : group.set_bits())
    roots.push_back(loop.getYielded()[i]);
  for (Operation *write : inside)
    needs.append(getNeeds(loop, write));

  // If anything must run behind, the loop is shortest with nothing else in it.
  bool takesAll =
      group.all() &&
      (state ? Strips::of(state, inside).has_value()
             : llvm::none_of(
                   findChain(loop, loop.getCarried(), needs).first,
                   [](Value value) { return isMatrix(value.getType()); }));
  if (takesAll) {
    own = inside;
    roots.append(needs);
  }
  if (takesAll || (group.all() && !state))
    ahead = independent;
  for (Operation *write : after)
    if (own.push_back(write); state && !Strips::of(state, own))
      own.pop_back();
  std::optional<Strips> strips = state ? Strips::of(state, own) : std::nullopt;
  inputs = strips ? strips->shared
                  : findChain(loop, loop.getCarried(), roots).second;
}

/// What the rest may want of a group: each value in the loop and after it. Also
/// the roundings of that value and of the products on its way, which save dots.
static Values listOffers(ForOp loop, const Group &group) {
  Values offers, nexts;
  for (unsigned i : group.set_bits()) {
    offers.append({loop.getCarried()[i], loop.getResult(i)});
    nexts.push_back(loop.getYielded()[i]);
  }
  ValueSet chain = findChain(loop, loop.getCarried(), nexts).first;
  auto isOfState = [&](Value wide) {
    auto negated = wide.getDefiningOp<arith::NegFOp>();
    return chain.contains(negated ? negated.getOperand() : wide) &&
           llvm::is_contained(loop.getResultTypes(), wide.getType());
  };
  for (arith::TruncFOp rounded : loop.getOps<arith::TruncFOp>())
    if (Value wide = rounded.getIn();
        !isEightBit(rounded.getType()) &&
        (isOfState(wide) || (chain.contains(wide) && isResultOf<DotOp>(wide))))
      offers.push_back(rounded);
  return offers;
}

/// Gives each block of a loop that carries nothing a parallel iteration.
static void parallelize(ForOp loop) {
  auto work = cast<ForallOp>(loop->getParentOp());
  TileBuilder b(work.getLoc(), work);
  LazyCopy copy{b, [&](Operation *op) { return work->isAncestor(op); }};
  ValueSet bounds = getSources(loop.getDomains());
  Values items[2], domains[2];
  for (auto [item, domain] :
       llvm::zip(work.getBody()->getArguments(), work.getDomains())) {
    items[!bounds.contains(item)].push_back(item);
    domains[!bounds.contains(item)].push_back(domain);
  }
  // A loaded bound makes this a nested loop, whose length each claim looks up.
  if (!items[0].empty())
    copy.mapping.map(items[0], b.enterParallel(domains[0]));
  Value blocks = copy.get(loop.getDomains()[0]);
  blocks.getDefiningOp<DomainOp>().setReversed(false);
  copy.mapping.map(join(items[1], loop.getItems()),
                   b.enterParallel(join(domains[1], blocks)));
  for (Operation &op : loop.getBody()->without_terminator())
    copy.clone(&op);
  work.erase();
}

/// The inverse can then run ahead.
static void separateInverses(ForOp loop) {
  for (SolveOp solve : llvm::to_vector(loop.getOps<SolveOp>())) {
    TileBuilder b(solve.getLoc(), solve);
    multiplyByInverse(solve, InvertOp::create(b, solve.getMatrix()));
  }
}

/// If operand `i` is a loaded tile times a vector, moves the vector to the
/// other side, so that no part must keep that product. In bf16, either side has
/// the range for it.
static void moveVector(DotOp dot, unsigned i) {
  Value operand = dot.getOperand(i), other = dot.getOperand(1 - i);
  auto flipped = operand.getDefiningOp<TransposeOp>();
  auto rounded = (flipped ? flipped.getSource() : operand)
                     .getDefiningOp<arith::TruncFOp>();
  auto product =
      rounded ? rounded.getIn().getDefiningOp<arith::MulFOp>() : nullptr;
  if (!product || dot.getAcc() || !getElementTypeOrSelf(operand).isBF16())
    return;
  unsigned side = isResultOf<BroadcastOp>(product.getLhs());
  auto widened = product.getOperand(side).getDefiningOp<arith::ExtFOp>();
  Value vector = getUnrepeated(product.getOperand(1 - side));
  if (!widened || !isResultOf<LoadOp>(widened.getIn()) ||
      widened.getIn().getType() != rounded.getType() ||
      !isTile(vector.getType()) || isMatrix(vector.getType()))
    return;
  TileBuilder b(dot.getLoc(), dot);
  Values operands = dot.getOperands();
  operands[i] = flipped ? b.transposed(widened.getIn()) : widened.getIn();
  vector = flipped ? b.transposed(vector) : vector;
  bool isSummed = getSide(vector.getType(), 1 - i).size > 1;
  if (auto cast = other.getDefiningOp<arith::TruncFOp>(); isSummed)
    operands[1 - i] =
        b.convert(b.times(cast ? cast.getIn() : other, b.transposed(vector)),
                  b.getBF16Type());
  Value result = DotOp::create(b, operands[0], operands[1]);
  dot.replaceAllUsesWith(isSummed ? result : b.times(result, vector));
}

static void prepareToDistribute(KernelOp kernel) {
  for (DetachOp detach : listOps<DetachOp>(kernel))
    detach.replaceAllUsesWith(detach.getValue());
  ForOp loop = findOnlyLoop(kernel);
  separateInverses(loop);
  BlockArgument state = findState(loop);
  if (std::optional<Strips> strips =
          state ? Strips::of(state, {}) : std::nullopt)
    for (DotOp dot : llvm::to_vector(loop.getOps<DotOp>()))
      for (unsigned i : {0, 1})
        if (strips->shared.contains(dot.getOperand(i)) &&
            !strips->shared.contains(dot.getOperand(1 - i)))
          moveVector(dot, i);
  tidy(kernel);
  markStretches(kernel);
}

/// Whether the order of the kernel's writes does not matter.
static bool hasFreeWrites(KernelOp kernel) {
  Writes writes = listWrites(kernel);
  return llvm::all_of(writes, [&](Operation *first) {
    return llvm::all_of(writes, [&](Operation *second) {
      return getStorage(first->getOperand(1)) !=
                 getStorage(second->getOperand(1)) ||
             (isAdding(first) && isAdding(second)) ||
             (isa<StoreOp>(first) && isa<StoreOp>(second) &&
              !first->getOperand(1).getDefiningOp() &&
              !mayOverwrite(cast<StoreOp>(first), cast<StoreOp>(second)));
    });
  });
}

StringRef attn::whyNotDistribute(KernelOp kernel) {
  if (llvm::any_of(listWrites(kernel),
                   [](Operation *write) { return write->hasAttr("ordered"); }))
    return "its gradient is summed in a fixed order, for bits that repeat";
  if (kernel.getUpdated())
    return "the kernel updates an output in place";
  ForOp loop = findOnlyLoop(kernel);
  if (!loop || kernel.getRuns() || loop.getSplit() ||
      loop.getDomains().size() > 1 || !getAxis(loop.getItems()[0]) ||
      !isa<KernelOp>(loop->getParentOp()->getParentOp()) ||
      containsOp<SpanOp, PrintOp, QueueOp, SkipOp>(kernel))
    return "the kernel is not just one parallel loop around one loop over "
           "tiles";
  if (llvm::any_of(listOps<DomainOp>(kernel),
                   [](DomainOp domain) { return !!domain.getOpen(); }))
    return "the size of a range is not pinned; try size=64";
  if (!llvm::all_of(loop.getCarried(), isReal))
    return "it carries an integer, a truth value or a softmax";
  if (!hasFreeWrites(kernel))
    return "two of its stores might reach one place; index each by the range "
           "itself, and store each output once";
  OwningOpRef<ModuleOp> scratch = ModuleOp::create(kernel.getLoc());
  KernelOp copy = kernel.clone();
  setChip(*scratch, getChip(kernel));
  scratch->push_back(copy);
  prepareToDistribute(copy);
  loop = findOnlyLoop(copy);
  if (!loop || !containsOp<DotOp>(loop) || !findState(loop) ||
      !Strips::of(findState(loop), {}))
    return "the compiler finds no side of the state, or of its gradient, whose "
           "positions pass only through dots and elementwise work without "
           "mixing; if an inner loop reads the state, write out its steps";
  ScalarBuilder host(loop.getLoc(), loop->getParentOp());
  if (getDomain(loop.getItems()[0]).getAligned() &&
      !canNumber(host, loop.getItems()[0]))
    return "its bounds are loaded and its tiles are aligned";
  if (!llvm::all_of(
          join(getLoopIndices(loop, /*parallel=*/true), loop.getItems()),
          [&](Value item) { return canNumber(host, item); }))
    return "its loaded bounds are neither offsets[b] and offsets[b + 1], nor "
           "those of an entry of the batch";
  return {};
}

ForOp attn::findRecurrence(KernelOp kernel) {
  for (ForOp loop : listOps<ForOp>(kernel)) {
    auto isState = [](Type type) {
      return isMatrix(type) && !getSide(type, 0).axis && !getSide(type, 1).axis;
    };
    if (loop.getDomains().size() == 1 && getAxis(loop.getItems()[0]) &&
        llvm::any_of(loop.getResultTypes(), isState) &&
        containsOp<DotOp>(loop) && !containsOp<SoftmaxStepOp>(loop))
      if (BlockArgument state = findState(loop);
          state && isState(state.getType()))
        return loop;
  }
  return {};
}

/// Whether a dot or a reduction leads to `value`, and for a matrix
/// through matrices alone.
static bool isCostly(Value value) {
  auto isOtherKind = [&](Value source) {
    return isa<BlockArgument>(source) ||
           (isMatrix(value.getType()) && !isMatrix(source.getType()));
  };
  return llvm::any_of(getSources(value, isOtherKind), [&](Value source) {
    return !isOtherKind(source) && isResultOf<DotOp, ReduceOp>(source);
  });
}

/// Its operands would then take registers that its sums need.
static bool takesCostlyTiles(ForOp inner) {
  return llvm::any_of(getInputs(inner), [](Value input) {
    return isMatrix(input.getType()) && isCostly(input);
  });
}

/// The next values of all that the loop carries, but for mere sums.
static Values listOrderedNexts(ForOp loop) {
  Values nexts;
  for (auto [i, next] : llvm::enumerate(loop.getYielded()))
    if (isWatched(loop, i) || (findState(loop) && isMatrix(next.getType())))
      nexts.push_back(next);
  return nexts;
}

/// An inner loop that follows from no carried value. Its sums leave no room for
/// a block's other dots, and it is not worth running twice.
static ForOp findInnerLoop(ForOp loop) {
  ValueSet needed = getSources(listOrderedNexts(loop));
  for (ForOp inner : loop.getOps<ForOp>()) {
    bool canWait = !needed.empty() && takesCostlyTiles(inner) &&
                   llvm::none_of(inner.getResults(), [&](Value result) {
                     return needed.contains(result);
                   });
    if (containsOp<DotOp>(inner) && listWrites(inner).empty() && !canWait &&
        llvm::all_of(inner.getResults(), isReal) &&
        findGroup(loop, inner.getResults()).none())
      return inner;
  }
  return {};
}

/// Leaves only the inner loop, and what follows from it. All other dots get a
/// part, which runs first. False if that took only a portion of them.
static bool addAllBut(Parts &parts, ForOp loop, ForOp inner) {
  Writes own;
  Values roots = loop.getYielded();
  for (Operation *write : listWrites(loop)) {
    Values needs = getNeeds(loop, write);
    if (findChain(loop, inner.getResults(), needs).first.empty())
      own.push_back(write);
    else
      roots.append(needs);
  }
  ValueSet inputs =
      findChain(loop, join(inner.getResults(), loop.getCarried()), roots)
          .second;
  inputs.insert_range(getInputs(inner));
  auto isMadeAgain = [](Operation *op) {
    return isa<BroadcastOp, TransposeOp>(op) || !isCostly(op->getResult(0));
  };
  return addPortion(
      parts, loop, own,
      llvm::filter_to_vector(
          getSourcesIn(loop.getBody(), inputs.getArrayRef(), isMadeAgain),
          [&](Value value) {
            return isDefinedIn(value, loop) && isReal(value) &&
                   value.getDefiningOp() && !isMadeAgain(value.getDefiningOp());
          }));
}

/// Takes one step, after which less is left of the loop.
static void addNextPart(Parts &parts, KernelOp rest, ForOp loop) {
  ForOp inner = findInnerLoop(loop);
  if (inner && takesCostlyTiles(inner) && listOrderedNexts(loop).empty()) {
    if (!addAllBut(parts, loop, inner) || !(loop = findOnlyLoop(rest)))
      return;
  } else if (inner) {
    Writes tapes;
    for (Operation *user : inner->getUsers())
      if (isa<StoreOp>(user) && cast<StoreOp>(user).getTape())
        tapes.push_back(user);
    return parts.add("inner", tapes, inner.getResults());
  }
  if (loop.getNumResults() == 0) {
    // An inner loop is not worth running twice.
    if (inner)
      parts.add("inner", listWrites(loop), {});
    else
      addPortion(parts, loop, listWrites(loop), {});
    return;
  }
  Turn first(loop);
  parts.add("ahead", first.ahead, findWorthKeeping(loop, first.inputs));
  loop = findOnlyLoop(rest);
  Turn turn(loop);
  parts.add("carry", turn.own, listOffers(loop, turn.group));
}

static std::optional<Strips> findStrips(KernelOp part) {
  ForOp loop = findOnlyLoop(part);
  BlockArgument state = loop ? findState(loop) : nullptr;
  return state ? Strips::of(state, listWrites(part)) : std::nullopt;
}

/// Has `few` run in a call with at most `most` parallel iterations, and `many`
/// in any other. All still have their loops.
static void chooseByCount(Parts &parts, ArrayRef<KernelOp> few, KernelOp many,
                          int64_t most) {
  for (KernelOp kernel : llvm::concat<const KernelOp>(few, ArrayRef(many))) {
    auto work = cast<ForallOp>(getWork(kernel));
    TileBuilder b(work.getLoc(), work.getBody()->getTerminator()),
        host(work.getLoc(), work);
    Value isFew = host.le(
        numberItems(b, host, work.getBody()->getArguments()).count, most);
    StringAttr runs = parts.nameSize("runs");
    DefineOp::create(host, runs,
                     host.widen(kernel == many ? host.invert(isFew) : isFew));
    kernel.setRunsAttr(runs);
  }
}

/// Parts pass tiles through memory, and strips on different SMs each read the
/// tiles that they share. Both pay only while SMs are idle. So a call with many
/// iterations runs a copy that is `whole`, or else one with wider strips.
static void distribute(KernelOp rest, SmallVectorImpl<KernelOp> &carriers) {
  auto module = rest->getParentOfType<ModuleOp>();
  bool suitsWhole = rest->removeAttr(kSuitsWhole) != nullptr;
  OwningOpRef<KernelOp> whole = suitsWhole ? rest.clone() : nullptr;
  int64_t sms = getChip(rest).sms * 3 / 4;
  prepareToDistribute(rest);
  Parts parts(rest);
  while (ForOp loop = findOnlyLoop(rest))
    addNextPart(parts, rest, loop);
  parts.add("rest", listWrites(rest), {});

  SmallVector<KernelOp> pruned = llvm::to_vector(parts.prune()), spread;
  if (whole) {
    carriers.push_back(parts.addCopy(whole.get(), pruned.back(), "whole"));
    chooseByCount(parts, pruned, carriers.back(), sms / 2);
  }
  for (KernelOp part : pruned) {
    ForOp loop = findOnlyLoop(part);
    if (loop && loop.getNumResults() == 0) {
      parallelize(loop);
    } else if (std::optional<Strips> strips = findStrips(part)) {
      if (!whole && strips->suitTwoConsumers()) {
        KernelOp wide = parts.addCopy(part, part, "carry_wide");
        chooseByCount(parts, part, wide, sms * kConsumerRows / strips->width);
        carriers.push_back(wide);
        if (std::optional<Strips> own = findStrips(wide))
          own->spread(2 * kConsumerRows);
      }
      strips->spread(kConsumerRows);
      spread.push_back(part);
    }
  }
  parts.finish();
  carriers.append(spread);
  for (KernelOp part : spread)
    transposeTemporaries(module, part);
}

/// That is all that may be left of a recurrence's forward pass in a gradient.
static bool fillsOnlyTapes(KernelOp kernel) {
  ForOp loop = findOnlyLoop(kernel);
  return loop && loop.getNumResults() == 0 &&
         llvm::all_of(listWrites(kernel), [&](Operation *write) {
           return write->getParentOp() == loop && write->hasAttr("tape");
         });
}

namespace {
struct DistributeLoops : attn::impl::DistributeLoopsPassBase<DistributeLoops> {
  void runOnOperation() override {
    SmallVector<KernelOp> kernels = getKernels(getOperation());
    if (kernels.size() > 1 && !getProgram(getOperation()))
      return;
    SmallVector<KernelOp> carriers;
    for (KernelOp kernel : kernels)
      if (!kernel.getSchedule() &&
          (canDistribute(kernel) || fillsOnlyTapes(kernel)))
        distribute(kernel, carriers);
    if (!carriers.empty() && getChip(getOperation()).hasTma)
      overlapParts(getProgram(getOperation()), carriers);
  }
};
} // namespace
