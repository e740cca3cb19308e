//===- Indexing.cpp - Loads, stores and slices ----------------------------===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

/// The type of a new axis, which no other in the kernel shares a name with.
RangeType Translator::nameRange(int64_t size, StringRef name) {
  std::string id = name == "_" ? "range" : name.str();
  for (size_t stem = id.size(), i = 2; !axisIds.insert(id).second; ++i)
    id = id.substr(0, stem) + std::to_string(i);
  return RangeType::get(b.getContext(), size, b.getStringAttr(id));
}

Object Translator::makeWholeRange(Value first, int64_t size) {
  Value stop = b.emit<arith::AddIOp>(first, b.i64(size));
  return {.kind = Object::Range,
          .value = RangeOp::create(b, RangeType::get(b.getContext(), size),
                                   first, stop, nullptr),
          .rows = {.size = size}};
}

Object Translator::getExtent(const Object &view, unsigned axis) {
  auto type = cast<ViewType>(view.value.getType());
  if (std::optional<int64_t> extent = type.getStaticExtent(axis))
    return Object::ofInteger(*extent);
  return {.kind = Object::Data,
          .value = b.emit<SizeOp>(
              cast<StringAttr>(type.getExtents()[axis]).getValue())};
}

/// Empty after an error.
Positions Translator::evaluateSlice(const Node &slice, const Object &extent) {
  Object step = slice[2] ? evaluate(slice[2]) : Object::ofInteger(1);
  bool isBackward = step.integer < 0;
  Object ends[] = {isBackward ? binary("-", extent, Object::ofInteger(1))
                              : Object::ofInteger(0),
                   isBackward ? Object::ofInteger(-1) : extent};
  for (int i : {0, 1})
    if (slice[i])
      ends[i] = evaluate(slice[i]);
  b.setLoc(slice.loc);
  if (!ends[0].isConstantInteger() || !ends[1].isConstantInteger() ||
      !step.isConstantInteger()) {
    fail("a slice needs bounds that are known at compile time; loop "
         "over tiles() for a run-time size, "
         "or make the size a parameter in square brackets");
    return {};
  }
  int64_t start = ends[0].integer, stop = ends[1].integer;
  int64_t low = isBackward ? stop : start, high = isBackward ? start : stop,
          least = isBackward && !slice[1] ? -1 : 0;
  if (low < least || high <= low || high - kMaxTileSide > low ||
      (extent.isConstantInteger() &&
       high > extent.integer - (isBackward ? 1 : 0)))
    fail("the slice " + Twine(start) + ":" + Twine(stop) + " must take 1 to " +
         Twine(kMaxTileSide) + " positions, counted from 0, that its axis has");
  if (step.integer == 0)
    fail("the step of a slice must not be 0");
  Positions positions;
  int64_t stride = std::clamp(step.integer, -kMaxTileSide, kMaxTileSide);
  for (int64_t moved = 0; !hasFailed && std::abs(moved) < high - low;
       moved += stride)
    positions.push_back(start + moved);
  return positions;
}

static bool isConsecutive(ArrayRef<int64_t> positions) {
  return positions.size() < 2 || positions[1] == positions[0] + 1;
}

Subscript Translator::evaluateIndices(const Node &subscript, const Object &view,
                                      bool isStore) {
  unsigned rank = cast<ViewType>(view.value.getType()).getRank();
  if (subscript.children.size() != rank + 1)
    fail("'" + view.text + "' has " + Twine(rank) + " axes, but this gives " +
         Twine(subscript.children.size() - 1) +
         " indices; use ':' for a whole axis");
  std::vector<Object> indices;
  SmallVector<Positions> taken(rank);
  for (unsigned axis = 0; axis < rank && !hasFailed; ++axis) {
    const Node &node = subscript[axis + 1];
    if (node.kind != Node::Slice) {
      Object index = evaluate(node);
      b.setLoc(node.loc);
      if (!index.isNumeric() || isFloat(index.dtype) ||
          index.dtype == DType::Bool)
        fail("an index is a whole number, a range or a slice, not " +
             index.describe());
      indices.push_back(index.kind == Object::Range
                            ? index
                            : toData(convert(index, DType::I64)));
      continue;
    }
    Object extent = getExtent(view, axis);
    Positions positions = evaluateSlice(node, extent);
    if (positions.empty())
      break;
    int64_t start = *llvm::min_element(positions),
            stop = *llvm::max_element(positions) + 1;
    if (!isConsecutive(positions)) {
      // TMA takes whole pieces, and slices that interleave then share a load.
      if (!isStore && extent.isConstantInteger() &&
          stop - start + 32 <= kMaxTileSide) {
        start -= start % 16;
        stop = std::min(llvm::divideCeilSigned(stop, 16) * 16, extent.integer);
      }
      for (int64_t position : positions)
        taken[axis].push_back(position - start);
    }
    indices.push_back(makeWholeRange(b.i64(start), stop - start));
  }
  b.setLoc(subscript.loc);
  if (llvm::count_if(indices, [](const Object &index) {
        return index.kind == Object::Range;
      }) > 2)
    fail("a tile has two axes, so at most two indices can be ranges or slices");
  return {indices, taken};
}

