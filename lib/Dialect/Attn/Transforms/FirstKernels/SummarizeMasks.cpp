//===- SummarizeMasks.cpp - Sums up masks in a first kernel ---------------===//
//
//                                  forall %b, %rows { for %cols {
//   forall %b, %h, %rows {           %cells[%b, ...] = any(%m) + all(%m)
//     for %cols {             =>   } }
//       select %m, %s, -inf        forall %b, %h, %rows { for %cols {
//   } }                              select (summary %m, %cells[%b]), %s, -inf
//
// Intervals cannot bound a mask that is read as a matrix, and they bound one
// with remainders, bits or loaded ids loosely or slowly. But such a mask is
// usually the same for many heads, so evaluating it once costs little.
//
// The table is empty, and the kernel is not launched, if the call is too small.
//
//===----------------------------------------------------------------------===//

#include "FirstKernels.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Masks.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"
#include "llvm/ADT/SetOperations.h"

namespace mlir::attn {
#define GEN_PASS_DEF_SUMMARIZEMASKSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

constexpr int64_t kCellSide = SummaryOp::kCellSide;
/// A launch takes as long as an SM needs for a few cells, and computing a mask
/// a third as long as using it.
constexpr int64_t kFewestCells = 64, kFewestCopies = 8;
constexpr size_t kMostIndices = kMaxViewRank - 2;

namespace {
/// What a tile of truth values is made from.
struct Makeup {
  explicit Makeup(Value mask);

  /// Whether intervals do badly on it, and whether it has a table of its own.
  bool isHard = false, readsMatrix = false, hasTable = false;
  ValueSet sources, indices;
};

/// The conjunction of `terms`, or with `isNegated` the opposite of one.
struct Mask {
  Values terms;
  bool isNegated;
  SmallVector<arith::SelectOp> users;
};

class Summarizer {
public:
  explicit Summarizer(ForOp loop)
      : loop(loop), kernel(loop->getParentOfType<KernelOp>()),
        b(loop.getLoc(), loop.getContext()) {}

  /// Adds the first kernel, if there is a use for one.
  void run();

private:
  void addMask(arith::SelectOp select);
  Value getBound(Value item) {
    return emitBound(b, getDomain(item).getStop(), true);
  }
  Value isRepeated(Value index, LazyCopy &copy);
  Value conjoin(const Mask &mask, function_ref<Value(Value)> get);
  Value addTable(KernelOp to, size_t mask);
  Value countCopies();
  Values defineTable();
  void fillTable(KernelOp first);
  void readTable();

