//===- ClearGaps.cpp - Zeroes only what no store reaches ------------------===//
//
//                                       forall %side, %rows before offsets[0],
//   zeroed %o                                       or from offsets[last] on {
//   forall %s, %rows in            =>     store 0, %o[%rows] }
//       offsets[%s] to [%s + 1] {       forall %s, %rows ... {
//     store %x, %o[%rows] }               store %x, %o[%rows] }
//
// Packed sequences as a rule leave no such gap, so the first kernel has no
// work.
//
//===----------------------------------------------------------------------===//

#include "FirstKernels.h"
#include "attn/Dialect/Attn/Analysis/Coverage.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

namespace mlir::attn {
#define GEN_PASS_DEF_CLEARGAPSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

constexpr int64_t kWidestTile = 256;

/// What each kernel that takes the output covers of it, with its only access.
/// Several are alternatives, of which a call runs one.
static std::optional<Coverage> findCommonCoverage(ArrayRef<KernelOp> kernels,
                                                  StringRef name) {
  std::optional<Coverage> common;
  for (KernelOp kernel : kernels) {
    Value view = kernel.findArgument(name);
    if (!view || view.use_empty())
      continue;
    auto store = dyn_cast<StoreOp>(*view.user_begin());
    if (!view.hasOneUse() || !store || store.getAdds() ||
        store.getOntoZeros() || kernel.getFallback() ||
        containsOp<SkipOp>(kernel))
      return {};
    std::optional<Coverage> own = findCoverage(store, kernels);
    if (!own || (common && common != own))
      return {};
    common = own;
  }
  return common;
}

/// Gives false if rows are too short for that to pay, or too long for a tile.
static bool addClearing(KernelOp writer, Value output, Coverage coverage) {
  auto type = cast<ViewType>(output.getType());
  int64_t width = type.getStaticExtent(type.getRank() - 1).value_or(0);
  if (coverage.axis + 1 == type.getRank() || width < 16 ||
      width > kWidestTile || !isa<FloatType>(type.getElementType()))
    return false;
  StringRef name = writer.getArgumentName(output);
  KernelOp first = insertFirstKernel(writer, writer.getLoc(), "_clears_" + name,
                                     {.consumers = 1, .storeCols = 0});
  auto list = cast<ViewType>(writer.findArgument(coverage.offsets).getType());
  Value offsets = first.addArgument(coverage.offsets, list, /*isOutput=*/false),
        target = first.addArgument(name, type, /*isOutput=*/true);
  TileBuilder b(first.getLoc(), first.getBody()->getTerminator());
  Value last = b.sub(b.getExtent(list.getExtents()[0]), 1),
        length = b.getExtent(type.getExtents()[coverage.axis]);
  Values domains;
  for (auto [axis, extent] : llvm::enumerate(type.getExtents().drop_back()))
    if (axis != coverage.axis)
      domains.push_back(b.domain(b.i64(0), b.getExtent(extent)));

  Value isAfter = b.eq(b.enterParallel(b.domain(b.i64(0), b.i64(2)))[0], 1);
  Value offset = b.clamp(
      LoadOp::create(b, b.getI64Type(), offsets, b.select(isAfter, last, 0)), 0,
      length);
  Side rows{kConsumerRows, b.getStringAttr("rows")};
  domains.push_back(b.domain(b.select(isAfter, offset, 0),
                             b.select(isAfter, length, offset), rows));
  Values place = b.enterParallel(domains);
  std::rotate(place.begin() + coverage.axis, place.end() - 1, place.end());
  place.push_back(b.wholeRange(b.i64(0), width));
  auto zeros =
      b.getZeroAttr(makeTileType(rows, {width}, type.getElementType()));
  StoreOp::create(b, arith::ConstantOp::create(b, zeros), target, place);
  return true;
}

static void clearGaps(KernelOp kernel) {
  auto module = kernel->getParentOfType<ModuleOp>();
  for (Value output : llvm::to_vector(kernel.getBody()->getArguments())) {
    StringRef name = kernel.getArgumentName(output);
    ProgramOp program = getProgram(module);
    if (!kernel.isZeroed(output) ||
        (program &&
         !llvm::is_contained(program.getOutputs().getAsValueRange<StringAttr>(),
                             name)))
      continue;
    SmallVector<KernelOp> kernels = getKernels(module);
    std::optional<Coverage> coverage = findCommonCoverage(kernels, name);
    if (coverage && !output.use_empty() &&
        (coverage->offsets.empty() || addClearing(kernel, output, *coverage)))
      for (KernelOp each : kernels)
        each.unmarkZeroed(name);
  }
}

namespace {
struct ClearGaps : attn::impl::ClearGapsPassBase<ClearGaps> {
  void runOnOperation() override {
    if (failed(forEachCandidate(getOperation(), getArgument(), clearGaps)))
      signalPassFailure();
  }
};
} // namespace
