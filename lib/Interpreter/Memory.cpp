//===- Memory.cpp - Interprets loads and stores ---------------------------===//

#include "Machine.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

void Machine::read(Tile &tile, int64_t element, const attn_argument &tensor,
                   const char *address) {
  if (tile.reals.empty()) {
    tile.integers[element] = attnrt::readInteger(
        tensor.type == ATTN_U32 ? ATTN_I32 : tensor.type, address);
    return;
  }
  float &value = tile.reals[element];
  value = static_cast<float>(attnrt::readReal(tensor.type, address));
  if (std::isnan(value))
    onNanLoaded(tensor, address, value);
}

std::string interpreter::describeLine(Operation *op) {
  auto loc = op->getLoc()->findInstanceOf<FileLineColLoc>();
  return loc ? llvm::formatv("{0}:{1}:{2}: ", loc.getFilename().getValue(),
                             loc.getLine(), loc.getColumn())
                   .str()
             : "";
}

/// The address of an element, or null outside the view. If `op` is given, that
/// is warned about once.
char *Machine::locate(Operation *op, Value view, ArrayRef<int64_t> indices) {
  // Counting FLOPs makes no temporaries, which then read as zero.
  if (!tensors.at(getStorage(view)))
    return nullptr;
  const attn_argument &tensor = getTensor(view);
  int64_t offset = 0;
  for (auto [axis, index] : llvm::enumerate(indices)) {
    if (index >= 0 && index < tensor.shape[axis]) {
      offset += index * tensor.strides[axis];
      continue;
    }
    if (raw_ostream *warnings = options.warnings;
        op && warnings && warned.insert(op->getLoc()).second)
      *warnings << describeLine(op) << "warning: the index "
                << attnrt::formatShape(indices) << " is outside '"
                << tensor.name << "', of shape "
                << attnrt::formatShape(std::span(tensor.shape, tensor.rank))
                << "; a load gives zero and a store is dropped\n";
    return nullptr;
  }
  return static_cast<char *>(tensor.data) +
         offset * attnrt::getTypeBytes(tensor.type);
}

void Machine::forEachElement(Operation *op, Value view, ValueRange indices,
                             const Tile &tile, Visitor visit) {
  auto position = llvm::map_to_vector(
      indices, [&](Value index) { return getInteger(index); });
  SmallVector<unsigned, 2> axes = getRangeAxes(indices);
  auto ranges = llvm::map_to_vector(
      axes, [&](unsigned axis) { return get(indices[axis]).integers; });
  auto paging = view.getDefiningOp<PagedOp>();
  int64_t pageSize = paging ? static_cast<int64_t>(paging.getPageSize()) : 1;
  // Only the source's own accesses are warned about.
  op = isa<hopper::ColumnsOp>(op->getParentOp()) || gathersRows(indices)
           ? nullptr
           : op;
  auto locateRow = [&](ArrayRef<int64_t> logical) -> char * {
    if (!paging)
      return locate(op, view, logical);
    SmallVector<int64_t> actual(logical);
    int64_t &row = actual[actual.size() - 2];
    const char *entry =
        locate(op, paging.getTable(),
               {actual[0], llvm::divideFloorSigned(row, pageSize)});
    if (!entry)
      return nullptr;
    actual[0] = attnrt::readInteger(ATTN_I32, entry);
    row = llvm::mod(row, pageSize);
    return locate(op, view, actual);
  };
  // Most elements simply follow the one before them in memory.
  const attn_argument *tensor = tensors.at(getStorage(view));
  bool hasDenseRows = tensor && tile.cols > 1 && !axes.empty() &&
                      axes.back() + 1 == indices.size();
  int64_t bytes = cast<ViewType>(view.getType()).getElementBytes();
  for (int64_t element = 0; element < tile.size(); ++element) {
    bool exists[2] = {true, true};
    for (auto [axis, index] : llvm::enumerate(indices))
      if (isTile(index.getType()))
        position[axis] = get(index).integers[element / tile.cols];
    for (auto [i, axis, range] : llvm::enumerate(axes, ranges)) {
      bool alongCols = axes.size() == 2 ? i == 1 : tile.cols > 1;
      position[axis] = static_cast<int64_t>(
          static_cast<uint64_t>(range[0]) +
          (alongCols ? element % tile.cols : element / tile.cols));
      exists[alongCols ? 1 : 0] =
          position[axis] >= range[1] && position[axis] < range[2];
    }
    char *address = exists[0] && exists[1] ? locateRow(position) : nullptr;
    visit(element, address, exists[0], exists[1]);
    if (!address || !hasDenseRows)
      continue;
    int64_t stop = std::min(ranges.back()[2], tensor->shape[axes.back()]);
    for (int64_t left =
             std::min(tile.cols - element % tile.cols, stop - position.back());
         --left > 0;)
      visit(++element, address += bytes, true, true);
  }
}

Tile Machine::load(Operation *op, Type type, Value view, ValueRange indices,
                   bool zeroRows, bool zeroCols) {
  const attn_argument *tensor = tensors.at(getStorage(view));
  Tile tile(type);
  forEachElement(
      op, view, indices, tile,
      [&](int64_t element, char *address, bool rowExists, bool colExists) {
        bool isZero = (zeroRows && !rowExists) || (zeroCols && !colExists) ||
                      (rowExists && colExists);
        if (address)
          read(tile, element, *tensor, address);
        else if (!isZero && !tile.reals.empty())
          tile.reals[element] =
              NAN; // Shows up in any result that wrongly depends on it.
      });
  return tile;
}

