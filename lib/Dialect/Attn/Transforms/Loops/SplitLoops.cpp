//===- SplitLoops.cpp - Deals the blocks of a loop to all thread blocks ---===//
//
//   parallel %h in %H {           while %more {
//     %r = sweep 0 to split %n      %r = sweep %begin to %end
//     store f(%r)           =>      %last, %all = join part %p of %parts (%r)
//   }                               if %last { store f(%all) }
//                                   %more, %h, %begin, ... = plan { ... }
//                                 }
//
// The units of all tiles form one row, and each claim is an equal share of it:
//
//   tiles    |---- 0 ----|- 1 -|-------------- 2 --------------|
//   shares   |--- 0 ---|--- 1 ---|--- 2 ---|--- 3 ---|--- 4 ---|
//
// A unit is a block, and a part is where a tile and a share overlap. With a
// fixed size, a unit is that many blocks and also a part, whoever runs it.
//
// Tiles of uneven lengths each get a lead: units that stand for their fixed
// costs and that nobody runs. So a share with many tiles has fewer blocks.
//
// Several loops in a row count as one, with one join after the last. A tile
// whose writes all lie in a branch that it will not take has no units.
//
// Tiles whose indices give the loop the same count form a group, so that
// finding a tile does not visit every head.
//
// The indices that the largest loads do not depend on come first, and cut the
// row into layers. Shares start anew with each layer, so tiles that read the
// same blocks do so at the same time, and memory serves only one of them:
//
//   layer 0  |--- 0 ---|--- 1 ---|- 2 -|
//   layer 1  |--- 3 ---|--- 4 ---|- 5 -|
//
//===----------------------------------------------------------------------===//

#include "Loops.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

#include "attn/Runtime/Description.h"

#include <map>

namespace mlir::attn {
#define GEN_PASS_DEF_SPLITLOOPSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// A smaller share saves less time than merging it takes.
constexpr int64_t kSmallestShare = 2;
/// Aligning may add one unit for so many of a share.
constexpr int64_t kUnitsForOneMore = 24;
/// And so may layers, which gain more.
constexpr int64_t kUnitsForOneMoreInLayers = 8;
/// Starting and finishing a tile takes about as long as so many blocks.
constexpr int64_t kLead = 4;

namespace {
/// What a plan yields after its flag and before the tile's indices. From `Unit`
/// on, it is the planner's own place.
enum Field : uint8_t {
  Offset,
  Taken,
  Record,
  Part,
  Parts,
  Unit,
  ShareEnd,
  Group,
  Before,
  Share,
  Total,
  Layer,
  Lead,
  FieldCount
};

/// Some of the parallel loop's indices.
struct Digits {
  Values indices, counts;
};

class Splitter {
public:
  explicit Splitter(MutableArrayRef<SplitOp> splits) : splits(splits) {}

  /// Returns why the loop cannot be split, or nothing.
  StringRef analyze();
  void rewrite();

private:
  Value toUnits(Value count) {
    int64_t blocks = split.getBlocks().value_or(1);
    return b.udiv(b.add(b.max(count, 0), blocks - 1), blocks);
  }
  bool canPlan(ValueRange values);
  Value findGuard();
  Value countUnits(Value group);
  /// As a divisor.
  Value countSome(Value group) {
    return guard ? b.max(countUnits(group), 1) : countUnits(group);
  }
  void sortIndices(const ValueSet &countInputs);
  Values find(Value unit, ValueRange place, Value groups);
  Value alignShare(Value share, Value total);
  void sizeShares(Values &f);
  Values planPart(ValueRange previous);
  Value addWorkspace();
  int64_t getCarriedRows() {
    return getRows(getShapeOf(merging.results.front().getType()));
  }
  RangeOp getRowRange() {
    return split.getRows() ? split.getRows().getDefiningOp<RangeOp>() : nullptr;
  }
  void narrow(ValueRange fields);
  void joinParts(ValueRange fields, Value workspace);

