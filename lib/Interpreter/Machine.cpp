//===- Machine.cpp - Interprets control flow ------------------------------===//

#include "Machine.h"

#include "attn/Dialect/Attn/Analysis/Describe.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Formats/StoredIr.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/Format.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

constexpr char kDamaged[] =
    "the launch description is damaged: it does not match its program";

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
    if (!isa<SkipOp>(op))
      runOp(&op);
    else if (getInteger(op.getOperand(0)))
      return Tiles(arguments.drop_front());
  return getAll(region.front().getTerminator()->getOperands());
}

void Machine::runParallel(ParallelOp op) {
  int64_t total = 1;
  for (Value count : op.getCounts())
    total = std::min<int64_t>(total * std::max<int64_t>(getInteger(count), 0),
                              INT32_MAX);
  bool isInnermost = op.getOps<ParallelOp>().empty();
  auto wanted = static_cast<int64_t>(
      std::ceil(static_cast<double>(total) * options.share));
  int64_t chosen =
      isInnermost ? std::min(total, std::max<int64_t>(wanted, 2)) : total;
  if (isInnermost) {
    statistics.iterations += total;
    statistics.iterationsRun += chosen;
  }
  double start = isa<KernelOp>(op->getParentOp()) ? options.start : 0;
  auto first = static_cast<int64_t>(start * static_cast<double>(total));
  for (int64_t i = 0; i < chosen; ++i) {
    int64_t number =
        chosen == total ? (first + i) % total : i * (total - 1) / (chosen - 1);
    Tiles indices(op.getNumOperands());
    for (size_t axis = indices.size(); axis-- > 0;
         number /= getInteger(op.getCounts()[axis]))
      indices[axis] = makeInteger(number % getInteger(op.getCounts()[axis]));
    ++iteration;
    runRegion(op.getRegion(), indices);
  }
}

Tiles Machine::evaluate(scf::ForOp op) {
  Tiles carried = getAll(op.getInitArgs());
  int64_t step = std::max<int64_t>(getInteger(op.getStep()), 1);
  for (int64_t i = getInteger(op.getLowerBound());
       i < getInteger(op.getUpperBound()); i += step) {
    carried.insert(carried.begin(), makeInteger(i));
    carried = runRegion(op.getRegion(), carried);
  }
  return carried;
}

Tiles Machine::evaluate(scf::WhileOp op) {
  Tiles tested = runRegion(op.getBefore(), getAll(op.getInits()));
  while (tested[0]->integers[0]) {
    Tiles carried = runRegion(op.getAfter(), ArrayRef(tested).drop_front());
    tested = runRegion(op.getBefore(), carried);
  }
  return Tiles(llvm::drop_begin(tested));
}

Tiles Machine::evaluate(SweepOp op) {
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
  return carried;
}

Tiles Machine::evaluate(FindRunOp op) {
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
  return {skipWhile(isEmpty),
          skipWhile([](bool visible, bool full) { return visible && !full; }),
          skipWhile([](bool, bool full) { return full; }), skipWhile(isEmpty)};
}

Tiles Machine::evaluate(FindOwnerOp op) {
  int64_t owner = getInteger(op.getFrom()),
          before = getInteger(op.getSkipped());
  for (; owner < getInteger(op.getCount()); ++owner) {
    int64_t size = runRegion(op.getSize(), makeInteger(owner))[0]->integers[0];
    if (before + size > (getInteger(op.getItem()) & UINT32_MAX))
      break;
    before += size;
  }
  return {makeInteger(owner), makeInteger(before)};
}

/// Here the parts of a loop come in order.
Tiles Machine::evaluate(JoinOp op) {
  Tiles &merged = parts[getInteger(op.getRecord())];
  if (merged.empty())
    merged = getAll(op.getValues());
  else
    mergeParts(op, merged, getAll(op.getValues()));
  bool isLast = getInteger(op.getPart()) + 1 == getInteger(op.getParts());
  Tiles results{makeInteger(isLast)};
  results.append(merged);
  if (isLast)
    parts.erase(getInteger(op.getRecord()));
  return results;
}

Tiles Machine::evaluate(hopper::ColumnsOp op) {
  auto words = std::make_shared<Tile>(op.getType());
  for (int64_t col = 0; col < words->cols; ++col) {
    Tiles column = runRegion(op.getRegion(), makeInteger(col));
    for (int64_t row = 0; row < words->rows; ++row)
      words->integers[words->locate(row, col)] = column[row]->integers[0];
  }
  return {words};
}

