//===- Builtins.cpp - The built-in functions ------------------------------===//

#include "Translator.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "llvm/ADT/StringSwitch.h"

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

static const Signature *findSignature(ArrayRef<Signature> signatures,
                                      StringRef name) {
  const auto *found = llvm::find_if(
      signatures, [&](const Signature &s) { return hasWord(s.names, name); });
  return found == signatures.end() ? nullptr : found;
}

SmallVector<StringRef> Translator::listBuiltins() {
  SmallVector<StringRef> names;
  for (const Signature &signature : kSignatures)
    signature.names.split(names, ' ');
  return names;
}

std::optional<Axis> Translator::toAxis(const Object &side) {
  if (side.kind == Object::Range)
    return side.rows;
  if (side.isConstantInteger() && side.integer >= 1 &&
      side.integer <= kMaxTileSide)
    return Axis{.size = side.integer};
  fail("a tile's side is a range, or a number from 1 to " +
       Twine(kMaxTileSide) + " that is known at compile time");
  return std::nullopt;
}

Object Translator::toTile(const Object &object, StringRef user) {
  return object.isTile()
             ? toData(object)
             : fail(user + "() takes a tile, not " + object.describe());
}

Object Translator::transpose(const Object &object) {
  if (!object.isTile())
    return object;
  Object tile = toData(object);
  std::swap(tile.rows, tile.cols);
  tile.value = b.emit<TransposeOp>(tile.value);
  return tile;
}

Object Translator::fill(const Object &rows, const Object &cols,
                        const Object &value) {
  std::optional<Axis> rowAxis = toAxis(rows), colAxis = toAxis(cols);
  Object data = toData(convert(value, DType::F32));
  if (!rowAxis || !colAxis || !data)
    return {};
  if ((data.rows != Axis() && data.rows != *rowAxis) ||
      (data.cols != Axis() && data.cols != *colAxis))
    return fail(data.describe() + " cannot fill [" + rowAxis->describe() +
                ", " + colAxis->describe() + "]");
  return broadcast(data, *rowAxis, *colAxis);
}

bool Translator::getFlag(const Arguments &arguments, StringRef name) {
  auto found = arguments.keywords.find(name);
  if (found == arguments.keywords.end())
    return false;
  if (found->second.kind == Object::Constant)
    return found->second.getNumber() != 0;
  fail("'" + name + "' must be known at compile time");
  return false;
}

Object Translator::dot(const Object &left, const Object &right, bool isFast) {
  Object lhs = toTile(left, "dot"), rhs = toTile(right, "dot");
  if (hasFailed)
    return {};
  if ((lhs.dtype != rhs.dtype || !isFloat(lhs.dtype)) &&
      !(isEightBit(lhs.dtype) && isEightBit(rhs.dtype)))
    return fail("dot() takes two tiles of one float type, not " +
                getName(lhs.dtype) + " and " + getName(rhs.dtype) +
                "; narrowing is explicit, so cast with f16(...) or bf16(...)");
  if (lhs.cols != rhs.rows)
    return fail("dot() needs the columns of " + lhs.describe() +
                " to be the rows of " + rhs.describe() +
                (lhs.cols == rhs.cols ? "; transpose the second with .T" : ""));
  return {.kind = Object::Data,
          .dtype = DType::F32,
          .value = DotOp::create(b, lhs.value, rhs.value, Value(),
                                 isFast && isEightBit(lhs.dtype)),
          .rows = lhs.rows,
          .cols = rhs.cols};
}

Object Translator::solve(const Object &matrix, const Object &right) {
  StringRef name = "solve_unit_lower";
  Object lhs = toTile(matrix, name), rhs = toTile(right, name);
  if (hasFailed)
    return {};
  if (lhs.dtype != rhs.dtype || !isFloat(lhs.dtype) || isEightBit(lhs.dtype))
    return fail(name + "() takes two tiles of f16, of bf16 or of f32, not " +
                getName(lhs.dtype) + " and " + getName(rhs.dtype));
  if (lhs.rows != lhs.cols || lhs.rows != rhs.rows)
    return fail(name + "() needs both sides of " + lhs.describe() +
                " to be the rows of " + rhs.describe());
  if (Value item = rangesByAxis.lookup(lhs.rows.id);
      item && getDomain(item) && getDomain(item).getOpen())
    return fail("the result of " + name + "() depends on the size of " +
                lhs.rows.describe() +
                ", so pin that with tiles(..., size=...)");
  rhs.dtype = DType::F32;
  rhs.value =
      SolveOp::create(b, withElement(rhs.value.getType(), b.getF32Type()),
                      lhs.value, rhs.value);
  return rhs;
}

Object Translator::emitCombiner(Combiner combiner, const Object &source) {
  Object tile = convert(source, DType::F32);
  if (!tile)
    return {};
  tile.cols = {};
  tile.value = b.emit<ReduceOp>(getColumnType(tile.value.getType()), combiner,
                                tile.value);
  return tile;
}

