//===- Wgmma.cpp - Dots that run while their warps go on ------------------===//

#include "Operands.h"

using namespace mlir;
using namespace mlir::hopper;

/// The high word of a descriptor: the 128-byte swizzle, and 1024 bytes from
/// each 8 rows to the next.
constexpr int64_t kSwizzledRows = (int64_t{1} << 30 | 1024 >> 4) << 32;

namespace {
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
} // namespace

static Value getDescriptor(Emitter &b, const SlotOperand &operand, int64_t row,
                           int64_t step) {
  int64_t panelBytes = operand.layout.getPanelBytes();
  // Along a row, four steps cross a panel.
  int64_t offset = operand.getOffset(row) +
                   (operand.runsAlongK ? step / 4 * panelBytes + step % 4 * 32
                                       : step * 16 * kPanelBytes);
  int64_t leadingBytes = operand.runsAlongK ? 16 : panelBytes;
  Value low = b.add(operand.base, (offset >> 4) + (leadingBytes >> 4 << 16));
  return b.ori(b.widen(low), kSwizzledRows);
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
static void protectInvariants(Emitter &b, ValueRange registers) {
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
  b.when(b.ne(b.abi.getHiddenZero(), 0), [&] {
    for (Value value : invariants)
      b.storeShared(value, b.i32(0), /*isVolatile=*/true);
  });
}

/// ptxas lets a predicated instruction change a register in place even while a
/// dot reads it. So such an instruction gets a copy that ptxas cannot remove.
void hopper::protectLeftRegisters(Emitter &b) {
  OpBuilder::InsertionGuard guard(b);
  for (Value value : b.leftRegisters)
    for (OpOperand &use : llvm::make_early_inc_range(value.getUses()))
      if (auto text = dyn_cast<LLVM::InlineAsmOp>(use.getOwner());
          text && use.getOperandNumber() == 0 && !text.getAsmString().empty() &&
          text.getConstraints().starts_with("=r,0")) {
        b.setInsertionPoint(text);
        use.set(b.xori(value, b.abi.getHiddenZero()));
      }
}

/// Whatever a dot reads from registers must be there before its fence.
static Values pinLeftRegisters(Emitter &b, MmaOp op) {
  Values registers;
  Values pinned = getLeftRegisters(
      b, op, [&](Value value) { return b.pin(registers.emplace_back(value)); });
  protectInvariants(b, registers);
  b.leftRegisters.insert_range(registers);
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
  std::string transposes;
  if (!attn::isEightBit(leftElement)) {
    if (!isInRegisters)
      transposes = op.getTransposeLhs() ? ", 1" : ", 0";
    transposes += op.getTranspose() ? ", 0" : ", 1";
  }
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
                     join(left, right, sums));
}

/// Their bases are addresses in units of 16 bytes.
static Operands findBases(Emitter &b, MmaOp op, Values registers) {
  Operands operands =
      findOperands(b, op, std::move(registers), [&](Value offset) {
        return b.shr(b.sharedAddress(offset), 4);
      });
  if (!operands.registers.empty())
    return operands;
  // ptxas would keep a lone buffer's descriptors in registers that tiles need.
  const Channel &ring = b.getPlace(op.getLhs()).channel;
  Value &left = operands.left.base, &right = operands.right.base;
  if (ring.depth == 1 && b.getPlace(op.getRhs()).channel.depth == 1) {
    Value zero = b.andi(b.read(ring.counter), b.abi.getHiddenZero());
    left = b.add(left, zero);
    right = b.add(right, zero);
  } else if (ring.depth == 1) {
    left = b.add(left, b.andi(right, b.abi.getHiddenZero()));
  }
  return operands;
}

