//===- Statements.cpp - Assignments, branches and loops -------------------===//

#include "Translator.h"

#include "attn/Dialect/Attn/IR/Flow.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

void Translator::run(const Node &node) {
  if (hasFailed || returned)
    return;
  b.setLoc(node.loc);
  switch (node.kind) {
  case Node::Block:
    for (const Node &statement : node.children)
      run(statement);
    return;
  case Node::Assign:
    if (node[0].kind == Node::Subscript &&
        (node.text == "+" || node.text == "-")) {
      Object term = evaluate(node[1][1]);
      return store(node[0], node.text == "+" ? term : unary("-", term),
                   /*adds=*/true);
    }
    return assign(node[0], evaluate(node[1]));
  case Node::If:
    return runIf(node);
  case Node::Assert:
    return runAssert(node);
  case Node::For:
    loopNodes.push_back(&node);
    if (Object iterable = evaluate(node[1]); iterable.kind == Object::Parallel)
      runParallel(node, iterable);
    else
      runLoop(node[0], iterable, [&] { run(node[2]); });
    loopNodes.pop_back();
    return;
  case Node::Return:
    if (callDepth == 0)
      fail("a kernel does not return; it writes its outputs");
    else if (b.getInsertionBlock() != callBlock)
      fail("'return' cannot be inside a loop or a run-time 'if'; assign a "
           "variable and return it at the end");
    returned = node[0] ? evaluate(node[0]) : Object{Object::Nothing};
    return;
  case Node::Def:
  case Node::Kernel:
  case Node::Import:
    fail("this belongs at the top level of the file");
    return;
  default:
    if (Object value = evaluate(node);
        value.kind != Object::Nothing && value.kind != Object::String)
      fail("this value is not used; assign it to a name");
  }
}

/// Remarks call the ops of an expression by the variable that it is for.
static void nameOps(Value value, StringRef name) {
  auto isNamed = [](Value source) {
    Operation *op = source.getDefiningOp();
    return !op || op->getNumRegions() > 0 || !isTile(source.getType()) ||
           isa<NameLoc>(op->getLoc());
  };
  for (Value source :
       llvm::filter_to_vector(getSources(value, isNamed), std::not_fn(isNamed)))
    source.setLoc(NameLoc::get(StringAttr::get(value.getContext(), name),
                               source.getLoc()));
}

void Translator::assign(const Node &target, const Object &value) {
  if (hasFailed)
    return;
  b.setLoc(target.loc);
  if (target.kind == Node::Subscript) {
    store(target, value);
  } else if (target.kind == Node::Name) {
    const auto *old = locals.find(target.text);
    if (old != locals.end() && old->second.kind == Object::View)
      fail("'" + target.text + "' is a tensor; write to its elements, as in " +
           target.text + "[rows, :] = ...");
    locals[target.text] = value;
    if (value.kind == Object::Data)
      nameOps(value.value, target.text);
  } else if (target.kind != Node::Tuple) {
    fail("only a name or an element of an output can be assigned");
  } else if (value.kind != Object::Tuple ||
             value.items.size() != target.children.size()) {
    fail("cannot assign " + value.describe() + " to " +
         Twine(target.children.size()) + " names");
  } else {
    for (auto [name, item] : llvm::zip(target.children, value.items))
      assign(name, item);
  }
}

void Translator::runAssert(const Node &node) {
  Object condition = convert(evaluate(node[0]), DType::Bool);
  Object message = node[1] ? evaluate(node[1]) : Object{Object::String};
  b.setLoc(node.loc);
  std::string text = message.text.str();
  if (text.empty())
    text = "the assertion on line " +
           std::to_string(cast<FileLineColLoc>(node.loc).getLine()) + " failed";
  if (!condition || message.kind != Object::String)
    fail("an assertion's message is a string");
  else if (condition.kind == Object::Constant && !condition.integer)
    fail(text);
  else if (condition.kind == Object::Constant)
    return;
  else if (!kernelOp || b.getInsertionBlock() != kernelOp.getBody() ||
           condition.isTile())
    fail("an assertion is checked before launch; put it outside loops and "
         "branches, on sizes and scalars");
  else
    AssertOp::create(b, condition.value, text);
}

