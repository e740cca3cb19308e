//===- ShareColumns.cpp - Computes rows once for the whole thread block ---===//
//
//   %l = load %lse[%cols] -> 1 x 64           %slot = columns %ring (%i) {
//   %x = %l * 2                         =>      yield load %lse[first + %i] * 2
//   broadcast %x                              }
//                                             broadcast (read_vector %slot[0])
//
// Every warp holds all the columns of a tile, a quarter in each lane. So a row
// costs each thread as much as it costs one helper warp to compute eight of
// them.
//
//===----------------------------------------------------------------------===//

#include "Elements.h"
#include "attn/Dialect/Hopper/IR/HopperDialect.h"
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

static bool isRow(Value value) {
  return attn::getRows(value.getType()) == 1 && getCols(value.getType()) > 1;
}

namespace {
/// Rings of vectors, which the copies of one block share.
using RingCache = DenseMap<std::pair<Location, Type>, RingOp>;

/// Shares the rows of one width in one block.
class ColumnSharing {
public:
  ColumnSharing(Block &block, int64_t cols, RingCache &rings)
      : block(block), cols(cols), rings(rings),
        b(block.front().getLoc(), &block.front()) {}

  void run();

private:
  bool isComputable(Value value);
  bool isExpensive(Value row);
  Operation *getUser(OpOperand &use) {
    return block.findAncestorOpInBlock(*use.getOwner());
  }
  /// Whether `user` makes something other than a further row.
  bool isLast(Operation *user) {
    return user->getNumResults() != 1 || user->getBlock() != &block ||
           !isComputable(user->getResult(0)) ||
           !isShareable(user->getResult(0));
  }
  static bool isShareable(Value row) {
    Type element = getElementTypeOrSelf(row);
    return element.isInteger() || element.isF32();
  }
  Values findRows();
  Values toWords(Value row, Value element);
  Value fromWords(Value slot, Value row, int64_t first);
  bool takesTwoWords(Value row) {
    return getElementTypeOrSelf(row).isInteger(64) && !ranges.fitsI32(row);
  }

  Block &block;
  int64_t cols;
  RingCache &rings;
  attn::ScalarBuilder b;
  attn::IntegerRanges ranges;
  DenseMap<Value, bool> computable;
};
} // namespace

