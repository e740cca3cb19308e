//===- KernelAbi.cpp - A kernel's function and its parameters -------------===//

#include "KernelAbi.h"

#include "attn/Dialect/Hopper/Transforms/Resources.h"

using namespace mlir;
using namespace mlir::hopper;

constexpr StringLiteral kSharedSymbol = "attn_shared";
/// On chips with TMA, dynamic shared memory follows the kilobyte that the
/// system reserves.
constexpr int64_t kSharedBase = 1024;

void KernelAbi::addParameters() {
  auto addParameter = [&](Type type) {
    return b.entry->addArgument(type, kernel.getLoc());
  };
  for (StringRef name : kernel.getSizeNames())
    sizes[name] = b.widen(addParameter(b.getI32Type()));
  for (Value argument : kernel.getBody()->getArguments()) {
    auto type = dyn_cast<attn::ViewType>(argument.getType());
    if (!type) {
      bool isFlag = argument.getType().isInteger(1);
      scalars[argument] = isFlag ? b.ne(addParameter(b.getI32Type()), 0)
                                 : addParameter(argument.getType());
      continue;
    }
    View &view = views[argument];
    view.address = addParameter(b.getI64Type());
    for (auto [axis, extent] : llvm::enumerate(type.getExtents())) {
      view.strides.push_back(axis + 1 < type.getRank()
                                 ? addParameter(b.getI64Type())
                                 : b.i64(type.getElementBytes()));
      auto name = dyn_cast<StringAttr>(extent);
      view.extents.push_back(name ? sizes[name]
                                  : b.i64(cast<IntegerAttr>(extent).getInt()));
    }
  }
  if (kernel.getRuns())
    run = addParameter(b.getI32Type());
  counters = addParameter(LLVM::LLVMPointerType::get(b.getContext(), 1));
}

void KernelAbi::finish() {
  LLVM::ReturnOp::create(b, ValueRange());
  function.setFunctionType(LLVM::LLVMFunctionType::get(
      function.getFunctionType().getReturnType(),
      llvm::to_vector(b.entry->getArgumentTypes())));
  for (unsigned i = 0; i < launch.maps.size(); ++i) {
    function.setArgAttr(
        i, "llvm.byval",
        TypeAttr::get(LLVM::LLVMArrayType::get(b.getI8Type(), 128)));
    function.setArgAttr(i, "llvm.align", b.getI64IntegerAttr(64));
    function.setArgAttr(i, "nvvm.grid_constant", b.getUnitAttr());
  }
  for (unsigned i = 0; i < sizes.size(); ++i)
    function.setArgAttr(
        launch.maps.size() + i, "llvm.range",
        LLVM::ConstantRangeAttr::get(b.getContext(), APInt(32, 0),
                                     APInt::getSignedMinValue(32)));
  function->setAttr("nvvm.kernel", b.getUnitAttr());
  // Without these two, ptxas ignores setmaxnreg.
  function->setAttr("nvvm.maxntid", b.getDenseI32ArrayAttr({launch.threads}));
  function->setAttr("nvvm.minctasm", b.getI32IntegerAttr(launch.residents));
}

/// For chips with TMA, ptxas fixes its address but will not fold it, which
/// costs a register and work in every block.
void KernelAbi::findSharedMemory() {
  auto module = kernel->getParentOfType<ModuleOp>();
  auto shared = module.lookupSymbol<LLVM::GlobalOp>(kSharedSymbol);
  if (!shared) {
    OpBuilder before(function);
    shared = LLVM::GlobalOp::create(
        before, b.getLoc(), LLVM::LLVMArrayType::get(b.getI8Type(), 0), false,
        LLVM::Linkage::External, kSharedSymbol, Attribute(), 1024, 3);
  }
  Value address = LLVM::AddressOfOp::create(b, shared);
  b.sharedBase = address;
  if (!b.chip->hasTma)
    return;
  b.when(b.unlikely(b.ne(LLVM::PtrToIntOp::create(b, b.getI32Type(), address),
                         kSharedBase)),
         [&] { LLVM::Trap::create(b); });
  b.sharedBase =
      LLVM::IntToPtrOp::create(b, address.getType(), b.i32(kSharedBase));
}

KernelAbi::KernelAbi(ThreadBuilder &b, attn::KernelOp kernel)
    : b(b), kernel(kernel) {
  b.chip = &attn::getChip(kernel);
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    launch.threads = std::max<int>(
        launch.threads, 32 * (role.getFirstWarp() + role.getWarps()));
    launch.roles.push_back(
        {stringifyEnum(role.getKind()), role.getFirstWarp(), role.getWarps()});
  }
  kernel.walk([&](attn::JoinOp merge) {
    launch.parts = attn::getStorage(merge.getWorkspace()).getArgNumber();
  });
  launch.residents = countResidents(kernel);
  Type nothing = LLVM::LLVMVoidType::get(b.getContext());
  function = LLVM::LLVMFuncOp::create(b, attn::getEntryName(kernel),
                                      LLVM::LLVMFunctionType::get(nothing, {}));
  b.entry = b.createBlock(&function.getBody());
  addParameters();
  findSharedMemory();
}

/// The first copy through a map would otherwise wait for memory twice.
void KernelAbi::prefetchTensorMaps() {
  for (Value map : b.entry->getArguments().take_front(launch.maps.size()))
    b.inlinePtx("prefetch.tensormap [$0];", "l", {}, map);
}

Value KernelAbi::getTensorMap(Value view, ValueRange indices, int64_t boxRows,
                              bool adds) {
  attn::TensorMapRecipe recipe{attn::getStorage(view).getArgNumber(),
                               getRowAxis(indices), boxRows, adds};
  size_t index = llvm::find(launch.maps, recipe) - launch.maps.begin();
  if (index < launch.maps.size())
    return b.entry->getArgument(index);
  launch.maps.push_back(recipe);
  return b.entry->insertArgument(
      index, LLVM::LLVMPointerType::get(b.getContext()), kernel.getLoc());
}

Value KernelAbi::getHiddenZero() {
  return b.pin(b.narrow(
      b.shr(LLVM::PtrToIntOp::create(b, b.getI64Type(), counters), 63)));
}