//===----------------------------------------------------------------------===//
// Variables that cross control flow
//===----------------------------------------------------------------------===//

static void collectAssigned(const Node &node, bool isTarget,
                            llvm::SetVector<StringRef> &names) {
  if (node.kind == Node::Name && isTarget)
    names.insert(node.text);
  for (auto [i, child] : llvm::enumerate(node.children))
    collectAssigned(child,
                    (node.kind == Node::Assign && i == 0) ||
                        (node.kind == Node::Tuple && isTarget),
                    names);
}

/// The existing variables that `block` may assign, made into run-time values.
SmallVector<StringRef> Translator::findCarried(const Node &block,
                                               const Node &target) {
  llvm::SetVector<StringRef> assigned, targets;
  collectAssigned(block, false, assigned);
  collectAssigned(target, true, targets);
  SmallVector<StringRef> names;
  for (StringRef name : assigned) {
    auto *variable = locals.find(name);
    if (variable == locals.end() || targets.contains(name) ||
        variable->second.kind == Object::View)
      continue;
    if (!variable->second.isNumeric())
      fail("'" + name + "' is " + variable->second.describe() +
           ", which cannot change in a loop or a run-time 'if'");
    variable->second = toData(variable->second);

    names.push_back(name);
  }
  return names;
}

SmallVector<Value> Translator::getCarriedValues(ArrayRef<StringRef> names,
                                                const Scope &expected,
                                                size_t stateCount) {
  SmallVector<Value> values;
  for (StringRef name : names) {
    Object before = expected.lookup(name);
    Object now = locals.lookup(name);
    if (now.kind == Object::Constant &&
        (isFloat(before.dtype) || !isFloat(now.dtype)))
      now = convert(now, before.dtype);
    now = toData(now);
    if (hasFailed)
      return {};
    auto fits = [](const Axis &from, const Axis &to) {
      return from == to || from == Axis();
    };
    if (before.isTile() && fits(now.rows, before.rows) &&
        fits(now.cols, before.cols))
      now = broadcast(now, before.rows, before.cols);
    if (now.value.getType() != before.value.getType() ||
        now.rows != before.rows || now.cols != before.cols)
      fail("'" + name + "' starts as " + before.describe() + " but becomes " +
           now.describe() + "; give it that type and shape from the start");
    values.push_back(now.value);
  }
  llvm::append_range(values, ArrayRef(states).take_front(stateCount));
  return values;
}

void Translator::setCarriedValues(ArrayRef<StringRef> names,
                                  const Scope &expected, ValueRange values) {
  for (auto [name, value] : llvm::zip(names, values)) {
    if (isa<BlockArgument>(value))
      value.setLoc(NameLoc::get(b.getStringAttr(name), value.getLoc()));
    locals[name] = expected.lookup(name);
    locals[name].value = value;
  }
  states = values.drop_front(names.size());
}

