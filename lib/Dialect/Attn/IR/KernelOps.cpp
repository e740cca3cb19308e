//===- KernelOps.cpp - Syntax and verifiers of kernels and programs -------===//

#include "attn/Dialect/Attn/IR/Flow.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::attn;

static ParseResult parseStage(OpAsmParser &parser, OperationState &state) {
  if (failed(parser.parseOptionalKeyword("stage")))
    return success();
  FailureOr<KernelStage> stage = failure();
  if (parser.parseLParen() ||
      failed(stage = FieldParser<KernelStage>::parse(parser)))
    return failure();
  state.addAttribute(KernelOp::getStageAttrName(state.name),
                     KernelStageAttr::get(parser.getContext(), *stage));
  return parser.parseRParen();
}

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
  auto emitError = [&] { return parser.emitError(parser.getNameLoc()); };
  if (parser.parseArrow() || parseList() || parseStage(parser, state) ||
      parser.parseOptionalAttrDictWithKeyword(state.attributes) ||
      failed(verifyInherentAttrs(state.name, state.attributes, emitError)) ||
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
  if (getStage())
    printer << " stage(" << *getStage() << ")";
  printer.printOptionalAttrDictWithKeyword(
      (*this)->getAttrs(), {getSymNameAttrName(), getNamesAttrName(),
                            getInputCountAttrName(), getStageAttrName()});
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

LogicalResult KernelOp::expectStage(KernelStage expected, StringRef pass) {
  if (getStage() == expected)
    return success();
  InFlightDiagnostic error = mlir::emitError(getLoc(), pass)
                             << " takes a kernel at stage '"
                             << stringifyEnum(expected) << "', but '"
                             << getSymName() << "' ";
  if (!getStage())
    return error << "states none; attn-translate adds it";
  error << "is at '" << stringifyEnum(*getStage()) << "'";
  constexpr StringLiteral kExits[] = {
      "attn-size-tiles", "convert-attn-to-hopper", "hopper-split-roles"};
  if (*getStage() < expected)
    error << "; " << kExits[static_cast<size_t>(*getStage())]
          << " takes it to the next";
  return error;
}

StringRef KernelOp::getArgumentName(Value argument) {
  return cast<StringAttr>(getNames()[getStorage(argument).getArgNumber()]);
}

bool KernelOp::isOutput(Value argument) {
  return getStorage(argument).getArgNumber() >= getInputCount();
}

bool KernelOp::isZeroed(Value argument) {
  return getZeroed() &&
         llvm::is_contained(getZeroed()->getAsValueRange<StringAttr>(),
                            getArgumentName(argument));
}

bool KernelOp::isUpdated(Value argument) {
  return getUpdated() &&
         llvm::is_contained(getUpdated()->getAsValueRange<StringAttr>(),
                            getArgumentName(argument));
}

void KernelOp::markZeroed(Value argument) {
  if (isZeroed(argument))
    return;
  SmallVector<Attribute> names;
  if (getZeroed())
    llvm::append_range(names, *getZeroed());
  names.push_back(StringAttr::get(getContext(), getArgumentName(argument)));
  setZeroedAttr(ArrayAttr::get(getContext(), names));
}

void KernelOp::unmarkZeroed(StringRef name) {
  if (getZeroed())
    setZeroedAttr(ArrayAttr::get(
        getContext(), llvm::filter_to_vector(*getZeroed(), [&](Attribute own) {
          return cast<StringAttr>(own) != name;
        })));
}

BlockArgument KernelOp::findArgument(StringRef name) {
  for (BlockArgument argument : getBody()->getArguments())
    if (getArgumentName(argument) == name)
      return argument;
  return {};
}

BlockArgument KernelOp::addArgument(StringRef name, Type type, bool isOutput) {
  SmallVector<Attribute> names(getNames().getValue());
  unsigned position = isOutput ? names.size() : getInputCount();
  names.insert(names.begin() + position, StringAttr::get(getContext(), name));
  setNamesAttr(ArrayAttr::get(getContext(), names));
  setInputCount(getInputCount() + (isOutput ? 0 : 1));
  return getBody()->insertArgument(position, type, getLoc());
}

void KernelOp::eraseArgument(BlockArgument argument) {
  SmallVector<Attribute> names(getNames().getValue());
  unmarkZeroed(getArgumentName(argument));
  names.erase(names.begin() + argument.getArgNumber());
  setInputCount(getInputCount() - (isOutput(argument) ? 0 : 1));
  setNamesAttr(ArrayAttr::get(getContext(), names));
  getBody()->eraseArgument(argument.getArgNumber());
}

SmallVector<StringRef> KernelOp::getSizeNames() {
  llvm::SetVector<StringRef> names;
  for (Type type : getBody()->getArgumentTypes())
    if (auto view = dyn_cast<ViewType>(type))
      for (Attribute extent : view.getExtents())
        if (auto name = dyn_cast<StringAttr>(extent))
          names.insert(name);
  if (getSizes())
    names.insert_range(getSizes()->getAsValueRange<StringAttr>());
  return SmallVector<StringRef>(names.getArrayRef());
}

void KernelOp::declareSizes() {
  SetVector<StringRef> sizes;
  removeSizesAttr();
  for (Operation *op : listOps(*this))
    if (auto size = dyn_cast<SizeOp>(op))
      sizes.insert(size.getSizeName());
    else if (auto define = dyn_cast<DefineOp>(op);
             define && !findArgument(define.getTarget()))
      sizes.insert(define.getTarget());
  sizes.set_subtract(getSizeNames());
  if (!sizes.empty())
    setSizesAttr(Builder(*this).getStrArrayAttr(sizes.getArrayRef()));
}

/// Checks what the rest of the compiler assumes about the values in a kernel.
static LogicalResult verifyValue(KernelOp kernel, Value value) {
  Type type = value.getType();
  Operation *op = value.getDefiningOp();
  Operation *parent = value.getParentBlock()->getParentOp();
  auto loop = dyn_cast<ForOp>(parent);
  bool isItem = !op && (isa<ForallOp>(parent) ||
                        (loop && llvm::is_contained(loop.getItems(), value)));
  if (isa<DomainType>(type) && !isa_and_nonnull<DomainOp>(op))
    return emitError(value.getLoc(), "a domain cannot be carried or selected");
  if (isa<RangeType>(type) && !isItem &&
      !isa_and_nonnull<RangeOp, SpanOp, ShiftOp>(op))
    return emitError(value.getLoc(),
                     "a range cannot be carried or selected; carry its bounds");
  if (isa<ViewType>(type) && (op ? !isa<PagedOp>(op) : parent != kernel))
    return emitError(value.getLoc(), "a view cannot be carried or selected");
  if (auto softmax = dyn_cast<SoftmaxType>(type))
    type = RankedTensorType::get({std::max<int64_t>(softmax.getRows(), 0), 1},
                                 Float32Type::get(type.getContext()));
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
      !(isTile(type) && element.isSignlessInteger(8)) &&
      !element.isSignlessInteger(32) && !element.isSignlessInteger(64))
    return emitError(value.getLoc(), "values are i1, i32, i64, f8E4M3FN, "
                                     "f8E5M2, f16, bf16 or f32, not ")
           << element;
  return success();
}

