//===- ExplainLoops.cpp - Counts the inner loops' instructions ------------===//

#include "Explain.h"

#include "llvm/Support/FormatVariadic.h"

#include <map>

using namespace mlir;
using namespace mlir::attn;
using llvm::formatv;

namespace {
struct Instruction {
  StringRef name, text;
  /// The index that a branch goes to.
  std::optional<size_t> target;
  bool isConditional;
  /// The source that it comes from.
  std::pair<StringRef, unsigned> line;
};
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
    code.push_back({text.take_while(llvm::isAlnum), text, std::nullopt,
                    isConditional || text.contains(','), source});
  }
  for (Instruction &instruction : code)
    if (instruction.name == "BRA")
      instruction.target =
          labels.lookup(instruction.text.split("`(").second.split(')').first);
  return code;
}

/// The shortest way from a dot back to itself, which is a block that takes no
/// rare branch. It must pack weights `packs` times, which rules out going
/// around the softmax or half of it.
static std::vector<size_t> findShortestCycle(ArrayRef<Instruction> code,
                                             size_t start, size_t packs) {
  // A place is an index, and how much of the packing is done.
  size_t states = packs + 1, goal = states * start + packs;
  std::vector<size_t> queue{states * start}, cycle;
  DenseMap<size_t, size_t> cameFrom;
  for (size_t i = 0; i < queue.size() && !cameFrom.contains(goal); ++i) {
    const Instruction &instruction = code[queue[i] / states];
    bool fallsThrough =
        instruction.isConditional ||
        (instruction.name != "BRA" && instruction.name != "EXIT");
    size_t packed = std::min(
        queue[i] % states + (instruction.name == "F2FP" ? 1 : 0), packs);
    for (std::optional<size_t> next :
         {instruction.target,
          fallsThrough ? std::optional(queue[i] / states + 1) : std::nullopt})
      if (next && *next < code.size() &&
          cameFrom.try_emplace(states * *next + packed, queue[i]).second)
        queue.push_back(states * *next + packed);
  }
  for (size_t at = goal;
       cameFrom.contains(goal) && (cycle.empty() || at != queue.front());
       at = cameFrom[at])
    cycle.push_back(at / states);
  return cycle;
}

static size_t countOps(ArrayRef<Instruction> code, ArrayRef<size_t> loop,
                       StringRef name) {
  return llvm::count_if(loop,
                        [&](size_t i) { return code[i].name.ends_with(name); });
}

/// The loops around dots, shortest first.
static std::vector<std::vector<size_t>> findLoops(ArrayRef<Instruction> code,
                                                  size_t packs) {
  std::vector<std::vector<size_t>> loops;
  for (auto [i, instruction] : llvm::enumerate(code))
    if (instruction.name.ends_with("GMMA") && instruction.text.contains("gsb0"))
      if (std::vector<size_t> cycle = findShortestCycle(code, i, packs);
          !cycle.empty())
        loops.push_back(cycle);
  std::ranges::sort(loops, {}, &std::vector<size_t>::size);
  return loops;
}

/// The instructions of a loop within `loop` that waits for nothing, which is
/// one that makes a mask.
static size_t countPieces(ArrayRef<Instruction> code, ArrayRef<size_t> loop) {
  size_t count = 0;
  for (size_t i : loop)
    if (size_t start = code[i].target.value_or(i);
        start < i && llvm::all_of(
                         llvm::seq(start, i),
                         [&](size_t j) {
                           return code[j].name != "SYNCS" &&
                                  llvm::is_contained(loop, j);
                         }))
      count += i + 1 - start;
  return count;
}

/// The cycles of one SM partition, which runs one warp of each consumer.
static std::map<StringRef, size_t> countCycles(ArrayRef<Instruction> code,
                                               ArrayRef<size_t> loop) {
  std::map<StringRef, size_t> cycles{{"instruction issue", loop.size()}};
  for (size_t i : loop) {
    size_t cols = 0;
    if (code[i].name.ends_with("GMMA") &&
        !code[i].text.split('x').second.split('x').first.getAsInteger(10, cols))
      cycles["tensor cores"] += cols / 2;
    if (code[i].name == "MUFU")
      cycles["special functions"] += 8;
  }
  return cycles;
}

