//===- Expressions.cpp - Names, literals, members and calls ---------------===//

#include "Translator.h"

#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

/// Inlining can grow a program exponentially, so both are bounded.
constexpr unsigned kMaxSteps = 50000;
constexpr unsigned kMaxCallDepth = 16;

Object Translator::evaluate(const Node &node, Expected expected) {
  Location outer = b.getLoc();
  b.setLoc(node.loc);
  if (++steps > kMaxSteps)
    fail("with its functions inlined, this kernel has more than " +
         Twine(kMaxSteps) + " expressions");
  Object result = node.kind == Node::Name ? lookUp(node.text, expected)
                                          : evaluateNode(node);
  b.setLoc(outer);
  return result;
}

Object Translator::evaluateNode(const Node &node) {
  std::string digits = node.text.str();
  llvm::erase(digits, '_');
  switch (node.kind) {
  case Node::Integer: {
    int64_t integer = 0;
    if (StringRef(digits).getAsInteger(
            llvm::all_of(digits, llvm::isDigit) ? 10 : 0, integer))
      fail("'" + node.text + "' is not a whole number that fits 64 bits");
    return Object::ofInteger(integer);
  }
  case Node::Real: {
    double real = 0;
    if (!llvm::to_float(digits, real))
      fail("'" + node.text + "' is not a number");
    return Object::ofReal(real);
  }
  case Node::String:
    return {.kind = Object::String, .text = node.text};
  case Node::Unary:
    return unary(node.text, evaluate(node[0]));
  case Node::Binary: {
    if (node.text == "and" || node.text == "or")
      return evaluateLogical(node);
    Object left = evaluate(node[0]);
    if (!node.text.starts_with("is"))
      return binary(node.text, left, evaluate(node[1]));
    if (node[1].kind != Node::Name || node[1].text != "None")
      fail("'is' compares only with None; for values, use '=='");
    return Object::ofBool((left.isNone || left.kind == Object::Nothing) ==
                          (node.text == "is"));
  }
  case Node::Conditional: {
    Object condition = convert(evaluate(node[1]), DType::Bool);
    if (condition.kind != Object::Data)
      return evaluate(node[condition.integer ? 0 : 2]);
    Object left = evaluate(node[0]);
    return select(condition, left, evaluate(node[2]));
  }
  case Node::Member:
    return getMember(evaluate(node[0]), node.text);
  case Node::Call:
    return evaluateCall(node);
  case Node::Subscript: {
    Object object = evaluate(node[0]);
    return object.kind == Object::View ? load(node, object)
                                       : sliceTile(node, object);
  }
  case Node::Tuple: {
    Object tuple{Object::Tuple};
    for (const Node &item : node.children)
      if (tuple.items.emplace_back(evaluate(item)).kind == Object::Tuple)
        fail("tuples do not nest");
    return tuple;
  }
  default:
    fail("expected a value here");
  }
}

Object Translator::lookUp(StringRef name, Expected expected) {
  for (const Scope *scope : {&locals, globals})
    if (const auto *found = scope->find(name); found != scope->end())
      return found->second;
  if (std::optional<DType> dtype = parseDType(name))
    return {.kind = Object::Type, .dtype = *dtype};
  if (llvm::is_contained(listBuiltins(), name))
    return {.kind = Object::Builtin, .text = name};
  if (name == "None")
    return {Object::Nothing};
  if (name == "True" || name == "False")
    return Object::ofBool(name == "True");
  static const std::pair<StringRef, double> kConstants[] = {
      {"inf", INFINITY},
      {"log2e", llvm::numbers::log2e},
      {"ln2", llvm::numbers::ln2},
      {"pi", llvm::numbers::pi}};
  for (auto [known, real] : kConstants)
    if (name == known)
      return Object::ofReal(real);
  failUnknown(name, expected);
}

/// The end of a message that names the candidate that is most like `name`, or
/// that other libraries call so.
static std::string suggest(StringRef name, ArrayRef<StringRef> candidates) {
  StringRef meant =
      llvm::StringSwitch<StringRef>(name.lower())
          .Cases({"half", "float16"}, "f16")
          .Case("bfloat16", "bf16")
          .Cases({"float", "float32", "double", "float64", "f64"}, "f32")
          .Cases({"int", "int32"}, "i32")
          .Cases({"long", "int64"}, "i64")
          .Case("uint32", "u32")
          .Case("int8", "i8")
          .Case("uint8", "u8")
          .Cases({"fp8", "f8", "float8"}, "e4m3")
          .Case("softmax", "online_softmax")
          .Cases({"matmul", "mm", "einsum"}, "dot")
          .Case("relu", "maximum")
          .Case("clip", "clamp")
          .Case("swish", "silu")
          .Case("detach", "stop_gradient")
          .Default(name);
  auto getDistance = [&](StringRef x) {
    return meant.edit_distance_insensitive(x);
  };
  StringRef nearest = *std::ranges::min_element(candidates, {}, getDistance);
  if (getDistance(nearest) > (meant.size() + 1) / 3)
    return "; they are " + llvm::join(candidates, ", ");
  return "; the nearest is '" + nearest.str() + "'";
}

