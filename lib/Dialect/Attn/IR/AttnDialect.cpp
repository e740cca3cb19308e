//===- AttnDialect.cpp - The attn dialect and its types -------------------===//

#include "attn/Dialect/Attn/IR/AttnDialect.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::attn;

static ParseResult parseAxis(AsmParser &parser, StringAttr &axis) {
  std::string name;
  if (parser.parseKeywordOrString(&name))
    return failure();
  axis = name == "_" ? StringAttr() : parser.getBuilder().getStringAttr(name);
  return success();
}

static void printAxis(AsmPrinter &printer, StringAttr axis) {
  printer.printKeywordOrString(axis ? axis.getValue() : "_");
}

static ParseResult parseExtents(AsmParser &parser,
                                SmallVectorImpl<Attribute> &extents) {
  return parser.parseCommaSeparatedList([&]() -> ParseResult {
    int64_t number = 0;
    if (OptionalParseResult parsed = parser.parseOptionalInteger(number);
        parsed.has_value()) {
      extents.push_back(parser.getBuilder().getI64IntegerAttr(number));
      return *parsed;
    }
    std::string name;
    if (parser.parseKeywordOrString(&name))
      return failure();
    extents.push_back(parser.getBuilder().getStringAttr(name));
    return success();
  });
}

static void printExtents(AsmPrinter &printer, ArrayRef<Attribute> extents) {
  llvm::interleaveComma(extents, printer, [&](Attribute extent) {
    if (auto name = dyn_cast<StringAttr>(extent))
      printer.printKeywordOrString(name);
    else
      printer << cast<IntegerAttr>(extent).getInt();
  });
}

#define GET_ATTRDEF_CLASSES
#include "attn/Dialect/Attn/IR/AttnAttrs.cpp.inc"
#include "attn/Dialect/Attn/IR/AttnDialect.cpp.inc"
#include "attn/Dialect/Attn/IR/AttnEnums.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "attn/Dialect/Attn/IR/AttnTypes.cpp.inc"

void AttnDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "attn/Dialect/Attn/IR/AttnAttrs.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "attn/Dialect/Attn/IR/AttnTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "attn/Dialect/Attn/IR/AttnOps.cpp.inc"
      >();
}

