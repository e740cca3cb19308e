//===- Retarget.cpp - Compiles a GPU kernel for the host ------------------===//
//
// Each NVVM intrinsic, piece of inline PTX and access to GPU memory becomes a
// call into the emulator. LLVM's JIT compiles everything else as it stands.
//
//===----------------------------------------------------------------------===//

#include "Block.h"

#include "llvm/AsmParser/Parser.h"
#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/IR/DebugInfo.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"

#include <cstring>

using namespace llvm;
using attnemu::Block;
using attnemu::Handler;
using attnemu::Site;
using attnemu::Words;

constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;
/// Enough for the widest wgmma.
constexpr unsigned kMaxWords = 160;

namespace {
struct Program {
  Program(const std::string &llvmIr, const attnrt::Chip &chip);

  std::string llvmIr;
  const attnrt::Chip &chip;
  std::unique_ptr<orc::LLJIT> jit;

private:
  const Site *addSite(Instruction *instruction, Handler handler);
  void emitCall(IRBuilder<> &b, const Site *site);
  void replace(Instruction *instruction, const Site *site);
  void retarget(Function &function);

  std::deque<Site> sites;
  Value *words = nullptr;
};
} // namespace

template <typename T>
static T unwrap(Expected<T> value) {
  if (!value)
    attnrt::fail("the emulator cannot compile this kernel: ",
                 toString(value.takeError()));
  return std::move(*value);
}

static StringRef getPtx(const Value *value) {
  const auto *call = dyn_cast<CallInst>(value);
  return call && call->isInlineAsm()
             ? cast<InlineAsm>(call->getCalledOperand())->getAsmString()
             : "";
}

static Handler findAccess(Instruction *access, unsigned space) {
  auto bytes = static_cast<uint32_t>(
      access->getDataLayout().getTypeStoreSize(access->getAccessType()));
  if (auto *atomic = dyn_cast<AtomicRMWInst>(access);
      atomic && space == kGlobalSpace &&
      atomic->getOperation() == AtomicRMWInst::Add)
    return [](Block &block, Words w) {
      auto *counter =
          reinterpret_cast<uint32_t *>(block.accessGlobal(w[0], 4, true));
      w[0] = std::exchange(*counter, *counter + w[1]);
      block.current->hasUnfencedAtomic = true;
    };
  if (space != kSharedSpace || bytes > 8 || isa<AtomicRMWInst>(access))
    return nullptr;
  if (isa<LoadInst>(access))
    return [=](Block &block, Words w) {
      std::memcpy(w, block.readShared({static_cast<uint32_t>(w[0]), bytes}),
                  bytes);
    };
  return [=](Block &block, Words w) {
    std::memcpy(block.writeShared({static_cast<uint32_t>(w[1]), bytes}), w,
                bytes);
  };
}

const Site *Program::addSite(Instruction *instruction, Handler handler) {
  const DILocation *loc = instruction->getDebugLoc().get();
  std::string location =
      loc ? (loc->getFilename() + ":" + Twine(loc->getLine())).str()
          : "an unknown line";
  if (!handler) {
    std::string text;
    raw_string_ostream(text) << *instruction;
    attnrt::fail(location, ": the emulator does not model",
                 text.substr(1, 200));
  }
  if (auto *call = dyn_cast<CallInst>(instruction))
    if (StringRef text = call->isInlineAsm()
                             ? getPtx(call)
                             : call->getCalledOperand()->getName();
        !attnemu::hasInstruction(chip, text))
      attnrt::fail(location, ": ", chip.name, " does not have ",
                   text.take_front(80).str());
  return &sites.emplace_back(std::move(handler), location);
}

void Program::emitCall(IRBuilder<> &b, const Site *site) {
  auto toPointer = [&](auto *address) {
    return b.CreateIntToPtr(b.getInt64(reinterpret_cast<uintptr_t>(address)),
                            b.getPtrTy());
  };
  b.CreateCall(
      FunctionType::get(b.getVoidTy(), {b.getPtrTy(), b.getPtrTy()}, false),
      toPointer(&Block::dispatch), {toPointer(site), words});
}

