//===- ThreadBuilder.h - Builds the code of one GPU thread ------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_THREADBUILDER_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_THREADBUILDER_H

#include "Fragment.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

namespace mlir::hopper {

/// Single instructions, and elementwise work on fragments.
class ThreadBuilder : public attn::ScalarBuilder {
public:
  using ScalarBuilder::ScalarBuilder;
  using Generator = function_ref<Value(int64_t row, int64_t col)>;

  // Instructions.cpp
  Value intrinsic(StringRef name, Type result, ValueRange operands);
  Values inlinePtx(const Twine &text, const Twine &constraints,
                   TypeRange results, ValueRange operands,
                   bool hasEffects = true);
  /// The same value, which LLVM cannot compute or use on the other side of this
  /// point.
  Value pin(Value value);
  Value unlikely(Value condition) {
    return attn::getConstantNumber(condition)
               ? condition
               : LLVM::ExpectOp::create(*this, condition, i1(false));
  }
  /// What `then` returns if `condition` holds, and what `otherwise` returns if
  /// not.
  Values choose(Value condition, function_ref<Values()> then,
                function_ref<Values()> otherwise);
  Value poison(Type type) { return LLVM::PoisonOp::create(*this, type); }
  Value bitcast(Type type, Value value) {
    return emit<LLVM::BitcastOp>(type, value);
  }
  Value fma(Value x, Value y, Value z) {
    return LLVM::FMAOp::create(*this, x, y, z);
  }
  Value fabs(Value x) { return LLVM::FAbsOp::create(*this, x); }
  Value exp2(Value x) {
    return intrinsic("llvm.nvvm.ex2.approx.ftz.f32", getF32Type(), x);
  }
  Value log2(Value x) {
    return intrinsic("llvm.nvvm.lg2.approx.f", getF32Type(), x);
  }
  Value reciprocal(Value x) {
    return intrinsic("llvm.nvvm.rcp.approx.ftz.f", getF32Type(), x);
  }
  Value combine(attn::Combiner combiner, Value x, Value y);
  /// Rounds two or four f32s into one register, and gives one of them back.
  Value pack(Type element, ValueRange reals);
  Value unpack(Type element, Value packed, int64_t which);
  /// Two of a register's four 8-bit floats, as 16-bit ones.
  Value widenPair(Type from, Type to, Value packed, int64_t which);

  Value shuffle(Value value, Value fromLane);
  Value shuffleXor(Value value, int mask);
  Value any(Value condition);
  Value ballot(Value condition);
  Value elect() {
    return NVVM::ElectSyncOp::create(*this, getI1Type(), Value());
  }
  void syncWarp() { NVVM::SyncWarpOp::create(*this, i32(-1)); }
  void syncThreads(Value barrier, int64_t threads);
  /// Makes this thread's writes to shared memory visible to TMA and wgmma.
  void fenceAsyncProxy();

  Value sharedPointer(Value offset);
  Value sharedAddress(Value offset);
  Value loadShared(Type type, Value offset, bool isVolatile = false);
  void storeShared(Value value, Value offset, bool isVolatile = false);
  /// These move the bits of 1, 2, 4 or 8 bytes, in an i32 or i64, if
  /// `condition` holds.
  Value loadGlobal(Value address, unsigned bytes, Value condition);
  void storeGlobal(Value bits, Value address, unsigned bytes, Value condition);

  /// These move four words. The global ones see what other SMs have written.
  Values loadGlobalFloats(Value address, Value condition);
  void storeGlobalFloats(ValueRange floats, Value address, Value condition);
  Values loadSharedWords(Value offset);
  void storeSharedWords(ValueRange words, Value offset);
  /// Four 8 x 8 matrices of 16-bit words. Each lane gives one row's offset.
  Values loadMatricesTransposed(Value offset);
  void storeMatrices(ValueRange matrices, Value offset);
  /// Adds one to a counter in global memory, and gives every lane its old
  /// value.
  Value increment(Value counter);

  void initBarrier(Value offset, int64_t arrivals);
  void waitBarrier(Value offset, Value phase);
  /// One arrival for the whole warp.
  void arrive(Value offset);

  /// A variable that starts at zero. LLVM promotes it to a register.
  Value createVariable();
  Value get(Value variable) {
    return LLVM::LoadOp::create(*this, getI32Type(), variable);
  }
  void set(Value variable, Value value) {
    LLVM::StoreOp::create(*this, value, variable);
  }

  // Fragments.cpp
  int64_t getRowSlots(Type type) const;
  static int64_t getColSlots(Type type);
  /// The row or column of the tile that one of this thread's slots holds, as an
  /// i32.
  Value getRow(int64_t slot);
  Value getCol(int64_t slot) {
    return add(mul(urem(lane, 4), 2), getColumnOffset(slot));
  }

  /// An element. Narrow floats come and go as f32.
  Value at(const Fragment &fragment, int64_t row, int64_t col);
  Value registerAt(const Fragment &fragment, int64_t row, int64_t index);
  /// The register of a narrow float, shifted so that it is in the low bits.
  Value bitsAt(const Fragment &fragment, int64_t row, int64_t col);
  Fragment generate(Type element, int64_t rows, int64_t cols,
                    Generator generator);
  Fragment generate(Type type, Generator generator);
  Fragment map(Type element, ArrayRef<Fragment> operands,
               function_ref<Value(ValueRange)> function);
  /// The registers of a value of `type`, with nothing left implicit, and the
  /// way back.
  Values flatten(const Fragment &fragment, Type type);
  Fragment unflatten(Type type, ValueRange &registers);

  /// The positions from `first` along the rows or the columns of `type`.
  Fragment iota(Value first, Type type, bool alongCols);
  Fragment addIndices(const Fragment &x, const Fragment &y, int64_t sign = 1);
  Fragment multiplyIndices(const Fragment &x, const Fragment &y);
  Fragment compareIndices(Predicate predicate, const Fragment &x,
                          const Fragment &y);
  /// Applies a bitwise operation to two masks, a word at a time if it can.
  Fragment combineMasks(const Fragment &x, const Fragment &y,
                        function_ref<Value(Value, Value)> operation);
  Fragment intersect(const Fragment &x, const Fragment &y) {
    return combineMasks(x, y, [&](Value a, Value b) { return both(a, b); });
  }
  /// Whether any slot from column `first` on is set, or clear, in a mask of
  /// bits.
  Value findBit(const Fragment &mask, int64_t first, bool isSet);
  /// `fragment`, with `fill` in the slots that pad its columns to a multiple
  /// of 8.
  Fragment fillPadding(const Fragment &fragment, Type type, Value fill);

  Value lane;
  /// This thread's warp within its role, and whose 16 rows it holds. The two
  /// differ for consumers that work side by side.
  Value warp, rowWarp;
  Value shared;
  Block *entry = nullptr;
  /// The rows that all consumers hold together.
  int64_t slabRows = 0;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_THREADBUILDER_H
