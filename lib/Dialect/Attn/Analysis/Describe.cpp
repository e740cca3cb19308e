//===- Describe.cpp - What the runtime must know of a program -------------===//

#include "attn/Dialect/Attn/Analysis/Describe.h"

#include "attn/Dialect/Attn/IR/Flow.h"
#include "attn/Runtime/Description.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::attn;
namespace json = llvm::json;

namespace {
class Describer {
public:
  explicit Describer(ModuleOp module);

  FailureOr<std::string> run(ArrayRef<LaunchRecipe> recipes);

private:
  int64_t getIndex(Value argument) const {
    auto kernel = cast<KernelOp>(getOwner(argument));
    return llvm::find(names, kernel.getArgumentName(argument)) - names.begin();
  }
  int64_t getIndex(StringRef size) const {
    return llvm::find(sizeNames, size) - sizeNames.begin();
  }
  /// Puts the scalar code behind `value` into the list that the runtime
  /// evaluates.
  FailureOr<int64_t> add(Value value);
  LogicalResult addConditions(KernelOp kernel);
  json::Object describeArgument(size_t index);
  json::Object describeLaunch(size_t index, const LaunchRecipe &launch);

  ModuleOp module;
  /// Null for a lone kernel.
  ProgramOp program;
  SmallVector<KernelOp> kernels;
  /// The inputs, the outputs, the workspace if there are temporaries, and
  /// those.
  SmallVector<StringRef> names;
  size_t inputCount = 0, publicCount = 0;
  llvm::SetVector<StringRef> sizeNames;
  json::Array code, assertions;
  DenseMap<Value, int64_t> indices;
  llvm::StringMap<int64_t> definitions;
};
} // namespace

