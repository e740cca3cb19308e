//===- Draft.cpp - A program while it is being derived --------------------===//

#include "Draft.h"

#include "llvm/ADT/SetOperations.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

Draft::Draft(KernelOp source)
    : source(source),
      module(source->getParentOfType<ModuleOp>().cloneWithoutRegions()) {
  module->getBodyRegion().emplaceBlock();
  for (BlockArgument argument : source.getBody()->getArguments()) {
    types[source.getArgumentName(argument)] = argument.getType();
    if (source.isZeroed(argument))
      zeroed.insert(source.getArgumentName(argument));
  }
}

KernelOp Draft::addKernel(KernelOp like, const Twine &job, KernelOp next) {
  std::string stem = (source.getSymName() + "_" + job).str(), name = stem;
  for (int copy = 2; module->lookupSymbol(name); ++copy)
    name = stem + std::to_string(copy);
  KernelOp kernel = like.clone();
  kernel.setSymName(name);
  kernel.setMerged(false);
  module->insert(next ? next->getIterator() : module->getBody()->end(), kernel);
  return kernel;
}

StringRef Draft::addTensor(const Twine &hint, ViewType type) {
  std::string stem = hint.str(), name = stem;
  for (int copy = 2;
       types.contains(name) || llvm::is_contained(source.getSizeNames(), name);
       ++copy)
    name = stem + "_" + std::to_string(copy);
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
  Type type = types[name] =
      ViewType::get(element.getContext(), element, getType(name).getExtents());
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

static bool isReadIn(KernelOp kernel, StringRef name) {
  Value argument = kernel.findArgument(name);
  return argument &&
         llvm::any_of(argument.getUsers(), llvm::IsaPred<LoadOp, GatherOp>);
}

bool Draft::isRead(StringRef name) {
  return llvm::any_of(getKernels(),
                      [&](KernelOp kernel) { return isReadIn(kernel, name); });
}

void Draft::prune(ArrayRef<StringRef> outputs) {
  SmallVector<KernelOp> kernels = getKernels(), later;
  for (KernelOp kernel : llvm::reverse(kernels)) {
    eraseWrites(kernel, [&](Operation *write) {
      return !llvm::is_contained(outputs, getTarget(write)) &&
             llvm::none_of(later, [&](KernelOp reader) {
               return isReadIn(reader, getTarget(write));
             });
    });
    tidy(kernel);
    later.push_back(kernel);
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
    if (!kernel.findArgument(name))
      kernel.addArgument(name, types.at(name), /*isOutput=*/true);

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
  llvm::StringSet<> stated;
  SmallVector<Attribute> names;
  for (KernelOp kernel : getKernels()) {
    llvm::StringSet<> own;
    for (Operation &op : llvm::make_early_inc_range(*kernel.getBody()))
      if (isa<AssertOp, DefineOp>(op)) {
        StringRef key = isa<AssertOp>(op) ? cast<AssertOp>(op).getMessage()
                                          : cast<DefineOp>(op).getTarget();
        stated.contains(key) ? op.erase() : (void)own.insert(key);
      }
    stated.insert_range(own.keys());
    tidy(kernel);
    bool isFirst = names.empty(), isLast = !kernel->getNextNode();
    declareArguments(kernel, isFirst ? inputs : ArrayRef<StringRef>(),
                     llvm::filter_to_vector(outputs, [&](StringRef name) {
                       return isLast &&
                              llvm::none_of(listWrites(*module),
                                            [&](Operation *write) {
                                              return getTarget(write) == name;
                                            });
                     }));
    names.push_back(FlatSymbolRefAttr::get(kernel));
  }
  auto b = OpBuilder::atBlockEnd(module->getBody());
  ProgramOp::create(b, source.getLoc(), source.getSymName(),
                    b.getStrArrayAttr(inputs), b.getStrArrayAttr(outputs),
                    b.getArrayAttr(names), replays, nullptr);
  return std::move(module);
}

OwningOpRef<ModuleOp> Draft::finishAsItIs(ArrayRef<StringRef> givenInputs) {
  SetVector<StringRef> inputs(llvm::from_range, givenInputs), outputs;
  for (KernelOp kernel : getKernels()) {
    for (StringRef name : kernel.getNames().getAsValueRange<StringAttr>())
      if (!outputs.contains(name) && isReadIn(kernel, name))
        inputs.insert(name);
    for (Operation *write : listWrites(kernel)) {
      // No finished kernel may store to what it loads.
      if (StringRef name = getTarget(write); isReadIn(kernel, name))
        write->setOperand(1, getTensorLike(write->getOperand(1),
                                           addTensor(name, getType(name))));
      outputs.insert(getTarget(write));
      if (isAdding(write))
        zeroed.insert(getTarget(write));
    }
  }
  return finish(inputs.getArrayRef(), outputs.getArrayRef(), 0);
}
