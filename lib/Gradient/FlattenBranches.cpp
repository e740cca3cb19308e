//===- FlattenBranches.cpp - From a branch around a block to a skip -------===//
//
//   for %cols {                            for %cols {
//     %term = if %wanted {                   skip not %wanted
//       %d_k[%cols] += f; yield g    =>      %d_k[%cols] += f
//     } else { yield 0 }                     sum g
//     sum %term }                          }
//
// Only a loop without branches around its writes can be interchanged.
//
//===----------------------------------------------------------------------===//

#include "Nest.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Whether `loop` does nothing when `branch` takes its other side than `busy`.
static bool holdsAllWork(ForOp loop, scf::IfOp branch, Region &busy) {
  auto isZeroOtherwise = [&](Value sum) {
    Value term = getAddend(sum);
    return term.getDefiningOp() == branch &&
           getConstantNumber(
               getIncomingValues(term)[1 - busy.getRegionNumber()]) == 0;
  };
  return llvm::all_of(loop.getResults(), isZeroOtherwise) &&
         llvm::all_of(listWrites(loop), [&](Operation *write) {
           return busy.isAncestor(write->getParentRegion());
         });
}

static bool flatten(ForOp loop) {
  for (scf::IfOp branch : loop.getOps<scf::IfOp>())
    for (Region &busy : branch->getRegions()) {
      Value condition = branch.getCondition();
      if (busy.empty() || !SkipOp::isKnownAhead(condition, loop) ||
          !holdsAllWork(loop, branch, busy))
        continue;
      TileBuilder b(branch.getLoc(), branch);
      SkipOp::create(b,
                     busy.getRegionNumber() ? condition : b.invert(condition));
      branch.replaceAllUsesWith(cloneBody(b, busy.front(), {}));
      branch.erase();
      return true;
    }
  return false;
}

void gradient::flattenBranches(Draft &, KernelOp kernel) {
  tidy(kernel);
  for (ForOp loop : listOps<ForOp>(kernel)) {
    while (containsOp<DotOp>(loop) && containsOp<StoreOp>(loop) &&
           hasOnlyPlainSums(loop) && flatten(loop))
      tidy(kernel);
  }
}
