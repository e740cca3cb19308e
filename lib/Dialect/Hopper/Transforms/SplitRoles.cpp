//===- SplitRoles.cpp - One program for each group of warps ---------------===//
//
//                       planner            loader               consumers
//   %n = plan { f }     %n = f; send %n    %n = receive         %n = receive
//   for %j in %n {      for %j in %n {     for %j in %n {       for %j in %n {
//     %k = fetch %j       expect_fetch       produce %j           %k = consume
//     mma %q, %k                                                  mma %q, %k
//   }                   }                  }                    }
//
// A role keeps its own ops and whatever they depend on, down to single values
// that loops carry.
//
//===----------------------------------------------------------------------===//

#include "Elements.h"
#include "attn/Dialect/Attn/IR/ScalarBuilder.h"
#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SPLITROLESPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;
using attn::Values;

/// All roles but the consumers share the first warpgroup.
constexpr unsigned kHelperWarps = 4;

namespace {
/// One row of the table of roles.
struct Job {
  RoleKind kind;
  unsigned firstWarp, warps;
  /// The rings that it fills, that the gatherer reads, or that the planner
  /// follows.
  SmallVector<RingOp> rings;
};

class Role {
public:
  Role(attn::KernelOp kernel, const Job &job)
      : kernel(kernel), job(job),
        b(kernel.getLoc(), kernel.getBody()->getTerminator()) {}

  RoleOp build();

private:
  bool owns(Operation *op) const;
  void keep(Operation *op);
  void keep(Value value);
  Values getKept(ValueRange values, ValueRange receivers);
  void mapKept(ValueRange values, ValueRange copies);
  void emitBlock(Block &block);
  void emitControlFlow(Operation *op);
  void emitFetch(FetchOp fetch);
  void emitRowCopies(FetchOp fetch, RingOp landing);
  void emitColumns(ColumnsOp work);
  void emitPlan(attn::PlanOp plan);
  void emitHandOver(StageOp stage);

  attn::KernelOp kernel;
  const Job &job;
  attn::ScalarBuilder b;
  DenseSet<Operation *> keptOps;
  DenseSet<Value> keptValues;
  IRMapping mapping;
};
} // namespace

static bool isControlFlow(Operation *op) {
  return isa<scf::ForOp, scf::WhileOp, scf::IfOp>(op);
}

/// Whether `op` stays where it is, outside the roles.
static bool isShared(Operation *op) {
  return isa<RingOp, RoleOp, attn::AssertOp, attn::DefineOp, attn::PagedOp>(op);
}

static bool isForGatherer(Operation *op) {
  return isa_and_nonnull<StageOp>(op) &&
         llvm::any_of(op->getUsers(), isGathered);
}

static bool goesByRows(Operation *op) {
  auto fetch = dyn_cast<FetchOp>(op);
  return fetch && isCopiedByRows(fetch.getView(), fetch.getIndices());
}

bool Role::owns(Operation *op) const {
  if (isa<attn::PlanOp>(op))
    return true;
  if (isGathered(op) || isa<attn::QueueOp>(op))
    return job.kind ==
           (hasGatherer(kernel) ? RoleKind::Gatherer : RoleKind::Consumer);
  if (auto release = dyn_cast<ReleaseOp>(op))
    return job.kind == RoleKind::Gatherer
               ? llvm::is_contained(job.rings, getRingOf(release.getSlot()))
               : job.kind == RoleKind::Consumer &&
                     !isForGatherer(release.getSlot().getDefiningOp());
  if (isa<FetchOp, ColumnsOp, StageOp>(op))
    return job.kind == RoleKind::Consumer ||
           llvm::is_contained(job.rings, op->getOperand(0).getDefiningOp());
  if (isa<attn::RetireOp>(op))
    return job.kind == RoleKind::Planner;
  return job.kind == RoleKind::Consumer &&
         (isa<attn::StoreOp, attn::ScatterOp, attn::JoinOp>(op) ||
          isa<HopperDialect>(op->getDialect()));
}

