//===- ExplainLoops.cpp - Counts the inner loops' instructions ------------===//

#include "Explain.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn;
using llvm::formatv;

namespace {
struct Instruction {
  StringRef name, text;
  bool fallsThrough;
  /// The source that it comes from.
  std::pair<StringRef, unsigned> line;
  /// Where a branch goes.
  const Instruction *target = nullptr;
};

using Loop = std::vector<const Instruction *>;
} // namespace

static std::vector<Instruction> parseListing(StringRef listing,
                                             StringRef entry) {
  listing = listing.split(("\n.text." + entry + ":").str())
                .second.split("\t.section")
                .first;
  std::vector<Instruction> code;
  llvm::StringMap<size_t> labels;
  std::pair<StringRef, unsigned> source;
  for (StringRef line : llvm::split(listing, '\n')) {
    line = line.trim();
    if (line.consume_front("//## File \"")) {
      std::tie(source.first, line) = line.rsplit("\", line ");
      line.consumeInteger(10, source.second);
    }
    if (line.starts_with(".L") && line.consume_back(":"))
      labels[line] = code.size();
    if (!line.starts_with("/*") || !line.ends_with(";"))
      continue;
    line = line.split("*/").second.trim();
    bool isConditional = line.starts_with("@");
    StringRef text = isConditional ? line.split(' ').second : line;
    StringRef name = text.take_while(llvm::isAlnum);
    bool leaves = name == "BRA" || name == "EXIT";
    code.push_back(
        {name, text, !leaves || isConditional || text.contains(','), source});
  }
  for (Instruction &instruction : code)
    if (instruction.name == "BRA")
      instruction.target =
          code.data() +
          labels.lookup(instruction.text.split("`(").second.split(')').first);
  return code;
}

/// The shortest way from a dot back to itself, which is a block that takes no
/// rare branch. It must pack weights `packs` times, which rules out going
/// around the softmax or half of it.
static Loop findShortestCycle(ArrayRef<Instruction> code,
                              const Instruction *start, size_t packs) {
  // An instruction, and how much of the packing is done.
  using Place = std::pair<const Instruction *, size_t>;
  Place goal{start, packs};
  std::vector<Place> queue{{start, 0}};
  DenseMap<Place, Place> cameFrom;
  for (size_t i = 0; i < queue.size() && !cameFrom.contains(goal); ++i) {
    auto [at, packed] = queue[i];
    if (at->name == "F2FP" && packed < packs)
      ++packed;
    for (const auto *next : {at->target, at->fallsThrough ? at + 1 : nullptr})
      if (next && next != code.end() &&
          cameFrom.try_emplace({next, packed}, queue[i]).second)
        queue.emplace_back(next, packed);
  }
  if (!cameFrom.contains(goal))
    return {};
  Loop cycle{start};
  for (Place at = cameFrom[goal]; at != queue.front(); at = cameFrom[at])
    cycle.push_back(at.first);
  return cycle;
}

static size_t countOps(const Loop &loop, StringRef name) {
  return llvm::count_if(loop, [&](auto *i) { return i->name.ends_with(name); });
}

static bool isWarpDot(const Instruction &i) {
  return i.name.ends_with("MMA") && !i.name.ends_with("GMMA");
}

/// The innermost loops around dots, shortest first.
static std::vector<Loop> findLoops(ArrayRef<Instruction> code, size_t packs) {
  std::vector<Loop> all, loops;
  // One mma.sync stands for all those before the next branch.
  bool isCovered = false;
  for (const Instruction &i : code) {
    if (isWarpDot(i) ? !std::exchange(isCovered, true)
                     : i.name.ends_with("GMMA") && i.text.contains("gsb0"))
      if (Loop cycle = findShortestCycle(code, &i, packs); !cycle.empty())
        all.push_back(cycle);
    isCovered &= !i.target;
  }
  // The way around a tile that has no blocks can be shorter than a heavy block.
  for (const Loop &outer : all) {
    auto ends = std::ranges::minmax(outer);
    if (llvm::none_of(all, [&](const Loop &inner) {
          auto [first, last] = std::ranges::minmax(inner);
          return ends.min < first && last < ends.max &&
                 !llvm::is_contained(outer, inner.front());
        }))
      loops.push_back(outer);
  }
  std::ranges::sort(loops, {}, &Loop::size);
  return loops;
}

/// The instructions of a loop within `loop` that waits for nothing, which is
/// one that makes a mask.
static size_t countPieces(const Loop &loop) {
  auto isPiece = [&](const Instruction &i) {
    return i.name != "SYNCS" && llvm::is_contained(loop, &i);
  };
  size_t count = 0;
  for (const Instruction *i : loop)
    if (i->target && i->target < i && std::all_of(i->target, i, isPiece))
      count += i + 1 - i->target;
  return count;
}

