//===- Memory.cpp - Interprets loads and stores ---------------------------===//

#include "Machine.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

static unsigned getParameter(Value view) {
  return cast<BlockArgument>(view).getArgNumber();
}

static void readElement(Tile &tile, int64_t element, int32_t type,
                        const char *address) {
  if (attnrt::isFloat(type))
    tile.reals[element] = static_cast<float>(attnrt::readReal(type, address));
  else
    tile.integers[element] =
        attnrt::readInteger(type == ATTN_U32 ? ATTN_I32 : type, address);
}

/// The address of an element, or null outside the view. If `op` is given, that
/// is warned about once.
char *Machine::locate(Operation *op, Value view, ArrayRef<int64_t> indices) {
  const attn_argument &tensor = *call.given[getParameter(view)];
  int64_t offset = 0;
  for (auto [axis, index] : llvm::enumerate(indices)) {
    if (index >= 0 && index < tensor.shape[axis]) {
      offset += index * tensor.strides[axis];
      continue;
    }
    auto loc =
        op ? op->getLoc()->findInstanceOf<FileLineColLoc>() : FileLineColLoc();
    if (loc && options.warnings && warned.insert(loc).second)
      *options.warnings << loc.getFilename().getValue() << ":" << loc.getLine()
                        << ":" << loc.getColumn() << ": warning: the index "
                        << attnrt::formatShape(indices) << " is outside '"
                        << tensor.name << "', of shape "
                        << attnrt::formatShape(
                               std::span(tensor.shape, tensor.rank))
                        << "; a load gives zero and a store is dropped\n";
    return nullptr;
  }
  return static_cast<char *>(tensor.data) +
         offset * attnrt::getTypeBytes(tensor.type);
}

void Machine::forEachElement(
    Operation *op, Value view, ValueRange indices, const Tile &tile,
    function_ref<void(int64_t, char *, bool, bool)> visit) {
  auto position = llvm::map_to_vector(
      indices, [&](Value index) { return getInteger(index); });
  SmallVector<unsigned, 2> axes = getRangeAxes(indices);
  auto ranges = llvm::map_to_vector(
      axes, [&](unsigned axis) { return get(indices[axis]).integers; });
  Paging paging(op);
  auto locateRow = [&](ArrayRef<int64_t> logical) -> char * {
    if (!paging)
      return locate(op, view, logical);
    SmallVector<int64_t> actual(logical);
    int64_t &row = actual[actual.size() - 2];
    const char *entry =
        locate(op, paging.table,
               {actual[0], llvm::divideFloorSigned(row, paging.pageSize)});
    if (!entry)
      return nullptr;
    actual[0] = attnrt::readInteger(ATTN_I32, entry);
    row = llvm::mod(row, paging.pageSize);
    return locate(op, view, actual);
  };
  for (int64_t element = 0; element < tile.size(); ++element) {
    bool exists[2] = {true, true};
    for (auto [i, axis, range] : llvm::enumerate(axes, ranges)) {
      bool alongCols = axes.size() == 2 ? i == 1 : tile.cols > 1;
      position[axis] =
          range[0] + (alongCols ? element % tile.cols : element / tile.cols);
      exists[alongCols ? 1 : 0] =
          position[axis] >= range[1] && position[axis] < range[2];
    }
    visit(element, exists[0] && exists[1] ? locateRow(position) : nullptr,
          exists[0], exists[1]);
  }
}

void Machine::load(Operation *op, Value view, ValueRange indices, bool zeroRows,
                   bool zeroCols) {
  auto ring = op->getOperand(0).getDefiningOp<hopper::RingOp>();
  Tile tile(ring ? ring.getLanding().getType() : op->getResult(0).getType());
  int32_t type = call.given[getParameter(view)]->type;
  forEachElement(
      op, view, indices, tile,
      [&](int64_t element, char *address, bool rowExists, bool colExists) {
        bool isZero = (zeroRows && !rowExists) || (zeroCols && !colExists) ||
                      (rowExists && colExists);
        if (address)
          readElement(tile, element, type, address);
        else if (!isZero && attnrt::isFloat(type))
          tile.reals[element] =
              NAN; // Shows up in any result that wrongly depends on it.
      });
  if (ring && ring.isTransposing())
    tile = transpose(ring.getType(), &tile);
  values[op->getResult(0)] = std::make_shared<Tile>(std::move(tile));
}

void Machine::store(Operation *op, Value value, Value view,
                    ValueRange indices) {
  const Tile &tile = get(value);
  int32_t type = call.given[getParameter(view)]->type;
  forEachElement(
      op, view, indices, tile, [&](int64_t element, char *address, bool, bool) {
        if (!address)
          return;
        if (attnrt::isFloat(type))
          attnrt::writeReal(type, address, tile.reals[element]);
        else
          attnrt::writeInteger(type, address, tile.integers[element]);
        if (options.onStore)
          options.onStore(address);
      });
}

bool Machine::runAccess(Operation *op) {
  if (auto access = dyn_cast<LoadOp>(op)) {
    load(op, access.getView(), access.getIndices(), access.getZeroRows(),
         access.getZeroCols());
  } else if (auto access = dyn_cast<hopper::FetchOp>(op)) {
    SmallVector<unsigned, 2> axes = getRangeAxes(access.getIndices());
    auto endsWithView = [&](unsigned axis) {
      return hopper::stopsAtExtent(op, access.getView(), access.getIndices(),
                                   axis);
    };
    load(op, access.getView(), access.getIndices(),
         access.getClip() || endsWithView(axes[0]), endsWithView(axes[1]));
  } else if (auto access = dyn_cast<StoreOp>(op)) {
    store(op, access.getValue(), access.getView(), access.getIndices());
  } else if (auto access = dyn_cast<hopper::StoreOp>(op)) {
    store(op, access.getTile(), access.getView(), access.getIndices());
  } else if (auto gather = dyn_cast<GatherOp>(op)) {
    Tile tile(gather.getType());
    Tiles indices = getAll(gather.getIndices());
    for (int64_t element = 0; element < tile.size(); ++element) {
      auto position = llvm::map_to_vector(indices, [&](const TilePtr &index) {
        return index->integers[element];
      });
      // No warning, since positions that do not exist have indices too.
      if (const char *address = locate(nullptr, gather.getView(), position))
        readElement(tile, element,
                    call.given[getParameter(gather.getView())]->type, address);
    }
    values[gather] = std::make_shared<Tile>(std::move(tile));
  } else if (auto bounds = dyn_cast<BoundsOp>(op)) {
    auto position = llvm::map_to_vector(
        bounds.getIndices(), [&](Value index) { return getInteger(index); });
    int64_t length = getInteger(bounds.getLength()),
            low = length > 0 ? INT64_MAX : 0, high = length > 0 ? INT64_MIN : 0;
    for (int64_t i = 0; i < length; ++i, ++position[bounds.getAxis()]) {
      const char *address = locate(nullptr, bounds.getView(), position);
      int64_t value =
          address
              ? attnrt::readInteger(
                    call.given[getParameter(bounds.getView())]->type, address)
              : 0;
      low = std::min(low, value);
      high = std::max(high, value);
    }
    set(op->getResults(), {makeInteger(low), makeInteger(high)});
  } else {
    return false;
  }
  return true;
}