LogicalResult KernelOp::verify() {
  if (getStage() > KernelStage::Open && hasOpenOps(*this))
    return emitOpError("has ops of the open form, so its stage must be 'open'");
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
  return success(llvm::all_of(listValues(*this), [&](Value value) {
    return succeeded(verifyValue(*this, value));
  }));
}

LogicalResult SizeOp::verify() {
  auto kernel = (*this)->getParentOfType<KernelOp>();
  if (!kernel || !llvm::is_contained(kernel.getSizeNames(), getSizeName()))
    return emitOpError("names '")
           << getSizeName() << "', which no view of the kernel has";
  return success();
}

LogicalResult RunOp::verify() {
  auto kernel = (*this)->getParentOfType<KernelOp>();
  if (!kernel || !kernel.getRuns())
    return emitOpError("needs a kernel with 'runs'");
  return success();
}

LogicalResult DefineOp::verify() {
  KernelOp kernel = getParentOp();
  if (llvm::is_contained(kernel.getSizeNames(), getTarget()) &&
      getValue().getType().isInteger(64))
    return success();
  if (Value argument = kernel.findArgument(getTarget());
      argument && argument.getType().isIntOrFloat() &&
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

ProgramOp attn::getProgram(ModuleOp module) {
  auto programs = module.getOps<ProgramOp>();
  return programs.empty() ? ProgramOp() : *programs.begin();
}

SmallVector<KernelOp> attn::getKernels(ModuleOp module) {
  ProgramOp program = getProgram(module);
  if (!program)
    return llvm::to_vector(module.getOps<KernelOp>());
  return llvm::map_to_vector(
      program.getKernels().getAsRange<FlatSymbolRefAttr>(),
      [&](FlatSymbolRefAttr name) {
        return module.lookupSymbol<KernelOp>(name);
      });
}

LogicalResult ProgramOp::verify() {
  ModuleOp module = getParentOp();
  SmallVector<KernelOp> kernels = attn::getKernels(module);
  if (getProgram(module) != *this || kernels.empty() ||
      getReplays() > kernels.size() ||
      !std::ranges::is_permutation(kernels,
                                   llvm::to_vector(module.getOps<KernelOp>())))
    return emitOpError(
        "must be alone in its module, and run each kernel of it once");

  llvm::StringMap<Type> types;
  llvm::StringSet<> known;
  known.insert_range(getInputs().getAsValueRange<StringAttr>());
  for (KernelOp kernel : kernels) {
    if (failed(kernel.verifyInvariants()))
      return failure();
    for (BlockArgument argument : kernel.getBody()->getArguments()) {
      StringRef name = kernel.getArgumentName(argument);
      if (types.try_emplace(name, argument.getType()).first->second !=
          argument.getType())
        return emitOpError("has two types for '") << name << "'";
      if (!kernel.isOutput(argument) && !known.contains(name))
        return emitOpError("reads '") << name << "' before anything writes it";
      if (kernel.isOutput(argument) &&
          llvm::is_contained(getInputs().getAsValueRange<StringAttr>(), name))
        return emitOpError("writes its input '") << name << "'";
      known.insert(name);
    }
  }
  for (KernelOp kernel : kernels)
    if (StringAttr runs = kernel.getRunsAttr();
        runs && llvm::none_of(kernels, [&](KernelOp other) {
          return llvm::is_contained(other.getSizeNames(), runs.getValue());
        }))
      return emitOpError("has no size ") << runs;
  for (ArrayAttr names : {getInputs(), getOutputs()})
    for (StringRef name : names.getAsValueRange<StringAttr>())
      if (!types.contains(name))
        return emitOpError("has no kernel that takes '") << name << "'";
  return success();
}
