//===- Machine.cpp - Interprets control flow ------------------------------===//

#include "Machine.h"

#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Formats/StoredIr.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/Support/Format.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

attn_type interpreter::getFloatType(Type element) {
  return *attnrt::parseType(getFloatName(element));
}

Tile::Tile(Type type) {
  if (RankedTensorType held = hopper::getTileType(type))
    type = held;
  auto softmax = dyn_cast<SoftmaxType>(type);
  rows = softmax ? softmax.getRows() : getRows(type);
  cols = softmax ? 2 : getCols(type);
  if (isa<IntegerType>(getElementTypeOrSelf(type)))
    integers.resize(size());
  else
    reals.resize(size());
}

void Machine::set(ValueRange names, ArrayRef<TilePtr> tiles) {
  for (auto [name, tile] : llvm::zip(names, tiles))
    values[name] = tile;
}

Tiles Machine::getAll(ValueRange names) const {
  return llvm::map_to_vector<3>(
      names, [&](Value name) { return values.lookup(name); });
}

Tiles Machine::runRegion(Region &region, ArrayRef<TilePtr> arguments) {
  if (options.isCancelled && *options.isCancelled)
    attnrt::fail("the interpreter was interrupted");
  if (region.empty())
    return {};
  set(region.getArguments(), arguments);
  for (Operation &op : region.front().without_terminator())
    runOp(&op);
  return getAll(region.front().getTerminator()->getOperands());
}

void Machine::runParallel(ParallelOp op) {
  int64_t total = 1;
  for (Value count : op.getCounts())
    total = std::min<int64_t>(total * std::max<int64_t>(getInteger(count), 0),
                              INT32_MAX);
  bool isInnermost = op.getOps<ParallelOp>().empty();
  auto wanted =
      static_cast<int64_t>(std::ceil(static_cast<double>(total) * share));
  int64_t chosen =
      isInnermost ? std::min(total, std::max<int64_t>(wanted, 2)) : total;
  if (isInnermost) {
    statistics.iterations += total;
    statistics.iterationsRun += chosen;
  }
  for (int64_t i = 0; i < chosen; ++i) {
    int64_t number = chosen == total ? i : i * (total - 1) / (chosen - 1);
    Tiles indices(op.getNumOperands());
    for (size_t axis = indices.size(); axis-- > 0;
         number /= getInteger(op.getCounts()[axis]))
      indices[axis] = makeInteger(number % getInteger(op.getCounts()[axis]));
    ++iteration;
    runRegion(op.getRegion(), indices);
  }
}

void Machine::runSweep(SweepOp op) {
  Tiles carried = getAll(op.getInits());
  for (int64_t block = getInteger(op.getBegin());
       block < getInteger(op.getCount()); ++block) {
    TilePtr index = makeInteger(block);
    Tiles flags = runRegion(op.getClassify(), {index, index});
    if (!flags[0]->integers[0])
      continue;
    carried.insert(carried.begin(), {index, flags[1]});
    carried = runRegion(op.getBody(), carried);
  }
  set(op.getResults(), carried);
}

void Machine::runFindRun(FindRunOp op) {
  int64_t count = getInteger(op.getCount()),
          block = std::min(getInteger(op.getFrom()), count);
  auto skipWhile = [&](function_ref<bool(bool visible, bool full)> goesOn) {
    for (; block < count; ++block)
      if (Tiles flags =
              runRegion(op.getClassify(), Tiles(2, makeInteger(block)));
          !goesOn(flags[0]->integers[0], flags[1]->integers[0]))
        break;
    return makeInteger(block);
  };
  auto isEmpty = [](bool visible, bool) { return !visible; };
  set(op.getResults(),
      {skipWhile(isEmpty),
       skipWhile([](bool visible, bool full) { return visible && !full; }),
       skipWhile([](bool, bool full) { return full; }), skipWhile(isEmpty)});
}

void Machine::runFindOwner(FindOwnerOp op) {
  int64_t owner = getInteger(op.getFrom()),
          before = getInteger(op.getSkipped());
  for (; owner < getInteger(op.getCount()); ++owner) {
    int64_t size = runRegion(op.getSize(), makeInteger(owner))[0]->integers[0];
    if (before + size > (getInteger(op.getItem()) & UINT32_MAX))
      break;
    before += size;
  }
  set(op.getResults(), {makeInteger(owner), makeInteger(before)});
}

/// Here the parts of a loop come in order.
void Machine::runJoin(JoinOp op) {
  Tiles &merged = parts[getInteger(op.getRecord())];
  if (merged.empty())
    merged = getAll(op.getValues());
  else
    mergeParts(op, merged, getAll(op.getValues()));
  bool isLast = getInteger(op.getPart()) + 1 == getInteger(op.getParts());
  set(op.getIsLast(), makeInteger(isLast));
  set(op.getMerged(), merged);
  if (isLast)
    parts.erase(getInteger(op.getRecord()));
}

