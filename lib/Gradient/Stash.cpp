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

#include "Steps.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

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

/// Whether `item` picks a place by its number, and not by its positions. A tape
/// keeps a block's own tile whole, wherever the sequence ends.
static bool isNumbered(OpBuilder &b, Value value, Value item, bool isTape) {
  return !hasAxis(value.getType(), getAxis(item)) ||
         (isTape && item.getParentBlock() == b.getBlock());
}

bool Addresser::addItem(Value item, bool mayPin) {
  DomainOp domain = getDomain(item);
  ScalarBuilder host(
      b.getLoc(),
      *domain->getParentOfType<KernelOp>().getOps<ForallOp>().begin());
  Place *side = findSide(item);
  if (isNumbered(b, value, item, mayPin)) {
    for (unsigned i : {0, 1})
      if (side && getSide(value.getType(), i).axis == getAxis(item))
        sides[i] = {b.wholeRange(b.i64(0), getSide(item).size),
                    b.getI64IntegerAttr(getSide(item).size)};
    if (!canNumber(host, item) || (domain.getOpen() && !mayPin))
      return false;
    draft.pin(item);
    Numbering own = numberItems(b, host, item);
    leading.push_back({own.number, draft.getExtent(own.count)});
    return true;
  }
  Value low = emitBound(host, domain.getStart(), false, /*takesScalars=*/true),
        high = emitBound(host, domain.getStop(), true, /*takesScalars=*/true);
  if (!low || !high)
    return false;
  Value index = getConstantNumber(low) == 0
                    ? item
                    : ShiftOp::create(b, item, b.sub(b.i64(0), low));
  *side = {index, draft.getExtent(host.sub(high, low))};
  return true;
}

static bool followsParallelItem(Value value) {
  return llvm::any_of(getSources(value), [](Value source) {
    return isa<ForallOp>(getOwner(source));
  });
}

/// A tensor that each parallel iteration has its own part of can lend its
/// shape.
bool Addresser::borrowFrom(Value view, ValueRange indices) {
  LazyCopy copy{b, [&](Operation *op) {
                  Operation *here = op->getBlock()->findAncestorOpInBlock(
                      *b.getInsertionPoint());
                  return !op->isBeforeInBlock(here);
                }};
  for (auto [index, extent] :
       llvm::zip(indices, cast<ViewType>(view.getType()).getExtents())) {
    if (!followsParallelItem(index))
      continue;
    Place *place = getAxis(index) ? findSide(index) : &leading.emplace_back();
    if (!place)
      return false;
    *place = {copy.get(index), extent};
  }
  return true;
}

StoreOp Addresser::finish(const Twine &name) {
  Type type = value.getType();
  for (unsigned i : {0, 1}) {
    Side side = getSide(type, i);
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
      name, element, llvm::map_to_vector(leading, std::mem_fn(&Place::extent)));
  return StoreOp::create(
      b, value,
      draft.getTensor(b.getBlock()->getParent()->getParentOfType<KernelOp>(),
                      tensor),
      llvm::map_to_vector(leading, std::mem_fn(&Place::index)));
}

bool gradient::canLend(StoreOp store) {
  auto work = dyn_cast<ForallOp>(store->getParentOp());
  // Other loops have a shape of their own, which is no larger.
  if (!work || store.getAdds() || store.getView().getDefiningOp() ||
      llvm::none_of(work.getDomains(), followsParallelItem))
    return false;
  auto getPlaces = [](StoreOp each) {
    return llvm::zip(each.getIndices(), each.getView().getType().getExtents());
  };
  for (auto [index, extent] : getPlaces(store)) {
    if (!followsParallelItem(index))
      continue;
    bool isAtHand = isa<RangeType>(index.getType())
                        ? !!getDomain(index)
                        : llvm::all_of(getSources(index), [](Value source) {
                            return !isTile(source.getType()) &&
                                   !source.getDefiningOp<ForOp>();
                          });
    // What is not kept because it lies outside the view must not be needed.
    auto hasSamePlace = [&, own = std::tuple(index, extent)](StoreOp other) {
      return !isReal(other.getValue()) ||
             llvm::is_contained(getPlaces(other), own);
    };
    if (!isAtHand || !llvm::all_of(listOps<StoreOp>(work), hasSamePlace))
      return false;
  }
  return findRepeatingItems(store).empty();
}

/// A store that can lend its shape, or the load of its gradient.
static std::pair<Value, Values> findLender(ForallOp work) {
  for (Operation &op : *work.getBody()) {
    if (auto load = dyn_cast<LoadOp>(op); load && load.getLender())
      return {load.getView(), join(load.getIndices())};
    if (auto store = dyn_cast<StoreOp>(op); store && canLend(store))
      return {store.getView(), join(store.getIndices())};
  }
  return {};
}

StoreOp gradient::stash(Draft &draft, TileBuilder &b, Value value,
                        const Twine &name, bool mayPin) {
  Operation *here = b.getBlock()->getTerminator();
  auto work = here->getParentOfType<ForallOp>();
  if (!work || isa<SoftmaxType>(value.getType()))
    return {};
  Values sequences;
  for (Value item : getLoopIndices(here, /*parallel=*/false))
    if (isNumbered(b, value, item, mayPin))
      sequences.append(getSequenceItems(item));
  auto addAll = [&](Addresser &addresser, bool parallel) {
    return llvm::all_of(getLoopIndices(here, parallel), [&](Value item) {
      return llvm::is_contained(sequences, item) ||
             addresser.addItem(item, mayPin);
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
