//===- Builtins.cpp - The built-in functions ------------------------------===//

#include "Translator.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

namespace {
struct Signature {
  StringLiteral names;
  unsigned fewest, most;
  StringLiteral keywords;
  StringLiteral usage;
};
} // namespace

constexpr unsigned kMany = 64;
static constexpr Signature kSignatures[] = {
    {"abs exp exp2 log log2 log1p sin cos erf tanh sigmoid sqrt rsqrt floor "
     "ceil round silu softplus stop_gradient",
     1, 1, "", "x"},
    {"maximum minimum solve_unit_lower", 2, 2, "", "a, b"},
    {"dot", 2, 2, "fast_accumulation", "a, b, fast_accumulation=False"},
    {"clamp", 1, 3, "min max", "x, min=..., max=..."},
    {"where", 3, 3, "", "condition, a, b"},
    {"sum prod max min argmax argmin any all", 1, 2, "axis", "tile, axis=1"},
    {"gather", 2, 2, "axis", "tile, index, axis=1"},
    {"cumsum cumprod cummax cummin", 1, 1, "axis reverse",
     "tile, axis=1, reverse=False"},
    {"concat", 1, kMany, "axis", "a, b, ..., axis=1"},
    {"zeros", 2, 2, "", "rows, cols"},
    {"full", 3, 3, "", "rows, cols, value"},
    {"arange", 1, 1, "", "size"},
    {"online_softmax", 1, 1, "", "rows"},
    {"tiles", 1, 2, "size aligned divides",
     "[start,] stop, size=..., aligned=False, divides=..."},
    {"split", 1, 1, "size", "tiles(...), size=0"},
    {"paged", 2, 2, "size", "cache, table, size=..."},
    {"tile", 2, 2, "size", "start, stop, size=..."},
    {"range", 1, 3, "", "[start,] stop[, step]"},
    {"reversed", 1, 1, "", "tiles(...)"},
    {"parallel", 1, kMaxViewRank, "", "count, ..., tiles(...)"},
    {"print", 1, kMany, "", "label, value, ..."},
};
static constexpr Signature kMethods[] = {
    {"step", 1, kMany, "", "scores, accumulators..."},
    {"normalize", 1, 1, "", "accumulator"},
    {"lse", 0, 0, "", ""}};

static bool hasWord(StringRef words, StringRef word) {
  return llvm::is_contained(llvm::split(words, ' '), word);
}

SmallVector<StringRef> Translator::listBuiltins() {
  SmallVector<StringRef> names;
  for (const Signature &signature : kSignatures)
    signature.names.split(names, ' ');
  return names;
}

Side Translator::toSide(const Object &side) {
  if (side.kind == Object::Range)
    return side.rows();
  if (!side.isConstantIn(1, kMaxTileSide))
    fail("a tile's side is a range, or a number from 1 to " +
         Twine(kMaxTileSide) + " that is known at compile time");
  return {side.integer};
}

Object Translator::toTile(const Object &object, StringRef user) {
  if (!object.isTile())
    fail(user + "() takes a tile, not " + describe(object));
  return toData(object);
}

Object Translator::transpose(const Object &object) {
  if (!object.isTile())
    return object;
  return Object::ofValue(b.emit<TransposeOp>(toData(object).value),
                         object.dtype);
}

Object Translator::fill(const Object &rows, const Object &cols,
                        const Object &value) {
  Side rowSide = toSide(rows), colSide = toSide(cols);
  Object data = toData(convert(value, DType::F32));
  if (!data.broadcastsTo(rowSide, colSide))
    fail(describe(data) + " cannot fill " + describe(rowSide, colSide));
  return broadcast(data, rowSide, colSide);
}

bool Translator::getFlag(const Arguments &arguments, StringRef name) {
  Object flag = arguments.keywords.lookup(name);
  if (flag && flag.kind != Object::Constant)
    fail("'" + name + "' must be known at compile time");
  return flag && flag.getNumber() != 0;
}

