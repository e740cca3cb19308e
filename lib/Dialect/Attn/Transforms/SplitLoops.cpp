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
// Tiles whose indices give the loop the same count form a group, so that
// finding a tile does not visit every head.
//
//===----------------------------------------------------------------------===//

#include "Claims.h"
#include "Splittable.h"
#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Attn/Transforms/Closing.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"

#include "attn/Runtime/Description.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::attn {
#define GEN_PASS_DEF_SPLITLOOPSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// A smaller share saves less time than merging it takes.
constexpr int64_t kSmallestShare = 2;

namespace {
/// What a plan yields after its flag and before the tile's indices. From `Unit`
/// on, it is the planner's own place.
enum Field : uint8_t {
  Offset,
  Taken,
  Slot,
  Part,
  Parts,
  Unit,
  ShareEnd,
  Group,
  Before,
  Share,
  Total,
  FieldCount
};

class Splitter {
public:
  Splitter(SplitOp split, SweepOp sweep)
      : split(split), sweep(sweep),
        tiles(dyn_cast<ParallelOp>(sweep->getParentOp())),
        kernel(split->getParentOfType<KernelOp>()), b(split.getLoc(), split) {}

  /// Returns why the loop cannot be split, or nothing.
  StringRef analyze();
  void rewrite();

private:
  Values getCounts(bool steering);
  Value countUnits(Value group);
  Values planPart(ValueRange previous);
  Value addWorkspace();
  void narrowAndJoin(ValueRange fields, Value workspace);

  SplitOp split;
  SweepOp sweep;
  ParallelOp tiles;
  KernelOp kernel;
  ScalarBuilder b;
  SmallVector<Attribute> rules;
  /// Everything that the loop's count depends on.
  llvm::SetVector<Value> countInputs;
  /// For a fixed size, how many slots the workspace needs.
  Value slots;
};
} // namespace

StringRef Splitter::analyze() {
  if (!tiles || tiles->getParentOp() != kernel ||
      !tiles.getOps<ParallelOp>().empty())
    return "it is not directly inside the outermost parallel loop";
  if (StringRef reason = findJoinRules(sweep, rules); !reason.empty())
    return reason;
  // Each part runs what comes before the loop, and each warp decides for itself
  // whether it is the last.
  WalkResult writes = tiles.walk([&](Operation *op) {
    auto store = dyn_cast<StoreOp>(op);
    bool adds = isa<ScatterOp>(op) || (store && store.getAdds());
    return WalkResult(failure(
        op->hasAttr("ordered") ||
        (adds &&
         tiles.getBody()->findAncestorOpInBlock(*op)->isBeforeInBlock(sweep))));
  });
  if (writes.wasInterrupted())
    return "its tile adds to an output before it, or has stores that must keep "
           "their order";
  countInputs.insert(split.getCount());
  for (size_t i = 0; i < countInputs.size(); ++i)
    if (Operation *op = countInputs[i].getDefiningOp();
        op && tiles->isAncestor(op)) {
      if (op->getNumRegions() > 0)
        return "its bounds come from another loop or a branch";
      countInputs.insert_range(op->getOperands());
    }

  b.setInsertionPoint(tiles);
  auto boundCount = [&](Value count) {
    auto narrowed = count.getDefiningOp<arith::TruncIOp>();
    Value bound = emitBound(b, narrowed ? narrowed.getIn() : count, true);
    return bound && narrowed ? b.narrow(b.clamp(bound, 0, INT32_MAX)) : bound;
  };
  auto bounds = llvm::map_to_vector<6>(
      join(split.getCount(), tiles.getCounts()), boundCount);
  if (llvm::is_contained(bounds, Value()))
    return split.getBlocks() ? "a fixed size needs bounds that sizes limit, as "
                               "in minimum(lengths[b], N)"
                             : "";
  bounds[0] = b.add(
      b.udiv(b.max(b.sub(bounds[0], 1), 0), split.getBlocks().value_or(1)), 1);
  slots = multiplyWide(b, bounds);
  AssertOp::create(
      b, b.lt(slots, INT32_MAX / 2),
      "the loop that is split must have fewer than 2^30 blocks in all");
  return {};
}

Values Splitter::getCounts(bool steering) {
  Values counts;
  for (auto [index, count] :
       llvm::zip(tiles.getBody()->getArguments(), tiles.getCounts()))
    if (countInputs.contains(index) == steering)
      counts.push_back(count);
  return counts;
}

