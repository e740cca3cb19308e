//===- Kernels.cpp - Files, imports and kernel signatures -----------------===//

#include "Translator.h"

#include "Common.h"
#include "attn/Runtime/Description.h"
#include "mlir/IR/Verifier.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

Translator::Translator(llvm::SourceMgr &sources, MLIRContext &context,
                       const FrontendOptions &options)
    : sources(sources), options(options),
      b(UnknownLoc::get(&context), &context),
      scratch(ModuleOp::create(b.getLoc())) {
  context.loadDialect<AttnDialect>();
  b.setInsertionPointToStart(scratch->getBody());
}

Scope *Translator::loadFile(unsigned buffer) {
  const llvm::MemoryBuffer *file = sources.getMemoryBuffer(buffer);
  StringAttr path = b.getStringAttr(file->getBufferIdentifier());
  const Node &tree = trees.emplace_back(parseFile(file->getBuffer(), path));
  llvm::SaveAndRestore inFile(globals, &fileScopes.emplace_back());
  for (const Node &node : tree.children) {
    b.setLoc(node.loc);
    if (node.kind == Node::Import) {
      runImport(node);
    } else if (node.kind == Node::Def || node.kind == Node::Kernel) {
      Object function{
          .kind = Object::Function, .node = &node, .scope = globals};
      if (!globals->insert({node.text, function}).second)
        fail("'" + node.text + "' is defined twice; rename one");
    } else if (node.kind == Node::Assign && node[0].kind == Node::Name) {
      Object value = evaluate(node[1]);
      if (!llvm::is_contained({Object::Constant, Object::Nothing, Object::Type,
                               Object::Function, Object::Builtin},
                              value.kind))
        fail(
            "a name outside a kernel must be a constant, a type or a function");
      (*globals)[node[0].text] = value;
    } else if (node.kind != Node::String) {
      fail("a file holds kernels, functions, imports and constants; move this "
           "into a kernel");
    }
  }
  return globals;
}

void Translator::runImport(const Node &node) {
  SmallString<128> path(llvm::sys::path::parent_path(
      cast<FileLineColLoc>(node.loc).getFilename().getValue()));
  llvm::sys::path::append(path, node.text + ".attn");
  auto [entry, isNew] = imported.try_emplace(std::string(path), nullptr);
  if (isNew) {
    auto given = options.files.find(std::string(path));
    auto file = given == options.files.end()
                    ? llvm::MemoryBuffer::getFile(path)
                    : llvm::MemoryBuffer::getMemBufferCopy(given->second, path);
    if (file.getError() == std::errc::no_such_file_or_directory &&
        node.text == "common")
      file = llvm::MemoryBuffer::getMemBuffer(kCommonSource, path);
    if (!file)
      fail("cannot import " + path + ": " + file.getError().message());
    entry->second =
        loadFile(sources.AddNewSourceBuffer(std::move(*file), SMLoc()));
  }
  if (!entry->second)
    fail("'" + node.text +
         "' imports itself, directly or through another file");
  Object module{
      .kind = Object::Module, .text = node.text, .scope = entry->second};
  if (node.children.empty())
    (*globals)[node.text] = module;
  for (const Node &name : node.children) {
    b.setLoc(name.loc);
    (*globals)[name.text] = getMember(module, name.text);
  }
}

const Node &Translator::chooseKernel() {
  globals = loadFile(sources.getMainFileID());
  SmallVector<const Node *> kernels;
  for (const auto &[name, object] : *globals)
    if (object.kind == Object::Function && object.node->kind == Node::Kernel &&
        object.scope == globals && object.node->text == name)
      kernels.push_back(object.node);
  for (const Node *kernel : kernels)
    if (kernel->text == options.kernel ||
        (options.kernel.empty() && kernels.size() == 1))
      return *kernel;
  std::string names = llvm::join(
      llvm::map_range(kernels, [](const Node *kernel) { return kernel->text; }),
      ", ");
  b.setLoc(trees.front().loc);
  if (kernels.empty())
    fail("this file has no kernel; start one with 'kernel name(inputs) -> "
         "(outputs):'");
  if (options.kernel.empty())
    fail("this file has several kernels; pick one of " + names +
         " with --kernel");
  fail("this file has no kernel '" + options.kernel + "'; it has " + names);
}

