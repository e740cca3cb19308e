//===- Backend.cpp - LLVM, ptxas and the disassembler ---------------------===//

#include "Backend.h"

#include "Toolchain.h"

#include "attn/Target/Compiler.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/Regex.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <csignal>
#include <thread>

using namespace mlir;
using namespace mlir::attn;

static std::unique_ptr<llvm::TargetMachine>
createTargetMachine(StringRef architecture) {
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
      triple, architecture, "+ptx86", {}, std::nullopt));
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

FailureOr<std::string> attn::translateNvvm(ModuleOp module,
                                           const Target &target, bool toPtx) {
  PassManager pm(module.getContext());
  pm.enableVerifier(false);
  pm.addPass(LLVM::createDIScopeForLLVMFuncOpPass(
      {LLVM::DIEmissionKind::DebugDirectivesOnly}));
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> translated =
      succeeded(pm.run(module)) ? translateModuleToLLVMIR(module, context)
                                : nullptr;
  if (!translated)
    return failure();
  std::unique_ptr<llvm::TargetMachine> machine =
      createTargetMachine(target.getArchitecture());
  translated->setTargetTriple(machine->getTargetTriple());
  translated->setDataLayout(machine->createDataLayout());
  // MLIR cannot say that an instruction involves the whole warp, and LLVM must
  // not put one under a new branch.
  for (llvm::Function &function : *translated)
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
  for (llvm::Function &function : *translated)
    if (!function.isDeclaration())
      function.addFnAttr("no-jump-tables", "true");
  optimize(*translated, *machine);
  // The loops are shaped already, and unrolling makes the helper warps spill.
  if (toPtx)
    translated->appendModuleInlineAsm(".pragma \"nounroll\";");

  SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  llvm::legacy::PassManager codegen;
  if (!toPtx)
    translated->print(stream, nullptr);
  else if (!machine->addPassesToEmitFile(codegen, stream, nullptr,
                                         llvm::CodeGenFileType::AssemblyFile))
    codegen.run(*translated);
  return std::string(text);
}

static llvm::Expected<std::string> findTool(StringRef name) {
  std::string variable = "ATTN_" + name.upper();
  if (std::optional<std::string> chosen = llvm::sys::Process::GetEnv(variable))
    return *chosen;
  std::string toolkit =
      llvm::sys::Process::GetEnv("CUDA_HOME").value_or("/usr/local/cuda") +
      "/bin";
  for (const SmallVector<StringRef> &folders :
       {SmallVector<StringRef>{ATTN_TOOLCHAIN_BIN}, {}, {toolkit}})
    if (llvm::ErrorOr<std::string> found =
            llvm::sys::findProgramByName(name, folders))
      return *found;
  return llvm::createStringError("found no " + name + " on the PATH or in " +
                                 toolkit + "; install CUDA 13's, or set " +
                                 variable);
}

namespace {
struct TemporaryFile {
  llvm::Error create(StringRef contents) {
    if (std::error_code error =
            llvm::sys::fs::createTemporaryFile("attn", "tmp", path))
      return llvm::createStringError("cannot create a temporary file: " +
                                     error.message());
    remover.setFile(path);
    return llvm::writeToOutput(path, [&](raw_ostream &stream) {
      stream << contents;
      return llvm::Error::success();
    });
  }

  SmallString<128> path;
  llvm::FileRemover remover;
};
} // namespace

