//===- Strips.cpp - The independent rows or columns of a state ------------===//
//
//   forall %h {                          forall %h, %e {
//     for %c carrying %s : D x E {         for %c carrying %s : e x D {
//       %x = %v[%c, :] - dot %k, %s   =>     %x = %v[%c, %e].T - dot %s, %k.T
//       yield %s + dot %k.T, %x              yield %s + dot %x, %k
//   } }                                  } }
//
// Whatever follows from the state is then a left operand, which the tensor
// cores read from the registers of the one consumer that holds it.
//
//===----------------------------------------------------------------------===//

#include "Strips.h"

#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

using namespace mlir;
using namespace mlir::attn;

/// The position among `indices` of the range that gives a tile that side, if it
/// is one of fixed size.
static std::optional<unsigned> findWholeRange(ValueRange indices,
                                              unsigned side) {
  SmallVector<unsigned, 2> axes = getRangeAxes(indices);
  if (axes.empty())
    return std::nullopt;
  unsigned axis = side ? axes.back() : axes.front();
  auto range = indices[axis].getDefiningOp<RangeOp>();
  return range && isWhole(range) ? std::optional(axis) : std::nullopt;
}

/// Whether a strip of the result of `op` needs only strips of its operands.
static bool keepsApart(Operation *op, unsigned side) {
  if (auto load = dyn_cast<LoadOp>(op))
    return findWholeRange(load.getIndices(), side).has_value();
  if (isa<ReduceOp, ScanOp>(op))
    return side == 0;
  if (auto dot = dyn_cast<DotOp>(op))
    return !isEightBit(dot.getLhs().getType());
  return op->hasTrait<OpTrait::Elementwise>() ||
         isa<BroadcastOp, TransposeOp>(op) ||
         getConstantNumber(op->getResult(0));
}

/// The side of an operand that becomes `side` of the result. Nothing, if each
/// strip needs all of it.
static std::optional<unsigned> getOperandSide(OpOperand &use, unsigned side) {
  Operation *op = use.getOwner();
  Type type = use.get().getType();
  if (!isTile(type) || (isa<DotOp>(op) && use.getOperandNumber() == 1 - side) ||
      (isa<BroadcastOp>(op) && getSide(type, side).size == 1))
    return std::nullopt;
  return isa<TransposeOp>(op) ? 1 - side : side;
}

/// Which carried value of `loop` this is, within the loop or after it.
static std::optional<unsigned> findCarried(ForOp loop, Value value) {
  if (getOwner(value) != loop)
    return std::nullopt;
  return isa<OpResult>(value) ? cast<OpResult>(value).getResultNumber()
                              : cast<BlockArgument>(value).getArgNumber() - 1;
}

bool Strips::add(Value tile, unsigned side) {
  if (!tiles.insert({tile, side}).second)
    return true;
  auto loop = cast<ForOp>(getOwner(state));
  if (getSide(tile.getType(), side) != Side{width})
    return false;
  if (std::optional<unsigned> i = findCarried(loop, tile))
    return carried.insert({*i, side}).first->second == side &&
           add(loop.getInits()[*i], side) && add(loop.getYielded()[*i], side);
  Operation *op = tile.getDefiningOp();
  if (!op || !keepsApart(op, side) ||
      !(isUniform(tile) || isDefinedIn(tile, loop->getParentOp())))
    return false;
  return llvm::all_of(op->getOpOperands(), [&](OpOperand &use) {
    if (std::optional<unsigned> own = getOperandSide(use, side))
      return add(use.get(), *own);
    shared.insert(use.get());
    return true;
  });
}

bool Strips::areApart() const {
  auto loop = cast<ForOp>(getOwner(state));
  return llvm::none_of(getSources(shared.getArrayRef()), [&](Value source) {
    return getOwner(source) == loop && !getIncoming(source).empty() &&
           carried.contains(findCarried(loop, source).value_or(0));
  });
}

bool Strips::add(Operation *write) {
  auto store = dyn_cast<StoreOp>(write);
  Operation *loop = getOwner(state), *around = write->getParentOp();
  if (!store || store.getSteps() ||
      (around != loop && around != loop->getParentOp()))
    return false;
  for (unsigned side : {0, 1}) {
    Strips more = *this;
    more.shared.insert_range(store.getIndices());
    more.writes[write] = side;
    if (findWholeRange(store.getIndices(), side) &&
        more.add(store.getValue(), side) && more.areApart() &&
        more.carried.size() == carried.size()) {
      *this = more;
      return true;
    }
  }
  return false;
}

std::optional<Strips> Strips::of(BlockArgument state, const Writes &writes) {
  std::optional<Strips> best;
  for (unsigned side : {1, 0}) {
    Strips strips(state);
    strips.width = getSide(state.getType(), side).size;
    if (strips.add(state, side) && strips.areApart() &&
        llvm::all_of(writes,
                     [&](Operation *write) { return strips.add(write); }) &&
        (!best || strips.tiles.size() < best->tiles.size()))
      best = strips;
  }
  return best;
}

