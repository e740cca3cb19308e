//===- Intervals.cpp - Evaluating tile code on intervals ------------------===//

#include "SkipBlocks.h"

#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

#include <numeric>

using namespace mlir;
using namespace mlir::attn;

/// `interval`, or all integers if `wraps`.
static Interval widenIf(ScalarBuilder &b, Value wraps, Interval interval) {
  return {b.select(wraps, b.i64(INT64_MIN), interval.low),
          b.select(wraps, b.i64(INT64_MAX), interval.high)};
}

static Interval getHull(ScalarBuilder &b, ArrayRef<Value> values) {
  Interval hull{values[0], values[0]};
  for (Value value : values.drop_front())
    hull = value.getType().isInteger(1)
               ? Interval{b.andi(hull.low, value), b.ori(hull.high, value)}
               : Interval{b.min(hull.low, value), b.max(hull.high, value)};
  return hull;
}

/// The digits of the counter of a loop over several domains.
static Interval evaluateIndex(ScalarBuilder &b, Operation *op, Interval x,
                              Interval y) {
  if (!isa<arith::DivUIOp, arith::RemUIOp>(op) || !y.isPoint())
    return {};
  Interval quotient{b.udiv(x.low, y.low), b.udiv(x.high, y.low)};
  if (isa<arith::DivUIOp>(op))
    return quotient;
  Value isUnbroken = b.eq(quotient.low, quotient.high);
  return {b.select(isUnbroken, b.urem(x.low, y.low), 0),
          b.select(isUnbroken, b.urem(x.high, y.low), b.sub(y.low, 1))};
}

static Interval evaluateLogic(ScalarBuilder &b, Operation *op, Interval x,
                              Interval y) {
  if (!x && !y)
    return {};
  for (Interval *operand : {&x, &y})
    if (!*operand)
      *operand = {b.i1(false), b.i1(true)};
  if (isa<arith::AndIOp>(op))
    return {b.andi(x.low, y.low), b.andi(x.high, y.high)};
  if (isa<arith::OrIOp>(op))
    return {b.ori(x.low, y.low), b.ori(x.high, y.high)};
  return {
      b.ori(b.andi(x.low, b.invert(y.high)), b.andi(y.low, b.invert(x.high))),
      b.ori(b.andi(x.high, b.invert(y.low)), b.andi(y.high, b.invert(x.low)))};
}

static Interval evaluateComparison(ScalarBuilder &b,
                                   arith::CmpIPredicate predicate, Interval x,
                                   Interval y) {
  using P = arith::CmpIPredicate;
  // Truth values and loop indices are ordered without a sign, and the rest with
  // one.
  bool isSigned = x.low.getType().isInteger(64);
  if (predicate == P::eq || predicate == P::ne) {
    P atMost = isSigned ? P::sle : P::ule;
    Value all = b.andi(b.eq(x.low, y.high), b.eq(x.high, y.low));
    Value some = b.andi(b.compare(atMost, x.low, y.high),
                        b.compare(atMost, y.low, x.high));
    return predicate == P::eq ? Interval{all, some}
                              : Interval{b.invert(some), b.invert(all)};
  }
  if (isSigned !=
      llvm::is_contained({P::slt, P::sle, P::sgt, P::sge}, predicate))
    return {};
  if (llvm::is_contained({P::slt, P::sle, P::ult, P::ule}, predicate))
    return {b.compare(predicate, x.high, y.low),
            b.compare(predicate, x.low, y.high)};
  return {b.compare(predicate, x.low, y.high),
          b.compare(predicate, x.high, y.low)};
}

Interval IntervalEvaluator::evaluate(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  if (value.getType().isIntOrFloat() && loop.isDefinedOutsideOfLoop(value))
    return {value, value};
  Operation *op = value.getDefiningOp();
  Interval result = op && op->getNumResults() == 1 && op->getNumRegions() == 0
                        ? evaluateOp(op)
                        : Interval();
  return known[value] = result;
}