void Machine::runColumns(hopper::ColumnsOp op) {
  auto words = std::make_shared<Tile>(op.getType());
  for (int64_t col = 0; col < words->cols; ++col) {
    Tiles column = runRegion(op.getRegion(), makeInteger(col));
    for (int64_t row = 0; row < words->rows; ++row)
      words->integers[words->locate(row, col)] = column[row]->integers[0];
  }
  values[op] = words;
}

bool Machine::runControlFlow(Operation *op) {
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    Tiles carried = getAll(loop.getInitArgs());
    int64_t step = std::max<int64_t>(getInteger(loop.getStep()), 1);
    for (int64_t i = getInteger(loop.getLowerBound());
         i < getInteger(loop.getUpperBound()); i += step) {
      carried.insert(carried.begin(), makeInteger(i));
      carried = runRegion(loop.getRegion(), carried);
    }
    set(op->getResults(), carried);
  } else if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    Tiles tested = runRegion(loop.getBefore(), getAll(loop.getInits()));
    while (tested[0]->integers[0] && !hasFailed)
      tested =
          runRegion(loop.getBefore(),
                    runRegion(loop.getAfter(), ArrayRef(tested).drop_front()));
    set(op->getResults(), ArrayRef(tested).drop_front());
  } else if (isa<scf::IfOp, PlanOp>(op)) {
    set(op->getResults(),
        runRegion(op->getRegion(
                      isa<PlanOp>(op) || getInteger(op->getOperand(0)) ? 0 : 1),
                  {}));
  } else if (auto parallel = dyn_cast<ParallelOp>(op)) {
    runParallel(parallel);
  } else if (auto sweep = dyn_cast<SweepOp>(op)) {
    runSweep(sweep);
  } else if (auto search = dyn_cast<FindRunOp>(op)) {
    runFindRun(search);
  } else if (auto search = dyn_cast<FindOwnerOp>(op)) {
    runFindOwner(search);
  } else if (auto merge = dyn_cast<JoinOp>(op)) {
    runJoin(merge);
  } else if (auto work = dyn_cast<hopper::ColumnsOp>(op)) {
    runColumns(work);
  } else {
    return false;
  }
  return true;
}

void Machine::print(PrintOp op) {
  if (!options.out)
    return;
  // Long sides show their ends.
  constexpr int64_t kEdge = 4;
  auto forShown = [&](int64_t count, StringRef gap,
                      function_ref<void(int64_t)> show) {
    for (int64_t i = 0; i < count; ++i) {
      if (i == kEdge && count > 2 * kEdge) {
        *options.out << gap;
        i = count - kEdge;
      }
      show(i);
    }
  };
  const Tile &tile = get(op.getValue());
  bool isUnsigned = getElementTypeOrSelf(op.getValue()).isInteger(32);
  *options.out << op.getLabel() << (op.getLabel().empty() ? "" : " ");
  if (isTile(op.getValue().getType()))
    *options.out << "[" << tile.rows << " x " << tile.cols << "]\n";
  forShown(tile.rows, " ...\n", [&](int64_t row) {
    forShown(tile.cols, " ...", [&](int64_t col) {
      int64_t at = tile.locate(row, col);
      *options.out << (isTile(op.getValue().getType()) ? " " : "");
      if (tile.integers.empty())
        *options.out << llvm::format("%g", tile.reals[at]);
      else
        *options.out << (isUnsigned ? tile.integers[at] & UINT32_MAX
                                    : tile.integers[at]);
    });
    *options.out << "\n";
  });
}

void Machine::runOp(Operation *op) {
  if (isa<AssertOp, DefineOp, RetireOp, PagedOp, hopper::RingOp,
          hopper::ReleaseOp, hopper::DrainOp>(op) ||
      runControlFlow(op) || runAccess(op))
    return;
  if (auto printOp = dyn_cast<PrintOp>(op))
    return print(printOp);
  if (isa<ClaimOp>(op))
    return set(op->getResults(), makeInteger(claims++));
  // Any number would do. This one splits the loops of small tests.
  if (isa<WorkersOp>(op))
    return set(op->getResults(), makeInteger(7));
  if (isa<SplitOp>(op))
    return set(op->getResults(), getAll(op->getOperand(0)));
  if (auto size = dyn_cast<SizeOp>(op)) {
    auto found = std::ranges::find(call.description.sizes, size.getSizeName(),
                                   &attnrt::Description::Size::name);
    if (found == call.description.sizes.end())
      attnrt::fail(
          "the launch description is damaged: it does not match its program");
    return set(op->getResults(), makeInteger(call.getSize(
                                     found - call.description.sizes.begin())));
  }
  if (auto select = dyn_cast<arith::SelectOp>(op);
      select && !isTile(select.getCondition().getType()))
    return set(
        op->getResults(),
        getAll(op->getOperand(getInteger(select.getCondition()) ? 1 : 2)));
  if (isa<hopper::AwaitOp, hopper::StageOp>(op))
    return set(op->getResults(), getAll(op->getOperands().back()));

  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return values.lookup(operand).get();
  });
  std::optional<SmallVector<Tile, 1>> results = applyTileOp(op, operands);
  if (std::optional<Tile> result = results || op->getNumResults() != 1
                                       ? std::nullopt
                                       : applyElementwise(op, operands))
    results.emplace().push_back(std::move(*result));
  if (!results && !std::exchange(hasFailed, true))
    op->emitOpError("cannot be interpreted; the interpreter runs IR from "
                    "before hopper-split-roles");
  for (OpResult result : op->getResults())
    values[result] = std::make_shared<Tile>(
        results ? std::move((*results)[result.getResultNumber()])
                : Tile(result.getType()));
}

