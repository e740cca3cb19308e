//===- Rules.cpp - The gradient of each op --------------------------------===//

#include "Rules.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

using llvm::numbers::ln2;

void Scope::give(Value value, Cotangent term) {
  if (!varying.contains(value))
    return;
  Cotangent &sum = cotangents[value];
  bool mayBeUnused = term.mayBeUnused && (!sum || sum.mayBeUnused);
  if (sum && sum.mask != term.mask) {
    sum = sum.applyMask(b);
    term = term.applyMask(b);
  }
  auto scaled = [&](const Cotangent &each) {
    return each.factor ? b.times(each.value, each.factor) : each.value;
  };
  sum = !sum ? term
        : sum.factor == term.factor
            ? sum.with(b.plus(sum.value, term.value))
            : Cotangent{b.plus(scaled(sum), scaled(term)), sum.mask};
  sum.mayBeUnused = mayBeUnused;
}

static bool mayHavePole(Value slope) {
  return llvm::any_of(getSources(slope), [](Value source) {
    Operation *op = source.getDefiningOp();
    return isa_and_nonnull<math::LogOp, math::Log2Op, math::RsqrtOp>(op) ||
           (isa_and_nonnull<arith::DivFOp>(op) &&
            !getConstantNumber(op->getOperand(1)));
  });
}

static Cotangent multiply(TileBuilder &b, Cotangent d, Value slope) {
  if (d.mayBeUnused && mayHavePole(slope))
    return d.with(b.where(b.equal(d.value, 0.0), 0.0, b.times(d.value, slope)));
  Value scalar = getRepeated(b, slope);
  if (!scalar)
    return d.with(b.times(d.value, slope));
  return {d.value, d.mask,
          d.factor ? b.times(d.factor, scalar)
                   : b.convert(scalar, b.getF32Type()),
          d.mayBeUnused};
}

/// An operand of the forward dot, as the backward ones take it: 8 bits become
/// bf16.
static Value getDotOperand(TileBuilder &b, Value tile) {
  Operation *source = tile.getDefiningOp();
  if (!isEightBit(tile.getType()))
    return tile;
  if (isa_and_nonnull<TransposeOp>(source))
    return b.transposed(getDotOperand(b, source->getOperand(0)));
  if (auto load = dyn_cast_or_null<LoadOp>(source))
    return LoadOp::create(b, withElement(tile.getType(), b.getBF16Type()),
                          load.getView(), load.getIndices());
  return b.convert(source && source->hasAttr(kUnroundedAttribute)
                       ? source->getOperand(0)
                       : tile,
                   b.getBF16Type());
}

/// Whether `value` divides by a vector, or is a power of one. A bare sum does
/// not count, since dividing by its 0 gives NaN in the forward pass already.
static bool dividesByFloor(Value value) {
  if (!isResultOf<arith::DivFOp, math::RsqrtOp, math::ExpOp, math::Exp2Op>(
          value))
    return false;
  Value vector = getUnrepeated(value.getDefiningOp()->getOperands().back());
  if (isUniform(vector) || isMatrix(vector.getType()))
    return false;
  auto isSum = isResultOf<ForOp, DetachOp, ReduceOp>;
  return isResultOf<math::ExpOp, math::Exp2Op>(value)
             ? llvm::any_of(getSources(vector, isSum),
                            isResultOf<math::LogOp, math::Log2Op>)
             : !isSum(vector);
}

/// Whether `gradient` has come through a division by a sum with a floor, as in
/// `total + eps`. A row with no visible key reaches that floor. Its gradient
/// then exceeds the range of f16, and weights of 0 would make NaN of that.
static bool mayBeHuge(Value gradient) {
  // A power is detached too, and not only a saved result.
  auto endsSearch = [](Value value) {
    auto detach = value.getDefiningOp<DetachOp>();
    return detach ? isResultOf<LoadOp, arith::ExtFOp>(detach.getValue())
                  : isResultOf<LoadOp, DotOp, ForOp>(value);
  };
  auto countRanges = [](Value tile) {
    return !!getSide(tile.getType(), 0).axis +
           !!getSide(tile.getType(), 1).axis;
  };
  auto isState = [&](Value source) {
    return isa<BlockArgument>(source) && isMatrix(source.getType()) &&
           countRanges(source) == 0;
  };
  // The gradient of scores has met those weights already. That of a state must
  // not have its columns tied together by one factor.
  return countRanges(gradient) < 2 &&
         llvm::none_of(getSources(gradient, isResultOf<ForOp, DetachOp>),
                       isState) &&
         llvm::any_of(getSources(gradient, endsSearch), dividesByFloor);
}