Operation *AttnDialect::materializeConstant(OpBuilder &builder, Attribute value,
                                            Type type, Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

Side attn::getSide(Type type, unsigned side) {
  auto tile = dyn_cast<RankedTensorType>(type);
  if (!tile || tile.getRank() != 2)
    return {};
  auto axes = dyn_cast_or_null<AxesAttr>(tile.getEncoding());
  return {tile.getDimSize(side), !axes       ? StringAttr()
                                 : side == 0 ? axes.getRows()
                                             : axes.getCols()};
}

Side attn::getSide(Value range) {
  auto type = cast<RangeType>(range.getType());
  return {type.getSize(), type.getAxis()};
}

int64_t attn::getRows(Type type) { return getSide(type, 0).size; }
int64_t attn::getCols(Type type) { return getSide(type, 1).size; }

RankedTensorType attn::makeTileType(Side rows, Side cols, Type element) {
  return RankedTensorType::get(
      {rows.size, cols.size}, element,
      rows.axis || cols.axis
          ? AxesAttr::get(element.getContext(), rows.axis, cols.axis)
          : Attribute());
}

StringRef attn::getFloatName(Type element) {
  return isa<Float8E4M3FNType>(element) ? "e4m3"
         : isa<Float8E5M2Type>(element) ? "e5m2"
         : element.isF16()              ? "f16"
         : element.isBF16()             ? "bf16"
                                        : "f32";
}

Type attn::withElement(Type type, Type element) {
  auto tile = dyn_cast<RankedTensorType>(type);
  return tile ? tile.clone(element) : element;
}

Type attn::getShapeOf(Type type) {
  return isa<SoftmaxType>(type) ? cast<SoftmaxType>(type).getColumn() : type;
}

Type attn::getTransposedType(Type tile) {
  return makeTileType(getSide(tile, 1), getSide(tile, 0),
                      getElementTypeOrSelf(tile));
}

Type attn::getColumnType(Type tile) {
  auto tensor = dyn_cast<RankedTensorType>(tile);
  if (tensor && isa_and_nonnull<HeldAttr>(tensor.getEncoding()))
    return RankedTensorType::get(
        {getRows(tile), 1}, tensor.getElementType(),
        HeldAttr::get(tile.getContext(), HeldKind::Whole));
  return makeTileType(getSide(tile, 0), {}, getElementTypeOrSelf(tile));
}

Type attn::getMaskType(Type tile) {
  return withElement(tile, IntegerType::get(tile.getContext(), 1));
}

Holding::Holding(Type type, int64_t consumers) {
  auto tile = dyn_cast<RankedTensorType>(getShapeOf(type));
  auto held = tile ? dyn_cast_or_null<HeldAttr>(tile.getEncoding()) : nullptr;
  hasAllRows = static_cast<bool>(held);
  isByColumns = held && held.getKind() == HeldKind::ByColumns;
  slabRows = kConsumerRows * (held ? 1 : consumers);
  int64_t rows = getRows(getShapeOf(type));
  cols = llvm::divideCeilSigned(getCols(type), isByColumns ? consumers : 1);
  ownRows = rows == 1 ? 1 : 2 * llvm::divideCeilSigned(rows, slabRows);
  ownCols = cols == 1 ? 1 : 2 * llvm::divideCeilSigned(cols, 8);
}

int64_t attn::countRegisters(Type tile, int64_t consumers) {
  Holding holding(tile, consumers);
  unsigned bits = getElementTypeOrSelf(tile).getIntOrFloatBitWidth();
  return llvm::divideCeilSigned(
      holding.ownRows * holding.ownCols * std::min(bits, 32U), 32);
}

int64_t attn::countBytes(Type tile) {
  return getRows(tile) * getCols(tile) *
         getElementTypeOrSelf(tile).getIntOrFloatBitWidth() / 8;
}

LogicalResult RangeType::verify(function_ref<InFlightDiagnostic()> emitError,
                                int64_t size, StringAttr) {
  if (size < 1 || size > kMaxTileSide)
    return emitError() << "a range covers 1 to " << kMaxTileSide
                       << " positions";
  return success();
}

SoftmaxType SoftmaxType::getFor(Type tile) {
  auto column = cast<RankedTensorType>(getColumnType(tile));
  return get(tile.getContext(), attn::getRows(column), column.getEncoding());
}

RankedTensorType SoftmaxType::getColumn() const {
  return RankedTensorType::get({getRows(), 1}, Float32Type::get(getContext()),
                               getEncoding());
}

LogicalResult ViewType::verify(function_ref<InFlightDiagnostic()> emitError,
                               Type, ArrayRef<Attribute> extents) {
  if (extents.empty() || extents.size() > kMaxViewRank)
    return emitError() << "a view has 1 to " << kMaxViewRank << " axes";
  for (Attribute extent : extents)
    if (auto number = dyn_cast<IntegerAttr>(extent);
        number && !llvm::isUInt<31>(number.getInt()))
      return emitError() << "an extent lies between 0 and 2^31 - 1";
  return success();
}

Type ViewType::getValueType() const {
  if (getElementType().isSignedInteger() || getElementType().isInteger(8))
    return IntegerType::get(getContext(), 64);
  if (getElementType().isUnsignedInteger())
    return IntegerType::get(getContext(), 32);
  return getElementType();
}

unsigned ViewType::getElementBytes() const {
  return llvm::divideCeil(getElementType().getIntOrFloatBitWidth(), 8);
}

std::optional<int64_t> ViewType::getStaticExtent(unsigned axis) const {
  if (auto number = dyn_cast<IntegerAttr>(getExtents()[axis]))
    return number.getInt();
  return std::nullopt;
}

LogicalResult AttnDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  auto name = dyn_cast<StringAttr>(attribute.getValue());
  if (attribute.getName() == kChipAttribute &&
      !(name && attnrt::findChip(name.strref())))
    return op->emitError("there is no chip ")
           << attribute.getValue() << "; the chips are "
           << llvm::map_range(attnrt::kChips, std::mem_fn(&attnrt::Chip::name));
  return success();
}

const attnrt::Chip &attn::getChip(Operation *op) {
  for (; op; op = op->getParentOp())
    if (auto name = op->getAttrOfType<StringAttr>(kChipAttribute))
      return *attnrt::findChip(name.strref());
  return attnrt::kChips[0];
}

void attn::setChip(ModuleOp module, const attnrt::Chip &chip) {
  if (&chip != &getChip(module))
    module->setAttr(kChipAttribute,
                    StringAttr::get(module.getContext(), chip.name));
}

attnrt::Target attn::getAssemblyTarget(ModuleOp module) {
  auto own = module->getAttrOfType<IntegerAttr>(kTargetAttribute);
  return {own ? static_cast<int>(own.getInt()) : getChip(module).capability};
}
