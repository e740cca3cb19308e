//===- Compiler.cpp - From a file to any stage ----------------------------===//

#include "attn/Target/Compiler.h"

#include "Backend.h"
#include "attn/Conversion/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "attn/Target/Description.h"
#include "attn/Target/Pipeline.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::attn;

/// A width that shows in the IR if the program uses that option.
constexpr int kOddWidth = 208;
constexpr uint64_t kMaxTuningBytes = 4096;
constexpr uint64_t kMaxIrBytes = uint64_t{64} << 20;

llvm::Expected<std::string> attn::readFile(StringRef path, uint64_t limit) {
  llvm::sys::fs::file_status status;
  if (std::error_code error = llvm::sys::fs::status(path, status))
    return llvm::createStringError("cannot read " + path + ": " +
                                   error.message());
  if (!llvm::sys::fs::is_regular_file(status))
    return llvm::createStringError("cannot read " + path +
                                   ": it is not a regular file");
  if (status.getSize() > limit)
    return llvm::createStringError(path + " is larger than " +
                                   Twine(limit / 1024) + " KiB");
  auto buffer = llvm::MemoryBuffer::getFile(path);
  if (!buffer)
    return llvm::createStringError("cannot read " + path + ": " +
                                   buffer.getError().message());
  return (*buffer)->getBuffer().str();
}

static std::string print(Operation *op, bool withLocations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream,
            OpPrintingFlags().enableDebugInfo(withLocations).assumeVerified());
  return text + "\n";
}

/// Whether the source pins its tiles so that a consumer would have no rows.
static bool leavesConsumerIdle(ModuleOp module, const Schedule &schedule) {
  int64_t tallest = 0;
  module.walk(
      [&](DotOp dot) { tallest = std::max(tallest, getRows(dot.getType())); });
  return tallest > 0 && tallest <= schedule.getRows() - hopper::kWarpgroupRows;
}

namespace {
class Compilation {
public:
  /// `rejected` counts the default schedules that fit on paper but made ptxas
  /// spill.
  Compilation(CompileRequest request, CompileResult &result, unsigned rejected)
      : request(std::move(request)), rejected(rejected), result(result),
        stream(result.diagnostics), context(MLIRContext::Threading::DISABLED),
        printer(sources, &context, stream) {}
  LogicalResult run();
  bool wantsAnotherSchedule = false;

private:
  bool isIr() const { return StringRef(request.path).ends_with(".mlir"); }
  bool asksFor(StringRef option) const {
    return StringRef(request.schedule).contains(option);
  }
  LogicalResult fail(llvm::Error error) {
    return emitError(UnknownLoc::get(&context), toString(std::move(error)));
  }
  LogicalResult runPasses(ModuleOp module,
                          function_ref<void(OpPassManager &)> addPasses);
  LogicalResult pipeline(ModuleOp module);
  OwningOpRef<ModuleOp> translate(const Schedule &schedule);
  Schedule chooseSchedule();
  llvm::Error readTuning();
  llvm::Error readSource();
  LogicalResult describeSignature();
  OwningOpRef<ModuleOp> load();
  LogicalResult lowerToNvvm(ModuleOp module);
  LogicalResult generateCode(ModuleOp module, Location loc);

  CompileRequest request;
  unsigned rejected;
  CompileResult &result;
  llvm::raw_string_ostream stream;
  llvm::SourceMgr sources;
  MLIRContext context;
  SourceMgrDiagnosticHandler printer;
  std::string tunedKernel;
  std::string explanation;
};
} // namespace

LogicalResult
Compilation::runPasses(ModuleOp module,
                       function_ref<void(OpPassManager &)> addPasses) {
  PassManager pm(&context);
  addPasses(pm);
  return pm.run(module);
}

LogicalResult Compilation::pipeline(ModuleOp module) {
  return runPasses(module, [&](OpPassManager &pm) {
    if (containsOp<hopper::RingOp>(module))
      return addAsyncScheduling(pm);
    addMaskAnalysis(pm);
    addPipelining(pm);
  });
}

OwningOpRef<ModuleOp> Compilation::translate(const Schedule &schedule) {
  return translateSource(sources, context,
                         {request.kernel, request.defines, schedule});
}