/// An empty tile counts one unit, so that it is still written.
Value Splitter::countUnits(Value group) {
  IRMapping mapping;
  mapping.map(llvm::filter_to_vector(
                  tiles.getBody()->getArguments(),
                  [&](Value index) { return countInputs.contains(index); }),
              toDigits(b, group, getCounts(true)));
  for (Operation &op : *tiles.getBody())
    if (op.getNumResults() == 1 && countInputs.contains(op.getResult(0)))
      b.clone(op, mapping);
  Value count = mapping.lookupOrDefault(split.getCount());
  return b.add(b.udiv(b.max(b.sub(count, 1), 0), split.getBlocks().value_or(1)),
               1);
}

Values Splitter::planPart(ValueRange previous) {
  bool isFixed = split.getBlocks().has_value();
  Value groups = multiply(b, getCounts(true)),
        copies = multiply(b, getCounts(false));
  auto find = [&](Value unit, ValueRange place) {
    return findOwner(b, unit, place, groups, [&](Value group) {
      return b.mul(countUnits(group), copies);
    });
  };
  Values f = previous.empty() ? Values(FieldCount, b.i32(0))
                              : join(previous.take_front(FieldCount));
  if (previous.empty()) {
    f[Total] = find(b.i32(-1), {f[Group], f[Before]})[1];
    Value workers = WorkersOp::create(b);
    f[Share] = b.max(b.udiv(b.add(f[Total], b.sub(workers, 1)), workers),
                     isFixed ? 1 : kSmallestShare);
  }
  Value isUsedUp = previous.empty() ? b.i1(true) : b.ge(f[Unit], f[ShareEnd]);
  Values share = b.when(isUsedUp, {f[Unit], f[ShareEnd]}, [&] {
    Value begin =
        b.min(b.mul(ClaimOp::create(b, previous.empty()), f[Share]), f[Total]);
    return Values{begin, b.min(b.add(begin, f[Share]), f[Total])};
  });
  Value unit = share[0];
  Values place = find(unit, {f[Group], f[Before]});
  f[ShareEnd] = share[1];
  f[Group] = place[0];
  f[Before] = place[1];

  Value units = countUnits(b.max(b.min(f[Group], b.sub(groups, 1)), 0));
  Value copy = b.udiv(b.sub(unit, f[Before]), units);
  Value firstUnit = b.add(f[Before], b.mul(copy, units));
  f[Offset] = b.sub(unit, firstUnit);
  if (isFixed) {
    f[Taken] = b.i32(1);
    f[Slot] = firstUnit;
    f[Part] = f[Offset];
    f[Parts] = units;
  } else {
    // Two tiles have at most one share in common, so two slots a share suffice.
    Value firstShare = b.udiv(firstUnit, f[Share]);
    f[Taken] = b.min(b.sub(units, f[Offset]), b.sub(f[ShareEnd], unit));
    f[Slot] = b.mul(firstShare, 2);
    f[Part] = b.sub(b.udiv(unit, f[Share]), firstShare);
    f[Parts] = b.sub(b.udiv(b.add(firstUnit, b.sub(units, 1)), f[Share]),
                     b.sub(firstShare, 1));
  }
  f[Unit] = b.add(unit, f[Taken]);

  Values digits[] = {toDigits(b, copy, getCounts(false)),
                     toDigits(b, f[Group], getCounts(true))};
  size_t used[2] = {};
  for (Value index : tiles.getBody()->getArguments()) {
    bool steers = countInputs.contains(index);
    f.push_back(digits[steers][used[steers]++]);
  }
  return join(b.emit<arith::ExtUIOp>(b.getI32Type(), b.lt(unit, f[Total])), f);
}

static int64_t getCarriedRows(SweepOp sweep) {
  Type type = sweep.getResultTypes().front();
  return isa<SoftmaxType>(type) ? cast<SoftmaxType>(type).getRows()
                                : getRows(type);
}

Value Splitter::addWorkspace() {
  Value rows = b.i64(getCarriedRows(sweep));
  if (auto range = split.getRows() ? split.getRows().getDefiningOp<RangeOp>()
                                   : RangeOp()) {
    Value stop = emitBound(b, range.getStop(), true),
          first = emitBound(b, range.getFirst(), false);
    if (stop && first)
      rows = b.clamp(b.sub(stop, first), 1, rows);
  }
  // The kernels of a program share their names.
  std::string name = attnrt::kPartsPrefix + kernel.getSymName().str();
  StringAttr slotsName = b.getStringAttr(name + " slots"),
             rowsName = b.getStringAttr(name + " rows");
  // Consumers that all hold a short tile's rows each merge their own copy.
  int64_t copies = getCarriedRows(sweep) <= kConsumerRows
                       ? Schedule::of(kernel).consumers
                       : 1;
  Attribute extents[] = {
      slotsName, rowsName,
      b.getI64IntegerAttr(copies *
                          JoinOp::getRowFloats(sweep.getResultTypes()))};
  DefineOp::create(b, slotsName,
                   split.getBlocks() ? slots : b.i64(2 * kMaxWorkers));
  DefineOp::create(b, rowsName, rows);
  return kernel.addArgument(
      name, ViewType::get(b.getContext(), b.getF32Type(), extents),
      /*isOutput=*/true);
}

