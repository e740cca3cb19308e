//===- Wgmma.cpp - Dots on the tensor cores -------------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;

/// The columns of the left operand that one instruction sums over.
static int64_t getDepth(Type element) { return 8 * getPacking(element); }

/// The high word of a descriptor: the 128-byte swizzle, and 1024 bytes from
/// each 8 rows to the next.
constexpr int64_t kSwizzledRows = (int64_t{1} << 30 | 1024 >> 4) << 32;

namespace {
/// Where a dot finds its operands. A base is an address in units of 16 bytes.
struct Operands {
  /// Empty if the left one is a slot.
  Values registers;
  Value leftBase, rightBase;
};

/// What one chain of instructions computes: some columns of 64 rows.
struct Piece {
  /// Where its sums are among a result's values, in the order of the
  /// instruction's registers.
  SmallVector<size_t> getElements(const Fragment &result) const {
    return llvm::map_to_vector(llvm::seq(cols / 2), [&](int64_t i) -> size_t {
      return (2 * slab + i / 2 % 2) * result.cols + firstCol / 4 + i / 4 * 2 +
             i % 2;
    });
  }

  int64_t slab, firstCol, cols;
};

struct WgmmaLowering : Lowering {
  Value getDescriptor(Value base, int64_t offset, int64_t leadingBytes);
  void protectInvariants(ValueRange registers);
  Values getLeftRegisters(MmaOp op);
  Value addAccumulator(MmaOp op, Value product, int64_t row, int64_t col);
  Value getStepDescriptor(Value base, Value slot, bool runsAlongK, int64_t row,
                          int64_t step);
  Operands findOperands(MmaOp op, Values registers);
  SmallVector<Piece> listPieces(MmaOp op, const Fragment &result);
  void multiply(MmaOp op, const Operands &operands, const Piece &piece,
                bool replaces, Fragment &result);
  void multiplyThenAdd(MmaOp op, const Operands &operands, Fragment &result);
  void lower(MmaOp op);
  void lower(AwaitOp op);
  void lower(CopyRegistersOp op);
};
} // namespace

Value WgmmaLowering::getDescriptor(Value base, int64_t offset,
                                   int64_t leadingBytes) {
  return b.ori(b.widen(b.add(base, (offset >> 4) + (leadingBytes >> 4 << 16))),
               kSwizzledRows);
}

/// Whether LLVM or ptxas might compute `value` only once, before `loop`.
static bool isInvariant(Value value, Operation *loop) {
  attn::ValueSet sources;
  sources.insert(value);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!attn::isDefinedIn(sources[i], loop))
      continue;
    Operation *op = sources[i].getDefiningOp();
    auto text = dyn_cast_or_null<LLVM::InlineAsmOp>(op);
    bool isPin = text && text.getAsmString().empty();
    // Our intrinsics are arithmetic, though MLIR does not know that.
    if (!op ||
        !(isMemoryEffectFree(op) || isa<LLVM::CallIntrinsicOp>(op) || isPin))
      return false;
    sources.insert_range(attn::getInputs(op));
  }
  return true;
}

/// ptxas 13.0 can give the left operands of a loop's dots the same registers,
/// even if one of them is set before the loop. The second iteration then
/// multiplies by the other's. That was seen only for a value with a single use,
/// so each invariant gets a further one: a store that never runs.
void WgmmaLowering::protectInvariants(ValueRange registers) {
  auto getLoop = [](Block *block) {
    return block->getParent()->getParentOfType<LoopLikeOpInterface>();
  };
  LoopLikeOpInterface loop = getLoop(b.getInsertionBlock());
  Values invariants = llvm::filter_to_vector<6>(registers, [&](Value value) {
    return loop && !attn::getConstantNumber(value) && isInvariant(value, loop);
  });
  if (invariants.empty())
    return;
  OpBuilder::InsertionGuard guard(b);
  for (; loop && llvm::none_of(invariants,
                               [&](Value value) {
                                 return attn::isDefinedIn(value, loop);
                               });
       loop = getLoop(loop->getBlock()))
    b.setInsertionPoint(loop);
  b.when(b.ne(abi.getHiddenZero(), 0), [&] {
    for (Value value : invariants)
      b.storeShared(value, b.i32(0), /*isVolatile=*/true);
  });
}