  ForOp loop;
  KernelOp kernel;
  /// The names of the first kernel, and of the tables' extents.
  std::string name;
  SmallVector<Attribute> axes;
  TileBuilder b;
  SmallVector<Mask> masks;
  /// The masks' two ranges, and the numbers of other loops that they depend on.
  Value rows, cols;
  ValueSet indices, sources;
  bool readsMatrix = false;
};
} // namespace

/// Whether a gather has an entry for every so many rows and columns.
static bool isCoarse(GatherOp gather) {
  return llvm::all_of(gather.getIndices(), [](Value index) {
    Value own = getUnrepeated(index);
    if (auto flipped = own.getDefiningOp<TransposeOp>())
      own = flipped.getSource();
    auto quotient = own.getDefiningOp<DivOp>();
    return !isTile(own.getType()) || getConstantNumber(own) ||
           (quotient && getConstantNumber(quotient.getRhs()) >= kCellSide / 2);
  });
}

Makeup::Makeup(Value mask)
    : sources(getSources(mask, llvm::IsaPred<BlockArgument>)) {
  for (Value source : sources) {
    Operation *op = getOwner(source);
    if (isLoopNumber(source))
      indices.insert(source);
    if (!isTile(source.getType()))
      continue;
    auto gather = dyn_cast<GatherOp>(op);
    hasTable |= gather && isMatrix(source.getType()) && isCoarse(gather);
    readsMatrix |= isa<LoadOp>(op) && isMatrix(source.getType());
    bool isLogic = getElementTypeOrSelf(source).isInteger(1) &&
                   !isa<arith::CmpFOp, GatherOp>(op);
    // A column is bounded once for each tile, which is cheap enough.
    bool isOnce =
        isa<LoadOp>(op) && !isMatrix(source.getType()) &&
        getSide(source.getType(), 0).axis == getSide(mask.getType(), 0).axis;
    isHard |= !isLogic && !isOnce &&
              !isa<arith::ConstantOp, IotaOp, BroadcastOp, TransposeOp, DivOp,
                   arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::MinSIOp,
                   arith::MaxSIOp, arith::ExtUIOp, arith::SelectOp>(op);
  }
  isHard = (isHard || readsMatrix) && isMatrix(getUnrepeated(mask).getType());
}

/// A condition that hides where it is true stays whole.
static ValueSet getTerms(arith::SelectOp select) {
  ValueSet terms;
  auto kernel = select->getParentOfType<KernelOp>();
  if (hidesWhereTrue(select))
    terms.insert(select.getCondition());
  else
    for (OpOperand *use : listTermUses(select.getConditionMutable(), kernel))
      terms.insert(use->get());
  return terms;
}

/// Whether a tile of zeros would make a dot's operand zero.
static bool weighsDot(Value tile) {
  return llvm::any_of(
      getUsersThrough(
          tile, llvm::IsaPred<arith::MulFOp, arith::DivFOp, arith::TruncFOp,
                              arith::ExtFOp, arith::SelectOp, TransposeOp>),
      llvm::IsaPred<DotOp>);
}

/// The numbers of `loop` and of all loops around it.
static Values listIndices(ForOp loop) {
  Operation *inside = loop.getBody()->getTerminator();
  return llvm::filter_to_vector(join(getLoopIndices(inside, /*parallel=*/false),
                                     getLoopIndices(inside, /*parallel=*/true)),
                                isLoopNumber);
}

void Summarizer::addMask(arith::SelectOp select) {
  Mask mask{{}, hidesWhereTrue(select), {select}};
  Values sides;
  for (unsigned side : {0, 1})
    if (Value range = findRange(select, getSide(select.getType(), side).axis);
        range && getDomain(range) && getBound(range))
      sides.push_back(range);
  if (sides.size() < 2 || sides[0] == sides[1] || getOwner(sides[1]) != loop ||
      (rows && rows != sides[0]))
    return;

  std::optional<double> fill =
      getConstantNumber(select->getOperand(mask.isNegated ? 1 : 2));
  // NaN marks what a sparse store may leave out.
  bool fills = fill == -INFINITY || (fill == 0 && weighsDot(select)) ||
               std::isnan(fill.value_or(0));
  if (fill && !fills)
    return;
  ValueSet all = getTerms(select), own = indices;
  bool isWanted = false;
  for (Value term : all) {
    Makeup makeup(term);
    if (makeup.hasTable)
      return;
    bool isShared = llvm::any_of(listIndices(loop), [&](Value index) {
      return !makeup.indices.contains(index);
    });
    bool readsTruths =
        makeup.readsMatrix && llvm::none_of(makeup.sources, isReal);
    if (isPortable(term) && makeup.isHard && (fills || makeup.readsMatrix) &&
        (isShared || (fills && readsTruths)) &&
        llvm::all_of(makeup.indices,
                     [&](Value index) { return getBound(index); })) {
      isWanted = true;
      own.insert_range(makeup.indices);
    }
  }
  if (!isWanted || own.size() > kMostIndices)
    return;
  for (Value term : all)
    if (Makeup makeup(term);
        isPortable(term) && llvm::set_is_subset(makeup.indices, own)) {
      mask.terms.push_back(term);
      sources.insert_range(makeup.sources);
      readsMatrix |= makeup.readsMatrix;
    }
  std::tie(rows, cols, indices) = std::tie(sides[0], sides[1], own);
  auto *same = llvm::find_if(masks, [&](const Mask &other) {
    return other.terms == mask.terms && other.isNegated == mask.isNegated;
  });
  same == masks.end() ? masks.push_back(mask) : same->users.push_back(select);
}

/// Whether `index` changes nothing, since it only moves along axes of stride 0.
Value Summarizer::isRepeated(Value index, LazyCopy &copy) {
  Value repeats = b.i1(getConstantNumber(getDomain(index).getStart()) == 0);
  for (OpOperand &use : index.getUses()) {
    Operation *user = use.getOwner();
    if (user->getNumResults() == 0 || !sources.contains(user->getResult(0)))
      continue;
    auto load = dyn_cast<LoadOp>(user);
    if (!load || load.getView().getDefiningOp())
      return b.i1(false);
    unsigned axis = use.getOperandNumber() - 1;
    Value size = b.getExtent(load.getView().getType().getExtents()[axis]);
    repeats = b.andi(b.andi(repeats, b.le(getBound(index), size)),
                     RepeatsOp::create(b, copy.get(load.getView()), axis));
  }
  return repeats;
}

Value Summarizer::conjoin(const Mask &mask, function_ref<Value(Value)> get) {
  Value all = get(mask.terms[0]);
  for (Value term : llvm::drop_begin(mask.terms))
    all = b.andi(all, get(term));
  return mask.isNegated ? b.xori(all, b.spread(b.i1(true), all.getType()))
                        : all;
}

Value Summarizer::addTable(KernelOp to, size_t mask) {
  return to.addArgument("attn_cells" + std::to_string(mask) + "_of_" + name,
                        ViewType::get(b.getContext(), b.getF32Type(), axes),
                        /*isOutput=*/to != kernel);
}

/// How many iterations share each cell, as far as that is known.
Value Summarizer::countCopies() {
  Value copies = b.i64(1);
  for (Value index : listIndices(loop))
    if (Value bound = indices.contains(index) ? Value() : getBound(index))
      copies =
          b.min(b.mul(copies, b.clamp(bound, 0, kFewestCopies)), kFewestCopies);
  return copies;
}

/// Gives the table's extents.
Values Summarizer::defineTable() {
  Values extents = llvm::map_to_vector<6>(
      join(indices.getArrayRef(), rows, cols), [&](Value item) {
        Value bound = b.clamp(getBound(item), 0, INT32_MAX);
        return isa<RangeType>(item.getType())
                   ? b.udiv(b.add(bound, kCellSide - 1), kCellSide)
                   : bound;
      });
  Value isWorthwhile =
      b.andi(b.ge(b.mul(extents.end()[-2], extents.back()), kFewestCells),
             readsMatrix ? b.i1(true) : b.ge(countCopies(), kFewestCopies));
  extents.back() = b.select(isWorthwhile, extents.back(), 0);
  for (Value extent : extents) {
    auto axis = b.getStringAttr("axis " + Twine(axes.size()) + " of " + name);
    DefineOp::create(b, axis, extent);
    axes.push_back(axis);
  }
  return extents;
}

void Summarizer::fillTable(KernelOp first) {
  LazyCopy copy{b};
  b.setInsertionPoint(first.getBody()->getTerminator());
  importArguments(copy, first, sources);
  Values extents = defineTable(), domains;
  for (auto [index, extent] : llvm::zip(indices, extents))
    domains.push_back(b.domain(
        b.i64(0), b.select(isRepeated(index, copy), b.min(extent, 1), extent)));
  // Pieces of a row of cells, short enough to give each SM one.
  Value piece =
      b.clamp(b.udiv(b.mul(extents.end()[-2], extents.back()), 128), 4, 32);
  domains.push_back(b.domain(
      b.i64(0), b.udiv(b.add(extents.back(), b.sub(piece, 1)), piece)));
  domains.push_back(b.domain(b.i64(0), getBound(rows), getSide(rows)));
  Value stop = getBound(cols), length = b.mul(piece, kCellSide);

  Values items = b.enterParallel(domains);
  Value start = b.mul(items[indices.size()], length);
  LoopBuilder cells(
      b, b.domain(start, b.min(b.add(start, length), stop), getSide(cols)));
  Values place = join(ArrayRef(items).take_front(indices.size()), items.back(),
                      cells.items);
  copy.mapping.map(join(indices.getArrayRef(), rows, cols), place);
  for (Value &range : MutableArrayRef(place).take_back(2))
    range =
        b.emit<DivOp>(EndsOp::create(b, range).getStart(), b.i64(kCellSide));
  for (auto [i, mask] : llvm::enumerate(masks)) {
    Value holds = conjoin(mask, [&](Value term) { return copy.get(term); });
    Value fails = b.xori(holds, b.spread(b.i1(true), holds.getType()));
    Value some = AnyOp::create(b, holds), notAll = AnyOp::create(b, fails),
          table = addTable(first, i);
    first.markZeroed(table);
    StoreOp::create(
        b, b.select(some, b.select(notAll, b.f32(1), b.f32(2)), b.f32(0)),
        table, place, /*adds=*/true);
  }
  cells.finish();
  for (Value range : {rows, cols})
    pinAxis(first, getAxis(range), kCellSide);
}

void Summarizer::readTable() {
  LazyCopy same{b, [](Operation *) { return false; }};
  b.setInsertionPointToStart(loop.getBody());
  Values place = llvm::map_to_vector<6>(indices, [&](Value index) {
    return b.select(isRepeated(index, same), b.i64(0), index);
  });
  for (auto [i, mask] : llvm::enumerate(masks)) {
    b.setInsertionPoint(mask.users.front());
    b.setLoc(mask.terms.back().getLoc());
    Value summary = SummaryOp::create(b, conjoin(mask, std::identity()),
                                      addTable(kernel, i), place, rows, cols);
    for (arith::SelectOp select : mask.users) {
      b.setInsertionPoint(select);
      Value condition = summary;
      for (Value term : getTerms(select))
        if (!llvm::is_contained(mask.terms, term))
          condition = b.andi(condition, term);
      Value kept = select.getTrueValue(), fill = select.getFalseValue();
      if (mask.isNegated)
        std::swap(kept, fill);
      select->setOperands({condition, kept, fill});
    }
  }
}

void Summarizer::run() {
  // Bounds are tried out in here.
  Block scratch;
  b.setInsertionPointToEnd(&scratch);
  for (arith::SelectOp select : loop.getOps<arith::SelectOp>())
    if (isMasking(select))
      addMask(select);
  if (masks.empty())
    return;
  int64_t bytes = 0;
  for (Value source : sources) {
    if (!isMatrix(source.getType()))
      continue;
    if (auto load = source.getDefiningOp<LoadOp>())
      bytes +=
          kCellSide * kCellSide * load.getView().getType().getElementBytes();
    else if (source.getDefiningOp<TransposeOp>())
      bytes += kCellSide * kCellSide * sizeof(int64_t);
  }
  // An eighth of shared memory is left for all else.
  int64_t room = getChip(loop).getSharedBytes() * 7 / 8;
  auto stages = static_cast<int>(room / std::max(bytes, room / 4));
  KernelOp first =
      insertFirstKernel(kernel, loop.getLoc(), "_summary",
                        {.stages = stages, .tileStages = std::min(stages, 1)});
  name = first.getSymName();
  first.setSummarizes(true);
  fillTable(first);
  readTable();

  first.declareSizes();
}

static void summarizeMasks(KernelOp kernel) {
  for (ForOp loop : listOps<ForOp>(kernel))
    if (Schedule::of(kernel).skip && containsOp<DotOp>(loop))
      Summarizer(loop).run();
}

namespace {
struct SummarizeMasks : attn::impl::SummarizeMasksPassBase<SummarizeMasks> {
  void runOnOperation() override {
    if (containsOp<SummaryOp>(getOperation()))
      return;
    if (failed(forEachCandidate(getOperation(), getArgument(), summarizeMasks)))
      signalPassFailure();
  }
};
} // namespace