Object Translator::dot(const Object &left, const Object &right, bool isFast) {
  Object lhs = toTile(left, "dot"), rhs = toTile(right, "dot");
  if ((lhs.dtype != rhs.dtype || !isFloat(lhs.dtype)) &&
      !(isEightBit(lhs.dtype) && isEightBit(rhs.dtype)))
    fail("dot() takes two tiles of one float type, not " + getName(lhs.dtype) +
         " and " + getName(rhs.dtype) +
         "; narrowing is explicit, so cast with f16(...) or bf16(...)");
  if (lhs.cols() != rhs.rows())
    fail("dot() needs the columns of " + describe(lhs) + " to be the rows of " +
         describe(rhs) +
         (lhs.cols() == rhs.cols() ? "; transpose the second with .T" : ""));
  Value product = DotOp::create(b, lhs.value, rhs.value, Value(),
                                isFast && isEightBit(lhs.dtype));
  return Object::ofValue(product, DType::F32);
}

Object Translator::solve(const Object &matrix, const Object &right) {
  StringRef name = "solve_unit_lower";
  Object lhs = toTile(matrix, name), rhs = toTile(right, name);
  if (lhs.dtype != rhs.dtype || !isFloat(lhs.dtype) || isEightBit(lhs.dtype))
    fail(name + "() takes two tiles of f16, of bf16 or of f32, not " +
         getName(lhs.dtype) + " and " + getName(rhs.dtype));
  if (lhs.rows() != lhs.cols() || lhs.rows() != rhs.rows())
    fail(name + "() needs both sides of " + describe(lhs) +
         " to be the rows of " + describe(rhs));
  if (Value item = axes.lookup(lhs.rows().axis).range;
      item && getDomain(item) && getDomain(item).getOpen())
    fail("the result of " + name + "() depends on the size of " +
         describe(lhs.rows()) + ", so pin that with tiles(..., size=...)");
  Type type = withElement(rhs.value.getType(), b.getF32Type());
  return Object::ofValue(SolveOp::create(b, type, lhs.value, rhs.value),
                         DType::F32);
}

Object Translator::emitCombiner(Combiner combiner, const Object &tile) {
  Value source = convert(tile, DType::F32).value;
  Type type = getColumnType(source.getType());
  return Object::ofValue(b.emit<ReduceOp>(type, combiner, source), DType::F32);
}

/// Reductions, scans and searches.
Object Translator::callAlongAxis(StringRef name, Arguments &all) {
  // In Python, max(x, 0) compares two values.
  bool takesPosition = name != "gather" && name != "max" && name != "min";
  Object axis = all.positional.size() == 2 && takesPosition
                    ? all.positional[1]
                    : all.keywords.lookup("axis");
  bool isTruth = name == "any" || name == "all";
  if (isTruth && !axis)
    return holdsAnywhere(name == "all", all.positional[0]);
  if (!axis.isConstantIn(-2, 1))
    fail(name +
         "() needs axis=1 to run along each row, or axis=0 to run down "
         "each column" +
         (name == "max" || name == "min"
              ? "; to compare two values, use " + name + "imum()"
              : Twine()));
  bool isReverse = getFlag(all, "reverse");
  Object tile = toTile(all.positional[0], name);
  bool isScan = name.consume_front("cum"), isSearch = name.consume_front("arg");
  if (!isTruth && name != "gather" && (!isSearch || isFloat(tile.dtype)))
    tile = convert(tile, DType::F32);
  Combiner combiner = symbolizeCombiner(name).value_or(Combiner::Product);
  auto orient = [&](const Object &object) {
    return axis.integer % 2 == 0 ? transpose(object) : object;
  };
  tile = orient(tile);
  if (isScan)
    tile.value = b.emit<ScanOp>(combiner, tile.value, isReverse);
  return orient(isScan             ? tile
                : isTruth          ? findTruth(name == "all", tile)
                : isSearch         ? findExtreme(combiner, tile)
                : name == "gather" ? gather(tile, orient(all.positional[1]))
                                   : emitCombiner(combiner, tile));
}

