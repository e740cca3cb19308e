//===- CheckResources.cpp - Refuses tiles that do not fit an SM -----------===//

#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_CHECKRESOURCESPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

/// Names the options that are not at their least.
static std::string advise(ArrayRef<std::pair<StringRef, bool>> options) {
  SmallVector<StringRef> names;
  for (auto [name, helps] : options)
    if (helps)
      names.push_back(name);
  if (names.empty())
    return "; make its largest tile smaller";
  StringRef last = names.pop_back_val();
  return ("; lower '" + llvm::join(names, "', '") +
          (names.empty() ? "" : "' or '") + last + "'")
      .str();
}

namespace {
struct CheckResources : hopper::impl::CheckResourcesPassBase<CheckResources> {
  void runOnKernel(attn::KernelOp kernel) override {
    markAllAnalysesPreserved();
    Resources resources(kernel);
    attn::Schedule schedule = attn::Schedule::of(kernel);
    // Fewer buffers cannot cure the registers, so those are reported first.
    bool fitsRegisters = resources.fitsRegisters() || allowSpills;
    if (fitsRegisters && !resources.fitsShared()) {
      InFlightDiagnostic error =
          emitError(kernel.getLoc(), "this schedule needs ")
          << resources.sharedBytes << " bytes of shared memory, and "
          << (countResidents(kernel) > 1 ? "half an SM has " : "an SM has ")
          << resources.availableBytes
          << advise({{"block", schedule.block > 16},
                     {"residents", countResidents(kernel) > 1},
                     {"stages", schedule.stages > 0},
                     {"tile_stages", schedule.tileStages > 0},
                     {"store_cols", schedule.storeCols > 0},
                     {"consumers", schedule.consumers > 1}});
      for (RingOp ring : kernel.getOps<RingOp>())
        error.attachNote(ring.getLoc())
            << "'" << ring.getLabel() << "' takes " << ring.getBytes()
            << " bytes: " << ring.getType().getDepth() << " of "
            << describeTile(ring.getType());
      return refuse(error);
    }
    if (fitsRegisters)
      return;
    InFlightDiagnostic error =
        emitError(kernel.getLoc(), "this schedule needs ")
        << resources.tileRegisters << " registers a thread for tiles, and has "
        << resources.availableRegisters
        << advise({{"block", schedule.block > 16},
                   {"consumers", schedule.consumers > 1},
                   {"overlap", schedule.overlap},
                   {"guard", schedule.guard},
                   {"rotate", schedule.rotate}});
    for (auto [value, registers] : resources.peakTiles)
      if (registers >= 8)
        error.attachNote(value.getLoc())
            << "this tile of " << describeTile(value.getType()) << " takes "
            << registers;
    refuse(error);
  }

  void refuse(InFlightDiagnostic &error) {
    if (&attn::getChip(getOperation()) != attnrt::kChips)
      error.attachNote(UnknownLoc::get(&getContext()))
          << "the chip is " << attn::getChip(getOperation()).name;
    signalPassFailure();
  }
  using CheckResourcesPassBase::CheckResourcesPassBase;
};
} // namespace