static void reverseDot(Scope &scope, DotOp dot, Cotangent d) {
  TileBuilder &b = scope.b;
  if (dot.getAcc())
    scope.give(dot.getAcc(), d);
  Value left = getDotOperand(b, scope.get(dot.getLhs())),
        right = getDotOperand(b, scope.get(dot.getRhs()));
  Type element = getElementTypeOrSelf(left);
  bool mayExceed = element.isF16() && mayBeHuge(d.value);
  d = d.applyMask(b);
  // Such a row shrinks to fit, and its factor moves to the other operands.
  Value excess;
  if (mayExceed) {
    Value peak = b.reduce(Combiner::Max, b.emit<math::AbsFOp>(d.value));
    excess = b.larger(b.times(peak, 0x1p-15), 1.0);
    d.value = b.over(d.value, excess);
    left = b.convert(b.times(left, excess), element);
  }
  Value g = b.convert(d.value, element);
  auto giveProduct = [&](Value to, Value x, Value y, Value factor) {
    // Transposing the operands is free, and transposing the product is not.
    if (auto flipped = to.getDefiningOp<TransposeOp>()) {
      to = flipped.getSource();
      std::tie(x, y) = std::pair(b.transposed(y), b.transposed(x));
      factor = factor ? b.transposed(factor) : factor;
    }
    Value product = DotOp::create(b, x, y);
    scope.give(to, d.with(factor ? b.times(product, factor) : product));
  };
  giveProduct(dot.getLhs(), g, b.transposed(right), excess);
  giveProduct(dot.getRhs(), b.transposed(left), g, {});
}

/// From L x = b follow d_b = L^-T d_x, and d_L = -d_b x^T below the diagonal.
static void reverseSolve(Scope &scope, SolveOp solve, Cotangent d) {
  TileBuilder &b = scope.b;
  Type element = getElementTypeOrSelf(solve.getMatrix());
  Value g = b.convert(d.applyMask(b).value, element);
  Value right =
      SolveOp::create(b, solve.getType(), scope.get(solve.getMatrix()), g,
                      !solve.getTransposed());
  // A tape may hold the inverse.
  if (Value inverse = findInverse(solve); inverse && !solve.getTransposed())
    right = DotOp::create(b, b.transposed(scope.get(inverse)), g);
  Value x = b.convert(right, element), y = b.convert(scope.get(solve), element);
  scope.give(solve.getRhs(),
             Cotangent{b.convert(x, b.getF32Type()), {}, d.factor});
  if (solve.getTransposed())
    std::swap(x, y);
  Value product = DotOp::create(b, x, b.transposed(y));
  Side side = getSide(product.getType(), 0);
  Value row = b.positions(side.axis ? scope.get(findRange(solve, side.axis))
                                    : b.wholeRange(b.i64(0), side.size));
  Cotangent term = d.with(b.emit<arith::NegFOp>(product));
  term.mask = b.lt(b.spread(b.transposed(row), product.getType()),
                   b.spread(row, product.getType()));
  scope.give(solve.getMatrix(), term);
}

// Below, an op has taken `x` and given `y`, whose gradient is `g`.

/// A factor's slope is the product over that factor. A tiny number in place
/// of 0 cancels from its own, and leaves next to nothing of the others'.
static Value avoidZero(TileBuilder &b, Value x) {
  return b.where(b.equal(x, 0.0), 0x1p-50, x);
}

static Value reverseReduce(TileBuilder &b, Combiner combiner, Value x, Value y,
                           Value g) {
  if (combiner == Combiner::Sum)
    return b.spread(g, x.getType());
  if (combiner != Combiner::Product) {
    Value ties = b.equal(x, y);
    return b.where(ties, b.over(g, b.reduce(Combiner::Sum, b.count(ties))),
                   0.0);
  }
  Value safe = avoidZero(b, x);
  return b.over(b.times(g, b.reduce(Combiner::Product, safe)), safe);
}