/// The first default schedule that fits, once the request's options are applied
/// to it.
Schedule Compilation::chooseSchedule() {
  ScopedDiagnosticHandler silence(&context, [](Diagnostic &) {});
  llvm::StringSet<> tried;
  std::optional<Schedule> first, spilling;
  SmallVector<std::pair<int64_t, int>> footprints;
  OwningOpRef<ModuleOp> probe = translate({.width = kOddWidth});
  if (!probe)
    return {};
  bool dependsOnWidth =
      probe
          ->walk([](RangeOp range) {
            return WalkResult(failure(range.getSize() == kOddWidth));
          })
          .wasInterrupted();
  for (Schedule schedule : listDefaultSchedules(*probe)) {
    llvm::cantFail(schedule.apply(request.schedule));
    // Without a range for it, every width gives the same program.
    if (schedule.width < 256 && !dependsOnWidth && !asksFor("width"))
      continue;
    Schedule unbuffered = schedule;
    unbuffered.stages = unbuffered.tileStages = unbuffered.storeCols = 0;
    // Fewer buffers free no registers.
    if (tried.contains(unbuffered.str()) ||
        !tried.insert(schedule.str()).second)
      continue;
    OwningOpRef<ModuleOp> module = translate(schedule);
    if (!module)
      return schedule;
    if (leavesConsumerIdle(*module, schedule) && !asksFor("consumers")) {
      tried.insert(unbuffered.str());
      continue;
    }
    first = first.value_or(schedule);
    if (failed(pipeline(*module)))
      continue;
    KernelOp kernel = *module->getOps<KernelOp>().begin();
    hopper::Resources resources(kernel);
    bool fitsShared = resources.sharedBytes <= hopper::kSharedBytes;
    bool fitsRegisters =
        resources.tileRegisters <= resources.availableRegisters;
    if (fitsRegisters && fitsShared) {
      // Options that this program does not use make no new schedule.
      std::pair footprint(resources.tileRegisters, schedule.consumers);
      if (!llvm::is_contained(footprints, footprint))
        footprints.push_back(footprint);
      if (footprints.size() > rejected)
        return schedule;
    }
    if (!fitsRegisters || fitsShared)
      tried.insert(unbuffered.str());
    if (fitsShared)
      spilling = schedule;
  }
  // A valid program compiles even if it spills, unless the user's own options
  // are the cause.
  request.allowSpills |= request.schedule.empty();
  return request.allowSpills && spilling ? *spilling : *first;
}

llvm::Error Compilation::readTuning() {
  if (request.tuning.empty())
    return llvm::Error::success();
  std::string text;
  if (llvm::Error error =
          readFile(request.tuning, kMaxTuningBytes).moveInto(text))
    return error;
  std::optional<llvm::json::Value> file =
      llvm::expectedToOptional(llvm::json::parse(text));
  const llvm::json::Object *fields = file ? file->getAsObject() : nullptr;
  if (fields && fields->getInteger("version") > kTuningVersion)
    return llvm::createStringError(
        request.tuning +
        " was written by a newer attn; upgrade, or tune again");
  if (!fields || fields->getInteger("version") != kTuningVersion ||
      !fields->getString("schedule") || !fields->getString("kernel"))
    return llvm::createStringError(
        request.tuning + " is not a tuning file; attn-run --tune writes one");
  request.schedule =
      (*fields->getString("schedule") + "," + request.schedule).str();
  tunedKernel = *fields->getString("kernel");
  return llvm::Error::success();
}

llvm::Error Compilation::readSource() {
  llvm::Expected<std::string> text =
      request.text
          ? *request.text
          : readFile(request.path, isIr() ? kMaxIrBytes : kMaxSourceBytes);
  if (!text)
    return text.takeError();
  StringRef contents = *text;
  contents.consume_front("\xEF\xBB\xBF");
  sources.AddNewSourceBuffer(
      llvm::MemoryBuffer::getMemBufferCopy(contents, request.path), SMLoc());
  if (llvm::Error error = readTuning())
    return error;
  return Schedule().apply(request.schedule);
}

LogicalResult Compilation::describeSignature() {
  std::optional<SourceSignature> signature =
      readSignature(sources, context, {request.kernel});
  if (signature)
    result.output =
        llvm::formatv("{0}", llvm::json::Value(llvm::json::Object{
                                 {"parameters", signature->parameters},
                                 {"inputs", signature->inputs}}));
  return success(signature.has_value());
}

OwningOpRef<ModuleOp> Compilation::load() {
  if (!isIr()) {
    Schedule schedule = chooseSchedule();
    OwningOpRef<ModuleOp> module = translate(schedule);
    if (module && !schedule.rotate && !asksFor("rotate") &&
        !containsOp<SplitOp>(*module) && !hasEightBitDot(*module) &&
        request.stage > Stage::Mlir)
      emitRemark(module->front().getLoc(),
                 "this kernel's dots do not overlap from block to block, "
                 "because the tiles for that do not fit an SM");
    return module;
  }
  if (!request.defines.empty()) {
    (void)fail(llvm::createStringError(
        "-D sets a parameter of .attn source; IR has none"));
    return nullptr;
  }
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  if (module)
    for (KernelOp kernel :
         llvm::make_early_inc_range(module->getOps<KernelOp>())) {
      Schedule schedule = Schedule::of(kernel);
      llvm::cantFail(schedule.apply(request.schedule));
      kernel.setSchedule(schedule.str());
      if (!request.kernel.empty() && kernel.getSymName() != request.kernel)
        kernel.erase();
    }
  return module;
}