/// Reductions, scans and searches.
Object Translator::callAlongAxis(StringRef name, Arguments &all) {
  Object axis = all.positional.size() == 2 && name != "gather"
                    ? all.positional[1]
                    : all.keywords.lookup("axis");
  bool isTruth = name == "any" || name == "all";
  if (isTruth && !axis)
    return holdsAnywhere(name == "all", all.positional[0]);
  if (!axis.isConstantInteger() || axis.integer < -2 || axis.integer > 1)
    return fail(name +
                "() needs axis=1 to run along each row, or axis=0 to run down "
                "each column" +
                (name == "max" || name == "min"
                     ? "; to compare two values, use " + name + "imum()"
                     : Twine()));
  bool isReverse = getFlag(all, "reverse");
  if (hasFailed)
    return {};
  Object tile = toTile(all.positional[0], name);
  bool isScan = name.consume_front("cum"), isSearch = name.consume_front("arg");
  if (!isTruth && name != "gather" && (!isSearch || isFloat(tile.dtype)))
    tile = convert(tile, DType::F32);
  Combiner combiner = symbolizeCombiner(name).value_or(Combiner::Product);
  auto orient = [&](const Object &object) {
    return axis.integer % 2 == 0 ? transpose(object) : object;
  };
  if (!(tile = orient(tile)))
    return {};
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
    if (hasFailed || (whole.dtype != next.dtype && !unifyTypes(whole, next)))
      return {};
    if (whole.rows != next.rows || whole.cols.id || next.cols.id ||
        whole.cols.size + next.cols.size > kMaxTileSide)
      return fail("concat() joins tiles along an axis of fixed size, up to " +
                  Twine(kMaxTileSide) +
                  ", and their other axes must be the same; it got " +
                  whole.describe() + " and " + next.describe());
    whole.cols = {.size = whole.cols.size + next.cols.size};

    whole.value =
        b.emit<ConcatOp>(getType(whole.dtype, whole.rows, whole.cols, true),
                         whole.value, next.value);
  }
  return whole;
}

Object Translator::callLoopBuiltin(StringRef name, std::vector<Object> &args,
                                   Arguments &all) {
  auto interval = [&](Object::Kind kind, ArrayRef<Object> bounds) {
    Object loop{.kind = kind};
    for (const Object &bound :
         {bounds.size() == 2 ? bounds[0] : Object::ofInteger(0), bounds.back()})
      loop.items.push_back(
          bound.isSignedScalar()
              ? toData(bound)
              : fail(name + "() takes whole numbers, not " + bound.describe()));
    return loop;
  };
  auto isLoop = [](const Object &object) {
    return object.kind == Object::Tiles || object.kind == Object::Count;
  };
  if (name == "reversed") {
    args[0].order.isReversed = !args[0].order.isReversed;
    return isLoop(args[0]) ? args[0]
                           : fail("reversed() takes tiles() or range()");
  }
  if (name == "split") {
    Object size = all.keywords.contains("size") ? all.keywords["size"]
                                                : Object::ofInteger(0);
    if (!isLoop(args[0]) || !size.isConstantInteger() ||
        !llvm::isUInt<31>(size.integer))
      return fail("split() takes tiles() or range(), and a size of 0 or more "
                  "that is known at compile time");
    args[0].order.partSize = size.integer;
    return args[0];
  }
  if (name == "parallel") {
    if (llvm::any_of(args, [](const Object &item) {
          return item.order.partSize.has_value();
        }))
      return fail("a parallel loop is spread over the GPU already; split() is "
                  "for a loop inside it");
    Object loop{.kind = Object::Parallel};
    for (const Object &argument : args)
      loop.items.push_back(
          isLoop(argument) ? argument : interval(Object::Count, argument));
    return loop;
  }
  if (args.size() == 3) {
    Object loop = interval(Object::Count, ArrayRef(args).take_front(2));
    Object step = interval(Object::Count, args[2]).items[1],
           start = loop.items[0];
    if (args[2].kind == Object::Constant && args[2].integer == 0)
      return fail("the step of range() must not be 0");
    Object count =
        unary("-", binary("//", binary("-", start, loop.items[1]), step));
    loop.items = {toData(Object::ofInteger(0)), count, start, step};
    return loop;
  }
  Object loop = interval(name == "tiles" ? Object::Tiles : Object::Count, args);
  if (Object size = all.keywords.lookup("size")) {
    if (!size.isConstantInteger() || size.integer < 1 ||
        size.integer > kMaxTileSide)
      return fail("'size' is a number from 1 to " + Twine(kMaxTileSide) +
                  " that is known at compile time");
    loop.order.tileSize = size.integer;
  }
  if (Object multiple = all.keywords.lookup("divides")) {
    if (!multiple.isConstantInteger() || multiple.integer < 1 ||
        multiple.integer % 64 != 0 || loop.order.tileSize)
      return fail("'divides' takes the place of 'size', and is a multiple of "
                  "64 that is known at compile time");
    loop.order.multiple = multiple.integer;
  }
  if (Object aligned = all.keywords.lookup("aligned")) {
    if (aligned.kind != Object::Constant)
      return fail("'aligned' must be known at compile time");
    loop.order.isAligned = aligned.getNumber() != 0;
  }
  if (name != "tile" || hasFailed)
    return loop;
  if (!loop.order.tileSize)
    return fail("call this as tile(start, stop, size=...)");
  RangeType type = nameRange(*loop.order.tileSize, "tile");
  Value span = rangesByAxis[type.getAxis()] =
      SpanOp::create(b, type, loop.items[0].value, loop.items[1].value);
  return {.kind = Object::Range,
          .value = span,
          .rows = {type.getSize(), type.getAxis(), "tile"}};
}

