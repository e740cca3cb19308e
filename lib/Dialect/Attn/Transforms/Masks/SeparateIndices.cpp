//===- SeparateIndices.cpp - Parts comparisons into row and column --------===//
//
//   abs(%y - %x) <= %reach     =>     %x >= %y - %reach  &  %x <= %y + %reach
//   %cols // %size <= %y       =>     %cols < (%y + 1) * %size
//   %cols % %n == %rows % %n   =>     (%cols - %rows) % %n == 0
//
// With %y a column and %x a row, the first leaves two instructions for each
// element. The lowering does the second a word at a time, and the third once
// for each diagonal.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Analysis/Polynomial.h"
#include "attn/Dialect/Attn/IR/IntegerRanges.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

namespace mlir::attn {
#define GEN_PASS_DEF_SEPARATEINDICESPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;
using Predicate = arith::CmpIPredicate;

/// Within these, no sum of terms can wrap, in whatever order.
constexpr size_t kMostTerms = 16;
constexpr unsigned kMostBits = 58;
constexpr int kMostComparisons = 4;

namespace {
struct Term {
  Value value;
  int64_t factor;
};
using Sum = SmallVector<Term>;

class Separator {
public:
  Separator(arith::CmpIOp op, IntegerRanges &ranges)
      : op(op), ranges(ranges), b(op.getLoc(), op) {}

  /// Null if the comparison cannot be separated, or is best as it is.
  Value run();

private:
  bool add(Sum &sum, Value value, int64_t factor);
  Value emitSum(ArrayRef<Term> terms, Type type);
  Value compareWithZero(Predicate predicate, Sum sum);
  Value compareSides(Predicate predicate, Value ofCols, Value ofRows);
  Value isAtMost(DivOp quotient, Value bound, bool isStrict);
  Value compareRemainders();
  bool isPlain(Value value);
  Value toMatrix(Value value) { return b.spread(value, op.getType()); }

