//===- Elementwise.cpp - Interprets arith and math ops --------------------===//

#include "Machine.h"

#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

static unsigned getWidth(Value value) {
  return getElementTypeOrSelf(value).getIntOrFloatBitWidth();
}

Tile interpreter::applyElementwise(Operation *op,
                                   ArrayRef<const Tile *> operands) {
  Value value = op->getResult(0);
  Type element = getElementTypeOrSelf(value);
  Tile result(value.getType());
  if (APInt integer; matchPattern(value, m_ConstantInt(&integer))) {
    std::ranges::fill(result.integers, integer.getSExtValue());
  } else if (std::optional<double> real = getConstantNumber(value)) {
    std::ranges::fill(result.reals, static_cast<float>(*real));
  } else if (isa<math::FmaOp>(op)) {
    for (int64_t i = 0; i < result.size(); ++i)
      result.reals[i] = std::fma(operands[0]->reals[i], operands[1]->reals[i],
                                 operands[2]->reals[i]);
  } else if (isa<arith::SelectOp>(op)) {
    for (int64_t i = 0; i < result.size(); ++i) {
      const Tile &chosen = *operands[operands[0]->integers[i] ? 1 : 2];
      if (result.reals.empty())
        result.integers[i] = chosen.integers[i];
      else
        result.reals[i] = chosen.reals[i];
    }
  } else if (auto test = dyn_cast<arith::CmpFOp>(op)) {
    for (auto [holds, x, y] :
         llvm::zip(result.integers, operands[0]->reals, operands[1]->reals))
      holds =
          arith::applyCmpPredicate(test.getPredicate(), APFloat(x), APFloat(y));
  } else if (isa<arith::BitcastOp>(op) && getWidth(value) == 32) {
    for (auto [bits, real] : llvm::zip(result.integers, operands[0]->reals))
      bits = std::bit_cast<int32_t>(real);
    for (auto [real, bits] : llvm::zip(result.reals, operands[0]->integers))
      real = std::bit_cast<float>(static_cast<uint32_t>(bits));
  } else if (attnrt::Rule rule = attnrt::findRule(getRuleName(op))) {
    const Tile &x = *operands.front(), &y = *operands.back();
    rule({x.integers.data(), y.integers.data(), x.reals.data(), y.reals.data(),
          static_cast<int>(getWidth(op->getOperand(0)))},
         result.integers, result.reals);
  } else {
    failUnknown(op);
  }
  if (attn_type type = getFloatType(element); type != ATTN_F32)
    for (float &real : result.reals)
      real = attnrt::roundTo(type, real);
  if (unsigned width = getWidth(value); width < 64)
    for (int64_t &integer : result.integers)
      integer = width == 1 ? integer & 1 : static_cast<int32_t>(integer);
  return result;
}
