//===- AttnOps.cpp - Syntax, verifiers and folders of attn ops ------------===//

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include "attn/Dialect/Attn/IR/Flow.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::attn;

#define GET_OP_CLASSES
#include "attn/Dialect/Attn/IR/AttnOps.cpp.inc"

SmallVector<unsigned, 2> attn::getRangeAxes(ValueRange indices) {
  SmallVector<unsigned, 2> axes;
  for (auto [axis, index] : llvm::enumerate(indices))
    if (isa<RangeType>(index.getType()))
      axes.push_back(axis);
  return axes;
}

float attn::getIdentity(Combiner combiner) {
  switch (combiner) {
  case Combiner::Sum:
    return 0;
  case Combiner::Product:
    return 1;
  case Combiner::Max:
    return -INFINITY;
  case Combiner::Min:
    return INFINITY;
  }
  llvm_unreachable("unknown combiner");
}

std::optional<double> attn::getConstantNumber(Value value) {
  APFloat real(0.0);
  if (matchPattern(value, m_ConstantFloat(&real)))
    return real.convertToDouble();
  APInt integer;
  if (matchPattern(value, m_ConstantInt(&integer)))
    return integer.roundToDouble(/*isSigned=*/integer.getBitWidth() > 1);
  return std::nullopt;
}

void attn::retype(Value value, Type type) {
  value.setType(type);
  if (auto constant = value.getDefiningOp<arith::ConstantOp>())
    if (auto elements = dyn_cast<DenseElementsAttr>(constant.getValue()))
      constant.setValueAttr(elements.isSplat()
                                ? elements.resizeSplat(cast<ShapedType>(type))
                                : elements.reshape(cast<ShapedType>(type)));
}

LogicalResult attn::verifyRegion(Region &region, TypeRange takes,
                                 TypeRange yields) {
  Block &block = region.front();
  auto yield = block.empty() ? YieldOp() : dyn_cast<YieldOp>(block.back());
  if (!yield || block.getArgumentTypes() != takes ||
      yield.getOperandTypes() != yields)
    return region.getParentOp()->emitOpError("needs a region that takes (")
           << takes << ") and yields (" << yields << ")";
  return success();
}

bool attn::isWhole(RangeOp range) {
  std::optional<int64_t> first = getConstantIntValue(range.getFirst());
  std::optional<int64_t> stop = getConstantIntValue(range.getStop());
  return first && stop && !range.getStart() &&
         *first + range.getSize() <= *stop;
}

//===----------------------------------------------------------------------===//
// Ranges and memory
//===----------------------------------------------------------------------===//

static LogicalResult verifyVector(Operation *op, Value range, Type vector) {
  int64_t size = getSide(range).size;
  if (isMatrix(vector) || getRows(vector) * getCols(vector) != size)
    return op->emitOpError("through one range gives a column or a row of ")
           << size;
  return success();
}

LogicalResult IotaOp::verify() {
  return verifyVector(*this, getRange(), getType());
}
LogicalResult ExistsOp::verify() {
  return verifyVector(*this, getRange(), getType());
}

static LogicalResult verifyView(Operation *op, Value view, size_t indices,
                                Type element, bool isWrite) {
  auto type = cast<ViewType>(view.getType());
  auto kernel = op->getParentOfType<KernelOp>();
  if (!kernel || !getStorage(view))
    return op->emitOpError("must use an argument of a kernel");
  if (kernel.isOutput(view) != isWrite && (isWrite || !kernel.isUpdated(view)))
    return op->emitOpError(isWrite ? "writes an input" : "reads an output");
  if (view.getDefiningOp() && isa<GatherOp, RecallOp, ScatterOp, BoundsOp>(op))
    return op->emitOpError("cannot use a paged view");
  if (indices != type.getRank())
    return op->emitOpError("needs ")
           << type.getRank() << " indices, not " << indices;
  bool isWidened = isa<LoadOp>(op) && isWidenable(type.getElementType()) &&
                   isa<Float16Type, BFloat16Type>(element);
  bool isRaw = !isWrite && !isa<GatherOp, RecallOp>(op) &&
               type.getElementType().isInteger() &&
               element.isInteger(type.getElementType().getIntOrFloatBitWidth());
  if (element != type.getValueType() && !isWidened && !isRaw)
    return op->emitOpError("needs elements of type ") << type.getValueType();
  return success();
}

