//===- Record.cpp - Notes in a first run what the reverse run must know ---===//
//
//   for %cols carrying %left {         for %cols carrying %left {
//     ...                        =>      store %left, %tape[ordinal, %rows]
//   }                                    ... }
//
// A loop that only adds needs no such tape, and most kernels need none of this.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// A state that the body looks at only in 16 bits is kept in those. Its slope
/// for a factor that decays it is then as exact as a dot's.
static Value narrowForTape(TileBuilder &b, ForOp loop, size_t i) {
  Value carried = loop.getCarried()[i];
  OpOperand &next = loop.getBody()->getTerminator()->getOpOperand(i);
  // It may also be scaled or added to, if only for the next block.
  ValueSet goingOn(&carried, &carried + 1);
  SetVector<Type> casts;
  for (size_t n = 0; n < goingOn.size(); ++n)
    for (OpOperand &use : Value(goingOn[n]).getUses()) {
      Operation *user = use.getOwner();
      if (isa<arith::MulFOp, arith::AddFOp, arith::SubFOp>(user))
        goingOn.insert(user->getResult(0));
      else if (isa<arith::TruncFOp>(user) && use.get() == carried)
        casts.insert(getElementTypeOrSelf(user->getResult(0)));
      else if (&use != &next)
        return carried;
    }
  return casts.size() == 1 && !isEightBit(casts[0]) &&
                 isMatrix(carried.getType())
             ? b.convert(carried, casts[0])
             : carried;
}

static void recordCarried(Draft &draft, ForOp loop, const ValueSet &varying) {
  auto needsOrder = [&](size_t i) {
    return varying.contains(loop.getCarried()[i]) && !isSum(loop, i);
  };
  if (llvm::none_of(llvm::seq(loop.getNumResults()), needsOrder))
    return;
  // The reversed loop must make the same cuts.
  draft.pin(loop.getItems()[0]);
  auto b = TileBuilder(loop.getLoc(), &loop.getBody()->front());
  for (auto [i, carried] : llvm::enumerate(loop.getCarried()))
    if (!isReal(carried) || !isSum(loop, i))
      if (StoreOp store = stash(draft, b, narrowForTape(b, loop, i),
                                "attn_tape", /*mayPin=*/true))
        store.setTape(true);
  auto keep = [&](Value value) {
    b.setInsertionPointAfterValue(value);
    if (StoreOp store = stash(draft, b, value, "attn_tape", /*mayPin=*/true))
      store.setTape(true);
  };
  // A solve takes a dozen dots, so its inverse and its result are kept too.
  for (SolveOp solve : loop.getOps<SolveOp>()) {
    b.setInsertionPoint(solve);
    if (!findInverse(solve))
      keep(InvertOp::create(b, solve.getMatrix()));
    if (Operation *rounded =
            solve->hasOneUse() ? *solve->user_begin() : nullptr;
        isa_and_nonnull<arith::TruncFOp>(rounded) &&
        rounded->getBlock() == loop.getBody())
      keep(rounded->getResult(0));
  }
}

/// A number that grows with each op that an iteration runs, and is never 0.
static Value getMoment(Draft &draft, TileBuilder &b, Operation *op) {
  SmallVector<Operation *> path{op};
  while (!isa<ForallOp>(path.back()->getParentOp()))
    path.push_back(path.back()->getParentOp());
  auto getPlace = [](Operation *step) {
    return 1 + llvm::count_if(llvm::make_range(step->getBlock()->begin(),
                                               step->getIterator()),
                              [](Operation &earlier) {
                                return !!containsOp<StoreOp>(&earlier);
                              });
  };
  // All stores of a kernel share one layout of these digits.
  int64_t depth = 1;
  op->getParentOfType<ForallOp>().walk([&](StoreOp store) {
    int64_t levels = 1;
    for (Operation *around = store->getParentOp(); !isa<ForallOp>(around);
         around = around->getParentOp())
      levels += isa<ForOp>(around) ? 2 : 1;
    depth = std::max(depth, levels);
  });
  int64_t base = int64_t{1} << 62 / depth, digits = 0;
  Value moment = b.i64(0);
  auto append = [&](ScalarBuilder::Operand digit) {
    moment = b.add(b.mul(moment, base), digit);
    ++digits;
  };
  for (Operation *step : llvm::reverse(path)) {
    append(getPlace(step));
    if (auto loop = dyn_cast<ForOp>(step)) {
      draft.pin(loop.getItems()[0]);
      Value ordinal = getOrdinal(b, loop.getItems()[0]);
      append(getDomain(loop.getItems()[0]).getReversed()
                 ? b.sub(b.i64(base - 1), ordinal)
                 : ordinal);
    }
  }
  while (digits < depth)
    append(int64_t{0});
  return moment;
}