void Role::keep(Operation *op) {
  if (op == kernel || isShared(op) || !keptOps.insert(op).second)
    return;
  keep(op->getParentOp());
  llvm::SetVector<Value> inputs;
  if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    inputs.insert(loop.getConditionOp().getCondition());
  } else if (isControlFlow(op)) {
    inputs.insert_range(op->getOperands().take_front(3));
  } else if ((!isa<FetchOp, ColumnsOp>(op) || job.kind == RoleKind::Loader ||
              job.kind == RoleKind::ColumnProducer) &&
             (!isa<attn::PlanOp>(op) || job.kind == RoleKind::Planner) &&
             (!isa<StageOp, VoteOp>(op) || job.kind == RoleKind::Consumer)) {
    inputs.insert_range(op->getOperands());
    getUsedValuesDefinedAbove(op->getRegions(), inputs);
  }
  // A loader computes its indices lane by lane, from what is not a tile.
  auto isScalar = [](Value value) { return !attn::isTile(value.getType()); };
  if (isa<FetchOp>(op)) {
    inputs = attn::getSources(inputs.getArrayRef(), isScalar);
    inputs.remove_if(std::not_fn(isScalar));
  }
  for (Value input : inputs)
    keep(input);
}

void Role::keep(Value value) {
  if (!keptValues.insert(value).second)
    return;
  Operation *op = value.getDefiningOp() ? value.getDefiningOp()
                                        : value.getParentBlock()->getParentOp();
  keep(op);
  // The values that one operand flows into stay or go together.
  auto index = isa<OpResult>(value) ? cast<OpResult>(value).getResultNumber()
                                    : cast<BlockArgument>(value).getArgNumber();
  if (auto loop = dyn_cast<scf::ForOp>(op);
      loop && value != loop.getInductionVar())
    keep(isa<OpResult>(value) ? Value(loop.getRegionIterArg(index))
                              : loop.getResult(index - 1));
  if (auto loop = dyn_cast<scf::WhileOp>(op);
      loop && value.getParentBlock() != loop.getBeforeBody())
    keep(isa<OpResult>(value) ? Value(loop.getAfterArguments()[index])
                              : loop.getResult(index));
  for (Value incoming : attn::getIncomingValues(value))
    keep(incoming);
}

/// The copies of those `values` whose receiver is kept.
Values Role::getKept(ValueRange values, ValueRange receivers) {
  Values kept;
  for (auto [value, receiver] : llvm::zip(values, receivers))
    if (keptValues.contains(receiver))
      kept.push_back(mapping.lookupOrDefault(value));
  return kept;
}

void Role::mapKept(ValueRange values, ValueRange copies) {
  mapping.map(
      llvm::filter_to_vector(
          values, [&](Value value) { return keptValues.contains(value); }),
      copies);
}

void Role::emitControlFlow(Operation *op) {
  auto follow = [&](Block &block, ValueRange receivers) {
    emitBlock(block);
    Operation *end = block.getTerminator();
    return getKept(end->getOperands().take_back(receivers.size()), receivers);
  };
  auto get = [&](Value value) { return mapping.lookupOrDefault(value); };
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    auto copy = scf::ForOp::create(
        b, get(loop.getLowerBound()), get(loop.getUpperBound()),
        get(loop.getStep()), getKept(loop.getInitArgs(), loop.getResults()),
        [](OpBuilder &, Location, Value, ValueRange) {});
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(copy.getBody());
    mapping.map(loop.getInductionVar(), copy.getInductionVar());
    mapKept(loop.getRegionIterArgs(), copy.getRegionIterArgs());
    scf::YieldOp::create(b, follow(*loop.getBody(), loop.getResults()));
    mapKept(loop.getResults(), copy.getResults());
  } else if (auto loop = dyn_cast<scf::WhileOp>(op)) {
    auto before = [&](ValueRange copies) {
      mapKept(loop.getBeforeArguments(), copies);
      Values passed = follow(*loop.getBeforeBody(), loop.getResults());
      return attn::join(get(loop.getConditionOp().getCondition()), passed);
    };
    auto after = [&](ValueRange copies) {
      mapKept(loop.getAfterArguments(), copies);
      return follow(*loop.getAfterBody(), loop.getBeforeArguments());
    };
    mapKept(loop.getResults(),
            b.loop(getKept(loop.getInits(), loop.getBeforeArguments()), before,
                   after));
  } else {
    Values like = getKept(op->getResults(), op->getResults());
    auto copy = scf::IfOp::create(b, ValueRange(like).getTypes(),
                                  get(op->getOperand(0)), false, false);
    OpBuilder::InsertionGuard guard(b);
    for (auto [region, regionCopy] :
         llvm::zip(op->getRegions(), copy->getRegions()))
      if (!region.empty()) {
        b.createBlock(&regionCopy);
        scf::YieldOp::create(b, follow(region.front(), op->getResults()));
      }
    mapKept(op->getResults(), copy.getResults());
  }
}