BlockArgument attn::getStorage(Value view) {
  auto paged = view.getDefiningOp<PagedOp>();
  return dyn_cast<BlockArgument>(paged ? paged.getPages() : view);
}

LogicalResult PagedOp::verify() {
  ViewType table = getTable().getType();
  if (!isa<BlockArgument>(getPages()) || getType().getRank() < 3)
    return emitOpError(
        "needs pages that are an argument with three axes or more");
  if (!isa<BlockArgument>(getTable()) || getParentOp().isOutput(getTable()) ||
      table.getRank() != 2 || !table.getElementType().isSignedInteger(32))
    return emitOpError(
        "needs a page table that is an input of si32 with two axes");
  return success();
}

LogicalResult attn::verifyAccess(Operation *op, Value view, ValueRange indices,
                                 Type accessed, bool isWrite) {
  if (failed(verifyView(op, view, indices.size(),
                        getElementTypeOrSelf(accessed), isWrite)))
    return failure();
  if (view.getDefiningOp() && isa<RangeType>(indices[0].getType()))
    return op->emitOpError("needs a scalar as the first index of a paged view");
  SmallVector<unsigned, 2> axes = getRangeAxes(indices);
  if (gathersRows(indices)) {
    auto cols = dyn_cast<RangeType>(indices.back().getType());
    auto fits = [&](Type index) {
      return !isTile(index) || (getRows(index) == getRows(accessed) &&
                                getCols(index) == 1 && !getSide(index, 0).axis);
    };
    if (view.getDefiningOp() || axes.size() != 1 || !cols ||
        !isMatrix(accessed) || cols.getSize() != getCols(accessed) ||
        !llvm::all_of(indices.getTypes(), fits))
      return op->emitOpError(
          "gathers a closed tile from an argument, by columns with an index "
          "for each row, and a last index that is the range of its columns");
    return success();
  }
  if (axes.size() > 2 || axes.empty() == isTile(accessed))
    return op->emitOpError(
        "accesses a scalar through no range, and a tile through one or two");
  if (axes.size() == 1)
    return verifyVector(op, indices[axes[0]], accessed);
  auto size = [&](unsigned i) { return getSide(indices[axes[i]]).size; };
  if (axes.size() == 2 &&
      (size(0) != getRows(accessed) || size(1) != getCols(accessed)))
    return op->emitOpError("through these ranges needs a tile of ")
           << size(0) << " x " << size(1);
  return success();
}

LogicalResult LoadOp::verify() {
  return verifyAccess(*this, getView(), getIndices(), getType(), false);
}

static LogicalResult verifySum(Operation *op, Value view) {
  if (!cast<ViewType>(view.getType()).getElementType().isF32() ||
      !op->getParentOfType<KernelOp>().isZeroed(view))
    return op->emitOpError("can only add to an f32 output that is zeroed");
  return success();
}

LogicalResult StoreOp::verify() {
  Type type = getValue().getType();
  if (getTransposed() && (!isMatrix(type) || getAdds() || getSteps()))
    return emitOpError("transposes only a matrix, with no steps and no adding");
  if (failed(verifyAccess(*this, getView(), getIndices(),
                          getTransposed() ? getTransposedType(type) : type,
                          true)))
    return failure();
  if (getSteps() && (getSteps()->size() != 2 || getStep(0) < 1 ||
                     getStep(1) < 1 || getAdds()))
    return emitOpError("takes two positive steps, unless it adds");
  return getAdds() ? verifySum(*this, getView()) : success();
}

