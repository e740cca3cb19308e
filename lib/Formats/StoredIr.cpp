//===- StoredIr.cpp - Reads the IR that releases wrote --------------------===//
//
// A cubin carries its program as IR, for the interpreter and the emulator. This
// file alone knows how earlier releases wrote that.
//
//===----------------------------------------------------------------------===//

#include "attn/Formats/StoredIr.h"

#include "attn/Dialect/Hopper/IR/HopperDialect.h"
#include "attn/Runtime/Description.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/Regex.h"

using namespace mlir;
using namespace mlir::attn;

/// d18cf07 named a page table in the attributes of each access.
static LogicalResult upgradePaging(KernelOp kernel, Operation *op) {
  auto name =
      dyn_cast_or_null<StringAttr>(op->removeDiscardableAttr("page_table"));
  auto size =
      dyn_cast_or_null<IntegerAttr>(op->removeDiscardableAttr("page_size"));
  if (!name && !size)
    return success();
  Value table = name ? kernel.findArgument(name) : Value();
  auto *view = llvm::find_if(op->getOpOperands(), [](OpOperand &operand) {
    return isa<ViewType>(operand.get().getType()) &&
           isa<BlockArgument>(operand.get());
  });
  if (!size || !table || view == op->getOpOperands().end())
    return op->emitOpError(
        "needs a page size, and a page table of si32 with two axes");
  auto b = OpBuilder::atBlockBegin(kernel.getBody());
  view->set(PagedOp::create(b, op->getLoc(), view->get(), table, size));
  return success();
}

/// 86a05f7 wrote `attn.swapped` where an op now declares `swapped`, and so on.
static void upgradeFlags(Operation *op) {
  for (StringAttr name : op->getName().getAttributeNames())
    if (Attribute value = op->removeDiscardableAttr("attn." + name.str()))
      op->setInherentAttr(name, value);
}

/// Neither release stated a kernel's stage.
static LogicalResult upgradeKernel(KernelOp kernel) {
  kernel.setStage(containsOp<hopper::RoleOp>(kernel) ? KernelStage::Roles
                  : containsOp<hopper::RingOp, hopper::DrainOp>(kernel)
                      ? KernelStage::Async
                  : hasOpenOps(kernel) ? KernelStage::Open
                                       : KernelStage::Sized);
  // d18cf07 called the parts of a split loop the workspace.
  kernel.setNamesAttr(
      cast<ArrayAttr>(kernel.getNames().replace([](StringAttr name) {
        return name == attnrt::kWorkspaceName
                   ? StringAttr::get(name.getContext(), attnrt::kPartsPrefix)
                   : name;
      })));
  for (Operation *op : listOps(kernel))
    if (upgradeFlags(op); failed(upgradePaging(kernel, op)))
      return failure();
  return success();
}

LogicalResult attn::upgradeStoredIr(ModuleOp module) {
  for (KernelOp kernel : module.getOps<KernelOp>())
    if (!kernel.getStage() &&
        (failed(kernel.verifyInvariants()) || failed(upgradeKernel(kernel))))
      return failure();
  return verify(module);
}

OwningOpRef<ModuleOp> attn::parseStoredIr(StringRef text, StringRef name,
                                          llvm::SourceMgr &sources,
                                          MLIRContext &context) {
  // d18cf07 gave the schedule as a string.
  std::string upgraded =
      llvm::Regex("^( *attn\\.kernel .* attributes .*schedule = )\"([^\"]*)\"",
                  llvm::Regex::Newline)
          .sub("\\1#attn.schedule<\\2>", text);
  sources.AddNewSourceBuffer(
      llvm::MemoryBuffer::getMemBufferCopy(upgraded, name), SMLoc());
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(
      sources, ParserConfig(&context, /*verifyAfterParse=*/false));
  if (!module || failed(upgradeStoredIr(*module)))
    return nullptr;
  return module;
}