FailureOr<int64_t> Describer::add(Value value) {
  if (auto found = indices.find(value); found != indices.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  std::string name = op ? getRuleName(op) : "scalar";
  int64_t immediate = 0;
  if (!op)
    immediate = getIndex(value);
  else if (!(value.getType().isInteger() || value.getType().isF32()) ||
           !(isa<SizeOp, arith::ConstantOp>(op) ||
             op->hasTrait<OpTrait::Elementwise>()))
    return emitError(op->getLoc(),
                     "assertions, defaults and sizes are computed before "
                     "launch, so they can use "
                     "only sizes, scalar arguments and plain arithmetic");
  else if (auto size = dyn_cast<SizeOp>(op))
    immediate = getIndex(size.getSizeName());
  else if (APInt integer; matchPattern(value, m_ConstantInt(&integer)))
    immediate = integer.getSExtValue();
  else if (APFloat real(0.0F); matchPattern(value, m_ConstantFloat(&real)))
    immediate = real.bitcastToAPInt().getSExtValue();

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

static bool isListed(StringRef name, ArrayAttr list) {
  return list && llvm::is_contained(list.getAsValueRange<StringAttr>(), name);
}

json::Object Describer::describeArgument(size_t index) {
  StringRef name = names[index];
  if (index == publicCount)
    return json::Object{
        {"name", name},
        {"type", "f32"},
        {"output", true},
        {"shape", {attnrt::kWorkspaceUnits, 1, attnrt::kUnitFloats}}};
  auto takers = llvm::filter_to_vector(
      kernels, [&](KernelOp kernel) { return kernel.findArgument(name); });
  Type element = takers[0].findArgument(name).getType();
  json::Array shape;
  if (auto view = dyn_cast<ViewType>(element)) {
    element = view.getElementType();
    for (Attribute extent : view.getExtents())
      shape.push_back(isa<StringAttr>(extent)
                          ? json::Value(toUtf8(cast<StringAttr>(extent)))
                          : cast<IntegerAttr>(extent).getInt());
  }
  bool isUnsigned = element.isUnsignedInteger() ||
                    isListed(name, takers[0].getUnsignedNamesAttr());
  std::string type = isa<FloatType>(element) ? getFloatName(element).str()
                     : element.isInteger(1)
                         ? "bool"
                         : (isUnsigned ? "u" : "i") +
                               std::to_string(element.getIntOrFloatBitWidth());
  json::Object object{{"name", toUtf8(name)},
                      {"type", type},
                      {"output", index >= inputCount},
                      {"shape", std::move(shape)}};
  if (definitions.contains(name))
    object["default"] = definitions[name];
  for (KernelOp kernel : takers)
    if (isListed(name, kernel.getZeroedAttr()))
      object["zeroed"] = true;
  if (isListed(name, takers.back().getUpdatedAttr()))
    object["updated"] = true;
  if (index > publicCount && takers[0].getSummarizes())
    object["optional"] = true;
  if (program && isListed(name, program.getSavedAttr()))
    object["saved"] = true;
  return object;
}

json::Object Describer::describeLaunch(size_t index,
                                       const LaunchRecipe &launch) {
  KernelOp kernel = kernels[index];
  Block::BlockArgListType own = kernel.getBody()->getArguments();
  json::Array maps, roles, sizes, arguments;
  for (const TensorMapRecipe &map : launch.maps)
    maps.push_back(json::Object{{"argument", getIndex(own[map.argument])},
                                {"row_axis", map.rowAxis},
                                {"box_rows", map.boxRows},
                                {"adds", map.adds}});
  for (const RoleRecipe &role : launch.roles)
    roles.push_back(json::Object{{"kind", role.kind},
                                 {"first_warp", role.firstWarp},
                                 {"warps", role.warps}});
  for (StringRef size : kernel.getSizeNames())
    sizes.push_back(getIndex(size));
  for (Value argument : own)
    arguments.push_back(getIndex(argument));
  json::Object object{{"entry", getEntryName(kernel)},
                      {"schedule", Schedule::of(kernel).str()},
                      {"threads", launch.threads},
                      {"shared_bytes", launch.sharedBytes},
                      {"tensor_maps", std::move(maps)},
                      {"roles", std::move(roles)},
                      {"sizes", std::move(sizes)},
                      {"arguments", std::move(arguments)}};
  if (!launch.aligned.empty())
    object["aligned"] = json::Array(llvm::map_to_vector(
        launch.aligned, [&](unsigned i) { return getIndex(own[i]); }));
  if (launch.residents > 1)
    object["residents"] = launch.residents;
  if (kernel.getRuns())
    object["runs"] = getIndex(*kernel.getRuns());
  if (launch.parts)
    object["parts"] = getIndex(own[*launch.parts]);
  if (program && index < program.getReplays())
    object["replay"] = true;
  if (kernel.getBeside())
    object["beside"] =
        json::Array(llvm::filter_to_vector(llvm::seq(index), [&](size_t i) {
          return !kernels[i].getBeside() && areIndependent(kernels[i], kernel);
        }));
  return object;
}

std::string attn::getRuleName(Operation *op) {
  if (auto comparison = dyn_cast<arith::CmpFOp>(op))
    return "f." + stringifyEnum(comparison.getPredicate()).str();
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  return (comparison ? stringifyEnum(comparison.getPredicate())
                     : op->getName().stripDialect())
      .str();
}

bool attn::areIndependent(KernelOp first, KernelOp second) {
  return llvm::none_of(first.getBody()->getArguments(), [&](Value own) {
    Value other = second.findArgument(first.getArgumentName(own));
    return other && !own.use_empty() && !other.use_empty() &&
           (first.isOutput(own) || second.isOutput(other));
  });
}

bool attn::holdsParts(StringRef name) {
  return name.starts_with(attnrt::kPartsPrefix);
}

std::string attn::getEntryName(KernelOp kernel) {
  std::string name = kernel.getSymName().str();
  std::ranges::replace_if(name, [](char c) { return !llvm::isAlnum(c); }, '_');
  return name + "_kernel";
}

Describer::Describer(ModuleOp module)
    : module(module), program(getProgram(module)), kernels(getKernels(module)) {
  llvm::SetVector<StringRef> all;
  if (program) {
    all.insert_range(program.getInputs().getAsValueRange<StringAttr>());
    inputCount = all.size();
    all.insert_range(program.getOutputs().getAsValueRange<StringAttr>());
  } else {
    inputCount = kernels[0].getInputCount();
    all.insert_range(llvm::make_filter_range(
        kernels[0].getNames().getAsValueRange<StringAttr>(),
        std::not_fn(holdsParts)));
  }
  publicCount = all.size();
  for (KernelOp kernel : kernels) {
    all.insert_range(kernel.getNames().getAsValueRange<StringAttr>());
    sizeNames.insert_range(kernel.getSizeNames());
  }
  names = all.takeVector();
  if (names.size() > publicCount) {
    names.insert(names.begin() + publicCount, attnrt::kWorkspaceName);
    sizeNames.insert(attnrt::kWorkspaceUnits);
  }
}

LogicalResult Describer::addConditions(KernelOp kernel) {
  for (Operation &op : *kernel.getBody()) {
    if (!isa<AssertOp, DefineOp>(op))
      continue;
    FailureOr<int64_t> index = add(op.getOperand(0));
    if (failed(index))
      return failure();
    if (auto assertion = dyn_cast<AssertOp>(op))
      assertions.push_back(json::Object{
          {"condition", *index}, {"message", toUtf8(assertion.getMessage())}});
    else
      definitions[cast<DefineOp>(op).getTarget()] = *index;
  }
  return success();
}

FailureOr<std::string> Describer::run(ArrayRef<LaunchRecipe> recipes) {
  for (KernelOp kernel : kernels)
    if (failed(addConditions(kernel)))
      return failure();
  json::Array sizes, arguments, temporaries, launches;
  for (StringRef name : sizeNames) {
    json::Object size{{"name", toUtf8(name)}};
    if (definitions.contains(name))
      size["value"] = definitions[name];
    sizes.push_back(std::move(size));
  }
  for (size_t i = 0; i < names.size(); ++i)
    (i > publicCount ? temporaries : arguments).push_back(describeArgument(i));
  for (auto [i, recipe] : llvm::enumerate(recipes))
    launches.push_back(describeLaunch(i, recipe));

  bool isLone = !program || program.getTitle() == kernels.back().getSymName();
  auto text = module->getAttrOfType<StringAttr>(kProgramAttribute);
  json::Object description{
      {"version", attnrt::kDescriptionVersion},
      {"architecture", getChip(module).name},
      {"name", toUtf8(program ? program.getTitle() : kernels[0].getSymName())},
      {"schedule", isLone ? Schedule::of(kernels.back()).str() : ""},
      {"arguments", std::move(arguments)},
      {"temporaries", std::move(temporaries)},
      {"sizes", std::move(sizes)},
      {"code", std::move(code)},
      {"assertions", std::move(assertions)},
      {"launches", std::move(launches)},
      {"program", text ? toUtf8(text) : ""}};
  if (module->hasAttr(kTargetAttribute))
    description["target"] = getAssemblyTarget(module).getName();
  return llvm::formatv("{0}", json::Value(std::move(description))).str();
}

FailureOr<std::string> attn::describe(ModuleOp module,
                                      ArrayRef<LaunchRecipe> launches) {
  return Describer(module).run(launches);
}