  arith::CmpIOp op;
  IntegerRanges &ranges;
  ScalarBuilder b;
  int comparisons = 1;
};
} // namespace

/// Scalars stay whole, and so do the products of a vector, which cost little.
static Value lookIntoTile(Value value) {
  if (value.getDefiningOp<BroadcastOp>())
    return getUnrepeated(value);
  auto product = value.getDefiningOp<arith::MulIOp>();
  bool isScaled = product && isMatrix(value.getType()) &&
                  getConstantNumber(product.getRhs());
  bool isSum =
      isTile(value.getType()) &&
      isa_and_nonnull<arith::AddIOp, arith::SubIOp>(value.getDefiningOp());
  return isScaled || isSum ? value : Value();
}

bool Separator::add(Sum &sum, Value value, int64_t factor) {
  Expander expander{lookIntoTile};
  Polynomial terms;
  terms.add(expander.expand(value), static_cast<double>(factor));
  for (auto &[atoms, times] : terms) {
    if (atoms.size() > 1 || std::abs(times) > INT32_MAX ||
        sum.size() == kMostTerms)
      return false;
    Term term{atoms.empty() ? b.i64(1) : expander.atoms[atoms[0]],
              static_cast<int64_t>(times)};
    if (ranges.get(term.value).getMinSignedBits() +
            llvm::Log2_64_Ceil(std::abs(term.factor)) >
        kMostBits)
      return false;
    if (Value scalar = emitUniform(b, term.value))
      term.value = scalar;
    sum.push_back(term);
  }
  return true;
}

/// Whether it is a sum of positions and scalars.
bool Separator::isPlain(Value value) {
  Sum sum;
  return add(sum, value, 1) && llvm::all_of(sum, [](Term term) {
           return !isTile(term.value.getType()) ||
                  term.value.getDefiningOp<IotaOp>();
         });
}

/// The scalars are summed apart, since they cost a thread least.
Value Separator::emitSum(ArrayRef<Term> terms, Type type) {
  Value scalars = b.i64(0), tiles = b.spread(scalars, type);
  for (auto [value, factor] : terms)
    if (!isTile(value.getType()))
      scalars = b.add(scalars, b.mul(value, factor));
    else
      tiles = b.add(
          tiles, b.mul(b.spread(value, type), b.spread(b.i64(factor), type)));
  return b.add(tiles, b.spread(scalars, type));
}

/// Whether a row of quotients is at most a column of bounds. For a negative
/// divisor it gives the opposite.
Value Separator::isAtMost(DivOp quotient, Value bound, bool isStrict) {
  auto column = [&](Value scalar) { return b.spread(scalar, bound.getType()); };
  auto clamp = [&](Value x, const llvm::ConstantRange &range) {
    return b.min(b.max(x, column(b.i64(range.getSignedMin().getSExtValue()))),
                 column(b.i64(range.getSignedMax().getSExtValue() + 1)));
  };
  Value divisor = emitUniform(b, quotient.getRhs());
  Value next = clamp(b.add(bound, column(b.i64(isStrict ? 0 : 1))),
                     ranges.get(quotient));
  Value step = b.select(b.eq(divisor, 0), b.i64(INT32_MAX), divisor);
  Value stop =
      b.add(b.mul(next, column(step)), column(b.widen(b.lt(divisor, 0))));
  return compareSides(Predicate::slt, quotient.getLhs(),
                      clamp(stop, ranges.get(quotient.getLhs())));
}

/// Takes the row's divisions to the column's side, if positions are what is
/// left.
Value Separator::compareSides(Predicate predicate, Value ofCols, Value ofRows) {
  std::function<bool(Value)> isInvertible = [&](Value value) {
    auto quotient = value.getDefiningOp<DivOp>();
    if (auto sum = value.getDefiningOp<arith::AddIOp>();
        sum && emitUniform(b, sum.getRhs()))
      return ranges.neverWraps(sum) && isInvertible(sum.getLhs());
    if (!quotient)
      return isPlain(value);
    Value divisor = emitUniform(b, quotient.getRhs());
    // The products must not wrap, and for a divisor of 0 must clear all
    // dividends.
    return divisor && ranges.fitsI32(divisor) &&
           ranges.get(quotient.getLhs()).getMinSignedBits() <= 33 &&
           ranges.get(quotient).getMinSignedBits() +
                   ranges.get(divisor).getMinSignedBits() <=
               64 &&
           (ranges.get(divisor).getSignedMin().isStrictlyPositive() ||
            ranges.get(quotient.getLhs()).getUnsignedMax().ult(INT32_MAX)) &&
           isInvertible(quotient.getLhs());
  };
  if (isPlain(ofCols) || !isInvertible(ofCols))
    return b.compare(predicate, toMatrix(ofCols), toMatrix(ofRows));
  if (auto sum = ofCols.getDefiningOp<arith::AddIOp>())
    return compareSides(predicate, sum.getLhs(),
                        b.sub(ofRows, b.spread(emitUniform(b, sum.getRhs()),
                                               ofRows.getType())));
  auto quotient = ofCols.getDefiningOp<DivOp>();
  if (predicate == Predicate::eq || predicate == Predicate::ne) {
    Value isEqual = b.xori(isAtMost(quotient, ofRows, false),
                           isAtMost(quotient, ofRows, true));
    return b.xori(isEqual, toMatrix(b.i1(predicate == Predicate::ne)));
  }
  Value isOpposite =
      b.xori(b.lt(emitUniform(b, quotient.getRhs()), 0),
             predicate == Predicate::sgt || predicate == Predicate::sge);
  return b.xori(
      isAtMost(quotient, ofRows,
               predicate == Predicate::slt || predicate == Predicate::sge),
      toMatrix(isOpposite));
}

/// The predicate that holds with the operands swapped.
static Predicate mirror(Predicate predicate) {
  return predicate == Predicate::slt   ? Predicate::sgt
         : predicate == Predicate::sgt ? Predicate::slt
         : predicate == Predicate::sle ? Predicate::sge
         : predicate == Predicate::sge ? Predicate::sle
                                       : predicate;
}

Value Separator::compareWithZero(Predicate predicate, Sum sum) {
  auto *whole = llvm::find_if(
      sum, [](Term term) { return isMatrix(term.value.getType()); });
  if (whole != sum.end()) {
    // A maximum is small enough if both its operands are.
    auto [value, factor] = *whole;
    Operation *extreme = value.getDefiningOp();
    if (!isa_and_nonnull<arith::MaxSIOp, arith::MinSIOp>(extreme) ||
        predicate == Predicate::eq || predicate == Predicate::ne ||
        ++comparisons > kMostComparisons)
      return {};
    sum.erase(whole);
    Values parts;
    for (Value operand : extreme->getOperands())
      if (Sum own = sum; !add(own, operand, factor) ||
                         !parts.emplace_back(compareWithZero(predicate, own)))
        return {};
    bool isBelow = predicate == Predicate::slt || predicate == Predicate::sle;
    return (isa<arith::MaxSIOp>(extreme) == (factor > 0)) == isBelow
               ? b.andi(parts[0], parts[1])
               : b.ori(parts[0], parts[1]);
  }
  Sum ofCols, ofRows;
  for (Term term : sum)
    (getCols(term.value.getType()) > 1 ? ofCols : ofRows).push_back(term);
  if (ofCols.empty())
    return {};
  bool isFlipped = ofCols[0].factor < 0;
  for (Term &term : isFlipped ? ofCols : ofRows)
    term.factor = -term.factor;
  return compareSides(isFlipped ? mirror(predicate) : predicate,
                      emitSum(ofCols, ofCols[0].value.getType()),
                      emitSum(ofRows, getColumnType(op.getLhs().getType())));
}

Value Separator::compareRemainders() {
  auto x = getUnrepeated(op.getLhs()).getDefiningOp<ModOp>(),
       y = getUnrepeated(op.getRhs()).getDefiningOp<ModOp>();
  if (!x || !y || op.getPredicate() > Predicate::ne || !isPlain(x.getLhs()) ||
      !isPlain(y.getLhs()))
    return {};
  Value divisor = emitUniform(b, x.getRhs()),
        other = emitUniform(b, y.getRhs());
  if (!divisor || !other || !isEqualConstantIntOrValue(divisor, other))
    return {};
  Value rest = b.emit<ModOp>(b.sub(toMatrix(x.getLhs()), toMatrix(y.getLhs())),
                             toMatrix(divisor));
  return b.compare(op.getPredicate(), rest, toMatrix(b.i64(0)));
}

Value Separator::run() {
  if (!isMatrix(op.getType()) ||
      !getElementTypeOrSelf(op.getLhs()).isInteger(64) ||
      op.getPredicate() > Predicate::sge)
    return {};
  if (Value diagonal = compareRemainders())
    return diagonal;
  // The lowering compares positions a word at a time, however they are summed.
  Sum sum;
  if ((isPlain(op.getLhs()) && isPlain(op.getRhs())) ||
      !add(sum, op.getLhs(), 1) || !add(sum, op.getRhs(), -1))
    return {};
  return compareWithZero(op.getPredicate(), sum);
}

namespace {
struct SeparateIndices : attn::impl::SeparateIndicesPassBase<SeparateIndices> {
  void runOnKernel(KernelOp kernel) override {
    IntegerRanges ranges;
    kernel.walk([&](arith::CmpIOp comparison) {
      if (Value separated = Separator(comparison, ranges).run())
        comparison.replaceAllUsesWith(separated);
    });
  }
};
} // namespace