static std::string describeLoop(StringRef title, ArrayRef<Instruction> code,
                                ArrayRef<size_t> loop) {
  std::map<StringRef, size_t> counts, cycles = countCycles(code, loop);
  for (size_t i : loop)
    ++counts[code[i].name];
  auto list = [](const std::map<StringRef, size_t> &numbers) {
    SmallVector<std::pair<StringRef, size_t>> sorted(numbers.begin(),
                                                     numbers.end());
    llvm::sort(sorted, [](auto x, auto y) {
      return std::tie(y.second, x.first) < std::tie(x.second, y.first);
    });
    return llvm::map_to_vector(sorted, [](auto entry) {
      return formatv("{0} {1}", entry.first, entry.second).str();
    });
  };
  size_t pieces = countPieces(code, loop);
  return formatv(
      "{0}: {1} instructions for each warp and block{2}\n  mix: "
      "{3}\n  cycles: {4}\n  bound by: {5}\n",
      title, loop.size(),
      pieces
          ? formatv(", of which {0} run once for each 32 columns", pieces).str()
          : "",
      llvm::join(list(counts), ", "), llvm::join(list(cycles), ", "),
      StringRef(list(cycles).front()).rsplit(' ').first);
}

/// The loops that a common block takes, shortest first.
static std::vector<std::vector<size_t>>
findInnerLoops(ArrayRef<Instruction> code) {
  bool packs = llvm::any_of(code, [](const Instruction &i) {
    return i.name.ends_with("GMMA") &&
           i.text.split(", ").second.starts_with("R");
  });
  std::vector<std::vector<size_t>> loops = findLoops(code, packs ? 1 : 0);
  return loops.empty() ? loops
                       : findLoops(code, countOps(code, loops[0], "F2FP"));
}

void attn::remarkOnElementwiseWork(MLIRContext &context, StringRef listing,
                                   ArrayRef<std::string> entries) {
  double worst = 0;
  std::map<std::pair<StringRef, unsigned>, size_t> lines;
  for (StringRef entry : entries) {
    std::vector<Instruction> code = parseListing(listing, entry);
    std::vector<std::vector<size_t>> loops = findInnerLoops(code);
    if (loops.empty())
      continue;
    std::map<StringRef, size_t> cycles = countCycles(code, loops[0]);
    double ratio =
        1.0 *
        std::max(cycles["instruction issue"], cycles["special functions"]) /
        std::max<size_t>(cycles["tensor cores"], 1);
    if (ratio <= worst)
      continue;
    worst = ratio;
    lines.clear();
    for (size_t i : loops[0])
      ++lines[code[i].line];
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
  std::vector<std::vector<size_t>> loops = findInnerLoops(code);
  if (loops.empty())
    return "inner loop: there is none with a dot\n";
  // Its twin has the same dots elsewhere. So has the loop over tiles, which
  // stores too.
  auto countStores = [&](ArrayRef<size_t> loop) {
    return llvm::count_if(loop, [&](size_t i) {
      return llvm::is_contained({"STG", "STSM", "UTMASTG"}, code[i].name);
    });
  };
  auto twin = llvm::find_if(loops, [&](ArrayRef<size_t> loop) {
    return countOps(code, loop, "GMMA") == countOps(code, loops[0], "GMMA") &&
           countStores(loop) == countStores(loops[0]) &&
           llvm::none_of(
               loop, [&](size_t i) { return llvm::is_contained(loops[0], i); });
  });
  return describeLoop("inner loop", code, loops[0]) +
         (twin == loops.end() ? ""
                              : describeLoop("with the mask", code, *twin));
}
