//===- FirstKernels.cpp - Helpers that run before a kernel ----------------===//

#include "FirstKernels.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Analysis/Describe.h"

using namespace mlir;
using namespace mlir::attn;

LogicalResult attn::forEachCandidate(ModuleOp module, StringRef pass,
                                     function_ref<void(KernelOp)> visit) {
  SmallVector<KernelOp> kernels = getKernels(module);
  if (kernels.size() > 1 && !getProgram(module))
    return success();
  for (KernelOp kernel : kernels) {
    if (failed(kernel.expectStage(KernelStage::Open, pass)))
      return failure();
    visit(kernel);
  }
  return success();
}

ProgramOp attn::getOrMakeProgram(KernelOp kernel) {
  if (ProgramOp program = getProgram(kernel->getParentOfType<ModuleOp>()))
    return program;
  OpBuilder b = OpBuilder::atBlockEnd(kernel->getBlock());
  auto all = llvm::to_vector(kernel.getNames().getAsValueRange<StringAttr>());
  size_t inputs = kernel.getInputCount();
  return ProgramOp::create(
      b, kernel.getLoc(), kernel.getSymName(),
      b.getStrArrayAttr(ArrayRef(all).take_front(inputs)),
      b.getStrArrayAttr(llvm::filter_to_vector(ArrayRef(all).drop_front(inputs),
                                               std::not_fn(holdsParts))),
      b.getArrayAttr(FlatSymbolRefAttr::get(kernel)), 0, nullptr);
}

KernelOp attn::insertFirstKernel(KernelOp kernel, Location loc,
                                 const Twine &suffix, Schedule schedule) {
  auto module = kernel->getParentOfType<ModuleOp>();
  std::string name = (kernel.getSymName() + suffix).str();
  while (module.lookupSymbol(name))
    name += "_";
  // It runs once, before all the kernels that take turns.
  SmallVector<KernelOp> kernels = getKernels(module);
  for (auto *at = llvm::find(kernels, kernel);
       at != kernels.begin() && kernel.getRuns() &&
       at[-1].getRuns() == kernel.getRuns();)
    kernel = *--at;
  OpBuilder b(kernel);
  auto first = KernelOp::create(b, loc, name, b.getStrArrayAttr({}), 0,
                                kernel.getUnsignedNamesAttr());
  // These serve dots and softmaxes, of which it has none.
  schedule.rotate = schedule.pingPong = schedule.guard = 0;
  first.setScheduleAttr(ScheduleAttr::get(b.getContext(), schedule));
  b.createBlock(&first.getRegion());
  YieldOp::create(b, loc);

  ProgramOp program = getOrMakeProgram(kernel);
  SmallVector<Attribute> order(program.getKernels().getValue());
  auto *place = llvm::find(order, FlatSymbolRefAttr::get(kernel));
  if (place - order.begin() < program.getReplays())
    program.setReplays(program.getReplays() + 1);
  order.insert(place, FlatSymbolRefAttr::get(first));
  program.setKernelsAttr(b.getArrayAttr(order));
  return first;
}

bool attn::isLoopNumber(Value value) {
  return getDomain(value) && value.getType().isInteger();
}

bool attn::isPortable(Value tile) {
  return llvm::all_of(
      getSources(tile, llvm::IsaPred<BlockArgument>), [&](Value source) {
        Operation *op = getOwner(source);
        if (auto kernel = dyn_cast<KernelOp>(op))
          return !kernel.isOutput(source);
        return (!getAxis(source) || hasAxis(tile.getType(), getAxis(source))) &&
               (getDomain(source) || op->hasTrait<OpTrait::Elementwise>() ||
                isa<arith::ConstantOp, SizeOp, RangeOp, ShiftOp, IotaOp,
                    PagedOp, LoadOp, GatherOp, BroadcastOp, TransposeOp>(op));
      });
}

void attn::importArguments(LazyCopy &copy, KernelOp first,
                           const ValueSet &sources) {
  for (Value source : sources)
    if (auto kernel = dyn_cast<KernelOp>(getOwner(source)))
      copy.mapping.map(source,
                       first.addArgument(kernel.getArgumentName(source),
                                         source.getType(), /*isOutput=*/false));
  for (Value source : sources)
    if (auto paged = source.getDefiningOp<PagedOp>())
      copy.clone(paged);
}
