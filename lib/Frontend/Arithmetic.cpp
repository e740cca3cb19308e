//===- Arithmetic.cpp - Operators and elementwise functions ---------------===//

#include "Translator.h"

#include "attn/Dialect/Attn/IR/Flow.h"
#include "llvm/ADT/StringSwitch.h"

#include <cmath>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

/// What `arith` calls an operator, or the predicate of a comparison.
static StringRef getArithName(StringRef op, DType dtype) {
  static constexpr struct {
    StringRef op, ofSigned, ofUnsigned, ofFloats;
  } kNames[] = {{"+", "addi", "addi", "addf"},
                {"-", "subi", "subi", "subf"},
                {"*", "muli", "muli", "mulf"},
                {"/", "", "", "divf"},
                {"&", "andi", "andi", ""},
                {"|", "ori", "ori", ""},
                {"^", "xori", "xori", ""},
                {"max", "maxsi", "maxui", "maximumf"},
                {"min", "minsi", "minui", "minimumf"},
                {"==", "eq", "eq", "oeq"},
                {"!=", "ne", "ne", "une"},
                {"<", "slt", "ult", "olt"},
                {"<=", "sle", "ule", "ole"},
                {">", "sgt", "ugt", "ogt"},
                {">=", "sge", "uge", "oge"}};
  for (auto [known, ofSigned, ofUnsigned, ofFloats] : kNames) {
    StringRef ofIntegers = isSigned(dtype) ? ofSigned : ofUnsigned;
    if (known == op)
      return isFloat(dtype) ? ofFloats : ofIntegers;
  }
  return "";
}

/// Emits an elementwise op, whose result has the type of its operands.
static Value emitNamed(ScalarBuilder &b, const Twine &name,
                       ValueRange operands) {
  OperationState state(b.getLoc(), name.str(), operands, operands[0].getType());
  return b.OpBuilder::create(state)->getResult(0);
}

Object Translator::foldBinary(StringRef op, const Object &left,
                              const Object &right) {
  StringRef name = getArithName(op, left.dtype);
  if (isFloat(left.dtype)) {
    double x = left.real, y = right.real;
    if (auto predicate = arith::symbolizeCmpFPredicate(name))
      return Object::ofBool(
          arith::applyCmpPredicate(*predicate, APFloat(x), APFloat(y)));
    if (op == "max" || op == "min")
      return Object::ofReal(
          (op == "max" ? llvm::maximum : llvm::minimum)(APFloat(x), APFloat(y))
              .convertToDouble());
    return Object::ofReal(op == "+"   ? x + y
                          : op == "-" ? x - y
                          : op == "*" ? x * y
                                      : x / y);
  }
  // Wide enough that nothing overflows before the check below.
  APInt x(128, left.integer, true), y(128, right.integer, true);
  if (auto predicate = arith::symbolizeCmpIPredicate(name))
    return Object::ofBool(arith::applyCmpPredicate(*predicate, x, y));
  if (y.isZero() && (op == "//" || op == "%"))
    fail("division by zero");
  APInt quotient =
      y.isZero() ? y
                 : llvm::APIntOps::RoundingSDiv(x, y, APInt::Rounding::DOWN);
  unsigned shift = y.getLimitedValue(64);
  APInt result = llvm::StringSwitch<APInt>(op)
                     .Case("+", x + y)
                     .Case("-", x - y)
                     .Case("*", x * y)
                     .Case("//", quotient)
                     .Case("%", x - quotient * y)
                     .Case("&", x & y)
                     .Case("|", x | y)
                     .Case("^", x ^ y)
                     .Case("<<", x.shl(shift))
                     .Case(">>", x.ashr(shift))
                     .Case("max", llvm::APIntOps::smax(x, y))
                     .Default(llvm::APIntOps::smin(x, y));
  if (left.dtype == DType::U32)
    result = result.getLoBits(32);
  if (!result.isSignedIntN(64))
    fail("this constant does not fit 64 bits");
  return {.kind = Object::Constant,
          .dtype = left.dtype,
          .integer = result.getSExtValue()};
}

