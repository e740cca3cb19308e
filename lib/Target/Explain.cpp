//===- Explain.cpp - Tells a user what the compiler did -------------------===//

#include "Hopper.h"

#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "llvm/Support/FormatVariadic.h"

#include <map>
#include <set>

using namespace mlir;
using namespace mlir::attn;
using llvm::formatv;

static std::string describeTile(Type holder) {
  RankedTensorType tile = hopper::getTileType(holder);
  return formatv("{0} x {1} {2}", getRows(tile), getCols(tile),
                 tile.getElementType());
}

static std::string describeHolders(hopper::MmaOp dot) {
  hopper::Holding holding(dot.getType(), Schedule::of(dot).consumers);
  int64_t rows = getRows(dot.getType().getTile());
  int64_t padding =
      llvm::divideCeilSigned(rows, holding.slabRows) * holding.slabRows - rows;
  std::string text = holding.isByColumns ? ", whose columns the consumers share"
                     : holding.hasAllRows ? ", all of it in each consumer"
                                          : "";
  return padding ? formatv("{0}, with {1} rows of padding", text, padding).str()
                 : text;
}

static std::string describeOp(Operation *op) {
  if (auto ring = dyn_cast<hopper::RingOp>(op))
    return formatv(
        "'{0}' has {1} buffer(s) of {2} in shared memory, {3} KiB{4}",
        ring.getLabel(), ring.getType().getDepth(),
        describeTile(ring.getType()), llvm::divideCeil(ring.getBytes(), 1024),
        ring.getVectors()
            ? ", which a helper warp computes once for each column"
        : !ring.getSource()    ? ""
        : ring.isTransposing() ? ", which two copier warps fill by transposing"
                               : ", which two copier warps fill by widening");
  if (isa<JoinOp>(op))
    return "this loop is split over all SMs; the last part of a tile to finish "
           "merges them";
  if (auto dot = dyn_cast<hopper::MmaOp>(op))
    return formatv(
        "a dot of {0} from {1} gives {2}{3}", describeTile(dot.getLeftTile()),
        isTile(dot.getLhs().getType()) ? "registers" : "shared memory",
        describeTile(dot.getType()), describeHolders(dot));
  if (auto step = dyn_cast<SoftmaxStepOp>(op)) {
    if (step.getWeights().getType().getElementType().isF32())
      return "the softmax takes an exact maximum in every block, since its "
             "weights are used before they are cast";
    return step.getMask() ? "in masked blocks, the softmax takes a maximum and "
                            "rescales only if it rose far"
           : Schedule::of(op).guard && step.hasHeadroom()
               ? "in full blocks, the softmax takes no maximum unless its row "
                 "sums are large"
               : "in full blocks, the softmax takes a maximum and rescales "
                 "only if it rose far";
  }
  if (auto search = dyn_cast<FindRunOp>(op))
    return formatv(
        "the planner sorts this loop's blocks into {0}masked and full (no "
        "mask), {1}",
        getConstantNumber(search.getClassify().front().back().getOperand(0))
            ? ""
            : "empty (skipped), ",
        search.getSpans() ? "from indices alone" : "32 at a time");
  if (isa<scf::ForOp>(op) &&
      !op->getRegion(0).getOps<hopper::MmaOp>().empty()) {
    unsigned inFlight = 0, most = 0;
    for (Operation &inner : op->getRegion(0).front())
      most = std::max(most, inFlight += isa<hopper::MmaOp>(inner)     ? 1
                                        : isa<hopper::AwaitOp>(inner) ? -1
                                                                      : 0);
    return formatv("this loop has up to {0} dot(s) in flight in each consumer",
                   most);
  }
  if (isa<ClaimOp>(op))
    return "one thread block on each SM claims these iterations one by one";
  return "";
}

std::string attn::explainSchedule(KernelOp kernel) {
  Schedule schedule = Schedule::of(kernel);
  hopper::Resources resources(kernel);
  std::string text = formatv("kernel {0}\n  schedule: {1}\n",
                             kernel.getSymName(), schedule.str());
  text += formatv("  roles: a planner warp, helper warps that fill the rings, "
                  "{1}and {0} consumer warpgroup(s) of 64 rows\n",
                  schedule.consumers,
                  hopper::hasGatherer(kernel) ? "a gatherer, " : "");
  text += formatv("  shared memory: {0} of {1} bytes\n", resources.sharedBytes,
                  hopper::kSharedBytes);
  text +=
      formatv("  registers: tiles take {0} of a consumer thread's {1}\n",
              resources.tileRegisters, hopper::getConsumerRegisters(kernel));
  std::set<std::tuple<std::string, unsigned, std::string>> notes;
  kernel.walk([&](Operation *inner) {
    auto loc = inner->getLoc()->findInstanceOf<FileLineColLoc>();
    if (std::string note = describeOp(inner); loc && !note.empty())
      notes.emplace(loc.getFilename().str(), loc.getLine(), note);
  });
  for (const auto &[file, line, note] : notes)
    text += formatv("{0}:{1}: {2}\n", file, line, note);
  return text;
}