/// Whether a helper warp can compute an element of `value` at the start of the
/// block.
bool ColumnSharing::isComputable(Value value) {
  if (auto found = computable.find(value); found != computable.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  if (!attn::isTile(value.getType()) && (!op || op->getBlock() != &block))
    return true;
  // All roles get these, but the first user of a row may come before them.
  if (isa_and_nonnull<attn::PlanOp, VoteOp>(op))
    return llvm::none_of(
        llvm::make_range(block.begin(), op->getIterator()),
        [&](Operation &earlier) {
          return llvm::any_of(earlier.getOperands(), [&](Value row) {
            return isRow(row) && getCols(row.getType()) == cols;
          });
        });
  bool hasRule =
      op &&
      (op->hasTrait<OpTrait::Elementwise>() || attn::getConstantNumber(value) ||
       isa<attn::IotaOp, attn::ExistsOp, attn::LoadOp, attn::GatherOp,
           attn::BroadcastOp, attn::RangeOp, attn::SizeOp>(op));
  bool result = hasRule && attn::getRows(value.getType()) == 1 &&
                llvm::all_of(op->getOperands(), [&](Value operand) {
                  return isComputable(operand);
                });
  return computable[value] = result;
}

bool ColumnSharing::isExpensive(Value row) {
  bool loads = false, computes = false;
  int64_t ops = 0;
  for (Value source : attn::getSources(row, std::not_fn(isRow))) {
    Operation *op = source.getDefiningOp();
    if (!isRow(source) || op->getBlock() != &block)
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
  // A warp makes the bits of a mask faster than it could read them.
  return loads ||
         ((computes || ops > 3) && !getElementTypeOrSelf(row).isInteger(1));
}

/// The rows that other kinds of tiles are made from.
Values ColumnSharing::findRows() {
  Values rows;
  for (Operation &op : block) {
    if (op.getNumResults() != 1)
      continue;
    Value row = op.getResult(0);
    if (!isRow(row) || getCols(row.getType()) != cols || !isShareable(row) ||
        !isComputable(row) || !isExpensive(row))
      continue;

    auto isNear = [&](OpOperand &use) {
      return getUser(use) == use.getOwner() || isQuietBranch(getUser(use));
    };
    if (llvm::any_of(row.getUsers(),
                     [&](Operation *user) { return isLast(user); }) &&
        llvm::all_of(row.getUses(), isNear))
      rows.push_back(row);
  }
  return rows;
}

Values ColumnSharing::toWords(Value row, Value element) {
  if (takesTwoWords(row))
    return {b.narrow(element), b.narrow(b.shr(element, 32))};
  Type type = element.getType();
  return {type.isF32() ? b.emit<arith::BitcastOp>(b.getI32Type(), element)
          : type.isInteger(64) ? b.narrow(element)
          : type.isInteger(1)  ? b.toWord(element)
                               : element};
}

Value ColumnSharing::fromWords(Value slot, Value row, int64_t first) {
  Type type = row.getType(), element = getElementTypeOrSelf(type),
       words = attn::withElement(type, b.getI32Type());
  Value word = ReadVectorOp::create(b, words, slot, first, nullptr);
  if (takesTwoWords(row))
    return b.ori(
        b.emit<arith::ExtUIOp>(type, word),
        b.emit<arith::ShLIOp>(
            b.emit<arith::ExtUIOp>(
                type, ReadVectorOp::create(b, words, slot, first + 1, nullptr)),
            b.spread(b.i64(32), type)));
  return element.isF32()         ? b.emit<arith::BitcastOp>(type, word)
         : element.isInteger(64) ? b.emit<arith::ExtSIOp>(type, word)
         : element.isInteger(1)  ? b.ne(word, b.spread(b.i32(0), words))
                                 : word;
}

void ColumnSharing::run() {
  Values rows = findRows();
  if (rows.empty())
    return;
  SmallVector<std::tuple<OpOperand *, Value, int64_t>> uses;
  Operation *firstUser = block.getTerminator(), *lastUser = &block.front();
  int64_t count = 0;
  for (Value row : rows) {
    for (OpOperand &use : row.getUses()) {
      if (!isLast(use.getOwner()))
        continue;
      uses.emplace_back(&use, row, count);
      firstUser =
          getUser(use)->isBeforeInBlock(firstUser) ? getUser(use) : firstUser;
      lastUser =
          lastUser->isBeforeInBlock(getUser(use)) ? getUser(use) : lastUser;
    }
    count += takesTwoWords(row) ? 2 : 1;
  }

  Location loc = rows[0].getLoc();
  auto type = RankedTensorType::get({count, cols}, b.getI32Type());
  RingOp &ring = rings[{loc, type}];
  bool holdsOthers = llvm::any_of(
      llvm::make_range(firstUser->getIterator(), lastUser->getIterator()),
      [](Operation &op) { return attn::containsOp<ColumnsOp>(&op); });
  if (!ring || holdsOthers) {
    ring = createRing(b, loc, "vectors", 2, type);
    ring.setVectors(true);
  }
  b.setInsertionPoint(firstUser);
  auto work = ColumnsOp::create(b, loc, ring);
  Value column = b.enter(work.getRegion(), b.getI64Type())[0];
  auto isPosition = [](Value tile) {
    return !!tile.getDefiningOp<attn::IotaOp>();
  };
  ElementBuilder builder{b, ranges, column, isPosition, &block};
  Values words;
  for (Value row : rows)
    words.append(toWords(row, builder.compute(row)));
  attn::YieldOp::create(b, words);

  Operation *lastRead = work;
  for (auto [use, row, first] : uses) {
    b.setInsertionPoint(use->getOwner());
    b.setLoc(row.getLoc());
    use->set(fromWords(work, row, first));
  }
  for (OpOperand &use : work->getUses())
    lastRead =
        lastRead->isBeforeInBlock(getUser(use)) ? getUser(use) : lastRead;
  b.setInsertionPointAfter(lastRead);
  ReleaseOp::create(b, loc, work);
}

namespace {
struct ShareColumns : hopper::impl::ShareColumnsPassBase<ShareColumns> {
  void runOnKernel(attn::KernelOp kernel) override {
    RingCache rings;
    for (Block *block : listBlocksWithDots(kernel)) {
      llvm::SetVector<int64_t> widths;
      for (Operation &op : *block)
        if (op.getNumResults() == 1 && isRow(op.getResult(0)))
          widths.insert(getCols(op.getResult(0).getType()));
      for (int64_t cols : widths)
        ColumnSharing(*block, cols, rings).run();
    }
    kernel.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
      if (!isa<RingOp>(op) && isOpTriviallyDead(op))
        op->erase();
    });
  }
};
} // namespace