/// Runs a tool on `input`. Gives the file that it writes with -o, if
/// `writesFile`, and what it prints.
static llvm::Expected<Assembly>
runTool(StringRef name, SmallVector<StringRef> arguments, StringRef input,
        bool writesFile, const std::atomic<bool> *isCancelled = nullptr) {
  llvm::Expected<std::string> tool = findTool(name);
  if (!tool)
    return tool.takeError();
  TemporaryFile in, out, log;
  for (TemporaryFile *file : {&in, &out, &log})
    if (llvm::Error error = file->create(file == &in ? input : ""))
      return error;
  arguments.insert(arguments.begin(), *tool);
  arguments.push_back(in.path);
  if (writesFile)
    arguments.append({"-o", out.path});
  std::string problem;
  llvm::sys::ProcessInfo child = llvm::sys::ExecuteNoWait(
      *tool, arguments, std::nullopt,
      {StringRef(), log.path.str(), log.path.str()}, 0, &problem);
  int status = -1;
  while (child.Pid != llvm::sys::ProcessInfo::InvalidPid) {
    if (isCancelled && *isCancelled)
      kill(child.Pid, SIGKILL);
    llvm::sys::ProcessInfo ended =
        llvm::sys::Wait(child, /*SecondsToWait=*/0, &problem);
    if (status = ended.ReturnCode;
        ended.Pid != llvm::sys::ProcessInfo::InvalidPid)
      break;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  Assembly result;
  if (llvm::Error error = llvm::joinErrors(
          readFile(out.path, UINT32_MAX).moveInto(result.cubin),
          readFile(log.path, UINT32_MAX).moveInto(result.log)))
    return error;
  if (status != 0)
    return llvm::createStringError(*tool + " failed: " + problem +
                                   StringRef(result.log).take_front(2000));
  return result;
}

/// When it optimises fully, ptxas can run out of predicate registers.
constexpr llvm::StringLiteral kOutOfPredicates = "(C7600)";

llvm::Expected<Assembly> attn::assemble(StringRef ptx, const Target &target,
                                        const std::atomic<bool> *isCancelled) {
  auto run = [&](StringRef level) {
    return runTool("ptxas",
                   {"-arch", target.getArchitecture(), "-v", "-lineinfo",
                    "--split-compile=0", level},
                   ptx, /*writesFile=*/true, isCancelled);
  };
  llvm::Expected<Assembly> assembly = run("-O3");
  if (assembly)
    return assembly;
  std::string problem = toString(assembly.takeError());
  if (!StringRef(problem).contains(kOutOfPredicates))
    return llvm::createStringError(problem);
  assembly = run("-O1");
  if (assembly)
    assembly->log += kOutOfPredicates;
  return assembly;
}

/// The bytes that the helper warps spill, which no dot waits for. Their code
/// follows the instruction that gives most of their registers away.
static int64_t countHelperSpills(StringRef cubin, StringRef entry) {
  constexpr uint64_t kSetRegisters = 0x9C8, kStoreLocal = 0x387,
                     kMostRegisters = 40;
  auto file = llvm::object::ObjectFile::createELFObjectFile({cubin, ""});
  if (!file) {
    llvm::consumeError(file.takeError());
    return 0;
  }
  int64_t bytes = 0;
  bool isHelper = false;
  for (llvm::object::SectionRef section : (*file)->sections()) {
    if (llvm::expectedToOptional(section.getName()) != (".text." + entry).str())
      continue;
    for (StringRef code =
             llvm::expectedToOptional(section.getContents()).value_or("");
         code.size() >= 16; code = code.drop_front(16)) {
      uint64_t low = llvm::support::endian::read64le(code.data()),
               high = llvm::support::endian::read64le(code.data() + 8);
      if ((low & 0xFFF) == kSetRegisters)
        isHelper = (low >> 32 & 0xFF) <= kMostRegisters;
      else if ((low & 0xFFF) == kStoreLocal && isHelper)
        bytes += 4 << (high >> 9 & 3);
    }
  }
  return bytes;
}

int64_t Assembly::countSpilledBytes(StringRef entry) const {
  SmallVector<StringRef> match;
  return llvm::Regex(("properties for " + entry +
                      "\n[^\n]* ([0-9]+) bytes spill stores")
                         .str())
                 .match(log, &match)
             ? std::stoll(match[1].str())
             : 0;
}

/// ptxas counts both of these as success.
SmallVector<std::string> Assembly::findProblems(StringRef entry,
                                                int64_t harmlessBytes) const {
  SmallVector<std::string> problems;
  SmallVector<StringRef> match;
  if (int64_t bytes = countSpilledBytes(entry);
      bytes > 0 && bytes - countHelperSpills(cubin, entry) > harmlessBytes)
    problems.push_back(("this kernel spills " + Twine(bytes) +
                        " bytes of registers, which is slow; smaller tiles, or "
                        "fewer at once, would help")
                           .str());
  if (llvm::Regex(("\\(C75[0-9][0-9]\\)[^\n]*'" + entry + "'").str())
          .match(log, &match))
    problems.push_back(("ptxas serialised this kernel's dots or changed their "
                        "waits, which is slow: " +
                        match[0])
                           .str());
  if (StringRef(log).ends_with(kOutOfPredicates))
    problems.push_back("ptxas could not optimise this kernel, which is slow; "
                       "smaller tiles, or fewer masks at once, would help");
  return problems;
}

llvm::Expected<std::string> attn::disassemble(StringRef cubin) {
  llvm::Expected<Assembly> listing =
      runTool("nvdisasm", {"-c", "-g"}, cubin, /*writesFile=*/false);
  if (!listing)
    return listing.takeError();
  return std::move(listing->log);
}