/// No positions leave the tile as it is.
Object Translator::permute(Object tile, bool alongRows,
                           ArrayRef<int64_t> positions) {
  if (positions.empty() || !tile)
    return tile;
  if (alongRows)
    return transpose(permute(transpose(tile), false, positions));
  tile.cols = {.size = std::ssize(positions)};
  tile.value = b.emit<PermuteOp>(
      getType(tile.dtype, tile.rows, tile.cols, true), tile.value, positions);
  return tile;
}

/// What the slices among a subscript's ranges take, for rows and columns.
static SmallVector<Positions, 2> getTaken(const Subscript &subscript) {
  SmallVector<Positions, 2> sides;
  for (auto [index, taken] : llvm::zip(subscript.indices, subscript.taken))
    if (index.kind == Object::Range)
      sides.push_back(taken);
  sides.resize(2);
  return sides;
}

static bool isIndexTile(const Object &index) {
  return index.kind == Object::Data && index.isTile();
}

static SmallVector<Value> getValues(ArrayRef<Object> objects) {
  return llvm::map_to_vector(objects,
                             [](const Object &object) { return object.value; });
}

/// The rows and columns that the ranges among `indices` span.
static SmallVector<Axis, 2> getAxes(ArrayRef<Object> indices) {
  SmallVector<Axis, 2> axes;
  for (const Object &index : indices)
    if (index.kind == Object::Range)
      axes.push_back(index.rows);
  return axes;
}

Object Translator::addPages(Object view, const Object &table,
                            const Object &size) {
  auto getRank = [&](const Object &tensor) {
    return tensor.kind == Object::View && isa<BlockArgument>(tensor.value) &&
                   !kernelOp.isOutput(tensor.value)
               ? cast<ViewType>(tensor.value.getType()).getRank()
               : 0;
  };
  if (getRank(view) < 3 || getRank(table) != 2 || table.dtype != DType::I32)
    return fail("paged() takes two inputs: a cache [pages, ..., page size, "
                "columns] and a table i32[sequences, pages]");
  Object extent = getExtent(view, getRank(view) - 2);
  const Object &pageSize = size ? size : extent;
  if (!pageSize.isConstantInteger() || pageSize.integer < 1 ||
      !llvm::isUInt<31>(pageSize.integer))
    return fail("a page's size must be 1 or more, and known at compile time; "
                "make it a parameter, or give size=...");
  Object fits = toData(binary("==", extent, pageSize));
  if (b.getInsertionBlock() != kernelOp.getBody())
    return fail("call paged() outside loops and branches");
  AssertOp::create(b, fits.value,
                   ("'" + view.text + "' must have pages of " +
                    Twine(pageSize.integer) + " rows")
                       .str());
  view.value = PagedOp::create(b, view.value, table.value, pageSize.integer);
  return view;
}

Object Translator::load(const Node &subscript, const Object &view) {
  if (kernelOp.isOutput(view.value))
    return fail(
        "'" + view.text +
        "' is an output, which cannot be read; keep the value in a variable");
  Subscript place = evaluateIndices(subscript, view, /*isStore=*/false);
  std::vector<Object> &indices = place.indices;
  if (hasFailed)
    return {};
  Object result{.kind = Object::Data, .dtype = view.dtype};
  SmallVector<Axis, 2> axes = getAxes(indices);
  if (view.value.getDefiningOp<PagedOp>() &&
      (indices[0].isTile() || llvm::any_of(indices, isIndexTile)))
    return fail("a paged tensor takes a number as its first index, and "
                "numbers, ranges or slices as the others");
  if (llvm::any_of(indices, isIndexTile)) {
    // A range runs down the rows, unless it is a slice or the second of two.
    unsigned seen = 0;
    for (auto [index, taken] : llvm::zip(indices, place.taken)) {
      bool liesAcross = index.kind == Object::Range &&
                        (seen++ == 1 || (axes.size() == 1 && !index.rows.id));
      if (!taken.empty())
        index = binary("+",
                       binary("*", makeWholeRange(b.i64(0), std::ssize(taken)),
                              Object::ofInteger(taken[1] - taken[0])),
                       {.kind = Object::Data,
                        .value = b.emit<arith::AddIOp>(
                            index.value.getDefiningOp<RangeOp>().getFirst(),
                            b.i64(taken[0]))});
      if (liesAcross)
        index = transpose(index);
    }
    if (!unifyShapes(indices))
      return {};
    result.rows = indices[0].rows;
    result.cols = indices[0].cols;

    result.value =
        b.emit<GatherOp>(getType(view.dtype, result.rows, result.cols, true),
                         view.value, getValues(indices));
    return result;
  }
  bool isTile = !axes.empty();
  axes.resize(2);
  result.rows = axes[0];
  result.cols = axes[1];
  result.value =
      LoadOp::create(b, getType(view.dtype, axes[0], axes[1], isTile),
                     view.value, getValues(indices));
  SmallVector<Positions, 2> taken = getTaken(place);
  return permute(permute(result, false, taken[1]), true, taken[0]);
}

