//===- Fragment.h - One thread's part of a tile -----------------*- C++ -*-===//
//
// Every tile has the layout of a wgmma accumulator. Warp w of the consumers
// owns rows 16w to 16w + 15, and within them each lane holds:
//
//                  columns 0 1 | 2 3 | 4 5 | 6 7 | 8 9 | ...
//          row 0    lane    0  |  1  |  2  |  3  |  0  |        own row 0
//          row 1            4  |  5  |  6  |  7  |  4  |
//          ...
//          row 8            0  |  1  |  2  |  3  |  0  |        own row 1
//      own column          0 1 |     |     |     | 2 3 |
//
// A lane numbers the rows and columns that it holds from 0: its *own* ones.
// A tile with more rows than the consumers have adds two own rows for
// each further slab. An axis along which nothing varies has a single element.
//
//===----------------------------------------------------------------------===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_FRAGMENT_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_FRAGMENT_H

#include "ThreadBuilder.h"

namespace mlir::hopper {

/// How far an own column lies from the thread's first column.
inline int64_t getColumnOffset(int64_t col) { return col / 2 * 8 + col % 2; }

/// How many neighbouring own columns one register holds.
inline int64_t getPacking(Type element) {
  return isa<FloatType>(element) ? 32 / element.getIntOrFloatBitWidth() : 1;
}

struct Fragment {
  enum Form : uint8_t {
    /// A value for each element, row by row. Narrow floats share registers.
    Dense,
    /// Indices: `values[row] + step * column offset`.
    Affine,
    /// A mask with one bit for each element, in words of 32. A comparison of
    /// indices sets a whole word at once, and ptxas tests several bits at a
    /// time.
    Bits,
  };

  static Fragment ofScalar(Value value) {
    return {.element = value.getType(), .values = {value}};
  }
  bool isPacked() const { return getPacking(element) > 1; }
  int64_t getRegistersInRow() const {
    return llvm::divideCeilSigned(cols,
                                  form == Bits ? 32 : getPacking(element));
  }
  /// Whether each row is one value, or one value plus a multiple of the column.
  bool isLinear() const {
    return form == Affine || (form == Dense && cols == 1);
  }

  Form form = Dense;
  Type element;
  int64_t rows = 1, cols = 1;
  Values values;
  int64_t step = 0;
  /// If present, the i64 that all indices share. `values` are then i32 of at
  /// most `reach`, which saves registers and 64-bit work in every thread.
  Value origin;
  int64_t reach = 0;

  /// For a softmax factor: false if the whole warp's factors are 1.
  Value isChanged;
};

/// A softmax's registers: a reference and this lane's sum for each own row.
struct SoftmaxState {
  static int64_t countRegisters(int64_t rows) { return 2 * rows + 1; }
  static SoftmaxState take(ValueRange &registers, int64_t rows) {
    return {takeFront(registers, rows), takeFront(registers, rows),
            takeFront(registers, 1)[0]};
  }
  static SoftmaxState of(const Fragment &fragment) {
    ValueRange registers = fragment.values;
    return take(registers, fragment.rows);
  }
  Values flatten() const { return join(references, sums, carefulBlocks); }
  /// Drops the last own rows, or adds copies of the first.
  void resize(int64_t rows) {
    for (Values *each : {&references, &sums})
      each->resize(rows, each->front());
  }

  Values references, sums;
  Value carefulBlocks;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_FRAGMENT_H