bool Strips::suitTwoConsumers() const {
  const attnrt::Chip &chip = getChip(getOwner(state));
  // On mma.sync, a strip and its operands take a register for each column.
  int64_t cols = getRows(state.getType()) * getCols(state.getType()) / width;
  return width % (2 * kConsumerRows) == 0 &&
         (chip.hasWgmma || cols <= chip.getConsumerRegisters(2));
}

namespace {
/// Puts the strip of each tile just behind that tile.
struct StripBuilder {
  Value get(Value tile, unsigned side);
  Type getType(Value tile, unsigned side) const {
    return makeTileType(getSide(range), getSide(tile.getType(), 1 - side),
                        getElementTypeOrSelf(tile));
  }
  /// Narrows the indices of a load or a store.
  Values narrow(TileBuilder &b, ValueRange indices, unsigned side) const {
    Values own = indices;
    Value &index = own[findWholeRange(indices, side).value_or(0)];
    Value first = index.getDefiningOp<RangeOp>().getFirst();
    index = getConstantNumber(first) == 0 ? range
                                          : ShiftOp::create(b, range, first);
    return own;
  }

  Value range;
  DenseMap<std::pair<Value, unsigned>, Value> built{0};
};
} // namespace

Value StripBuilder::get(Value tile, unsigned side) {
  if (Value known = built.lookup({tile, side}))
    return known;
  Operation *op = tile.getDefiningOp();
  if (isa<TransposeOp>(op))
    return get(op->getOperand(0), 1 - side);
  Values operands = op->getOperands();
  for (OpOperand &use : op->getOpOperands())
    if (std::optional<unsigned> own = getOperandSide(use, side))
      operands[use.getOperandNumber()] = get(use.get(), *own);

  TileBuilder b(op->getLoc(), op);
  Type type = getType(tile, side);
  Value &strip = built[{tile, side}];
  if (Value uniform = emitUniform(b, tile))
    return strip = b.spread(uniform, type);
  // A state's first value is not worth the buffers that would transpose it.
  if (auto load = dyn_cast<LoadOp>(op);
      load && side && isMatrix(type) && !op->getParentOfType<ForOp>() &&
      getElementTypeOrSelf(type).isF32() && !load.getView().getDefiningOp())
    return strip = b.gatherTransposed(type, load.getView(),
                                      narrow(b, load.getIndices(), side));
  if (auto load = dyn_cast<LoadOp>(op)) {
    Value own =
        LoadOp::create(b, side ? getTransposedType(type) : type, load.getView(),
                       narrow(b, load.getIndices(), side));
    return strip = side ? b.transposed(own) : own;
  }
  for (OpOperand &use : op->getOpOperands())
    if (side && isTile(use.get().getType()) && !getOperandSide(use, side))
      operands[use.getOperandNumber()] = b.transposed(use.get());
  if (side && isa<DotOp>(op))
    std::swap(operands[0], operands[1]);
  return strip = b.reapply(op, operands, type);
}

void Strips::spread(int64_t size) {
  auto loop = cast<ForOp>(getOwner(state));
  auto work = cast<ForallOp>(loop->getParentOp());
  TileBuilder b(loop.getLoc(), work);
  // No name of the language has a dot.
  Value domain =
      b.domain(b.i64(0), b.i64(width), {size, b.getStringAttr("attn.strip")});
  work.getDomainsMutable().append(domain);
  StripBuilder strips{work.getBody()->addArgument(
      cast<DomainType>(domain.getType()).getItem(), loop.getLoc())};

  auto getEnds = [&](unsigned i) {
    return Values{loop.getCarried()[i], loop.getResult(i)};
  };
  for (auto [i, side] : carried)
    for (Value value : getEnds(i))
      strips.built[{value, side}] = value;
  for (auto [i, side] : carried)
    for (OpOperand *use : {&loop.getInitsMutable()[i],
                           &loop.getBody()->getTerminator()->getOpOperand(i)})
      use->set(strips.get(use->get(), side));
  for (auto [write, side] : writes)
    write->setOperand(0, strips.get(write->getOperand(0), side));
  for (auto [i, side] : carried)
    for (Value value : getEnds(i))
      value.setType(loop.getInits()[i].getType());
  for (auto [write, side] : writes) {
    auto store = cast<StoreOp>(write);
    TileBuilder at(store.getLoc(), store);
    if (side)
      store.getValueMutable().assign(at.transposed(store.getValue()));
    store.getIndicesMutable().assign(
        strips.narrow(at, store.getIndices(), side));
  }
  tidy(work->getParentOfType<KernelOp>());
}
