//===- Explain.cpp - Tells a user what the compiler did -------------------===//

#include "Explain.h"

#include "attn/Dialect/Hopper/Transforms/Resources.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

using namespace mlir;
using namespace mlir::attn;
using hopper::describeTile;
using llvm::formatv;

/// Stores of all types share one buffer, so its own type means nothing.
static std::string describeBuffer(hopper::RingOp ring) {
  if (llvm::none_of(ring->getUsers(), llvm::IsaPred<hopper::StoreOp>))
    return describeTile(ring.getType());
  int64_t rows = getRows(hopper::getTileType(ring.getType()));
  return formatv("{0} x {1} bytes", rows, ring.getBytes() / rows);
}

static std::string describeHolders(hopper::MmaOp dot) {
  Holding holding(dot.getType().getTile(), Schedule::of(dot).consumers);
  int64_t rows = getRows(dot.getType().getTile());
  int64_t padding =
      llvm::divideCeilSigned(rows, holding.slabRows) * holding.slabRows - rows;
  bool isHandedOver =
      containsOp<hopper::HandOverOp>(dot->getParentOfType<KernelOp>());
  std::string text = holding.isByColumns ? ", whose columns the consumers share"
                     : holding.hasAllRows && isHandedOver
                         ? ", in the first consumer alone"
                     : holding.hasAllRows ? ", all of it in each consumer"
                                          : "";
  return padding ? formatv("{0}, with {1} rows of padding", text, padding).str()
                 : text;
}

/// The names of the compiler's own tensors would mean nothing to a user.
static std::string nameRing(hopper::RingOp ring) {
  return ring.getLabel().starts_with("attn_")
             ? "a tile from the workspace"
             : "'" + ring.getLabel().str() + "'";
}

static std::string describeOp(Operation *op) {
  if (auto ring = dyn_cast<hopper::RingOp>(op))
    return formatv(
        "{0} has {1} buffer(s) of {2} in shared memory, {3} KiB{4}",
        nameRing(ring), ring.getType().getDepth(), describeBuffer(ring),
        llvm::divideCeil(ring.getBytes(), 1024),
        ring.getOverlaid() ? ", which it shares with all others"
        : llvm::any_of(ring->getUsers(), llvm::IsaPred<hopper::VoteOp>)
            ? ", in which the warps vote"
        : llvm::any_of(ring->getUsers(), llvm::IsaPred<hopper::HandOverOp>)
            ? ", in which the first consumer hands them to the second"
        : llvm::any_of(ring->getUsers(), hopper::isExchange)
            ? ", in which the warps exchange rows"
        : ring.getVectors()
            ? ", which a helper warp computes once for each column"
        : ring.getReadOnce()   ? ", read once, so the first to leave L2"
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
    bool isGuarded =
        Schedule::of(op).guard && step.hasHeadroom() &&
        (!step.getMask() || getCols(step.getMask().getType()) > 64);
    return formatv("in {0} blocks, the softmax takes {1}",
                   step.getMask() ? "masked" : "full",
                   isGuarded ? "no maximum unless its row sums are large"
                             : "a maximum and rescales only if it rose far");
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
    return "the thread blocks claim these iterations one by one";
  return "";
}

std::string attn::listCounts(const Counts &counts, const char *format,
                             size_t most) {
  auto sorted = llvm::to_vector_of<std::pair<StringRef, size_t>>(counts);
  llvm::sort(sorted, [](auto x, auto y) {
    return std::tie(y.second, x.first) < std::tie(x.second, y.first);
  });
  SmallVector<std::string> items;
  for (auto [name, count] : ArrayRef(sorted).take_front(most))
    items.push_back(formatv(format, name, count));
  return llvm::join(items, ", ");
}

std::string attn::listLiveTiles(KernelOp kernel) {
  Counts tiles;
  for (auto [value, registers] : hopper::Resources(kernel).peakTiles) {
    auto loc = value.getLoc()->findInstanceOf<FileLineColLoc>();
    tiles[nameValue(value, loc ? formatv("line {0}", loc.getLine()).str()
                               : "others")] += registers;
  }
  return listCounts(tiles, "{1} for {0}", 6);
}

bool attn::hasMuchElementwiseWork(KernelOp kernel) {
  auto isWork = [](Operation &op) {
    return (op.hasTrait<OpTrait::Elementwise>() ||
            isa<GatherOp, hopper::PickOp>(op)) &&
           isMatrix(op.getResult(0).getType());
  };
  return llvm::any_of(listOps<scf::ForOp>(kernel), [&](scf::ForOp loop) {
    int64_t dots = llvm::range_size(loop.getOps<hopper::MmaOp>());
    return dots > 0 && llvm::count_if(*loop.getBody(), isWork) > 4 * dots;
  });
}

std::string attn::explainSchedule(KernelOp kernel, StringRef why) {
  Schedule schedule = Schedule::of(kernel);
  hopper::Resources resources(kernel);
  std::string text = formatv("kernel {0}\n  schedule: {1}\n{2}",
                             kernel.getSymName(), schedule.str(), why);
  if (kernel.getSummarizes())
    return formatv("kernel {0}\n  it finds the empty and full blocks of a mask "
                   "for the next kernel, unless the call is small\n",
                   kernel.getSymName());
  text += formatv(
      "  roles: a planner warp, helper warps that fill the rings, "
      "{1}and {0} consumer warpgroup(s) of 64 rows\n",
      schedule.consumers,
      hopper::hasPartner(kernel) ? "a partner that takes some dots, " : "");
  text += formatv("  shared memory: {0} of {1} bytes\n", resources.sharedBytes,
                  resources.availableBytes);
  text += formatv("  registers: tiles take {0} of the {1} that a consumer "
                  "thread's {2} leave for them\n",
                  resources.tileRegisters, resources.availableRegisters,
                  hopper::getConsumerRegisters(kernel));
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