LogicalResult Compilation::lowerToNvvm(ModuleOp module) {
  if (!containsOp<hopper::RoleOp>(module)) {
    if (failed(pipeline(module)))
      return failure();
    if (request.stage == Stage::Explanation)
      explanation = explainSchedule(*module.getOps<KernelOp>().begin());
    if (failed(runPasses(module, [&](OpPassManager &pm) {
          addRoleSplitting(pm, request.allowSpills);
        })))
      return failure();
  }
  LogicalResult lowered = runPasses(
      module, [](OpPassManager &pm) { pm.addPass(createHopperToNVVMPass()); });
  module->removeAttr(kProgramAttribute);
  return lowered;
}

LogicalResult Compilation::generateCode(ModuleOp module, Location loc) {
  FailureOr<std::string> text =
      translateNvvm(module, request.stage > Stage::Llvm);
  if (failed(text))
    return failure();
  result.output = std::move(*text);
  if (request.stage < Stage::Ptx)
    return success();
  FailureOr<Assembly> assembly = assemble(result.output, loc);
  if (failed(assembly))
    return failure();
  wantsAnotherSchedule =
      assembly->isSlow && request.schedule.empty() && !isIr();
  if (request.stage == Stage::Ptx)
    return success();
  result.output = request.stage == Stage::Explanation
                      ? explanation + explainMachineCode(*assembly)
                      : assembly->cubin;
  if (request.stage == Stage::Sass)
    if (llvm::Error error =
            disassemble(assembly->cubin).moveInto(result.output))
      return fail(std::move(error));
  return success();
}

LogicalResult Compilation::run() {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.printOpOnDiagnostic(false);
  // Passes copy code, and each copy would repeat its remark.
  llvm::StringSet<> said;
  ScopedDiagnosticHandler once(&context, [&](Diagnostic &diagnostic) {
    return success(
        !said.insert(llvm::formatv("{0}{1}", diagnostic.getLocation(),
                                   diagnostic.str())
                         .str())
             .second);
  });

  if (llvm::Error error = readSource())
    return fail(std::move(error));
  if (request.stage == Stage::Signature) {
    LogicalResult described = describeSignature();
    for (unsigned buffer = 2; buffer <= sources.getNumBuffers(); ++buffer)
      result.imports.push_back(
          sources.getMemoryBuffer(buffer)->getBufferIdentifier().str());
    return described;
  }
  OwningOpRef<ModuleOp> module = load();
  if (!module)
    return failure();
  auto kernels = module->getOps<KernelOp>();
  auto lowered = [&] {
    return dyn_cast_or_null<LLVM::GlobalOp>(
        module->lookupSymbol(kDescriptionSymbol));
  };
  if (!lowered() && !llvm::hasSingleElement(kernels))
    return fail(llvm::createStringError(
        request.path +
        " must hold one kernel, or --kernel must name one of several"));
  Location loc = lowered() ? lowered().getLoc() : (*kernels.begin()).getLoc();
  for (KernelOp kernel : kernels) {
    result.schedule = kernel.getSchedule().value_or("");
    if (!tunedKernel.empty() && tunedKernel != kernel.getSymName())
      return emitError(loc)
             << request.tuning << " holds the schedule of another kernel, '"
             << tunedKernel << "'";
  }
  if (request.stage == Stage::Mlir) {
    result.output = print(*module, /*withLocations=*/false);
    return success();
  }
  if (!lowered()) {
    if (!containsOp<hopper::RoleOp>(*module))
      module.get()->setAttr(
          kProgramAttribute,
          StringAttr::get(&context, print(*module, /*withLocations=*/true)));
    if (request.stage == Stage::Description) {
      FailureOr<std::string> description =
          describeKernel(*kernels.begin(), nullptr);
      result.description = description.value_or("");
      return description;
    }
    if (failed(lowerToNvvm(*module)))
      return failure();
  }
  if (auto description =
          dyn_cast_or_null<StringAttr>(lowered().getValueOrNull()))
    result.description = description.str();
  if (request.stage == Stage::Nvvm)
    result.output = print(*module, /*withLocations=*/true);
  return request.stage <= Stage::Nvvm ? success() : generateCode(*module, loc);
}

CompileResult attn::compile(const CompileRequest &request) {
  constexpr unsigned kMaxAttempts = 4;
  CompileResult result;
  for (unsigned attempt = 0; attempt < kMaxAttempts; ++attempt) {
    CompileResult candidate;
    Compilation compilation(request, candidate, attempt);
    candidate.succeeded = succeeded(compilation.run());
    if (attempt == 0 ||
        (candidate.succeeded && !compilation.wantsAnotherSchedule))
      result = candidate;
    if (!compilation.wantsAnotherSchedule)
      break;
  }
  // MLIR prints a missing location as "<unknown>:0: ".
  for (size_t at = 0; (at = result.diagnostics.find("<unknown>:0: ", at)) !=
                      std::string::npos;)
    result.diagnostics.erase(at, strlen("<unknown>:0: "));
  return result;
}
