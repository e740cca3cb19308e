//===- Elementwise.cpp - Lowers arith and math ops on tiles and scalars ---===//

#include "../Lowering.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::hopper;

bool hopper::isLowerableElementwise(Operation *op) {
  if (isa<attn::DivOp, attn::ModOp, math::AbsFOp, math::ExpOp, math::Exp2Op,
          math::LogOp, math::Log2Op, math::TanhOp, math::SqrtOp, math::RsqrtOp,
          math::FloorOp, math::RoundEvenOp, math::Log1pOp, math::SinOp,
          math::CosOp, math::ErfOp, math::FmaOp>(op))
    return true;
  return isa<arith::ArithDialect>(op->getDialect()) &&
         op->hasTrait<OpTrait::Elementwise>() && op->getNumResults() == 1 &&
         (!isa<arith::BitcastOp>(op) ||
          getElementTypeOrSelf(op->getResult(0)).getIntOrFloatBitWidth() ==
              32) &&
         !isa<arith::CeilDivSIOp, arith::CeilDivUIOp, arith::FloorDivSIOp,
              arith::RemFOp>(op);
}

static void lowerConstant(Emitter &b, arith::ConstantOp op) {
  Type element = getElementTypeOrSelf(op.getType());
  APInt integer;
  Value value = matchPattern(op.getValue(), m_ConstantInt(&integer))
                    ? b.integer(element, integer.getSExtValue())
                    : b.f32(static_cast<float>(*attn::getConstantNumber(op)));
  b.set(op, b.generate(element, 1, 1, [&](int64_t, int64_t) { return value; }));
}

static void lowerSelect(Emitter &b, arith::SelectOp op) {
  Fragment condition = b.get(op.getCondition());
  Fragment x = b.get(op.getTrueValue());
  if (condition.rows * condition.cols > 1 ||
      (!x.isPacked() && x.element.isIntOrFloat()))
    return lowerElementwise(b, op);
  // One condition picks whole registers, whatever they hold.
  Values chosen;
  for (auto [a, c] :
       llvm::zip(b.flatten(op.getTrueValue()), b.flatten(op.getFalseValue())))
    chosen.push_back(b.select(condition.values[0], a, c));
  b.unflatten(op.getResult(), chosen);
}

/// A row is the same in all consumers, so each takes its share of one that
/// meets a tile held by columns.
static void lowerBroadcast(Emitter &b, attn::BroadcastOp op) {
  Fragment source = b.get(op.getSource());
  if (!b.holding.isByColumns || source.cols <= b.holding.ownCols)
    return b.set(op, source);
  int64_t cols = b.holding.ownCols;
  if (source.form == Fragment::Affine) {
    source.cols = cols;
    return b.set(
        op, b.addIndices(source, Fragment::ofScalar(b.mul(
                                     b.widen(b.getFirstCol()), source.step))));
  }
  b.set(op, b.generate(source.element, 1, cols, [&](int64_t, int64_t col) {
    Value element = b.at(source, 0, col);
    for (int64_t consumer = 1; consumer < b.consumers; ++consumer)
      element = b.select(b.eq(b.getConsumer(), consumer),
                         b.at(source, 0, consumer * cols + col), element);
    return element;
  }));
}

static void lowerSize(Emitter &b, attn::SizeOp op) {
  b.set(op, b.abi.sizes[op.getSizeName()]);
}

bool hopper::isRelaxed(Operation *op) {
  return arith::bitEnumContainsAll(
      cast<arith::ArithFastMathInterface>(op).getFastMathFlagsAttr().getValue(),
      arith::FastMathFlags::afn);
}

/// Whether all of a row, or all of a column, has one value.
static bool isShared(const Fragment &x) { return x.rows == 1 || x.cols == 1; }

/// A relaxed quotient is within 2 units in the last place, or 8 for a divisor
/// beyond 2^126.
static Value divide(Emitter &b, arith::DivFOp op, Value x, Value y) {
  double divisor = attn::getConstantNumber(y).value_or(NAN);
  auto inverse = static_cast<float>(1 / divisor);
  // A logarithm is 0, infinite or of moderate size. One
  // correction by the exact remainder then rounds correctly, with no branch.
  Operation *top = op.getLhs().getDefiningOp();
  if (!isRelaxed(op) && isa_and_nonnull<math::LogOp, math::Log2Op>(top) &&
      std::abs(std::log2(std::abs(divisor))) < 32) {
    Value rough = b.fmul(x, b.f32(inverse));
    Value exact = b.fma(b.fma(rough, b.f32(static_cast<float>(-divisor)), x),
                        b.f32(inverse), rough);
    return b.select(b.fcompare(arith::CmpFPredicate::UNO, exact, exact), rough,
                    exact);
  }
  if (!isRelaxed(op))
    return b.emit<arith::DivFOp>(x, y);
  if (std::isnormal(inverse))
    return b.fmul(x, b.f32(inverse));
  if (isShared(b.get(op.getRhs())))
    return b.fmul(x, b.inlinePtx("rcp.approx.f32 $0, $1;", "=f,f",
                                 b.getF32Type(), y, /*hasEffects=*/false)[0]);
  return attn::getConstantNumber(x) == 1
             ? b.reciprocal(y)
             : b.intrinsic("llvm.nvvm.div.full", b.getF32Type(), {x, y});
}