Tiles Machine::evaluate(SizeOp op) {
  const auto &sizes = call.description.sizes;
  auto found = std::ranges::find(sizes, op.getSizeName(),
                                 &attnrt::Description::Size::name);
  if (found == sizes.end())
    attnrt::fail(kDamaged);
  return {makeInteger(call.getSize(found - sizes.begin()))};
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

Tiles Machine::evaluate(Operation *op) {
  if (isa<PlanOp>(op))
    return runRegion(op->getRegion(0), {});
  if (isa<scf::IfOp>(op))
    return runRegion(op->getRegion(getInteger(op->getOperand(0)) ? 0 : 1), {});
  if (auto select = dyn_cast<arith::SelectOp>(op);
      select && !isTile(select.getCondition().getType()))
    return getAll(op->getOperand(getInteger(select.getCondition()) ? 1 : 2));
  if (isa<SplitOp, SummaryOp>(op))
    return getAll(op->getOperand(0));
  if (isa<hopper::AwaitOp, hopper::StageOp, hopper::MergeSharesOp>(op))
    return getAll(op->getOperands().back());
  if (auto handOver = dyn_cast<hopper::HandOverOp>(op))
    return getAll(handOver.getValues());
  if (isa<RunOp>(op))
    return {makeInteger(runsBefore)};
  if (isa<ClaimOp>(op))
    return {makeInteger(claims++)};
  // Any number would do. This one splits the loops of small tests.
  if (isa<WorkersOp>(op))
    return {makeInteger(7)};
  if (auto repeats = dyn_cast<RepeatsOp>(op))
    return {makeInteger(
        getTensor(repeats.getView()).strides[repeats.getAxis()] == 0)};
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return values.lookup(operand).get();
  });
  return applyTileOp(op, operands);
}

void Machine::runOp(Operation *op) {
  auto setResults = [&](auto op) { set(op->getResults(), evaluate(op)); };
  TypeSwitch<Operation *>(op)
      .Case<AssertOp, DefineOp, RetireOp, PagedOp, QueueOp, hopper::RingOp,
            hopper::ReleaseOp, hopper::DrainOp>([](auto) {})
      .Case([&](ParallelOp op) { runParallel(op); })
      .Case([&](PrintOp op) { print(op); })
      .Case([&](ScatterOp op) { scatter(op); })
      .Case([&](StoreOp op) {
        store(op, op.getValue(), op.getView(), op.getIndices(), op.getAdds());
      })
      .Case([&](hopper::StoreOp op) {
        store(op, op.getTile(), op.getView(), op.getIndices(), op.getAdds());
      })
      .Case<scf::ForOp, scf::WhileOp, SweepOp, FindRunOp, FindOwnerOp, JoinOp,
            hopper::ColumnsOp, SizeOp, LoadOp, hopper::FetchOp, GatherOp,
            RecallOp, BoundsOp>(setResults)
      .Default(setResults);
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

SmallVector<std::pair<KernelOp, int>>
interpreter::listRuns(attnrt::Call &call, ArrayRef<KernelOp> kernels) {
  auto counts = llvm::map_to_vector(kernels, [&](KernelOp kernel) {
    return kernel.getRuns() ? call.description.findSize(*kernel.getRuns()) : -1;
  });
  return llvm::map_to_vector(call.listRuns(counts), [&](auto run) {
    return std::pair(kernels[run.first], run.second);
  });
}

void Machine::run(KernelOp kernel, int run) {
  runsBefore = run;
  claims = 0;
  writers.clear();
  for (BlockArgument argument : kernel.getBody()->getArguments())
    if (failed(bind(kernel, argument)))
      attnrt::fail(kDamaged);
  runRegion(kernel.getRegion(), {});
}

void interpreter::withProgram(attnrt::Call &call,
                              function_ref<LogicalResult(ModuleOp)> body,
                              bool summarizesMasks) {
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
  auto summing = PassManager::on<ModuleOp>(&context);
  summing.addPass(createSummarizeMasksPass());
  bool isReady =
      module && !getKernels(*module).empty() &&
      (!summarizesMasks || !llvm::all_of(getKernels(*module), isOpen) ||
       succeeded(summing.run(*module))) &&
      llvm::all_of(getKernels(*module), [&](KernelOp kernel) {
        return !isOpen(kernel) || succeeded(sizing.run(kernel));
      });
  if (!isReady || failed(body(*module)))
    attnrt::fail(problem);
}

/// Whether the program gives the gradient of one of its inputs.
static bool isBackward(ProgramOp program) {
  auto inputs = program.getInputs().getAsValueRange<StringAttr>();
  return llvm::any_of(
      program.getOutputs().getAsValueRange<StringAttr>(), [&](StringRef name) {
        return name.consume_front("d_") && llvm::is_contained(inputs, name);
      });
}

void interpreter::prepareMemory(attnrt::Call &call,
                                ArrayRef<KernelOp> kernels) {
  call.placeTemporaries(/*onHost=*/true);
  // On a GPU, a first kernel may clear these, and not the runtime.
  std::vector<std::string> zeroed;
  for (KernelOp kernel : kernels)
    for (Value argument : kernel.getBody()->getArguments())
      if (kernel.isZeroed(argument))
        zeroed.emplace_back(kernel.getArgumentName(argument));
  llvm::for_each(call.listZeroed(zeroed), std::mem_fn(&attnrt::Strip::clear));
}

void Machine::runProgram() {
  withProgram(call, [&](ModuleOp module) {
    SmallVector<KernelOp> kernels = getKernels(module);
    prepareMemory(call, kernels);
    // The forward pass has warned of the source's own accesses. Derived ones
    // may rightly lie outside, where a loop is widened to cover a gradient.
    ProgramOp program = getProgram(module);
    if (program && isBackward(program))
      options.warnings = nullptr;
    if (kernels.size() > 1 || kernels[0].getZeroed())
      options.share = 1;
    for (auto [kernel, number] : listRuns(call, kernels))
      run(kernel, number);
    return success();
  });
}

InterpreterStatistics attn::interpret(attnrt::Call &call,
                                      const InterpreterOptions &options) {
  Machine machine(call, options);
  machine.runProgram();
  return machine.statistics;
}
