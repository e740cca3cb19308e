//===- InvertLists.cpp - From a list of blocks to a table of all ----------===//
//
//   forall %rows {                        forall %rows { for %i {
//     for %i {                              %times[%rows, %list[%i]] += 1 } }
//       %cols = span %list[%i] * 128  =>  forall %rows { for %cols {
//       %d_k[%cols] += f                    %n = %times[%rows, %cols / 128]
//     }                                     skip %n == 0
//   }                                       %d_k[%cols] += f * %n } }
//
// The next steps can then give each block of keys to one parallel iteration.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

#include "attn/Dialect/Attn/Analysis/Polynomial.h"

#include <numeric>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

namespace {
/// A loop whose every iteration works on one block, of `size` positions from
/// `entry * size`, and below a limit that they share.
struct BlockList {
  static std::optional<BlockList> of(ForOp loop);
  bool findLimit(Value stop);
  bool isIdleOutside();
  /// What the block adds to the loop's sums.
  Values getTerms();
  /// The writes and skips of the block, in order.
  SmallVector<Operation *> getEffects();

  ForOp loop;
  /// The block as a span, or its ranges as the items of an inner loop.
  Value range;
  ForOp inner;
  Value start, entry;
  int64_t size = 0;
  /// If there is no limit, blocks are whole, and tensors end at the `extent`.
  Value limit;
  Attribute extent;
};
} // namespace

/// The extent of the axis that `use` indexes in a load or a store. Null for a
/// paged view.
static Attribute findExtent(OpOperand &use) {
  unsigned first = isWrite(use.getOwner()) + 1;
  Value view = use.getOwner()->getOperand(first - 1);
  return view.getDefiningOp()
             ? Attribute()
             : cast<ViewType>(view.getType())
                   .getExtents()[use.getOperandNumber() - first];
}

bool BlockList::findLimit(Value stop) {
  auto endsBlock = [&](Value bound) {
    Expander expander;
    return expander.expand(bound) ==
           expander.expand(start).plus(static_cast<double>(size));
  };
  if (endsBlock(stop)) {
    SetVector<Attribute> extents;
    for (OpOperand &use : range.getUses())
      if (isa<LoadOp, StoreOp>(use.getOwner()))
        extents.insert(findExtent(use));
    extent = extents.size() == 1 ? extents[0] : nullptr;
    return !!extent;
  }
  limit = inner ? Value() : stop;
  if (auto least = stop.getDefiningOp<arith::MinSIOp>())
    for (unsigned i : {0, 1})
      if (endsBlock(least.getOperand(i)))
        limit = least.getOperand(1 - i);
  return limit && !isDefinedIn(limit, loop);
}

Values BlockList::getTerms() {
  return llvm::map_to_vector<6>(loop.getResults(), [&](Value sum) {
    return inner ? getAddend(getAddend(sum)) : getAddend(sum);
  });
}

SmallVector<Operation *> BlockList::getEffects() {
  return llvm::filter_to_vector(
      llvm::make_pointer_range(*range.getParentBlock()),
      [&](Operation *op) { return isWrite(op) || (inner && isa<SkipOp>(op)); });
}

/// The table has no place for a block that lies outside the tensors. Its loads
/// give zeros, and its stores are dropped.
bool BlockList::isIdleOutside() {
  auto vanishes = [&](Value term) {
    return llvm::any_of(range.getUsers(), [&](Operation *load) {
      return isa<LoadOp>(load) &&
             isZeroWhere(loop, load->getResult(0), false, term);
    });
  };
  return llvm::all_of(getTerms(), vanishes) &&
         llvm::all_of(listWrites(loop), [&](Operation *write) {
           return write->getBlock() == range.getParentBlock() &&
                  (llvm::is_contained(getIndicesOf(write), range) ||
                   vanishes(write->getOperand(0)));
         });
}