LogicalResult QueueOp::verify() {
  if (failed(verifyView(*this, getView(), getIndices().size(),
                        IntegerType::get(getContext(), 32), true)))
    return failure();
  if (getView().getDefiningOp() ||
      !(*this)->getParentOfType<KernelOp>().isZeroed(getView()))
    return emitOpError("needs an output that is zeroed");
  SmallVector<unsigned, 2> axes = getRangeAxes(getIndices());
  if (axes.size() != 1 || getSide(getIndices()[axes[0]]).size < 16)
    return emitOpError("needs one range, of at least 16 positions");
  return success();
}

bool SkipOp::isKnownAhead(Value value, Operation *loop) {
  ValueSet sources = getSources(value, [&](Value source) {
    return !isDefinedIn(source, loop) || isa<BlockArgument>(source);
  });
  return llvm::all_of(sources, [&](Value source) {
    Operation *op = getOwner(source);
    return !isDefinedIn(source, loop) ||
           (op == loop
                ? getIncoming(source).empty()
                : source.getType().isIntOrFloat() && op->getNumRegions() == 0);
  });
}

LogicalResult SkipOp::verify() {
  if (!isKnownAhead(getCondition(), (*this)->getParentOp()))
    return emitOpError("needs a condition of scalars that no loop carries");
  for (Operation *op = *this; (op = op->getPrevNode());)
    if (containsOp<StoreOp, ScatterOp>(op))
      return emitOpError("must come before the writes of its loop");
  return success();
}

LogicalResult ScatterOp::verify() {
  RankedTensorType type = getValue().getType();
  for (Type index : getIndices().getTypes())
    if (getMaskType(index) != getMaskType(type))
      return emitOpError("needs indices of the value's shape");
  if (failed(verifyView(*this, getView(), getIndices().size(),
                        type.getElementType(), true)))
    return failure();
  return getReplaces() ? success() : verifySum(*this, getView());
}

template <typename Op>
static LogicalResult verifyGather(Op op) {
  for (Type index : op.getIndices().getTypes())
    if (getMaskType(index) != getMaskType(op.getType()))
      return op.emitOpError("needs indices of the result's shape");
  return verifyView(op, op.getView(), op.getIndices().size(),
                    op.getType().getElementType(), false);
}

LogicalResult GatherOp::verify() { return verifyGather(*this); }
LogicalResult RecallOp::verify() { return verifyGather(*this); }

LogicalResult SummaryOp::verify() {
  return verifyView(*this, getTable(), getIndices().size() + 2,
                    Float32Type::get(getContext()), false);
}