namespace {
struct Instruction {
  StringRef name, text;
  /// The index that a branch goes to.
  std::optional<size_t> target;
  bool isConditional;
};
} // namespace

static std::vector<Instruction> parseListing(StringRef listing) {
  std::vector<Instruction> code;
  llvm::StringMap<size_t> labels;
  for (StringRef line : llvm::split(listing, '\n')) {
    line = line.trim();
    if (line.starts_with(".L") && line.consume_back(":"))
      labels[line] = code.size();
    if (!line.starts_with("/*") || !line.ends_with(";"))
      continue;
    line = line.split("*/").second.trim();
    bool isConditional = line.starts_with("@");
    StringRef text = isConditional ? line.split(' ').second : line;
    code.push_back({text.take_while(llvm::isAlnum), text, std::nullopt,
                    isConditional || text.contains(',')});
  }
  for (Instruction &instruction : code)
    if (instruction.name == "BRA")
      instruction.target =
          labels.lookup(instruction.text.split("`(").second.split(')').first);
  return code;
}

/// The shortest way from a dot back to itself, which is a block that takes no
/// rare branch. With `packs`, it must pack weights, which rules out going
/// around every form of the softmax.
static std::vector<size_t> findShortestCycle(ArrayRef<Instruction> code,
                                             size_t start, bool packs) {
  // A place is twice an index, plus 1 once the packing is done.
  size_t goal = 2 * start + 1;
  std::vector<size_t> queue{packs ? 2 * start : goal}, cycle;
  DenseMap<size_t, size_t> cameFrom;
  for (size_t i = 0; i < queue.size() && !cameFrom.contains(goal); ++i) {
    const Instruction &instruction = code[queue[i] / 2];
    bool fallsThrough =
        instruction.isConditional ||
        (instruction.name != "BRA" && instruction.name != "EXIT");
    size_t hasPacked = instruction.name == "F2FP" ? 1 : queue[i] % 2;
    for (std::optional<size_t> next :
         {instruction.target,
          fallsThrough ? std::optional(queue[i] / 2 + 1) : std::nullopt})
      if (next && *next < code.size() &&
          cameFrom.try_emplace(2 * *next + hasPacked, queue[i]).second)
        queue.push_back(2 * *next + hasPacked);
  }
  for (size_t at = goal;
       cameFrom.contains(goal) && (cycle.empty() || at != queue.front());
       at = cameFrom[at])
    cycle.push_back(at / 2);
  return cycle;
}

std::string attn::explainMachineCode(StringRef cubin, StringRef entry) {
  llvm::Expected<std::string> listing = disassemble(cubin);
  if (!listing)
    return "inner loop: unknown, since " + toString(listing.takeError()) + "\n";
  std::vector<Instruction> code =
      parseListing(StringRef(*listing)
                       .split(("\n.text." + entry + ":").str())
                       .second.split("\t.section")
                       .first);
  std::vector<size_t> loop;
  bool packs = llvm::any_of(code, [](const Instruction &i) {
    return i.name.ends_with("GMMA") &&
           i.text.split(", ").second.starts_with("R");
  });
  for (auto [i, instruction] : llvm::enumerate(code))
    if (instruction.name.ends_with("GMMA") && instruction.text.contains("gsb0"))
      if (std::vector<size_t> cycle = findShortestCycle(code, i, packs);
          !cycle.empty() && (loop.empty() || cycle.size() < loop.size()))
        loop = cycle;
  if (loop.empty())
    return "inner loop: there is none with a dot\n";

  // Cycles of one SM partition, which runs one warp of each consumer.
  std::map<StringRef, size_t> counts,
      cycles{{"instruction issue", loop.size()}};
  for (size_t i : loop) {
    ++counts[code[i].name];
    size_t cols = 0;
    if (code[i].name.ends_with("GMMA") &&
        !code[i].text.split('x').second.split('x').first.getAsInteger(10, cols))
      cycles["tensor cores"] += cols / 2;
    if (code[i].name == "MUFU")
      cycles["special functions"] += 8;
  }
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
  return formatv("inner loop: {0} instructions for each warp and block\n  mix: "
                 "{1}\n  cycles: {2}\n  bound by: {3}\n",
                 loop.size(), llvm::join(list(counts), ", "),
                 llvm::join(list(cycles), ", "),
                 StringRef(list(cycles).front()).rsplit(' ').first);
}
