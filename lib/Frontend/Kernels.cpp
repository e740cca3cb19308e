//===- Kernels.cpp - Files, imports and kernel signatures -----------------===//

#include "Translator.h"

#include "attn/Runtime/Description.h"
#include "mlir/IR/Verifier.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

Object Translator::fail(const Twine &message) {
  if (!hasFailed)
    emitError(b.getLoc(), message);
  hasFailed = true;
  return {};
}

Scope *Translator::loadFile(unsigned buffer) {
  const llvm::MemoryBuffer *file = sources.getMemoryBuffer(buffer);
  std::optional<Node> tree = parseFile(
      file->getBuffer(), b.getStringAttr(file->getBufferIdentifier()));
  if (!tree) {
    hasFailed = true;
    return nullptr;
  }
  llvm::SaveAndRestore inFile(globals, &fileScopes.emplace_back());
  for (const Node &node : trees.emplace_back(std::move(*tree)).children) {
    b.setLoc(node.loc);
    if (node.kind == Node::Import) {
      runImport(node);
    } else if (node.kind == Node::Def || node.kind == Node::Kernel) {
      if (!globals
               ->insert({node.text,
                         {.kind = Object::Function,
                          .node = &node,
                          .scope = globals}})
               .second)
        fail("'" + node.text + "' is defined twice; rename one");
    } else if (node.kind == Node::Assign && node[0].kind == Node::Name) {
      Object value = evaluate(node[1]);
      if (value.kind != Object::Constant && value.kind != Object::Type)
        fail("a name outside a kernel must be a constant or a type");
      (*globals)[node[0].text] = value;
    } else if (node.kind != Node::String) {
      fail("a file holds kernels, functions, imports and constants; move this "
           "into a kernel");
    }
    if (hasFailed)
      return nullptr;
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
    if (!file) {
      fail("cannot import " + path + ": " + file.getError().message());
      return;
    }
    entry->second =
        loadFile(sources.AddNewSourceBuffer(std::move(*file), SMLoc()));
  }
  if (!entry->second) {
    fail("'" + node.text +
         "' imports itself, directly or through another file");
    return;
  }
  Object module{
      .kind = Object::Module, .text = node.text, .scope = entry->second};
  if (node.children.empty())
    (*globals)[node.text] = module;
  for (const Node &name : node.children) {
    b.setLoc(name.loc);
    (*globals)[name.text] = getMember(module, name.text);
  }
}