void Program::replace(Instruction *instruction, const Site *site) {
  IRBuilder<> b(instruction);
  auto getWord = [&](unsigned i) {
    return b.CreateConstGEP1_32(b.getInt64Ty(), words, i);
  };
  auto toWord = [&](Value *operand) {
    Type *type = operand->getType();
    // Most of the code moves a dot's sums, and each cast slows the JIT.
    return type->isFloatTy() || type->isPointerTy()
               ? operand
               : b.CreateZExt(
                     b.CreateBitCast(
                         operand, b.getIntNTy(type->getPrimitiveSizeInBits())),
                     b.getInt64Ty());
  };
  auto *call = dyn_cast<CallInst>(instruction);
  for (auto [i, operand] :
       enumerate(call ? call->args() : instruction->operands()))
    b.CreateStore(toWord(operand), getWord(i));
  emitCall(b, site);
  auto getResult = [&](unsigned i, Type *type) -> Value * {
    if (type->isFloatTy() || type->isPointerTy())
      return b.CreateLoad(type, getWord(i));
    return b.CreateBitCast(
        b.CreateTrunc(b.CreateLoad(b.getInt64Ty(), getWord(i)),
                      b.getIntNTy(type->getPrimitiveSizeInBits())),
        type);
  };
  for (User *user : make_early_inc_range(instruction->users()))
    if (auto *part = dyn_cast<ExtractValueInst>(user)) {
      part->replaceAllUsesWith(
          getResult(part->getIndices()[0], part->getType()));
      part->eraseFromParent();
    }
  if (!instruction->use_empty()) {
    // LLVM may pass several results through one phi.
    Type *type = instruction->getType();
    Value *whole =
        type->isStructTy() ? PoisonValue::get(type) : getResult(0, type);
    if (auto *parts = dyn_cast<StructType>(type))
      for (auto [i, part] : enumerate(parts->elements()))
        whole = b.CreateInsertValue(whole, getResult(i, part), i);
    instruction->replaceAllUsesWith(whole);
  }
  instruction->eraseFromParent();
}

void Program::retarget(Function &function) {
  words = IRBuilder<>(&function.getEntryBlock().front())
              .CreateAlloca(ArrayType::get(
                  Type::getInt64Ty(function.getContext()), kMaxWords));
  MapVector<Instruction *, const Site *> replaced;
  SmallVector<CallInst *> pins;
  for (Instruction &instruction : instructions(function)) {
    auto *call = dyn_cast<CallInst>(&instruction);
    Value *pointer = isa<AtomicRMWInst>(instruction)
                         ? instruction.getOperand(0)
                         : getLoadStorePointerOperand(&instruction);
    if (unsigned space =
            pointer ? pointer->getType()->getPointerAddressSpace() : 0)
      replaced[&instruction] =
          addSite(&instruction, findAccess(&instruction, space));
    else if (call && call->isInlineAsm() && getPtx(call).empty())
      pins.push_back(call);
    else if (call && call->isInlineAsm())
      replaced[call] = addSite(call, attnemu::findInlinePtx(getPtx(call)));
    else if (StringRef name = call ? call->getCalledOperand()->getName() : "";
             name.consume_front("llvm.nvvm."))
      replaced[call] = addSite(call, attnemu::findIntrinsic(name));
    else if (call && !call->getIntrinsicID())
      addSite(call, nullptr);
  }
  // Before the first use in each block of a dot's result, other than by the
  // next dot.
  for (BasicBlock &block : function) {
    DenseSet<Value *> checked;
    for (Instruction &user : block)
      for (Value *operand : user.operands()) {
        auto *part = dyn_cast<ExtractValueInst>(operand);
        if (!part ||
            !getPtx(part->getAggregateOperand()).starts_with("wgmma") ||
            getPtx(&user).starts_with("wgmma") || isa<PHINode>(user) ||
            !checked.insert(part->getAggregateOperand()).second)
          continue;
        IRBuilder<> b(&user);
        emitCall(b, addSite(&user,
                            attnemu::makeResultCheck(replaced[cast<Instruction>(
                                part->getAggregateOperand())])));
      }
  }
  for (CallInst *pin : pins) {
    pin->replaceAllUsesWith(pin->getArgOperand(0));
    pin->eraseFromParent();
  }
  for (auto [instruction, site] : replaced)
    replace(instruction, site);
}