LogicalResult BoundsOp::verify() {
  if (getAxis() >= getIndices().size())
    return emitOpError("has no such axis");
  ViewType view = getView().getType();
  if (!canRead(view))
    return emitOpError("reads si32, si64 or i1");
  return verifyView(*this, getView(), getIndices().size(), view.getValueType(),
                    false);
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

LogicalResult BroadcastOp::verify() {
  Type from = getSource().getType();
  if ((getRows(from) != 1 && getRows(from) != getRows(getType())) ||
      (getCols(from) != 1 && getCols(from) != getCols(getType())))
    return emitOpError("can only repeat axes of size 1");
  return success();
}

/// A constant that repeats one value, in the shape of `type`.
static OpFoldResult reshapeConstant(Attribute constant, RankedTensorType type) {
  if (auto splat = dyn_cast_or_null<SplatElementsAttr>(constant))
    return splat.resizeSplat(type);
  if (isa_and_nonnull<IntegerAttr, FloatAttr>(constant))
    return DenseElementsAttr::get(type, constant);
  return {};
}

OpFoldResult BroadcastOp::fold(FoldAdaptor adaptor) {
  if (getSource().getType() == getType())
    return getSource();
  if (auto inner = getSource().getDefiningOp<BroadcastOp>()) {
    getSourceMutable().assign(inner.getSource());
    return getResult();
  }
  return reshapeConstant(adaptor.getSource(), getType());
}

OpFoldResult TransposeOp::fold(FoldAdaptor adaptor) {
  if (getType().getNumElements() == 1 && getType() == getSource().getType())
    return getSource();
  if (auto inner = getSource().getDefiningOp<TransposeOp>())
    return inner.getSource();
  return reshapeConstant(adaptor.getSource(), getType());
}

LogicalResult SliceOp::verify() {
  Type from = getSource().getType();
  if (getRows(from) != getRows(getType()) || getOffset() > kMaxTileSide ||
      static_cast<int64_t>(getOffset()) + getCols(getType()) > getCols(from))
    return emitOpError("must keep all rows and stay inside the tile");
  return success();
}

LogicalResult PermuteOp::verify() {
  Side from = getSide(getSource().getType(), 1);
  DenseSet<int64_t> taken;
  auto isValid = [&](int64_t col) {
    return col == -1 ||
           (col >= 0 && col < from.size && taken.insert(col).second);
  };
  if (from.axis || getRows(getSource().getType()) != getRows(getType()) ||
      std::ssize(getColumns()) != getCols(getType()) ||
      !llvm::all_of(getColumns(), isValid))
    return emitOpError(
        "must keep all rows, and list different columns of the tile");
  return success();
}

LogicalResult attn::verifyPick(Operation *op, Type source, Type index,
                               Type result) {
  if (getSide(source, 1).axis || getSide(source, 0) != getSide(result, 0) ||
      withElement(index, getElementTypeOrSelf(source)) != result)
    return op->emitOpError("needs columns of fixed size, and gives the "
                           "source's rows and elements in the index's shape");
  return success();
}

LogicalResult PickOp::verify() {
  return verifyPick(*this, getSource().getType(), getIndex().getType(),
                    getType());
}

LogicalResult PutOp::verify() {
  return verifyPick(*this, getType(), getIndex().getType(),
                    getSource().getType());
}

LogicalResult ConcatOp::verify() {
  Type left = getLeft().getType();
  Type right = getRight().getType();
  if (getRows(left) != getRows(right) || getRows(left) != getRows(getType()) ||
      getCols(left) + getCols(right) != getCols(getType()))
    return emitOpError("needs equal rows, and columns that add up");
  return success();
}

LogicalResult attn::verifyProduct(Operation *op, Type lhs, Type rhs,
                                  Type result) {
  if (getElementTypeOrSelf(lhs) != getElementTypeOrSelf(rhs) &&
      !(isEightBit(lhs) && isEightBit(rhs)))
    return op->emitOpError(
        "needs operands of one element type, or both of 8 bits");
  if (getSide(lhs, 1) != getSide(rhs, 0) || getRows(result) != getRows(lhs) ||
      getCols(result) != getCols(rhs))
    return op->emitOpError("needs shapes M x K and K x N, and gives M x N");
  return success();
}

LogicalResult SolveOp::verify() {
  Type matrix = getMatrix().getType();
  if (getSide(matrix, 0) != getSide(matrix, 1))
    return emitOpError("needs a square matrix");
  return verifyProduct(*this, matrix, getRhs().getType(), getType());
}

LogicalResult InvertOp::verify() {
  if (getSide(getType(), 0) != getSide(getType(), 1))
    return emitOpError("needs a square matrix");
  return success();
}

LogicalResult DotOp::verify() {
  return verifyProduct(*this, getLhs().getType(), getRhs().getType(),
                       getType());
}

//===----------------------------------------------------------------------===//
// Online softmax
//===----------------------------------------------------------------------===//

LogicalResult SoftmaxStepOp::canonicalize(SoftmaxStepOp op,
                                          PatternRewriter &rewriter) {
  if (!op.getMask() || getConstantNumber(op.getMask()) != 1)
    return failure();
  rewriter.modifyOpInPlace(op, [&] { op.getMaskMutable().clear(); });
  return success();
}

OpFoldResult SoftmaxRescaleOp::fold(FoldAdaptor) {
  return getConstantNumber(getSource()) == 0 ? getSource() : Value();
}
