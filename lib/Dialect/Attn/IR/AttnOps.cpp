//===- AttnOps.cpp - Syntax, verifiers and folders of attn ops ------------===//

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include "attn/Dialect/Attn/IR/Schedule.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/SetVector.h"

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

bool attn::isWhole(RangeOp range) {
  std::optional<int64_t> first = getConstantIntValue(range.getFirst());
  std::optional<int64_t> stop = getConstantIntValue(range.getStop());
  return first && stop && !range.getStart() &&
         *first + range.getSize() <= *stop;
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

ParseResult KernelOp::parse(OpAsmParser &parser, OperationState &state) {
  Builder &builder = parser.getBuilder();
  StringAttr name;
  SmallVector<OpAsmParser::Argument> arguments;
  auto parseList = [&] {
    return parser.parseArgumentList(arguments, AsmParser::Delimiter::Paren,
                                    /*allowType=*/true);
  };
  if (parser.parseSymbolName(name, getSymNameAttrName(state.name),
                             state.attributes) ||
      parseList())
    return failure();
  state.addAttribute(
      getInputCountAttrName(state.name),
      builder.getI32IntegerAttr(static_cast<int32_t>(arguments.size())));
  Region *region = state.addRegion();
  if (parser.parseArrow() || parseList() ||
      parser.parseOptionalAttrDictWithKeyword(state.attributes) ||
      parser.parseRegion(*region, arguments))
    return failure();
  auto names =
      llvm::map_to_vector(arguments, [](const OpAsmParser::Argument &argument) {
        return argument.ssaName.name.drop_front();
      });
  if (!state.attributes.get(getNamesAttrName(state.name)))
    state.addAttribute(getNamesAttrName(state.name),
                       builder.getStrArrayAttr(names));
  ensureTerminator(*region, builder, state.location);
  return success();
}

void KernelOp::print(OpAsmPrinter &printer) {
  auto printList = [&](Block::BlockArgListType arguments) {
    printer << '(';
    llvm::interleaveComma(arguments, printer, [&](BlockArgument argument) {
      printer << argument << ": " << argument.getType();
    });
    printer << ')';
  };
  printer << ' ';
  printer.printSymbolName(getSymName());
  printList(getBody()->getArguments().take_front(getInputCount()));
  printer << " -> ";
  printList(getBody()->getArguments().drop_front(getInputCount()));
  printer.printOptionalAttrDictWithKeyword(
      (*this)->getAttrs(),
      {getSymNameAttrName(), getNamesAttrName(), getInputCountAttrName()});
  printer << ' ';
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false,
                      /*printBlockTerminators=*/false);
}

void KernelOp::getAsmBlockArgumentNames(Region &region,
                                        OpAsmSetValueNameFn setName) {
  for (auto [argument, name] : llvm::zip(
           region.getArguments(), getNames().getAsValueRange<StringAttr>()))
    setName(argument, name);
}

StringRef KernelOp::getArgumentName(Value argument) {
  return cast<StringAttr>(
      getNames()[cast<BlockArgument>(argument).getArgNumber()]);
}

bool KernelOp::isOutput(Value argument) {
  return cast<BlockArgument>(argument).getArgNumber() >= getInputCount();
}

SmallVector<StringRef> KernelOp::getSizeNames() {
  llvm::SetVector<StringRef> names;
  for (Type type : getBody()->getArgumentTypes())
    if (auto view = dyn_cast<ViewType>(type))
      for (Attribute extent : view.getExtents())
        if (auto name = dyn_cast<StringAttr>(extent))
          names.insert(name);
  return SmallVector<StringRef>(names.getArrayRef());
}

/// Checks what the rest of the compiler assumes about the values in a kernel.
static LogicalResult verifyValue(KernelOp kernel, Value value) {
  Type type = value.getType();
  if (isa<RangeType>(type) && !value.getDefiningOp<RangeOp>())
    return emitError(value.getLoc(),
                     "a range cannot be carried or selected; carry its bounds");
  if (isa<ViewType>(type) &&
      (value.getDefiningOp() || value.getParentBlock() != kernel.getBody()))
    return emitError(value.getLoc(), "a view cannot be carried or selected");
  if (auto tile = dyn_cast<ShapedType>(type)) {
    auto fits = [](int64_t side) { return side >= 1 && side <= kMaxTileSide; };
    if (!isTile(type) || tile.getRank() != 2 ||
        !llvm::all_of(tile.getShape(), fits))
      return emitError(value.getLoc(), "a tile has two sides of 1 to ")
             << kMaxTileSide << ", unlike " << type;
  }
  Type element = getElementTypeOrSelf(type);
  if (element.isIntOrIndexOrFloat() &&
      !isa<Float16Type, BFloat16Type, Float32Type>(element) &&
      !isEightBit(element) && !element.isSignlessInteger(1) &&
      !element.isSignlessInteger(32) && !element.isSignlessInteger(64))
    return emitError(value.getLoc(), "values are i1, i32, i64, f8E4M3FN, "
                                     "f8E5M2, f16, bf16 or f32, not ")
           << element;
  return success();
}

