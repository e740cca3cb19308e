//===- TileBuilder.cpp - Short names for code on open tiles ---------------===//

#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

#include "attn/Dialect/Attn/IR/Flow.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::attn;

Value attn::emitUniform(ScalarBuilder &b, Value value) {
  value = getUnrepeated(value);
  if (SplatElementsAttr splat; matchPattern(value, m_Constant(&splat)))
    return arith::ConstantOp::create(b, splat.getSplatValue<TypedAttr>());
  return isTile(value.getType()) ? Value() : value;
}

Type attn::getGradientType(Type type) {
  return makeTileType(getSide(type, 0), getSide(type, 1),
                      Float32Type::get(type.getContext()));
}

Values TileBuilder::unify(ArrayRef<Real> operands) {
  Values values;
  Side sides[2];
  bool hasTile = false;
  for (Real operand : operands) {
    const auto *number = std::get_if<double>(&operand);
    Value value =
        number ? f32(static_cast<float>(*number)) : std::get<Value>(operand);
    if (isReal(value))
      value = convert(value, getF32Type());
    hasTile |= isTile(value.getType());
    for (unsigned side : {0, 1})
      if (sides[side] == Side())
        sides[side] = getSide(value.getType(), side);
    values.push_back(value);
  }
  for (Value &value : values)
    if (hasTile)
      value = spread(value, makeTileType(sides[0], sides[1], getF32Type()));
  return values;
}

Value TileBuilder::test(arith::CmpFPredicate predicate, Real x, Real y) {
  Values operands = unify({x, y});
  return fcompare(predicate, operands[0], operands[1]);
}

Value TileBuilder::where(Value condition, Real x, Real y) {
  Values operands = unify({condition, x, y});
  return select(operands[0], operands[1], operands[2]);
}

/// A comparison, since the canonicalizer would swap the sides of a select on an
/// xor.
Value TileBuilder::negate(Value mask) {
  return below(mask, spread(i1(true), mask.getType()));
}

Value TileBuilder::convert(Value x, Type element) {
  Type own = getElementTypeOrSelf(x), type = withElement(x.getType(), element);
  if (own == element)
    return x;
  if (own.isF32())
    return emit<arith::TruncFOp>(type, x);
  return convert(emit<arith::ExtFOp>(withElement(type, getF32Type()), x),
                 element);
}

Value TileBuilder::sumTo(Value x, Type like) {
  if (getSide(x.getType(), 1) != getSide(like, 1))
    x = reduce(Combiner::Sum, x);
  if (getSide(x.getType(), 0) != getSide(like, 0))
    x = transposed(reduce(Combiner::Sum, transposed(x)));
  return x;
}

Value TileBuilder::columns(Value x, int64_t first, int64_t count) {
  return SliceOp::create(
      *this,
      makeTileType(getSide(x.getType(), 0), {count}, getElementTypeOrSelf(x)),
      x, first);
}

Value TileBuilder::sideBySide(Value left, Value right) {
  Side cols{getCols(left.getType()) + getCols(right.getType())};
  return ConcatOp::create(*this,
                          makeTileType(getSide(left.getType(), 0), cols,
                                       getElementTypeOrSelf(left)),
                          left, right);
}

Value TileBuilder::wholeRange(Value first, int64_t size) {
  return RangeOp::create(*this, RangeType::get(getContext(), size), first,
                         add(first, size), nullptr);
}

Value TileBuilder::domain(Value start, Value stop, Side side,
                          std::optional<OpenSize> open) {
  Type item = side.axis
                  ? Type(RangeType::get(getContext(), side.size, side.axis))
                  : getI64Type();
  return DomainOp::create(
      *this, DomainType::get(getContext(), item), start, stop, false, false,
      open ? OpenSizeAttr::get(getContext(), *open) : nullptr);
}

Values TileBuilder::enterParallel(ValueRange domains) {
  Block *body = createLoopBody(*this, ForallOp::create(*this, domains));
  setInsertionPoint(YieldOp::create(*this));
  return join(body->getArguments());
}

Value TileBuilder::positions(Value range, bool isRow) {
  Side side = getSide(range);
  return IotaOp::create(
      *this,
      makeTileType(isRow ? Side() : side, isRow ? side : Side(), getI64Type()),
      range);
}

Value TileBuilder::gatherTransposed(Type type, Value view, Values indices) {
  for (auto [i, axis] : llvm::enumerate(getRangeAxes(indices)))
    indices[axis] = positions(indices[axis], /*isRow=*/i == 0);
  for (Value &index : indices)
    index = spread(index, type);
  return GatherOp::create(*this, type, view, indices);
}

LoopBuilder::LoopBuilder(TileBuilder &b, ValueRange domains)
    : loop(ForOp::create(b, TypeRange(), domains, ValueRange(), nullptr)),
      items(join(createLoopBody(b, loop)->getArguments())), b(b) {}

Value LoopBuilder::carry(Value init) {
  loop.getInitsMutable().append(init);
  return nexts.emplace_back(
      loop.getBody()->addArgument(init.getType(), loop.getLoc()));
}

Value LoopBuilder::carryZeros(Type type) {
  return carry(TileBuilder(loop.getLoc(), loop).splat(type, 0));
}

void LoopBuilder::setNext(Value carried, Value value) {
  nexts[cast<BlockArgument>(carried).getArgNumber() - items.size()] = value;
}

ForOp LoopBuilder::finish() {
  b.setInsertionPointToEnd(loop.getBody());
  YieldOp::create(b, nexts);
  return loop = cast<ForOp>(b.finish(loop, nexts));
}

Value LoopBuilder::getResult(Value carried) {
  return loop.getResult(cast<BlockArgument>(carried).getArgNumber() -
                        items.size());
}
