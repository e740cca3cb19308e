//===- Rules.cpp - The gradient of each op --------------------------------===//

#include "Rules.h"

#include "Steps.h"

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

namespace {
/// `d` is the gradient of the op's result.
class Rules {
public:
  Rules(Scope &scope, Operation *op, Cotangent d)
      : scope(scope), b(scope.b), op(op), d(d) {}

  bool apply();

private:
  Value operand(unsigned i) { return scope.get(op->getOperand(i)); }
  Value result() { return scope.get(op->getResult(0)); }
  void give(unsigned i, function_ref<Cotangent()> makeTerm) {
    give(op->getOperand(i), makeTerm);
  }
  void give(Value value, function_ref<Cotangent()> makeTerm) {
    scope.give(value, [&] {
      Cotangent term = makeTerm();
      term.mayBeUnused = d.mayBeUnused || isa<BroadcastOp>(op);
      return term;
    });
  }
  void pass(unsigned i) { scope.give(op->getOperand(i), d); }
  /// Gives an operand `d` times its slope.
  void slope(unsigned i, function_ref<Value()> makeSlope) {
    give(i, [&] { return times(makeSlope()); });
  }
  Cotangent times(Value slope);
  /// A factor's slope is the product over that factor. A tiny number in place
  /// of 0 cancels from its own, and leaves next to nothing of the others'.
  Value avoidZero(Value x) { return b.where(b.equal(x, 0.0), 0x1p-50, x); }
  Value getDotOperand(Value tile);
  void reverseSelect();
  void reverseExtreme(bool isMaximum);
  void reverseDot();
  void reverseSolve(SolveOp solve);
  Value reverseReduce(Combiner combiner, Value g);
  Value reverseScan(ScanOp scan, Value g);
  Value reverseRunningExtreme(Value g, bool isReverse);
  Value reversePermute(PermuteOp permute, Value g);
  Value reversePick(Value g);
  bool applyToElements();

  Scope &scope;
  TileBuilder &b;
  Operation *op;
  Cotangent d;
};
} // namespace

static bool mayHavePole(Value slope) {
  return llvm::any_of(getSources(slope), [](Value source) {
    Operation *op = source.getDefiningOp();
    return isa_and_nonnull<math::LogOp, math::Log2Op, math::RsqrtOp>(op) ||
           (isa_and_nonnull<arith::DivFOp>(op) &&
            !getConstantNumber(op->getOperand(1)));
  });
}