LogicalResult KernelOp::verify() {
  if (llvm::Error error = Schedule().apply(getSchedule().value_or("")))
    return emitOpError("has an invalid schedule: ")
           << toString(std::move(error));
  if (getNames().size() != getBody()->getNumArguments() ||
      getInputCount() > getNames().size())
    return emitOpError("needs one name for each argument");
  for (BlockArgument argument : getBody()->getArguments()) {
    Type type = argument.getType();
    if (!isa<ViewType>(type) &&
        (isOutput(argument) || !(type.isF32() || type.isSignlessInteger())))
      return emitOpError("argument '")
             << getArgumentName(argument) << "' must be a view"
             << (isOutput(argument) ? "" : ", an integer or an f32");
  }
  WalkResult result = walk([&](Block *block) {
    SmallVector<Value> values(block->getArguments());
    for (Operation &op : *block)
      llvm::append_range(values, op.getResults());
    return WalkResult(success(llvm::all_of(
        values, [&](Value v) { return succeeded(verifyValue(*this, v)); })));
  });
  return failure(result.wasInterrupted());
}

void YieldOp::build(OpBuilder &, OperationState &) {}

LogicalResult SizeOp::verify() {
  auto kernel = (*this)->getParentOfType<KernelOp>();
  if (!kernel || !llvm::is_contained(kernel.getSizeNames(), getSizeName()))
    return emitOpError("names '")
           << getSizeName() << "', which no view of the kernel has";
  return success();
}

LogicalResult DefineOp::verify() {
  KernelOp kernel = getParentOp();
  if (llvm::is_contained(kernel.getSizeNames(), getTarget()) &&
      getValue().getType().isInteger(64))
    return success();
  for (BlockArgument argument : kernel.getBody()->getArguments())
    if (kernel.getArgumentName(argument) == getTarget() &&
        argument.getType().isIntOrFloat() &&
        argument.getType().isF32() == getValue().getType().isF32())
      return success();
  return emitOpError("finds no size or scalar '")
         << getTarget() << "' of type " << getValue().getType();
}

ParseResult ParallelOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::Argument> indices;
  SmallVector<OpAsmParser::UnresolvedOperand> counts;
  Type i32 = parser.getBuilder().getI32Type();
  if (parser.parseArgumentList(indices) || parser.parseKeyword("in") ||
      parser.parseOperandList(counts) ||
      parser.resolveOperands(counts, i32, state.operands))
    return failure();
  for (OpAsmParser::Argument &index : indices)
    index.type = i32;
  Region *region = state.addRegion();
  if (parser.parseRegion(*region, indices) ||
      parser.parseOptionalAttrDict(state.attributes))
    return failure();
  ensureTerminator(*region, parser.getBuilder(), state.location);
  return success();
}

void ParallelOp::print(OpAsmPrinter &printer) {
  printer << ' ' << ValueRange(getBody()->getArguments()) << " in "
          << getCounts() << ' ';
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false,
                      /*printBlockTerminators=*/false);
  printer.printOptionalAttrDict((*this)->getAttrs());
}

LogicalResult ParallelOp::verify() {
  if (getCounts().empty() ||
      getBody()->getArgumentTypes() != getCounts().getTypes())
    return emitOpError("needs one index for each count, and at least one");
  return success();
}

//===----------------------------------------------------------------------===//
// Ranges and memory
//===----------------------------------------------------------------------===//

static LogicalResult verifyVector(Operation *op, Value range, Type vector) {
  int64_t size = cast<RangeType>(range.getType()).getSize();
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
  if (!kernel || !isa<BlockArgument>(view))
    return op->emitOpError("must use an argument of a kernel");
  if (kernel.isOutput(view) != isWrite)
    return op->emitOpError(isWrite ? "writes an input" : "reads an output");
  if (indices != type.getRank())
    return op->emitOpError("needs ")
           << type.getRank() << " indices, not " << indices;
  bool isWidened = isa<LoadOp>(op) && isEightBit(type.getElementType()) &&
                   isa<Float16Type, BFloat16Type>(element);
  if (element != type.getValueType() && !isWidened)
    return op->emitOpError("needs elements of type ") << type.getValueType();
  return success();
}

Paging::Paging(Operation *access) {
  auto size = access->getAttrOfType<IntegerAttr>("page_size");
  if (!size)
    return;
  auto kernel = access->getParentOfType<KernelOp>();
  pageSize = size.getInt();
  for (auto [argument, name] :
       llvm::zip(kernel.getBody()->getArguments(), kernel.getNames()))
    if (name == access->getAttr("page_table"))
      table = argument;
}