Object Translator::callSoftmaxMethod(StringRef name, const Object &softmax,
                                     std::vector<Object> &args) {
  for (Object &argument : args) {
    argument = convert(toTile(argument, name), DType::F32);
    if (argument && argument.rows != softmax.rows)
      fail("this softmax has the rows " + softmax.rows.describe() +
           ", unlike " + argument.describe());
  }
  if (hasFailed)
    return {};
  Value &state = states[softmax.state];
  if (name == "lse") {
    Value lse = b.emit<SoftmaxLseOp>(
        getType(DType::F32, softmax.rows, {}, true), state);
    return {.kind = Object::Data,
            .dtype = DType::F32,
            .value = lse,
            .rows = softmax.rows};
  }
  if (name == "normalize") {
    args[0].value = b.emit<SoftmaxNormalizeOp>(state, args[0].value);
    return args[0];
  }
  Value scores = args[0].value;
  auto step = SoftmaxStepOp::create(b, state.getType(), scores.getType(),
                                    getColumnType(scores.getType()), state,
                                    scores, nullptr, nullptr);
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
  bool isMethod = !callee.items.empty();
  const Signature &signature = *(isMethod ? findSignature(kMethods, name)
                                          : findSignature(kSignatures, name));
  auto isKnown = [&](const auto &keyword) {
    return hasWord(signature.keywords, keyword.first);
  };
  if (args.size() < signature.fewest || args.size() > signature.most ||
      !llvm::all_of(arguments.keywords, isKnown))
    return fail("call this as " + name + "(" + signature.usage + ")");

  if (isMethod)
    return callSoftmaxMethod(name, callee.items[0], args);
  if (name == "paged")
    return addPages(args[0], args[1], arguments.keywords.lookup("size"));
  if (hasWord("tile tiles range reversed split parallel", name))
    return callLoopBuiltin(name, args, arguments);
  if (hasWord(signature.keywords, "axis") && name != "concat")
    return callAlongAxis(name, arguments);
  if (name == "maximum" || name == "minimum")
    return binary(name.take_front(3), args[0], args[1]);
  if (name == "stop_gradient")
    return stopGradient(args[0]);
  if (name == "clamp") {
    for (auto [i, side] : {std::pair(1U, "min"), {2U, "max"}})
      if (i < args.size() && !arguments.keywords.insert({side, args[i]}).second)
        return fail("clamp() has two values for '" + Twine(side) + "'");
    if (arguments.keywords.empty())
      return fail("clamp() needs min=, max= or both");
    for (const auto &[side, op] : {std::pair("min", "max"), {"max", "min"}})
      if (auto bound = arguments.keywords.find(side);
          bound != arguments.keywords.end() &&
          bound->second.kind != Object::Nothing)
        args[0] = binary(op, args[0], bound->second);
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
    if (!axis.isConstantInteger() || axis.integer < -2 || axis.integer > 1)
      return fail("concat() needs axis=1 to join tiles side by side, or axis=0 "
                  "to stack them");
    if (axis.integer % 2 != 0)
      return concat(args);
    return transpose(concat(llvm::map_to_vector<2>(
        args, [&](const Object &part) { return transpose(part); })));
  }
  if (name == "arange" || name == "online_softmax") {
    std::optional<Axis> axis = toAxis(args[0]);
    if (!axis)
      return {};
    if (name == "arange")
      return args[0].isTile() ? args[0] : makeWholeRange(b.i64(0), axis->size);
    states.push_back(b.emit<SoftmaxInitOp>(
        SoftmaxType::getFor(getType(DType::F32, *axis, {}, true))));
    return {.kind = Object::Softmax, .state = states.size() - 1, .rows = *axis};
  }
  if (name != "print")
    return applyMath(name, args[0]);
  StringRef label;
  for (const Object &argument : args) {
    if (argument.kind == Object::String)
      label = argument.text;
    else if (Object data = toData(argument))
      PrintOp::create(b, std::exchange(label, ""), data.value);
  }
  return label.empty() ? Object{Object::Nothing}
                       : fail("print() takes a value after each label");
}
