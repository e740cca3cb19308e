//===- Tune.cpp - Searches for the fastest schedule -----------------------===//
//
// A fault ends CUDA for its whole process. So this process never opens the
// driver: a child times the candidates, and a new one takes over if it dies.
//
//===----------------------------------------------------------------------===//

#include "Workload.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/ThreadPool.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::tools;
using llvm::formatv;

/// The tuner tries so many of the cheapest schedules.
constexpr size_t kMostAlternatives = 128;

namespace {
/// What the children report, in memory that they share with the parent.
struct Board {
  size_t next = 0;
  bool hasDevice = false;
  char card[128] = {};
  /// Zero for a candidate that failed.
  double milliseconds[1 + kMostAlternatives] = {};
};
} // namespace

static void showProgress(StringRef verb, size_t done, size_t total,
                         bool isLive) {
  constexpr size_t kWidth = 30;
  // In one write, so that a reader never gets half of it.
  if (isLive || done == total)
    llvm::errs() << formatv("{0}{1,-9} [{2,-30}] {3}/{4}{5}",
                            isLive ? "\r" : "", verb,
                            std::string(kWidth * done / total, '#'), done,
                            total, done == total ? "\n" : "")
                        .str();
}

/// The default comes first. What a candidate leaves open is chosen as usual,
/// and the user's options stay.
static std::vector<CompileResult>
compileCandidates(const CompileRequest &request, StringRef prefix,
                  ArrayRef<std::string> alternatives, bool isWatched) {
  std::vector<std::string> choices{""};
  for (StringRef options : alternatives.take_front(kMostAlternatives)) {
    std::string &choice = choices.emplace_back();
    for (StringRef option : llvm::split(options, ','))
      choice += (prefix + option + ",").str();
  }
  std::vector<CompileResult> compiled(choices.size());
  std::mutex mutex;
  size_t done = 0;
  llvm::DefaultThreadPool pool;
  for (size_t i = 0; i < choices.size(); ++i)
    pool.async([&, i] {
      CompileRequest variant = request;
      variant.schedule = choices[i] + request.schedule;
      variant.saysIfSlow = false;
      compiled[i] = compile(variant);
      std::scoped_lock lock(mutex);
      showProgress("compiling", ++done, choices.size(), isWatched);
    });
  pool.wait();
  std::vector<CompileResult> candidates;
  for (const CompileResult &candidate : compiled)
    if (candidate.succeeded &&
        std::ranges::count(candidates, candidate.schedule,
                           &CompileResult::schedule) == 0)
      candidates.push_back(candidate);
  return candidates;
}

static void timeCandidates(ArrayRef<CompileResult> candidates,
                           Workload &workload, Workload &checked,
                           Expectation &expectation, Board &board,
                           bool isWatched) {
  constexpr unsigned kPatienceSeconds = 60;
  DeviceWorkload gpu(workload), checker(checked);
  board.hasDevice = true;
  gpu.device.name.copy(board.card, sizeof(board.card) - 1);
  for (; board.next < candidates.size();
       showProgress("timing", ++board.next, candidates.size(), isWatched)) {
    alarm(kPatienceSeconds);
    attnrt::Kernel kernel(candidates[board.next].output);
    checker.run(kernel);
    expectation.check();
    // The card is limited by power, so each candidate starts rested.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    board.milliseconds[board.next] = gpu.time(kernel, 15).medianMs;
  }
}

/// The times of the candidates, in memory that stays mapped.
static const Board &race(ArrayRef<CompileResult> candidates,
                         function_ref<void(Board &)> time) {
  void *memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED)
    attnrt::fail(
        "cannot share memory with the process that times the schedules");
  Board &board = *new (memory) Board;

  while (board.next < candidates.size()) {
    pid_t child = fork();
    if (child == 0)
      _exit(runTool([&] { time(board); }));
    if (child < 0 || waitpid(child, nullptr, 0) < 0 || !board.hasDevice)
      attnrt::fail("tuning needs a working GPU");
    if (board.next < candidates.size())
      llvm::errs() << "warning: left out a schedule that failed: "
                   << candidates[board.next++].schedule << "\n";
  }
  return board;
}

void tools::tune(const CompileRequest &request, Workload &workload,
                 Workload &checked, StringRef path, bool isWatched) {
  // Said before the minutes that compiling takes.
  if (request.device.empty())
    attnrt::fail("tuning needs a working GPU, and attn-run finds none");
  Expectation expectation(checked);
  std::string how = expectation.interpret(), schedule, card;
  double fastest = INFINITY, byDefault = 0;
  size_t tried = 0;
  // Each kernel of a program is tuned in turn, and then keeps its schedule.
  CompileRequest settled = request, listing = request;
  listing.listsAlternatives = true;
  auto rounds = compile(listing).alternatives;
  // For a kernel that this call does not launch, noise would choose.
  attnrt::Call call = workload.bind();
  for (const auto &launch : workload.description.launches)
    if (launch.runs >= 0 && call.getSize(launch.runs) == 0)
      llvm::erase_if(rounds, [&](const CompileResult::Alternatives &round) {
        return round.entry == launch.entry;
      });
  rounds.resize(std::max<size_t>(rounds.size(), 1));
  for (auto &[entry, prefix, alternatives] : rounds) {
    std::vector<CompileResult> candidates =
        compileCandidates(settled, prefix, alternatives, isWatched);
    const Board &board = race(candidates, [&](Board &own) {
      timeCandidates(candidates, workload, checked, expectation, own,
                     isWatched);
    });
    for (auto [candidate, time] : llvm::zip(candidates, board.milliseconds))
      if (time > 0 && time < fastest)
        std::tie(schedule, fastest) = std::tie(candidate.schedule, time);
    for (StringRef option : llvm::split(schedule, ','))
      if (option.starts_with(prefix))
        settled.schedule += ("," + option).str();
    byDefault = tried == 0 ? board.milliseconds[0] : byDefault;
    tried += candidates.size();
    card = board.card;
  }
  if (std::isinf(fastest))
    attnrt::fail("no schedule gave the right result");
  llvm::json::Object tuning{
      {"version", kTuningVersion}, {"kernel", workload.description.name},
      {"schedule", schedule},      {"card", card},
      {"milliseconds", fastest},   {"default_milliseconds", byDefault}};
  writeFile(path, request.path,
            formatv("{0:2}\n", llvm::json::Value(std::move(tuning))).str());
  llvm::outs() << formatv(
      "best of {0} schedules, each checked on {1}: {2:f4} ms, against {3:f4} "
      "ms by default\n{4}\nsaved to {5}\n",
      tried, how, fastest, byDefault, schedule, path);
}
