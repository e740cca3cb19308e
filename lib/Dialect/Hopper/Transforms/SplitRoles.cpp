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
#include "Share.h"
#include "TrimRoles.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"

#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SPLITROLESPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;
using attn::Values;

/// The roles that hold no tiles share the first warpgroup.
constexpr unsigned kHelperWarps = 4;

namespace {
/// One row of the table of roles.
struct Job {
  RoleKind kind;
  unsigned firstWarp, warps;
  /// The rings that it fills, or that the planner follows.
  SmallVector<RingOp> rings;
  /// Whether it tells later tiles how far a queue has come.
  bool signals = false;
};
} // namespace

/// Whether `op` stays where it is, outside the roles.
static bool isShared(Operation *op) {
  return isa<RingOp, RoleOp, attn::AssertOp, attn::DefineOp, attn::PagedOp>(op);
}

static bool goesByRows(Operation *op) {
  auto fetch = dyn_cast<FetchOp>(op);
  return fetch && isCopiedByRows(fetch.getView(), fetch.getIndices());
}

/// Only a role that holds tiles has a `share`.
static bool owns(const Job &job, const std::optional<Share> &share,
                 Operation *op) {
  if (isa<attn::PlanOp>(op))
    return true;
  if (isa<attn::RetireOp>(op))
    return job.kind == RoleKind::Planner;
  auto ring = fillsSlot(op)        ? op->getOperand(0).getDefiningOp<RingOp>()
              : isa<ReleaseOp>(op) ? getRingOf(op->getOperand(0))
                                   : nullptr;
  if (!share)
    return fillsSlot(op) ? llvm::is_contained(job.rings, ring)
                         : job.signals && isa<attn::QueueOp>(op);
  if (job.kind == RoleKind::Follower && isa<MmaOp, AwaitOp>(op))
    return !isHeldWhole(op->getResult(0).getType());
  if (ring)
    return share->reads(ring) || (isa<StageOp>(op) && share->runs(op));
  return (attn::isWrite(op) || isa<attn::JoinOp, attn::QueueOp>(op) ||
          isa<HopperDialect>(op->getDialect())) &&
         share->runs(op);
}

static Operation *emitRowCopies(attn::ScalarBuilder &b, FetchOp fetch,
                                RingOp landing) {
  auto copy = CopyRowsOp::create(
      b, landing, fetch.getView(),
      !hasScatteredRows(fetch.getView(), fetch.getIndices()));
  Value row = b.enter(copy.getRegion(), b.getI64Type())[0];
  auto keepsRange = [](Value) { return false; };
  ElementBuilder builder{b, row, keepsRange, nullptr, true};
  Values indices;
  for (Value index : fetch.getIndices().drop_back()) {
    indices.push_back(builder.compute(index));
    if (auto range = indices.back().getDefiningOp<attn::RangeOp>()) {
      Value position = b.add(range.getFirst(), row);
      indices.back() = b.select(builder.exists(range, position), position, -1);
    }
  }
  indices.push_back(
      fetch.getIndices().back().getDefiningOp<attn::RangeOp>().getFirst());
  b.setLoc(fetch.getLoc());
  attn::YieldOp::create(b, indices);
  return copy;
}

/// A helper's part of a fetch.
static Operation *emitFetch(attn::ScalarBuilder &b, RoleKind kind,
                            FetchOp fetch) {
  RingOp landing = fetch.getRing().getDefiningOp<RingOp>().getLanding();
  if (kind == RoleKind::Copier)
    return RelayOp::create(b, fetch.getRing());
  // A plan that reads a mask's data takes several blocks' time.
  if (kind == RoleKind::Planner)
    return ExpectFetchOp::create(
        b, landing,
        attn::containsOp<attn::BoundsOp>(landing->getParentOp()) ? 16 : 1);
  if (goesByRows(fetch))
    return emitRowCopies(b, fetch, landing);
  return ProduceOp::create(b, landing, fetch.getView(), fetch.getIndices(),
                           fetch.getClipAttr());
}

static Operation *replaceWith(Operation *op, Operation *with) {
  op->replaceAllUsesWith(with);
  return with;
}

