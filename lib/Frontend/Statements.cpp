//===- Statements.cpp - Assignments, branches and loops -------------------===//

#include "Translator.h"

#include "attn/Dialect/Attn/IR/Flow.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::frontend;

void Translator::run(const Node &node) {
  if (returned)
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
    if (b.getInsertionBlock() != callBlock)
      fail("'return' cannot be inside a loop or a run-time 'if'; assign a "
           "variable and return it at the end");
    returned = node[0] ? evaluate(node[0]) : Object{Object::Nothing};
    return;
  case Node::Def:
  case Node::Kernel:
  case Node::Import:
    fail("this belongs at the top level of the file");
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
  b.setLoc(target.loc);
  if (target.kind == Node::Subscript) {
    store(target, value);
  } else if (target.kind == Node::Name) {
    if (locals.lookup(target.text).kind == Object::View)
      fail("'" + target.text + "' is a tensor; write to its elements, as in " +
           target.text + "[rows, :] = ...");
    locals[target.text] = value;
    if (value.kind == Object::Data)
      nameOps(value.value, target.text);
  } else if (target.kind != Node::Tuple) {
    fail("only a name or an element of an output can be assigned");
  } else if (value.kind != Object::Tuple ||
             value.items.size() != target.children.size()) {
    fail("cannot assign " + describe(value) + " to " +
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
  if (message.kind != Object::String)
    fail("an assertion's message is a string");
  if (condition.kind == Object::Constant && !condition.integer)
    fail(text);
  if (condition.kind == Object::Constant)
    return;
  if (!isa<KernelOp>(getEnclosingOp()) || condition.isTile())
    fail("an assertion is checked before launch; put it outside loops and "
         "branches, on sizes and scalars");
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

/// The existing variables that `statement` may assign, except a loop's own.
SmallVector<StringRef> Translator::findChanged(const Node &statement) {
  llvm::SetVector<StringRef> assigned, own;
  collectAssigned(statement, false, assigned);
  if (statement.kind == Node::For)
    collectAssigned(statement[0], true, own);
  return llvm::filter_to_vector(assigned, [&](StringRef name) {
    Object variable = locals.lookup(name);
    return variable && variable.kind != Object::View && !own.contains(name);
  });
}

/// Makes those variables into run-time values, and gives them as they start.
Scope Translator::findCarried(const Node &statement) {
  Scope carried;
  for (StringRef name : findChanged(statement)) {
    Object &variable = locals[name];
    if (!variable.isNumeric())
      fail("'" + name + "' is " + describe(variable) +
           ", which cannot change in a loop or a run-time 'if'");
    carried[name] = variable = toData(variable);
  }
  return carried;
}

Values Translator::getCarriedValues(const Scope &carried, size_t stateCount) {
  Values values;
  for (const auto &[name, before] : carried) {
    Object now = locals.lookup(name);
    if (now.kind == Object::Constant &&
        (isFloat(before.dtype) || !isFloat(now.dtype)))
      now = convert(now, before.dtype);
    now = toData(now);
    if (before.isTile() && now.broadcastsTo(before.rows(), before.cols()))
      now = broadcast(now, before.rows(), before.cols());
    if (now.value.getType() != before.value.getType())
      fail("'" + name + "' starts as " + describe(before) + " but becomes " +
           describe(now) + "; give it that type and shape from the start");
    values.push_back(now.value);
  }
  return join(values, ArrayRef(states).take_front(stateCount));
}

void Translator::setCarriedValues(const Scope &carried, ValueRange values) {
  for (auto [variable, value] : llvm::zip(carried, values)) {
    const auto &[name, before] = variable;
    if (isa<BlockArgument>(value))
      value.setLoc(NameLoc::get(b.getStringAttr(name), value.getLoc()));
    locals[name] = before;
    locals[name].value = value;
  }
  states = values.drop_front(carried.size());
}

void Translator::runIf(const Node &node) {
  Object condition = evaluate(node[0]);
  b.setLoc(node.loc);
  if (condition.isTile() && !condition.broadcastsTo({}, {}))
    fail("'if' takes a scalar; reduce a tile with any() or all(), or choose "
         "for each element with where(condition, a, b)");
  condition = holdsAnywhere(/*isAll=*/false, condition);
  if (condition.kind != Object::Data)
    return run(node[condition.integer ? 1 : 2]);

  Scope carried = findCarried(node), before = locals;
  SmallVector<Value> statesBefore = states;
  // Both branches run before the op exists, since they decide its result types.
  Scope scopes[2];
  SmallVector<Value> branchStates[2];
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
      carried[name] = object = toData(object);
    }
  b.setLoc(node.loc);
  for (int i : {0, 1}) {
    b.setInsertionPointToEnd(&pending->getRegion(i).front());
    locals = scopes[i];
    states = branchStates[i];
    scf::YieldOp::create(b, getCarriedValues(carried, statesBefore.size()));
  }
  locals = before;
  Operation *branch = b.finish(pending, pending.thenYield().getOperands());
  setCarriedValues(carried, branch->getResults());
  for (auto [i, state] : llvm::enumerate(statesBefore))
    if (branchStates[0][i] == state && branchStates[1][i] == state)
      states[i] = state;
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
  if (auto range = dyn_cast<RangeType>(item.getType()))
    axes[range.getAxis()].range = item;
  if (iterable.items.size() > 2)
    item = b.add(iterable.items[2].value, b.mul(item, iterable.items[3].value));
  assign(target, Object::ofValue(item));
}

void Translator::runLoop(const Node &target, const Object &iterable,
                         function_ref<void()> runBody) {
  if (iterable.kind != Object::Tiles && iterable.kind != Object::Count)
    fail("a loop runs over tiles(), range() or parallel(), not " +
         describe(iterable));

  const Node &loopNode = *loopNodes.back();
  Scope carried = findCarried(loopNode), before = locals;
  size_t stateCount = states.size();
  Values inits = getCarriedValues(carried, stateCount);
  b.setLoc(loopNode.loc);
  auto loop = ForOp::create(b, ValueRange(inits).getTypes(),
                            makeDomain(iterable, target), inits, nullptr);
  loop.setSplit(iterable.order.partSize);
  createLoopBody(b, loop);
  setCarriedValues(carried, loop.getCarried());
  assignItem(target, loop.getItems()[0], iterable);
  runBody();
  b.setLoc(loopNode.loc);
  auto yield = YieldOp::create(b, getCarriedValues(carried, stateCount));

  b.setInsertionPointAfter(loop);
  locals = before;
  setCarriedValues(carried, loop.getResults());
  // A softmax that the loop only reads has ended before it.
  for (size_t i = carried.size(); i < inits.size(); ++i)
    if (Value own = loop.getCarried()[i]; yield.getOperand(i) == own)
      own.replaceAllUsesExcept(states[i - carried.size()] = inits[i], yield);
}

/// A parallel loop that follows other work of its iteration just runs in order.
bool Translator::isSpread(const Node &loop) {
  Operation *parent = getEnclosingOp();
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
  if (targets.size() != loop.items.size())
    fail("this loop has " + Twine(loop.items.size()) + " indices but names " +
         Twine(targets.size()));
  llvm::SaveAndRestore ranges(parallelRanges);
  auto order = llvm::to_vector(llvm::seq(targets.size()));
  for (auto [i, item] : llvm::enumerate(loop.items)) {
    bool isRows = item.kind == Object::Tiles && parallelRanges++ == 0;
    item.order.openSize = isRows ? OpenSize::Rows : OpenSize::Width;
    // Tiles of rows go last, where neighbouring iterations differ.
    if (isRows)
      std::rotate(order.begin() + i, order.begin() + i + 1, order.end());
  }

  if (SmallVector<StringRef> changed = findChanged(node[2]); !changed.empty())
    fail("parallel iterations are independent, so they cannot change '" +
         changed.front() + "'; use a new name");
  bool isShared = isSpread(node);
  if (!isShared && !isInParallelLoop())
    fail("the outermost parallel loop cannot be inside another loop or a "
         "run-time 'if'; move it outwards");
  if (isa<KernelOp>(getEnclosingOp()) && !kernelOp.getOps<ForallOp>().empty())
    fail("a kernel has one outermost parallel loop; merge the two, or write "
         "two kernels");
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
