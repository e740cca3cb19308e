//===- Run.cpp - attn-run, which runs, checks and times a kernel ----------===//

#include "Workload.h"
#include "attn/Target/Emulation.h"
#include "attn/Tools/Tools.h"

#include "llvm/BinaryFormat/Magic.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::tools;
using attnrt::fail;
using llvm::formatv;

namespace {
enum class Device : uint8_t { Gpu, Interpreter, Emulator };

class Runner : public SourceOptions {
public:
  void run();

private:
  void load(const CompileRequest &request);
  void execute(Workload &workload, bool isTimed);
  void print();

  cl::opt<Device> device{
      "device", cl::desc("Where to run (default: gpu)"), cl::init(Device::Gpu),
      cl::values(clEnumValN(Device::Gpu, "gpu", "The first GPU"),
                 clEnumValN(Device::Interpreter, "interpreter",
                            "The sequential program, on the CPU"),
                 clEnumValN(Device::Emulator, "emulator",
                            "The GPU code, on the CPU, with checks"))};
  cl::list<std::string> shape{"shape", cl::CommaSeparated,
                              cl::value_desc("NAME=SIZE,..."),
                              cl::desc("Set run-time sizes")};
  cl::list<std::string> arguments{
      "arg", cl::value_desc("NAME=VALUE|FILE.npy"),
      cl::desc("Set an input, or draw it from uniform(LOW,HIGH) or "
               "normal(MEAN,DEVIATION); tensors are otherwise normal(0,1)")};
  cl::list<std::string> saves{"save", cl::value_desc("NAME=FILE.npy"),
                              cl::desc("Save an output")};
  cl::list<std::string> expects{"expect", cl::value_desc("NAME=FILE.npy"),
                                cl::desc("Compare an output with a file")};
  cl::opt<bool> check{"check",
                      cl::desc("Compare the outputs with the interpreter's, "
                               "and gradients with finite differences")};
  cl::opt<bool> json{"json", cl::desc("Report as JSON")};
  cl::opt<double> flops{
      "flops",
      cl::desc("Count this many FLOPs, not the dots at unmasked positions")};
  cl::opt<unsigned> launches{
      "launches", cl::init(20),
      cl::desc("How many launches to time (default: 20)")};
  cl::opt<unsigned> blocks{"blocks",
                           cl::desc("Use at most this many thread blocks")};
  cl::opt<uint64_t> seed{
      "seed", cl::desc("Seeds the inputs and the emulator's order of events")};
  cl::opt<bool> shouldTune{
      "tune",
      cl::desc(
          "Find the fastest schedule, and save it to the file that -o names")};
  cl::opt<std::string> output{
      "o", cl::value_desc("FILE"),
      cl::desc("The tuning file (default: KERNEL.tuning.json)")};
  cl::opt<bool> isRequest{
      "request", cl::Hidden,
      cl::desc("FILE is a request of the Python package, with its source")};

  std::optional<attnrt::Kernel> loaded;
  std::string llvmIr;
  llvm::json::Object report;
};
} // namespace

void Runner::load(const CompileRequest &request) {
  llvm::file_magic magic;
  bool isCubin = StringRef(file).ends_with(".cubin") ||
                 (llvm::sys::fs::is_regular_file(file) &&
                  !llvm::identify_magic(file, magic) &&
                  magic == llvm::file_magic::elf_executable);
  if (isCubin) {
    if (!defines.empty() || !schedule.empty() || !tuning.empty() ||
        !kernel.empty() || !arch.empty() || shouldTune || request.gradient)
      fail("a cubin is compiled already, so -D, --arch, --grad, --kernel, "
           "--schedule, "
           "--tuning and --tune need the source");
    loaded.emplace(unwrap(readFile(file, UINT32_MAX)));
    if (device != Device::Emulator)
      return;
  }
  CompileResult result = isCubin
                             ? unwrap(lowerForEmulation(loaded->description))
                             : compileOrFail(request);
  loaded.emplace(attnrt::Description::parse(result.description),
                 device == Device::Gpu ? result.output : "");
  llvmIr = std::move(result.output);
}

void Runner::execute(Workload &workload, bool isTimed) {
  report["device"] = device == Device::Emulator ? "emulator" : "interpreter";
  if (device == Device::Interpreter)
    workload.interpret({.out = json ? &llvm::errs() : &llvm::outs(),
                        .warnings = &llvm::errs()});
  attnrt::Call call = workload.bind();
  if (device == Device::Emulator && call.complete())
    emulate(call, llvmIr, blocks, seed);
  if (device != Device::Gpu)
    return;
  loaded->blockLimit = blocks;
  DeviceWorkload gpu(workload);
  report["device"] = gpu.device.name;
  gpu.run(*loaded);
  if (launches == 0 || !isTimed)
    return;
  Timing timing = gpu.time(*loaded, launches);
  report["milliseconds"] = timing.medianMs;
  report["spread"] = timing.spread;
  report["tflops"] =
      report.getNumber("flops").value_or(0) / timing.medianMs / 1e9;
  report["gbps"] = workload.countBytes() / timing.medianMs / 1e6;
}