/// Null unless the ranges prove that 32 bits give the same.
static Value lowerIn32Bits(Emitter &b, Operation *op, ValueRange operands) {
  auto isWide = [](Value value) {
    return getElementTypeOrSelf(value).isInteger(64);
  };
  auto fits = [&](Value value) {
    return !isWide(value) || b.ranges.fitsI32(value);
  };
  Value result = op->getResult(0);
  if (!isWide(op->getOperands().back()) || !fits(result))
    return {};
  Values narrowed = operands;
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  bool isExact = isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::AndIOp,
                     arith::OrIOp, arith::XOrIOp, arith::SelectOp>(op) ||
                 (isa<arith::MinSIOp, arith::MaxSIOp, arith::MinUIOp,
                      arith::CmpIOp, arith::SIToFPOp>(op) &&
                  llvm::all_of(op->getOperands(), fits));
  if (isa<arith::ShRSIOp>(op) && llvm::all_of(op->getOperands(), fits)) {
    narrowed[1] = b.min(operands[1], 31);
    isExact = true;
  }
  // A bound that many elements share can be clamped.
  for (unsigned i : {0, 1})
    if (!isExact && comparison &&
        comparison.getPredicate() <= arith::CmpIPredicate::sge &&
        isShared(b.get(op->getOperand(i))) &&
        llvm::ConstantRange(APInt(64, INT32_MIN + 1, true),
                            APInt(64, INT32_MAX))
            .contains(b.ranges.get(op->getOperand(1 - i)))) {
      narrowed[i] = b.clamp(operands[i], INT32_MIN, INT32_MAX);
      isExact = true;
    }
  if (!isExact)
    return {};
  for (Value &operand : narrowed)
    operand = isWide(operand) ? b.narrow(operand) : operand;
  if (isWide(result))
    return b.widenSigned(b.reapply(op, narrowed, b.getI32Type()));
  return b.reapply(op, narrowed,
                   comparison ? b.getI1Type() : Type(b.getF32Type()));
}

/// Null unless `op` makes or takes a number that needs all of 32 unsigned bits,
/// as the distance of two i32 does.
static Value lowerUnsigned(Emitter &b, Operation *op, ValueRange operands) {
  auto fits = [&](Value value) {
    return b.ranges.get(value).getActiveBits() <= 32;
  };
  if (!isa<arith::MaxSIOp, arith::SIToFPOp>(op) ||
      !operands[0].getType().isInteger(64))
    return {};
  Value x = b.narrow(operands[0]);
  if (attn::isMagnitude(op) && fits(op->getResult(0)))
    return b.widen(b.select(b.lt(operands[0], 0), b.sub(b.i32(0), x), x));
  if (!llvm::all_of(op->getOperands(), fits))
    return {};
  return isa<arith::SIToFPOp>(op)
             ? b.emit<arith::UIToFPOp>(b.getF32Type(), x)
             : b.widen(b.emit<arith::MaxUIOp>(x, b.narrow(operands[1])));
}

/// Whether a loop finds the digits of its count with `op`. ptxas would invert
/// the divisor again in each block.
static bool dividesInLoop(Operation *op) {
  Operation *parent = op->getParentOp();
  auto loop = dyn_cast<scf::ForOp>(
      isa<ProduceColumnsOp>(parent) ? parent->getParentOp() : parent);
  Value divisor = op->getOperand(1);
  return loop && divisor.getType().isInteger(32) &&
         !attn::getConstantNumber(divisor) && !attn::isDefinedIn(divisor, loop);
}