Object Translator::concat(ArrayRef<Object> parts) {
  Object whole = toTile(parts.front(), "concat");
  for (const Object &part : parts.drop_front()) {
    Object next = toTile(part, "concat");
    if (whole.dtype != next.dtype)
      unifyTypes(whole, next);
    Side cols{whole.cols().size + next.cols().size};
    if (whole.rows() != next.rows() || whole.cols().axis || next.cols().axis ||
        cols.size > kMaxTileSide)
      fail("concat() joins tiles along an axis of fixed size, up to " +
           Twine(kMaxTileSide) +
           ", and their other axes must be the same; it got " +
           describe(whole) + " and " + describe(next));
    Type type = makeTileType(whole.rows(), cols, getType(whole.dtype));
    whole.value = b.emit<ConcatOp>(type, whole.value, next.value);
  }
  return whole;
}

Object Translator::callLoopBuiltin(StringRef name, Arguments &all) {
  std::vector<Object> &args = all.positional;
  auto interval = [&](Object::Kind kind, ArrayRef<Object> bounds) {
    Object loop{.kind = kind, .items = bounds};
    if (bounds.size() == 1)
      loop.items.insert(loop.items.begin(), Object::ofInteger(0));
    for (Object &bound : loop.items) {
      if (!bound.isSignedScalar())
        fail(name + "() takes whole numbers, not " + describe(bound));
      bound = toData(bound);
    }
    return loop;
  };
  auto isLoop = [](const Object &object) {
    return object.kind == Object::Tiles || object.kind == Object::Count;
  };
  if (name == "reversed") {
    if (!isLoop(args[0]))
      fail("reversed() takes tiles() or range()");
    args[0].order.isReversed = !args[0].order.isReversed;
    return args[0];
  }
  Object size = all.keywords.lookup("size");
  if (name == "split") {
    if (!isLoop(args[0]) || (size && !size.isConstantIn(0, INT32_MAX)))
      fail("split() takes tiles() or range(), and a size of 0 or more "
           "that is known at compile time");
    args[0].order.partSize = size ? size.integer : 0;
    return args[0];
  }
  if (name == "parallel") {
    for (Object &item : args) {
      if (item.order.partSize)
        fail("a parallel loop is spread over the GPU already; split() is "
             "for a loop inside it");
      if (!isLoop(item))
        item = interval(Object::Count, item);
    }
    return {.kind = Object::Parallel, .items = args};
  }
  Object loop = interval(name == "tiles" ? Object::Tiles : Object::Count, args);
  if (args.size() == 3) {
    if (args[2].isConstantIn(0, 0))
      fail("the step of range() must not be 0");
    Object start = loop.items[0], stop = loop.items[1], step = loop.items[2];
    Object count = unary("-", binary("//", binary("-", start, stop), step));
    loop.items = {toData(Object::ofInteger(0)), count, start, step};
  }
  if (size) {
    if (!size.isConstantIn(1, kMaxTileSide))
      fail("'size' is a number from 1 to " + Twine(kMaxTileSide) +
           " that is known at compile time");
    loop.order.tileSize = size.integer;
  }
  if (Object multiple = all.keywords.lookup("divides")) {
    if (!multiple.isConstantIn(1, INT64_MAX) || multiple.integer % 64 != 0 ||
        size)
      fail("'divides' takes the place of 'size', and is a multiple of "
           "64 that is known at compile time");
    loop.order.multiple = multiple.integer;
  }
  loop.order.isAligned = getFlag(all, "aligned");
  if (name != "tile")
    return loop;
  if (!size)
    fail("call this as tile(start, stop, size=...)");
  RangeType type = nameRange(size.integer, "tile");
  Value span = axes[type.getAxis()].range =
      SpanOp::create(b, type, loop.items[0].value, loop.items[1].value);
  return Object::ofValue(span);
}