/// The cycles of one SM partition, which runs one warp of each consumer.
static Counts countCycles(const Loop &loop) {
  Counts cycles{{"instruction issue", loop.size()}};
  for (const Instruction *i : loop) {
    size_t cols = 0;
    if (i->name.ends_with("GMMA") &&
        !i->text.split('x').second.split('x').first.getAsInteger(10, cols))
      cycles["tensor cores"] += cols / 2;
    // As on an A100. Most other cards take longer.
    if (isWarpDot(*i))
      cycles["tensor cores"] += 8;
    if (i->name == "MUFU")
      cycles["special functions"] += 8;
  }
  return cycles;
}

static std::string describeLoop(StringRef title, const Loop &loop) {
  Counts mix, cycles = countCycles(loop);
  for (const Instruction *i : loop)
    ++mix[i->name.str()];
  size_t pieces = countPieces(loop);
  return formatv(
      "{0}: {1} instructions for each warp and block{2}\n  mix: "
      "{3}\n  cycles: {4}\n  bound by: {5}\n",
      title, loop.size(),
      pieces
          ? formatv(", of which {0} run once for each 32 columns", pieces).str()
          : "",
      listCounts(mix, "{0} {1}"), listCounts(cycles, "{0} {1}"),
      llvm::max_element(cycles, llvm::less_second())->first);
}

/// The loops that a common block takes, shortest first.
static std::vector<Loop> findInnerLoops(ArrayRef<Instruction> code) {
  auto has = [](StringRef text) {
    return [=](const Instruction &i) { return i.text.contains(text); };
  };
  bool hasExponential = llvm::any_of(code, has("MUFU.EX2"));
  bool packs = llvm::any_of(code, [&](const Instruction &i) {
    return isWarpDot(i) ? hasExponential
                        : i.name.ends_with("GMMA") &&
                              i.text.split(", ").second.starts_with("R");
  });
  std::vector<Loop> loops = findLoops(code, 0);
  // A loop with one dot and no exponential takes its operand from memory.
  bool loads =
      !loops.empty() && !hasExponential &&
      llvm::count_if(llvm::make_pointee_range(loops[0]), has("LE gsb0")) == 1;
  if (packs && !loads)
    loops = findLoops(code, 1);
  return loops.empty() ? loops : findLoops(code, countOps(loops[0], "F2FP"));
}

void attn::remarkOnElementwiseWork(MLIRContext &context, StringRef listing,
                                   ArrayRef<std::string> entries) {
  double worst = 0;
  std::map<std::pair<StringRef, unsigned>, size_t> lines;
  for (StringRef entry : entries) {
    std::vector<Instruction> code = parseListing(listing, entry);
    std::vector<Loop> loops = findInnerLoops(code);
    if (loops.empty())
      continue;
    Counts cycles = countCycles(loops[0]);
    double ratio =
        1.0 *
        std::max(cycles["instruction issue"], cycles["special functions"]) /
        std::max<size_t>(cycles["tensor cores"], 1);
    if (ratio <= worst)
      continue;
    worst = ratio;
    lines.clear();
    for (const Instruction *i : loops[0])
      ++lines[i->line];
  }
  if (worst < 2.5)
    return;
  auto [place, count] = *llvm::max_element(lines, llvm::less_second());
  emitRemark(FileLineColLoc::get(&context, place.first, place.second, 1),
             Cost::Multiple)
      << formatv(
             "the work on single elements takes {0:f1} times as long as this "
             "loop's dots, and {1}% of its instructions come from this line; "
             "terms that depend only on the row, only on the column or only on "
             "their distance cost far less than those that need both",
             worst, 100 * count / llvm::sum_of(llvm::make_second_range(lines)))
             .str();
}

std::string attn::explainMachineCode(StringRef listing, StringRef entry) {
  std::vector<Instruction> code = parseListing(listing, entry);
  std::vector<Loop> loops = findInnerLoops(code);
  if (loops.empty())
    return "inner loop: there is none with a dot\n";
  // Its twin has the same dots elsewhere. So has the loop over tiles, which
  // stores too.
  auto countStores = [](const Loop &loop) {
    return llvm::count_if(loop, [](const Instruction *i) {
      return llvm::is_contained({"STG", "STSM", "UTMASTG"}, i->name);
    });
  };
  std::string text = describeLoop("inner loop", loops[0]);
  for (const Loop &twin : loops)
    if (countOps(twin, "MMA") == countOps(loops[0], "MMA") &&
        countStores(twin) == countStores(loops[0]) &&
        std::ranges::find_first_of(twin, loops[0]) == twin.end())
      return text + describeLoop("with the mask", twin);
  return text;
}