std::optional<BlockList> BlockList::of(ForOp loop) {
  Values ranges = llvm::filter_to_vector<6>(listValues(loop), [](Value value) {
    return getAxis(value) && !isResultOf<ShiftOp>(value);
  });
  if (getAxis(loop.getItems()[0]) || ranges.size() != 1 ||
      getOwner(ranges[0])->getParentOp() != loop || !hasOnlyPlainSums(loop) ||
      !containsOp<DotOp>(loop))
    return {};
  BlockList list{loop, ranges[0], dyn_cast<ForOp>(getOwner(ranges[0]))};
  Operation *bounds = list.inner ? getDomain(list.range) : getOwner(list.range);
  list.start = bounds->getOperand(0);
  auto product = list.start.getDefiningOp<arith::MulIOp>();
  double size = product ? getConstantNumber(product.getRhs()).value_or(0) : 0;
  if (size <= 0 || size > INT32_MAX)
    return {};
  list.entry = product.getLhs();
  list.size = static_cast<int64_t>(size);
  auto isOfInner = [&](Value sum) {
    return getAddend(sum).getDefiningOp() == list.inner;
  };
  int64_t own = getSide(list.range).size;
  bool fills =
      !list.inner ? own == list.size
                  : (getDomain(list.range).getOpen() || list.size % own == 0) &&
                        hasOnlyPlainSums(list.inner) &&
                        llvm::all_of(loop.getResults(), isOfInner);
  if (!fills || list.size % kGradientBlock != 0 ||
      !list.findLimit(bounds->getOperand(1)) || !list.isIdleOutside() ||
      llvm::none_of(list.range.getUsers(), llvm::IsaPred<StoreOp>))
    return {};

  // The work may depend on the block, but not on its place in the list.
  Values roots = list.getTerms();
  for (Operation *effect : list.getEffects())
    llvm::append_range(roots, effect->getOperands());
  if (getSources(roots, [&](Value value) {
        return llvm::is_contained({list.range, list.start, list.entry}, value);
      }).contains(loop.getItems()[0]))
    return {};
  return list;
}

/// The scalar `value` of a loop for each of several `numbers` at once.
static Value vectorize(TileBuilder &b, Value value, LazyCopy &copy, ForOp loop,
                       Type type) {
  if (!isDefinedIn(value, loop) || copy.mapping.contains(value))
    return b.spread(copy.get(value), type);
  Operation *op = value.getDefiningOp();
  if (op->getNumOperands() == 0 || isa<EndsOp>(op))
    return b.spread(copy.get(value), type);
  auto operands = llvm::map_to_vector(
      op->getOperands().drop_front(isa<LoadOp>(op)),
      [&](Value operand) { return vectorize(b, operand, copy, loop, type); });
  type = withElement(type, value.getType());
  Value all =
      isa<LoadOp>(op)
          ? b.emit<GatherOp>(type, copy.get(op->getOperand(0)), operands)
          : b.reapply(op, operands, type);
  copy.mapping.map(value, all);
  return all;
}

/// Whether `vectorize` takes `value`.
static bool isVectorizable(Value value, ForOp loop) {
  return SkipOp::isKnownAhead(value, loop) &&
         llvm::all_of(getSourcesIn(loop.getBody(), value), [&](Value source) {
           auto load = source.getDefiningOp<LoadOp>();
           return !isDefinedIn(source, loop) ||
                  (!isa<RangeType>(source.getType()) &&
                   (!load || !load.getView().getDefiningOp()));
         });
}

