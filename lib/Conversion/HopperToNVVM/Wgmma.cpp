//===- Wgmma.cpp - Dots on the tensor cores -------------------------------===//

#include "KernelLowering.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;

/// The columns of the left operand that one instruction sums over.
static int64_t getDepth(Type element) { return 8 * getPacking(element); }

/// The high word of a descriptor: the 128-byte swizzle, and 1024 bytes from
/// each 8 rows to the next.
constexpr int64_t kSwizzledRows = (int64_t{1} << 30 | 1024 >> 4) << 32;

/// `base` is an address in units of 16 bytes.
Value KernelLowering::getDescriptor(Value base, int64_t offset,
                                    int64_t leadingBytes) {
  return b.either(
      b.widen(b.add(base, (offset >> 4) + (leadingBytes >> 4 << 16))),
      kSwizzledRows);
}

/// A zero that neither LLVM nor ptxas can see.
Value KernelLowering::getHiddenZero() {
  return b.pin(b.narrow(
      b.shr(LLVM::PtrToIntOp::create(b, b.getI64Type(), counters), 63)));
}

/// Four registers for each slab and each instruction, padded with zeros.
Values KernelLowering::getLeftRegisters(MmaOp op) {
  Type type = op.getLhs().getType();
  Fragment tile = b.fillPadding(get(op.getLhs()), type, b.f32(0));
  int64_t depth = getDepth(tile.element);
  Values registers;
  for (int64_t slab = 0; slab < (b.getRowSlots(type) + 1) / 2; ++slab)
    for (int64_t i = 0; i < 2 * llvm::divideCeilSigned(getCols(type), depth);
         ++i)
      for (int64_t row : {2 * slab, 2 * slab + 1}) {
        Value value = i * depth / 2 < getCols(type) ? b.registerAt(tile, row, i)
                                                    : b.i32(0);
        if (getCols(type) == 1)
          value = b.select(b.eq(b.getCol(0), 0), b.both(value, 0xFFFF), 0);
        registers.push_back(b.pin(value));
      }
  return registers;
}

/// One instruction. `left` is a descriptor or four registers; without `sums` it
/// starts from zero.
static Values emitWgmma(ThreadBuilder &b, MmaOp op, int64_t cols,
                        ValueRange sums, ValueRange left, Value right) {
  int64_t count = cols / 2;
  auto list = [](int64_t first, int64_t length, StringRef prefix) {
    auto name = [&](int64_t i) { return (prefix + Twine(i)).str(); };
    return llvm::join(
        llvm::map_to_vector(llvm::seq(first, first + length), name), ",");
  };
  bool isInRegisters = left.size() > 1;
  std::string operands =
      (isInRegisters ? "{" + list(count, 4, "$") + "}" : list(count, 1, "$")) +
      ", $" + std::to_string(count + left.size());
  // After the operands: add to the sums, the signs of both operands, and for 16
  // bits which of the shared ones are transposed. The hardware's plain right
  // operand is N x K, which is our transposed one.
  Type leftElement = getTileType(op.getLhs().getType()).getElementType();
  Type rightElement = op.getRhs().getType().getTile().getElementType();
  std::string transposes =
      attn::isEightBit(leftElement)
          ? ""
          : llvm::formatv(", {0}{1}", isInRegisters ? "" : "0, ",
                          op.getTranspose() ? 0 : 1)
                .str();
  std::string text = llvm::formatv(
      "wgmma.mma_async.sync.aligned.m64n{0}k{1}.f32.{2}.{3} {{{4}}, {5}, {6}, "
      "1, 1{7};",
      cols, getDepth(leftElement), attn::getFloatName(leftElement),
      attn::getFloatName(rightElement), list(0, count, "$"), operands,
      sums.empty() ? 0 : 1, transposes);
  std::string constraints =
      llvm::join(SmallVector<StringRef>(count, "=f"), ",") +
      (isInRegisters ? ",r,r,r,r,l" : ",l,l");
  if (!sums.empty())
    constraints += "," + list(0, count, "");
  return b.inlinePtx(text, constraints,
                     SmallVector<Type>(count, b.getF32Type()),
                     attn::join(left, right, sums));
}

/// The same instruction rescales the accumulator, which then needs no branch.
Value KernelLowering::addAccumulator(MmaOp op, Value product, int64_t row,
                                     int64_t col) {
  auto at = [&](Value tile) { return b.at(fragments.at(tile), row, col); };
  if (auto rescale = op.getAcc().getDefiningOp<attn::SoftmaxRescaleOp>())
    return b.fma(at(rescale.getSource()), at(rescale.getFactor()), product);
  return b.fadd(at(op.getAcc()), product);
}

