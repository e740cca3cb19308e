//===- ThreadBuilder.h - Builds the code of one GPU thread ------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_THREADBUILDER_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_THREADBUILDER_H

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Hopper/IR/HopperDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

namespace mlir::hopper {

using attn::getCols;
using attn::getRows;
using attn::join;
using attn::takeFront;
using attn::Values;

/// Single instructions.
class ThreadBuilder : public attn::ScalarBuilder {
public:
  using ScalarBuilder::ScalarBuilder;

  Value intrinsic(StringRef name, Type result, ValueRange operands);
  Values inlinePtx(const Twine &text, const Twine &constraints,
                   TypeRange results, ValueRange operands,
                   bool hasEffects = true);
  /// The same value, which LLVM cannot compute or use on the other side of this
  /// point.
  Value pin(Value value);
  void pinAll(Values &values) {
    for (Value &value : values)
      value = pin(value);
  }
  Value unlikely(Value condition) {
    return attn::getConstantNumber(condition)
               ? condition
               : LLVM::ExpectOp::create(*this, condition, i1(false));
  }
  Value bitcast(Type type, Value value) {
    return emit<LLVM::BitcastOp>(type, value);
  }
  /// The low bytes of an integer, which may be all of them.
  Value truncate(Value x, int64_t bytes) {
    Type type = getIntegerType(8 * bytes);
    return x.getType() == type ? x : emit<arith::TruncIOp>(type, x);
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
  /// Combines the values of four neighbouring lanes.
  Value combineQuad(attn::Combiner combiner, Value value);
  /// `attn.div` or `attn.mod`. A narrow `x` is below 2^32 - 1 in size. A
  /// frequent division multiplies by an inverse, which is found where `y` is.
  Value divideDown(bool isRemainder, Value x, Value y, bool isNarrow = false,
                   bool isFrequent = false);
  /// The same for two unsigned integers, of which `y` is not 0.
  Value divideOften(bool isRemainder, Value x, Value y);
  /// Each digit of `selector` picks one of eight bytes.
  Value permuteBytes(Value low, Value high, int64_t selector);
  /// Rounds two or four f32s into one register, and gives one of them back.
  Value pack(Type element, ValueRange reals);
  Value unpack(Type element, Value packed, int64_t which);
  /// Two of a register's four 8-bit numbers, as 16-bit floats.
  Value widenPair(Type from, Type to, Value packed, int64_t which);

  Value shuffle(Value value, Value fromLane);
  Value shuffleXor(Value value, int mask);
  Value any(Value condition);
  Value ballot(Value condition);
  /// The least or the greatest i32 of the warp.
  Value reduceLanes(StringRef extreme, Value value) {
    return intrinsic("llvm.nvvm.redux.sync." + extreme.str(), getI32Type(),
                     {value, i32(-1)});
  }
  Value countTrailingZeros(Value bits) {
    return intrinsic("llvm.cttz", getI32Type(), {bits, i1(false)});
  }
  Value elect() {
    return NVVM::ElectSyncOp::create(*this, getI1Type(), Value());
  }
  void syncWarp() { NVVM::SyncWarpOp::create(*this, i32(-1)); }
  /// Arrives at a named barrier.
  void syncThreads(Value barrier, int64_t threads, bool waits = true);
  /// Orders this thread's accesses to shared memory before later ones by TMA
  /// and wgmma.
  void fenceAsyncProxy();
  /// These order its accesses to global memory, as other SMs see them. Only a
  /// release waits for memory.
  void fenceRelease() { fence("release"); }
  void fenceAcquire() { fence("acquire"); }

  Value sharedPointer(Value offset);
  Value sharedAddress(Value offset);
  /// The offset of a byte of a row, in the panels of a swizzled buffer. Within
  /// the first panel, their size does not matter.
  Value swizzle(Value buffer, Value row, Value colBytes,
                int64_t panelBytes = 0);
  Value moveRight(const SharedLayout &layout, Value offset, int64_t bytes);
  Value loadShared(Type type, Value offset);
  void storeShared(Value value, Value offset, bool isVolatile = false);
  /// Atomically, for one lane. Gives the old value.
  Value addShared(Value offset, int64_t term);
  /// These move the bits of 1, 2, 4 or 8 bytes, in an i32 or i64, if
  /// `condition` holds.
  Value loadGlobal(Value address, unsigned bytes, Value condition,
                   bool isReadOnly = true);
  void storeGlobal(Value bits, Value address, unsigned bytes, Value condition);

  /// One f32, or two neighbours if the chip has TMA.
  void addGlobal(ValueRange reals, Value address, Value condition);
  /// These move four words.
  Values loadSharedWords(Value offset);
  void storeSharedWords(ValueRange words, Value offset);
  /// Four 8 x 8 matrices of 16-bit words. Each lane gives one row's offset.
  Values loadMatrices(Value offset, bool transposes);
  void storeMatrices(ValueRange matrices, Value offset,
                     bool transposes = false);
  /// Adds one to a counter in global memory, and gives every lane its old
  /// value.
  Value increment(Value counter);

  void initBarrier(Value offset, int64_t arrivals);
  void waitBarrier(Value offset, Value phase);
  /// An arrival for each of the first `lanes`, which are 1 or 32. Unless they
  /// then meet, one that ends a loop's body makes ptxas take the loop to
  /// diverge. But it moves no work across a meeting.
  void arrive(Value offset, int64_t lanes, bool meets);

  /// A variable that starts at zero. LLVM promotes it to a register.
  Value createVariable();
  Value read(Value variable) {
    return LLVM::LoadOp::create(*this, getI32Type(), variable);
  }
  void write(Value variable, Value value) {
    LLVM::StoreOp::create(*this, value, variable);
  }

  Value lane;
  /// This thread's warp within its role.
  Value warp;
  Value sharedBase;
  Block *entry = nullptr;
  const attnrt::Chip *chip = nullptr;

private:
  void fence(StringRef order);
  Value packBytes(Type element, ValueRange reals);
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_BUILDERS_THREADBUILDER_H
