//===- Portions.cpp - As much of a block's work as an SM has room for -----===//
//
//   %s = dot load %a, load %b             first:   store sum(dot %a, %b), %kept
//   %t = dot load %c, load %d     =>      second:  %t = dot load %c, load %d
//   store sum(%s) * %t                             store load(%kept) * %t
//
// Tiles that shared memory cannot hold would go to registers, and spill. It is
// cheaper to load some of them twice. Portions meet where little passes: at a
// reduction, at a rounded operand, or else at a sum of products.
//
//===----------------------------------------------------------------------===//

#include "Parts.h"

using namespace mlir;
using namespace mlir::attn;

/// The shared memory for the matrices behind `roots`. Each load has a buffer,
/// but those of f32 can do without. Computed transposes take turns in one.
static int64_t countBuffers(ForOp loop, ValueRange roots) {
  int64_t loaded = 0, turned = 0;
  for (Value value : getSources(roots)) {
    if (!isMatrix(value.getType()) || !isDefinedIn(value, loop))
      continue;
    if (isResultOf<LoadOp>(value))
      loaded +=
          getElementTypeOrSelf(value).isF32() ? 0 : countBytes(value.getType());
    else if (auto flipped = value.getDefiningOp<TransposeOp>();
             flipped && !isResultOf<LoadOp, TransposeOp>(flipped.getSource()))
      turned = std::max(turned, countBytes(value.getType()));
  }
  return loaded + turned;
}

/// Whether the result of `op` is worth a trip through memory.
static bool isMeetingPoint(Operation *op) {
  if (!isa<ReduceOp, arith::TruncFOp, arith::AddFOp>(op) ||
      !isMatrix(op->getOperand(0).getType()) || !isReal(op->getResult(0)) ||
      isEightBit(op->getResult(0).getType()))
    return false;
  if (isa<arith::AddFOp>(op))
    return llvm::any_of(op->getOperands(), isResultOf<DotOp>);
  return isa<ReduceOp>(op) ||
         llvm::any_of(getSources(op->getOperands()), isResultOf<DotOp>);
}

static int64_t getRoom(const attnrt::Chip &chip) {
  // Vectors and barriers take a little.
  int64_t room = chip.getSharedBytes() - (3 << 10);
  // The products of more tiles need the registers that setmaxnreg gives.
  return chip.hasSetmaxnreg ? room : std::min<int64_t>(room, 96 << 10);
}

bool attn::addPortion(Parts &parts, ForOp loop, const Writes &writes,
                      ValueRange values) {
  Values roots = values;
  for (Operation *write : writes)
    llvm::append_range(
        roots, getInputs(loop.getBody()->findAncestorOpInBlock(*write)));
  int64_t room = getRoom(getChip(loop));
  if (countBuffers(loop, roots) <= room) {
    parts.add("behind", writes, values);
    return true;
  }

  ValueSet needed = getSources(roots);
  Values taken, kept;
  Writes done;
  // The first is taken in any case, and then sets the room.
  auto take = [&](ValueRange more) {
    int64_t bytes = countBuffers(loop, join(taken, more));
    if (!taken.empty() && bytes > room)
      return false;
    room = std::max(room, bytes);
    llvm::append_range(taken, more);
    return true;
  };
  for (Operation &op : *loop.getBody()) {
    Writes own = listWrites(&op);
    if (!own.empty() && llvm::is_contained(writes, own[0]) &&
        take(getInputs(&op).getArrayRef()))
      done.append(own);
    for (Value result : op.getResults())
      if (needed.contains(result) &&
          (isMeetingPoint(&op) || llvm::is_contained(values, result)) &&
          take(result))
        kept.push_back(result);
  }
  parts.add("behind", done, kept);
  return false;
}
