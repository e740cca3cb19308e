//===- Operands.h - Where a dot finds its operands --------------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_DOTS_OPERANDS_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_DOTS_OPERANDS_H

#include "../Lowering.h"

namespace mlir::hopper {

/// The columns of the left operand that one instruction sums over.
inline int64_t getDepth(Type element) { return 8 * getPacking(element); }
inline int64_t countSteps(MmaOp op) {
  return llvm::divideCeilSigned(getCols(op.getLeftTile()),
                                getDepth(op.getLeftTile().getElementType()));
}

/// An operand in shared memory.
struct SlotOperand {
  /// How far apart two rows of M or N lie, if each is a multiple of 64, or they
  /// lie in one panel.
  int64_t getOffset(int64_t row) const {
    return runsAlongK ? row * kPanelBytes
                      : row / 64 * layout.getPanelBytes() + row % 64 * 2;
  }

  SharedLayout layout;
  /// For the hardware, rows that run along K are the plain way.
  bool runsAlongK;
  /// Where this consumer's part starts.
  Value base;
};

/// The left one is in registers or in a slot.
struct Operands {
  Values registers;
  SlotOperand left, right;
};

/// Four for each slab and each step, padded with zeros. `keep` sees each.
Values getLeftRegisters(Emitter &b, MmaOp op, function_ref<Value(Value)> keep);
/// `toBase` gets offsets in shared memory.
Operands findOperands(Emitter &b, MmaOp op, Values registers,
                      function_ref<Value(Value)> toBase);
/// With no values yet. Even a vector has whole instructions' registers.
Fragment makeProduct(Emitter &b);
Value addAccumulator(Emitter &b, MmaOp op, Value product, int64_t row,
                     int64_t col);
/// Gives an await its tile, from such registers.
void setProduct(Emitter &b, AwaitOp op, const Fragment &product);

/// For chips without wgmma.
void lowerWarpMma(Emitter &b, MmaOp op);

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_DOTS_OPERANDS_H