/// Four registers for each slab and each instruction, padded with zeros.
Values WgmmaLowering::getLeftRegisters(MmaOp op) {
  Type type = op.getLhs().getType();
  Fragment tile = b.fillPadding(get(op.getLhs()), type, b.f32(0));
  int64_t depth = getDepth(tile.element);
  Values registers, pinned;
  for (int64_t slab = 0; slab < (b.getOwnRows(type) + 1) / 2; ++slab)
    for (int64_t i = 0; i < 2 * llvm::divideCeilSigned(getCols(type), depth);
         ++i)
      for (int64_t row : {2 * slab, 2 * slab + 1}) {
        Value value = i * depth / 2 < getCols(type) ? b.registerAt(tile, row, i)
                                                    : b.i32(0);
        if (getCols(type) == 1)
          value = b.select(b.eq(b.getCol(0), 0), b.andi(value, 0xFFFF), 0);
        registers.push_back(value);
        pinned.push_back(b.pin(value));
      }
  protectInvariants(registers);
  return pinned;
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
  Type leftElement = op.getLeftTile().getElementType();
  Type rightElement = op.getRhs().getType().getTile().getElementType();
  std::string transposes = attn::isEightBit(leftElement)
                               ? ""
                               : llvm::formatv(", {0}{1}",
                                               isInRegisters          ? ""
                                               : op.getTransposeLhs() ? "1, "
                                                                      : "0, ",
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

Value WgmmaLowering::addAccumulator(MmaOp op, Value product, int64_t row,
                                    int64_t col) {
  auto at = [&](Value tile) {
    return b.at(lowered.fragments.at(tile), row, col);
  };
  return op.getFactor() ? b.fma(at(op.getAcc()), at(op.getFactor()), product)
                        : b.fadd(at(op.getAcc()), product);
}

/// How far apart two rows of M or N lie, if each is a multiple of 64. For the
/// hardware, rows that run along K are the plain way.
static int64_t getOffsetOfRow(const SharedLayout &layout, bool runsAlongK,
                              int64_t row) {
  return runsAlongK ? row * kPanelBytes : row / 64 * layout.getPanelBytes();
}

Value WgmmaLowering::getStepDescriptor(Value base, Value slot, bool runsAlongK,
                                       int64_t row, int64_t step) {
  SharedLayout layout(slot.getType());
  int64_t offset = getOffsetOfRow(layout, runsAlongK, row);
  // Along a row, four steps cross a panel.
  return runsAlongK ? getDescriptor(base,
                                    offset + step / 4 * layout.getPanelBytes() +
                                        step % 4 * 32,
                                    16)
                    : getDescriptor(base, offset + step * 16 * kPanelBytes,
                                    layout.getPanelBytes());
}

Operands WgmmaLowering::findOperands(MmaOp op, Values registers) {
  auto getBase = [&](Value offset) {
    return b.shr(b.sharedAddress(offset), 4);
  };
  SharedLayout rightLayout(op.getRhs().getType());
  Value right =
      b.add(getSlotOffset(op.getRhs()),
            getOffsetOfRow(rightLayout, op.getTranspose(),
                           static_cast<int64_t>(op.getFirstCol().value_or(0))));
  if (b.holding.isByColumns)
    right = b.add(right, b.mul(b.getConsumer(),
                               getOffsetOfRow(rightLayout, op.getTranspose(),
                                              b.holding.cols)));
  Operands operands{std::move(registers), {}, getBase(right)};
  if (!operands.registers.empty())
    return operands;

  // A consumer that holds only padding reads the last one's rows.
  int64_t groups = attn::getRows(op.getLeftTile()) / kWarpgroupRows;
  Value group = b.udiv(b.getRowWarp(), 4);
  if (groups * kWarpgroupRows < b.holding.slabRows)
    group = b.min(group, groups - 1);
  SharedLayout leftLayout(op.getLhs().getType());
  operands.leftBase = getBase(
      b.add(getSlotOffset(op.getLhs()),
            b.mul(group, getOffsetOfRow(leftLayout, !op.getTransposeLhs(),
                                        kWarpgroupRows))));
  // ptxas would keep a lone buffer's descriptors in registers that tiles need.
  Value &left = operands.leftBase;
  bool isLeftLone = shared.getRing(getRingOf(op.getLhs())).depth == 1,
       isRightLone = shared.getRing(getRingOf(op.getRhs())).depth == 1;
  if (isLeftLone && isRightLone) {
    Value zero = b.andi(b.get(shared.getRing(getRingOf(op.getLhs())).counter),
                        abi.getHiddenZero());
    left = b.add(left, zero);
    operands.rightBase = b.add(operands.rightBase, zero);
  } else if (isLeftLone) {
    left = b.add(left, b.andi(operands.rightBase, abi.getHiddenZero()));
  }
  return operands;
}

SmallVector<Piece> WgmmaLowering::listPieces(MmaOp op, const Fragment &result) {
  // An instruction must fit the registers that a thread has at launch, before
  // setmaxnreg.
  int64_t widest = abi.launch.threads * abi.launch.residents == 512
                       ? kMaxBoxSide / 2
                       : kMaxBoxSide;
  // If they do not fit beside the accumulator, two pieces are in flight at a
  // time.
  if (op.addsAfterwards() && result.rows * result.cols > kMaxPartialCols / 2)
    widest = kMaxPartialCols / 2;
  SmallVector<Piece> pieces;
  for (int64_t slab = 0; slab < result.rows / 2; ++slab)
    for (int64_t firstCol = 0; firstCol < 4 * result.cols; firstCol += widest)
      pieces.push_back(
          {slab, firstCol, std::min(4 * result.cols - firstCol, widest)});
  return pieces;
}

/// Adds the piece's product to its elements of `result`, or with `replaces`
/// puts it there.
void WgmmaLowering::multiply(MmaOp op, const Operands &operands,
                             const Piece &piece, bool replaces,
                             Fragment &result) {
  RankedTensorType leftType = op.getLeftTile();
  int64_t steps = llvm::divideCeilSigned(getCols(leftType),
                                         getDepth(leftType.getElementType()));
  SmallVector<size_t> elements = piece.getElements(result);
  Values sums;
  if (!replaces)
    sums = llvm::map_to_vector<6>(
        elements, [&](size_t element) { return result.values[element]; });
  for (int64_t step = 0; step < steps; ++step) {
    Values left =
        operands.leftBase
            ? Values{getStepDescriptor(operands.leftBase, op.getLhs(),
                                       !op.getTransposeLhs(),
                                       piece.slab * b.holding.slabRows, step)}
            : Values(ValueRange(operands.registers)
                         .slice(4 * (piece.slab * steps + step), 4));
    sums =
        emitWgmma(b, op, piece.cols, sums, left,
                  getStepDescriptor(operands.rightBase, op.getRhs(),
                                    op.getTranspose(), piece.firstCol, step));
  }
  for (auto [element, sum] : llvm::zip(elements, sums))
    result.values[element] = sum;
}

/// 8-bit tensor cores keep 13 bits of a sum, and a long one would lose its new
/// terms. So each piece starts from zero, and is added while the next one runs.
/// The await adds the last.
void WgmmaLowering::multiplyThenAdd(MmaOp op, const Operands &operands,
                                    Fragment &result) {
  SmallVector<size_t> inFlight;
  for (auto [i, piece] : llvm::enumerate(listPieces(op, result))) {
    // ptxas would start this piece before it has added the last but one, and so
    // need registers for three.
    if (i >= 2)
      shared.endBasicBlock();
    NVVM::WgmmaFenceAlignedOp::create(b);
    multiply(op, operands, piece, /*replaces=*/true, result);
    NVVM::WgmmaGroupSyncAlignedOp::create(b);
    if (!inFlight.empty())
      NVVM::WgmmaWaitGroupSyncOp::create(b, 1);
    for (size_t element : std::exchange(inFlight, piece.getElements(result)))
      result.values[element] =
          b.pin(addAccumulator(op, b.pin(result.values[element]),
                               element / result.cols, element % result.cols));
  }
  lowered.unadded[op] = inFlight;
}

void WgmmaLowering::lower(MmaOp op) {
  Fragment result{.element = b.getF32Type(),
                  .rows = std::max<int64_t>(b.holding.ownRows, 2),
                  .cols = std::max<int64_t>(b.holding.ownCols, 2)};
  result.values.resize(result.rows * result.cols);
  // Whatever a dot reads from registers must be there before the fence.
  Values registers =
      isa<SlotType>(op.getLhs().getType()) ? Values() : getLeftRegisters(op);
  if (op.getAcc() && !op.addsAfterwards())
    result = b.generate(result.element, result.rows, result.cols,
                        [&, sums = get(op.getAcc())](int64_t row, int64_t col) {
                          return b.pin(b.at(sums, row, col));
                        });
  Operands operands = findOperands(op, std::move(registers));
  if (op.addsAfterwards()) {
    multiplyThenAdd(op, operands, result);
  } else {
    NVVM::WgmmaFenceAlignedOp::create(b);
    for (const Piece &piece : listPieces(op, result))
      multiply(op, operands, piece, /*replaces=*/!op.getAcc(), result);
    NVVM::WgmmaGroupSyncAlignedOp::create(b);
  }
  set(op, result);
}

void WgmmaLowering::lower(AwaitOp op) {
  if (attn::SoftmaxStepOp step =
          op.getMaximaFirst() ? op.getWaitingStep() : nullptr)
    findMaximaEarly(*this, step);
  if (op.getMasksFirst()) {
    for (Operation *earlier = op->getPrevNode();
         earlier && !isa<MmaOp>(earlier); earlier = earlier->getPrevNode())
      for (Value result : earlier->getResults())
        if (auto found = lowered.fragments.find(result);
            found != lowered.fragments.end() &&
            found->second.form == Fragment::Bits &&
            llvm::any_of(result.getUsers(), [&](Operation *user) {
              return op->isBeforeInBlock(
                  op->getBlock()->findAncestorOpInBlock(*user));
            }))
          for (Value &word : found->second.values)
            word = b.pin(word);
    shared.endBasicBlock();
  }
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
  for (size_t element : lowered.unadded[dot])
    tile.values[element] = addAccumulator(
        dot, tile.values[element], element / tile.cols, element % tile.cols);
  set(op, b.generate(op.getType(), [&](int64_t row, int64_t col) {
    return getCols(op.getType()) == 1
               ? b.shuffle(b.at(tile, row, 0), b.andi(b.lane, 28))
               : b.at(tile, row, col);
  }));
}

/// An xor with zero.
void WgmmaLowering::lower(CopyRegistersOp op) {
  Fragment tile = get(op.getSource());
  Value zero = abi.getHiddenZero();
  for (Value &pair : tile.values)
    pair = b.xori(pair, zero);
  set(op, tile);
}

bool hopper::lowerWgmma(const Lowering &lowering, Operation *op) {
  return lowerAs<WgmmaLowering, MmaOp, AwaitOp, CopyRegistersOp>(lowering, op);
}