void KernelLowering::lower(MmaOp op) {
  RankedTensorType type = op.getType().getTile();
  RankedTensorType leftType = getTileType(op.getLhs().getType());
  SharedLayout leftLayout(leftType),
      rightLayout(op.getRhs().getType().getTile());
  int64_t steps = llvm::divideCeilSigned(getCols(leftType),
                                         getDepth(leftType.getElementType()));
  Fragment result{.element = b.getF32Type(),
                  .rows = std::max<int64_t>(b.getRowSlots(type), 2),
                  .cols = std::max<int64_t>(b.getColSlots(type), 2)};
  result.values.resize(result.rows * result.cols);

  // Whatever a dot reads from registers must be there before the fence.
  Values registers =
      isa<SlotType>(op.getLhs().getType()) ? Values() : getLeftRegisters(op);
  // 8-bit tensor cores keep 13 bits of a sum, and a long one would lose its new
  // terms. So each product starts from zero, and is added afterwards.
  bool addsAfter = op.getAcc() && attn::isEightBit(leftType);
  if (Value acc = op.getAcc(); acc && !addsAfter)
    result = b.generate(result.element, result.rows, result.cols,
                        [&, sums = get(acc)](int64_t row, int64_t col) {
                          return b.pin(b.at(sums, row, col));
                        });
  auto getBase = [&](Value offset) {
    return b.shr(b.sharedAddress(offset), 4);
  };
  Value right = b.add(getSlotOffset(op.getRhs()),
                      static_cast<int64_t>(op.getFirstCol().value_or(0)) / 64 *
                          rightLayout.getPanelBytes());
  if (op.getHalved())
    right =
        b.add(right, b.mul(b.udiv(b.warp, 4),
                           getCols(type) / 64 * rightLayout.getPanelBytes()));
  right = getBase(right);
  Value left;
  if (registers.empty())
    left = getBase(
        b.add(getSlotOffset(op.getLhs()),
              b.mul(b.udiv(b.rowWarp, 4), kWarpgroupRows * kPanelBytes)));
  // ptxas would keep a lone buffer's descriptors in registers that tiles need.
  if (left && rings[getRingOf(op.getLhs())].depth == 1)
    left = b.add(left, b.both(right, getHiddenZero()));
  // Along a row, four steps cross a panel.
  auto alongRow = [](const SharedLayout &layout, int64_t step) {
    return step / 4 * layout.getPanelBytes() + step % 4 * 32;
  };

  // An instruction must fit the registers that a thread has at launch, before
  // setmaxnreg.
  int64_t widest = schedule.consumers == 3 ? kMaxBoxSide / 2 : kMaxBoxSide;

  // If they do not fit beside the accumulator, two pieces are in flight at a
  // time.
  if (addsAfter && result.rows * result.cols > kMaxPartialCols / 2)
    widest = kMaxPartialCols / 2;
  SmallVector<size_t> &inFlight = unadded[op] = {};
  int pieces = 0;

  for (int64_t slab = 0; slab < result.rows / 2; ++slab)
    for (int64_t firstCol = 0; firstCol < 4 * result.cols; firstCol += widest) {
      int64_t cols = std::min(4 * result.cols - firstCol, widest);
      auto slots =
          llvm::map_to_vector(llvm::seq(cols / 2), [&](int64_t i) -> size_t {
            return (2 * slab + i / 2 % 2) * result.cols + firstCol / 4 +
                   i / 4 * 2 + i % 2;
          });
      Values sums;
      for (size_t slot : slots)
        if (op.getAcc() && !addsAfter)
          sums.push_back(result.values[slot]);
      // ptxas would start this piece before it has added the last but one, and
      // so need registers for three.
      if (pieces++ >= 2 && addsAfter)
        endBasicBlock();
      if (addsAfter || pieces == 1)
        NVVM::WgmmaFenceAlignedOp::create(b);
      for (int64_t step = 0; step < steps; ++step) {
        Values lhs =
            left ? Values{getDescriptor(left,
                                        slab * b.slabRows * kPanelBytes +
                                            alongRow(leftLayout, step),
                                        16)}
                 : Values(ValueRange(registers).slice(4 * (slab * steps + step),
                                                      4));
        Value rhs =
            op.getTranspose()
                ? getDescriptor(
                      right,
                      firstCol * kPanelBytes + alongRow(rightLayout, step), 16)
                : getDescriptor(right,
                                firstCol / 64 * rightLayout.getPanelBytes() +
                                    step * 16 * kPanelBytes,
                                rightLayout.getPanelBytes());
        sums = emitWgmma(b, op, cols, sums, lhs, rhs);
      }
      for (auto [slot, sum] : llvm::zip(slots, sums))
        result.values[slot] = sum;
      if (!addsAfter)
        continue;
      NVVM::WgmmaGroupSyncAlignedOp::create(b);
      if (!inFlight.empty())
        NVVM::WgmmaWaitGroupSyncOp::create(b, 1);
      for (size_t slot : std::exchange(inFlight, slots))
        result.values[slot] =
            b.pin(addAccumulator(op, b.pin(result.values[slot]),
                                 slot / result.cols, slot % result.cols));
    }
  if (!addsAfter)
    NVVM::WgmmaGroupSyncAlignedOp::create(b);
  set(op, result);
}

void KernelLowering::lower(AwaitOp op) {
  findTopsBefore(op);
  auto dot = op.getPending().getDefiningOp<MmaOp>();
  auto between =
      llvm::make_range(std::next(dot->getIterator()), op->getIterator());
  NVVM::WgmmaWaitGroupSyncOp::create(
      b, llvm::count_if(between, llvm::IsaPred<MmaOp>));
  // LLVM would move uses above the wait, and ptxas would then serialise every
  // wgmma.
  Fragment pending = get(dot);
  Fragment tile = b.generate(
      pending.element, pending.rows, pending.cols,
      [&](int64_t row, int64_t col) { return b.pin(b.at(pending, row, col)); });
  for (size_t slot : unadded[dot])
    tile.values[slot] = addAccumulator(dot, tile.values[slot], slot / tile.cols,
                                       slot % tile.cols);
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    return getCols(op.getType()) == 1
               ? b.shuffle(b.at(tile, row, 0), b.both(b.lane, 28))
               : b.at(tile, row, col);
  }));

  // If the next left operand was computed meanwhile, ptxas would build it in
  // the registers that this dot reads, and then serialise. A real instruction
  // after the wait keeps them apart: an xor with zero.
  for (Operation &other : between)
    for (Value value : other.getResults())
      if (attn::isTile(value.getType()) &&
          value.getType() == dot.getLhs().getType()) {
        Value zero = getHiddenZero();
        for (Value &pair : fragments[value].values)
          pair = b.flip(pair, zero);
      }
}