Object Translator::emitPower(const Object &base, const Object &exponent) {
  if (exponent.isConstantIn(0, 64)) {
    Object product = Object::ofInteger(1);
    for (int64_t i = 0; i < exponent.integer; ++i)
      product = binary("*", product, base);
    return product;
  }
  if (exponent.kind == Object::Constant) {
    double power = exponent.getNumber();
    if (base.kind == Object::Constant)
      return Object::ofReal(std::pow(base.getNumber(), power));
    if (std::abs(power) == 0.5)
      return applyMath(power > 0 ? "sqrt" : "rsqrt", base);
    if (power == std::floor(power) && std::abs(power) <= 64) {
      Object product =
          emitPower(convert(base, DType::F32),
                    Object::ofInteger(static_cast<int64_t>(std::abs(power))));
      return power < 0 ? binary("/", Object::ofReal(1), product) : product;
    }
  }
  Object x = convert(base, DType::F32), y = convert(exponent, DType::F32),
         zero = Object::ofReal(0);
  Object power = raise(x, y);
  if (x.kind == Object::Constant && x.real > 0)
    return power;
  // Differentiated as written, it would multiply 0 by infinity at 0.
  Object inBase = select(binary("==", y, 0.0), zero,
                         binary("*", y, raise(x, binary("-", y, 1.0))));
  Object inExponent = select(binary("==", x, 0.0), zero,
                             binary("*", power, applyMath("log", x)));
  return withSlopes(power, {{x, inBase}, {y, inExponent}});
}

/// What is computed before the launch has no gradient, and the host could not
/// evaluate an `attn.detach`.
static bool mayHaveGradient(const Object &object) {
  if (object.kind != Object::Data || !isFloat(object.dtype))
    return false;
  auto isFromTensor = [](Value source) {
    return source.getDefiningOp<LoadOp>() || isTile(source.getType());
  };
  return object.isTile() ||
         llvm::any_of(getSources(object.value), isFromTensor) ||
         Value(object.value).getParentRegion()->getParentOfType<ForallOp>();
}

Object Translator::stopGradient(const Object &value) {
  if (!mayHaveGradient(value))
    return value.isNumeric() ? value : toData(value);
  return Object::ofValue(DetachOp::create(b, value.value, nullptr),
                         value.dtype);
}

Object Translator::withSlopes(const Object &value,
                              ArrayRef<std::pair<Object, Object>> slopes) {
  if (!mayHaveGradient(value))
    return value;
  Object linear = Object::ofReal(0);
  for (const auto &[x, slope] : slopes) {
    if (x.kind != Object::Data)
      continue;
    Value fixed = DetachOp::create(b, toData(slope).value, nullptr);
    linear =
        binary("+", binary("*", x, Object::ofValue(fixed, DType::F32)), linear);
  }
  Values pair = unifyShapes({value, linear});
  return Object::ofValue(DetachOp::create(b, pair[0], pair[1]), DType::F32);
}

/// `x` to the power of `y`, as C has it.
Object Translator::raise(const Object &x, const Object &y) {
  Object size =
      applyMath("exp2", binary("*", y, applyMath("log2", applyMath("abs", x))));
  if (x.kind == Object::Constant && x.real > 0 && x.real != 1)
    return size;
  auto isWhole = [&](const Object &value) {
    return binary("==", applyMath("floor", value), value);
  };
  Object one = Object::ofReal(1);
  Object isOdd =
      binary("&", isWhole(y), unary("~", isWhole(binary("*", y, 0.5))));
  // The reciprocal shows the sign of a zero.
  Object isNegative = binary("<", binary("+", x, binary("/", one, x)), 0.0);
  Object isReal =
      binary("|", isWhole(y),
             binary("|", binary(">=", x, 0.0), binary("==", x, -INFINITY)));
  Object isOne = binary("|", binary("==", y, 0.0),
                        binary("&", binary("==", applyMath("abs", x), one),
                               binary("|", binary("==", x, one), isReal)));
  size = select(isOne, one, select(isReal, size, Object::ofReal(NAN)));
  return select(binary("&", isNegative, isOdd), unary("-", size), size);
}