/// Each element that takes the lead gets the sum of `g` up to the next one that
/// does. That is the sum to the end, less the next leader's. Leaders take turns
/// at being odd and even, so a scan over the other kind finds the next; and
/// sums of one sign fall, so a maximum can pick it.
static Value reverseRunningExtreme(TileBuilder &b, Value leads, Value g,
                                   bool isReverse) {
  Value half = b.times(b.scan(Combiner::Sum, b.count(leads), isReverse), 0.5);
  Value isEven = b.equal(half, b.emit<math::FloorOp>(half));
  auto sumRuns = [&](Value positive) {
    Value rest = b.scan(Combiner::Sum, positive, !isReverse);
    auto next = [&](Value kind) {
      return b.scan(Combiner::Max, b.where(b.meet(leads, kind), rest, 0.0),
                    !isReverse);
    };
    return b.minus(rest, b.where(isEven, next(b.negate(isEven)), next(isEven)));
  };
  return b.where(leads,
                 b.minus(sumRuns(b.larger(g, 0.0)),
                         sumRuns(b.larger(b.times(g, -1.0), 0.0))),
                 0.0);
}

static Value reverseScan(TileBuilder &b, ScanOp scan, Value x, Value y,
                         Value g) {
  bool isReverse = scan.getReverse();
  if (scan.getCombiner() == Combiner::Sum)
    return b.scan(Combiner::Sum, g, !isReverse);
  if (scan.getCombiner() != Combiner::Product)
    return reverseRunningExtreme(b, b.equal(x, y), g, isReverse);
  Value safe = avoidZero(b, x);
  Value terms = b.times(g, b.scan(Combiner::Product, safe, isReverse));
  return b.over(b.scan(Combiner::Sum, terms, !isReverse), safe);
}

static Value reversePermute(TileBuilder &b, PermuteOp permute, Value g) {
  Type type = getGradientType(permute.getSource().getType());
  SmallVector<int64_t> inverse(getCols(type), -1);
  for (auto [to, from] : llvm::enumerate(permute.getColumns()))
    if (from >= 0)
      inverse[from] = static_cast<int64_t>(to);
  return PermuteOp::create(b, type, g, inverse);
}

static Value reverseSlice(TileBuilder &b, SliceOp slice, Value g) {
  auto before = static_cast<int64_t>(slice.getOffset());
  int64_t after =
      getCols(slice.getSource().getType()) - before - getCols(g.getType());
  auto zeros = [&](int64_t cols) {
    return b.splat(
        makeTileType(getSide(g.getType(), 0), {cols}, b.getF32Type()), 0);
  };
  g = before ? b.sideBySide(zeros(before), g) : g;
  return after ? b.sideBySide(g, zeros(after)) : g;
}

/// The gradient of operand `i` of an op that mixes places. Null for other ops.
static Value reverseMixing(TileBuilder &b, Operation *op, unsigned i,
                           ValueRange x, Value y, Value g) {
  int64_t cols = getCols(x[0].getType());
  if (isa<BroadcastOp>(op))
    return b.sumTo(g, x[0].getType());
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reverseReduce(b, reduce.getCombiner(), x[0], y, g);
  if (auto scan = dyn_cast<ScanOp>(op))
    return reverseScan(b, scan, x[0], y, g);
  if (isa<ConcatOp>(op))
    return b.columns(g, i == 0 ? 0 : cols, getCols(x[i].getType()));
  if (auto permute = dyn_cast<PermuteOp>(op))
    return reversePermute(b, permute, g);
  if (auto slice = dyn_cast<SliceOp>(op))
    return reverseSlice(b, slice, g);
  return isa<PickOp>(op)
             ? b.emit<PutOp>(getGradientType(x[0].getType()), g, x[1])
             : Value();
}