void Translator::failUnknown(StringRef name, Expected expected) {
  SmallVector<StringRef> candidates;
  for (int type = 0; type <= static_cast<int>(DType::F32); ++type)
    candidates.push_back(getName(static_cast<DType>(type)));
  if (expected == Expected::Type)
    fail("there is no type '" + name + "'" + suggest(name, candidates));
  if (expected == Expected::Function && name == "float")
    fail("there is no function 'float'; cast with f32(x), and write an "
         "infinity as inf");
  if (expected == Expected::Function) {
    candidates.append(listBuiltins());
    for (const auto &[known, object] : *globals)
      if (object.kind == Object::Function && object.node->kind == Node::Def)
        candidates.push_back(known);
    fail("there is no function '" + name + "'" + suggest(name, candidates));
  }

  if (name == "true" || name == "false")
    fail("'" + name + "' is not defined; write True or False");
  for (const auto &[known, object] : locals)
    if (name.size() > 2 && known.edit_distance(name) <= name.size() / 3)
      fail("'" + name + "' is not defined; did you mean '" + known + "'?");
  fail("'" + name +
       "' is not defined; assign it first, and outside any loop or "
       "branch that it must outlive");
}

Object Translator::evaluateLogical(const Node &node) {
  Object left = convert(evaluate(node[0]), DType::Bool);
  if (left.kind == Object::Constant &&
      (left.integer != 0) == (node.text == "or"))
    return left;
  Object right = convert(evaluate(node[1]), DType::Bool);
  return binary(node.text == "or" ? "|" : "&", left, right);
}

Object Translator::getMember(const Object &object, StringRef name) {
  if (object.kind == Object::Module) {
    if (Object member = object.scope->lookup(name))
      return member;
    fail("'" + object.text + "' defines no '" + name + "'");
  }
  if (object.kind == Object::Softmax) {
    if (!llvm::is_contained({"step", "normalize", "lse"}, name))
      fail("a softmax has step(), normalize() and lse(), but no '" + name +
           "'");
    return {.kind = Object::Builtin, .text = name, .items = {object}};
  }
  if (object.isNumeric() && name == "T")
    return transpose(object);
  if (object.kind == Object::Range && (name == "start" || name == "stop")) {
    auto ends = EndsOp::create(b, object.value);
    return Object::ofValue(name == "start" ? ends.getStart() : ends.getStop());
  }
  if ((object.kind == Object::View || object.kind == Object::Data) &&
      name == "dtype")
    return {.kind = Object::Type, .dtype = object.dtype};
  fail(describe(object) + " has no '" + name + "'");
}

Object Translator::evaluateCall(const Node &node) {
  Object callee = evaluate(node[0], Expected::Function);
  Arguments arguments;
  for (const Node &argument : llvm::drop_begin(node.children)) {
    if (argument.kind != Node::Keyword && !arguments.keywords.empty())
      fail("put arguments without a name before those with one");
    if (argument.kind != Node::Keyword)
      arguments.positional.push_back(evaluate(argument));
    else if (!arguments.keywords.insert({argument.text, evaluate(argument[0])})
                  .second)
      fail("'" + argument.text + "' is given twice");
  }
  if (callee.kind == Object::Builtin)
    return callBuiltin(callee, std::move(arguments));
  if (callee.kind == Object::Function)
    return callFunction(callee, std::move(arguments));
  if (callee.kind != Object::Type)
    fail("cannot call " + describe(callee));
  if (arguments.positional.size() != 1 || !arguments.keywords.empty())
    fail("a cast takes one value");
  return convert(arguments.positional[0], callee.dtype);
}

Object Translator::callFunction(const Object &function, Arguments arguments) {
  const Node &def = *function.node;
  if (def.kind == Node::Kernel)
    fail("a kernel cannot be called; put the shared code in a 'def'");
  if (callDepth == kMaxCallDepth)
    fail("calls are nested more than " + Twine(kMaxCallDepth) +
         " deep; functions are inlined, so recursion must end");
  ArrayRef<Node> parameters = def[0].children;
  if (arguments.positional.size() > parameters.size())
    fail("'" + def.text + "' takes " + Twine(parameters.size()) +
         " arguments, not " + Twine(arguments.positional.size()));

  llvm::SaveAndRestore ownLocals(locals, Scope());
  llvm::SaveAndRestore ownGlobals(globals, function.scope);
  llvm::SaveAndRestore deeper(callDepth, callDepth + 1);
  llvm::SaveAndRestore ownBlock(callBlock, b.getInsertionBlock());
  for (auto [i, parameter] : llvm::enumerate(parameters)) {
    Object value = i < arguments.positional.size()
                       ? arguments.positional[i]
                       : arguments.keywords.lookup(parameter.text);
    if (i >= arguments.positional.size())
      arguments.keywords.erase(parameter.text);
    if (!value && !parameter[1])
      fail("'" + def.text + "' needs the argument '" + parameter.text + "'");
    if (!value)
      value = evaluate(parameter[1]);
    locals[parameter.text] = value;
  }
  if (!arguments.keywords.empty())
    fail("'" + def.text + "' has no further argument '" +
         arguments.keywords.front().first + "'");
  run(def[1]);
  return std::exchange(returned, std::nullopt)
      .value_or(Object{Object::Nothing});
}
