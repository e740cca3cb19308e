//===- SizeRings.cpp - Gives each ring the buffers that it needs ----------===//
//
//   %ring = ring : <1, ...>            %ring = ring : <2, ...>
//   %a = fetch %ring             =>    %a = fetch %ring
//   %b = fetch %ring                   %b = fetch %ring
//
// A rotated loop may hold one block's tile while it fetches the next, whatever
// `stages` says.
//
//   %a = stage %first, %x              %a = stage %first, %x
//   release %a                 =>      release %a
//   %b = stage %second, %y             %b = stage %first, %y
//
// A consumer must then wait until all have read the tile before, so this is
// done only as far as shared memory is short.
//
//===----------------------------------------------------------------------===//

#include "Share.h"
#include "Utils.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "attn/Dialect/Hopper/Transforms/Resources.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SIZERINGSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

/// Whether only the consumers use `ring`, and release each slot in its block.
static bool isPrivate(RingOp ring, const Share &partners) {
  return !ring.getOverlaid() && !partners.reads(ring) &&
         llvm::all_of(ring->getUsers(), [](Operation *stage) {
           return isa<StageOp>(stage) &&
                  llvm::count_if(stage->getUsers(), [&](Operation *user) {
                    return isa<ReleaseOp>(user) &&
                           user->getBlock() == stage->getBlock();
                  }) == 1;
         });
}

/// Whether a slot of `held` is out when one of `filled` is taken.
static bool isHeldAcross(RingOp held, RingOp filled) {
  return llvm::any_of(held->getUsers(), [&](Operation *stage) {
    Operation *release =
        *llvm::find_if(stage->getUsers(), llvm::IsaPred<ReleaseOp>);
    return isUsedBetween(filled, stage, release);
  });
}

static void shareBuffers(attn::KernelOp kernel) {
  Resources resources(kernel);
  int64_t excess = resources.sharedBytes - resources.availableBytes;
  // In the order of their first use, which needs the fewest rings.
  SmallVector<RingOp> kept;
  Share partners(kernel, /*isPartners=*/true);
  for (StageOp stage : attn::listOps<StageOp>(kernel)) {
    auto ring = stage.getRing().getDefiningOp<RingOp>();
    if (!ring || llvm::is_contained(kept, ring) || !isPrivate(ring, partners))
      continue;
    auto *host = llvm::find_if(kept, [&](RingOp other) {
      return excess > 0 && other.getType() == ring.getType() &&
             !isHeldAcross(ring, other) && !isHeldAcross(other, ring);
    });
    if (host == kept.end()) {
      kept.push_back(ring);
      continue;
    }
    excess -= ring.getBytes();
    ring.replaceAllUsesWith(host->getResult());
    ring.erase();
  }
}

/// A partner finishes a tile after the consumers, who would then wait for the
/// next tile's load.
static void relievePartner(attn::KernelOp kernel) {
  Share partners(kernel, /*isPartners=*/true);
  for (FetchOp fetch : attn::listOps<FetchOp>(kernel)) {
    auto ring = fetch.getRing().getDefiningOp<RingOp>();
    if (!partners.reads(ring) || ring.getType().getDepth() > 1 ||
        ring.getOverlaid() || fetch->getParentOfType<scf::ForOp>())
      continue;
    RingType lone = ring.getType();
    ring.getResult().setType(
        RingType::get(ring.getContext(), 2, lone.getTile()));
    if (Resources resources(kernel);
        resources.sharedBytes > resources.availableBytes)
      ring.getResult().setType(lone);
  }
}

namespace {
struct SizeRings : hopper::impl::SizeRingsPassBase<SizeRings> {
  void runOnKernel(attn::KernelOp kernel) override {
    auto deepen = [](Operation *, RingOp ring, int64_t held) {
      if (held > ring.getType().getDepth() && held <= kMaxRingDepth &&
          !ring.getOverlaid())
        ring.getResult().setType(
            RingType::get(ring.getContext(), held, ring.getType().getTile()));
      return success();
    };
    if (failed(traceOwnership(kernel, deepen)))
      return signalPassFailure();
    shareBuffers(kernel);
    relievePartner(kernel);
  }
};
} // namespace