void Translator::bindParameters(const Node &kernel) {
  auto names = llvm::map_to_vector(
      kernel[0].children, [](const Node &parameter) { return parameter.text; });
  for (const auto &[name, text] : options.defines)
    if (!llvm::is_contained(names, name) &&
        llvm::none_of(kernel[1].children, [&, &name = name](const Node &input) {
          return input.text == name && isOptional(input);
        }))
      fail("'" + kernel.text + "' has no parameter '" + name + "'; it has " +
           (names.empty() ? "none" : llvm::join(names, ", ")));
  for (const Node &parameter : kernel[0].children) {
    // A parameter is a type if an argument has it as one.
    bool isType = llvm::any_of(
        llvm::concat<const Node>(kernel[1].children, kernel[2].children),
        [&](const Node &argument) {
          return argument[0].text == parameter.text;
        });
    Expected expected = isType ? Expected::Type : Expected::Value;
    Object value = parameter[1] ? evaluate(parameter[1], expected) : Object();
    if (auto given = options.defines.find(parameter.text.str());
        given != options.defines.end()) {
      StringAttr flag = b.getStringAttr("-D " + given->first);
      Object defined = evaluate(parseExpression(given->second, flag), expected);
      b.setLoc(parameter.loc);
      if (value &&
          (value.kind == Object::Type) != (defined.kind == Object::Type))
        fail("'" + parameter.text + "' takes " +
             (value.kind == Object::Type ? "a type" : "a number") + ", not " +
             given->second);
      value = defined;
    }
    b.setLoc(parameter.loc);
    if (!value)
      fail("'" + parameter.text + "' has no default; give it a value with -D " +
           parameter.text + "=...");
    if (value.kind != Object::Constant && value.kind != Object::Type)
      fail("a parameter is a number, a truth value or a type");
    locals[parameter.text] = value;
  }
}

/// The text of a size's expression, which serves as its name.
static std::string spell(const Node &node) {
  auto spellOperand = [](const Node &n) {
    return n.kind == Node::Binary ? "(" + spell(n) + ")" : spell(n);
  };
  if (node.kind == Node::Binary)
    return spellOperand(node[0]) + " " + node.text.str() + " " +
           spellOperand(node[1]);
  if (node.children.empty())
    return node.text.str();
  ArrayRef<Node> operands =
      ArrayRef(node.children).drop_front(node.kind == Node::Call ? 1 : 0);
  return node.text.str() + "(" +
         llvm::join(llvm::map_to_vector(operands, spell), ", ") + ")";
}

Attribute Translator::declareExtent(const Node &extent) {
  std::function<bool(const Node &)> isKnown = [&](const Node &node) {
    if (node.kind == Node::Name)
      return locals.contains(node.text) || globals->contains(node.text);
    return llvm::all_of(
        ArrayRef(node.children).drop_front(node.kind == Node::Call ? 1 : 0),
        isKnown);
  };
  if (!isKnown(extent)) {
    StringAttr name = b.getStringAttr(spell(extent));
    if (extent.kind != Node::Name)
      derivedSizes.emplace_back(name, &extent);
    return name;
  }
  Object size = evaluate(extent);
  b.setLoc(extent.loc);
  if (!size.isConstantIn(0, INT32_MAX))
    fail("a size is a whole number from 0 to 2^31 - 1, or a name");
  return b.getI64IntegerAttr(size.integer);
}

static bool startsAsZeros(const Node &parameter) {
  return parameter[1] && parameter[1].text == "0";
}