Interval IntervalEvaluator::evaluateOp(Operation *op) {
  Type type = op->getResult(0).getType(), element = getElementTypeOrSelf(type);
  if (isa<arith::ConstantOp>(op) && isTile(type)) {
    Value constant = emitUniform(b, op->getResult(0));
    return {constant, constant};
  }
  if (isa<BroadcastOp, TransposeOp, SliceOp, IotaOp>(op))
    return evaluate(op->getOperand(0));
  if (auto range = dyn_cast<RangeOp>(op))
    return evaluatePositions(range);
  if (auto exists = dyn_cast<ExistsOp>(op))
    return evaluateExists(exists.getRange().getDefiningOp<RangeOp>());
  if (auto load = dyn_cast<LoadOp>(op))
    return gathersRows(load.getIndices()) ? Interval() : evaluateLoad(load);
  if (auto gather = dyn_cast<GatherOp>(op))
    return evaluateGather(gather);
  if (auto summary = dyn_cast<SummaryOp>(op))
    return evaluateSummary(summary);
  if (!op->hasTrait<OpTrait::Elementwise>() && !isa<arith::ConstantOp>(op))
    return {};

  auto operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return evaluate(operand); });
  if (llvm::all_of(operands, std::mem_fn(&Interval::isPoint))) {
    Value scalar = b.reapply(
        op, llvm::map_to_vector(operands, std::mem_fn(&Interval::low)),
        element);
    return {scalar, scalar};
  }
  if (element.isInteger(1) &&
      isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op))
    return evaluateLogic(b, op, operands[0], operands[1]);
  if (!llvm::all_of(operands, [](Interval operand) { return bool(operand); }))
    return {};
  if (auto comparison = dyn_cast<arith::CmpIOp>(op))
    return evaluateComparison(b, comparison.getPredicate(), operands[0],
                              operands[1]);
  if (element.isInteger(32) && operands.size() == 2)
    return evaluateIndex(b, op, operands[0], operands[1]);
  if (!element.isInteger(64))
    return {};
  if (isa<arith::ExtUIOp>(op))
    return {b.widen(operands[0].low), b.widen(operands[0].high)};
  if (isa<arith::SelectOp>(op)) {
    auto [c, x, y] = std::tuple(operands[0], operands[1], operands[2]);
    return {
        b.select(c.low, x.low, b.select(c.high, b.min(x.low, y.low), y.low)),
        b.select(c.low, x.high,
                 b.select(c.high, b.max(x.high, y.high), y.high))};
  }
  Interval result = operands.size() == 2
                        ? evaluateArithmetic(op, operands[0], operands[1])
                        : Interval();
  return result ? widenIf(b, mayWrap(op, operands[0], operands[1]), result)
                : result;
}

/// Most programs are cleared at compile time. For the rest, floats estimate the
/// result's size.
Value IntervalEvaluator::mayWrap(Operation *op, Interval x, Interval y) {
  if (isa<DivOp>(op) &&
      ranges.get(op->getOperand(0)).getSignedMin().isMinSignedValue())
    return b.andi(b.eq(x.low, INT64_MIN), b.eq(y.low, -1));
  if (!isa<arith::AddIOp, arith::SubIOp, arith::MulIOp>(op) ||
      ranges.neverWraps(op))
    return b.i1(false);
  auto getSize = [&](Interval interval) {
    return b.fadd(
        b.emit<arith::SIToFPOp>(b.getF32Type(),
                                b.max(b.invert(interval.low), interval.high)),
        b.f32(1));
  };
  Value size = isa<arith::MulIOp>(op) ? b.fmul(getSize(x), getSize(y))
                                      : b.fadd(getSize(x), getSize(y));
  return b.fcompare(arith::CmpFPredicate::OGT, size, b.f32(0x1.fp62F));
}

Interval IntervalEvaluator::evaluateArithmetic(Operation *op, Interval x,
                                               Interval y) {
  if (isa<arith::AddIOp>(op))
    return {b.add(x.low, y.low), b.add(x.high, y.high)};
  if (isa<arith::SubIOp>(op))
    return {b.sub(x.low, y.high), b.sub(x.high, y.low)};
  if (isa<arith::MinSIOp>(op))
    return {b.min(x.low, y.low), b.min(x.high, y.high)};
  if (isa<arith::MaxSIOp>(op))
    return {b.max(x.low, y.low), b.max(x.high, y.high)};
  if (isa<arith::MulIOp>(op)) {
    if (y.isPoint() && getConstantNumber(y.low) >= 0)
      return {b.mul(x.low, y.low), b.mul(x.high, y.low)};
    return getHull(b, {b.mul(x.low, y.low), b.mul(x.low, y.high),
                       b.mul(x.high, y.low), b.mul(x.high, y.high)});
  }
  if (!y.isPoint())
    return {};
  if (isa<arith::ShRSIOp>(op))
    return {b.emit<arith::ShRSIOp>(x.low, y.low),
            b.emit<arith::ShRSIOp>(x.high, y.low)};
  if (!isa<DivOp, ModOp>(op))
    return {};
  // That keeps the division to 32 bits, where the elements fit them.
  if (llvm::ConstantRange range = ranges.get(op->getOperand(0));
      range.getMinSignedBits() <= 32)
    for (Value *end : {&x.low, &x.high})
      *end = b.clamp(*end, range.getSignedMin().getSExtValue(),
                     range.getSignedMax().getSExtValue());
  Value lowQuotient = b.emit<DivOp>(x.low, y.low),
        highQuotient = b.emit<DivOp>(x.high, y.low);
  if (isa<DivOp>(op))
    return getHull(b, {lowQuotient, highQuotient});
  Value isUnbroken = b.eq(lowQuotient, highQuotient);
  return {b.select(isUnbroken, b.emit<ModOp>(x.low, y.low), b.min(y.low, 0)),
          b.select(isUnbroken, b.emit<ModOp>(x.high, y.low), b.max(y.low, 0))};
}

