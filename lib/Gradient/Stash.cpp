//===- Stash.cpp - Passing a value from one kernel to a later one ---------===//
//
//   forall %h, %rows {                  forall %h, %rows {
//     %x = ... : rows x 1        =>       %x = ...; store %x, %new[%h, %rows]
//   }                                   }
//
// The tensor has an axis for each loop around the value. Where their bounds are
// loaded, it takes the shape of an output that the same iterations write.
//
//===----------------------------------------------------------------------===//

#include "Draft.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

Value gradient::moveToHost(Value value) {
  auto kernel = value.getParentRegion()->getParentOfType<KernelOp>();
  bool isKnown = llvm::all_of(getSources(value), [&](Value source) {
    Operation *op = source.getDefiningOp();
    return op ? isScalarWork(op) && (isa<SizeOp, arith::ConstantOp>(op) ||
                                     op->hasTrait<OpTrait::Elementwise>())
              : getOwner(source) == kernel;
  });
  auto b = OpBuilder::atBlockBegin(kernel.getBody());
  return isKnown ? LazyCopy{b, [](Operation *) { return true; }}.get(value)
                 : Value();
}

/// A value on the host that `value` never exceeds, or never falls below. Null
/// if none is known.
static Value findBound(Value value, bool isUpper) {
  if (Value known = moveToHost(value))
    return known;
  Operation *op = value.getDefiningOp();
  if (DomainOp domain =
          getDomain(isa_and_nonnull<EndsOp>(op) ? op->getOperand(0) : value))
    return findBound(isUpper ? domain.getStop() : domain.getStart(), isUpper);
  if (!op || !(isUpper ? isa<arith::MinSIOp>(op) : isa<arith::MaxSIOp>(op)))
    return {};
  Value first = findBound(op->getOperand(0), isUpper);
  return first ? first : findBound(op->getOperand(1), isUpper);
}

Value gradient::getOrdinal(TileBuilder &b, Value item) {
  DomainOp domain = getDomain(item);
  if (!domain.getRangeType())
    return b.sub(item, domain.getStart());
  Value size = b.i64(domain.getRangeType().getSize()),
        first = EndsOp::create(b, item).getStart();
  if (domain.getAligned())
    return b.sub(b.emit<DivOp>(first, size),
                 b.emit<DivOp>(domain.getStart(), size));
  return b.emit<DivOp>(b.sub(first, domain.getStart()), size);
}

namespace {
/// One axis of the tensor.
struct Place {
  Value index;
  Attribute extent;
};

class Addresser {
public:
  Addresser(Draft &draft, TileBuilder &b, Value value)
      : draft(draft), b(b), value(value) {}

  bool addItem(Value item, bool mayPin);
  bool borrowFrom(Value view, ValueRange indices);
  StoreOp finish(const Twine &name);

private:
  /// The side of the value that runs over `range`, if one does.
  Place *findSide(Value range) {
    if (!hasAxis(value.getType(), getAxis(range)))
      return nullptr;
    return &sides[getSide(value.getType(), 0).axis == getAxis(range) ? 0 : 1];
  }

  Draft &draft;
  TileBuilder &b;
  Value value;
  SmallVector<Place> leading;
  Place sides[2];
};
} // namespace

bool Addresser::addItem(Value item, bool mayPin) {
  DomainOp domain = getDomain(item);
  Place *side = findSide(item);
  Value low = findBound(domain.getStart(), false),
        high = findBound(domain.getStop(), true);
  if (!low || !high || (domain.getOpen() && !side && !mayPin))
    return false;
  ScalarBuilder host(
      b.getLoc(),
      *domain->getParentOfType<KernelOp>().getOps<ForallOp>().begin());
  Value length = host.sub(high, low);
  if (side) {
    Value index = getConstantNumber(low) == 0
                      ? item
                      : ShiftOp::create(b, item, b.sub(b.i64(0), low));
    *side = {index, draft.getExtent(length)};
    return true;
  }
  draft.pin(item);
  if (RangeType range = domain.getRangeType())
    length = host.add(host.emit<DivOp>(length, host.i64(range.getSize())),
                      domain.getAligned() ? 2 : 1);
  leading.push_back({getOrdinal(b, item), draft.getExtent(length)});
  return true;
}