static Value lowerElement(Emitter &b, Operation *op, ValueRange operands) {
  Value x = operands[0], result = op->getResult(0);
  Type element = getElementTypeOrSelf(result);
  Type type = isa<FloatType>(element) ? b.getF32Type() : element;
  bool isFrequent =
      attn::isTile(result.getType()) ||
      isa<ProduceColumnsOp, DiagonalsOp, attn::FindRunOp>(op->getParentOp());
  if (Value special = operands.size() == 1 ? applyFunction(b, op, x) : Value())
    return special;
  if (Value narrow = isFrequent ? lowerIn32Bits(b, op, operands) : Value())
    return narrow;
  if (Value narrow = isFrequent ? lowerUnsigned(b, op, operands) : Value())
    return narrow;
  Value general =
      llvm::TypeSwitch<Operation *, Value>(op)
          .Case<arith::ExtFOp, arith::TruncFOp>([&](auto) { return x; })
          .Case<attn::DivOp, attn::ModOp>([&](auto) {
            bool isNarrow = b.ranges.get(op->getOperand(0))
                                .abs()
                                .getUnsignedMax()
                                .ult(UINT32_MAX);
            return b.divideDown(isa<attn::ModOp>(op), x, operands[1], isNarrow,
                                isFrequent);
          })
          .Case<arith::DivUIOp, arith::RemUIOp>([&](auto) {
            return dividesInLoop(op)
                       ? b.divideOften(isa<arith::RemUIOp>(op), x, operands[1])
                       : b.reapply(op, operands, type);
          })
          .Case([&](arith::FPToSIOp) {
            // The instruction saturates, but LLVM would not rely on that.
            if (!type.isInteger(64))
              return b.intrinsic("llvm.fptosi.sat", type, x);
            return b.select(b.fcompare(arith::CmpFPredicate::ORD, x, x),
                            b.intrinsic("llvm.nvvm.f2ll.rz", type, x), 0);
          })
          .Case([&](arith::DivFOp quotient) {
            return divide(b, quotient, x, operands[1]);
          })
          .Case([&](math::FmaOp) { return b.fma(x, operands[1], operands[2]); })
          .Default([&](Operation *) { return b.reapply(op, operands, type); });
  bool fits = isFrequent && type.isInteger(64) && b.ranges.fitsI32(result);
  return fits ? b.emit<arith::ExtSIOp>(type, b.narrow(general)) : general;
}

/// A bitwise function for an op on truth values, or null.
static std::function<Value(Value, Value)> getLogic(FragmentBuilder &b,
                                                   Operation *op) {
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  auto compares = [&](arith::CmpIPredicate predicate) {
    return comparison && comparison.getPredicate() == predicate;
  };
  if (isa<arith::AndIOp>(op))
    return [&](Value u, Value v) { return b.andi(u, v); };
  if (isa<arith::OrIOp>(op))
    return [&](Value u, Value v) { return b.ori(u, v); };
  if (isa<arith::XOrIOp>(op) || compares(arith::CmpIPredicate::ne))
    return [&](Value u, Value v) { return b.xori(u, v); };
  if (compares(arith::CmpIPredicate::ult))
    return [&](Value u, Value v) { return b.andi(b.invert(u), v); };
  return nullptr;
}

/// Whether logic makes `mask` from a comparison of floats in its own block.
static bool testsFloats(Value mask) {
  Operation *op = mask.getDefiningOp();
  return isa_and_nonnull<arith::CmpFOp>(op) ||
         (op && op->hasTrait<OpTrait::Elementwise>() &&
          llvm::any_of(op->getOperands(), [&](Value operand) {
            return operand.getType() == mask.getType() &&
                   operand.getParentBlock() == op->getBlock() &&
                   testsFloats(operand);
          }));
}

static bool outlivesWait(Operation *op) {
  Operation *next = op;
  while (next->getNextNode() && !isa<AwaitOp>(next))
    next = next->getNextNode();
  return op->getResult(0).isUsedOutsideOfBlock(op->getBlock()) ||
         llvm::any_of(op->getUsers(), [&](Operation *user) {
           return next->isBeforeInBlock(user);
         });
}

/// Whether a mask is kept for later. As predicates, it would overflow their few
/// registers. A test of floats is mostly used at once.
static bool isKeptMask(Value mask) {
  Operation *op = mask.getDefiningOp();
  return getElementTypeOrSelf(mask).isInteger(1) && !isa<arith::CmpFOp>(op) &&
         llvm::any_of(mask.getUsers(), [&](Operation *user) {
           return isa<attn::SoftmaxStepOp, attn::BroadcastOp, VoteOp>(user) ||
                  (isa<arith::SelectOp>(user) &&
                   attn::isReal(user->getResult(0)) &&
                   (!testsFloats(mask) || outlivesWait(op)));
         });
}

