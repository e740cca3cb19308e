//===- TmaStores.cpp - Copies from shared to global memory ----------------===//
//
// Each warp stages its own 16 rows and starts its own copies, so warps need not
// meet. Where TMA would write more than the tile's range and the view allow,
// the threads copy the staged elements instead.
//
//===----------------------------------------------------------------------===//

#include "Addressing.h"

using namespace mlir;
using namespace mlir::hopper;

namespace {
/// Some columns of a warp's 16 rows, which pass through its part of the staging
/// buffer together.
struct Chunk {
  Value staging;
  /// Where it goes in the view.
  Values coordinates;
  /// Where it starts in this consumer's share of the tile.
  int64_t firstCol, cols;
};
} // namespace

constexpr int64_t kStagedPanelBytes = kWarpRows * kPanelBytes;

/// A quad's four registers become 16 bytes, which interleaves 8-bit columns.
static void stagePacked(Emitter &b, const Fragment &tile, const Chunk &chunk) {
  int64_t packing = getPacking(tile.element);
  for (int64_t col = 0; col < chunk.cols; col += 8 * packing) {
    Values matrices;
    for (int64_t i = 0, word = (chunk.firstCol + col) / (4 * packing); i < 4;
         ++i)
      matrices.push_back(word + i / 2 < b.holding.ownCols / packing
                             ? b.registerAt(tile, i % 2, word + i / 2)
                             : b.i32(0));
    int64_t bytes = col * 4 / packing;
    Value colBytes = b.add(b.andi(b.lane, 16), bytes % kPanelBytes);
    Value to = b.add(b.swizzle(b.i32(0), b.urem(b.lane, 16), colBytes),
                     bytes / kPanelBytes * kStagedPanelBytes);
    b.storeMatrices(matrices, b.add(chunk.staging, to));
  }
}

/// Each warp writes 32 bytes of all 64 rows that its consumer's warps will
/// copy.
static void stageTransposed(Emitter &b, const Fragment &tile, Value staging,
                            int64_t warpBytes) {
  Value own = b.urem(b.warp, 4);
  Value row = b.add(b.urem(b.lane, 8), b.mul(b.udiv(b.lane, 16), 8));
  Value to =
      b.add(b.sub(staging, b.mul(own, warpBytes)),
            b.swizzle(b.i32(0), row,
                      b.add(b.mul(own, 32), b.mul(b.andi(b.lane, 8), 2))));
  for (int64_t warp = 0; warp < 4; ++warp) {
    auto matrices = llvm::map_to_vector(llvm::seq<int64_t>(4), [&](int64_t i) {
      return b.registerAt(tile, i % 2, 2 * warp + i / 2);
    });
    b.storeMatrices(matrices, b.add(to, warp * warpBytes), /*transposes=*/true);
  }
}

/// The swizzle would give two neighbouring rows the same banks. So odd rows
/// write the halves of a panel in the other order.
static void stageFloats(Emitter &b, const Fragment &tile, const Chunk &chunk) {
  Value oddCols = b.mul(b.andi(b.lane, 4), 4), isOdd = b.ne(oddCols, 0);
  Value own = b.swizzle(chunk.staging, b.udiv(b.lane, 4),
                        b.mul(b.add(b.getCol(0), oddCols), 4));
  for (int64_t col = 0; col < chunk.cols; col += 8)
    for (int64_t row : {0, 1}) {
      int64_t ownCol = (chunk.firstCol + col) / 4;
      auto at = [&](int64_t i) {
        return i < b.holding.ownCols ? b.at(tile, row, i) : b.f32(0);
      };
      auto pick = [&](int64_t i) { return b.select(isOdd, at(i ^ 4), at(i)); };
      Value first = pick(ownCol), second = pick(ownCol + 1);
      Value to = b.add(b.xori(own, col % 32 * 4),
                       col / 32 * kStagedPanelBytes + row * 8 * kPanelBytes);
      b.inlinePtx("st.shared.v2.f32 [$2], {$0, $1};", "f,f,r,~{memory}", {},
                  {first, second, b.sharedAddress(to)});
    }
}