Tiles Machine::evaluate(LoadOp op) {
  return {hold(load(op, op.getType(), op.getView(), op.getIndices(),
                    op.getZeroRows(), op.getZeroCols()))};
}

Tiles Machine::evaluate(hopper::FetchOp op) {
  SmallVector<unsigned, 2> axes = getRangeAxes(op.getIndices());
  auto endsWithView = [&](unsigned axis) {
    return hopper::stopsAtExtent(op.getView(), op.getIndices(), axis);
  };
  auto ring = op->getOperand(0).getDefiningOp<hopper::RingOp>();
  bool isTransposing = ring && ring.isTransposing();
  Type type =
      isTransposing ? ring.getLanding().getType() : op->getResultTypes()[0];
  Tile tile = load(op, type, op.getView(), op.getIndices(),
                   op.getClip() || endsWithView(axes.front()),
                   endsWithView(axes.back()));
  return {
      hold(isTransposing ? transpose(ring.getType(), &tile) : std::move(tile))};
}

void Machine::write(Operation *op, const attn_argument &tensor, char *address,
                    const Tile &tile, int64_t element, bool adds) {
  int64_t bytes = attnrt::getTypeBytes(tensor.type), before = 0;
  std::memcpy(&before, address, bytes);
  if (attnrt::isFloat(tensor.type)) {
    float value = tile.reals[element];
    if (adds)
      value += static_cast<float>(attnrt::readReal(tensor.type, address));
    if (std::isnan(value))
      onNanStored(op, tensor, address, tile.reals[element]);
    attnrt::writeReal(tensor.type, address, value);
  } else {
    attnrt::writeInteger(tensor.type, address, tile.integers[element]);
  }
  if (options.onStore)
    options.onStore(address);
  if (!options.findsRaces)
    return;

  constexpr uintptr_t kPage = 4096;
  std::vector<int32_t> &page =
      writers[reinterpret_cast<uintptr_t>(address) / kPage];
  page.resize(kPage);
  int32_t other =
      std::exchange(page[reinterpret_cast<uintptr_t>(address) % kPage],
                    adds ? -iteration : iteration);
  if (other == 0 || std::abs(other) == iteration || (adds && other < 0) ||
      std::memcmp(&before, address, bytes) == 0)
    return;
  attnrt::fail(describeLine(op),
               "a race: two parallel iterations store different values to one "
               "element of '",
               tensor.name, "'");
}

void Machine::store(Operation *op, Value value, Value view, ValueRange indices,
                    bool adds) {
  auto plain = dyn_cast<StoreOp>(op);
  std::optional<Tile> flipped;
  if (op->hasAttr("transposed"))
    flipped = transpose(getTransposedType(value.getType()), &get(value));
  const Tile &tile = flipped ? *flipped : get(value);
  const attn_argument &tensor = getTensor(view);
  auto isSkipped = [&](int64_t element) {
    return plain && (element / tile.cols % plain.getStep(0) != 0 ||
                     element % tile.cols % plain.getStep(1) != 0);
  };
  forEachElement(op, view, indices, tile,
                 [&](int64_t element, char *address, bool, bool) {
                   if (address && !isSkipped(element))
                     write(op, tensor, address, tile, element, adds);
                 });
}

/// There is no warning, since positions that do not exist have indices too.
void Machine::forEachIndex(Value view, ValueRange indexTiles,
                           function_ref<void(int64_t, char *)> visit) {
  Tiles indices = getAll(indexTiles);
  for (int64_t element = 0; element < indices[0]->size(); ++element) {
    auto position = llvm::map_to_vector(indices, [&](const TilePtr &index) {
      return index->integers[element];
    });
    if (char *address = locate(nullptr, view, position))
      visit(element, address);
  }
}

Tiles Machine::gather(Value view, ValueRange indices, Type type) {
  Tile tile(type);
  forEachIndex(view, indices, [&](int64_t at, char *address) {
    read(tile, at, getTensor(view), address);
  });
  return {hold(std::move(tile))};
}

void Machine::scatter(ScatterOp op) {
  forEachIndex(op.getView(), op.getIndices(), [&](int64_t at, char *address) {
    write(op, getTensor(op.getView()), address, get(op.getValue()), at,
          isAdding(op));
  });
}

Tiles Machine::evaluate(BoundsOp op) {
  auto position = llvm::map_to_vector(
      op.getIndices(), [&](Value index) { return getInteger(index); });
  int64_t length = getInteger(op.getLength()), low = length > 0 ? INT64_MAX : 0,
          high = length > 0 ? INT64_MIN : 0;
  for (int64_t i = 0; i < length; ++i, ++position[op.getAxis()]) {
    const char *address = locate(nullptr, op.getView(), position);
    int64_t value =
        address ? attnrt::readInteger(getTensor(op.getView()).type, address)
                : 0;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  return {makeInteger(low), makeInteger(high)};
}