/// Whether a range's last positions may wrap.
Value IntervalEvaluator::passesTheEnd(RangeOp range, Interval first) {
  return ranges.get(range.getFirst()).getMinSignedBits() < 64
             ? b.i1(false)
             : b.gt(first.high, INT64_MAX - range.getSize());
}

Interval IntervalEvaluator::evaluatePositions(RangeOp range) {
  Interval first = evaluate(range.getFirst()), stop = evaluate(range.getStop());
  if (!first || !stop)
    return {};
  Interval start = range.getStart() ? evaluate(range.getStart()) : Interval();
  return widenIf(
      b, passesTheEnd(range, first),
      {start ? b.max(first.low, start.low) : first.low,
       b.sub(b.min(b.add(first.high, range.getSize()), stop.high), 1)});
}

Interval IntervalEvaluator::evaluateExists(RangeOp range) {
  Interval first = evaluate(range.getFirst()), stop = evaluate(range.getStop());
  Interval start = range.getStart() ? evaluate(range.getStart()) : first;
  if (!first || !stop || !start)
    return {};
  Value all = b.le(b.add(first.high, range.getSize()), stop.low);
  if (range.getStart())
    all = b.andi(all, b.ge(first.low, start.high));
  Value wraps = passesTheEnd(range, first);
  return {b.andi(all, b.invert(wraps)),
          b.ori(b.lt(first.low, stop.high), wraps)};
}

static Interval readLine(ScalarBuilder &b, Value view, ValueRange from,
                         Value length, unsigned axis) {
  auto bounds = BoundsOp::create(b, view, from, length, axis);
  if (cast<ViewType>(view.getType()).getElementType().isInteger(1))
    return {b.ne(bounds.getLow(), 0), b.ne(bounds.getHigh(), 0)};
  return {bounds.getLow(), bounds.getHigh()};
}

Interval IntervalEvaluator::evaluateLoad(LoadOp load) {
  SmallVector<unsigned, 2> axes = getRangeAxes(load.getIndices());
  Type element = getElementTypeOrSelf(load.getType());
  // Consecutive rows of a paged view do not lie together.
  bool isBounded = BoundsOp::canRead(load.getView().getType()) &&
                   !load.getView().getDefiningOp<PagedOp>();
  if (axes.size() > 1 || (axes.size() == 1 && !isBounded))
    return {};
  Values indices;
  for (Value index : load.getIndices()) {
    // One block is read at a time.
    auto range = index.getDefiningOp<RangeOp>();
    if (!evaluate(index) ||
        !evaluate(range ? range.getFirst() : index).isPoint())
      return {};
    indices.push_back(evaluate(index).low);
  }
  if (axes.empty()) {
    Value scalar = LoadOp::create(b, element, load.getView(), indices);
    return {scalar, scalar};
  }
  auto range = load.getIndices()[axes[0]].getDefiningOp<RangeOp>();
  Interval line = evaluate(range);
  Value length = b.add(b.sub(line.high, line.low), 1);
  if (isNeeded && !loop.isDefinedOutsideOfLoop(range.getFirst())) {
    length = b.select(isNeeded, length, 0);
    hasUsedNeed = true;
  }
  return readLine(b, load.getView(), indices, length, axes[0]);
}

