//===- Copies.cpp - What TMA and the loaders can copy ---------------------===//

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

#include "attn/Dialect/Attn/IR/IntegerRanges.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::hopper;

int64_t hopper::getBoxRows(Value view, ValueRange indices) {
  auto range = getRowRange(indices);
  int64_t rows = llvm::divideCeilSigned(range.getSize(), 16) * 16;
  auto paging = view.getDefiningOp<attn::PagedOp>();
  if (!paging)
    return rows;
  rows = int64_t{1} << llvm::countr_zero(rows | paging.getPageSize());
  while (rows > 1 && !attn::isMultipleOf(range.getFirst(), rows))
    rows /= 2;
  return rows;
}

bool hopper::hasScatteredRows(Value view, ValueRange indices) {
  SmallVector<unsigned, 2> axes = attn::getRangeAxes(indices);
  return attn::gathersRows(indices) ||
         (view.getDefiningOp<attn::PagedOp>() && axes.size() == 2 &&
          indices[axes[0]].getDefiningOp<attn::RangeOp>() &&
          (axes[0] + 1 != axes[1] || getBoxRows(view, indices) < 8));
}

bool hopper::isCopiedByRows(Value view, ValueRange indices) {
  return !attn::getChip(attn::getOwner(view)).hasTma ||
         hasScatteredRows(view, indices);
}

StringRef hopper::whyNotCopy(Value tensor, ValueRange indices) {
  auto view = cast<attn::ViewType>(tensor.getType());
  SmallVector<unsigned, 2> axes = attn::getRangeAxes(indices);
  if (axes.size() != (attn::gathersRows(indices) ? 1 : 2) ||
      axes.back() + 1 != view.getRank())
    return "its columns are not the tensor's last axis";
  if (view.getRank() > 5 && !hasScatteredRows(tensor, indices))
    return "the tensor has more than five axes";
  if (view.getElementBytes() > 4)
    return "its elements have 64 bits";
  int64_t perChunk = 16 / view.getElementBytes();
  if (view.getStaticExtent(axes.back()).value_or(0) % perChunk != 0)
    return "the tensor's rows are not a multiple of 16 bytes";
  for (Type index : indices.drop_back().getTypes())
    if (auto rows = dyn_cast<attn::RangeType>(index);
        (rows ? rows.getSize() : attn::getRows(index)) > kMaxBoxSide)
      return "it has more than 256 rows";
  auto cols = indices.back().getDefiningOp<attn::RangeOp>();
  if (!cols || !attn::isMultipleOf(cols.getFirst(), perChunk))
    return "its first column is not known to be a multiple of 16 bytes";
  if (tensor.getDefiningOp<attn::PagedOp>() &&
      !indices[axes[0]].getDefiningOp<attn::RangeOp>())
    return "its range of rows is not known";
  return {};
}

StringRef hopper::whyNotTma(Value view, ValueRange indices) {
  return hasScatteredRows(view, indices)
             ? "its rows are gathered, or do not lie in pages 8 at a time"
             : whyNotCopy(view, indices);
}

bool hopper::stopsAtExtent(Value tensor, ValueRange indices, unsigned axis) {
  auto view = cast<attn::ViewType>(tensor.getType());
  auto range = indices[axis].getDefiningOp<attn::RangeOp>();
  if (!range ||
      (tensor.getDefiningOp<attn::PagedOp>() && axis + 2 == view.getRank()))
    return false;
  if (auto size = range.getStop().getDefiningOp<attn::SizeOp>())
    return size.getSizeNameAttr() == view.getExtents()[axis];
  std::optional<int64_t> stop = getConstantIntValue(range.getStop());
  std::optional<int64_t> extent = view.getStaticExtent(axis);
  return stop && extent && *stop >= *extent;
}
