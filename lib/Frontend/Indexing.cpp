//===- Indexing.cpp - Loads, stores and slices ----------------------------===//

#include "Translator.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

/// The type of a new axis, which no other in the kernel shares a name with.
RangeType Translator::nameRange(int64_t size, StringRef name) {
  StringRef stem = name == "_" ? "range" : name;
  StringAttr id = b.getStringAttr(stem);
  for (unsigned i = 2; !axes.insert({id, {name}}).second; ++i)
    id = b.getStringAttr(stem + Twine(i));
  return RangeType::get(b.getContext(), size, id);
}

Object Translator::makeWholeRange(Value first, int64_t size) {
  auto type = RangeType::get(b.getContext(), size);
  return Object::ofValue(
      RangeOp::create(b, type, first, b.add(first, size), nullptr));
}

Object Translator::getExtent(const Object &view, unsigned axis) {
  auto type = cast<ViewType>(view.value.getType());
  if (std::optional<int64_t> extent = type.getStaticExtent(axis))
    return Object::ofInteger(*extent);
  auto name = cast<StringAttr>(type.getExtents()[axis]);
  return Object::ofValue(b.emit<SizeOp>(name.getValue()));
}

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
      !step.isConstantInteger())
    fail("a slice needs bounds that are known at compile time; loop over "
         "tiles() for a run-time size, or make the size a parameter in square "
         "brackets");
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
  for (int64_t moved = 0; std::abs(moved) < high - low; moved += stride)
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
  Subscript place;
  auto add = [&](const Object &index, const Positions &taken = {}) {
    place.indices.push_back(index.value);
    if (index.kind == Object::Range) {
      place.sides.push_back(index.rows());
      place.taken.push_back(taken);
    }
  };
  for (auto [axis, node] :
       llvm::enumerate(llvm::drop_begin(subscript.children))) {
    if (node.kind != Node::Slice) {
      Object index = evaluate(node);
      b.setLoc(node.loc);
      if (!index.isNumeric() || isFloat(index.dtype) ||
          index.dtype == DType::Bool)
        fail("an index is a whole number, a range or a slice, not " +
             describe(index));
      add(index.kind == Object::Range ? index
                                      : toData(convert(index, DType::I64)));
      continue;
    }
    Object extent = getExtent(view, axis);
    Positions positions = evaluateSlice(node, extent), taken;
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
        taken.push_back(position - start);
    }
    add(makeWholeRange(b.i64(start), stop - start), taken);
  }
  b.setLoc(subscript.loc);
  if (place.sides.size() > 2)
    fail("a tile has two axes, so at most two indices can be ranges or slices");
  place.sides.resize(2);
  place.taken.resize(2);
  return place;
}

/// Those rows (side 0) or columns. No positions leave the tile as it is.
Object Translator::take(const Object &tile, unsigned side,
                        ArrayRef<int64_t> positions) {
  if (positions.empty())
    return tile;
  if (side == 0)
    return transpose(take(transpose(tile), 1, positions));
  Type type =
      makeTileType(tile.rows(), {std::ssize(positions)}, getType(tile.dtype));
  Value taken = isConsecutive(positions)
                    ? b.emit<SliceOp>(type, tile.value, positions[0])
                    : b.emit<PermuteOp>(type, tile.value, positions);
  return Object::ofValue(taken, tile.dtype);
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
    fail("paged() takes two inputs: a cache [pages, ..., page size, "
         "columns] and a table i32[sequences, pages]");
  Object extent = getExtent(view, getRank(view) - 2);
  const Object &pageSize = size ? size : extent;
  if (!pageSize.isConstantIn(1, INT32_MAX))
    fail("a page's size must be 1 or more, and known at compile time; "
         "make it a parameter, or give size=...");
  Object fits = toData(binary("==", extent, pageSize));
  if (!isa<KernelOp>(getEnclosingOp()))
    fail("call paged() outside loops and branches");
  AssertOp::create(b, fits.value,
                   ("'" + view.text + "' must have pages of " +
                    Twine(pageSize.integer) + " rows")
                       .str());
  view.value = PagedOp::create(b, view.value, table.value, pageSize.integer);
  return view;
}

/// With a tile among the indices, each range becomes a row or a column.
SmallVector<Object, 4> Translator::spreadIndices(const Subscript &place) {
  auto indices = llvm::map_to_vector<4>(
      place.indices, [](Value index) { return Object::ofValue(index); });
  SmallVector<unsigned, 2> ranges = getRangeAxes(place.indices);
  for (auto [side, axis] : llvm::enumerate(ranges)) {
    Object &index = indices[axis];
    if (const Positions &taken = place.taken[side]; !taken.empty()) {
      Value first = index.value.getDefiningOp<RangeOp>().getFirst();
      Object steps = binary("*", makeWholeRange(b.i64(0), std::ssize(taken)),
                            Object::ofInteger(taken[1] - taken[0]));
      index = binary("+", steps, Object::ofValue(b.add(first, taken[0])));
    }
    // A range runs down the rows, unless it is a slice or the second of two.
    if (side == 1 || (ranges.size() == 1 && !place.sides[0].axis))
      index = transpose(index);
  }
  return indices;
}