Object Translator::callSoftmaxMethod(StringRef name, const Object &softmax,
                                     std::vector<Object> &args) {
  for (Object &argument : args) {
    argument = convert(toTile(argument, name), DType::F32);
    if (argument.rows() != softmax.rows())
      fail("this softmax has the rows " + describe(softmax.rows()) +
           ", unlike " + describe(argument));
  }
  Value &state = states[softmax.state];
  Type column = makeTileType(softmax.rows(), {}, b.getF32Type());
  if (name == "lse")
    return Object::ofValue(b.emit<SoftmaxLseOp>(column, state), DType::F32);
  if (name == "normalize") {
    args[0].value = b.emit<SoftmaxNormalizeOp>(state, args[0].value);
    return args[0];
  }
  Value scores = args[0].value;
  auto step = SoftmaxStepOp::create(b, state.getType(), scores.getType(),
                                    column, state, scores, nullptr, nullptr);
  state = step.getNext();
  args[0].value = step.getWeights();

  for (Object &accumulator : llvm::drop_begin(args))
    accumulator.value =
        b.emit<SoftmaxRescaleOp>(accumulator.value, step.getFactor());
  return args.size() == 1 ? args[0]
                          : Object{.kind = Object::Tuple, .items = args};
}

Object Translator::callBuiltin(const Object &callee, Arguments arguments) {
  StringRef name = callee.text;
  std::vector<Object> &args = arguments.positional;
  const Signature &signature = *llvm::find_if(
      llvm::concat<const Signature>(kSignatures, kMethods),
      [&](const Signature &known) { return hasWord(known.names, name); });
  auto isKnown = [&](const auto &keyword) {
    return hasWord(signature.keywords, keyword.first);
  };
  if (args.size() < signature.fewest || args.size() > signature.most ||
      !llvm::all_of(arguments.keywords, isKnown))
    fail("call this as " + name + "(" + signature.usage + ")");

  if (!callee.items.empty())
    return callSoftmaxMethod(name, callee.items[0], args);
  if (name == "paged")
    return addPages(args[0], args[1], arguments.keywords.lookup("size"));
  if (hasWord("tile tiles range reversed split parallel", name))
    return callLoopBuiltin(name, arguments);
  if (hasWord(signature.keywords, "axis") && name != "concat")
    return callAlongAxis(name, arguments);
  if (name == "maximum" || name == "minimum")
    return binary(name.take_front(3), args[0], args[1]);
  if (name == "stop_gradient")
    return stopGradient(args[0]);
  if (name == "clamp") {
    for (auto [i, side] : {std::pair(1U, "min"), {2U, "max"}})
      if (i < args.size() && !arguments.keywords.insert({side, args[i]}).second)
        fail("clamp() has two values for '" + Twine(side) + "'");
    if (arguments.keywords.empty())
      fail("clamp() needs min=, max= or both");
    for (const auto &[side, op] : {std::pair("min", "max"), {"max", "min"}})
      if (Object bound = arguments.keywords.lookup(side);
          bound && bound.kind != Object::Nothing)
        args[0] = binary(op, args[0], bound);
    return args[0];
  }
  if (name == "dot")
    return dot(args[0], args[1], getFlag(arguments, "fast_accumulation"));
  if (name == "solve_unit_lower")
    return solve(args[0], args[1]);
  if (name == "where")
    return select(args[0], args[1], args[2]);
  if (name == "zeros" || name == "full")
    return fill(args[0], args[1], name == "full" ? args[2] : Object::ofReal(0));
  if (name == "concat") {
    Object axis = arguments.keywords.lookup("axis");
    if (!axis.isConstantIn(-2, 1))
      fail("concat() needs axis=1 to join tiles side by side, or axis=0 "
           "to stack them");
    if (axis.integer % 2 != 0)
      return concat(args);
    return transpose(concat(llvm::map_to_vector<2>(
        args, [&](const Object &part) { return transpose(part); })));
  }
  if (name == "arange")
    return args[0].kind == Object::Range
               ? args[0]
               : makeWholeRange(b.i64(0), toSide(args[0]).size);
  if (name == "online_softmax") {
    auto column = makeTileType(toSide(args[0]), {}, b.getF32Type());
    states.push_back(b.emit<SoftmaxInitOp>(SoftmaxType::getFor(column)));
    return {.kind = Object::Softmax,
            .state = states.size() - 1,
            .value = states.back()};
  }
  if (name != "print")
    return applyMath(name, args[0]);
  StringRef label;
  for (const Object &argument : args) {
    if (argument.kind == Object::String)
      label = argument.text;
    else
      PrintOp::create(b, std::exchange(label, ""), toData(argument).value);
  }
  if (!label.empty())
    fail("print() takes a value after each label");
  return {Object::Nothing};
}