/// A tensor that each parallel iteration has its own part of can lend its
/// shape.
bool Addresser::borrowFrom(Value view, ValueRange indices) {
  auto work = b.getBlock()->getTerminator()->getParentOfType<ForallOp>();
  Values items = join(work.getBody()->getArguments());
  if (view.getDefiningOp() || !llvm::all_of(items, [&](Value item) {
        return llvm::is_contained(indices, item) &&
               (!getAxis(item) || findSide(item));
      }))
    return false;
  items =
      join(getLoopIndices(work.getBody()->getTerminator(), /*parallel=*/true));
  for (auto [index, extent] :
       llvm::zip(indices, cast<ViewType>(view.getType()).getExtents()))
    if (llvm::is_contained(items, index))
      (getAxis(index) ? *findSide(index) : leading.emplace_back()) = {index,
                                                                      extent};
  return true;
}

StoreOp Addresser::finish(const Twine &name) {
  Type type = value.getType();
  for (unsigned i : {0, 1}) {
    Side side = isTile(type) ? getSide(type, i) : Side();
    if (side.axis && !sides[i].index)
      return {};
    bool isLone = i == 1 && (isTile(type) ? !sides[0].index : leading.empty());
    if (!side.axis && (side.size > 1 || isLone))
      sides[i] = {isTile(type) ? b.wholeRange(b.i64(0), side.size) : b.i64(0),
                  b.getI64IntegerAttr(side.size)};
    if (sides[i].index)
      leading.push_back(sides[i]);
  }
  if (leading.size() > kMaxViewRank)
    return {};
  Type element = getElementTypeOrSelf(type);
  if (element.isInteger(32) || element.isInteger(64))
    element = b.getIntegerType(element.getIntOrFloatBitWidth(),
                               /*isSigned=*/element.isInteger(64));
  StringRef tensor = draft.addTensor(
      name,
      ViewType::get(b.getContext(), element,
                    llvm::map_to_vector(leading, std::mem_fn(&Place::extent))));
  return StoreOp::create(
      b, value,
      draft.getTensor(b.getBlock()->getParent()->getParentOfType<KernelOp>(),
                      tensor),
      llvm::map_to_vector(leading, std::mem_fn(&Place::index)));
}

/// In nested parallel loops, a store to an output in which each iteration has
/// its own place, or the load of its gradient.
static std::pair<Value, Values> findLender(ForallOp work) {
  if (!work->getParentOfType<ForallOp>())
    return {};
  auto hasAll = [&](ValueRange indices) {
    return llvm::all_of(work.getBody()->getArguments(), [&](Value item) {
      return llvm::is_contained(indices, item);
    });
  };
  SmallVector<Value> items =
      getLoopIndices(work.getBody()->getTerminator(), /*parallel=*/true);
  for (Operation &op : *work.getBody()) {
    if (auto store = dyn_cast<StoreOp>(op);
        store && !store.getAdds() && hasAll(store.getIndices()) &&
        llvm::all_of(items,
                     [&](Value item) { return picksPlace(store, item); }))
      return {store.getView(), join(store.getIndices())};
    if (auto load = dyn_cast<LoadOp>(op);
        load && load->hasAttr(kOwnPlaceAttribute) && hasAll(load.getIndices()))
      return {load.getView(), join(load.getIndices())};
  }
  return {};
}

StoreOp gradient::stash(Draft &draft, TileBuilder &b, Value value,
                        const Twine &name, bool mayPin) {
  Operation *here = b.getBlock()->getTerminator();
  auto work = here->getParentOfType<ForallOp>();
  if (!work || isa<SoftmaxType>(value.getType()))
    return {};
  auto addAll = [&](Addresser &addresser, bool parallel) {
    return llvm::all_of(getLoopIndices(here, parallel), [&](Value item) {
      return addresser.addItem(item, mayPin);
    });
  };
  // An axis for an outer loop would multiply the size by the number of
  // sequences.
  if (auto [view, indices] = findLender(work); view)
    if (Addresser borrowed(draft, b, value); borrowed.borrowFrom(view, indices))
      return addAll(borrowed, false) ? borrowed.finish(name) : StoreOp();
  Addresser own(draft, b, value);
  return addAll(own, true) && addAll(own, false) ? own.finish(name) : StoreOp();
}

Value gradient::reload(TileBuilder &b, StoreOp store,
                       const IRMapping &mapping) {
  return LoadOp::create(
      b, store.getValue().getType(), store.getView(),
      llvm::map_to_vector(store.getIndices(), [&](Value index) {
        return mapping.lookupOrDefault(index);
      }));
}

void gradient::replaceByLoad(StoreOp store) {
  TileBuilder b(store.getLoc(), store);
  store.getValue().replaceUsesWithIf(reload(b, store), [&](OpOperand &use) {
    Operation *user = store->getBlock()->findAncestorOpInBlock(*use.getOwner());
    return user && store->isBeforeInBlock(user);
  });
  store.erase();
}