void Runner::print() {
  if (json) {
    llvm::outs() << formatv("{0}\n", llvm::json::Value(std::move(report)));
    return;
  }
  auto number = [&](StringRef key) {
    return report.getNumber(key).value_or(0);
  };
  llvm::outs() << formatv("{0} ran on the {1}", loaded->description.name,
                          report.getString("device").value_or(""));
  if (report.get("milliseconds"))
    llvm::outs() << formatv(": {0:f4} ms (median of {1}, spread {2:p1}), "
                            "{3:f1} TFLOP/s, {4:f0} GB/s",
                            number("milliseconds"), launches.getValue(),
                            number("spread"), number("tflops"), number("gbps"));
  llvm::outs() << "\n";
  if (std::optional<StringRef> checked = report.getString("checked"))
    llvm::outs() << "check passed against " << *checked
                 << (report.get("largest_difference")
                         ? formatv(": largest difference {0:e1}\n",
                                   number("largest_difference"))
                               .str()
                         : "\n");
}

void Runner::run() {
  if (launches > 100000 || flops < 0 || !std::isfinite(flops))
    fail("--launches takes up to 100000, and --flops a number that is not "
         "negative");
  if (shouldTune && device != Device::Gpu)
    fail("--tune runs on the GPU, so it takes no other --device");
  if (!shouldTune && !output.empty())
    fail("-o names the file that --tune writes; to save an output, use --save "
         "NAME=FILE.npy");
  CompileRequest request =
      isRequest ? CompileRequest::parse(unwrap(readFile(file, UINT32_MAX)))
                : getRequest(Stage::Cubin);
  if (device != Device::Gpu)
    request.stage =
        device == Device::Emulator ? Stage::Llvm : Stage::Description;
  if (device == Device::Gpu)
    request.device = findDevice();
  load(request);
  Workload workload(loaded->description, shape, arguments, seed);
  SmallVector<std::pair<Array *, StringRef>> saved;
  for (StringRef save : saves) {
    auto [name, path] = splitAssignment(save, "--save");
    saved.emplace_back(&workload.getOutput(name), path);
  }
  if (device == Device::Gpu && !shouldTune)
    attnrt::DeviceInfo{0};
  std::optional<Workload> small =
      check || shouldTune ? shrinkForChecking(workload) : std::nullopt;
  Workload &checked = small ? *small : workload;
  if (shouldTune)
    return tune(request, workload, checked,
                output.empty() ? loaded->description.name + ".tuning.json"
                               : output.getValue(),
                isRequest || llvm::errs().is_displayed());
  report["kernel"] = loaded->description.name;
  report["flops"] = flops.getValue();
  if (!flops && (device == Device::Gpu || json))
    report["flops"] = workload.countFlops(/*warns=*/device == Device::Gpu);

  std::deque<Expectation> expectations;
  SmallVector<std::string> sources;
  if (check)
    sources.push_back((device == Device::Interpreter ? "races and NaN on "
                                                     : "the interpreter on ") +
                      expectations.emplace_back(checked).interpret());
  for (StringRef expect : expects) {
    auto [name, path] = splitAssignment(expect, "--expect");
    expectations.emplace_back(workload).loadFile(name, path);
    sources.push_back(llvm::json::isUTF8(path) ? path.str()
                                               : llvm::json::fixUTF8(path));
  }
  if (small)
    execute(*small, /*isTimed=*/false);
  execute(workload, /*isTimed=*/true);
  for (auto [array, path] : saved)
    array->saveFile(path, file);
  for (Expectation &expectation : expectations)
    report["largest_difference"] =
        std::max(report.getNumber("largest_difference").value_or(0),
                 expectation.check());
  // The interpreter cannot differ from itself.
  if (device == Device::Interpreter && expects.empty())
    report.erase("largest_difference");
  if (check && request.gradient)
    if (std::string inputs = checkByDifferences(request, checked);
        !inputs.empty())
      sources.push_back("finite differences in " + inputs);
  if (!sources.empty())
    report["checked"] = llvm::join(sources, " and ");
  print();
}

int attnRunMain(int argc, char **argv) {
  prepareCommandLine();
  Runner runner;
  cl::ParseCommandLineOptions(
      argc, argv,
      "Runs a cubin, .attn source or .mlir, checks it and times it\n");
  return runTool([&] { runner.run(); });
}