/// A function that takes the kernel's parameters as the driver does: a pointer
/// to each.
static void addLauncher(Function &kernel) {
  IRBuilder<> b(kernel.getContext());
  Function *launcher =
      Function::Create(FunctionType::get(b.getVoidTy(), b.getPtrTy(), false),
                       Function::ExternalLinkage, "launch " + kernel.getName(),
                       kernel.getParent());
  b.SetInsertPoint(BasicBlock::Create(b.getContext(), "", launcher));
  SmallVector<Value *> arguments;
  for (Argument &parameter : kernel.args()) {
    Value *pointer = b.CreateLoad(
        b.getPtrTy(), b.CreateConstGEP1_32(b.getPtrTy(), launcher->getArg(0),
                                           parameter.getArgNo()));
    arguments.push_back(parameter.hasByValAttr()
                            ? pointer
                            : b.CreateLoad(parameter.getType(), pointer));
  }
  kernel.setAttributes({});
  kernel.setCallingConv(CallingConv::C);
  b.CreateCall(&kernel, arguments);
  b.CreateRetVoid();
}

Program::Program(const std::string &llvmIr, const attnrt::Chip &chip)
    : llvmIr(llvmIr), chip(chip) {
  [[maybe_unused]] static bool isReady =
      InitializeNativeTarget() || InitializeNativeTargetAsmPrinter();
  auto context = std::make_unique<LLVMContext>();
  SMDiagnostic error;
  std::unique_ptr<Module> module = parseAssemblyString(llvmIr, error, *context);
  if (!module)
    attnrt::fail("the emulator cannot read this kernel: ",
                 error.getMessage().str());
  for (Function *function : to_vector(make_pointer_range(*module)))
    if (!function->empty()) {
      retarget(*function);
      addLauncher(*function);
    }

  for (GlobalVariable &global : make_early_inc_range(module->globals())) {
    global.replaceAllUsesWith(ConstantExpr::getIntToPtr(
        ConstantInt::get(Type::getInt64Ty(*context), attnemu::kSharedBase),
        global.getType()));
    global.eraseFromParent();
  }
  StripDebugInfo(*module);

  orc::JITTargetMachineBuilder host =
      unwrap(orc::JITTargetMachineBuilder::detectHost());
  host.setCodeGenOptLevel(CodeGenOptLevel::None);
  module->setTargetTriple(host.getTargetTriple());
  jit = unwrap(orc::LLJITBuilder().setJITTargetMachineBuilder(host).create());
  // The host widens a bf16 that crosses a branch, and narrows it by this call.
  auto *narrow = +[](float x) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(x) >> 16);
  };
  cantFail(jit->getMainJITDylib().define(
      orc::absoluteSymbols({{jit->mangleAndIntern("__truncsfbf2"),
                             orc::ExecutorSymbolDef::fromPtr(narrow)}})));
  module->setDataLayout(jit->getDataLayout());
  cantFail(jit->addIRModule({std::move(module), std::move(context)}));
}

void attnEmulate(const attnemu::Launch &launch, std::string &problem) {
  // Tests run a kernel and its gradient in turn on many inputs, and compiling
  // takes longer than a small run.
  constexpr size_t kRememberedPrograms = 6;
  static std::mutex mutex;
  static auto *recent = new std::deque<Program>;
  std::scoped_lock lock(mutex);
  try {
    if (recent->size() > kRememberedPrograms)
      recent->pop_front();
    auto known = llvm::find_if(*recent, [&](const Program &program) {
      return &program.chip == &launch.chip && program.llvmIr == launch.llvmIr;
    });
    Program &program = known == recent->end()
                           ? recent->emplace_back(launch.llvmIr, launch.chip)
                           : *known;
    orc::ExecutorAddr launcher =
        unwrap(program.jit->lookup("launch " + launch.description.entry));
    bool ordersSums = StringRef(launch.llvmIr).contains("st.release");
    problem =
        attnemu::Grid{launch, launcher.toPtr<attnemu::Entry>(), ordersSums}
            .run();
  } catch (const std::exception &error) {
    problem = error.what();
  }
}
