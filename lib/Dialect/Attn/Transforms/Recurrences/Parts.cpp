//===- Parts.cpp - The kernels that one kernel is cut into ----------------===//
//
// A part is a copy of the kernel that has only some of its writes. A value goes
// from one part to the next through a temporary, with a place for each block.
// It is stored whole, so that TMA can copy it even for a sequence's last block.
//
//===----------------------------------------------------------------------===//

#include "Parts.h"

#include "../FirstKernels/FirstKernels.h"
#include "attn/Dialect/Attn/Analysis/Overlap.h"
#include "attn/Dialect/Attn/Transforms/Ordinals.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

using namespace mlir;
using namespace mlir::attn;

ForOp attn::findOnlyLoop(KernelOp kernel) {
  auto loops = llvm::filter_to_vector(listOps<ForOp>(kernel), [](ForOp loop) {
    return !loop->getParentOfType<ForOp>();
  });
  return loops.size() == 1 && isa<ForallOp>(loops[0]->getParentOp()) ? loops[0]
                                                                     : ForOp();
}

Parts::Parts(KernelOp rest) : rest(rest), program(getOrMakeProgram(rest)) {
  // One tuning file then serves a forward pass with a gradient and without.
  StringRef name = rest.getSymName();
  stem = name == (program.getTitle() + "_forward").str() ? program.getTitle()
                                                         : name;
  for (Value argument : rest.getBody()->getArguments())
    if (!rest.isOutput(argument) || argument.use_empty())
      idle.push_back(rest.getArgumentName(argument));
}

StoreOp Parts::keep(Value value) {
  ForOp loop = findOnlyLoop(rest);
  TileBuilder b(value.getLoc(), rest), host(loop.getLoc(), loop->getParentOp());
  b.setInsertionPointAfterValue(value);
  bool isOfBlock = isDefinedIn(value, loop);
  Numbering place =
      numberItems(b, host,
                  join(getLoopIndices(loop, /*parallel=*/true),
                       loop.getItems().take_front(isOfBlock ? 1 : 0)));
  StringAttr count =
      b.getStringAttr((isOfBlock ? "blocks of " : "iterations of ") + stem);
  if (!llvm::is_contained(rest.getSizeNames(), count.getValue()))
    DefineOp::create(host, count, place.count);

  Type type = value.getType();
  Values indices{place.number};
  SmallVector<Attribute> extents{count};
  for (int64_t size : {getRows(type), getCols(type)})
    if (size > 1 || (isTile(type) && getRows(type) * getCols(type) == 1 &&
                     indices.size() == 1)) {
      indices.push_back(b.wholeRange(b.i64(0), size));
      extents.push_back(b.getI64IntegerAttr(size));
    }
  StringAttr name = temporaries.emplace_back(
      b.getStringAttr(stem + ".kept" + Twine(temporaries.size())));
  Value view = rest.addArgument(
      name, ViewType::get(b.getContext(), getElementTypeOrSelf(type), extents),
      /*isOutput=*/true);
  auto store = StoreOp::create(b, value, view, indices);
  store.setTape(true);
  return store;
}

void Parts::add(StringRef job, const Writes &writes, ValueRange values) {
  auto stores = llvm::map_to_vector(values, [&](Value value) {
    // A tape that the part writes anyway serves as well.
    for (Operation *user : value.getUsers())
      if (auto tape = dyn_cast<StoreOp>(user);
          tape && tape.getTape() && llvm::is_contained(writes, user) &&
          tape.getView().hasOneUse() &&
          user->getBlock() == value.getParentBlock() &&
          llvm::none_of(value.getUsers(), [&](Operation *other) {
            return user->getBlock()
                ->findAncestorOpInBlock(*other)
                ->isBeforeInBlock(user);
          }))
        return tape;
    return keep(value);
  });
  Writes all = listWrites(rest);
  KernelOp part = kernels.emplace_back(rest.clone());
  part.setSymName(stem + "_" + job.str());
  for (auto [old, own] : llvm::zip(all, listWrites(part)))
    if (!llvm::is_contained(writes, old) && !llvm::is_contained(stores, old))
      own->erase();
  OpBuilder(rest).insert(part);

  for (Operation *write : writes)
    if (!llvm::is_contained(stores, write))
      write->erase();
  for (StoreOp store : stores) {
    auto output = cast<BlockArgument>(store.getView());
    Value value = store.getValue();
    OpBuilder b(store);
    value.replaceAllUsesWith(LoadOp::create(
        b, store.getLoc(), value.getType(),
        rest.addArgument(rest.getArgumentName(output), output.getType(),
                         /*isOutput=*/false),
        store.getIndices()));
    store.erase();
    rest.eraseArgument(output);
  }
  tidy(rest);
}