/// Mixes the ordinals of parallel `items` into `number`.
static Value sign(Draft &draft, TileBuilder &b, Value number,
                  const ValueSet &items) {
  constexpr int64_t kOddFactor = 0x2545F4914F6CDD1D;
  for (Value item : items) {
    draft.pin(item);
    number = b.add(b.mul(number, kOddFactor), getOrdinal(b, item));
  }
  return number;
}

/// Has each plain store leave a stamp, in a new tensor. Only the values of
/// `judged` that get their stamp back, or that add after it, keep a gradient.
static void stamp(Draft &draft, ArrayRef<StoreOp> stores,
                  ArrayRef<StoreOp> judged,
                  function_ref<Value(TileBuilder &, StoreOp)> getStamp) {
  ViewType view = StoreOp(stores[0]).getView().getType();
  Type number = IntegerType::get(view.getContext(), 64, IntegerType::Signed);
  StringRef stamps = draft.addTensor("attn_stamps", number, view.getExtents());
  draft.zeroed.insert(stamps);
  for (StoreOp store : stores) {
    TileBuilder b(store.getLoc(), store);
    Value own = getStamp(b, store), value = store.getValue();
    own = b.spread(own, value.getType());
    auto note =
        StoreOp::create(b, own, draft.getTensorLike(store.getView(), stamps),
                        store.getIndices());
    note.setStepsAttr(store.getStepsAttr());
    if (llvm::is_contained(judged, store)) {
      Value last = reload(b, note);
      store.getValueMutable().assign(
          b.select(store.getAdds() ? b.lt(last, own) : b.eq(last, own), value,
                   b.detach(value)));
    }
    if (store.getAdds())
      note.erase();
  }
}

static void recordStores(Draft &draft, ArrayRef<StoreOp> stores) {
  bool overwrites = llvm::any_of(stores, [&](StoreOp first) {
    return llvm::any_of(stores, [&](StoreOp second) {
      return !second.getAdds() && mayOverwrite(first, second);
    });
  });
  SmallVector<StoreOp> plain, adding;
  for (StoreOp store : stores)
    (store.getAdds() ? adding : plain).push_back(store);
  ValueSet items = findRepeatingItems(plain);
  auto getTime = [&](TileBuilder &b, StoreOp store) {
    return overwrites ? getMoment(draft, b, store) : b.i64(1);
  };
  if (overwrites && (items.empty() || !adding.empty()))
    stamp(draft, stores, items.empty() ? stores : adding, getTime);
  if (items.empty())
    return;
  emitRemark(plain[0].getLoc(), Cost::Multiple)
      << "two parallel iterations might store to one place here, so the "
         "gradient first finds out which of them counts; index it by "
         "each parallel index itself";
  // One stamp must name both, or each could stay from a different iteration.
  stamp(draft, plain, plain, [&](TileBuilder &b, StoreOp store) {
    return sign(draft, b, getTime(b, store), items);
  });
}

void gradient::record(Draft &draft, KernelOp kernel) {
  llvm::MapVector<StringRef, SmallVector<StoreOp>> outputs;
  for (StoreOp store : listOps<StoreOp>(kernel))
    if (!store.getTape())
      outputs[getTarget(store)].push_back(store);
  for (auto &[name, stores] : outputs)
    if (isReal(stores[0].getValue()))
      recordStores(draft, stores);

  ValueSet varying = findVarying(kernel, draft.wanted);
  for (ForOp loop : listOps<ForOp>(kernel))
    recordCarried(draft, loop, varying);
  Writes notes = listWrites(kernel);
  llvm::erase_if(notes, [&](Operation *write) {
    return outputs.contains(getTarget(write));
  });
  KernelOp recorder = draft.addKernelBefore(
      kernel, "record", llvm::map_to_vector(notes, getTarget));
  for (SolveOp solve : listOps<SolveOp>(recorder))
    if (Value inverse = findInverse(solve))
      multiplyByInverse(solve, inverse);
  for (StoreOp store : listOps<StoreOp>(recorder))
    if (llvm::is_contained(draft.saved, getTarget(store)) && store.getTape())
      replaceByLoad(store);
  for (Operation *note : notes)
    if (!isTape(note))
      note->erase();
}