static SmallVector<Piece> listPieces(Emitter &b, MmaOp op,
                                     const Fragment &result) {
  // An instruction must fit the registers that a thread has at launch, before
  // setmaxnreg.
  int64_t widest = b.abi.launch.threads * b.abi.launch.residents == 512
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
static void multiply(Emitter &b, MmaOp op, const Operands &operands,
                     const Piece &piece, bool replaces, Fragment &result) {
  int64_t steps = countSteps(op);
  SmallVector<size_t> elements = piece.getElements(result);
  Values sums;
  if (!replaces)
    sums = llvm::map_to_vector<6>(
        elements, [&](size_t element) { return result.values[element]; });
  for (int64_t step = 0; step < steps; ++step) {
    Values left;
    if (operands.registers.empty())
      left = {getDescriptor(b, operands.left, piece.slab * b.holding.slabRows,
                            step)};
    else
      left = ValueRange(operands.registers)
                 .slice(4 * (piece.slab * steps + step), 4);
    sums = emitWgmma(b, op, piece.cols, sums, left,
                     getDescriptor(b, operands.right, piece.firstCol, step));
  }
  for (auto [element, sum] : llvm::zip(elements, sums))
    result.values[element] = sum;
}

/// 8-bit tensor cores keep 13 bits of a sum, and a long one would lose its new
/// terms. So each piece starts from zero, and is added while the next one runs.
/// The await adds the last.
static void multiplyThenAdd(Emitter &b, MmaOp op, const Operands &operands,
                            Fragment &result) {
  SmallVector<size_t> inFlight;
  for (auto [i, piece] : llvm::enumerate(listPieces(b, op, result))) {
    // ptxas would start this piece before it has added the last but one, and so
    // need registers for three.
    if (i >= 2)
      b.shared.endBasicBlock();
    NVVM::WgmmaFenceAlignedOp::create(b);
    multiply(b, op, operands, piece, /*replaces=*/true, result);
    NVVM::WgmmaGroupSyncAlignedOp::create(b);
    if (!inFlight.empty())
      NVVM::WgmmaWaitGroupSyncOp::create(b, 1);
    for (size_t element : std::exchange(inFlight, piece.getElements(result)))
      result.values[element] =
          b.pin(addAccumulator(b, op, b.pin(result.values[element]),
                               element / result.cols, element % result.cols));
  }
  b.unadded[op] = inFlight;
}

static void lowerMma(Emitter &b, MmaOp op) {
  if (!b.chip->hasWgmma)
    return lowerWarpMma(b, op);
  Fragment result = makeProduct(b);
  Values registers = pinLeftRegisters(b, op);
  if (op.getAcc() && !op.addsAfterwards())
    result =
        b.generate(result.element, result.rows, result.cols,
                   [&, sums = b.get(op.getAcc())](int64_t row, int64_t col) {
                     return b.pin(b.at(sums, row, col));
                   });
  if (op.getEarlier())
    result = b.get(op.getEarlier());
  Operands operands = findBases(b, op, std::move(registers));
  if (op.addsAfterwards()) {
    multiplyThenAdd(b, op, operands, result);
  } else {
    NVVM::WgmmaFenceAlignedOp::create(b);
    for (const Piece &piece : listPieces(b, op, result))
      multiply(b, op, operands, piece,
               /*replaces=*/!op.getAcc() && !op.getEarlier(), result);
    NVVM::WgmmaGroupSyncAlignedOp::create(b);
  }
  b.set(op, result);
}

static void lowerAwait(Emitter &b, AwaitOp op) {
  if (!b.chip->hasWgmma)
    return setProduct(b, op, b.get(op.getPending()));
  if (attn::SoftmaxStepOp step =
          op.getMaximaFirst() ? op.getWaitingStep() : nullptr)
    findMaximaEarly(b, step);
  if (op.getMasksFirst()) {
    for (Operation *earlier = op->getPrevNode();
         earlier && !isa<MmaOp>(earlier); earlier = earlier->getPrevNode())
      for (Value result : earlier->getResults())
        if (auto found = b.fragments.find(result);
            found != b.fragments.end() &&
            found->second.form == Fragment::Bits &&
            llvm::any_of(result.getUsers(), [&](Operation *user) {
              return op->isBeforeInBlock(
                  op->getBlock()->findAncestorOpInBlock(*user));
            }))
          b.pinAll(found->second.values);
    b.shared.endBasicBlock();
  }
  auto dot = op.getPending().getDefiningOp<MmaOp>();
  auto between =
      llvm::make_range(std::next(dot->getIterator()), op->getIterator());

  NVVM::WgmmaWaitGroupSyncOp::create(
      b, llvm::count_if(between, llvm::IsaPred<MmaOp>));
  if (!dot->hasOneUse())
    return;
  // LLVM would move uses above the wait, and ptxas would then serialise every
  // wgmma.
  Fragment tile = b.get(dot);
  b.pinAll(tile.values);
  for (size_t element : b.unadded[dot])
    tile.values[element] = addAccumulator(
        b, dot, tile.values[element], element / tile.cols, element % tile.cols);
  setProduct(b, op, tile);
}

/// An xor with zero.
static void lowerCopyRegisters(Emitter &b, CopyRegistersOp op) {
  Fragment tile = b.get(op.getSource());
  Value zero = b.abi.getHiddenZero();
  for (Value &pair : tile.values)
    pair = b.xori(pair, zero);
  b.set(op, tile);
}

void hopper::addWgmma(LoweringTable &table) {
  table.add(lowerMma, lowerAwait, lowerCopyRegisters);
}
