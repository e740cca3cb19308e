//===- Schedules.h - The schedules of a kernel, and their cost --*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_SCHEDULES_H
#define ATTN_LIB_TARGET_SCHEDULES_H

#include "attn/Dialect/Attn/IR/AttnDialect.h"

namespace mlir::attn {

/// What a kernel in the open form does, as far as schedules care.
class Profile {
public:
  explicit Profile(KernelOp kernel);

  /// All that are worth trying, cheapest first.
  std::vector<Schedule> listSchedules() const;
  /// The time that a schedule loses, in percent of the dots' own, by cause.
  /// docs/rationale.md explains each.
  using Costs = SmallVector<std::pair<StringRef, double>>;
  Costs listCosts(const Schedule &schedule) const;
  double getCost(const Schedule &schedule) const {
    return llvm::sum_of(llvm::make_second_range(listCosts(schedule)));
  }
  /// Whether a dot whose rows are a block's fills neither the consumers' rows
  /// nor their columns.
  bool padsDot(const Schedule &schedule) const;

private:
  Costs listCostsOfWarpDots(const Schedule &schedule) const;
  void measureDots(ForOp loop);
  void measureStream(ForOp loop);
  int64_t getSize(Side side, const Schedule &schedule) const;
  /// Without a softmax's chain of steps, a loop that does not rotate still
  /// gains from taking turns and from overlap.
  bool isLoose(const Schedule &schedule) const {
    return !hasSoftmax && !schedule.rotate && schedule.block > 32;
  }
  bool hasGatherer(const Schedule &schedule) const {
    return addsInLoop && schedule.rotate && schedule.consumers == 2;
  }
  /// Whether one consumer would compute the softmax for both, given the room.
  bool handsOver(const Schedule &schedule) const {
    return hasSoftmax && chip.hasWgmma && schedule.sideBySide &&
           !schedule.pingPong;
  }
  bool leavesConsumerIdle(const Schedule &schedule) const;
  bool makesSense(const Schedule &schedule) const;

  const attnrt::Chip &chip;
  DenseMap<StringAttr, OpenSize> openSizes;
  /// The rows of a product that a loop adds to memory.
  Side addedRows;
  SmallVector<Type> products;
  /// The columns of all products with one left operand.
  int64_t widestProduct = 0;
  /// What a split loop loads for each row of a block, and whether warps must
  /// copy or convert that.
  int64_t rowBytes = 0;
  bool handlesRows = false;
  /// The products that a loop's dots make for each score, and whether any or
  /// several of them make scores, as in a gradient.
  int64_t workPerScore = 0;
  bool hasScores = false, hasSeveralScores = false;
  /// Whether each launch has only a piece of the work.
  bool takesTurns = false;
  /// Whether a loop carries several matrices, and whether one keeps its tiles
  /// for a later kernel.
  bool hasSeveralSums = false, keepsTiles = false;
  /// Whether a parallel iteration loads its tiles once, and all are of fixed
  /// size.
  bool isOneBlock = false;
  bool splits = false, hasEightBitDot = false, flushes = false,
       addsInLoop = false, hasSoftmax = false, isRecurrent = false;
};

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_SCHEDULES_H
