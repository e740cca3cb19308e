//===- Addressing.cpp - From indices to addresses in global memory --------===//

#include "Addressing.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"

using namespace mlir;
using namespace mlir::hopper;

using Predicate = arith::CmpIPredicate;

Fragment hopper::getExists(Emitter &b, attn::RangeOp range,
                           const Fragment &positions) {
  Fragment exists =
      b.compareIndices(Predicate::slt, positions, b.get(range.getStop()));
  return range.getStart()
             ? b.intersect(exists, b.compareIndices(Predicate::sge, positions,
                                                    b.get(range.getStart())))
             : exists;
}

/// Where a tile starts, axis by axis, in 64 bits.
Values hopper::getCoordinates(Emitter &b, ValueRange indices) {
  return llvm::map_to_vector<6>(indices, [&](Value index) {
    auto range = index.getDefiningOp<attn::RangeOp>();
    return b.getScalar(range ? range.getFirst() : index);
  });
}

Value hopper::isAlignedTo(Emitter &b, Value view, int64_t bytes) {
  const View &tensor = b.abi.getView(view);
  Value bits = tensor.address;
  for (auto [stride, extent] :
       llvm::zip(ArrayRef(tensor.strides).drop_back(), tensor.extents))
    bits = b.ori(bits, b.select(b.gt(extent, 1), stride, 0));
  return b.eq(b.andi(b.narrow(bits), bytes - 1), 0);
}

Access hopper::locate(Emitter &b, Value view, ArrayRef<Fragment> indices) {
  const View &tensor = b.abi.getView(view);
  Access access{Fragment::ofScalar(tensor.address),
                Fragment::ofScalar(b.i1(true))};
  for (auto [index, stride, extent] :
       llvm::zip(indices, tensor.strides, tensor.extents)) {
    access.addresses = b.addIndices(
        access.addresses, b.multiplyIndices(index, Fragment::ofScalar(stride)));
    if (index.form == Fragment::Affine)
      access.isValid = b.intersect(
          access.isValid, b.compareIndices(Predicate::sge, index,
                                           Fragment::ofScalar(b.i64(0))));
    Predicate inside =
        index.form == Fragment::Affine ? Predicate::slt : Predicate::ult;
    access.isValid = b.intersect(
        access.isValid,
        b.compareIndices(inside, index, Fragment::ofScalar(extent)));
  }
  return access;
}

/// Replaces a row of the table by the page of `position`, or by -1 if there is
/// none, and the position by its row in that page.
void hopper::followPageTable(Emitter &b, attn::PagedOp paging, Fragment &page,
                             Fragment &position) {
  auto divide = [&](bool isRemainder) {
    return b.map(b.getI64Type(), position, [&](ValueRange v) {
      return b.divideDown(isRemainder, v[0],
                          b.i64(static_cast<int64_t>(paging.getPageSize())));
    });
  };
  Access entry = locate(b, paging.getTable(), {page, divide(false)});
  page = b.map(b.getI64Type(),
               {entry.isValid,
                loadElements(b, paging.getTable(), entry, b.getI64Type())},
               [&](ValueRange v) { return b.select(v[0], v[1], -1); });
  position = divide(true);
}

Access hopper::locate(Emitter &b, Value view, ValueRange indices, Type type,
                      bool isTransposed) {
  SmallVector<unsigned, 2> axes = attn::getRangeAxes(indices);
  SmallVector<Fragment, 4> positions;
  Fragment exists = Fragment::ofScalar(b.i1(true));
  for (auto [axis, index] : llvm::enumerate(indices)) {
    auto range = index.getDefiningOp<attn::RangeOp>();
    bool alongCols =
        axes.size() == 2 ? axis == axes[!isTransposed] : getCols(type) > 1;
    positions.push_back(
        range ? b.iota(b.getScalar(range.getFirst()), type, alongCols)
              : b.get(index));
    if (range)
      exists = b.intersect(exists, getExists(b, range, positions.back()));
  }
  if (auto paging = view.getDefiningOp<attn::PagedOp>())
    followPageTable(b, paging, positions.front(), positions.end()[-2]);
  Access access = locate(b, view, positions);
  access.isValid = b.intersect(access.isValid, exists);
  return access;
}

Fragment hopper::loadElements(Emitter &b, Value view, const Access &access,
                              Type result) {
  auto type = cast<attn::ViewType>(view.getType());
  Type stored = type.getElementType(), element = getElementTypeOrSelf(result);
  return b.map(element, {access.addresses, access.isValid}, [&](ValueRange v) {
    Value bits = b.loadGlobal(v[0], type.getElementBytes(), v[1],
                              !b.kernel.isOutput(view));
    if (isa<FloatType>(stored) || stored.isInteger(1))
      return b.fromBits(stored, bits);
    if (stored.isInteger(8))
      bits = b.truncate(bits, 1);
    return convertScalarToDtype(
        b, b.getLoc(), bits, isa<FloatType>(element) ? b.getF32Type() : element,
        /*isUnsignedCast=*/!stored.isSignedInteger());
  });
}

Value hopper::isOwned(Emitter &b, Type type, int64_t row, int64_t col) {
  Value owned = b.isFirstHolder();
  if (getRows(type) % b.holding.slabRows != 0)
    owned = b.andi(owned, b.lt(b.getRow(row), getRows(type)));
  return b.andi(owned, b.isColBelow(col, getCols(type)));
}