/// Reads up to three entries along each of two axes.
static Interval readSquare(ScalarBuilder &b, Value view,
                           ArrayRef<Interval> indices, Value &areAllRead) {
  constexpr int64_t kSide = 3;
  SmallVector<Values> places(1);
  for (Interval index : indices) {
    int64_t count =
        index.isPoint() || places.size() == kSide * kSide ? 1 : kSide;
    areAllRead =
        b.andi(areAllRead, b.below(b.sub(index.high, index.low), count));
    for (const Values &place : std::exchange(places, {}))
      for (int64_t i = 0; i < count; ++i)
        places.push_back(join(place, b.min(b.add(index.low, i), index.high)));
  }
  Type element = cast<ViewType>(view.getType()).getValueType();
  Values entries;
  for (const Values &place : places)
    entries.push_back(LoadOp::create(b, element, view, place));
  return getHull(b, entries);
}

/// A tile meets few entries of a table of coarse blocks, so all are read.
Interval IntervalEvaluator::evaluateGather(GatherOp gather) {
  constexpr int64_t kLongestLine = 64;
  if (!BoundsOp::canRead(gather.getView().getType()))
    return {};
  SmallVector<Interval> indices;
  SmallVector<unsigned> varying;
  for (Value index : gather.getIndices()) {
    Interval interval = evaluate(index);
    if (!interval)
      return {};
    if (!interval.isPoint())
      varying.push_back(indices.size());
    indices.push_back(interval);
  }
  Value areAllRead = b.i1(true);
  Interval hull;
  if (varying.size() == 1) {
    Value span = b.sub(indices[varying[0]].high, indices[varying[0]].low);
    areAllRead = b.below(span, kLongestLine);
    hull = readLine(b, gather.getView(),
                    llvm::map_to_vector(indices, std::mem_fn(&Interval::low)),
                    b.select(areAllRead, b.add(span, 1), 0), varying[0]);
  } else {
    hull = readSquare(b, gather.getView(), indices, areAllRead);
  }
  bool isMask = gather.getType().getElementType().isInteger(1);
  llvm::ConstantRange any = ranges.get(gather);
  return {b.select(areAllRead, hull.low,
                   isMask ? 0 : any.getSignedMin().getSExtValue()),
          b.select(areAllRead, hull.high,
                   isMask ? 1 : any.getSignedMax().getSExtValue())};
}

/// Where the table has the answer, the mask's own vectors are not read.
Interval IntervalEvaluator::evaluateSummary(SummaryOp summary) {
  constexpr int64_t kSide = SummaryOp::kCellSide;
  SmallVector<Values> places(1);
  Value isKnown = b.i1(true);
  Values indices =
      join(summary.getIndices(), summary.getRows(), summary.getCols());
  for (auto [index, extent] :
       llvm::zip(indices, summary.getTable().getType().getExtents())) {
    auto range = index.getDefiningOp<RangeOp>();
    Interval cells = evaluate(index);
    if (!cells || !isa<StringAttr>(extent) ||
        (range && range.getSize() > 2 * kSide))
      return evaluate(summary.getMask());
    int64_t count = 1;
    if (range) {
      int64_t granule = std::gcd(range.getSize(), kSide);
      int64_t slack =
          kSide - (isMultipleOf(range.getFirst(), granule) ? granule : 1);
      count = llvm::divideCeilSigned(range.getSize() + slack, kSide);
      cells = {b.emit<DivOp>(cells.low, b.i64(kSide)),
               b.emit<DivOp>(cells.high, b.i64(kSide))};
    }
    Value size = SizeOp::create(b, cast<StringAttr>(extent));
    isKnown =
        b.andi(b.andi(isKnown, b.below(b.sub(cells.high, cells.low), count)),
               b.andi(b.below(cells.low, size), b.below(cells.high, size)));
    for (const Values &place : std::exchange(places, {}))
      for (int64_t i = 0; i < count; ++i)
        places.push_back(join(place, b.min(b.add(cells.low, i), cells.high)));
  }
  Interval listed{isKnown, b.invert(isKnown)};
  for (const Values &place : places) {
    Value kind = LoadOp::create(b, b.getF32Type(), summary.getTable(), place);
    listed = {b.andi(listed.low,
                     b.fcompare(arith::CmpFPredicate::OGT, kind, b.f32(1))),
              b.ori(listed.high,
                    b.fcompare(arith::CmpFPredicate::OGT, kind, b.f32(0)))};
  }

  IntervalEvaluator inner(b, loop, known[loop.getInductionVar()]);
  inner.isNeeded = b.andi(isNeeded ? isNeeded : b.i1(true), b.invert(isKnown));
  Interval own = inner.evaluate(summary.getMask());
  if (!own)
    return listed;
  Value isUnread = inner.hasUsedNeed ? isKnown : b.i1(false);
  return {b.ori(listed.low, b.andi(own.low, b.invert(isUnread))),
          b.andi(listed.high, b.ori(own.high, isUnread))};
}