/// A description that does not belong to its program would send accesses
/// anywhere.
LogicalResult Machine::bind(KernelOp kernel, BlockArgument argument) {
  auto tile = std::make_shared<Tile>(argument.getType());
  values[argument] = tile;
  StringRef name = kernel.getArgumentName(argument);
  if (holdsParts(name))
    return success(llvm::all_of(argument.getUsers(), llvm::IsaPred<JoinOp>));
  int index = call.description.findParameter(name);
  if (index < 0)
    return failure();
  const attnrt::Description::Parameter &parameter =
      call.description.parameters[index];
  if (auto view = dyn_cast<ViewType>(argument.getType())) {
    tensors[argument] = call.given[index];
    return success(parameter.shape.size() == view.getRank() &&
                   (parameter.isOutput || !kernel.isOutput(argument)) &&
                   attnrt::isFloat(parameter.type) ==
                       isa<FloatType>(view.getElementType()) &&
                   attnrt::getTypeBytes(parameter.type) ==
                       view.getElementBytes());
  }
  attnrt::Number number = call.getScalar(index);
  std::ranges::fill(tile->reals, number.real);
  std::ranges::fill(tile->integers, argument.getType().isInteger(32)
                                        ? static_cast<int32_t>(number.integer)
                                        : number.integer);
  return success();
}

LogicalResult Machine::run(KernelOp kernel) {
  claims = 0;
  writers.clear();
  for (BlockArgument argument : kernel.getBody()->getArguments())
    if (failed(bind(kernel, argument)))
      return kernel.emitError(
          "the launch description is damaged: it does not match its program");
  runRegion(kernel.getRegion(), {});
  return failure(hasFailed);
}

llvm::Error
interpreter::withProgram(attnrt::Call &call,
                         function_ref<LogicalResult(ModuleOp)> body) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<hopper::HopperDialect>();
  std::string problem = "this kernel was compiled from IR that the interpreter "
                        "cannot run, since it was split into roles";
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
    if (diagnostic.getSeverity() == DiagnosticSeverity::Error)
      problem = diagnostic.str();
  });
  llvm::SourceMgr sources;
  OwningOpRef<ModuleOp> module =
      parseStoredIr(call.description.program, "program.mlir", sources, context);
  auto sizing = PassManager::on<KernelOp>(&context);
  sizing.addPass(createSizeTilesPass());
  bool isReady = module && !getKernels(*module).empty() &&
                 llvm::all_of(getKernels(*module), [&](KernelOp kernel) {
                   return !isOpen(kernel) || succeeded(sizing.run(kernel));
                 });
  return isReady && succeeded(body(*module)) ? llvm::Error::success()
                                             : llvm::createStringError(problem);
}

/// Whether the program gives the gradient of one of its inputs.
static bool isBackward(ProgramOp program) {
  auto inputs = program.getInputs().getAsValueRange<StringAttr>();
  return llvm::any_of(
      program.getOutputs().getAsValueRange<StringAttr>(), [&](StringRef name) {
        return name.consume_front("d_") && llvm::is_contained(inputs, name);
      });
}

llvm::Expected<InterpreterStatistics>
attn::interpret(attnrt::Call &call, const InterpreterOptions &options) {
  call.placeTemporaries(/*onHost=*/true);
  std::vector<attnrt::Strip> zeroed = call.listZeroed();
  Machine machine(call, options);
  llvm::Error error = withProgram(call, [&](ModuleOp module) {
    llvm::for_each(zeroed, std::mem_fn(&attnrt::Strip::clear));
    SmallVector<KernelOp> kernels = getKernels(module);
    // The forward pass has warned of the source's own accesses. Derived ones
    // may rightly lie outside, where a loop is widened to cover a gradient.
    ProgramOp program = getProgram(module);
    machine.warnings =
        program && isBackward(program) ? nullptr : options.warnings;
    machine.share =
        kernels.size() == 1 && !kernels[0].getZeroed() ? options.share : 1;
    return success(llvm::all_of(kernels, [&](KernelOp kernel) {
      return succeeded(machine.run(kernel));
    }));
  });
  if (error)
    return error;
  return machine.statistics;
}
