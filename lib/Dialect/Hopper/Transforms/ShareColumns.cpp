//===- ShareColumns.cpp - Computes rows once for the whole thread block ---===//
//
//   %l = load %lse[%cols] -> 1 x 64           %slot = columns %ring (%i) {
//   %x = %l * 2                         =>      yield load %lse[first + %i] * 2
//   broadcast %x                              }
//                                             broadcast (read_vector %slot[0])
//
// Every warp holds all the columns of a tile, a quarter in each lane. So a row
// costs each thread as much as it costs one helper warp to compute eight of
// them. In a loop, loaded columns go the same way, since the helper runs ahead
// and a consumer would wait for memory.
//
//===----------------------------------------------------------------------===//

#include "Elements.h"
#include "attn/Dialect/Hopper/Transforms/Passes.h"
#include "mlir/IR/Iterators.h"

namespace mlir::hopper {
#define GEN_PASS_DEF_SHARECOLUMNSPASS
#include "attn/Dialect/Hopper/Transforms/Passes.h.inc"
} // namespace mlir::hopper

using namespace mlir;
using namespace mlir::hopper;

using attn::getCols;
using attn::Values;

static bool runsDown(Value value) { return attn::getRows(value.getType()) > 1; }

/// How long a row or a column is. It is 0 for any other value.
static int64_t getLength(Value value) {
  int64_t count = attn::getRows(value.getType()) * getCols(value.getType());
  return attn::isMatrix(value.getType()) || count == 1 ? 0 : count;
}

/// A tile of 1 x 1 can travel in a vector of any length.
static bool isLoadedElement(Value value) {
  return value.getDefiningOp<attn::LoadOp>() && attn::isTile(value.getType()) &&
         attn::getRows(value.getType()) * getCols(value.getType()) == 1;
}

namespace {
/// Rings of vectors, which the copies of one block share.
using RingCache = DenseMap<std::pair<Location, Type>, RingOp>;

/// A vector that other kinds of tiles are made from, and its uses by those.
struct SharedRow {
  Value tile;
  SmallVector<OpOperand *> uses;
  /// What one element takes in the ring.
  int64_t words;
};
} // namespace

/// Whether a helper warp can compute an element of `value` before `start`.
static bool isComputable(Value value, Operation *start,
                         DenseMap<Value, bool> &known) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  if (!attn::isTile(value.getType()) &&
      (!op || op->getBlock() != start->getBlock()))
    return true;
  // All roles get these, but the first user of a row may come before them.
  if (isa_and_nonnull<attn::PlanOp, VoteOp>(op))
    return !start->isBeforeInBlock(op);
  bool hasRule =
      op &&
      (op->hasTrait<OpTrait::Elementwise>() || attn::getConstantNumber(value) ||
       isa<attn::IotaOp, attn::ExistsOp, attn::LoadOp, attn::GatherOp,
           attn::BroadcastOp, attn::RangeOp, attn::SizeOp>(op));
  bool result = hasRule && !attn::isMatrix(value.getType()) &&
                llvm::all_of(op->getOperands(), [&](Value operand) {
                  return isComputable(operand, start, known);
                });
  return known[value] = result;
}

static bool isExpensiveRow(Value row) {
  bool loads = false, computes = false;
  int64_t ops = 0;
  for (Value source : attn::getSources(row, std::not_fn(getLength))) {
    Operation *op = source.getDefiningOp();
    if (!getLength(source) || op->getBlock() != row.getParentBlock())
      continue;
    std::optional<double> divisor =
        isa<attn::DivOp, attn::ModOp>(op)
            ? attn::getConstantNumber(op->getOperand(1))
            : 1;
    ops += op->hasTrait<OpTrait::Elementwise>();
    loads |= isa<attn::LoadOp, attn::GatherOp>(op);
    computes |= isa<arith::DivFOp>(op) ||
                isa<math::MathDialect>(op->getDialect()) ||
                !(divisor > 0 && divisor < 0x1p53 &&
                  llvm::isPowerOf2_64(static_cast<uint64_t>(*divisor)));
  }
  if (runsDown(row))
    return loads && attn::isReal(row);
  // A warp makes the bits of a mask faster than it could read them.
  return loads ||
         ((computes || ops > 3) && !getElementTypeOrSelf(row).isInteger(1));
}

static SmallVector<SharedRow> findRows(Block &block, int64_t length) {
  // A rotated tile starts its loads while the tile before it ends.
  bool takesColumns = isa<scf::ForOp>(block.getParentOp()) ||
                      !attn::Schedule::of(block.getParentOp()).rotate ||
                      block.getOps<MmaOp>().empty();
  auto hasWidth = [&](Value value) {
    return isLoadedElement(value) ? takesColumns
                                  : getLength(value) == length &&
                                        (takesColumns || !runsDown(value));
  };
  auto firstUser = llvm::find_if(block, [&](Operation &op) {
    return llvm::any_of(op.getOperands(), hasWidth);
  });
  if (firstUser == block.end())
    return {};
  DenseMap<Value, bool> known;
  auto isShareable = [&](Operation *op) {
    if (op->getNumResults() != 1 || op->getBlock() != &block)
      return false;
    Type element = getElementTypeOrSelf(op->getResult(0));
    return (element.isInteger() || element.isF32()) &&
           isComputable(op->getResult(0), &*firstUser, known);
  };
  auto isNear = [&](Operation *user) {
    Operation *place = block.findAncestorOpInBlock(*user);
    return place == user || isQuietBranch(place);
  };
  SmallVector<SharedRow> rows;
  attn::IntegerRanges ranges;
  for (Operation &op : block) {
    if (op.use_empty() || llvm::none_of(op.getResults(), hasWidth) ||
        !isShareable(&op) || !llvm::all_of(op.getUsers(), isNear))
      continue;
    Value row = op.getResult(0);
    auto uses = llvm::filter_to_vector(
        llvm::make_pointer_range(row.getUses()), [&](OpOperand *use) {
          return isLoadedElement(row) || !isShareable(use->getOwner());
        });
    bool isLong =
        getElementTypeOrSelf(row).isInteger(64) && !ranges.fitsI32(row);
    if (!uses.empty() && (isLoadedElement(row) || isExpensiveRow(row)))
      rows.push_back({row, uses, isLong ? 2 : 1});
  }
  return rows;
}