/// Python's `//` and `%`. An FMA gives the exact remainder of a rounded
/// quotient.
Object Translator::divideReals(bool isRemainder, const Object &x,
                               const Object &y) {
  Object zero = Object::ofReal(0);
  if (x.kind == Object::Constant && y.kind == Object::Constant) {
    if (y.real == 0)
      fail("division by zero");
    double rest = std::fmod(x.real, y.real);
    rest += rest != 0 && (rest < 0) != (y.real < 0) ? y.real : 0;
    return Object::ofReal(isRemainder ? rest
                                      : std::round((x.real - rest) / y.real));
  }
  Object quotient = zero, rest = x;
  // The second round takes what a quotient beyond 2^24 leaves.
  for (int round = 0; round < 2; ++round) {
    Object ratio = binary("/", rest, y);
    Object whole = applyMath("floor", applyMath("abs", ratio));
    whole = select(binary("<", ratio, zero), unary("-", whole), whole);
    Value fused =
        emitNamed(b, "math.fma", unifyShapes({unary("-", whole), y, rest}));
    rest = select(binary("==", whole, zero), rest,
                  Object::ofValue(fused, DType::F32));
    quotient = binary("+", quotient, whole);
  }
  Object isOpposite =
      binary("&", binary("!=", rest, zero),
             binary("^", binary("<", rest, zero), binary("<", y, zero)));
  Object result =
      isRemainder ? select(isOpposite, binary("+", rest, y), rest)
                  : select(isOpposite, binary("-", quotient, 1.0), quotient);
  return select(binary("==", y, zero), zero, result);
}

Value Translator::emitOperator(StringRef op, DType dtype, Value left,
                               Value right) {
  bool isWide = isSigned(dtype);
  Type type = left.getType();
  auto constant = [&](int64_t value) {
    return b.spread(b.integer(getElementTypeOrSelf(type), value), type);
  };
  if (op == "//" || op == "%") {
    if (isWide)
      return op == "//" ? b.emit<DivOp>(left, right)
                        : b.emit<ModOp>(left, right);
    Type wide = withElement(type, b.getI64Type());
    return b.emit<arith::TruncIOp>(
        type, emitOperator(op, DType::I64, b.emit<arith::ExtUIOp>(wide, left),
                           b.emit<arith::ExtUIOp>(wide, right)));
  }
  if (op == "<<" || op == ">>") {
    // A shift by the whole width or more moves every bit out.
    Value most = constant(isWide ? 63 : 31);
    Value amount = b.emit<arith::MinUIOp>(right, most);
    if (op == ">>" && isWide)
      return b.emit<arith::ShRSIOp>(left, amount);
    Value shifted = op == "<<" ? b.emit<arith::ShLIOp>(left, amount)
                               : b.emit<arith::ShRUIOp>(left, amount);
    return b.select(b.compare(arith::CmpIPredicate::ule, right, most), shifted,
                    constant(0));
  }
  StringRef name = getArithName(op, dtype);
  if (auto predicate = arith::symbolizeCmpFPredicate(name);
      predicate && isFloat(dtype))
    return b.fcompare(*predicate, left, right);
  if (auto predicate = arith::symbolizeCmpIPredicate(name))
    return b.compare(*predicate, left, right);
  return emitNamed(b, "arith." + name, {left, right});
}

Object Translator::binary(StringRef op, Object left, Object right) {
  if (left.kind == Object::Type && right.kind == Object::Type &&
      (op == "==" || op == "!="))
    return Object::ofBool((left.dtype == right.dtype) == (op == "=="));
  if (op == "**")
    return emitPower(left, right);
  if (op == "+" && right.kind == Object::Range && left.isSignedScalar())
    std::swap(left, right);
  if ((op == "+" || op == "-") && left.kind == Object::Range &&
      right.isSignedScalar()) {
    Object distance = toData(op == "+" ? right : unary("-", right));
    return Object::ofValue(ShiftOp::create(b, left.value, distance.value));
  }

  bool isBitwise = llvm::is_contained({"&", "|", "^"}, op);
  if (op == "/")
    left = convert(left, DType::F32);
  if (!isBitwise && left.dtype == DType::Bool && right.dtype == DType::Bool)
    left = convert(left, DType::I64);
  unifyTypes(left, right);
  DType dtype = left.dtype;
  if (isFloat(dtype) && (isBitwise || op == "<<" || op == ">>"))
    fail("'" + op +
         "' takes integers or truth values; put brackets around "
         "comparisons, as in (a < b) & (c < d)");
  if (isFloat(dtype) && (op == "//" || op == "%"))
    return divideReals(op == "%", left, right);
  if (left.kind == Object::Constant && right.kind == Object::Constant)
    return foldBinary(op, left, right);

  Values operands = unifyShapes({left, right});
  Value result = emitOperator(op, dtype, operands[0], operands[1]);
  bool isTruth = getElementTypeOrSelf(result).isInteger(1);
  return Object::ofValue(result, isTruth ? DType::Bool : dtype);
}