void Role::emitRowCopies(FetchOp fetch, RingOp landing) {
  auto copy = CopyRowsOp::create(b, landing, fetch.getView());
  OpBuilder::InsertionGuard guard(b);
  Value row = b.createBlock(&copy.getRegion(), {}, b.getI64Type(), b.getLoc())
                  ->getArgument(0);
  attn::IntegerRanges ranges;
  auto keepsRange = [](Value) { return false; };
  ElementBuilder builder{b, ranges, row, keepsRange, nullptr, true, mapping};
  Values indices;
  for (Value index : fetch.getIndices().drop_back()) {
    indices.push_back(builder.compute(index));
    if (auto range = indices.back().getDefiningOp<attn::RangeOp>()) {
      Value position = b.add(range.getFirst(), row);
      indices.back() = b.select(builder.exists(range, position), position, -1);
    }
  }
  indices.push_back(mapping.lookupOrDefault(fetch.getIndices().back())
                        .getDefiningOp<attn::RangeOp>()
                        .getFirst());
  b.setLoc(fetch.getLoc());
  attn::YieldOp::create(b, indices);
}

void Role::emitFetch(FetchOp fetch) {
  RingOp landing = fetch.getRing().getDefiningOp<RingOp>().getLanding();
  if (job.kind == RoleKind::Consumer || job.kind == RoleKind::Gatherer) {
    mapping.map(fetch.getSlot(),
                ConsumeOp::create(b, fetch.getRing()).getSlot());
  } else if (job.kind == RoleKind::Copier) {
    RelayOp::create(b, fetch.getRing());
  } else if (job.kind == RoleKind::Loader && goesByRows(fetch)) {
    emitRowCopies(fetch, landing);
  } else if (job.kind == RoleKind::Loader) {
    auto indices = llvm::map_to_vector(fetch.getIndices(), [&](Value index) {
      return mapping.lookupOrDefault(index);
    });
    ProduceOp::create(b, landing, fetch.getView(), indices,
                      fetch.getClipAttr());
  } else {
    // A plan that reads a mask's data takes several blocks' time.
    ExpectFetchOp::create(b, landing,
                          attn::containsOp<attn::BoundsOp>(kernel) ? 16 : 1);
  }
}

void Role::emitColumns(ColumnsOp work) {
  if (job.kind == RoleKind::Consumer)
    return mapping.map(work.getSlot(),
                       ConsumeOp::create(b, work.getRing()).getSlot());
  work.getRegion().cloneInto(
      &ProduceColumnsOp::create(b, work.getRing()).getRegion(), mapping);
}

void Role::emitPlan(attn::PlanOp plan) {
  if (job.kind != RoleKind::Planner)
    return mapping.map(
        plan.getResults(),
        ReceiveOp::create(b, plan.getResultTypes()).getResults());
  for (Operation &op : plan.getBody()->without_terminator())
    b.clone(op, mapping);
  auto results =
      llvm::map_to_vector(plan.getBody()->back().getOperands(),
                          [&](Value v) { return mapping.lookupOrDefault(v); });
  SendOp::create(b, results);
  mapping.map(plan.getResults(), results);
}

void Role::emitHandOver(StageOp stage) {
  if (job.kind == RoleKind::Consumer)
    PublishOp::create(b, stage.getRing(), mapping.lookup(stage.getTile()));
  else
    mapping.map(stage.getSlot(),
                ConsumeOp::create(b, stage.getRing()).getSlot());
}