/// Adds the kernel that counts how often each block is listed, for each value
/// of the `items`.
static void countEntries(Draft &draft, KernelOp source, BlockList list,
                         ValueRange items, StringRef table) {
  KernelOp kernel = draft.addKernelBefore(source, "count", {});
  TileBuilder b(list.loop.getLoc(), kernel);
  LazyCopy copy{b};
  replaceWork(copy, source, kernel);
  auto domains = llvm::map_to_vector<6>(
      items, [&](Value item) { return copy.get(getDomain(item)); });
  if (items.empty())
    domains.push_back(b.domain(b.i64(0), b.i64(1)));
  copy.mapping.map(items, b.enterParallel(domains));
  Values place = llvm::map_to_vector<6>(
      items, [&](Value item) { return getOrdinal(b, copy.get(item)); });
  DomainOp all = getDomain(list.loop.getItems()[0]);
  LoopBuilder entries(b, b.domain(copy.get(all.getStart()),
                                  copy.get(all.getStop()),
                                  {kConsumerRows, b.getStringAttr("entries")}));
  Value numbers = b.positions(entries.items[0]),
        one = b.splat(withElement(numbers.getType(), b.getF32Type()), 1);
  copy.mapping.map(list.loop.getItems()[0], numbers);
  auto get = [&](Value scalar) {
    return vectorize(b, scalar, copy, list.loop, numbers.getType());
  };
  for (SkipOp skip : list.loop.getOps<SkipOp>())
    one = b.where(get(skip.getCondition()), 0.0, one);
  for (Value &index : place)
    index = b.spread(index, numbers.getType());
  ScatterOp::create(b, one, draft.getTensor(kernel, table),
                    join(place, get(list.entry)));
  entries.finish();
}

/// The operand to which `value` is proportional, and which is best multiplied
/// in its place. Null if there is none.
static OpOperand *findProportional(Value value) {
  Operation *op = value.getDefiningOp();
  if (isa_and_nonnull<arith::TruncFOp, arith::ExtFOp, arith::NegFOp,
                      TransposeOp>(op))
    return &op->getOpOperand(0);
  if (auto select = dyn_cast_or_null<arith::SelectOp>(op);
      select && getConstantNumber(select.getFalseValue()) == 0)
    return &select.getTrueValueMutable();
  if (!isa_and_nonnull<DotOp, arith::MulFOp>(op) || op->getNumOperands() > 2)
    return nullptr;
  auto rank = [](OpOperand &operand) {
    ValueSet sources = getSources(operand.get(), isResultOf<DotOp, LoadOp>);
    return llvm::any_of(sources, isResultOf<math::Exp2Op>) +
           llvm::any_of(sources, isResultOf<DotOp>);
  };
  return &op->getOpOperand(rank(op->getOpOperand(1)) >
                           rank(op->getOpOperand(0)));
}

/// Multiplies a term where its dots still go straight into their sums. A
/// softmax's weights take the factor for free, in the offset of their rows.
static Value multiplyTerm(TileBuilder &b, Value term, Value times,
                          IRMapping &done) {
  if (done.contains(term))
    return done.lookup(term);
  Operation *op = term.getDefiningOp();
  auto exponent = isa_and_nonnull<math::Exp2Op>(op)
                      ? op->getOperand(0).getDefiningOp<arith::AddFOp>()
                      : nullptr;
  Value offset = exponent ? getUnrepeated(exponent.getRhs()) : Value(), result;
  if (OpOperand *factor = findProportional(term)) {
    Value multiplied = multiplyTerm(b, factor->get(), times, done);
    Operation *again = b.clone(*op);
    again->setOperand(factor->getOperandNumber(), multiplied);
    result = again->getResult(0);
  } else if (offset && !isMatrix(offset.getType())) {
    result = b.emit<math::Exp2Op>(
        b.plus(exponent.getLhs(), b.plus(offset, b.emit<math::Log2Op>(times))));
  } else {
    result = b.convert(b.times(term, times), getElementTypeOrSelf(term));
  }
  done.map(term, result);
  return result;
}

static Value emitStop(TileBuilder &b, const BlockList &list) {
  if (list.limit)
    return list.limit;
  Value extent = b.getExtent(list.extent);
  return b.max(extent, b.mul(b.udiv(b.add(extent, list.size - 1), list.size),
                             list.size));
}