void Splitter::narrowAndJoin(ValueRange fields, Value workspace) {
  b.setInsertionPoint(sweep);
  int64_t blocks = split.getBlocks().value_or(1);
  Value begin = b.mul(fields[Offset], blocks);
  sweep.getBeginMutable().assign(begin);
  sweep.getCountMutable().assign(
      b.add(begin, b.min(b.mul(fields[Taken], blocks),
                         b.sub(split.getCount(), begin))));
  for (auto [init, rule] : llvm::zip(sweep.getInitsMutable(), rules)) {
    Type type = init.get().getType();
    auto name = dyn_cast<StringAttr>(rule);
    Value nothing =
        isa<SoftmaxType>(type)
            ? b.emit<SoftmaxInitOp>(type)
            : b.emit<BroadcastOp>(
                  type,
                  b.f32(name ? getIdentity(*symbolizeCombiner(name)) : 0));
    init.set(b.select(b.eq(fields[Part], 0), init.get(), nothing));
  }

  b.setInsertionPointAfter(sweep);
  Value rows = b.i32(getCarriedRows(sweep));
  if (auto range = split.getRows() ? split.getRows().getDefiningOp<RangeOp>()
                                   : RangeOp())
    rows = b.narrow(
        b.clamp(b.sub(range.getStop(), range.getFirst()), 0, b.widen(rows)));
  auto merge =
      JoinOp::create(b, b.getI1Type(), sweep.getResultTypes(), workspace,
                     fields[Slot], fields[Part], fields[Parts], rows,
                     sweep.getResults(), b.getArrayAttr(rules));
  for (auto [own, merged] : llvm::zip(sweep.getResults(), merge.getMerged()))
    own.replaceAllUsesExcept(merged, merge);
  // Only the writes are conditional, so no other role needs to know who is
  // last.
  SmallVector<Operation *> writes;
  for (Operation *op = merge->getNextNode(); op; op = op->getNextNode())
    op->walk([&](Operation *inner) {
      if (isa<StoreOp, ScatterOp, PrintOp>(inner))
        writes.push_back(inner);
    });
  for (Operation *write : writes) {
    b.setInsertionPoint(write);
    b.when(merge.getIsLast(), [&] { b.clone(*write); });
    write->erase();
  }
}

void Splitter::rewrite() {
  b.setInsertionPoint(tiles);
  Value workspace = addWorkspace();
  loopOverTiles(
      b, b.plan([&] { return planPart({}); }), [&](ValueRange fields) {
        Values next = b.plan([&] { return planPart(fields); });
        OpBuilder::InsertionGuard guard(b);
        narrowAndJoin(fields, workspace);
        IRRewriter rewriter(b.getContext());
        tiles.getBody()->getTerminator()->erase();
        rewriter.inlineBlockBefore(tiles.getBody(), next[0].getDefiningOp(),
                                   fields.drop_front(FieldCount));
        return next;
      });
  tiles.erase();
}

namespace {
struct SplitLoops : attn::impl::SplitLoopsPassBase<SplitLoops> {
  void runOnOperation() override {
    if (failed(ensureClosed(getOperation())))
      return signalPassFailure();
    SmallVector<SplitOp> splits;
    getOperation().walk([&](SplitOp split) { splits.push_back(split); });
    for (SplitOp split : splits) {
      auto sweep = split->hasOneUse() ? dyn_cast<SweepOp>(*split->user_begin())
                                      : SweepOp();
      StringRef reason =
          "a kernel can split only one loop, which starts at its first block";
      if (sweep && splits.size() == 1 &&
          getConstantNumber(sweep.getBegin()) == 0 && sweep.getRun().empty()) {
        Splitter splitter(split, sweep);
        if (reason = splitter.analyze(); reason.empty())
          splitter.rewrite();
      }
      if (!reason.empty())
        emitRemark(split.getLoc(), "this loop runs unsplit, because ")
            << reason;
      split.replaceAllUsesWith(split.getCount());
      split.erase();
    }
  }
};
} // namespace
