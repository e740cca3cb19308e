//===- SumTelescopes.cpp - Turns a user's own online softmax into sums ----===//
//
//   for { %m' = maximum %m, %x                for { %m' = maximum %m, %x
//         %l' = %l * exp(%m - %m')      =>          %l' = %l + exp(%x - M) }
//               + exp(%x - %m') }             %l * exp(M - %m)
//
// M is the final maximum, as a constant. The last factor is 1, and gives the
// maximum its gradient without a sum over the blocks.
//
//===----------------------------------------------------------------------===//

#include "Weights.h"
#include "attn/Dialect/Attn/Analysis/Telescopes.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// The op that puts a saved value in place of this one, or null.
static DetachOp findSaved(Value result) {
  for (Operation *user : result.getUsers())
    if (auto saved = dyn_cast<DetachOp>(user);
        saved && saved.getStandIn() == result)
      return saved;
  return nullptr;
}

/// The tile that an extreme is taken of.
static Value getCandidates(const Telescope::Update &update) {
  Value term = update.terms[0]->get();
  auto reduce = term.getDefiningOp<ReduceOp>();
  return reduce ? reduce.getSource() : term;
}

/// The forward pass took its extreme from the rounded product.
static void keepRounded(Value candidates) {
  for (Value source :
       getSources(candidates, std::not_fn(isResultOf<arith::SelectOp>)))
    if (auto product = source.getDefiningOp<arith::MulFOp>())
      product->setAttr(kRoundedAttribute, UnitAttr::get(source.getContext()));
}

namespace {
class Summer {
public:
  Summer(Draft &draft, ForOp loop, const Telescope &telescope)
      : draft(draft), loop(loop), telescope(telescope), b(loop.getLoc(), loop),
        changed(getDependents(loop.getCarried(),
                              [](OpOperand &) { return true; })) {}
  void run();

private:
  using Update = Telescope::Update;

  void findFinals();
  bool staysInRange(arith::TruncFOp cast);
  LazyCopy copyBody(ValueRange before, ValueRange after, const Update &update);
  Value rescale(ValueRange before, ValueRange after, const Update &update);
  Value getTerms(const Update &update);
  void replaceResults();

  Draft &draft;
  ForOp loop;
  const Telescope &telescope;
  TileBuilder b;
  /// What depends on the carried values.
  ValueSet changed;
  /// The loop's results as constants, and what the terms take in their place.
  Values finals, references;
  /// The extremes that get their gradients from the terms.
  ValueSet balanced;
};
} // namespace

/// Whether the cast holds its values even if no sum has divided them.
bool Summer::staysInRange(arith::TruncFOp cast) {
  auto quotient = cast.getIn().getDefiningOp<arith::DivFOp>();
  Operation *exp =
      (quotient ? quotient.getLhs() : cast.getIn()).getDefiningOp();
  auto less = isa_and_nonnull<math::ExpOp, math::Exp2Op>(exp)
                  ? exp->getOperand(0).getDefiningOp<arith::SubFOp>()
                  : nullptr;
  return !changed.contains(cast) || getElementTypeOrSelf(cast).isBF16() ||
         llvm::any_of(telescope.updates, [&](const Update &update) {
           return less && update.combiner == Combiner::Max &&
                  less.getLhs() == getCandidates(update);
         });
}

void Summer::findFinals() {
  Operation *again = b.clone(*loop);
  eraseWrites(again);
  LazyCopy copy{b, [&](Operation *op) {
                  return op->getBlock() == loop->getBlock() &&
                         loop->isBeforeInBlock(op);
                }};
  for (auto [result, own] : llvm::zip(loop.getResults(), again->getResults())) {
    DetachOp saved = findSaved(result);
    finals.push_back(b.detach(saved ? copy.get(saved.getValue()) : own));
  }
  references = finals;
  // Dividing once after the loop is cheaper.
  bool dropsSums =
      llvm::all_of(listOps<arith::TruncFOp>(loop),
                   [&](arith::TruncFOp cast) { return staysInRange(cast); });
  ValueSet varying =
      findVarying(loop->getParentOfType<KernelOp>(), draft.wanted);
  for (const Update &update : telescope.updates) {
    Value &reference = references[update.carried];
    if (update.combiner == Combiner::Sum) {
      reference = dropsSums ? b.splat(reference.getType(), 1) : reference;
      continue;
    }
    keepRounded(getCandidates(update));
    if (Operation *factor = findLearnedFactor(getCandidates(update), varying)) {
      emitRemark(factor->getLoc(), Cost::Multiple)
          << "the gradient of this factor needs that of the running maximum, "
             "which takes further loops; online_softmax takes only one";
      reference = b.detach(reference, again->getResult(update.carried));
      balanced.insert(reference);
    }
  }
}

