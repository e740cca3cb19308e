//===- Compilation.h - The state of one request -----------------*- C++ -*-===//

#ifndef ATTN_LIB_TARGET_COMPILATION_H
#define ATTN_LIB_TARGET_COMPILATION_H

#include "Backend.h"
#include "Explain.h"
#include "ScheduleSearch.h"
#include "attn/Target/Compiler.h"
#include "attn/Target/Pipeline.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/SourceMgr.h"

namespace mlir::attn {

/// What one pass through the backend gave.
struct Attempt {
  std::string output, description;
  Messages messages;
  SmallVector<Entry, 0> entries;
  /// The entries that might do much work on single elements, and their cubin.
  SmallVector<std::string> suspects;
  std::string cubin;
  /// For each entry, what ptxas adds to the cost of its schedule.
  llvm::StringMap<double> losses;
  bool succeeded = false;
};

class Compilation {
public:
  explicit Compilation(CompileRequest request)
      : request(std::move(request)), context(MLIRContext::Threading::DISABLED) {
  }

  CompileResult run();

private:
  static std::string print(Operation *op, bool withLocations);
  static LLVM::GlobalOp findDescription(ModuleOp module);
  bool isIr() const { return StringRef(request.path).ends_with(".mlir"); }
  LogicalResult fail(const Twine &message) {
    return emitError(UnknownLoc::get(&context), message);
  }
  LogicalResult check(llvm::Error error) {
    return error ? fail(toString(std::move(error))) : success();
  }
  LogicalResult runPasses(Operation *op,
                          function_ref<void(OpPassManager &)> addPasses);

  // Compiler.cpp
  LogicalResult readSource();
  LogicalResult describeSignature();
  LogicalResult load();
  LogicalResult derive(KernelOp kernel, bool isObserved);
  std::string getOptions();
  LogicalResult distribute();
  LogicalResult chooseSchedules();
  LogicalResult reachStage();

  // Attempts.cpp
  std::string printProgram();
  LogicalResult lowerKernel(KernelOp kernel, Attempt &attempt);
  LogicalResult lower(ModuleOp copy, Attempt &attempt);
  /// Whether the user has fixed nothing that could make its tiles not fit.
  bool isLeftOpen(KernelOp kernel) const {
    std::string options = getOptionsFor(kernel, request.schedule);
    return options.empty() || options == "prepare=1";
  }
  bool isPart(KernelOp kernel) {
    return whole && !whole->lookupSymbol(kernel.getSymName()) &&
           module->lookupSymbol(kernel.getSymName());
  }
  LogicalResult finish(Attempt &attempt);
  LogicalResult finishBest();

  CompileRequest request;
  CompileResult result;
  llvm::SourceMgr sources;
  MLIRContext context;
  Tuning tuning;
  Messages messages;
  /// What `--explain` says about a gradient.
  std::string derivation;
  /// The schedule that the kernel gets without a gradient, where that matters.
  std::optional<Schedule> plain;
  /// As the frontend left it, but for the schedules.
  OwningOpRef<ModuleOp> module;
  /// The same before recurrences were taken apart. Null if it has none.
  OwningOpRef<ModuleOp> whole;
  /// By the kernel's name. There is none if the input gave its schedule.
  llvm::StringMap<std::optional<ScheduleSearch>> searches;
};

} // namespace mlir::attn

#endif // ATTN_LIB_TARGET_COMPILATION_H