Object Translator::load(const Node &subscript, const Object &view) {
  Subscript place = evaluateIndices(subscript, view, /*isStore=*/false);
  if (view.value.getDefiningOp<PagedOp>() &&
      (isa<RangeType>(place.indices[0].getType()) ||
       gathersRows(place.indices)))
    fail("a paged tensor takes a number as its first index, and "
         "numbers, ranges or slices as the others");
  if (gathersRows(place.indices)) {
    Values tiles = unifyShapes(spreadIndices(place));
    Type type = withElement(tiles[0].getType(), getType(view.dtype));
    return Object::ofValue(b.emit<GatherOp>(type, view.value, tiles),
                           view.dtype);
  }
  Type type = getType(view.dtype);
  if (!getRangeAxes(place.indices).empty())
    type = makeTileType(place.sides[0], place.sides[1], type);
  Object loaded = Object::ofValue(
      LoadOp::create(b, type, view.value, place.indices), view.dtype);
  return take(take(loaded, 1, place.taken[1]), 0, place.taken[0]);
}

Object Translator::sliceTile(const Node &subscript, const Object &object) {
  if (!object.isTile())
    fail("cannot index " + describe(object));
  if (subscript.children.size() != 3 || subscript[1].kind != Node::Slice ||
      subscript[2].kind != Node::Slice)
    fail("a tile takes two slices, as in x[:, 0:64]; for other indices, "
         "use gather()");
  Object tile = toData(object);
  for (unsigned side : {0, 1}) {
    const Node &slice = subscript[side + 1];
    if (!slice[0] && !slice[1] && !slice[2])
      continue;
    Side whole = getSide(tile.value.getType(), side);
    if (whole.axis)
      fail("the compiler picks the size of " + describe(whole) +
           ", so that axis cannot be sliced");
    tile =
        take(tile, side, evaluateSlice(slice, Object::ofInteger(whole.size)));
  }
  return tile;
}

void Translator::store(const Node &subscript, const Object &given, bool adds) {
  Object view = evaluate(subscript[0]);
  if (view.kind != Object::View)
    fail("only an output can be written by index; to change part of a tile, "
         "use where()");
  if (!kernelOp.isOutput(view.value))
    fail("'" + view.text +
         "' is an input, which is read-only; list what you write after '->'");
  if (!isInParallelLoop())
    fail("write outputs inside a parallel loop; 'for _ in parallel(1):' runs "
         "once");
  if (adds && view.dtype != DType::F32)
    fail("'" + view.text + "' holds " + getName(view.dtype) +
         ", but only an f32 output can be added to");
  Subscript place = evaluateIndices(subscript, view, /*isStore=*/true);
  auto &[indices, sides, taken] = place;
  if (adds && gathersRows(indices))
    fail("an add-store takes numbers, ranges and slices as indices, not "
         "computed tiles");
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
  if (gathersRows(indices)) {
    SmallVector<Object, 4> operands = spreadIndices(place);
    Type shape = unifyShapes(operands)[0].getType();
    if (!value.broadcastsTo(getSide(shape, 0), getSide(shape, 1)))
      fail("cannot store " + describe(value) + " where " +
           describe(getSide(shape, 0), getSide(shape, 1)) + " is indexed");
    operands.push_back(value);
    Values tiles = unifyShapes(operands);
    Value stored = tiles.pop_back_val();
    return ScatterOp::create(b, stored, view.value, tiles).setReplaces(true);
  }

  for (auto [side, positions] : llvm::zip(sides, taken))
    if (!positions.empty())
      side.size = std::ssize(positions);
  // Through one range, a row is stored like a column.
  if (sides[1] == Side() && value.rows() == Side() &&
      value.cols() == sides[0]) {
    std::swap(sides[0], sides[1]);
    std::swap(taken[0], taken[1]);
  }
  if (!value.broadcastsTo(sides[0], sides[1]))
    fail("cannot store " + describe(value) + " where " +
         describe(sides[0], sides[1]) + " is indexed");
  if (!getRangeAxes(indices).empty())
    value = broadcast(value, sides[0], sides[1]);
  else if (value.isTile())
    indices.back() = makeWholeRange(indices.back(), 1).value;
  if (adds)
    kernelOp.markZeroed(view.value);
  int64_t steps[] = {1, 1};
  for (auto [side, positions] : llvm::enumerate(taken)) {
    if (positions.empty())
      continue;
    Positions spread(*llvm::max_element(positions) + 1, -1);
    for (auto [i, position] : llvm::enumerate(positions))
      spread[position] = static_cast<int64_t>(i);
    value = take(value, side, spread);
    steps[side] = std::abs(positions[1] - positions[0]);
  }
  auto write = StoreOp::create(b, value.value, view.value, indices, adds);
  if (steps[0] * steps[1] > 1 && !adds)
    write.setSteps(ArrayRef(steps));
}
