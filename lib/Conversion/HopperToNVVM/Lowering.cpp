//===- Lowering.cpp - What the lowerings of all ops share -----------------===//

#include "Lowering.h"

#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::hopper;

static const LoweringTable &getTable() {
  static const LoweringTable table = [] {
    LoweringTable all;
    for (auto add :
         {addControlFlow, addGlobalMemory, addHandOver,    addQueue,
          addRelay,       addRowCopies,    addScatters,    addSharedMemory,
          addTmaLoads,    addTmaStores,    addWgmma,       addPlanning,
          addRings,       addVotes,        addJoin,        addSoftmax,
          addColumns,     addDiagonals,    addElementwise, addExchanges,
          addVectors})
      add(all);
    return all;
  }();
  return table;
}

bool hopper::hasLowering(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return attn::getConstantNumber(constant).has_value();
  // The users of a range or a paged view read its operands.
  return getTable().functions.contains(op->getName().getTypeID()) ||
         isLowerableElementwise(op) ||
         isa<attn::RangeOp, attn::PagedOp, attn::YieldOp, scf::YieldOp,
             scf::ConditionOp>(op);
}

Emitter::Emitter(attn::KernelOp kernel)
    : FragmentBuilder(kernel.getLoc(), kernel), kernel(kernel),
      abi(*this, kernel), shared(*this, kernel) {
  consumers = attn::Schedule::of(kernel).consumers;
  for (auto [argument, scalar] : abi.scalars)
    set(argument, scalar);
}

Values Emitter::flatten(ValueRange values) {
  Values registers;
  for (Value value : values)
    llvm::append_range(registers, flatten(get(value), value.getType()));
  return registers;
}

void Emitter::unflatten(ValueRange values, ValueRange registers) {
  for (Value value : values) {
    Type type = value.getType();
    Fragment fragment = makeEmpty(isa<SlotType>(type) ? getI32Type() : type);
    fragment.values = takeFront(
        registers, isa<attn::SoftmaxType>(type)
                       ? SoftmaxState::countRegisters(fragment.rows)
                       : fragment.rows * fragment.getRegistersInRow());
    set(value, fragment);
  }
}

/// Whether a dot starts before the first use of `value`.
static bool outwaitsDot(Value value) {
  for (Operation *op = value.getDefiningOp()->getNextNode();
       op && !attn::getInputs(op).contains(value); op = op->getNextNode())
    if (isa<MmaOp>(op))
      return true;
  return false;
}

/// LLVM and ptxas would put a tile off until its use, and keep its operands.
static void finishNow(Emitter &b, Operation *op) {
  Values &words = b.fragments[op->getResult(0)].values;
  b.pinAll(words);
  if (!isa<arith::TruncFOp, attn::ReduceOp>(op))
    return;
  Value all = b.i32(0);
  for (Value word : words)
    all = b.ori(all, b.bitcast(b.getI32Type(), word));
  b.shared.endBasicBlock(b.andi(all, b.abi.getHiddenZero()));
}

void Emitter::lowerBlock(Block &block) {
  bool hasHighPressure = block.getParentOp()->hasAttr(kHighPressureAttribute);
  // No address can then be found before the loop.
  llvm::SaveAndRestore ownLane(
      lane, hasHighPressure ? urem(shuffle(lane, lane), 32) : lane);
  Chain chain(*this);
  for (Operation &op : block.without_terminator()) {
    chain.lower(&op);
    // LLVM would decay a state while a dot runs, and ptxas then serialise.
    bool decays = isa<arith::MulFOp>(op) &&
                  llvm::any_of(op.getOperands(), [](Value operand) {
                    return isa<BlockArgument>(operand) &&
                           attn::isMatrix(operand.getType());
                  });
    if ((hasHighPressure || decays) &&
        (op.hasTrait<OpTrait::Elementwise>() || isa<attn::ReduceOp>(op)) &&
        attn::isTile(op.getResult(0).getType()) &&
        attn::isReal(op.getResult(0)) && outwaitsDot(op.getResult(0))) {
      chain.finish();
      finishNow(*this, &op);
    }
  }
  chain.finish();
}

Values Emitter::lowerRegion(Region &region, ValueRange arguments) {
  unflatten(region.getArguments(), arguments);
  lowerBlock(region.front());
  return flatten(region.front().getTerminator()->getOperands());
}

/// The type whose holders do `op`'s work.
static Type getMainType(Operation *op) {
  for (Value value : join(op->getResults(), op->getOperands()))
    if (isa<RankedTensorType, PendingType, attn::SoftmaxType>(value.getType()))
      return value.getType();
  return NoneType::get(op->getContext());
}

void Emitter::lowerOp(Operation *op) {
  setLoc(op->getLoc());
  // ptxas would compute addresses and indices before the tile loop, and then
  // spill them. It cannot hoist a shuffle.
  bool usesLane = isa<attn::StoreOp, StoreOp, attn::IotaOp, attn::JoinOp,
                      attn::ScatterOp, DiagonalsOp, ToColumnOp>(op) ||
                  isExchange(op);
  llvm::SaveAndRestore ownLane(lane,
                               usesLane ? urem(shuffle(lane, lane), 32) : lane);
  llvm::SaveAndRestore ownHolding(holding, getHolding(getMainType(op)));
  if (auto lower = getTable().functions.lookup(op->getName().getTypeID()))
    lower(*this, op);
  else if (op->hasTrait<OpTrait::Elementwise>())
    lowerElementwise(*this, op);
}