  MutableArrayRef<SplitOp> splits;
  SplitOp split = splits.front();
  KernelOp kernel = split->getParentOfType<KernelOp>();
  ScalarBuilder b{split.getLoc(), split};
  SmallVector<SweepOp> sweeps;
  ParallelOp tiles;
  Merging merging;
  /// Those that pick a layer or that the loop's count depends on, and the
  /// others.
  Digits steering, others;
  size_t layerDigits = 0;
  /// Whether a tile writes anything, or null if each may.
  Value guard;
  /// The units before a tile's first block, in the plan that is being built.
  Value lead;
  /// For a fixed size, how many records the workspace needs.
  Value records;
};
} // namespace

static bool isOutcome(Operation *op) { return isWrite(op) || isa<PrintOp>(op); }

/// Whether the planner can compute them for a tile.
bool Splitter::canPlan(ValueRange values) {
  return llvm::none_of(getSourcesIn(tiles.getBody(), values), [&](Value input) {
    Operation *op = input.getDefiningOp();
    return op && tiles->isAncestor(op) &&
           (op->getNumRegions() > 0 || isa<AnyOp>(op));
  });
}

Value Splitter::findGuard() {
  auto writes = llvm::filter_to_vector(listOps(tiles), isOutcome);
  for (scf::IfOp branch : tiles.getOps<scf::IfOp>())
    if (canPlan(branch.getCondition()) &&
        llvm::all_of(writes, [&](Operation *write) {
          return branch.getThenRegion().isAncestor(write->getParentRegion());
        }))
      return branch.getCondition();
  return {};
}

void Splitter::sortIndices(const ValueSet &countInputs) {
  std::map<int64_t, Values, std::greater<>> indicesByBytes;
  for (SweepOp sweep : sweeps)
    for (LoadOp load : listOps<LoadOp>(sweep))
      if (isMatrix(load.getType()))
        llvm::append_range(indicesByBytes[countBytes(load.getType())],
                           load.getIndices());
  ValueSet loadInputs = getSources(
      indicesByBytes.empty() ? tiles.getBody()->getArguments()
                             : ValueRange(indicesByBytes.begin()->second),
      llvm::IsaPred<BlockArgument>);
  for (auto [index, count] :
       llvm::zip(tiles.getBody()->getArguments(), tiles.getCounts())) {
    bool isLayer = !loadInputs.contains(index) && getConstantNumber(count) != 1;
    Digits &digits = isLayer || countInputs.contains(index) ? steering : others;
    size_t place = isLayer ? layerDigits++ : digits.indices.size();
    digits.indices.insert(digits.indices.begin() + place, index);
    digits.counts.insert(digits.counts.begin() + place, count);
  }
}

StringRef Splitter::analyze() {
  for (SplitOp each : splits) {
    auto sweep =
        each->hasOneUse() ? dyn_cast<SweepOp>(*each->user_begin()) : nullptr;
    if (!sweep || getConstantNumber(sweep.getBegin()) != 0 ||
        !sweep.getRun().empty())
      return "only a sweep that starts at its first block can be split";
    sweeps.push_back(sweep);
  }
  tiles = dyn_cast<ParallelOp>(sweeps.back()->getParentOp());
  if (!tiles || tiles->getParentOp() != kernel ||
      !tiles.getOps<ParallelOp>().empty() ||
      llvm::any_of(sweeps,
                   [&](SweepOp each) { return each->getParentOp() != tiles; }))
    return "it is not directly inside the outermost parallel loop";
  if (llvm::any_of(splits, [&](SplitOp each) {
        return each.getBlocks() != split.getBlocks();
      }))
    return "another loop is split in parts of another size";
  if (StringRef reason = merging.analyze(sweeps); !reason.empty())
    return reason;
  // Each part runs what comes before the loop, and each warp decides for itself
  // whether it is the last.
  auto isInTheWay = [&](Operation *op) {
    return op->hasAttr("ordered") ||
           (isAdding(op) &&
            tiles.getBody()->findAncestorOpInBlock(*op)->isBeforeInBlock(
                sweeps.back()));
  };
  if (llvm::any_of(listOps(tiles), isInTheWay))
    return "its tile adds to an output before it, or has stores that must keep "
           "their order";
  Values counts = llvm::map_to_vector<6>(
      splits, [](SplitOp each) -> Value { return each.getCount(); });
  if (!canPlan(counts))
    return "its bounds come from another loop, a branch or a tile";
  guard = findGuard();
  sortIndices(
      getSourcesIn(tiles.getBody(), guard ? join(guard, counts) : counts));

  b.setInsertionPoint(tiles);
  auto boundCount = [&](Value count) {
    auto narrowed = count.getDefiningOp<arith::TruncIOp>();
    Value bound = emitBound(b, narrowed ? narrowed.getIn() : count, true);
    return bound && narrowed ? b.narrow(b.clamp(bound, 0, INT32_MAX)) : bound;
  };
  Values bounds = llvm::map_to_vector<6>(tiles.getCounts(), boundCount);
  Values lengths = llvm::map_to_vector<6>(counts, boundCount);
  if (llvm::is_contained(join(bounds, lengths), Value()))
    return split.getBlocks() ? "a fixed size needs bounds that sizes limit, as "
                               "in minimum(lengths[b], N)"
                             : "";
  Value units = b.i64(split.getBlocks() ? 0 : kLead);
  for (Value length : lengths)
    units = b.add(units, b.widen(toUnits(length)));
  records =
      multiplyWide(b, join(b.narrow(b.clamp(units, 1, INT32_MAX)), bounds));
  AssertOp::create(
      b, b.lt(records, INT32_MAX / 2),
      "the loop that is split must have fewer than 2^30 blocks in all");
  return {};
}

/// An empty tile counts one unit, so that it is still written.
Value Splitter::countUnits(Value group) {
  LazyCopy tile{b, [&](Operation *op) { return tiles->isAncestor(op); }};
  tile.mapping.map(steering.indices, toDigits(b, group, steering.counts));
  Value units = b.i32(0);
  for (SplitOp each : splits)
    units = b.add(units, toUnits(tile.get(each.getCount())));
  units = b.add(b.max(units, 1), lead);
  return guard ? b.select(tile.get(guard), units, b.i32(0)) : units;
}

Values Splitter::find(Value unit, ValueRange place, Value groups) {
  Value copies = multiply(b, others.counts);
  return findOwner(b, unit, place, groups, [&](Value group) {
    return b.mul(countUnits(group), copies);
  });
}

static Value divideUp(ScalarBuilder &b, Value x, Value y) {
  return b.udiv(b.add(x, b.sub(y, 1)), y);
}

/// Tiles of one length need fewer joins if shares begin and end with them. That
/// is worth a few idle SMs, since the others can keep the memory busy.
Value Splitter::alignShare(Value share, Value total) {
  Value units = countSome(b.i32(0));
  Value whole = b.mul(divideUp(b, share, units), units),
        fraction = b.udiv(units, b.max(b.udiv(units, share), 1));
  Value aligned = b.select(b.ge(share, units), whole, fraction);
  Value pays =
      b.andi(b.eq(b.urem(total, units), 0),
             b.le(b.sub(aligned, share), b.udiv(share, kUnitsForOneMore)));
  return b.select(pays, aligned, share);
}

/// Where layers would leave too many SMs idle, the whole row is one.
void Splitter::sizeShares(Values &f) {
  bool isFixed = split.getBlocks().has_value();
  Value workers = WorkersOp::create(b), all = b.i32(-1);
  auto divide = [&](Value units, Value shares) {
    return b.max(divideUp(b, units, shares), isFixed ? 1 : kSmallestShare);
  };
  // The units of the first layer, and of all.
  auto count = [&] {
    Values first =
        find(all, {f[Group], f[Before]},
             multiply(b, ValueRange(steering.counts).drop_front(layerDigits)));
    return Values{first[1], layerDigits ? find(all, first,
                                               multiply(b, steering.counts))[1]
                                        : first[1]};
  };
  Values units = count();
  if (!isFixed) {
    Value leads = b.andi(b.ne(b.urem(units[1], countSome(b.i32(0))), 0),
                         b.ge(units[1], b.mul(workers, 4 * kLead)));
    f[Lead] = lead = b.select(leads, b.i32(kLead), 0);
    units = b.when(leads, units, count);
  }
  f[Total] = units[1];
  f[Layer] = b.max(f[Total], 1);
  f[Share] = divide(f[Total], workers);
  if (layerDigits) {
    Value layer = b.max(units[0], 1);
    Value shares = b.udiv(workers, divideUp(b, f[Layer], layer)),
          share = divide(layer, b.max(shares, 1));
    Value pays = b.andi(b.gt(shares, 0),
                        b.le(b.sub(share, f[Share]),
                             b.udiv(f[Share], kUnitsForOneMoreInLayers)));
    f[Layer] = b.select(pays, layer, f[Layer]);
    f[Share] = b.select(pays, share, f[Share]);
  }
  if (isFixed)
    return;
  f[Share] = alignShare(f[Share], f[Total]);
  // A layer's last share must not lie within a lead either.
  Value last = b.sub(b.sub(f[Layer], 1), b.urem(b.sub(f[Layer], 1), f[Share]));
  f[Layer] = b.max(f[Layer], b.add(b.add(last, lead), 1));
}

Values Splitter::planPart(ValueRange previous) {
  Values f = previous.empty() ? Values(FieldCount, b.i32(0))
                              : join(previous.take_front(FieldCount));
  lead = f[Lead];
  if (previous.empty())
    sizeShares(f);
  Value groups = multiply(b, steering.counts),
        sharesInLayer = divideUp(b, f[Layer], f[Share]);
  auto getShare = [&](Value unit) {
    return b.add(b.mul(b.udiv(unit, f[Layer]), sharesInLayer),
                 b.udiv(b.urem(unit, f[Layer]), f[Share]));
  };
  Value isUsedUp = previous.empty() ? b.i1(true) : b.ge(f[Unit], f[ShareEnd]);
  Values share = b.when(isUsedUp, {f[Unit], f[ShareEnd]}, [&] {
    Value claim = ClaimOp::create(b, previous.empty());
    Value layer = b.narrow(
        b.min(b.mul(b.widen(b.udiv(claim, sharesInLayer)), b.widen(f[Layer])),
              b.widen(f[Total])));
    Value end = b.min(b.add(layer, f[Layer]), f[Total]);
    Value begin =
        b.min(b.add(layer, b.mul(b.urem(claim, sharesInLayer), f[Share])), end);
    return Values{begin, b.min(b.add(begin, f[Share]), end)};
  });
  Value unit = share[0];
  Values place = find(unit, {f[Group], f[Before]}, groups);
  f[ShareEnd] = share[1];
  f[Group] = place[0];
  f[Before] = place[1];

  Value units = countSome(b.max(b.min(f[Group], b.sub(groups, 1)), 0));
  Value copy = b.udiv(b.sub(unit, f[Before]), units);
  Value firstUnit = b.add(b.add(f[Before], b.mul(copy, units)), lead);
  units = b.sub(units, lead);
  unit = b.max(unit, firstUnit);
  f[Offset] = b.sub(unit, firstUnit);
  if (split.getBlocks()) {
    f[Taken] = b.i32(1);
    f[Record] = firstUnit;
    f[Part] = f[Offset];
    f[Parts] = units;
  } else {
    // Two tiles have at most one share in common, so two records a share
    // suffice.
    Value firstShare = getShare(firstUnit);
    f[Taken] = b.min(b.sub(units, f[Offset]), b.sub(f[ShareEnd], unit));
    f[Record] = b.mul(firstShare, 2);
    f[Part] = b.sub(getShare(unit), firstShare);
    f[Parts] = b.sub(getShare(b.add(firstUnit, b.sub(units, 1))),
                     b.sub(firstShare, 1));
  }
  f[Unit] = b.add(b.add(unit, f[Taken]), lead);

  IRMapping digits;
  digits.map(others.indices, toDigits(b, copy, others.counts));
  digits.map(steering.indices, toDigits(b, f[Group], steering.counts));
  for (Value index : tiles.getBody()->getArguments())
    f.push_back(digits.lookup(index));
  return join(b.toWord(b.lt(share[0], f[Total])), f);
}

Value Splitter::addWorkspace() {
  Value rows = b.i64(getCarriedRows());
  if (RangeOp range = getRowRange()) {
    Value stop = emitBound(b, range.getStop(), true),
          first = emitBound(b, range.getFirst(), false);
    if (stop && first)
      rows = b.clamp(b.sub(stop, first), 1, rows);
  }
  // The kernels of a program share their names.
  std::string name = attnrt::kPartsPrefix + kernel.getSymName().str();
  StringAttr recordsName = b.getStringAttr(name + " records"),
             rowsName = b.getStringAttr(name + " rows");
  // Consumers that all hold a short tile's rows each merge their own copy.
  int64_t copies =
      getCarriedRows() <= kConsumerRows ? Schedule::of(kernel).consumers : 1;
  Attribute extents[] = {
      recordsName, rowsName,
      b.getI64IntegerAttr(copies *
                          JoinOp::getRowFloats(ValueRange(merging.results)))};
  DefineOp::create(b, recordsName,
                   split.getBlocks() ? records
                                     : b.i64(2 * getChip(kernel).maxSms *
                                             Schedule::of(kernel).residents));
  DefineOp::create(b, rowsName, rows);
  return kernel.addArgument(
      name, ViewType::get(b.getContext(), b.getF32Type(), extents),
      /*isOutput=*/true);
}

/// Gives each loop its share of a part, and all but the first part nothing to
/// start from.
void Splitter::narrow(ValueRange fields) {
  b.setInsertionPoint(sweeps.front());
  Value from = fields[Offset], to = b.add(from, fields[Taken]);
  for (auto [own, loop] : llvm::zip(splits, sweeps)) {
    b.setInsertionPoint(loop);
    Value count = own.getCount(), units = toUnits(count);
    auto toBlock = [&](Value unit) {
      return b.emit<arith::MinUIOp>(
          b.mul(b.clamp(unit, 0, units), split.getBlocks().value_or(1)), count);
    };
    loop.getBeginMutable().assign(toBlock(from));
    loop.getCountMutable().assign(toBlock(to));
    from = b.sub(from, units);
    to = b.sub(to, units);
  }
  for (auto [init, rule] : llvm::zip(merging.inits, merging.rules)) {
    b.setInsertionPoint(init->getOwner());
    Type type = init->get().getType();
    auto name = dyn_cast<StringAttr>(rule);
    Value nothing =
        isa<SoftmaxType>(type)
            ? b.emit<SoftmaxInitOp>(type)
            : b.splat(type, name ? getIdentity(*symbolizeCombiner(name)) : 0);
    init->set(b.select(b.eq(fields[Part], 0), init->get(), nothing));
  }
}

void Splitter::joinParts(ValueRange fields, Value workspace) {
  b.setInsertionPointAfter(sweeps.back());
  Value rows = b.i32(getCarriedRows());
  if (RangeOp range = getRowRange())
    rows = b.narrow(
        b.clamp(b.sub(range.getStop(), range.getFirst()), 0, b.widen(rows)));
  auto merge =
      JoinOp::create(b, b.getI1Type(), ValueRange(merging.results).getTypes(),
                     workspace, fields[Record], fields[Part], fields[Parts],
                     rows, merging.results, b.getArrayAttr(merging.rules));
  for (auto [own, merged] : llvm::zip(merging.results, merge.getMerged()))
    own.replaceAllUsesExcept(merged, merge);
  // Only the writes are conditional, so no other role needs to know who is
  // last.
  SmallVector<Operation *> writes;
  for (Operation *op = merge->getNextNode(); op; op = op->getNextNode())
    llvm::copy_if(listOps(op), std::back_inserter(writes), isOutcome);
  for (Operation *write : writes) {
    b.setInsertionPoint(write);
    b.when(merge.getIsLast(), [&] { b.clone(*write); });
    write->erase();
  }
}

void Splitter::rewrite() {
  b.setInsertionPoint(tiles);
  Value workspace = addWorkspace();
  ValueRange fields = loopOverTiles(
      b, tiles, [&](ValueRange previous) { return planPart(previous); });
  narrow(fields);
  joinParts(fields, workspace);
  inlineBody(tiles, fields.drop_front(FieldCount));
}

namespace {
struct SplitLoops : attn::impl::SplitLoopsPassBase<SplitLoops> {
  void runOnKernel(KernelOp kernel) override {
    SmallVector<SplitOp> splits = listOps<SplitOp>(kernel);
    if (splits.empty())
      return;
    Splitter splitter(splits);
    StringRef reason = splitter.analyze();
    if (reason.empty())
      splitter.rewrite();
    for (SplitOp split : splits) {
      if (!reason.empty())
        emitRemark(split.getLoc(), Cost::Multiple)
            << "this loop runs unsplit, because " << reason;
      split.replaceAllUsesWith(split.getCount());
      split.erase();
    }
  }
};
} // namespace