Object Translator::sliceTile(const Node &subscript, const Object &object) {
  if (!object.isTile())
    return fail("cannot index " + object.describe());
  if (subscript.children.size() != 3 || subscript[1].kind != Node::Slice ||
      subscript[2].kind != Node::Slice)
    return fail("a tile takes two slices, as in x[:, 0:64]; for other indices, "
                "use gather()");
  Object tile = toData(object);
  for (bool isRows : {true, false}) {
    const Node &slice = subscript[isRows ? 1 : 2];
    if (!slice[0] && !slice[1] && !slice[2])
      continue;
    if (isRows)
      tile = transpose(tile);
    if (tile.cols.id)
      return fail("the compiler picks the size of " + tile.cols.describe() +
                  ", so that axis cannot be sliced");
    Positions positions =
        evaluateSlice(slice, Object::ofInteger(tile.cols.size));
    if (positions.empty())
      return {};
    if (isConsecutive(positions)) {
      tile.cols = {.size = std::ssize(positions)};
      tile.value =
          b.emit<SliceOp>(getType(tile.dtype, tile.rows, tile.cols, true),
                          tile.value, positions[0]);
    } else {
      tile = permute(tile, false, positions);
    }
    if (isRows)
      tile = transpose(tile);
  }
  return tile;
}

void Translator::store(const Node &subscript, const Object &given, bool adds) {
  Object view = evaluate(subscript[0]);
  if (view.kind != Object::View)
    fail("only an output can be written by index; to change part of a tile, "
         "use where()");
  else if (!kernelOp.isOutput(view.value))
    fail("'" + view.text +
         "' is an input, which is read-only; list what you write after '->'");
  else if (!b.getInsertionBlock()->getParent()->getParentOfType<ForallOp>())
    fail("write outputs inside a parallel loop; 'for _ in parallel(1):' runs "
         "once");
  else if (adds && view.dtype != DType::F32)
    fail("'" + view.text + "' holds " + getName(view.dtype) +
         ", but only an f32 output can be added to");
  if (hasFailed)
    return;
  Subscript place = evaluateIndices(subscript, view, /*isStore=*/true);
  std::vector<Object> &indices = place.indices;
  if (llvm::any_of(indices, isIndexTile))
    fail("a store takes numbers, ranges and slices as indices, not computed "
         "tiles");
  bool isWidening = given.dtype == view.dtype ||
                    given.kind == Object::Constant ||
                    view.dtype == DType::F32 ||
                    (isSigned(view.dtype) && !isFloat(given.dtype) &&
                     (!isByte(view.dtype) || given.dtype == DType::Bool));
  if (!isWidening && given.isNumeric())
    fail("'" + view.text + "' holds " + getName(view.dtype) + " but this is " +
         getName(given.dtype) + "; narrowing is explicit, so write " +
         getName(view.dtype) + "(...)");
  Object value = toData(convert(given, view.dtype));
  if (hasFailed)
    return;

  SmallVector<Axis, 2> axes = getAxes(indices);
  bool isTile = !axes.empty();
  axes.resize(2);
  SmallVector<Positions, 2> taken = getTaken(place);
  for (auto [axis, positions] : llvm::zip(axes, taken))
    if (!positions.empty())
      axis.size = std::ssize(positions);
  // Through one range, a row is stored like a column.
  if (axes[1] == Axis() && value.rows == Axis() && value.cols == axes[0]) {
    std::swap(axes[0], axes[1]);
    std::swap(taken[0], taken[1]);
  }
  auto fits = [](const Axis &from, const Axis &to) {
    return from == to || from == Axis();
  };
  if (!fits(value.rows, axes[0]) || !fits(value.cols, axes[1])) {
    fail("cannot store " + value.describe() + " where [" + axes[0].describe() +
         ", " + axes[1].describe() + "] is indexed");
    return;
  }
  if (!isTile && value.isTile())
    indices.back() = makeWholeRange(indices.back().value, 1);
  if (isTile)
    value = broadcast(value, axes[0], axes[1]);
  if (adds)
    kernelOp.markZeroed(view.value);
  int64_t steps[] = {1, 1};
  for (auto [side, positions] : llvm::enumerate(taken)) {
    if (positions.empty())
      continue;
    Positions spread(*llvm::max_element(positions) + 1, -1);
    for (auto [i, position] : llvm::enumerate(positions))
      spread[position] = static_cast<int64_t>(i);
    value = permute(value, side == 0, spread);
    steps[side] = std::abs(positions[1] - positions[0]);
  }
  auto write =
      StoreOp::create(b, value.value, view.value, getValues(indices), adds);
  if (steps[0] * steps[1] > 1 && !adds)
    write.setSteps(ArrayRef(steps));
}
