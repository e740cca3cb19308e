//===- KernelLowering.h - From a kernel to an LLVM function -----*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELLOWERING_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELLOWERING_H

#include "ThreadBuilder.h"
#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Hopper/IR/HopperDialect.h"
#include "attn/Target/Description.h"

namespace mlir::hopper {

/// Buffers in shared memory with a full and an empty barrier each. Every role
/// keeps its own place in them.
struct Channel {
  int64_t depth = 1;
  int64_t data = 0, bytes = 0;
  int64_t barriers = 0;
  Value counter;
};

bool isLowerableElementwise(Operation *op);

/// Emits a new function op by op, with a fragment for each value of the kernel.
class KernelLowering {
public:
  explicit KernelLowering(attn::KernelOp kernel);
  LogicalResult run();

private:
  struct View {
    Value address;
    /// In bytes, for all axes.
    Values strides;
    Values extents;
  };
  /// The addresses that an access touches, and which of them to access.
  struct Access {
    Fragment addresses, isValid;
  };
  struct Place {
    Value index, phase;
  };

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
  Values flatten(ValueRange values);
  void unflatten(ValueRange values, ValueRange registers);

  // KernelLowering.cpp: the function, its roles and control flow.
  void createFunction();
  void emitRoles();
  void lowerBlock(Block &block);
  Values lowerRegion(Region &region, ValueRange arguments);
  void lowerOp(Operation *op);
  void lowerForked(scf::ForOp op, attn::SoftmaxStepOp step);
  void lower(scf::ForOp op);
  void lower(scf::WhileOp op);
  void lower(scf::IfOp op);

  // Elementwise.cpp
  void lowerElementwise(Operation *op);
  Value lowerElement(Operation *op, ValueRange operands);
  Value lowerDivision(bool isRemainder, Value x, Value y);
  void lower(arith::ConstantOp op);
  void lower(arith::SelectOp op);

  // Columns.cpp: work across the columns of a row.
  Value reduceRow(attn::Combiner combiner, const Fragment &tile, int64_t row,
                  int64_t cols);
  Value reduceQuad(attn::Combiner combiner, Value value);
  Value getShifted(const Fragment &tile, int64_t row, int64_t col,
                   int64_t shift);
  void lower(attn::ReduceOp op);
  void lower(attn::ScanOp op);
  void lower(attn::SliceOp op);
  void lower(attn::ConcatOp op);

  // Softmax.cpp
  void lower(attn::SoftmaxInitOp op);
  void lowerStep(attn::SoftmaxStepOp op, bool forks,
                 function_ref<void(ValueRange)> goOn);
  void findTopsBefore(AwaitOp await);
  void bindStep(attn::SoftmaxStepOp op, ValueRange results);
  void lower(attn::SoftmaxStepOp op);
  void lower(attn::SoftmaxRescaleOp op);
  void lower(attn::SoftmaxNormalizeOp op);
  void lower(attn::SoftmaxLseOp op);

  // GlobalMemory.cpp: accesses by the threads themselves.
  Fragment getExists(attn::RangeOp range, const Fragment &positions);
  Access locate(Value view, ArrayRef<Fragment> indices);
  void followPageTable(const attn::Paging &paging, Fragment &page,
                       Fragment &position);
  Access locate(Operation *op, Value view, ValueRange indices, Type type);
  Fragment loadElements(Value view, const Access &access, Type result);
  void lower(attn::IotaOp op);
  void lower(attn::ExistsOp op);
  void lower(attn::LoadOp op);
  void lower(attn::GatherOp op);
  void lower(attn::StoreOp op);

  // Join.cpp
  void lower(attn::JoinOp op);

  // Rings.cpp: barriers and mail.
  LogicalResult allocateChannels();
  void initBarriers();
  Place advance(const Channel &channel);
  Value getFullBarrier(const Channel &channel, Value index);
  Value getEmptyBarrier(const Channel &channel, Value index);
  Value getBuffer(const Channel &channel, Value index);
  Value getSlotOffset(Value slot);
  void endBasicBlock();
  void passTurn();
  void lower(ConsumeOp op);
  void lower(ReleaseOp op);
  void lower(SendOp op);
  void lower(ReceiveOp op);
  void lower(TakeTurnOp op);
  void lower(PassTurnOp op) { passTurn(); }

  // Tma.cpp
  void collectTensorMaps();
  void prefetchTensorMaps();
  Value getTensorMap(Value view, ValueRange indices, int64_t boxRows);
  Values getCoordinates(ValueRange indices);
  void copyRowsToGlobal(StoreOp op, Value staging, Value firstRow,
                        int64_t firstCol, int64_t cols);
  void copyBox(ProduceOp op, Values coordinates, Value shift, Value to,
               Value full);
  void lower(ProduceOp op);
  void lower(StoreOp op);

  // SharedMemory.cpp
  Value getSwizzledOffset(int64_t panelBytes, Value row, Value colBytes);
  Value moveRight(const SharedLayout &layout, Value offset, int64_t bytes);
  void lower(StageOp op);
  void lower(ReadOp op);

  // Relay.cpp
  void transposeBytes(RankedTensorType tile, Value from, Value to);
  void widenBytes(RankedTensorType tile, Type wide, Value from, Value to);
  void lower(RelayOp op);

  // Wgmma.cpp
  Value getDescriptor(Value base, int64_t offset, int64_t leadingBytes);
  Value getHiddenZero();
  Values getLeftRegisters(MmaOp op);
  Value addAccumulator(MmaOp op, Value product, int64_t row, int64_t col);
  void lower(MmaOp op);
  void lower(AwaitOp op);

  // Planning.cpp
  std::pair<Value, Value> classify(attn::FindRunOp op, Value first, Value last);
  void lower(attn::ClaimOp op);
  void lower(attn::RetireOp op);
  void lower(AnticipateOp op);
  void lower(attn::FindOwnerOp op);
  void lower(attn::FindRunOp op);
  void lower(attn::BoundsOp op);

  attn::KernelOp kernel;
  attn::Schedule schedule;
  ThreadBuilder b;
  LLVM::LLVMFuncOp function;
  attn::LaunchRecipe launch;

  DenseMap<Value, Fragment> fragments;
  DenseMap<Value, View> views;
  llvm::StringMap<Value> sizes;
  /// In global memory: tiles claimed, blocks retired, then the arrivals at each
  /// slot of the workspace, for each consumer warp.
  Value counters;

  /// The slots of a pending 8-bit dot to which its await must add the
  /// accumulator.
  DenseMap<Value, SmallVector<size_t>> unadded;
  /// For a softmax step, the maxima that were taken ahead of it.
  DenseMap<Operation *, Values> earlyTops;

  llvm::MapVector<Value, Channel> rings;
  Channel mail;
  /// The ring that the planner follows, and where its loader says how far it
  /// is.
  AnticipateOp pace;
  int64_t progressOffset = 0, idleBarrier = 0;
  Value fetchCount;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_KERNELLOWERING_H