static Values toWords(attn::ScalarBuilder &b, const SharedRow &row,
                      Value element) {
  if (row.words == 2)
    return {b.narrow(element), b.narrow(b.shr(element, 32))};
  Type type = element.getType();
  return {type.isF32() ? b.emit<arith::BitcastOp>(b.getI32Type(), element)
          : type.isInteger(64) ? b.narrow(element)
          : type.isInteger(1)  ? b.toWord(element)
                               : element};
}

static Value fromWords(attn::ScalarBuilder &b, const SharedRow &row, Value slot,
                       int64_t first) {
  Type type = row.tile.getType(), element = getElementTypeOrSelf(type),
       words = attn::withElement(type, b.getI32Type());
  Value word = ReadVectorOp::create(b, words, slot, first, nullptr);
  if (row.words == 2) {
    Value low = b.emit<arith::ExtUIOp>(type, word);
    Value high = b.emit<arith::ExtUIOp>(
        type, ReadVectorOp::create(b, words, slot, first + 1, nullptr));
    return b.ori(low, b.emit<arith::ShLIOp>(high, b.spread(b.i64(32), type)));
  }
  return element.isF32()         ? b.emit<arith::BitcastOp>(type, word)
         : element.isInteger(64) ? b.emit<arith::ExtSIOp>(type, word)
         : element.isInteger(1)  ? b.ne(word, b.spread(b.i32(0), words))
                                 : word;
}

static void shareRows(Block &block, ArrayRef<SharedRow> rows, int64_t length,
                      RingCache &rings) {
  auto getPlace = [&](Operation *op) {
    return block.findAncestorOpInBlock(*op);
  };
  SmallVector<Operation *> users;
  int64_t count = 0;
  for (const SharedRow &row : rows) {
    for (OpOperand *use : row.uses)
      users.push_back(getPlace(use->getOwner()));
    count += row.words;
  }
  auto [firstUser, lastUser] =
      std::ranges::minmax(users, &Operation::isBeforeInBlock);

  Location loc = rows[0].tile.getLoc();
  attn::ScalarBuilder b(block.front().getLoc(), firstUser);
  auto type = RankedTensorType::get({count, length}, b.getI32Type());
  RingOp &ring = rings[{loc, type}];
  bool holdsOthers = llvm::any_of(
      llvm::make_range(firstUser->getIterator(), lastUser->getIterator()),
      [](Operation &op) { return attn::containsOp<ColumnsOp>(&op); });
  if (!ring || holdsOthers) {
    ring = createRing(b, loc, "vectors", 2, type);
    ring.setVectors(true);
  }
  auto work = ColumnsOp::create(b, loc, ring);
  Value column = b.enter(work.getRegion(), b.getI64Type())[0];
  auto isPosition = [](Value tile) {
    return !!tile.getDefiningOp<attn::IotaOp>();
  };
  ElementBuilder builder{b, column, isPosition, &block};
  Values words;
  for (const SharedRow &row : rows) {
    builder.runsDown = runsDown(row.tile);
    words.append(toWords(b, row, builder.compute(row.tile)));
  }
  attn::YieldOp::create(b, words);

  int64_t first = 0;
  for (const SharedRow &row : rows) {
    b.setLoc(row.tile.getLoc());
    for (OpOperand *use : row.uses) {
      b.setInsertionPoint(use->getOwner());
      use->set(fromWords(b, row, work, first));
    }
    first += row.words;
  }
  auto reads = llvm::map_to_vector(work->getUsers(), getPlace);
  b.setInsertionPointAfter(
      std::ranges::max(reads, &Operation::isBeforeInBlock));
  ReleaseOp::create(b, loc, work);
}

namespace {
struct ShareColumns : hopper::impl::ShareColumnsPassBase<ShareColumns> {
  void runOnKernel(attn::KernelOp kernel) override {
    RingCache rings;
    SetVector<Block *> blocks(llvm::from_range, listBlocksWithDots(kernel));
    for (attn::ReduceOp reduce : attn::listOps<attn::ReduceOp>(kernel))
      if (isa<scf::ForOp>(reduce->getParentOp()) &&
          attn::isMatrix(reduce.getSource().getType()))
        blocks.insert(reduce->getBlock());
    for (ReduceDownOp reduce : attn::listOps<ReduceDownOp>(kernel))
      if (attn::isMatrix(reduce.getSource().getType()))
        blocks.insert(reduce->getBlock());
    for (Block *block : blocks) {
      llvm::SetVector<int64_t> widths;
      for (Operation &op : *block)
        if (op.getNumResults() == 1 && getLength(op.getResult(0)))
          widths.insert(getLength(op.getResult(0)));
      for (int64_t cols : widths)
        if (auto rows = findRows(*block, cols); !rows.empty())
          shareRows(*block, rows, cols, rings);
    }
    kernel.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
      if (!isa<RingOp>(op) && isOpTriviallyDead(op))
        op->erase();
    });
  }
};
} // namespace
