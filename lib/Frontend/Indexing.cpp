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
  Value stop = emit<arith::AddIOp>(first, getIndex(size));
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
          .value = emit<SizeOp>(
              cast<StringAttr>(type.getExtents()[axis]).getValue())};
}

/// The start and stop of a slice, as a tuple of constants.
Object Translator::evaluateSlice(const Node &slice, const Object &extent) {
  Object bounds{.kind = Object::Tuple};
  bounds.items = {slice[0] ? evaluate(slice[0]) : Object::ofInteger(0),
                  slice[1] ? evaluate(slice[1]) : extent};
  b.setLoc(slice.loc);
  if (!llvm::all_of(bounds.items, std::mem_fn(&Object::isConstantInteger)))
    return fail("a slice needs bounds that are known at compile time; loop "
                "over tiles() for a run-time size, "
                "or make the size a parameter in square brackets");
  int64_t start = bounds.items[0].integer, stop = bounds.items[1].integer;
  if (start < 0 || stop <= start || stop - start > kMaxTileSide ||
      (extent.isConstantInteger() && stop > extent.integer))
    return fail("the slice " + Twine(start) + ":" + Twine(stop) +
                " must take 1 to " + Twine(kMaxTileSide) +
                " positions, counted from 0, that its axis has");
  return bounds;
}

std::vector<Object> Translator::evaluateIndices(const Node &subscript,
                                                const Object &view) {
  unsigned rank = cast<ViewType>(view.value.getType()).getRank();
  if (subscript.children.size() != rank + 1)
    fail("'" + view.text + "' has " + Twine(rank) + " axes, but this gives " +
         Twine(subscript.children.size() - 1) +
         " indices; use ':' for a whole axis");
  std::vector<Object> indices;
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
    } else if (Object bounds = evaluateSlice(node, getExtent(view, axis))) {
      int64_t start = bounds.items[0].integer, stop = bounds.items[1].integer;
      indices.push_back(makeWholeRange(getIndex(start), stop - start));
    }
  }
  b.setLoc(subscript.loc);
  if (llvm::count_if(indices, [](const Object &index) {
        return index.kind == Object::Range;
      }) > 2)
    fail("a tile has two axes, so at most two indices can be ranges or slices");
  return indices;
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
  std::vector<Object> indices = evaluateIndices(subscript, view);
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
    for (Object &index : indices)
      if (index.kind == Object::Range &&
          (seen++ == 1 || (axes.size() == 1 && !index.rows.id)))
        index = transpose(index);
    if (!unifyShapes(indices))
      return {};
    result.rows = indices[0].rows;
    result.cols = indices[0].cols;

    result.value =
        emit<GatherOp>(getType(view.dtype, result.rows, result.cols, true),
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

  return result;
}

Object Translator::sliceTile(const Node &subscript, const Object &object) {
  if (!object.isTile())
    return fail("cannot index " + object.describe());
  if (subscript.children.size() != 3 || subscript[1].kind != Node::Slice ||
      subscript[2].kind != Node::Slice)
    return fail("a tile takes two slices, as in x[:, 0:64]");
  Object tile = toData(object);
  for (bool isRows : {true, false}) {
    const Node &slice = subscript[isRows ? 1 : 2];
    if (!slice[0] && !slice[1])
      continue;
    if (isRows)
      tile = transpose(tile);
    if (tile.cols.id)
      return fail("the compiler picks the size of " + tile.cols.describe() +
                  ", so that axis cannot be sliced");
    Object bounds = evaluateSlice(slice, Object::ofInteger(tile.cols.size));
    if (!bounds)
      return {};
    tile.cols = {.size = bounds.items[1].integer - bounds.items[0].integer};
    tile.value = emit<SliceOp>(getType(tile.dtype, tile.rows, tile.cols, true),
                               tile.value, bounds.items[0].integer);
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
  std::vector<Object> indices = evaluateIndices(subscript, view);
  if (llvm::any_of(indices, isIndexTile))
    fail("a store takes numbers, ranges and slices as indices, not computed "
         "tiles");
  bool isWidening = given.dtype == view.dtype ||
                    given.kind == Object::Constant ||
                    view.dtype == DType::F32 ||
                    (isSigned(view.dtype) && !isFloat(given.dtype));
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
  // Through one range, a row is stored like a column.
  if (axes[1] == Axis() && value.rows == Axis() && value.cols == axes[0])
    std::swap(axes[0], axes[1]);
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
  StoreOp::create(b, value.value, view.value, getValues(indices), adds);
}
