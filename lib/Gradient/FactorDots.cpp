//===- FactorDots.cpp - Takes a learned factor's gradient out of its loop -===//
//
//   for { (dot %q, %k) * %c }     has the slope of     %p = %q * %c
//                                                      for { dot %p, %k }
//
// The gradients of %q and %c then follow from the one sum for %p, and the loop
// neither keeps the product nor sums along its rows.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// The dot of which `value` is a multiple without a gradient of its own, or
/// null.
static DotOp findScaledDot(Value value, const ValueSet &varying) {
  auto product = value.getDefiningOp<arith::MulFOp>();
  for (unsigned i : {0, 1})
    if (product && !varying.contains(product.getOperand(i)) &&
        isUniform(product.getOperand(i)))
      return findScaledDot(product.getOperand(1 - i), varying);
  return value.getDefiningOp<DotOp>();
}

/// The factor's gradient will be a sum of rounded terms that mostly cancel. On
/// sharp scores, bf16 would leave an error of 3%.
static bool isFine(Value operand) {
  return isa<Float16Type, Float32Type>(getElementTypeOrSelf(operand));
}

/// Whether it could move the factor that is operand `i` of `op`.
static bool moveFactor(Operation *op, unsigned i, const ValueSet &varying) {
  auto loop = dyn_cast<ForOp>(op->getParentOp());
  Value factor = getUnrepeated(op->getOperand(i));
  DotOp dot = findScaledDot(op->getOperand(1 - i), varying);
  if (!loop || !dot || dot.getAcc() || !isDefinedIn(dot, loop) ||
      !varying.contains(factor) || getCols(factor.getType()) > 1 ||
      isDefinedIn(factor, loop) || isDefinedIn(dot.getLhs(), loop) ||
      !isFine(dot.getLhs()))
    return false;
  TileBuilder b(op->getLoc(), loop);
  auto scale = [&](Value tile, Value by) {
    return isa<arith::MulFOp>(op) ? b.times(tile, by) : b.over(tile, by);
  };
  Value left = dot.getLhs(), right = dot.getRhs();
  Value scaled = b.convert(scale(b.convert(left, b.getF32Type()), factor),
                           getElementTypeOrSelf(left));
  scaled = b.detach(left, scaled);
  b.setInsertionPointAfter(op);
  auto multiply = [&](Value x, Value y) {
    LazyCopy copy{b, [&](Operation *each) {
                    return findScaledDot(each->getResult(0), varying) == dot;
                  }};
    copy.mapping.map(dot.getResult(), b.emit<DotOp>(x, y));
    return copy.get(op->getOperand(1 - i));
  };
  // The right operand's slope does without %p, which may not fit its type.
  Value slope = multiply(scaled, b.detach(right));
  slope =
      b.plus(slope, scale(multiply(b.detach(left), right), b.detach(factor)));
  Value product = op->getResult(0), same = b.detach(product, slope);
  product.replaceAllUsesExcept(same, same.getDefiningOp());
  return true;
}

void gradient::factorDots(Draft &draft, KernelOp kernel) {
  ValueSet varying = findVarying(kernel, draft.wanted);
  for (Operation *op : listOps(kernel))
    if (isa<arith::MulFOp, arith::DivFOp>(op) && !moveFactor(op, 1, varying) &&
        isa<arith::MulFOp>(op))
      moveFactor(op, 0, varying);
}