static void copyAtOnce(Emitter &b, StoreOp op, const Chunk &chunk) {
  int64_t panelCols = SharedLayout(op.getTile().getType()).panelCols;
  Value map = b.abi.getTensorMap(op.getView(), op.getIndices(), kWarpRows,
                                 op.getAdds());
  for (int64_t col = 0; col < chunk.cols; col += panelCols) {
    Values to = llvm::map_to_vector<6>(llvm::reverse(chunk.coordinates),
                                       [&](Value c) { return b.narrow(c); });
    to.front() = b.add(to.front(), col);
    Value from = b.sharedPointer(
        b.add(chunk.staging, col / panelCols * kStagedPanelBytes));
    if (op.getAdds())
      NVVM::CpAsyncBulkTensorReduceOp::create(
          b, map, from, NVVM::TMAReduxKind::ADD, NVVM::TMAStoreMode::TILE, to,
          Value());
    else
      NVVM::CpAsyncBulkTensorSharedCTAToGlobalOp::create(
          b, map, from, to, Value(), NVVM::TMAStoreMode::TILE, Value());
  }
  NVVM::CpAsyncBulkCommitGroupOp::create(b);
}

/// For a chunk of which only some elements may be written.
static void copyByElement(Emitter &b, StoreOp op, const Chunk &chunk) {
  unsigned rowAxis = getRowAxis(op.getIndices());
  int64_t bytes = op.getView().getType().getElementBytes();
  b.repeat(kWarpRows * chunk.cols / 32, [&](Value step) {
    Value row = b.urem(step, kWarpRows),
          col = b.add(b.mul(b.udiv(step, kWarpRows), 32), b.lane);
    Values position = chunk.coordinates;
    position[rowAxis] = b.add(position[rowAxis], b.widen(row));
    position.back() = b.add(position.back(), b.widen(col));
    auto indices = llvm::map_to_vector<4>(position, Fragment::ofScalar);
    Access access = locate(b, op.getView(), indices);
    Fragment exists =
        getExists(b, getRowRange(op.getIndices()), indices[rowAxis]);
    Value from =
        b.swizzle(chunk.staging, row, b.mul(col, bytes), kStagedPanelBytes);
    Value to = access.addresses.values[0],
          isValid = b.andi(access.isValid.values[0], exists.values[0]);
    if (op.getAdds())
      b.addGlobal(b.loadShared(b.getF32Type(), from), to, isValid);
    else
      b.storeGlobal(b.toWord(b.loadShared(b.getIntegerType(8 * bytes), from)),
                    to, bytes, isValid);
  });
  b.syncWarp();
}

/// Whether TMA can write this warp's rows, and whether otherwise some of them
/// may exist.
static std::pair<Value, Value> classifyRows(Emitter &b, StoreOp op,
                                            ValueRange coordinates) {
  unsigned rowAxis = getRowAxis(op.getIndices());
  auto rows = getRowRange(op.getIndices());
  Value firstRow = coordinates[rowAxis], endRow = b.add(firstRow, kWarpRows);
  Value start = rows.getStart() ? b.getScalar(rows.getStart()) : firstRow,
        stop = b.getScalar(rows.getStop());
  Value isSome = b.andi(b.gt(endRow, start), b.lt(firstRow, stop));

  // TMA clips at the tensor's end by itself, but cannot store to negative
  // coordinates.
  Value isWhole = b.ge(firstRow, start);
  bool hasFixedCols =
      op.getView().getType().getStaticExtent(coordinates.size() - 1) &&
      attn::getConstantNumber(
          op.getIndices().back().getDefiningOp<attn::RangeOp>().getFirst()) >=
          0;
  if (!stopsAtExtent(op.getView(), op.getIndices(), rowAxis))
    isWhole = b.andi(isWhole, b.le(endRow, stop));
  else if (hasFixedCols && attn::isMultipleOf(rows.getFirst(), kWarpRows) &&
           (!rows.getStart() || attn::isMultipleOf(rows.getStart(), kWarpRows)))
    // A warp's rows are then all stored by TMA, or none at all.
    isSome = b.i1(false);
  for (auto [coordinate, extent] :
       llvm::zip(coordinates, b.abi.getView(op.getView()).extents))
    isWhole = b.andi(isWhole, b.below(coordinate, extent));

  // It may write what does not exist, and TMA clips at all but an empty tensor.
  if (op.getSparse()) {
    isWhole = b.i1(true);
    for (Value extent : b.abi.getView(op.getView()).extents)
      isWhole = b.andi(isWhole, b.gt(extent, 0));
    isSome = b.i1(false);
  }

  Value isOwn = b.isFirstHolder();
  if (rows.getSize() < b.holding.slabRows)
    isOwn = b.andi(isOwn, b.below(b.getRowWarp(), rows.getSize() / kWarpRows));
  return {b.andi(isWhole, isOwn), b.andi(isSome, isOwn)};
}

