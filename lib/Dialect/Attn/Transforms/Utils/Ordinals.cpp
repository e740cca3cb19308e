//===- Ordinals.cpp - A number for each iteration of a loop ---------------===//
//
// Two whole blocks of C positions that do not overlap start at least C apart,
// so start / C tells them apart, to whichever sequence they belong. Only a
// sequence's last block can be shorter, and it takes the sequence's number.
// Packed sequences therefore need about tokens / C + sequences places.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/Transforms/Ordinals.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/Transforms/Utils.h"

using namespace mlir;
using namespace mlir::attn;

Value attn::getOrdinal(ScalarBuilder &b, Value item) {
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

/// The parallel items around `op` on which `roots` depend.
static Values findParallelItems(Operation *op, ValueRange roots) {
  ValueSet sources = getSources(roots, llvm::IsaPred<BlockArgument>);
  return llvm::filter_to_vector<6>(
      getLoopIndices(op, /*parallel=*/true),
      [&](Value item) { return sources.contains(item); });
}

static void markStretch(ForOp loop) {
  Value item = loop.getItems()[0];
  DomainOp domain = getDomain(item);
  if (loop.getDomains().size() > 1 || !isa<ForallOp>(loop->getParentOp()) ||
      domain.getWithin() ||
      llvm::none_of(getSources(domain.getResult()), isResultOf<LoadOp>))
    return;
  Values sequences = findParallelItems(loop, domain.getResult());
  SetVector<Attribute> extents;
  bool isPadded = false, isPacked = false;
  for (OpOperand &use : item.getUses()) {
    Operation *access = use.getOwner();
    auto store = dyn_cast<StoreOp>(access);
    if (!isa<LoadOp>(access) && !(store && use.getOperandNumber() > 1))
      continue;
    unsigned first = store ? 2 : 1;
    Value view = access->getOperand(first - 1);
    if (view.getDefiningOp())
      return;
    extents.insert(cast<ViewType>(view.getType())
                       .getExtents()[use.getOperandNumber() - first]);
    Values others = access->getOperands().drop_front(first);
    llvm::erase(others, item);
    isPadded |= llvm::all_of(sequences, [&](Value sequence) {
      return llvm::is_contained(others, sequence);
    });
    // Sequences that overlapped would store to the same places.
    isPacked |= store && !store.getAdds() && store->getParentOp() == loop &&
                llvm::none_of(findParallelItems(loop, others),
                              [&](Value other) {
                                return llvm::is_contained(sequences, other);
                              }) &&
                findRepeatingItems(store).empty();
  }
  isPacked &=
      !isPadded && !domain.getAligned() && llvm::none_of(sequences, getAxis);
  if (extents.size() != 1 || !(isPadded || isPacked))
    return;
  // Other loops may share the domain.
  auto own = cast<DomainOp>(OpBuilder(loop).clone(*domain));
  own.setWithinAttr(extents[0]);
  own.setDisjoint(isPacked);
  loop.getDomainsMutable().assign(own);
}

void attn::markStretches(KernelOp kernel) { kernel.walk(markStretch); }

Values attn::getSequenceItems(Value item) {
  DomainOp domain = getDomain(item);
  return domain.getWithin() && domain.getDisjoint()
             ? findParallelItems(getOwner(item), domain.getResult())
             : Values();
}

/// How far the bounds of a domain can lie apart. Null if the host cannot tell.
static Value boundLength(ScalarBuilder &host, DomainOp domain) {
  Value low = emitBound(host, domain.getStart(), false, /*takesScalars=*/true),
        high = emitBound(host, domain.getStop(), true, /*takesScalars=*/true);
  if (!low || !high)
    return {};
  // A size keeps its name, by which a traced graph knows it.
  Value length = host.sub(high, low);
  return isResultOf<SizeOp>(length) ? length : host.max(length, 0);
}

bool attn::canNumber(ScalarBuilder &host, Value item) {
  return (getDomain(item).getWithin() || boundLength(host, getDomain(item))) &&
         llvm::all_of(getSequenceItems(item),
                      [&](Value other) { return canNumber(host, other); });
}

static Numbering numberItem(ScalarBuilder &b, ScalarBuilder &host, Value item) {
  DomainOp domain = getDomain(item);
  RangeType range = domain.getRangeType();
  int64_t size = range ? range.getSize() : 1;
  Values sequenceItems = getSequenceItems(item);
  if (Value length = boundLength(host, domain); length && sequenceItems.empty())
    return {getOrdinal(b, item),
            range ? host.add(host.emit<DivOp>(length, host.i64(size)),
                             domain.getAligned() ? 2 : 1)
                  : length};

  // The blocks that lie outside the axis all load zeros, and share two places.
  Attribute extent = domain.getWithinAttr();
  Value last =
      host.add(host.udiv(isa<StringAttr>(extent)
                             ? SizeOp::create(host, cast<StringAttr>(extent))
                             : host.i64(cast<IntegerAttr>(extent).getInt()),
                         size),
               3);
  Values ends = range ? join(EndsOp::create(b, item).getResults())
                      : Values{item, b.add(item, 1)};
  Numbering own{b.clamp(b.add(b.emit<DivOp>(ends[0], b.i64(size)), 2), 0, last),
                host.add(last, 1)};
  if (sequenceItems.empty() || !range)
    return own;
  Numbering sequence = numberItems(b, host, sequenceItems);
  return {b.select(b.eq(b.sub(ends[1], ends[0]), size), own.number,
                   b.add(own.count, sequence.number)),
          host.add(own.count, sequence.count)};
}

Numbering attn::numberItems(ScalarBuilder &b, ScalarBuilder &host,
                            ValueRange items) {
  Values covered;
  for (Value item : items)
    covered.append(getSequenceItems(item));
  Numbering all{b.i64(0), host.i64(1)};
  for (Value item : items)
    if (!llvm::is_contained(covered, item)) {
      Numbering own = numberItem(b, host, item);
      all = {b.add(b.mul(all.number, own.count), own.number),
             host.mul(all.count, own.count)};
    }
  return all;
}