Object Translator::declareArgument(const Node &parameter, bool isOutput) {
  const Node &annotation = parameter[0];
  bool isView = annotation.kind == Node::Subscript;
  Object element =
      annotation ? evaluate(isView ? annotation[0] : annotation, Expected::Type)
                 : Object();
  b.setLoc(parameter.loc);
  if (element.kind != Object::Type)
    fail("'" + parameter.text + "' needs a type, such as f32 or f16[N, D]");
  if (!isView && isOutput)
    fail("an output is a tensor; give '" + parameter.text +
         "' a shape, such as [1]");
  if (!isView && element.dtype != DType::Bool && getBits(element.dtype) < 32)
    fail("a scalar is bool, i32, i64, u32 or f32");
  if (isView && parameter[1] && !isOptional(parameter) &&
      !(isOutput && startsAsZeros(parameter)))
    fail("a tensor's default is None, for one that some settings of the "
         "parameters do not use, or 0, for an output that starts as zeros");
  if (parameter.text == attnrt::kWorkspaceName ||
      parameter.text.starts_with(attnrt::kPartsPrefix))
    fail("the name '" + parameter.text + "' is reserved; rename it");
  if (isView && (annotation.children.size() < 2 ||
                 annotation.children.size() > kMaxViewRank + 1))
    fail("a tensor has 1 to " + Twine(kMaxViewRank) + " axes");

  DType dtype = element.dtype;
  Type type =
      isFloat(dtype) ? getType(dtype) : b.getIntegerType(getBits(dtype));
  if (isView) {
    if (!isFloat(dtype) && dtype != DType::Bool)
      type = b.getIntegerType(getBits(dtype), getName(dtype).starts_with("i"));
    SmallVector<Attribute> extents;
    for (const Node &extent : llvm::drop_begin(annotation.children))
      extents.push_back(declareExtent(extent));
    type = ViewType::get(b.getContext(), type, extents);
  }
  auto given = options.defines.find(parameter.text.str());
  bool isGiven = given != options.defines.end() && given->second != "False";
  return {.kind = isView ? Object::View : Object::Data,
          .dtype = dtype,
          .isNone = !isOutput && isOptional(parameter) && !isGiven,
          .value = kernelOp.getBody()->addArgument(type, kernelOp.getLoc()),
          .text = parameter.text};
}