Object Translator::unary(StringRef op, const Object &operand) {
  if (op == "not" || (op == "~" && operand.dtype == DType::Bool))
    return binary("^", convert(operand, DType::Bool), Object::ofBool(true));
  if (op == "~")
    return binary("^", operand, Object::ofInteger(-1));
  if (op == "-" && isFloat(operand.dtype))
    return binary("*", operand, -1.0);
  return binary(op, Object::ofInteger(0), operand);
}

Object Translator::applyMath(StringRef name, const Object &operand) {
  if (name == "abs" && !isFloat(operand.dtype))
    return operand.dtype == DType::U32
               ? operand
               : binary("max", operand, unary("-", operand));
  Object x = convert(operand, DType::F32);
  if (name == "ceil")
    return unary("-", applyMath("floor", unary("-", x)));
  if (name == "silu")
    return binary("*", x, applyMath("sigmoid", x));
  if (name == "softplus") {
    // log(1 + exp(x)) would overflow.
    Object rest =
        applyMath("log1p", applyMath("exp", unary("-", applyMath("abs", x))));
    return withSlopes(binary("+", binary("max", x, 0.0), rest),
                      {{x, applyMath("sigmoid", x)}});
  }
  if (name == "sigmoid") {
    Object one = Object::ofReal(1);
    Object power = applyMath("exp2", binary("*", x, -llvm::numbers::log2e));
    Object share = binary("/", one, binary("+", power, one));
    // Differentiated as written, it would multiply 0 by infinity far to the
    // left.
    return withSlopes(share,
                      {{x, binary("*", share, binary("-", one, share))}});
  }
  if (x.kind == Object::Constant) {
    double r = x.real;
    return Object::ofReal(llvm::StringSwitch<double>(name)
                              .Case("abs", std::abs(r))
                              .Case("exp", std::exp(r))
                              .Case("exp2", std::exp2(r))
                              .Case("log", std::log(r))
                              .Case("log2", std::log2(r))
                              .Case("tanh", std::tanh(r))
                              .Case("sin", std::sin(r))
                              .Case("cos", std::cos(r))
                              .Case("erf", std::erf(r))
                              .Case("log1p", std::log1p(r))
                              .Case("round", std::nearbyint(r))
                              .Case("sqrt", std::sqrt(r))
                              .Case("rsqrt", 1 / std::sqrt(r))
                              .Default(std::floor(r)));
  }
  name = name == "abs" ? "absf" : name == "round" ? "roundeven" : name;
  return Object::ofValue(emitNamed(b, "math." + name, x.value), DType::F32);
}

Object Translator::select(const Object &condition, Object left, Object right) {
  if (condition.dtype != DType::Bool)
    fail("the condition must be a comparison or a truth value, not " +
         describe(condition));
  // Choosing does not round, so a 16-bit value keeps its type beside a zero or
  // an infinity.
  auto keepsType = [&](const Object &data, Object &other) {
    bool isExact = other.kind == Object::Constant &&
                   (other.getNumber() == 0 ||
                    (std::isinf(other.getNumber()) && !isEightBit(data.dtype)));
    if (isFloat(data.dtype) && data.kind == Object::Data && isExact)
      other = convert(other, data.dtype);
  };
  keepsType(left, right);
  keepsType(right, left);
  if (left.dtype != right.dtype)
    unifyTypes(left, right);
  if (condition.kind == Object::Constant && left.kind == Object::Constant &&
      right.kind == Object::Constant)
    return condition.integer ? left : right;
  Values operands = unifyShapes({condition, left, right});
  return Object::ofValue(b.select(operands[0], operands[1], operands[2]),
                         left.dtype);
}
