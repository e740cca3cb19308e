//===- GlobalMemory.cpp - Positions, and accesses by the threads ----------===//

#include "KernelLowering.h"

using namespace mlir;
using namespace mlir::hopper;
using attn::getCols;
using attn::getRows;
using Predicate = arith::CmpIPredicate;

void KernelLowering::lower(attn::IotaOp op) {
  auto range = op.getRange().getDefiningOp<attn::RangeOp>();
  set(op, b.iota(getScalar(range.getFirst()), op.getType(),
                 getCols(op.getType()) > 1));
}

Fragment KernelLowering::getExists(attn::RangeOp range,
                                   const Fragment &positions) {
  Fragment exists =
      b.compareIndices(Predicate::slt, positions, get(range.getStop()));
  return range.getStart()
             ? b.intersect(exists, b.compareIndices(Predicate::sge, positions,
                                                    get(range.getStart())))
             : exists;
}

void KernelLowering::lower(attn::ExistsOp op) {
  auto range = op.getRange().getDefiningOp<attn::RangeOp>();
  set(op, getExists(range, b.iota(getScalar(range.getFirst()), op.getType(),
                                  getCols(op.getType()) > 1)));
}

KernelLowering::Access KernelLowering::locate(Value view,
                                              ArrayRef<Fragment> indices) {
  const View &tensor = views[view];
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
void KernelLowering::followPageTable(const attn::Paging &paging, Fragment &page,
                                     Fragment &position) {
  auto divide = [&](bool isRemainder) {
    return b.map(b.getI64Type(), position, [&](ValueRange v) {
      return lowerDivision(isRemainder, v[0], b.i64(paging.pageSize));
    });
  };
  Access entry = locate(paging.table, {page, divide(false)});
  page =
      b.map(b.getI64Type(),
            {entry.isValid, loadElements(paging.table, entry, b.getI64Type())},
            [&](ValueRange v) { return b.select(v[0], v[1], -1); });
  position = divide(true);
}

KernelLowering::Access KernelLowering::locate(Operation *op, Value view,
                                              ValueRange indices, Type type) {
  SmallVector<unsigned, 2> axes = attn::getRangeAxes(indices);
  SmallVector<Fragment, 4> positions;
  Fragment exists = Fragment::ofScalar(b.i1(true));
  for (auto [axis, index] : llvm::enumerate(indices)) {
    auto range = index.getDefiningOp<attn::RangeOp>();
    bool alongCols = axes.size() == 2 ? axis == axes[1] : getCols(type) > 1;
    positions.push_back(
        range ? b.iota(getScalar(range.getFirst()), type, alongCols)
              : get(index));
    if (range)
      exists = b.intersect(exists, getExists(range, positions.back()));
  }
  if (attn::Paging paging{op})
    followPageTable(paging, positions.front(), positions.end()[-2]);
  Access access = locate(view, positions);
  access.isValid = b.intersect(access.isValid, exists);
  return access;
}

Fragment KernelLowering::loadElements(Value view, const Access &access,
                                      Type result) {
  auto type = cast<attn::ViewType>(view.getType());
  Type stored = type.getElementType();
  return b.map(getElementTypeOrSelf(result), {access.addresses, access.isValid},
               [&](ValueRange v) {
                 Value bits = b.loadGlobal(v[0], type.getElementBytes(), v[1]);
                 if (isa<FloatType>(stored))
                   return stored.isF32() ? b.bitcast(stored, bits)
                                         : b.unpack(stored, bits, 0);
                 if (stored.isSignedInteger(32))
                   return b.emit<arith::ExtSIOp>(b.getI64Type(), bits);
                 return stored.isInteger(1) ? b.ne(bits, 0) : bits;
               });
}

void KernelLowering::lower(attn::LoadOp op) {
  set(op, loadElements(op.getView(),
                       locate(op, op.getView(), op.getIndices(), op.getType()),
                       op.getType()));
}

void KernelLowering::lower(attn::GatherOp op) {
  auto indices = llvm::map_to_vector<4>(
      op.getIndices(), [&](Value index) { return get(index); });
  set(op,
      loadElements(op.getView(), locate(op.getView(), indices), op.getType()));
}

void KernelLowering::lower(attn::StoreOp op) {
  Type type = op.getValue().getType();
  Fragment value = get(op.getValue());
  Access access = locate(op, op.getView(), op.getIndices(), type);
  unsigned bytes = op.getView().getType().getElementBytes();
  for (int64_t row = 0; row < b.getRowSlots(type); ++row)
    for (int64_t col = 0; col < b.getColSlots(type); ++col) {
      // These leave out the padding, and all but one of the threads that share
      // a lone row or column.
      Value isOwned = getRows(type) % b.slabRows == 0
                          ? b.i1(true)
                          : b.lt(b.getRow(row), getRows(type));
      if (col / 2 >= getCols(type) / 8)
        isOwned = b.both(isOwned, b.lt(b.getCol(col), getCols(type)));
      Value bits =
          value.isPacked() ? b.bitsAt(value, row, col) : b.at(value, row, col);
      if (value.element.isF32())
        bits = b.bitcast(b.getI32Type(), bits);
      else if (value.element.isInteger(1))
        bits = b.emit<arith::ExtUIOp>(b.getI32Type(), bits);
      else if (value.element.isInteger(64) && bytes == 4)
        bits = b.narrow(bits);
      b.storeGlobal(bits, b.at(access.addresses, row, col), bytes,
                    b.both(isOwned, b.at(access.isValid, row, col)));
    }
}