ArrayRef<KernelOp> Parts::prune() {
  DenseSet<StringRef> unread(llvm::from_range, temporaries);
  for (KernelOp kernel : llvm::reverse(kernels)) {
    eraseWrites(kernel, [&](Operation *write) {
      return unread.contains(kernel.getArgumentName(write->getOperand(1)));
    });
    tidy(kernel);
    for (LoadOp load : listOps<LoadOp>(kernel))
      unread.erase(kernel.getArgumentName(load.getView()));
  }
  llvm::erase_if(kernels, [](KernelOp kernel) {
    return !getWork(kernel) && (kernel.erase(), true);
  });
  return kernels;
}

KernelOp Parts::addCopy(KernelOp kernel, KernelOp last, StringRef job) {
  auto copy = cast<KernelOp>(OpBuilder(last->getNextNode()).clone(*kernel));
  copy.setSymName(stem + "_" + job.str());
  return *kernels.insert(llvm::find(kernels, last) + 1, copy);
}

StringAttr Parts::nameSize(StringRef role) {
  return StringAttr::get(rest.getContext(),
                         role + " " + Twine(sizes++) + " of " + stem);
}

void Parts::finish() {
  DenseSet<StringRef> stated;
  llvm::StringMap<int> copies;
  SmallVector<Attribute> names;
  for (KernelOp kernel : kernels) {
    // The first to have a condition states it for all.
    for (Operation &op : llvm::make_early_inc_range(*kernel.getBody()))
      if (isa<AssertOp>(op)
              ? !names.empty()
              : isa<DefineOp>(op) &&
                    !stated.insert(cast<DefineOp>(op).getTarget()).second)
        op.erase();
    tidy(kernel);
    for (BlockArgument argument :
         llvm::to_vector(kernel.getBody()->getArguments()))
      if (argument.use_empty() &&
          !(names.empty() &&
            llvm::is_contained(idle, kernel.getArgumentName(argument))))
        kernel.eraseArgument(argument);
    kernel.declareSizes();
    if (int copy = ++copies[kernel.getSymName()]; copy > 1)
      kernel.setSymName((kernel.getSymName() + Twine(copy)).str());
    names.push_back(FlatSymbolRefAttr::get(kernel));
  }
  SmallVector<Attribute> order(program.getKernels().getValue());
  auto *place = llvm::find(order, FlatSymbolRefAttr::get(rest));
  if (place - order.begin() < program.getReplays())
    program.setReplays(program.getReplays() + names.size() - 1);
  order.insert(order.erase(place), names.begin(), names.end());
  program.setKernelsAttr(ArrayAttr::get(rest.getContext(), order));
  rest.erase();
}

/// The loads and stores of the tensor `name`, if all are of a tile that lies
/// along its last two axes.
static SmallVector<Operation *> listTileAccesses(ModuleOp module,
                                                 StringRef name) {
  SmallVector<Operation *> accesses;
  for (KernelOp kernel : getKernels(module))
    if (Value view = kernel.findArgument(name))
      llvm::append_range(accesses, view.getUsers());
  return llvm::all_of(
             accesses,
             [](Operation *op) {
               return isa<LoadOp, StoreOp>(op) &&
                      getRangeAxes(op->getOperands().take_back(2)).size() == 2;
             })
             ? accesses
             : SmallVector<Operation *>();
}

void attn::transposeTemporaries(ModuleOp module, KernelOp writer) {
  for (StoreOp store : listOps<StoreOp>(writer)) {
    StringRef name = writer.getArgumentName(store.getView());
    // Threads store f32 either way.
    if (!isResultOf<TransposeOp>(store.getValue()) ||
        store.getView().getType().getElementType().isF32() ||
        llvm::is_contained(
            getProgram(module).getOutputs().getAsValueRange<StringAttr>(),
            name))
      continue;
    SmallVector<Operation *> accesses = listTileAccesses(module, name);
    if (accesses.empty())
      continue;
    for (Operation *op : accesses) {
      TileBuilder b(op->getLoc(), op);
      Values operands = op->getOperands();
      std::swap(operands.end()[-1], operands.end()[-2]);
      if (isa<StoreOp>(op))
        operands[0] = b.transposed(operands[0]);
      op->setOperands(operands);
      if (auto load = dyn_cast<LoadOp>(op)) {
        load.getResult().setType(getTransposedType(load.getType()));
        b.setInsertionPointAfter(op);
        auto back = TransposeOp::create(b, load);
        load.getResult().replaceAllUsesExcept(back, back);
      }
    }
    ViewType type = store.getView().getType();
    SmallVector<Attribute> extents(type.getExtents());
    std::swap(extents.end()[-1], extents.end()[-2]);
    for (KernelOp kernel : getKernels(module))
      if (Value view = kernel.findArgument(name))
        view.setType(
            ViewType::get(type.getContext(), type.getElementType(), extents));
  }
}
