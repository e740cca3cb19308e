//===- Description.cpp - Writes a kernel's launch description -------------===//

#include "attn/Target/Description.h"

#include "attn/Runtime/Description.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::attn;
namespace json = llvm::json;

namespace {
/// Turns the scalar code behind assertions and defaults into a list that the
/// runtime evaluates.
struct HostCode {
  FailureOr<int64_t> add(Value value);

  SmallVector<StringRef> sizeNames;
  json::Array code;
  DenseMap<Value, int64_t> indices;
};
} // namespace

FailureOr<int64_t> HostCode::add(Value value) {
  if (auto found = indices.find(value); found != indices.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  std::string name = op ? op->getName().stripDialect().str() : "scalar";
  int64_t immediate = 0;
  if (!op)
    immediate = cast<BlockArgument>(value).getArgNumber();
  else if (!(value.getType().isInteger() || value.getType().isF32()) ||
           !(isa<SizeOp, arith::ConstantOp>(op) ||
             op->hasTrait<OpTrait::Elementwise>()))
    return emitError(op->getLoc(),
                     "assertions, defaults and sizes are computed before "
                     "launch, so they can use "
                     "only sizes, scalar arguments and plain arithmetic");
  else if (auto size = dyn_cast<SizeOp>(op))
    immediate = llvm::find(sizeNames, size.getSizeName()) - sizeNames.begin();
  else if (APInt integer; matchPattern(value, m_ConstantInt(&integer)))
    immediate = integer.getSExtValue();
  else if (APFloat real(0.0F); matchPattern(value, m_ConstantFloat(&real)))
    immediate = real.bitcastToAPInt().getSExtValue();
  else if (auto comparison = dyn_cast<arith::CmpIOp>(op))
    name = stringifyEnum(comparison.getPredicate());
  else if (auto comparison = dyn_cast<arith::CmpFOp>(op))
    name = "f." + stringifyEnum(comparison.getPredicate()).str();

  json::Array operands;
  for (Value operand : op ? ValueRange(op->getOperands()) : ValueRange()) {
    FailureOr<int64_t> index = add(operand);
    if (failed(index))
      return failure();
    operands.push_back(*index);
  }
  code.push_back(json::Object{{"op", name},
                              {"bits", value.getType().getIntOrFloatBitWidth()},
                              {"operands", std::move(operands)},
                              {"value", immediate}});
  return indices[value] = static_cast<int64_t>(code.size()) - 1;
}

static std::string toUtf8(StringRef text) {
  return json::isUTF8(text) ? text.str() : json::fixUTF8(text);
}

static json::Object describeArgument(KernelOp kernel, Value argument) {
  StringRef name = kernel.getArgumentName(argument);
  Type element = argument.getType();
  json::Array shape;
  if (auto view = dyn_cast<ViewType>(element)) {
    element = view.getElementType();
    for (Attribute extent : view.getExtents())
      shape.push_back(isa<StringAttr>(extent)
                          ? json::Value(toUtf8(cast<StringAttr>(extent)))
                          : cast<IntegerAttr>(extent).getInt());
  }
  bool isUnsigned =
      element.isUnsignedInteger() ||
      (kernel.getUnsignedNames() &&
       llvm::is_contained(
           kernel.getUnsignedNames()->getAsValueRange<StringAttr>(), name));
  std::string type = isa<FloatType>(element) ? getFloatName(element).str()
                     : element.isInteger(1)
                         ? "bool"
                         : (isUnsigned ? "u" : "i") +
                               std::to_string(element.getIntOrFloatBitWidth());
  return json::Object{{"name", toUtf8(name)},
                      {"type", type},
                      {"output", kernel.isOutput(argument)},
                      {"shape", std::move(shape)}};
}

static json::Object describeLaunch(KernelOp kernel,
                                   const LaunchRecipe &launch) {
  json::Array maps;
  for (const TensorMapRecipe &map : launch.maps)
    maps.push_back(json::Object{{"argument", map.argument},
                                {"row_axis", map.rowAxis},
                                {"box_rows", map.boxRows}});
  return json::Object{{"entry", getEntryName(kernel)},
                      {"threads", launch.threads},
                      {"shared_bytes", launch.sharedBytes},
                      {"tensor_maps", std::move(maps)}};
}

std::string attn::getEntryName(KernelOp kernel) {
  std::string name = kernel.getSymName().str();
  std::ranges::replace_if(name, [](char c) { return !llvm::isAlnum(c); }, '_');
  return name + "_kernel";
}

FailureOr<std::string> attn::describeKernel(KernelOp kernel,
                                            const LaunchRecipe *launch) {
  HostCode host;
  host.sizeNames = kernel.getSizeNames();
  llvm::StringMap<int64_t> definitions;
  json::Array assertions, sizes, arguments;
  for (Operation &op : *kernel.getBody()) {
    if (!isa<AssertOp, DefineOp>(op))
      continue;
    FailureOr<int64_t> index = host.add(op.getOperand(0));
    if (failed(index))
      return failure();
    if (auto assertion = dyn_cast<AssertOp>(op))
      assertions.push_back(json::Object{
          {"condition", *index}, {"message", toUtf8(assertion.getMessage())}});
    else
      definitions[cast<DefineOp>(op).getTarget()] = *index;
  }
  auto withDefinition = [&](json::Object object, StringRef name,
                            StringRef key) {
    if (definitions.contains(name))
      object[key] = definitions[name];
    return object;
  };
  for (StringRef name : host.sizeNames)
    sizes.push_back(
        withDefinition(json::Object{{"name", toUtf8(name)}}, name, "value"));
  for (Value argument : kernel.getBody()->getArguments())
    arguments.push_back(withDefinition(describeArgument(kernel, argument),
                                       kernel.getArgumentName(argument),
                                       "default"));

  auto program =
      kernel->getParentOp()->getAttrOfType<StringAttr>(kProgramAttribute);
  json::Object description{
      {"version", attnrt::kDescriptionVersion},
      {"name", toUtf8(kernel.getSymName())},
      {"schedule", kernel.getSchedule().value_or("").str()},
      {"arguments", std::move(arguments)},
      {"sizes", std::move(sizes)},
      {"code", std::move(host.code)},
      {"assertions", std::move(assertions)},
      {"program", program ? toUtf8(program) : ""}};
  if (launch)
    description["launch"] = describeLaunch(kernel, *launch);
  return llvm::formatv("{0}", json::Value(std::move(description))).str();
}