/// The factors of an elementwise op's slope in operand `i`. A constant stands
/// apart, so that it can join a gradient's factor. Empty for other ops.
static Values getSlope(TileBuilder &b, Operation *op, unsigned i,
                       ValueRange operands, Value y) {
  Value x = operands[i];
  auto reciprocal = [&](Value divisor) {
    Value scalar = getRepeated(b, divisor);
    return b.over(1.0, scalar ? scalar : getUnrepeated(divisor));
  };
  if (isa<arith::MulFOp, math::FmaOp>(op))
    return {operands[1 - i]};
  if (isa<arith::DivFOp>(op))
    return {i == 0 ? reciprocal(operands[1])
                   : b.emit<arith::NegFOp>(b.times(y, reciprocal(x)))};
  if (isa<arith::NegFOp>(op))
    return {b.f32(-1)};
  if (isa<math::AbsFOp>(op))
    return {b.where(b.above(0.0, x), -1.0, b.count(b.above(x, 0.0)))};
  if (isa<math::ExpOp>(op))
    return {y};
  if (isa<math::Exp2Op>(op))
    return {b.f32(ln2), y};
  if (isa<math::LogOp>(op))
    return {reciprocal(x)};
  if (isa<math::Log2Op>(op))
    return {b.f32(1 / ln2), reciprocal(x)};
  if (isa<math::Log1pOp>(op))
    return {b.over(1.0, b.plus(x, 1.0))};
  if (isa<math::SinOp>(op))
    return {b.emit<math::CosOp>(x)};
  if (isa<math::CosOp>(op))
    return {b.f32(-1), b.emit<math::SinOp>(x)};
  if (isa<math::ErfOp>(op))
    return {
        b.f32(2 * llvm::numbers::inv_sqrtpif),
        b.emit<math::Exp2Op>(b.times(b.times(x, -llvm::numbers::log2e), x))};
  if (isa<math::TanhOp>(op))
    return {b.minus(1.0, b.times(y, y))};
  if (isa<math::SqrtOp>(op))
    return {b.over(0.5, y)};
  if (isa<math::RsqrtOp>(op))
    return {b.times(b.times(y, -0.5), b.times(y, y))};
  return {};
}

/// What operand `i` gets of the result's gradient `d`. Null without a rule.
static Cotangent getTerm(TileBuilder &b, Operation *op, unsigned i,
                         ValueRange x, Value y, Cotangent d) {
  if (isa<arith::AddFOp, arith::ExtFOp, arith::TruncFOp>(op) ||
      (isa<math::FmaOp>(op) && i == 2))
    return d;
  if (isa<arith::SubFOp>(op))
    return i == 0 ? d : d.with(b.emit<arith::NegFOp>(d.value));
  if (isa<arith::SelectOp>(op)) {
    Value holds = b.spread(i == 1 ? x[0] : b.negate(x[0]), d.value.getType());
    d.mask = b.meet(d.mask, holds);
    return d;
  }
  if (isa<arith::MaximumFOp, arith::MinimumFOp>(op)) {
    Value own = x[i], other = x[1 - i];
    if (isa<arith::MinimumFOp>(op))
      std::swap(own, other);
    // A tie gives half to each side, as in PyTorch.
    Value share = b.plus(b.times(b.count(b.above(own, other)), 0.5), 0.5);
    return d.with(b.where(b.above(other, own), 0.0, b.times(d.value, share)));
  }
  if (isa<TransposeOp>(op))
    return {b.transposed(d.value), d.mask ? b.transposed(d.mask) : Value(),
            d.factor, d.mayBeUnused};
  if (Values slope = getSlope(b, op, i, x, y); !slope.empty()) {
    for (Value factor : slope)
      d = multiply(b, d, factor);
    return d;
  }
  // For an op that mixes places, the mask cannot wait.
  d = d.applyMask(b);
  d.mayBeUnused |= isa<BroadcastOp>(op);
  return d.with(reverseMixing(b, op, i, x, y, d.value));
}

bool gradient::applyRule(Scope &scope, Operation *op) {
  Cotangent d = scope.cotangents.lookup(op->getResult(0));
  if (auto detach = dyn_cast<DetachOp>(op)) {
    scope.give(detach.getStandIn(), d);
  } else if (auto dot = dyn_cast<DotOp>(op)) {
    reverseDot(scope, dot, d);
  } else if (auto solve = dyn_cast<SolveOp>(op)) {
    reverseSolve(scope, solve, d);
  } else {
    Values x = scope.getAll(op->getOperands());
    Value y = scope.get(op->getResult(0));
    for (auto [i, operand] : llvm::enumerate(op->getOperands())) {
      if (!scope.varying.contains(operand))
        continue;
      Cotangent term = getTerm(scope.b, op, i, x, y, d);
      if (!term)
        return false;
      scope.give(operand, term);
    }
  }
  return true;
}