Cotangent Rules::times(Value slope) {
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

void Rules::reverseSelect() {
  for (unsigned i : {1, 2})
    give(i, [&] {
      Value holds = b.spread(i == 1 ? operand(0) : b.negate(operand(0)),
                             d.value.getType());
      return Cotangent{d.value, b.meet(d.mask, holds), d.factor};
    });
}

/// A tie gives half to each side, as in PyTorch.
void Rules::reverseExtreme(bool isMaximum) {
  for (unsigned i : {0, 1})
    give(i, [&] {
      Value own = operand(i), other = operand(1 - i);
      Value loses = isMaximum ? b.above(other, own) : b.above(own, other);
      return d.with(b.where(
          loses, 0.0,
          b.where(b.equal(own, other), b.times(d.value, 0.5), d.value)));
    });
}

/// An operand of the forward dot, as the backward ones take it: 8 bits become
/// bf16.
Value Rules::getDotOperand(Value tile) {
  Operation *source = tile.getDefiningOp();
  if (!isEightBit(tile.getType()))
    return tile;
  if (isa_and_nonnull<TransposeOp>(source))
    return b.transposed(getDotOperand(source->getOperand(0)));
  if (auto load = dyn_cast_or_null<LoadOp>(source))
    return LoadOp::create(b, withElement(tile.getType(), b.getBF16Type()),
                          load.getView(), load.getIndices());
  return b.convert(source && source->hasAttr(kUnroundedAttribute)
                       ? source->getOperand(0)
                       : tile,
                   b.getBF16Type());
}

void Rules::reverseDot() {
  if (cast<DotOp>(op).getAcc())
    pass(2);
  Value left = getDotOperand(operand(0)), right = getDotOperand(operand(1));
  Value g = b.convert(d.applyMask(b).value, getElementTypeOrSelf(left));
  auto giveProduct = [&](Value to, Value x, Value y) {
    // Transposing the operands is free, and transposing the product is not.
    auto flipped = to.getDefiningOp<TransposeOp>();
    give(flipped ? flipped.getSource() : to, [&] {
      return Cotangent{flipped
                           ? DotOp::create(b, b.transposed(y), b.transposed(x))
                           : DotOp::create(b, x, y),
                       {},
                       d.factor};
    });
  };
  giveProduct(op->getOperand(0), g, b.transposed(right));
  giveProduct(op->getOperand(1), b.transposed(left), g);
}

/// From L x = b follow d_b = L^-T d_x, and d_L = -d_b x^T below the diagonal.
void Rules::reverseSolve(SolveOp solve) {
  Type element = getElementTypeOrSelf(operand(0));
  Value right = SolveOp::create(b, solve.getType(), operand(0),
                                b.convert(d.applyMask(b).value, element),
                                !solve.getTransposed());
  scope.give(solve.getRhs(), Cotangent{right, {}, d.factor});
  give(0, [&] {
    Value x = b.convert(right, element), y = b.convert(result(), element);
    if (solve.getTransposed())
      std::swap(x, y);
    Value product = DotOp::create(b, x, b.transposed(y));
    Side side = getSide(product.getType(), 0);
    Value row = b.positions(side.axis ? scope.get(findRange(op, side.axis))
                                      : b.wholeRange(b.i64(0), side.size));
    return Cotangent{b.emit<arith::NegFOp>(product),
                     b.lt(b.spread(b.transposed(row), product.getType()),
                          b.spread(row, product.getType())),
                     d.factor};
  });
}

Value Rules::reverseReduce(Combiner combiner, Value g) {
  Value x = operand(0);
  if (combiner == Combiner::Sum)
    return b.spread(g, x.getType());
  if (combiner != Combiner::Product) {
    Value ties = b.equal(x, result());
    return b.where(ties, b.over(g, b.reduce(Combiner::Sum, b.count(ties))),
                   0.0);
  }
  Value safe = avoidZero(x);
  return b.over(b.times(g, b.reduce(Combiner::Product, safe)), safe);
}

/// Each element that takes the lead gets the sum of `g` up to the next one that
/// does. That is the sum to the end, less the next leader's. Leaders take turns
/// at being odd and even, so a scan over the other kind finds the next; and
/// sums of one sign fall, so a maximum can pick it.
Value Rules::reverseRunningExtreme(Value g, bool isReverse) {
  Value leads = b.equal(operand(0), result());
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

Value Rules::reverseScan(ScanOp scan, Value g) {
  bool isReverse = scan.getReverse();
  if (scan.getCombiner() == Combiner::Sum)
    return b.scan(Combiner::Sum, g, !isReverse);
  if (scan.getCombiner() != Combiner::Product)
    return reverseRunningExtreme(g, isReverse);
  Value safe = avoidZero(operand(0));
  Value terms = b.times(g, b.scan(Combiner::Product, safe, isReverse));
  return b.over(b.scan(Combiner::Sum, terms, !isReverse), safe);
}

Value Rules::reversePermute(PermuteOp permute, Value g) {
  Type type = getGradientType(permute.getSource().getType());
  SmallVector<int64_t> inverse(getCols(type), -1);
  for (auto [to, from] : llvm::enumerate(permute.getColumns()))
    if (from >= 0)
      inverse[from] = static_cast<int64_t>(to);
  return PermuteOp::create(b, type, g, inverse);
}

/// Sums one column at a time, which keeps the order of the terms fixed.
Value Rules::reversePick(Value g) {
  Type type = getGradientType(op->getOperand(0).getType());
  Value columns =
      b.positions(b.wholeRange(b.i64(0), getCols(type)), /*isRow=*/true);
  emitRemark(op->getLoc(), Cost::Multiple)
      << "the gradient of this gather goes through the tile once for each of "
         "its "
      << getCols(type) << " choices";
  LoopBuilder loop(b, b.domain(b.i64(0), b.i64(getCols(type))));
  auto isChosen = [&](Value index) {
    return b.eq(index, b.spread(loop.items[0], index.getType()));
  };
  Value sums = loop.carryZeros(type);
  loop.setNext(sums, b.where(isChosen(columns),
                             b.reduce(Combiner::Sum,
                                      b.where(isChosen(operand(1)), g, 0.0)),
                             sums));
  loop.finish();
  return loop.getResult(sums);
}

bool Rules::applyToElements() {
  auto reciprocal = [&](Value x) {
    Value scalar = getRepeated(b, x);
    auto repeated = x.getDefiningOp<BroadcastOp>();
    return b.over(1.0, scalar ? scalar : repeated ? repeated.getSource() : x);
  };
  if (isa<arith::AddFOp, arith::SubFOp, arith::ExtFOp, arith::TruncFOp>(op)) {
    pass(0);
    if (op->getNumOperands() == 2)
      give(1, [&] {
        return isa<arith::AddFOp>(op) ? d
                                      : d.with(b.emit<arith::NegFOp>(d.value));
      });
  } else if (isa<arith::NegFOp>(op)) {
    slope(0, [&] { return b.f32(-1); });
  } else if (isa<arith::MulFOp, math::FmaOp>(op)) {
    slope(0, [&] { return operand(1); });
    slope(1, [&] { return operand(0); });
    if (isa<math::FmaOp>(op))
      pass(2);
  } else if (isa<arith::DivFOp>(op)) {
    slope(0, [&] { return reciprocal(operand(1)); });
    slope(1, [&] {
      return b.emit<arith::NegFOp>(b.times(result(), reciprocal(operand(1))));
    });
  } else if (isa<math::AbsFOp>(op)) {
    slope(0, [&] {
      return b.where(b.above(operand(0), 0.0), 1.0,
                     b.where(b.above(0.0, operand(0)), -1.0, 0.0));
    });
  } else if (isa<math::ExpOp, math::Exp2Op>(op)) {
    d = isa<math::ExpOp>(op) ? d : times(b.f32(ln2));
    slope(0, [&] { return result(); });
  } else if (isa<math::LogOp, math::Log2Op>(op)) {
    d = isa<math::LogOp>(op) ? d : times(b.f32(1 / ln2));
    slope(0, [&] { return reciprocal(operand(0)); });
  } else if (isa<math::Log1pOp>(op)) {
    slope(0, [&] { return b.over(1.0, b.plus(operand(0), 1.0)); });
  } else if (isa<math::SinOp>(op)) {
    slope(0, [&] { return b.emit<math::CosOp>(operand(0)); });
  } else if (isa<math::CosOp>(op)) {
    d = times(b.f32(-1));
    slope(0, [&] { return b.emit<math::SinOp>(operand(0)); });
  } else if (isa<math::ErfOp>(op)) {
    d = times(b.f32(2 * llvm::numbers::inv_sqrtpif));
    slope(0, [&] {
      return b.emit<math::Exp2Op>(
          b.times(b.times(operand(0), -llvm::numbers::log2e), operand(0)));
    });
  } else if (isa<math::TanhOp>(op)) {
    slope(0, [&] { return b.minus(1.0, b.times(result(), result())); });
  } else if (isa<math::SqrtOp>(op)) {
    slope(0, [&] { return b.over(0.5, result()); });
  } else if (isa<math::RsqrtOp>(op)) {
    slope(0, [&] {
      return b.times(b.times(result(), -0.5), b.times(result(), result()));
    });
  } else {
    return false;
  }
  return true;
}

bool Rules::apply() {
  // For an op that mixes places, the mask cannot wait.
  auto mix = [&](unsigned i, function_ref<Value(Value)> makeValue) {
    give(i, [&] {
      return Cotangent{makeValue(d.applyMask(b).value), {}, d.factor};
    });
  };
  if (isa<DetachOp>(op)) {
    pass(1);
  } else if (isa<arith::SelectOp>(op)) {
    reverseSelect();
  } else if (isa<arith::MaximumFOp, arith::MinimumFOp>(op)) {
    reverseExtreme(isa<arith::MaximumFOp>(op));
  } else if (isa<DotOp>(op)) {
    reverseDot();
  } else if (auto solve = dyn_cast<SolveOp>(op)) {
    reverseSolve(solve);
  } else if (isa<TransposeOp>(op)) {
    give(0, [&] {
      return Cotangent{b.transposed(d.value),
                       d.mask ? b.transposed(d.mask) : Value(), d.factor};
    });
  } else if (isa<BroadcastOp>(op)) {
    mix(0, [&](Value g) { return b.sumTo(g, op->getOperand(0).getType()); });
  } else if (auto reduce = dyn_cast<ReduceOp>(op)) {
    mix(0, [&](Value g) { return reverseReduce(reduce.getCombiner(), g); });
  } else if (auto scan = dyn_cast<ScanOp>(op)) {
    mix(0, [&](Value g) { return reverseScan(scan, g); });
  } else if (isa<ConcatOp>(op)) {
    int64_t left = getCols(op->getOperand(0).getType());
    mix(0, [&](Value g) { return b.columns(g, 0, left); });
    mix(1, [&](Value g) {
      return b.columns(g, left, getCols(g.getType()) - left);
    });
  } else if (auto permute = dyn_cast<PermuteOp>(op)) {
    mix(0, [&](Value g) { return reversePermute(permute, g); });
  } else if (isa<PickOp>(op)) {
    mix(0, [&](Value g) { return reversePick(g); });
  } else if (auto slice = dyn_cast<SliceOp>(op)) {
    mix(0, [&](Value g) {
      auto before = static_cast<int64_t>(slice.getOffset());
      int64_t after =
          getCols(slice.getSource().getType()) - before - getCols(g.getType());
      auto zeros = [&](int64_t cols) {
        return b.splat(
            makeTileType(getSide(g.getType(), 0), {cols}, b.getF32Type()), 0);
      };
      g = before ? b.sideBySide(zeros(before), g) : g;
      return after ? b.sideBySide(g, zeros(after)) : g;
    });
  } else {
    return applyToElements();
  }
  return true;
}

bool gradient::applyRule(Scope &scope, Operation *op, Cotangent result) {
  return Rules(scope, op, result).apply();
}