/// Keeps indices, masks and narrow floats in their compact forms, where that is
/// exact.
static std::optional<Fragment> lowerCompactly(Emitter &b, Operation *op,
                                              ArrayRef<Fragment> operands) {
  const Fragment &x = operands.front(), &y = operands.back();
  if (isa<arith::SelectOp>(op) && y.isPacked())
    return b.selectPacked(x, operands[1], y);
  if (isa<arith::MulFOp>(op) && x.element.isBF16() && x.rows == y.rows &&
      x.cols == y.cols) {
    Fragment product = x;
    // Adding -0 changes no product.
    StringRef text = b.chip->hasTma ? "mul.rn.bf16x2 $0, $1, $2;"
                                    : "{.reg .b32 z; mov.b32 z, 0x80008000; "
                                      "fma.rn.bf16x2 $0, $1, $2, z;}";
    for (auto [pair, other] : llvm::zip(product.values, y.values))
      pair = b.inlinePtx(text, "=r,r,r", b.getI32Type(), {pair, other},
                         /*hasEffects=*/false)[0];
    return product;
  }
  if (x.element.isInteger(64)) {
    // Others are better off in 32 bits.
    bool isLinear = x.isLinear() && y.isLinear();
    if (isa<arith::AddIOp, arith::SubIOp>(op) && isLinear &&
        b.ranges.neverWraps(op))
      return b.addIndices(x, y, isa<arith::AddIOp>(op) ? 1 : -1);
    if (isa<arith::MulIOp>(op) && x.form == Fragment::Affine &&
        b.ranges.neverWraps(op))
      return b.multiplyIndices(x, y);
    auto isNarrow = [&](Value side) {
      return b.ranges.fitsI32(side) &&
             b.ranges.get(side).getSignedMin().sgt(INT32_MIN / 2);
    };
    if (auto comparison = dyn_cast<arith::CmpIOp>(op);
        comparison && isLinear && x.step != y.step)
      return b.compareIndices(comparison.getPredicate(), x, y,
                              llvm::all_of(op->getOperands(), isNarrow));
  }
  if (auto logic = x.element.isInteger(1) ? getLogic(b, op) : nullptr) {
    bool hasBits = (x.form == Fragment::Bits || y.form == Fragment::Bits) &&
                   (!testsFloats(op->getResult(0)) || outlivesWait(op));
    return hasBits ? b.combineMasks(b.packMask(x), b.packMask(y), logic)
                   : b.combineMasks(x, y, logic);
  }
  // One conversion for each row, since conversions are slow. With short steps
  // it is exact below 2^23.
  if (!isa<arith::SIToFPOp>(op) || x.form != Fragment::Affine ||
      std::abs(x.step) > 1024)
    return std::nullopt;
  return b.generate(
      getElementTypeOrSelf(op->getResult(0)), x.rows, x.cols,
      [&](int64_t row, int64_t col) {
        Value first = b.emit<arith::SIToFPOp>(b.getF32Type(), b.at(x, row, 0));
        return b.fadd(first,
                      b.f32(static_cast<float>(x.step * getColumnOffset(col))));
      });
}

/// A product that nothing else sees need not be rounded before it is added.
static std::optional<Fragment> lowerAsFma(Emitter &b, Operation *op,
                                          ArrayRef<Fragment> operands) {
  if (!isa<arith::AddFOp, arith::SubFOp>(op) || !operands[0].element.isF32() ||
      !attn::isMatrix(op->getResult(0).getType()))
    return std::nullopt;
  for (unsigned i : {0, 1}) {
    auto product = op->getOperand(i).getDefiningOp<arith::MulFOp>();
    if (!product || !product->hasOneUse() ||
        product->hasAttr(attn::kRoundedAttribute) || isShared(operands[i]))
      continue;
    auto negatedIf = [&](bool negate, Value x) {
      return negate && isa<arith::SubFOp>(op) ? b.emit<arith::NegFOp>(x) : x;
    };
    return b.map(
        b.getF32Type(),
        {b.get(product.getLhs()), b.get(product.getRhs()), operands[1 - i]},
        [&](ValueRange v) {
          return b.fma(negatedIf(i == 1, v[0]), v[1], negatedIf(i == 0, v[2]));
        });
  }
  return std::nullopt;
}

void hopper::lowerElementwise(Emitter &b, Operation *op) {
  Value result = op->getResult(0);
  auto operands = llvm::map_to_vector<3>(
      op->getOperands(), [&](Value operand) { return b.get(operand); });
  // LLVM would test each bit of a mask before the loop, and keep all results.
  if (isa<arith::SelectOp>(op) && operands[0].form == Fragment::Bits &&
      op->getOperand(0).getParentBlock() != op->getBlock() &&
      (isa<scf::ForOp>(op->getParentOp()) ||
       isa<RoleOp>(op->getOperand(0).getParentBlock()->getParentOp())))
    b.pinAll(operands[0].values);
  std::optional<Fragment> special = lowerCompactly(b, op, operands);
  if (!special)
    special = lowerAsFma(b, op, operands);
  if (!special)
    special = b.map(getElementTypeOrSelf(result), operands,
                    [&](ValueRange v) { return lowerElement(b, op, v); });
  b.set(result, isKeptMask(result) ? b.packMask(*special) : *special);
}

void hopper::addElementwise(LoweringTable &table) {
  table.add(lowerConstant, lowerSelect, lowerBroadcast, lowerSize);
}