static void lowerTmaStore(Emitter &b, StoreOp op) {
  RankedTensorType type = op.getTile().getType();
  if (op.getTransposed()) {
    type = cast<RankedTensorType>(attn::getTransposedType(type))
               .cloneWithEncoding(attn::HeldAttr::get(b.getContext(), true));
    b.hold(type);
  }
  SharedLayout layout(type);
  auto meet = [&] { op.getTransposed() ? meetWarpgroup(b) : b.syncWarp(); };
  int64_t panels = SharedLayout(op.getRing().getType()).panels;
  Fragment tile = b.get(op.getTile());
  Value staging = b.add(b.mul(b.warp, panels * kStagedPanelBytes),
                        b.shared.getRing(op.getRing()).data);
  Values coordinates = getCoordinates(b, op.getIndices());
  Value &firstRow = coordinates[getRowAxis(op.getIndices())];
  firstRow = b.add(firstRow, b.widen(b.getFirstRow()));
  coordinates.back() = b.add(coordinates.back(), b.widen(b.getFirstCol()));
  auto [isWhole, isSome] = classifyRows(b, op, coordinates);
  Value extent = b.abi.getView(op.getView()).extents.back();
  Value endsWithPiece =
      b.eq(b.andi(extent, kPieceBytes / layout.elementBytes - 1), 0);

  int64_t cols = llvm::divideCeilSigned(b.holding.cols, layout.panelCols) *
                 layout.panelCols,
          most = panels * layout.panelCols;
  for (int64_t firstCol = 0; firstCol < cols; firstCol += most) {
    Chunk chunk{staging, coordinates, firstCol,
                std::min(cols - firstCol, most)};
    chunk.coordinates.back() = b.add(coordinates.back(), firstCol);
    NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, b.getUnitAttr());
    meet();
    if (op.getTransposed())
      stageTransposed(b, tile, staging, panels * kStagedPanelBytes);
    else
      op.getAdds() ? stageFloats(b, tile, chunk) : stagePacked(b, tile, chunk);
    b.fenceAsyncProxy();
    meet();

    Value fits =
        b.andi(isWhole,
               b.ori(b.le(b.add(chunk.coordinates.back(), chunk.cols), extent),
                     endsWithPiece));
    b.when(b.andi(fits, b.elect()), [&] { copyAtOnce(b, op, chunk); });
    b.when(b.unlikely(b.andi(b.invert(fits), isSome)),
           [&] { copyByElement(b, op, chunk); });
  }
  // If the branches above lead straight into a loop's next round, ptxas takes
  // that whole loop to be divergent.
  b.syncWarp();
}

static void lowerDrain(Emitter &b, DrainOp op) {
  if (!op.getWithoutTma()) {
    NVVM::CpAsyncBulkWaitGroupOp::create(b, 0, UnitAttr());
    NVVM::FenceProxyOp::create(b, NVVM::ProxyKind::async_global, nullptr);
  }
  meetConsumers(b);
}

void hopper::addTmaStores(LoweringTable &table) {
  table.add(lowerTmaStore, lowerDrain);
}