void Translator::runIf(const Node &node) {
  Object condition = evaluate(node[0]);
  b.setLoc(node.loc);
  if (condition.isTile() &&
      (condition.rows != Axis() || condition.cols != Axis()))
    fail("'if' takes a scalar; reduce a tile with any() or all(), or choose "
         "for each element with "
         "where(condition, a, b)");
  if (condition.isTile())
    condition = holdsAnywhere(/*isAll=*/false, condition);
  condition = convert(condition, DType::Bool);
  if (condition.kind != Object::Data)
    return run(node[condition.integer ? 1 : 2]);

  SmallVector<StringRef> names =
      findCarried(node, Node{Node::Absent, "", node.loc});
  Scope before = locals, expected = locals;
  SmallVector<Value> statesBefore = states;
  // Both branches run before the op exists, since they decide its result types.
  Scope scopes[2];
  SmallVector<Value> branchStates[2];
  OpBuilder::InsertPoint outside = b.saveInsertionPoint();
  auto pending =
      scf::IfOp::create(b, TypeRange(), condition.value, false, false);
  for (int i : {0, 1}) {
    b.createBlock(&pending->getRegion(i));
    run(node[i + 1]);
    scopes[i] = std::exchange(locals, before);
    branchStates[i] = std::exchange(states, statesBefore);
  }
  for (auto &[name, object] : scopes[0])
    if (!before.contains(name) && scopes[1].contains(name) &&
        object.isNumeric()) {
      b.setInsertionPointToEnd(pending.thenBlock());
      expected[name] = object = toData(object);

      names.push_back(name);
    }
  b.setLoc(node.loc);
  for (int i : {0, 1}) {
    b.setInsertionPointToEnd(&pending->getRegion(i).front());
    locals = scopes[i];
    states = branchStates[i];
    scf::YieldOp::create(
        b, getCarriedValues(names, expected, statesBefore.size()));
  }
  b.restoreInsertionPoint(outside);
  locals = before;
  if (hasFailed)
    return;
  Operation *branch = b.finish(pending, pending.thenYield().getOperands());
  setCarriedValues(names, expected, branch->getResults());
}

//===----------------------------------------------------------------------===//
// Loops
//===----------------------------------------------------------------------===//

/// Stands in types for a size that the schedule will give.
constexpr int64_t kPlaceholderSize = 128;

Value Translator::makeDomain(const Object &iterable, const Node &target) {
  const Order &order = iterable.order;
  bool isTiled = iterable.kind == Object::Tiles;
  Type item = isTiled
                  ? Type(nameRange(order.tileSize.value_or(kPlaceholderSize),
                                   target.text))
                  : b.getI64Type();
  auto domain = DomainOp::create(
      b, DomainType::get(b.getContext(), item), iterable.items[0].value,
      iterable.items[1].value, order.isReversed, order.isAligned,
      isTiled && !order.tileSize
          ? OpenSizeAttr::get(b.getContext(), order.openSize)
          : nullptr);
  if (order.multiple)
    domain.setDivides(*order.multiple);
  return domain;
}

void Translator::assignItem(const Node &target, Value item,
                            const Object &iterable) {
  auto range = dyn_cast<RangeType>(item.getType());
  if (range)
    rangesByAxis[range.getAxis()] = item;
  if (iterable.items.size() > 2)
    item = b.add(iterable.items[2].value, b.mul(item, iterable.items[3].value));
  assign(target,
         {.kind = range ? Object::Range : Object::Data,
          .value = item,
          .rows = range ? Axis{range.getSize(), range.getAxis(), target.text}
                        : Axis()});
}

void Translator::runLoop(const Node &target, const Object &iterable,
                         function_ref<void()> runBody) {
  if (iterable.kind != Object::Tiles && iterable.kind != Object::Count) {
    fail("a loop runs over tiles(), range() or parallel(), not " +
         iterable.describe());
    return;
  }

  const Node &loopNode = *loopNodes.back();
  SmallVector<StringRef> names = findCarried(loopNode[2], loopNode[0]);
  Scope before = locals;
  size_t stateCount = states.size();
  SmallVector<Value> inits = getCarriedValues(names, before, stateCount);
  if (hasFailed)
    return;
  b.setLoc(loopNode.loc);
  auto loop = ForOp::create(b, ValueRange(inits).getTypes(),
                            makeDomain(iterable, target), inits, nullptr);
  loop.setSplit(iterable.order.partSize);
  createLoopBody(b, loop);
  setCarriedValues(names, before, loop.getCarried());
  assignItem(target, loop.getItems()[0], iterable);
  runBody();
  b.setLoc(loopNode.loc);
  YieldOp::create(b, getCarriedValues(names, before, stateCount));

  b.setInsertionPointAfter(loop);
  locals = before;
  setCarriedValues(names, before, loop.getResults());
}