static LogicalResult verifyPaging(Operation *op, ValueRange indices) {
  if (!op->hasAttr("page_table") && !op->hasAttr("page_size"))
    return success();
  Paging paging(op);
  auto table = paging ? dyn_cast<ViewType>(paging.table.getType()) : ViewType();
  if (!table || table.getRank() != 2 ||
      !table.getElementType().isSignedInteger(32) || paging.pageSize < 1)
    return op->emitOpError(
        "needs a page size, and a page table of si32 with two axes");
  if (indices.size() < 3 || isa<RangeType>(indices[0].getType()))
    return op->emitOpError(
        "needs three indices or more for pages, and a scalar first");
  return success();
}

LogicalResult attn::verifyAccess(Operation *op, Value view, ValueRange indices,
                                 Type accessed, bool isWrite) {
  if (failed(verifyView(op, view, indices.size(),
                        getElementTypeOrSelf(accessed), isWrite)) ||
      failed(verifyPaging(op, indices)))
    return failure();
  SmallVector<unsigned, 2> axes = getRangeAxes(indices);
  if (axes.size() > 2 || axes.empty() == isTile(accessed))
    return op->emitOpError(
        "accesses a scalar through no range, and a tile through one or two");
  if (axes.size() == 1)
    return verifyVector(op, indices[axes[0]], accessed);
  auto size = [&](unsigned i) {
    return cast<RangeType>(indices[axes[i]].getType()).getSize();
  };
  if (axes.size() == 2 &&
      (size(0) != getRows(accessed) || size(1) != getCols(accessed)))
    return op->emitOpError("through these ranges needs a tile of ")
           << size(0) << " x " << size(1);
  return success();
}

LogicalResult LoadOp::verify() {
  return verifyAccess(*this, getView(), getIndices(), getType(), false);
}

LogicalResult StoreOp::verify() {
  return verifyAccess(*this, getView(), getIndices(), getValue().getType(),
                      true);
}

LogicalResult GatherOp::verify() {
  for (Type index : getIndices().getTypes())
    if (getMaskType(index) != getMaskType(getType()))
      return emitOpError("needs indices of the result's shape");
  return verifyView(*this, getView(), getIndices().size(),
                    getType().getElementType(), false);
}

LogicalResult BoundsOp::verify() {
  if (getAxis() >= getIndices().size())
    return emitOpError("has no such axis");
  ViewType view = getView().getType();
  if (!view.getElementType().isSignedInteger(32) &&
      !view.getElementType().isInteger(1))
    return emitOpError("reads si32 or i1");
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
  if (getType().getNumElements() == 1)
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

LogicalResult ConcatOp::verify() {
  Type left = getLeft().getType();
  Type right = getRight().getType();
  if (getRows(left) != getRows(right) || getRows(left) != getRows(getType()) ||
      getCols(left) + getCols(right) != getCols(getType()))
    return emitOpError("needs equal rows, and columns that add up");
  return success();
}

LogicalResult ReduceOp::verify() {
  if (getType() != getColumnType(getSource().getType()))
    return emitOpError("gives a column with the source's rows");
  return success();
}

LogicalResult attn::verifyProduct(Operation *op, Type lhs, Type rhs,
                                  Type result) {
  if (getElementTypeOrSelf(lhs) != getElementTypeOrSelf(rhs) &&
      !(isEightBit(lhs) && isEightBit(rhs)))
    return op->emitOpError(
        "needs operands of one element type, or both of 8 bits");
  if (getCols(lhs) != getRows(rhs) || getRows(result) != getRows(lhs) ||
      getCols(result) != getCols(rhs))
    return op->emitOpError("needs shapes M x K and K x N, and gives M x N");
  return success();
}

LogicalResult DotOp::verify() {
  return verifyProduct(*this, getLhs().getType(), getRhs().getType(),
                       getType());
}

//===----------------------------------------------------------------------===//
// Online softmax
//===----------------------------------------------------------------------===//

static LogicalResult verifyRows(Operation *op, SoftmaxType state, Type tile) {
  if (state.getRows() != getRows(tile))
    return op->emitOpError("needs a tile of the state's ")
           << state.getRows() << " rows";
  return success();
}

LogicalResult SoftmaxStepOp::verify() {
  if (getWeights().getType().getShape() != getScores().getType().getShape())
    return emitOpError("gives weights of the scores' shape");
  return verifyRows(*this, getState().getType(), getScores().getType());
}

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

LogicalResult SoftmaxNormalizeOp::verify() {
  return verifyRows(*this, getState().getType(), getType());
}

LogicalResult SoftmaxLseOp::verify() {
  if (getCols(getType()) != 1)
    return emitOpError("gives a column");
  return verifyRows(*this, getState().getType(), getType());
}
