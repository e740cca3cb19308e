//===- Draft.cpp - A program while it is being derived --------------------===//

#include "Draft.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

Draft::Draft(KernelOp source, const GradientOptions &options)
    : source(source), options(options),
      module(source->getParentOfType<ModuleOp>().cloneWithoutRegions()) {
  module->getBodyRegion().emplaceBlock();
  for (BlockArgument argument : source.getBody()->getArguments()) {
    StringRef name = source.getArgumentName(argument);
    (source.isOutput(argument) ? sourceOutputs : sourceInputs).push_back(name);
    types[name] = argument.getType();
    if (source.isZeroed(argument))
      zeroed.insert(name);
  }
}

KernelOp Draft::addKernel(KernelOp like, const Twine &job) {
  std::string stem = (source.getSymName() + "_" + job).str(), name = stem;
  for (int copy = 2; module->lookupSymbol(name); ++copy)
    name = stem + std::to_string(copy);
  KernelOp kernel = like.clone();
  kernel.setSymName(name);
  kernel.setMerged(false);
  kernel.removeRunsAttr();
  module->push_back(kernel);
  return kernel;
}

static void keepWrites(KernelOp kernel, ArrayRef<StringRef> targets) {
  eraseWrites(kernel, [&](Operation *write) {
    return !llvm::is_contained(targets, getTarget(write));
  });
}

KernelOp Draft::addKernelBefore(KernelOp like, const Twine &job,
                                ArrayRef<StringRef> targets) {
  KernelOp kernel = addKernel(like, job);
  kernel->moveBefore(like);
  keepWrites(kernel, targets);
  return kernel;
}

StringRef Draft::addTensor(const Twine &hint, Type element,
                           ArrayRef<Attribute> extents) {
  std::string stem = hint.str(), name = stem;
  for (int copy = 2;
       types.contains(name) || llvm::is_contained(source.getSizeNames(), name);
       ++copy)
    name = stem + "_" + std::to_string(copy);
  Type type = ViewType::get(element.getContext(), element, extents);
  return types.insert({name, type}).first->getKey();
}

Value Draft::getTensor(KernelOp kernel, StringRef name) {
  Value argument = kernel.findArgument(name);
  return argument ? argument
                  : kernel.addArgument(name, types.at(name), /*isOutput=*/true);
}

Value Draft::getTensorLike(Value like, StringRef name) {
  Value tensor = getTensor(cast<KernelOp>(getOwner(getStorage(like))), name);
  auto paged = like.getDefiningOp<PagedOp>();
  if (!paged)
    return tensor;
  OpBuilder b(paged);
  return PagedOp::create(b, paged.getLoc(), tensor, paged.getTable(),
                         paged.getPageSizeAttr());
}

void Draft::retype(StringRef name, Type element) {
  setType(name, element, getType(name).getExtents());
}

void Draft::reshape(StringRef name, ArrayRef<Attribute> extents) {
  setType(name, getType(name).getElementType(), extents);
}

void Draft::setType(StringRef name, Type element, ArrayRef<Attribute> extents) {
  Type type = types[name] =
      ViewType::get(element.getContext(), element, extents);
  for (KernelOp kernel : getKernels())
    if (Value argument = kernel.findArgument(name))
      argument.setType(type);
}

Attribute Draft::getExtent(Value value) {
  if (auto size = value.getDefiningOp<SizeOp>())
    return size.getSizeNameAttr();
  ScalarBuilder b(value.getLoc(), value.getContext());
  if (std::optional<double> number = getConstantNumber(value))
    return b.getI64IntegerAttr(
        static_cast<int64_t>(std::clamp<double>(*number, 0, INT32_MAX)));
  return nameSize(value);
}

StringAttr Draft::nameSize(Value value) {
  ScalarBuilder b(value.getLoc(), value.getContext());
  b.setInsertionPointAfterValue(value);
  StringAttr name = b.getStringAttr("extent " + Twine(extents++) + " of " +
                                    source.getSymName());
  DefineOp::create(b, name, b.max(value, 0));
  return name;
}

void Draft::pin(Value item) {
  std::optional<OpenSize> open = getDomain(item).getOpen();
  SmallVector<KernelOp> kernels = getKernels();
  bool isSmall = open == OpenSize::Block || getDomain(item).getDivides();
  if (StringAttr axis = getAxis(item); axis && open)
    for (KernelOp kernel : llvm::drop_begin(kernels))
      pinAxis(kernel, axis, isSmall ? kGradientBlock : 128);
}

/// The tensors that the kernels within `root` load or gather from.
static SmallVector<StringRef> listRead(Operation *root) {
  SmallVector<StringRef> names;
  for (KernelOp kernel : listOps<KernelOp>(root))
    for (BlockArgument argument : kernel.getBody()->getArguments())
      if (llvm::any_of(argument.getUsers(), llvm::IsaPred<LoadOp, GatherOp>))
        names.push_back(kernel.getArgumentName(argument));
  return names;
}