/// Replaces the list's loop by one over all blocks.
static void visitAll(Draft &draft, KernelOp kernel, BlockList list,
                     ValueRange items, StringRef table, Value stop) {
  ForOp loop = list.loop;
  TileBuilder b(loop.getLoc(), loop);
  DomainOp old = getDomain(list.range);
  auto domain = b.domain(b.i64(0), stop, getSide(list.range),
                         old ? old.getOpen() : std::nullopt)
                    .getDefiningOp<DomainOp>();
  if (domain.getOpen())
    domain.setDivides(std::gcd(list.size, old.getDivides().value_or(0)));
  Values place = llvm::map_to_vector<6>(
      items, [&](Value item) { return getOrdinal(b, item); });

  LoopBuilder all(b, domain.getResult());
  Value entry = b.emit<DivOp>(EndsOp::create(b, all.items[0]).getStart(),
                              b.i64(list.size));
  Value times = LoadOp::create(
      b, b.getF32Type(), draft.getTensor(kernel, table), join(place, entry));
  SkipOp::create(b, b.equal(times, 0.0));
  LazyCopy copy{b, [&](Operation *op) { return loop->isAncestor(op); }};
  copy.mapping.map(Values{list.range, list.entry, list.start},
                   Values{all.items[0], entry, b.mul(entry, list.size)});
  IRMapping multiplied;
  for (Operation *effect : list.getEffects()) {
    Values operands = copy.get(effect->getOperands());
    if (isWrite(effect))
      operands[0] = multiplyTerm(b, operands[0], times, multiplied);
    b.clone(*effect)->setOperands(operands);
  }
  for (Value term : list.getTerms()) {
    Value sum = all.carryZeros(term.getType());
    all.setNext(
        sum, b.plus(sum, multiplyTerm(b, copy.get(term), times, multiplied)));
  }
  loop.replaceAllUsesWith(all.finish().getResults());
  loop.erase();
}

static void invert(Draft &draft, KernelOp kernel, BlockList list) {
  ForallOp work = getWork(kernel);
  Values roots = {list.entry}, parallel = join(work.getBody()->getArguments());
  for (SkipOp skip : list.loop.getOps<SkipOp>())
    roots.push_back(skip.getCondition());
  Values items = findItems(join(roots, list.loop.getDomains()), parallel);
  auto isCountable = [](Value item) {
    DomainOp domain = getDomain(item);
    return !domain.getOpen() && isKnownToHost(domain.getStart()) &&
           isKnownToHost(domain.getStop());
  };
  TileBuilder b(list.loop.getLoc(), work);
  // With a list for each token, the table would outgrow the tensors.
  auto isOfTokens = [&](Value item) {
    return getAxis(item) && getSide(item).size >= kConsumerRows &&
           (llvm::is_contained(items, item) ||
            getDomain(item).getStop() == list.limit);
  };
  auto isReady = [&](Value root) { return isVectorizable(root, list.loop); };
  if (llvm::none_of(parallel, isOfTokens) ||
      !llvm::all_of(items, isCountable) || !llvm::all_of(roots, isReady))
    return;
  Value stop = emitStop(b, list),
        most = emitBound(b, stop, /*isUpper=*/true, /*takesScalars=*/true);
  if (!most)
    return;
  auto count = [&](Value length, int64_t size) {
    return draft.getExtent(
        size == 1 ? length : b.add(b.emit<DivOp>(length, b.i64(size)), 2));
  };
  auto extents = llvm::map_to_vector(items, [&](Value item) {
    DomainOp domain = getDomain(item);
    return count(b.sub(domain.getStop(), domain.getStart()),
                 getAxis(item) ? getSide(item).size : 1);
  });
  extents.push_back(count(most, list.size));
  StringRef table = draft.addTensor("attn_listed", b.getF32Type(), extents);
  draft.zeroed.insert(table);
  countEntries(draft, kernel, list, items, table);
  visitAll(draft, kernel, list, items, table, stop);
}

void gradient::invertLists(Draft &draft, KernelOp kernel) {
  ForallOp work = getWork(kernel);
  if (!work || !containsOp<ForOp>(work))
    return;
  hoistInvariants(kernel);
  tidy(kernel);
  if (isa<KernelOp>(work->getParentOp()))
    for (ForOp loop : llvm::to_vector(work.getOps<ForOp>()))
      if (std::optional<BlockList> list = BlockList::of(loop))
        invert(draft, kernel, *list);
  tidy(kernel);
  for (ForOp loop : work.getOps<ForOp>())
    if (!loop.getOps<SkipOp>().empty() && !containsOp<SpanOp>(work))
      llvm::for_each(getItems(loop), unpin);
}
