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

/// Whether `user` only scales a carried value or adds to it, for the next
/// block.
static bool onlyGoesOn(Operation *user, ForOp loop, size_t carried) {
  constexpr auto isLinear =
      llvm::IsaPred<arith::MulFOp, arith::AddFOp, arith::SubFOp>;
  if (!isLinear(user))
    return false;
  SetVector<Operation *> later = getUsersThrough(user->getResult(0), isLinear);
  later.insert(user);
  later.remove(loop.getBody()->getTerminator());
  return llvm::all_of(later, isLinear) &&
         llvm::all_of(llvm::enumerate(loop.getYielded()), [&](auto next) {
           return next.index() == carried ||
                  !later.contains(next.value().getDefiningOp());
         });
}

/// A state that the body looks at only in 16 bits is kept in those. Its slope
/// for a factor that decays it is then as exact as a dot's.
static Value narrowForTape(TileBuilder &b, ForOp loop, size_t i) {
  Value carried = loop.getCarried()[i];
  SetVector<Type> casts;
  for (Operation *user : carried.getUsers())
    if (isa<arith::TruncFOp>(user))
      casts.insert(getElementTypeOrSelf(user->getResult(0)));
    else if (!onlyGoesOn(user, loop, i))
      return carried;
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
  Value view = StoreOp(stores[0]).getView();
  MLIRContext *context = view.getContext();
  StringRef stamps = draft.addTensor(
      "attn_stamps",
      ViewType::get(context, IntegerType::get(context, 64, IntegerType::Signed),
                    cast<ViewType>(view.getType()).getExtents()));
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

void gradient::record(Draft &draft, KernelOp kernel, const Gradients &wanted) {
  llvm::MapVector<StringRef, SmallVector<StoreOp>> outputs;
  for (StoreOp store : listOps<StoreOp>(kernel))
    outputs[getTarget(store)].push_back(store);
  for (auto &[name, stores] : outputs)
    if (isReal(stores[0].getValue()))
      recordStores(draft, stores);

  ValueSet varying = findVarying(kernel, wanted);
  for (ForOp loop : listOps<ForOp>(kernel))
    recordCarried(draft, loop, varying);
  auto isOutput = [&](Operation *write) {
    return outputs.contains(getTarget(write));
  };
  eraseWrites(draft.addKernel(kernel, "record", kernel), isOutput);
  eraseWrites(kernel, [&](Operation *write) {
    return !isOutput(write) && !isTape(write);
  });
}