SmallVector<StringRef> Draft::findRead(ArrayRef<StringRef> names) {
  SmallVector<StringRef> read = listRead(*module);
  return llvm::filter_to_vector(
      names, [&](StringRef name) { return llvm::is_contained(read, name); });
}

void Draft::prune(ArrayRef<StringRef> outputs) {
  SmallVector<KernelOp> kernels = getKernels();
  SmallVector<StringRef> needed(outputs);
  for (KernelOp kernel : llvm::reverse(kernels)) {
    keepWrites(kernel, needed);
    tidy(kernel);
    needed.append(listRead(kernel));
  }
}

/// Keeps the inputs and outputs of the program in any case, since they give the
/// sizes.
void Draft::declareArguments(KernelOp kernel, ArrayRef<StringRef> inputs,
                             ArrayRef<StringRef> outputs) {
  llvm::StringSet<> written;
  for (Operation *write : listWrites(kernel))
    written.insert(getTarget(write));
  for (QueueOp queue : listOps<QueueOp>(kernel))
    written.insert(kernel.getArgumentName(queue.getView()));
  for (StringRef name : llvm::concat<const StringRef>(inputs, outputs))
    getTensor(kernel, name);

  kernel.removeZeroedAttr();
  for (BlockArgument old : llvm::to_vector(kernel.getBody()->getArguments())) {
    StringRef name = kernel.getArgumentName(old);
    bool isOutput = written.contains(name) || llvm::is_contained(outputs, name);
    if (!old.use_empty() || isOutput || llvm::is_contained(inputs, name))
      old.replaceAllUsesWith(kernel.addArgument(name, old.getType(), isOutput));
    kernel.eraseArgument(old);
  }
  for (BlockArgument argument : kernel.getBody()->getArguments())
    if (kernel.isOutput(argument) &&
        zeroed.contains(kernel.getArgumentName(argument)))
      kernel.markZeroed(argument);

  kernel.declareSizes();
}

OwningOpRef<ModuleOp> Draft::finish(ArrayRef<StringRef> inputs,
                                    ArrayRef<StringRef> outputs,
                                    unsigned replays) {
  SmallVector<KernelOp> kernels = getKernels();
  for (auto [i, kernel] : llvm::enumerate(kernels))
    if (!getWork(kernel) && getKernels().size() > 1) {
      replays -= i < replays;
      kernel.erase();
    }
  // One kernel is enough to state each condition.
  llvm::StringMap<KernelOp> statedBy;
  SmallVector<Attribute> names;
  for (KernelOp kernel : getKernels()) {
    for (Operation &op : llvm::make_early_inc_range(*kernel.getBody()))
      if (isa<AssertOp, DefineOp>(op)) {
        StringRef key = isa<AssertOp>(op) ? cast<AssertOp>(op).getMessage()
                                          : cast<DefineOp>(op).getTarget();
        if (statedBy.try_emplace(key, kernel).first->second != kernel)
          op.erase();
      }
    tidy(kernel);
    bool isFirst = names.empty(), isLast = !kernel->getNextNode();
    declareArguments(kernel, isFirst ? inputs : ArrayRef<StringRef>(),
                     llvm::filter_to_vector(outputs, [&](StringRef name) {
                       return isLast && findWrites(*module, name).empty();
                     }));
    names.push_back(FlatSymbolRefAttr::get(kernel));
  }
  auto b = OpBuilder::atBlockEnd(module->getBody());
  ProgramOp::create(b, source.getLoc(), source.getSymName(),
                    b.getStrArrayAttr(inputs), b.getStrArrayAttr(outputs),
                    b.getArrayAttr(names), replays, nullptr);
  return std::move(module);
}

OwningOpRef<ModuleOp> Draft::finishAsItIs() {
  SetVector<StringRef> inputs(llvm::from_range, sourceInputs), outputs;
  for (KernelOp kernel : getKernels()) {
    SmallVector<StringRef> read = listRead(kernel);
    for (StringRef name : read)
      if (!outputs.contains(name))
        inputs.insert(name);
    for (Operation *write : listWrites(kernel)) {
      // No finished kernel may store to what it loads.
      if (StringRef name = getTarget(write); llvm::is_contained(read, name)) {
        StringRef own = addTensor(name, getType(name).getElementType(),
                                  getType(name).getExtents());
        write->setOperand(1, getTensorLike(write->getOperand(1), own));
      }
      outputs.insert(getTarget(write));
      if (isAdding(write))
        zeroed.insert(getTarget(write));
    }
  }
  return finish(inputs.getArrayRef(), outputs.getArrayRef());
}