void Role::emitBlock(Block &block) {
  for (Operation &op : block) {
    if (!keptOps.contains(&op))
      continue;
    b.setLoc(op.getLoc());
    if (isControlFlow(&op))
      emitControlFlow(&op);
    else if (auto fetch = dyn_cast<FetchOp>(op))
      emitFetch(fetch);
    else if (auto work = dyn_cast<ColumnsOp>(op))
      emitColumns(work);
    else if (auto plan = dyn_cast<attn::PlanOp>(op))
      emitPlan(plan);
    else if (auto vote = dyn_cast<VoteOp>(op);
             vote && job.kind != RoleKind::Consumer)
      mapping.map(vote.getResult(),
                  ReadVoteOp::create(b, vote.getRing()).getResult());
    else if (isForGatherer(&op))
      emitHandOver(cast<StageOp>(op));
    else
      b.clone(op, mapping);
  }
}

RoleOp Role::build() {
  kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (owns(op))
      keep(op);
    return isa<RoleOp, attn::PlanOp, ColumnsOp>(op) ? WalkResult::skip()
                                                    : WalkResult::advance();
  });
  auto role = RoleOp::create(b, job.kind, job.firstWarp, job.warps);
  b.createBlock(&role.getRegion());
  emitBlock(*kernel.getBody());
  attn::YieldOp::create(b);
  return role;
}

/// Each warp writes its part at once, but waits for the others' only when it
/// needs them.
static void splitStage(StageOp stage) {
  OpBuilder b(stage);
  PublishOp::create(b, stage.getLoc(), stage.getRing(), stage.getTile());
  Operation *due = stage->getNextNode();
  auto needsSlot = [&](Operation *op) {
    attn::ValueSet inputs = attn::getInputs(op);
    return op->hasTrait<OpTrait::IsTerminator>() || inputs.contains(stage) ||
           inputs.contains(stage.getRing());
  };
  while (!needsSlot(due))
    due = due->getNextNode();
  b.setInsertionPoint(due);
  stage.replaceAllUsesWith(
      ConsumeOp::create(b, stage.getLoc(), stage.getRing()).getSlot());
  stage.erase();
}

/// The gatherer has registers for one consumer's share of a product at a time.
static void repeatForSecondShare(StoreOp store) {
  Operation *await = store.getTile().getDefiningOp(),
            *dot = await->getOperand(0).getDefiningOp();
  auto releases =
      llvm::filter_to_vector(llvm::make_pointer_range(llvm::make_range(
                                 dot->getIterator(), store->getIterator())),
                             llvm::IsaPred<ReleaseOp>);
  OpBuilder b(store->getNextNode());
  IRMapping mapping;
  Operation *last = nullptr;
  for (Operation *op : {dot, await, store.getOperation()}) {
    last = b.clone(*op, mapping);
    last->setAttr(kSecondShareAttribute, b.getUnitAttr());
  }
  for (Operation *release : releases)
    release->moveBefore(last);
}

/// While one warpgroup starts its dots, the others do their elementwise work. A
/// turn ends before anything that another consumer may be waiting for.
static void takeTurns(Block *block) {
  Operation *last = nullptr;
  for (Operation &op : llvm::make_early_inc_range(*block)) {
    if (isa<MmaOp>(op)) {

      if (OpBuilder b(&op); !last)
        TakeTurnOp::create(b, op.getLoc());
      last = &op;
    } else if (last &&
               (isExchange(&op) || isa<AwaitOp, ReleaseOp, ReceiveOp, PublishOp,
                                       DrainOp, VoteOp, attn::QueueOp>(op))) {
      OpBuilder b(last->getNextNode());
      PassTurnOp::create(b, std::exchange(last, nullptr)->getLoc());
    }
  }
}