/// A parallel loop that follows other work of its iteration just runs in order.
bool Translator::isSpread(const Node &loop) {
  Operation *parent = b.getInsertionBlock()->getParentOp();
  auto isScalarWork = [](Operation &op) {
    return isPure(&op) && llvm::all_of(op.getResultTypes(), [](Type type) {
             return type.isIntOrFloat();
           });
  };
  return isa<KernelOp>(parent) ||
         (isa<ForallOp>(parent) && isa<KernelOp>(parent->getParentOp()) &&
          &loopNodes.end()[-2]->children[2].children.back() == &loop &&
          llvm::all_of(*b.getInsertionBlock(), isScalarWork));
}

void Translator::runParallel(const Node &node, Object loop) {
  ArrayRef<Node> targets = node[0].kind == Node::Tuple
                               ? ArrayRef(node[0].children)
                               : ArrayRef(node[0]);
  b.setLoc(node.loc);
  if (targets.size() != loop.items.size()) {
    fail("this loop has " + Twine(loop.items.size()) + " indices but names " +
         Twine(targets.size()));
    return;
  }
  // Tiles of rows go last, where neighbouring iterations differ.
  SmallVector<size_t> order;
  std::optional<size_t> rowsIndex;
  llvm::SaveAndRestore ranges(parallelRanges);
  for (auto [i, item] : llvm::enumerate(loop.items)) {
    bool isRows = item.kind == Object::Tiles && parallelRanges++ == 0;
    item.order.openSize = isRows ? OpenSize::Rows : OpenSize::Width;
    if (isRows)
      rowsIndex = i;
    else
      order.push_back(i);
  }
  if (rowsIndex)
    order.push_back(*rowsIndex);

  Operation *parent = b.getInsertionBlock()->getParentOp();
  bool isShared = isSpread(node);
  llvm::SetVector<StringRef> assigned;
  collectAssigned(node[2], false, assigned);
  for (StringRef name : assigned)
    if (locals.contains(name) && locals[name].kind != Object::View)
      fail("parallel iterations are independent, so they cannot change '" +
           name + "'; use a new name");
  if (!isShared && !parent->getParentOfType<ForallOp>() &&
      !isa<ForallOp>(parent))
    fail("the outermost parallel loop cannot be inside another loop or a "
         "run-time 'if'; move it outwards");
  if (isa<KernelOp>(parent) && !kernelOp.getOps<ForallOp>().empty())
    fail("a kernel has one outermost parallel loop; merge the two, or write "
         "two kernels");
  if (hasFailed)
    return;
  if (!isShared) {
    emitRemark(node.loc, Cost::Multiple)
        << "this parallel loop runs in order: only a loop that ends the "
           "outermost one, after nothing but scalar work, is spread over the "
           "GPU";
    std::function<void(size_t)> nest = [&](size_t i) {
      if (i == targets.size())
        return run(node[2]);
      runLoop(targets[i], loop.items[i], [&] { nest(i + 1); });
    };
    return nest(0);
  }

  auto parallel =
      ForallOp::create(b, llvm::map_to_vector(order, [&](size_t i) {
                         return makeDomain(loop.items[i], targets[i]);
                       }));
  llvm::SaveAndRestore scope(locals);
  // A softmax from outside is not carried either: each iteration starts from
  // its state.
  llvm::SaveAndRestore outerStates(states);
  for (auto [i, item] :
       llvm::zip(order, createLoopBody(b, parallel)->getArguments()))
    assignItem(targets[i], item, loop.items[i]);
  run(node[2]);
  YieldOp::create(b, node.loc);
  b.setInsertionPointAfter(parallel);
}