const Node *Translator::chooseKernel(const Scope &file) {
  SmallVector<const Node *> kernels;
  for (const auto &[name, object] : file)
    if (object.kind == Object::Function && object.node->kind == Node::Kernel &&
        object.scope == &file)
      kernels.push_back(object.node);
  for (const Node *kernel : kernels)
    if (kernel->text == options.kernel ||
        (options.kernel.empty() && kernels.size() == 1))
      return kernel;
  std::string names = llvm::join(
      llvm::map_range(kernels, [](const Node *kernel) { return kernel->text; }),
      ", ");
  b.setLoc(trees.front().loc);
  if (kernels.empty())
    fail("this file has no kernel; start one with 'kernel name(inputs) -> "
         "(outputs):'");
  else if (options.kernel.empty())
    fail("this file has several kernels; pick one of " + names +
         " with --kernel");
  else
    fail("this file has no kernel '" + options.kernel + "'; it has " + names);
  return nullptr;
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
    if (hasFailed)
      return;
    // A parameter is a type if an argument has it as one.
    bool isType = llvm::any_of(
        llvm::concat<const Node>(kernel[1].children, kernel[2].children),
        [&](const Node &argument) {
          return argument[0].text == parameter.text;
        });
    Expected expected = isType ? Expected::Type : Expected::Value;
    Object value = parameter[1] ? evaluateAs(parameter[1], expected) : Object();
    if (auto given = options.defines.find(parameter.text.str());
        given != options.defines.end()) {
      std::optional<Node> tree =
          parseExpression(given->second, b.getStringAttr("-D " + given->first));
      hasFailed |= !tree;
      Object defined =
          tree ? evaluateAs(trees.emplace_back(std::move(*tree)), expected)
               : Object();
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
  if (!size.isConstantInteger() || !llvm::isUInt<31>(size.integer))
    fail("a size is a whole number from 0 to 2^31 - 1, or a name");
  return b.getI64IntegerAttr(size.integer);
}

Type Translator::declareArgument(const Node &parameter, bool isOutput,
                                 Object &object) {
  const Node &annotation = parameter[0];
  bool isView = annotation.kind == Node::Subscript;
  Object element = annotation ? evaluateAs(isView ? annotation[0] : annotation,
                                           Expected::Type)
                              : Object();
  b.setLoc(parameter.loc);
  object = {.kind = isView ? Object::View : Object::Data,
            .dtype = element.dtype,
            .text = parameter.text};
  auto given = options.defines.find(parameter.text.str());
  object.isNone = !isOutput && isOptional(parameter) &&
                  (given == options.defines.end() || given->second == "False");
  if (element.kind != Object::Type)
    fail("'" + parameter.text + "' needs a type, such as f32 or f16[N, D]");
  else if (!isView && isOutput)
    fail("an output is a tensor; give '" + parameter.text +
         "' a shape, such as [1]");
  else if (!isView && (isFloat(element.dtype) || isByte(element.dtype)) &&
           element.dtype != DType::F32)
    fail("a scalar is bool, i32, i64, u32 or f32");
  else if (isView && parameter[1] && !isOptional(parameter))
    fail("the only default of a tensor is None, for one that some "
         "settings of the parameters do not use");
  else if (parameter.text == attnrt::kWorkspaceName ||
           parameter.text.starts_with(attnrt::kPartsPrefix))
    fail("the name '" + parameter.text + "' is reserved; rename it");
  else if (isView && (annotation.children.size() < 2 ||
                      annotation.children.size() > kMaxViewRank + 1))
    fail("a tensor has 1 to " + Twine(kMaxViewRank) + " axes");

  Type type = getType(element.dtype, {}, {}, /*isTile=*/false);
  if (!isView)
    return element.dtype == DType::I32 ? b.getI32Type() : type;
  if (element.dtype != DType::Bool && !isFloat(element.dtype))
    type = b.getIntegerType(element.dtype == DType::I64 ? 64
                            : isByte(element.dtype)     ? 8
                                                        : 32,
                            element.dtype != DType::U8 &&
                                element.dtype != DType::U32);
  SmallVector<Attribute> extents;
  for (const Node &extent : llvm::drop_begin(annotation.children))
    extents.push_back(declareExtent(extent));
  return hasFailed ? Type() : ViewType::get(b.getContext(), type, extents);
}

void Translator::translateKernel(const Node &kernel) {
  b.setLoc(kernel.loc);
  bindParameters(kernel);
  SmallVector<StringRef> names;
  SmallVector<Type> types;
  std::vector<Object> arguments;
  for (bool isOutput : {false, true})
    for (const Node &parameter : kernel[isOutput ? 2 : 1].children) {
      types.push_back(
          declareArgument(parameter, isOutput, arguments.emplace_back()));
      b.setLoc(parameter.loc);
      if (llvm::is_contained(names, parameter.text) ||
          locals.contains(parameter.text))
        fail("the name '" + parameter.text + "' is used twice; rename one");
      names.push_back(parameter.text);
    }
  b.setLoc(kernel.loc);
  if (kernel[2].children.empty())
    fail("a kernel needs at least one output");
  if (hasFailed)
    return;

  SmallVector<StringRef> unsignedNames;
  for (const Object &object : arguments)
    if (object.kind == Object::Data && object.dtype == DType::U32)
      unsignedNames.push_back(object.text);
  kernelOp = KernelOp::create(
      b, kernel.text, b.getStrArrayAttr(names), kernel[1].children.size(),
      unsignedNames.empty() ? nullptr : b.getStrArrayAttr(unsignedNames));
  b.createBlock(&kernelOp.getRegion(), {}, types,
                SmallVector<Location>(types.size(), kernel.loc));
  b.setInsertionPoint(YieldOp::create(b));
  for (StringRef name : kernelOp.getSizeNames()) {
    if (llvm::is_contained(names, name))
      fail("'" + name + "' names both a size and an argument; rename one");
    locals[name] = {.kind = Object::Data, .value = SizeOp::create(b, name)};
  }
  for (auto [object, value] :
       llvm::zip(arguments, kernelOp.getBody()->getArguments())) {
    object.value = value;
    if (object.kind == Object::Data && object.dtype == DType::I32)
      object.value = arith::ExtSIOp::create(b, b.getI64Type(), value);
    locals[object.text] = object;
  }
  for (auto [name, expression] : derivedSizes) {
    Object size = toData(evaluate(*expression));
    if (!size.isSignedScalar())
      fail("a size must be a whole number");
    else
      DefineOp::create(b, expression->loc, name, size.value);
  }
  for (auto [parameter, object] : llvm::zip(kernel[1].children, arguments)) {
    if (!parameter[1] || isOptional(parameter))
      continue;
    Object value = evaluate(parameter[1]);
    if (value.isTile() || (isFloat(value.dtype) && !isFloat(object.dtype)))
      fail("this default is no " + getName(object.dtype));
    if (Object data = toData(convert(
            value, object.dtype == DType::I32 ? DType::I64 : object.dtype)))
      DefineOp::create(b, parameter.loc, parameter.text, data.value);
  }
  run(kernel[3]);
  for (auto [parameter, object] :
       llvm::zip(kernel[2].children,
                 ArrayRef(arguments).drop_front(kernelOp.getInputCount()))) {
    b.setLoc(parameter.loc);
    if (object.value.use_empty() && !isOptional(parameter))
      fail("the output '" + parameter.text +
           "' is never written; give it the default None if that is meant");
  }
  b.setLoc(kernel.loc);
  if (!hasFailed && !containsOp<StoreOp>(kernelOp))
    fail("with these parameters the kernel writes no output");
  if (!hasFailed)
    dropUnusedArguments(kernel);
}

/// What has the default None is no argument unless the kernel uses it.
void Translator::dropUnusedArguments(const Node &kernel) {
  size_t inputs = kernelOp.getInputCount();
  for (size_t i = kernelOp.getBody()->getNumArguments(); i-- > 0;) {
    BlockArgument argument = kernelOp.getBody()->getArgument(i);
    if (!isOptional(i < inputs ? kernel[1][i] : kernel[2][i - inputs]))
      continue;
    // An i32 is widened whether or not it is read.
    if (argument.hasOneUse() && isa<arith::ExtSIOp>(*argument.user_begin()) &&
        argument.user_begin()->use_empty())
      argument.user_begin()->erase();
    if (!argument.use_empty())
      continue;
    auto view = dyn_cast<ViewType>(argument.getType());
    auto isOnlyHere = [&](Attribute size) {
      return llvm::none_of(kernelOp.getBody()->getArguments(),
                           [&](Value other) {
                             auto type = dyn_cast<ViewType>(other.getType());
                             return other != argument && type &&
                                    llvm::is_contained(type.getExtents(), size);
                           }) &&
             view && llvm::is_contained(view.getExtents(), size);
    };
    SmallVector<Operation *> ownSizes;
    WalkResult isUsed = kernelOp.walk([&](Operation *op) {
      if (auto size = dyn_cast<SizeOp>(op);
          size && isOnlyHere(size.getSizeNameAttr()))
        return WalkResult(success(ownSizes.emplace_back(op)->use_empty()));
      auto define = dyn_cast<DefineOp>(op);
      if (!define || !isOnlyHere(define.getTargetAttr()))
        return WalkResult::advance();
      ownSizes.push_back(op);
      return WalkResult(failure(i < inputs));
    });
    if (isUsed.wasInterrupted() && i >= inputs)
      fail("the output '" + kernelOp.getArgumentName(argument) +
           "' is left out, but only it has a size that the kernel uses");
    if (isUsed.wasInterrupted())
      continue;
    llvm::for_each(ownSizes, std::mem_fn(&Operation::erase));
    kernelOp.eraseArgument(argument);
  }
}

OwningOpRef<ModuleOp> Translator::translate() {
  OwningOpRef<ModuleOp> module = ModuleOp::create(b.getLoc());
  b.setInsertionPointToStart(module->getBody());
  globals = loadFile(sources.getMainFileID());
  if (const Node *kernel = globals ? chooseKernel(*globals) : nullptr)
    translateKernel(*kernel);
  if (hasFailed)
    return nullptr;
  // Constants at the top of the file may have left ops behind.
  while (&module->front() != kernelOp)
    kernelOp->getPrevNode()->erase();
  return failed(verify(*module)) ? nullptr : std::move(module);
}

OwningOpRef<ModuleOp> attn::translateSource(llvm::SourceMgr &sources,
                                            MLIRContext &context,
                                            const FrontendOptions &options) {
  context.loadDialect<AttnDialect>();
  return Translator(sources, context, options).translate();
}
