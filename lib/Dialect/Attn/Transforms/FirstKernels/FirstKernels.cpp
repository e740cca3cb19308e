//===- FirstKernels.cpp - Helpers that run before a kernel ----------------===//

#include "FirstKernels.h"

#include "attn/Dialect/Attn/Analysis/Describe.h"

using namespace mlir;
using namespace mlir::attn;

SmallVector<KernelOp> FirstKernels::listCandidates(ModuleOp module) {
  SmallVector<KernelOp> kernels = getKernels(module);
  if (kernels.size() > 1 && !getProgram(module))
    kernels.clear();
  return kernels;
}

ProgramOp FirstKernels::makeProgram() {
  OpBuilder b = OpBuilder::atBlockEnd(kernel->getBlock());
  auto all = llvm::to_vector(names.getAsValueRange<StringAttr>());
  return ProgramOp::create(
      b, kernel.getLoc(), kernel.getSymName(),
      b.getStrArrayAttr(ArrayRef(all).take_front(inputs)),
      b.getStrArrayAttr(llvm::filter_to_vector(ArrayRef(all).drop_front(inputs),
                                               std::not_fn(holdsParts))),
      b.getArrayAttr(FlatSymbolRefAttr::get(kernel)), 0, nullptr);
}

KernelOp FirstKernels::add(Location loc, StringRef suffix,
                           const Schedule &schedule) {
  auto module = kernel->getParentOfType<ModuleOp>();
  std::string name = (kernel.getSymName() + suffix).str();
  while (module.lookupSymbol(name))
    name += "_";
  OpBuilder b(kernel);
  auto first = KernelOp::create(b, loc, name, b.getStrArrayAttr({}), 0,
                                kernel.getUnsignedNamesAttr());
  first.setScheduleAttr(ScheduleAttr::get(b.getContext(), schedule));
  b.createBlock(&first.getRegion());
  YieldOp::create(b, loc);

  ProgramOp program = getProgram(module);
  program = program ? program : makeProgram();
  SmallVector<Attribute> order(program.getKernels().getValue());
  auto *place = llvm::find(order, FlatSymbolRefAttr::get(kernel));
  if (place - order.begin() < program.getReplays())
    program.setReplays(program.getReplays() + 1);
  order.insert(place, FlatSymbolRefAttr::get(first));
  program.setKernelsAttr(b.getArrayAttr(order));
  return first;
}