/// A copy of the loop's body in which the carried values are `before`, and the
/// next ones of all but `update` are `after`.
LazyCopy Summer::copyBody(ValueRange before, ValueRange after,
                          const Update &update) {
  LazyCopy copy{b,
                [this](Operation *op) { return loop->isProperAncestor(op); }};
  copy.mapping.map(loop.getCarried(), before);
  copy.mapping.map(loop.getYielded(), after);
  copy.mapping.erase(loop.getYielded()[update.carried]);
  return copy;
}

/// A sum that belongs to the values `before`, as it is at those `after`.
Value Summer::rescale(ValueRange before, ValueRange after,
                      const Update &update) {
  LazyCopy copy = copyBody(before, after, update);
  for (OpOperand *term : update.terms) {
    Operation *sum = term->getOwner();
    copy.mapping.map(sum->getResult(0),
                     copy.get(sum->getOperand(1 - term->getOperandNumber())));
  }
  return copy.get(loop.getYielded()[update.carried]);
}

/// What a block adds to the sum, at the references.
Value Summer::getTerms(const Update &update) {
  LazyCopy copy = copyBody(references, references, update);
  copy.needsCopy = [&](Operation *op) {
    return changed.contains(op->getResult(0));
  };
  OpOperand *first = update.terms.front();
  copy.mapping.map(first->getOwner()->getResult(0), copy.get(first->get()));
  return copy.get(loop.getYielded()[update.carried]);
}

/// Each result keeps its value, and has the slope of its sum, rescaled from the
/// references to the other results.
void Summer::replaceResults() {
  SmallVector<SmallVector<OpOperand *>> uses;
  for (Value result : loop.getResults()) {
    DetachOp saved = findSaved(result);
    uses.push_back(llvm::to_vector(llvm::make_pointer_range(
        (saved ? saved.getResult() : result).getUses())));
  }
  b.setInsertionPointAfter(loop);
  Values from = references, known = finals, to = finals;
  for (const Update &update : telescope.updates) {
    size_t i = update.carried;
    Value slope = loop.getResult(i);
    // A row without terms must not make the factors NaN.
    Value isEmpty = b.equal(finals[i], getIdentity(update.combiner));
    known[i] = b.where(isEmpty, 1.0, finals[i]);
    if (update.combiner == Combiner::Sum) {
      Values before = known;
      before[i] = finals[i];
      Value sum = b.detach(rescale(before, from, update), slope);
      before = from;
      before[i] = sum;
      slope = rescale(before, to, update);
      from[i] = from[i] == finals[i] ? known[i] : from[i];
    } else if (balanced.contains(references[i])) {
      from[i] = b.detach(known[i], slope = references[i]);
    } else {
      from[i] = known[i];
      slope = telescope.extremesCancel ? Value() : slope;
    }
    to[i] = b.detach(known[i], slope);
    for (Value result = b.detach(finals[i], slope); OpOperand *use : uses[i])
      use->set(result);
  }
}

void Summer::run() {
  findFinals();
  Values inits = loop.getInits(), nexts = loop.getYielded();
  for (const Update &update : telescope.updates) {
    size_t i = update.carried;
    if (update.combiner != Combiner::Sum)
      continue;
    b.setLoc(nexts[i].getLoc());
    b.setInsertionPoint(loop);
    if (getConstantNumber(inits[i]) != 0)
      inits[i] = rescale(loop.getInits(), references, update);
    b.setInsertionPoint(loop.getBody()->getTerminator());
    nexts[i] = b.plus(loop.getCarried()[i], getTerms(update));
  }
  replaceResults();
  loop.getInitsMutable().assign(inits);
  loop.getBody()->getTerminator()->setOperands(nexts);
}

void gradient::sumTelescopes(Draft &draft, KernelOp kernel) {
  // These stores only kept results alive that nothing else read.
  eraseWrites(kernel, [&](Operation *write) {
    auto known = write->getOperand(0).getDefiningOp<DetachOp>();
    return known && llvm::is_contained(draft.saved, getTarget(write)) &&
           isResultOf<ForOp>(known.getStandIn());
  });
  for (ForOp loop : listOps<ForOp>(kernel))
    if (std::optional<Telescope> telescope = Telescope::of(loop))
      Summer(draft, loop, *telescope).run();
  hoistInvariants(kernel);
  tidy(kernel);
}
