//===- CheckResources.cpp - Refuses tiles that do not fit an SM -----------===//

#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_CHECKRESOURCESPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

static std::string describe(RankedTensorType tile) {
  return llvm::formatv("{0} x {1} {2}", attn::getRows(tile),
                       attn::getCols(tile), tile.getElementType());
}

namespace {
struct CheckResources : hopper::impl::CheckResourcesPassBase<CheckResources> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    attn::KernelOp kernel = getOperation();
    Resources resources(kernel);
    // Fewer buffers cannot cure the registers, so those are reported first.
    int64_t available = resources.availableRegisters;
    bool fitsRegisters = resources.fitsRegisters() || allowSpills;
    if (fitsRegisters && !resources.fitsShared()) {
      InFlightDiagnostic error =
          emitError(kernel.getLoc(), "this schedule needs ")
          << resources.sharedBytes << " bytes of shared memory, and an SM has "
          << kSharedBytes
          << "; lower 'block', 'stages', 'tile_stages', 'store_cols' or "
             "'consumers'";
      for (RingOp ring : kernel.getOps<RingOp>())
        error.attachNote(ring.getLoc())
            << "'" << ring.getLabel() << "' takes " << ring.getBytes()
            << " bytes: " << ring.getType().getDepth() << " of "
            << describe(ring.getType().getTile());
      return signalPassFailure();
    }
    if (fitsRegisters)
      return;
    InFlightDiagnostic error =
        emitError(kernel.getLoc(), "this schedule needs ")
        << resources.tileRegisters << " registers a thread for tiles, and has "
        << available
        << "; lower 'block' or 'consumers', or turn off 'overlap', 'guard' or "
           "'rotate'";
    for (auto [value, registers] : resources.peakTiles)
      if (registers >= 8)
        error.attachNote(value.getLoc())
            << "this tile of " << describe(getTileType(value.getType()))
            << " takes " << registers;
    signalPassFailure();
  }
  using CheckResourcesPassBase::CheckResourcesPassBase;
};
} // namespace
