//===- Lowering.h - What the lowerings of all ops share ---------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_LOWERING_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_LOWERING_H

#include "Builders/FragmentBuilder.h"
#include "KernelAbi.h"
#include "SharedPlan.h"
#include "attn/Dialect/Attn/IR/IntegerRanges.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::hopper {

/// What is known about the values that are lowered so far.
struct LoweredValues {
  DenseMap<Value, Fragment> fragments;
  attn::IntegerRanges ranges;
  /// The elements of a pending 8-bit dot to which its await must add the
  /// accumulator.
  DenseMap<Value, SmallVector<size_t>> unadded;
  /// For a softmax step, the maxima that were taken ahead of it.
  DenseMap<Operation *, Values> earlyTops;
};

/// Emits a new function op by op, with a fragment for each value of the kernel.
/// This only refers to the state, and each family of ops derives its own class
/// from it.
struct Lowering {
  Fragment get(Value value) const { return lowered.fragments.at(value); }
  Value getScalar(Value value) const {
    return lowered.fragments.at(value).values.front();
  }
  void set(Value value, const Fragment &fragment) {
    lowered.fragments[value] = fragment;
  }
  void set(Value value, Value scalar) {
    set(value, Fragment::ofScalar(scalar));
  }
  Values flatten(ValueRange values);
  void unflatten(ValueRange values, ValueRange registers);
  /// The slot must come from one ring.
  Value getSlotOffset(Value slot) {
    return shared.getBuffer(shared.getRing(getRingOf(slot)), getScalar(slot));
  }

  void lowerOp(Operation *op);
  void lowerBlock(Block &block);
  Values lowerRegion(Region &region, ValueRange arguments);

  attn::KernelOp kernel;
  attn::Schedule schedule;
  FragmentBuilder &b;
  KernelAbi &abi;
  SharedPlan &shared;
  LoweredValues &lowered;
};

/// Calls `Family::lower` if `op` is one of `Ops`.
template <typename Family, typename... Ops>
bool lowerAs(const Lowering &lowering, Operation *op) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .template Case<Ops...>([&](auto typed) {
        Family{lowering}.lower(typed);
        return true;
      })
      .Default(false);
}

/// One for each file. Each returns false for an op of another family.
bool lowerControlFlow(const Lowering &lowering, Operation *op);
bool lowerElementwise(const Lowering &lowering, Operation *op);
bool lowerColumns(const Lowering &lowering, Operation *op);
bool lowerDiagonals(const Lowering &lowering, Operation *op);
bool lowerVotes(const Lowering &lowering, Operation *op);
bool lowerSoftmax(const Lowering &lowering, Operation *op);
bool lowerGlobalMemory(const Lowering &lowering, Operation *op);
bool lowerJoin(const Lowering &lowering, Operation *op);
bool lowerQueue(const Lowering &lowering, Operation *op);
bool lowerRings(const Lowering &lowering, Operation *op);
bool lowerTmaLoads(const Lowering &lowering, Operation *op);
bool lowerRowCopies(const Lowering &lowering, Operation *op);
bool lowerExchanges(const Lowering &lowering, Operation *op);
bool lowerTmaStores(const Lowering &lowering, Operation *op);
bool lowerSharedMemory(const Lowering &lowering, Operation *op);
bool lowerVectors(const Lowering &lowering, Operation *op);
bool lowerRelay(const Lowering &lowering, Operation *op);
bool lowerWgmma(const Lowering &lowering, Operation *op);
bool lowerPlanning(const Lowering &lowering, Operation *op);

// What one family needs of another.

bool isLowerableElementwise(Operation *op);
bool isRelaxed(Operation *op);
/// Null if `op` is no function of the math dialect.
Value applyFunction(ThreadBuilder &b, Operation *op, Value x);
/// Ends the current block with several paths. Each calls `goOn` once the step's
/// results are known there.
void lowerForkedStep(const Lowering &lowering, attn::SoftmaxStepOp step,
                     function_ref<void()> goOn);
void findMaximaEarly(const Lowering &lowering, attn::SoftmaxStepOp step);
void passTurn(FragmentBuilder &b);
void meetConsumers(FragmentBuilder &b);

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_LOWERING_H