void Translator::translateKernel(const Node &kernel) {
  b.setLoc(kernel.loc);
  kernelOp = KernelOp::create(b, kernel.text, b.getArrayAttr({}),
                              kernel[1].children.size(), nullptr);
  Block &body = kernelOp.getRegion().emplaceBlock();
  bindParameters(kernel);
  llvm::SetVector<StringRef> names;
  std::vector<std::pair<const Node &, Object>> arguments;
  for (bool isOutput : {false, true})
    for (const Node &parameter : kernel[isOutput ? 2 : 1].children) {
      arguments.emplace_back(parameter, declareArgument(parameter, isOutput));
      b.setLoc(parameter.loc);
      if (!names.insert(parameter.text) || locals.contains(parameter.text))
        fail("the name '" + parameter.text + "' is used twice; rename one");
    }
  kernelOp.setNamesAttr(b.getStrArrayAttr(names.getArrayRef()));
  b.setLoc(kernel.loc);
  if (kernel[2].children.empty())
    fail("a kernel needs at least one output");

  b.setInsertionPointToStart(&body);
  b.setInsertionPoint(YieldOp::create(b));
  for (StringRef name : kernelOp.getSizeNames()) {
    if (names.contains(name))
      fail("'" + name + "' names both a size and an argument; rename one");
    locals[name] = Object::ofValue(SizeOp::create(b, name));
  }
  SmallVector<StringRef> unsignedNames;
  for (auto [parameter, object] : arguments) {
    if (object.kind == Object::Data && object.dtype == DType::U32)
      unsignedNames.push_back(parameter.text);
    if (object.kind == Object::Data && object.dtype == DType::I32)
      object.value = b.widenSigned(object.value);
    locals[parameter.text] = object;
  }
  if (!unsignedNames.empty())
    kernelOp.setUnsignedNamesAttr(b.getStrArrayAttr(unsignedNames));
  for (auto [name, expression] : derivedSizes) {
    Object size = toData(evaluate(*expression));
    if (!size.isSignedScalar())
      fail("a size must be a whole number");
    DefineOp::create(b, expression->loc, name, size.value);
  }
  for (const auto &[parameter, object] : arguments) {
    if (!parameter[1] || isOptional(parameter) || object.kind == Object::View)
      continue;
    Object value = evaluate(parameter[1]);
    if (value.isTile() || (isFloat(value.dtype) && !isFloat(object.dtype)))
      fail("this default is no " + getName(object.dtype));
    DType held = object.dtype == DType::I32 ? DType::I64 : object.dtype;
    DefineOp::create(b, parameter.loc, parameter.text,
                     toData(convert(value, held)).value);
  }
  run(kernel[3]);
  for (const auto &[output, object] :
       llvm::drop_begin(arguments, kernelOp.getInputCount())) {
    b.setLoc(output.loc);
    if (object.value.use_empty() && !isOptional(output))
      fail("the output '" + output.text +
           "' is never written; give it the default None if that is meant");
    checkUpdates(object.value);
    if (!startsAsZeros(output))
      continue;
    if (kernelOp.isUpdated(object.value))
      fail("the output '" + output.text +
           "' is updated in place, so it cannot start as zeros");
    kernelOp.markZeroed(object.value);
  }
  b.setLoc(kernel.loc);
  if (!containsOp<StoreOp, ScatterOp>(kernelOp))
    fail("with these parameters the kernel writes no output");
  for (const auto &[parameter, object] : llvm::reverse(arguments))
    if (isOptional(parameter))
      dropIfUnused(cast<BlockArgument>(object.value));
}

/// What has the default None is no argument unless the kernel uses it, or a
/// size that only it has.
void Translator::dropIfUnused(BlockArgument argument) {
  // An i32 is widened whether or not it is read.
  if (argument.hasOneUse() && isa<arith::ExtSIOp>(*argument.user_begin()) &&
      argument.user_begin()->use_empty())
    argument.user_begin()->erase();
  if (!argument.use_empty())
    return;
  auto isOnlyHere = [&](Attribute size) {
    return llvm::all_of(kernelOp.getBody()->getArguments(), [&](Value other) {
      auto view = dyn_cast<ViewType>(other.getType());
      bool hasSize = view && llvm::is_contained(view.getExtents(), size);
      return hasSize == (other == argument);
    });
  };
  auto ownSizes = llvm::filter_to_vector(listOps(kernelOp), [&](Operation *op) {
    if (auto size = dyn_cast<SizeOp>(op))
      return isOnlyHere(size.getSizeNameAttr());
    return isa<DefineOp>(op) && isOnlyHere(cast<DefineOp>(op).getTargetAttr());
  });
  if (llvm::all_of(ownSizes, std::mem_fn(&Operation::use_empty))) {
    llvm::for_each(ownSizes, std::mem_fn(&Operation::erase));
    kernelOp.eraseArgument(argument);
  } else if (kernelOp.isOutput(argument)) {
    fail("the output '" + kernelOp.getArgumentName(argument) +
         "' is left out, but only it has a size that the kernel uses");
  }
}

OwningOpRef<ModuleOp> Translator::translate() {
  OwningOpRef<ModuleOp> module = ModuleOp::create(b.getUnknownLoc());
  translateKernel(chooseKernel());
  kernelOp->moveBefore(module->getBody(), module->end());
  return failed(verify(*module)) ? nullptr : std::move(module);
}

OwningOpRef<ModuleOp> attn::translateSource(llvm::SourceMgr &sources,
                                            MLIRContext &context,
                                            const FrontendOptions &options) {
  try {
    return Translator(sources, context, options).translate();
  } catch (const Rejected &) {
    return nullptr;
  }
}
