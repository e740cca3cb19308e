//===- Ptxas.cpp - Runs ptxas and the disassembler ------------------------===//

#include "Backend.h"

#include "Toolchain.h"

#include "attn/Target/Compiler.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/Regex.h"

#include <csignal>
#include <thread>

using namespace mlir;
using namespace mlir::attn;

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

llvm::Expected<Assembly> attn::assemble(StringRef ptx, attnrt::Target target,
                                        const std::atomic<bool> *isCancelled) {
  auto run = [&](StringRef level) {
    return runTool("ptxas",
                   {"-arch", target.getName(), "-v", "-lineinfo",
                    "--split-compile=0", level},
                   ptx, /*writesFile=*/true, isCancelled);
  };
  llvm::Expected<Assembly> assembly = run("-O3");
  if (assembly)
    return assembly;
  std::string problem = toString(assembly.takeError());
  if (StringRef(problem).contains("is not defined for option 'gpu-name'"))
    return llvm::createStringError(
        "ptxas knows no chip " + target.getName() +
        "; check that name, or set ATTN_PTXAS to a newer ptxas");
  if (!StringRef(problem).contains(kOutOfPredicates))
    return llvm::createStringError(problem);
  assembly = run("-O1");
  if (assembly)
    assembly->log += kOutOfPredicates;
  return assembly;
}

namespace {
struct Encoding {
  uint64_t getOpcode() const { return low & 0xFFF; }
  /// For a load or a store.
  int64_t getBytes() const { return 4 << (high >> 9 & 3); }

  uint64_t low, high;
};
} // namespace

constexpr uint64_t kStoreLocal = 0x387, kLoadLocal = 0x983;

static std::vector<Encoding> readCode(StringRef cubin, StringRef entry) {
  std::vector<Encoding> all;
  auto file = llvm::expectedToOptional(
      llvm::object::ObjectFile::createELFObjectFile({cubin, ""}));
  if (!file)
    return all;
  for (llvm::object::SectionRef section : (*file)->sections()) {
    if (llvm::expectedToOptional(section.getName()) != (".text." + entry).str())
      continue;
    for (StringRef code =
             llvm::expectedToOptional(section.getContents()).value_or("");
         code.size() >= 16; code = code.drop_front(16))
      all.push_back({llvm::support::endian::read64le(code.data()),
                     llvm::support::endian::read64le(code.data() + 8)});
  }
  return all;
}

/// The bytes that the helper warps spill, which no dot waits for. Their code
/// follows the instruction that gives most of their registers away.
static int64_t countHelperSpills(ArrayRef<Encoding> code) {
  constexpr uint64_t kSetRegisters = 0x9C8, kMostRegisters = 40;
  int64_t bytes = 0;
  bool isHelper = false;
  for (const Encoding &each : code)
    if (each.getOpcode() == kSetRegisters)
      isHelper = (each.low >> 32 & 0xFF) <= kMostRegisters;
    else if (each.getOpcode() == kStoreLocal && isHelper)
      bytes += each.getBytes();
  return bytes;
}

/// The bytes that go out and back among the instructions of mma.sync, if there
/// are any. Without setmaxnreg, a kernel's tiles often leave no registers for
/// what only the start and the end of a parallel iteration need.
static std::optional<int64_t> countSpillsAmongDots(ArrayRef<Encoding> code) {
  constexpr uint64_t kMma = 0x23C, kEightBitMma = 0x27A;
  constexpr int64_t kLongestGap = 400;
  std::optional<int64_t> bytes;
  int64_t gap = INT32_MAX, moved = 0;
  for (const Encoding &each : code)
    if (++gap; each.getOpcode() == kMma || each.getOpcode() == kEightBitMma) {
      bytes = bytes.value_or(0) + (gap <= kLongestGap ? moved / 2 : 0);
      gap = moved = 0;
    } else if (each.getOpcode() == kStoreLocal ||
               each.getOpcode() == kLoadLocal) {
      moved += each.getBytes();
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

double Assembly::review(const Entry &entry) const {
  int64_t allBytes = countSpilledBytes(entry.name);
  std::vector<Encoding> code = readCode(cubin, entry.name);
  // More than that is never just what the ends of a parallel iteration need.
  constexpr int64_t kMostAtEnds = 384;
  int64_t bytes =
      std::min(allBytes - countHelperSpills(code),
               std::max(countSpillsAmongDots(code).value_or(allBytes),
                        allBytes - kMostAtEnds));
  if (bytes > entry.harmlessBytes)
    emitWarning(entry.loc)
        << entry.subject << " spills " << allBytes
        << " bytes of registers, which is slow; smaller tiles, or fewer at "
           "once, would help"
        << (entry.liveTiles.empty()
                ? ""
                : ". At its fullest, a thread holds these registers: ")
        << entry.liveTiles;
  SmallVector<StringRef> match;
  bool isSerial = llvm::Regex("\\(C75[0-9][0-9]\\)[^\n]*'" + entry.name + "'")
                      .match(log, &match);
  if (isSerial)
    emitWarning(entry.loc) << "ptxas serialised the dots of " << entry.subject
                           << " or changed their waits, which is slow: "
                           << match[0];
  bool gaveUp = StringRef(log).ends_with(kOutOfPredicates);
  if (gaveUp)
    emitWarning(entry.loc)
        << "ptxas could not optimise " << entry.subject
        << ", which is slow; smaller tiles, or fewer masks at once, would help";
  return (bytes > entry.freeBytes ? bytes / 8.0 : 0) +
         (isSerial || gaveUp ? 50 : 0);
}

llvm::Expected<std::string> attn::disassemble(StringRef cubin) {
  llvm::Expected<Assembly> listing =
      runTool("nvdisasm", {"-c", "-g"}, cubin, /*writesFile=*/false);
  if (!listing)
    return listing.takeError();
  return std::move(listing->log);
}
