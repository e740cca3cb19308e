//===- KeepOperands.cpp - Stores a tile in place of computing it twice ----===//
//
//   forall %cols { for %rows {          forall %cols { for %rows {
//     %x = select %m, f(dot, dot), 0      %x = ...
//     sum dot %x.T, %q } }        =>      store %x, %kept[%rows, %cols] } }
//   forall %rows { for %cols {          forall %rows { for %cols {
//     %x = ...                            %x = select %m, %kept[...], 0
//     sum dot %x, %k } }                  sum dot %x, %k } }
//
// The blocks that a mask hides are neither written nor read. The temporary has
// a place for every score, until the step cut-pieces bounds it.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

#include "attn/Dialect/Attn/Analysis/Masks.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Writing and reading a score takes about as long as so many products.
constexpr int64_t kProductsWorthKeeping = 256;
/// So many rows lie side by side, so that a block is one stretch of memory.
constexpr int64_t kKeptPanel = 128;

static bool isWholeAxis(Value item) {
  DomainOp domain = getDomain(item);
  return getConstantNumber(domain.getStart()) == 0 &&
         isKnownToHost(domain.getStop(), /*takesScalars=*/false);
}

/// Whether the loop's kernel has parallel numbers, and then one range.
static bool canCutPieces(ForOp loop) {
  Values items = getItems(loop);
  if (items.size() < 3 || loop->getParentOp()->getParentOfType<ForallOp>() ||
      !isa<ForallOp>(loop->getParentOp()) || !getAxis(items.pop_back_val()) ||
      !llvm::all_of(items, isWholeAxis))
    return false;
  Value rows = items.pop_back_val();
  DomainOp domain = getDomain(rows);
  return getAxis(rows) && llvm::none_of(items, getAxis) &&
         !domain.getDivides() && !domain.getObserved();
}

bool gradient::canShareOutPieces(Nest &nest) {
  Values items = getItems(nest.loop), bounding = getBoundItems(nest.loop);
  // Bounds that differ between those numbers alone would nest the nest's loops.
  if (items.size() < 3 || items.size() > 4 ||
      (!bounding.empty() && llvm::none_of(bounding, getAxis)))
    return false;
  Value block = items.pop_back_val(), rows = items.pop_back_val();
  DivOp group = nest.ownership.group;
  return nest.ownership.owners == join(items, block) &&
         getDomain(rows).getOpen() &&
         (!group || (group.getLhs() == items.back() &&
                     isKnownToHost(group.getRhs(), /*takesScalars=*/false)));
}

static SmallVector<DotOp> listDotsBehind(Value value, ForOp loop) {
  SmallVector<DotOp> dots;
  for (Value source :
       getSources(value, [&](Value each) { return !isDefinedIn(each, loop); }))
    if (auto dot = source.getDefiningOp<DotOp>(); dot && loop->isAncestor(dot))
      dots.push_back(dot);
  return dots;
}

/// The left operand that all the loop's own products share, if it is dearer to
/// compute than to keep.
static Value findOperand(ForOp loop) {
  ValueSet operands;
  for (Value sum : listProducts(loop)) {
    auto dot = getAddend(sum).getDefiningOp<DotOp>();
    if (!listDotsBehind(dot.getRhs(), loop).empty())
      return {};
    operands.insert(dot.getLhs());
  }
  Type type = operands[0].getType();
  int64_t products = 0;
  for (DotOp dot : listDotsBehind(operands[0], loop))
    products += getCols(dot.getLhs().getType());
  bool isScores = getSide(type, 0).axis == getAxis(getItems(loop).end()[-2]) &&
                  getSide(type, 1).axis == getAxis(loop.getItems()[0]);
  return operands.size() == 1 && isScores &&
                 Value(operands[0]).getParentBlock() == loop.getBody() &&
                 getElementTypeOrSelf(type).getIntOrFloatBitWidth() == 16 &&
                 products >= kProductsWorthKeeping
             ? operands[0]
             : Value();
}

/// False wherever a mask that needs no dot makes `tile` zero. Null if there is
/// no such mask.
static Value findVisible(TileBuilder &b, Value tile, ForOp loop) {
  Value visible;
  ValueSet seen;
  for (Value source : getSourcesIn(loop.getBody(), tile)) {
    auto select = source.getDefiningOp<arith::SelectOp>();
    if (!select || !isMasking(select) || !seen.insert(select.getCondition()) ||
        !listDotsBehind(select.getCondition(), loop).empty())
      continue;
    Value mask = select.getCondition();
    bool hides = hidesWhereTrue(select);
    if (isZeroWhere(loop, mask, hides, tile))
      visible = b.meet(visible, hides ? b.negate(mask) : mask);
  }
  return visible ? b.spread(visible, tile.getType()) : visible;
}

StoreOp gradient::keepOperand(Draft &draft, ForOp loop, bool isTransposed) {
  Value tile = draft.options.workspaceBytes > 0 && canCutPieces(loop)
                   ? findOperand(loop)
                   : Value();
  if (!tile)
    return {};
  Values items = getItems(loop);
  Value block = items.pop_back_val(), rows = items.pop_back_val();
  auto kernel = loop->getParentOfType<KernelOp>();
  TileBuilder b(tile.getLoc(), getWork(kernel));
  Value low = emitBound(b, getDomain(block).getStart(), /*isUpper=*/false),
        high = emitBound(b, getDomain(block).getStop(), /*isUpper=*/true);
  if (!low || !high || getConstantNumber(low).value_or(-1) < 0)
    return {};
  SmallVector<Attribute> extents;
  for (Value item : items)
    extents.push_back(draft.getExtent(getDomain(item).getStop()));
  auto countPanels = [&](Value stop) {
    return b.udiv(b.add(b.max(stop, 0), kKeptPanel - 1), kKeptPanel);
  };
  Value allRows = getDomain(rows).getStop();
  if (isTransposed)
    extents.append({draft.getExtent(countPanels(allRows)),
                    draft.getExtent(high), b.getI64IntegerAttr(kKeptPanel)});
  else
    extents.append({b.getI64IntegerAttr(1), draft.getExtent(allRows),
                    draft.getExtent(b.mul(countPanels(high), kKeptPanel))});
  Value view = draft.getTensor(
      kernel,
      draft.addTensor("attn_kept", getElementTypeOrSelf(tile), extents));

  b.setInsertionPointAfterValue(tile);
  Values place = join(items, b.i64(0), rows, block);
  if (isTransposed) {
    getDomain(rows).setDivides(kKeptPanel);
    Value panel =
        b.emit<DivOp>(EndsOp::create(b, rows).getStart(), b.i64(kKeptPanel));
    place =
        join(items, panel, block,
             ShiftOp::create(b, rows, b.mul(panel, -kKeptPanel)).getResult());
  }
  auto turn = [&](Value value) {
    return isTransposed ? b.transposed(value) : value;
  };
  Value visible = findVisible(b, tile, loop);
  auto hide = [&](Value value, double fill) {
    return visible ? b.select(visible, value, b.splat(value.getType(), fill))
                   : value;
  };
  auto store = StoreOp::create(b, turn(hide(tile, NAN)), view, place);
  store.setSparse(true);
  Value loaded = hide(turn(reload(b, store)), 0);
  Value chosen = b.select(b.gt(b.getExtent(extents[0]), 0), loaded, tile);
  for (Value sum : listProducts(loop))
    getAddend(sum).getDefiningOp()->setOperand(0, chosen);
  return store;
}
