//===- Lowering.h - What the lowerings of all ops share ---------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_LOWERING_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_LOWERING_H

#include "Builders/FragmentBuilder.h"
#include "KernelAbi.h"
#include "SharedPlan.h"
#include "attn/Dialect/Attn/IR/IntegerRanges.h"

namespace mlir::hopper {

/// Emits a new function op by op, with a fragment for each value of the kernel.
class Emitter : public FragmentBuilder {
public:
  /// Starts the function, before the kernel.
  explicit Emitter(attn::KernelOp kernel);

  Fragment get(Value value) const { return fragments.at(value); }
  Value getScalar(Value value) const {
    return fragments.at(value).values.front();
  }
  void set(Value value, const Fragment &fragment) {
    fragments[value] = fragment;
  }
  void set(Value value, Value scalar) {
    set(value, Fragment::ofScalar(scalar));
  }
  /// The registers of `values`, with nothing left implicit, and the way back.
  Values flatten(ValueRange values);
  void unflatten(ValueRange values, ValueRange registers);
  using FragmentBuilder::flatten;
  /// The slot must come from one ring.
  Place getPlace(Value slot) {
    return {*this, shared.getRing(getRingOf(slot)), getScalar(slot)};
  }

  void lowerOp(Operation *op);
  void lowerBlock(Block &block);
  Values lowerRegion(Region &region, ValueRange arguments);

  attn::KernelOp kernel;
  KernelAbi abi;
  SharedPlan shared;
  DenseMap<Value, Fragment> fragments;
  attn::IntegerRanges ranges;
  /// The elements of a pending 8-bit dot to which its await must add the
  /// accumulator.
  DenseMap<Value, SmallVector<size_t>> unadded;
  /// The registers that dots read as their left operands.
  attn::ValueSet leftRegisters;
  /// For a softmax step, the maxima that were taken ahead of it.
  DenseMap<Operation *, Values> earlyTops;
};

/// Lowers ops in turn, and sorts the code of consecutive elementwise ones by
/// columns.
class Chain {
public:
  explicit Chain(Emitter &b) : b(b) {}
  void lower(Operation *op);
  void finish();

private:
  Emitter &b;
  /// The last instruction before the chain, or null.
  Operation *before = nullptr;
  SmallVector<Operation *> links;
};

/// The function that lowers each kind of op.
struct LoweringTable {
  template <typename... Ops>
  void add(void (*...lower)(Emitter &, Ops)) {
    (functions.try_emplace(
         TypeID::get<Ops>(),
         [lower](Emitter &b, Operation *op) { lower(b, cast<Ops>(op)); }),
     ...);
  }

  DenseMap<TypeID, std::function<void(Emitter &, Operation *)>> functions;
};

/// Each file adds its own.
void addControlFlow(LoweringTable &table);
void addGlobalMemory(LoweringTable &table);
void addHandOver(LoweringTable &table);
void addQueue(LoweringTable &table);
void addRelay(LoweringTable &table);
void addRowCopies(LoweringTable &table);
void addScatters(LoweringTable &table);
void addSharedMemory(LoweringTable &table);
void addTmaLoads(LoweringTable &table);
void addTmaStores(LoweringTable &table);
void addWgmma(LoweringTable &table);
void addPlanning(LoweringTable &table);
void addRings(LoweringTable &table);
void addVotes(LoweringTable &table);
void addJoin(LoweringTable &table);
void addSoftmax(LoweringTable &table);
void addColumns(LoweringTable &table);
void addDiagonals(LoweringTable &table);
void addElementwise(LoweringTable &table);
void addExchanges(LoweringTable &table);
void addVectors(LoweringTable &table);

// What one file needs of another.

bool hasLowering(Operation *op);
bool isLowerableElementwise(Operation *op);
void lowerElementwise(Emitter &b, Operation *op);
bool isRelaxed(Operation *op);
/// The offset of a column in a vector in shared memory.
Value locateColumn(ThreadBuilder &b, Value col);
/// Null if `op` is no function of the math dialect.
Value applyFunction(ThreadBuilder &b, Operation *op, Value x);
void lowerSoftmaxStep(Emitter &b, attn::SoftmaxStepOp op);
/// Ends the current block with several paths. Each calls `goOn` once the step's
/// results are known there.
void lowerForkedStep(Emitter &b, attn::SoftmaxStepOp op,
                     function_ref<void()> goOn);
void findMaximaEarly(Emitter &b, attn::SoftmaxStepOp op);
/// Once all roles are there.
void protectLeftRegisters(Emitter &b);
void passTurn(FragmentBuilder &b);
void meetConsumers(FragmentBuilder &b);
void meetWarpgroup(FragmentBuilder &b);

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_LOWERING_H
