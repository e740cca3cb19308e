//===- PrepareOperands.cpp - Converts 8-bit operands in a first kernel ----===//
//
//                                  forall %keys, %all {
//   forall %rows { for %cols {       %t[%all, %keys] = %v[%keys, %all].T
//     dot %w, %v[%cols, %all]  =>  }
//   } }                            forall %rows { for %cols {
//                                    dot %w, %t[%all, %cols].T
//                                  } }
//
// The tensor cores need an 8-bit right operand transposed, or else widened.
// Copier warps would do either again for each parallel tile, with the shared
// memory's scarce bandwidth. Here it is done once, for the whole tensor.
//
//===----------------------------------------------------------------------===//

#include "FirstKernels.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

namespace mlir::attn {
#define GEN_PASS_DEF_PREPAREOPERANDSPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// The first kernel moves square tiles, a few for each claim.
constexpr int64_t kSide = 128, kTilesInClaim = 4;
/// What TMA can copy.
constexpr int64_t kMostAxes = 5, kLongestSide = 256;

namespace {
/// What a load needs of its tensor.
struct Conversion {
  Value view;
  unsigned rowAxis;
  Type element;

  bool transposes() const { return isEightBit(element); }
  /// Puts a list with an entry for each axis in the temporary's order.
  template <typename List>
  List arrange(List list) const {
    if (transposes())
      std::rotate(list.begin() + rowAxis, list.begin() + rowAxis + 1,
                  list.end());
    return list;
  }
};
} // namespace

/// A transposed temporary is interleaved, so a range cannot be cut short.
static bool coversAxis(Value range, ViewType view, unsigned axis) {
  DomainOp domain = getDomain(range);
  if (!domain || getConstantNumber(domain.getStart()) != 0)
    return false;
  if (auto size = domain.getStop().getDefiningOp<SizeOp>())
    return size.getSizeNameAttr() == view.getExtents()[axis];
  return view.getStaticExtent(axis) &&
         getConstantNumber(domain.getStop()) == view.getStaticExtent(axis);
}

static std::optional<Conversion> findConversion(LoadOp load) {
  ViewType view = load.getView().getType();
  ValueRange indices = load.getIndices();
  SmallVector<unsigned, 2> axes = getRangeAxes(indices);
  if (!isEightBit(view.getElementType()) || load.getView().getDefiningOp() ||
      !isMatrix(load.getType()) || axes.size() != 2 ||
      axes[1] + 1 != view.getRank() || view.getRank() > kMostAxes ||
      load->use_empty() || !load->getParentOfType<ForOp>())
    return {};
  Conversion conversion{load.getView(), axes[0],
                        getElementTypeOrSelf(load.getType())};
  if (!conversion.transposes())
    return conversion;
  Schedule schedule = Schedule::of(load);
  auto sizes = getOpenSizes(load->getParentOfType<KernelOp>(), schedule);
  auto getSize = [&](Value range) {
    return sizes.lookup_or(getAxis(range), getSide(range).size);
  };
  int64_t rows = getSize(indices[axes[0]]);
  bool isRightOperand = llvm::all_of(load->getUses(), [&](OpOperand &use) {
    return isa<DotOp>(use.getOwner()) && use.getOperandNumber() == 1 &&
           use.getOwner()->getBlock() == load->getBlock();
  });
  if (!isRightOperand || !getChip(load).hasTma || schedule.stages == 0 ||
      rows % 32 != 0 ||
      std::max(rows, getSize(indices.back())) > kLongestSide ||
      !coversAxis(indices[axes[0]], view, axes[0]))
    return {};
  return conversion;
}

/// Adds the first kernel, and gives the input through which `kernel` reads its
/// result.
static Value convertTensor(KernelOp kernel, const Conversion &conversion,
                           Location loc) {
  StringRef name = kernel.getArgumentName(conversion.view);
  // Each stage may hold a tile and its widened form.
  auto stages = static_cast<int>(getChip(kernel).getSharedBytes() /
                                 (3 * kSide * kSide + (8 << 10)));
  KernelOp first = insertFirstKernel(kernel, loc, "_prepares_" + name,
                                     {.stages = stages, .storeCols = kSide});
  TileBuilder b(loc, first.getBody()->getTerminator());
  auto type = cast<ViewType>(conversion.view.getType());
  Value source = first.addArgument(name, type, /*isOutput=*/false);
  SmallVector<Attribute> extents(type.getExtents());
  Values counts = llvm::map_to_vector<6>(
      extents, [&](Attribute extent) { return b.getExtent(extent); });
  Value tiles = b.udiv(b.add(counts[conversion.rowAxis], kSide - 1), kSide);
  counts[conversion.rowAxis] =
      b.udiv(b.add(tiles, kTilesInClaim - 1), kTilesInClaim);
  // Whole tiles, which end in zeros.
  StringAttr padded = b.getStringAttr("rows of " + first.getSymName());
  DefineOp::create(b, padded, b.mul(tiles, kSide));
  extents[conversion.rowAxis] = padded;
  Value target = first.addArgument(
      (first.getSymName() +
       (conversion.transposes() ? kInterleavedSuffix : ".widened"))
          .str(),
      ViewType::get(b.getContext(), conversion.element,
                    conversion.arrange(extents)),
      /*isOutput=*/true);

  Side cols{kSide, b.getStringAttr("cols")};
  Values domains;
  for (Value count : llvm::drop_end(counts))
    domains.push_back(b.domain(b.i64(0), count));
  domains.push_back(b.domain(b.i64(0), counts.back(), cols));
  Values place = b.enterParallel(domains);
  Value &rows = place[conversion.rowAxis], start = b.mul(rows, kTilesInClaim);
  LoopBuilder claimed(
      b, b.domain(start, b.min(b.add(start, kTilesInClaim), tiles)));
  rows = RangeOp::create(b, RangeType::get(b.getContext(), kSide, nullptr),
                         b.mul(claimed.items[0], kSide),
                         SizeOp::create(b, padded), Value());
  Value tile = LoadOp::create(
      b, makeTileType({kSide}, cols, conversion.element), source, place);
  StoreOp::create(b, conversion.transposes() ? b.emit<TransposeOp>(tile) : tile,
                  target, conversion.arrange(place), /*adds=*/false);
  claimed.finish();
  return kernel.addArgument(first.getArgumentName(target), target.getType(),
                            /*isOutput=*/false);
}

static void prepareOperands(KernelOp kernel) {
  if (!Schedule::of(kernel).prepare)
    return;
  DenseMap<std::tuple<Value, unsigned, Type>, Value> temporaries;
  kernel.walk([&](LoadOp load) {
    std::optional<Conversion> conversion = findConversion(load);
    if (!conversion)
      return;
    auto [view, rowAxis, element] = *conversion;
    Value &temporary = temporaries[{view, rowAxis, element}];
    if (!temporary)
      temporary = convertTensor(kernel, *conversion, load.getLoc());
    ScalarBuilder b(load.getLoc(), load);
    Value tile = LoadOp::create(
        b,
        conversion->transposes() ? getTransposedType(load.getType())
                                 : load.getType(),
        temporary, conversion->arrange(Values(load.getIndices())));
    load.replaceAllUsesWith(conversion->transposes() ? b.emit<TransposeOp>(tile)
                                                     : tile);
    load.erase();
  });
}

namespace {
struct PrepareOperands : attn::impl::PrepareOperandsPassBase<PrepareOperands> {
  void runOnOperation() override {
    if (failed(
            forEachCandidate(getOperation(), getArgument(), prepareOperands)))
      signalPassFailure();
  }
};
} // namespace