/// The table of roles. Each ring has its own loader where warps allow, so that
/// a full one holds up no other.
static SmallVector<Job> listJobs(attn::KernelOp kernel) {
  llvm::SetVector<RingOp> fetched, written;
  SmallVector<RingOp> followed;
  kernel.walk([&](Operation *op) {
    if (!isa<FetchOp, ColumnsOp>(op))
      return;
    auto ring = op->getOperand(0).getDefiningOp<RingOp>();
    (isa<FetchOp>(op) ? fetched : written).insert(ring);
    if (isa<FetchOp>(op) && followed.empty() &&
        op->getParentOfType<scf::ForOp>())
      followed.push_back(ring);
  });

  SmallVector<Job> jobs{{RoleKind::Planner, 0, 1, followed}}, others;
  unsigned end = kHelperWarps;
  auto relayed = llvm::filter_to_vector(
      fetched, [](RingOp ring) { return !!ring.getSource(); });
  if (!relayed.empty())
    others.push_back(
        {RoleKind::Copier, end -= kCopierWarps, kCopierWarps, relayed});
  // Copying rows is a warp's own work, so it gets two if it can.
  auto byRows = llvm::filter_to_vector(fetched, [](RingOp ring) {
    return llvm::all_of(ring->getUsers(), goesByRows);
  });
  if (!byRows.empty() && relayed.empty()) {
    others.push_back({RoleKind::Loader, end -= 2, 2, byRows});
    fetched.set_subtract(byRows);
  }
  if (!written.empty() && end > 2)
    others.push_back(
        {RoleKind::ColumnProducer, --end, 1, llvm::to_vector(written)});
  else
    fetched.insert_range(written);

  for (auto [i, ring] : llvm::enumerate(fetched)) {
    unsigned warp = 1 + i % (end - 1);
    if (warp == jobs.size())
      jobs.push_back({RoleKind::Loader, warp, 1});
    jobs[warp].rings.push_back(ring);
  }
  jobs.append(others);
  unsigned warps = 4U * attn::Schedule::of(kernel).consumers;
  llvm::SetVector<RingOp> read;
  kernel.walk([&](MmaOp dot) {
    if (dot.getGathered())
      read.insert_range(
          std::array{getRingOf(dot.getLhs()), getRingOf(dot.getRhs())});
  });
  if (!read.empty())
    jobs.push_back(
        {RoleKind::Gatherer, kHelperWarps + warps, 4, llvm::to_vector(read)});
  jobs.push_back({RoleKind::Consumer, kHelperWarps, warps});
  return jobs;
}

/// Roles can follow only `scf` loops and branches, once.
static LogicalResult verifySplittable(attn::KernelOp kernel) {
  WalkResult result = kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isa<attn::PlanOp, ColumnsOp>(op))
      return WalkResult::skip();
    if (op != kernel && op->getNumRegions() > 0 && !isControlFlow(op))
      return WalkResult(op->emitOpError("cannot be split into roles; this pass "
                                        "follows convert-attn-to-hopper"));
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

namespace {
struct SplitRoles : hopper::impl::SplitRolesPassBase<SplitRoles> {
  void runOnKernel(attn::KernelOp kernel) override {
    if (failed(verifySplittable(kernel)))
      return signalPassFailure();
    kernel.walk([](attn::PrintOp print) {
      emitWarning(
          print.getLoc(),
          "print runs only in the interpreter; the GPU code leaves it out");
    });

    RoleOp consumers;
    for (const Job &job : listJobs(kernel))
      consumers = Role(kernel, job).build();
    consumers.walk(splitStage);
    SmallVector<StoreOp> gathered;
    for (RoleOp role : kernel.getOps<RoleOp>())
      if (role.getKind() == RoleKind::Gatherer)
        role.walk([&](StoreOp store) { gathered.push_back(store); });
    llvm::for_each(gathered, repeatForSecondShare);
    attn::Schedule schedule = attn::Schedule::of(kernel);
    if (schedule.pingPong && schedule.consumers > 1)
      consumers.walk(takeTurns);

    for (Operation &op :
         llvm::make_early_inc_range(llvm::reverse(*kernel.getBody())))
      if (!isShared(&op) && !isa<attn::YieldOp>(op) && op.use_empty())
        op.erase();
  }
};
} // namespace
