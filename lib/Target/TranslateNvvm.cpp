//===- TranslateNvvm.cpp - From the NVVM dialect to PTX, through LLVM -----===//

#include "Backend.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <future>

using namespace mlir;
using namespace mlir::attn;

static std::unique_ptr<llvm::TargetMachine>
createTargetMachine(attnrt::Target gpu) {
  static const llvm::Triple triple("nvptx64-nvidia-cuda");
  static const llvm::Target *target = [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    std::string error;
    return llvm::TargetRegistry::lookupTarget(triple, error);
  }();
  return std::unique_ptr<llvm::TargetMachine>(target->createTargetMachine(
      triple, gpu.getName(), gpu.capability > 90 ? "+ptx90" : "+ptx86", {},
      std::nullopt));
}

static void optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  llvm::PassBuilder builder(&machine);
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  // The loops are shaped already, so a few passes do. Hoisting is left to
  // ptxas, which knows when registers run out.
  llvm::ModulePassManager passes;
  llvm::cantFail(builder.parsePassPipeline(
      passes,
      "function(lower-expect,sroa,early-cse,instcombine<no-verify-fixpoint>,"
      "simplifycfg,sccp,"
      "correlated-propagation,loop(indvars,loop-deletion),adce,simplifycfg,"
      "instcombine<no-verify-fixpoint>)"));
  passes.run(module, modules);
}

static void addAttributes(llvm::Module &module) {
  // MLIR cannot say that an instruction involves the whole warp, and LLVM must
  // not put one under a new branch.
  for (llvm::Function &function : module)
    for (llvm::Instruction &instruction : llvm::instructions(function))
      if (auto *call = dyn_cast<llvm::CallInst>(&instruction);
          call && call->isInlineAsm()) {
        call->setDoesNotThrow();
        if (cast<llvm::InlineAsm>(call->getCalledOperand())->hasSideEffects()) {
          call->setConvergent();
        } else {
          // Inputs never change, so a load from one is a pure function of its
          // address.
          call->setDoesNotAccessMemory();
          call->addFnAttr(llvm::Attribute::WillReturn);
        }
      }
  // A table would be fetched from memory before any role could start.
  for (llvm::Function &function : module)
    if (!function.isDeclaration())
      function.addFnAttr("no-jump-tables", "true");
}

/// ptxas turns `(p ? x : 0) & y` into an AND with a mask of p. It makes that
/// mask once, in the first block that wants it, and uses it in blocks that can
/// run without that one. So such a select gets a zero that ptxas cannot see.
static void hideSelectedZeros(llvm::Function &function) {
  auto isAnd = [](llvm::User *user) {
    return llvm::Operator::getOpcode(user) == llvm::Instruction::And;
  };
  for (llvm::Instruction &select : llvm::instructions(function)) {
    if (!isa<llvm::SelectInst>(select) || !select.getType()->isIntegerTy(32) ||
        llvm::none_of(select.users(), isAnd))
      continue;
    llvm::IRBuilder<> b(&select);
    // A grid has one axis.
    for (llvm::Use &choice : select.operands())
      if (choice == b.getInt32(0))
        choice.set(b.CreateSub(
            b.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_nctaid_z, {}),
            b.getInt32(1)));
  }
}

static std::string emitText(llvm::Module &module, attnrt::Target gpu,
                            bool toPtx) {
  std::unique_ptr<llvm::TargetMachine> machine = createTargetMachine(gpu);
  module.setTargetTriple(machine->getTargetTriple());
  module.setDataLayout(machine->createDataLayout());
  addAttributes(module);
  optimize(module, *machine);
  if (toPtx) {
    llvm::for_each(module, hideSelectedZeros);
    // The loops are shaped already, and unrolling makes the helper warps spill.
    module.appendModuleInlineAsm(".pragma \"nounroll\";");
  }

  SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  llvm::legacy::PassManager codegen;
  if (!toPtx)
    module.print(stream, nullptr);
  else if (!machine->addPassesToEmitFile(codegen, stream, nullptr,
                                         llvm::CodeGenFileType::AssemblyFile))
    codegen.run(module);
  return std::string(text);
}

/// All pieces start with the same declarations, and each numbers its source
/// files from 1.
static std::string joinPtx(ArrayRef<std::string> pieces) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  unsigned files = 0;
  for (StringRef piece : pieces) {
    unsigned earlier = files, number = 0;
    if (!text.empty())
      piece = piece.substr(piece.find(".visible .entry"));
    for (StringRef line : llvm::split(piece, '\n')) {
      StringRef rest = line;
      bool isFile = rest.consume_front("\t.file\t");
      files += isFile ? 1 : 0;
      if ((isFile || rest.consume_front("\t.loc\t")) &&
          !rest.consumeInteger(10, number))
        stream << (isFile ? "\t.file\t" : "\t.loc\t") << earlier + number;
      stream << rest << '\n';
    }
  }
  return text;
}

FailureOr<std::string> attn::translateNvvm(ModuleOp module, bool toPtx) {
  PassManager pm(module.getContext());
  pm.enableVerifier(false);
  pm.addPass(LLVM::createDIScopeForLLVMFuncOpPass(
      {LLVM::DIEmissionKind::DebugDirectivesOnly}));
  if (failed(pm.run(module)))
    return failure();
  // Each kernel becomes PTX in a thread and an LLVM context of its own.
  SmallVector<OwningOpRef<LLVM::LLVMFuncOp>> apart;
  for (auto kernel :
       llvm::make_early_inc_range(module.getOps<LLVM::LLVMFuncOp>()))
    if (toPtx && !kernel.isExternal()) {
      kernel->remove();
      apart.emplace_back(kernel);
    }
  apart.resize(std::max<size_t>(apart.size(), 1));
  // LLVM would give a later chip instructions that the target lacks.
  attnrt::Target target = getAssemblyTarget(module),
                 gpu{getChip(module).hasTma && target.capability == 90
                         ? 90
                         : getChip(module).capability};
  SmallVector<std::future<std::string>> pieces;
  for (OwningOpRef<LLVM::LLVMFuncOp> &kernel : apart) {
    if (kernel)
      module.push_back(*kernel);
    auto context = std::make_shared<llvm::LLVMContext>();
    std::unique_ptr<llvm::Module> own =
        translateModuleToLLVMIR(module, *context);
    if (kernel)
      kernel.release().erase();
    if (!own)
      return failure();
    pieces.push_back(std::async(
        std::launch::async, [context, toPtx, gpu, own = own.release()] {
          return emitText(*std::unique_ptr<llvm::Module>(own), gpu, toPtx);
        }));
  }
  auto texts =
      llvm::map_to_vector(pieces, std::mem_fn(&std::future<std::string>::get));
  if (!toPtx)
    return texts[0];
  // PTX for a name that ends in "a" is taken only for that very target.
  std::string ptx = joinPtx(texts), own = ".target " + gpu.getName();
  return gpu.getName().ends_with('a')
             ? ptx.replace(ptx.find(own), own.size(),
                           ".target " + target.getName())
             : ptx;
}