/// A role's part of an op that it owns. That may be the op itself.
static SmallVector<Operation *, 2>
specialize(RoleKind kind, const std::optional<Share> &share, Operation *op) {
  attn::ScalarBuilder b(op->getLoc(), op);
  if (auto plan = dyn_cast<attn::PlanOp>(op)) {
    if (kind != RoleKind::Planner)
      return {replaceWith(plan, ReceiveOp::create(b, plan.getResultTypes()))};
    Values results = attn::cloneBody(b, *plan.getBody(), {});
    plan.replaceAllUsesWith(results);
    return {SendOp::create(b, results)};
  }
  if (auto handOver = dyn_cast<HandOverOp>(op);
      handOver && kind == RoleKind::Follower)
    return {replaceWith(
        op, TakeOverOp::create(b, op->getResultTypes(), handOver.getRing()))};
  if (!fillsSlot(op))
    return {op};
  auto ring = op->getOperand(0).getDefiningOp<RingOp>();
  if (share) {
    SmallVector<Operation *, 2> parts;
    if (auto stage = dyn_cast<StageOp>(op); stage && share->runs(op))
      parts.push_back(PublishOp::create(b, ring, stage.getTile()));
    if (share->reads(ring))
      parts.push_back(replaceWith(op, ConsumeOp::create(b, ring)));
    return parts;
  }
  if (auto fetch = dyn_cast<FetchOp>(op))
    return {emitFetch(b, kind, fetch)};
  auto work = ProduceColumnsOp::create(b, ring);
  IRMapping mapping;
  op->getRegion(0).cloneInto(&work.getRegion(), mapping);
  return {work};
}

static RoleOp buildRole(attn::KernelOp kernel, const Job &job) {
  attn::ScalarBuilder b(kernel.getLoc(), kernel.getBody()->getTerminator());
  auto role = RoleOp::create(b, job.kind, job.firstWarp, job.warps);
  b.enter(role.getRegion());
  IRMapping mapping;
  for (Operation &op : *kernel.getBody())
    if (!isShared(&op))
      b.clone(op, mapping);

  std::optional<Share> share;
  if (role.holdsTiles())
    share.emplace(role, job.kind == RoleKind::Partner);
  auto owned = llvm::filter_to_vector(attn::listOps(role), [&](Operation *op) {
    return op != role && owns(job, share, op);
  });
  DenseSet<Operation *> roots;
  for (Operation *op : owned)
    roots.insert_range(specialize(job.kind, share, op));
  for (VoteOp vote : attn::listOps<VoteOp>(role))
    if (b.setInsertionPoint(vote); !share || job.kind == RoleKind::Partner)
      replaceWith(vote, ReadVoteOp::create(b, vote.getLoc(), vote.getRing()));
  attn::keepOnly(role, [&](Operation *op) { return roots.contains(op); });
  return role;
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
  bool queues = attn::containsOp<attn::QueueOp>(kernel);
  if (queues && end > 2) {
    others.push_back({RoleKind::Signaller, --end, 1, {}, /*signals=*/true});
    queues = false;
  }

  for (auto [i, ring] : llvm::enumerate(fetched)) {
    unsigned warp = 1 + i % (end - 1);
    if (warp == jobs.size())
      jobs.push_back({RoleKind::Loader, warp, 1});
    jobs[warp].rings.push_back(ring);
  }
  // Without a warp to spare, the last of these signals too.
  jobs.back().signals = queues;
  jobs.append(others);
  unsigned warps = 4U * attn::Schedule::of(kernel).consumers;
  if (hasPartner(kernel))
    jobs.push_back({RoleKind::Partner, kHelperWarps + warps, 4});
  if (attn::containsOp<HandOverOp>(kernel))
    jobs.push_back({RoleKind::Follower, kHelperWarps + (warps -= 4), 4});
  jobs.push_back({RoleKind::Consumer, kHelperWarps, warps});
  return jobs;
}

/// Roles can follow only `scf` loops and branches, once.
static LogicalResult verifySplittable(attn::KernelOp kernel) {
  WalkResult result = kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isa<attn::PlanOp, ColumnsOp>(op))
      return WalkResult::skip();
    if (op != kernel && op->getNumRegions() > 0 &&
        !isa<scf::ForOp, scf::WhileOp, scf::IfOp>(op))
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
      consumers = buildRole(kernel, job);
    for (RoleOp role : kernel.getOps<RoleOp>())
      if (role.holdsTiles())
        trimRole(role);
    attn::Schedule schedule = attn::Schedule::of(kernel);
    if (schedule.pingPong && consumers.getWarps() > 4)
      consumers.walk(takeTurns);

    for (Operation &op :
         llvm::make_early_inc_range(llvm::reverse(*kernel.getBody())))
      if (!isShared(&op) && !isa<attn::YieldOp>(op) && op.use_empty())
        op.erase();
  }
};
} // namespace
