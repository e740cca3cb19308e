//===- FindNan.cpp - Finds where a NaN in an output arose -----------------===//
//
// Many NaNs do no harm, since a mask or the end of a range hides them. So each
// NaN carries its origin in its lowest bits, and the search ends only when one
// is stored to an output. An op that drops those bits, as rounding does, gets
// them back from its operands.
//
//===----------------------------------------------------------------------===//

#include "Machine.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

/// Every narrower type rounds all of these bits away.
constexpr uint32_t kOriginMask = (1 << 13) - 1;
/// The origin of what a load gives for positions that do not exist.
constexpr uint32_t kMissing = 1;

/// Zero for a number, and for a NaN that has none yet.
static uint32_t getOrigin(float value) {
  return std::isnan(value) ? std::bit_cast<uint32_t>(value) & kOriginMask : 0;
}

static float makeNan(uint32_t origin) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(NAN) | origin);
}

static bool lacksOrigin(float value) {
  return std::isnan(value) && getOrigin(value) == 0;
}

/// The first origin among so many elements.
static uint32_t findOrigin(const Tile &tile, int64_t first, int64_t count) {
  for (float value : ArrayRef(tile.reals).slice(first, count))
    if (getOrigin(value) > kMissing)
      return getOrigin(value);
  return 0;
}

static std::string describeElement(const attn_argument &tensor,
                                   const char *address) {
  int64_t offset = (address - static_cast<const char *>(tensor.data)) /
                   attnrt::getTypeBytes(tensor.type);
  auto axes = llvm::to_vector(llvm::seq(tensor.rank));
  llvm::sort(axes, [&](int x, int y) {
    return tensor.strides[x] > tensor.strides[y];
  });
  std::vector<int64_t> position(tensor.rank);
  for (int axis : axes)
    if (tensor.shape[axis] > 1 && tensor.strides[axis] > 0) {
      position[axis] = offset / tensor.strides[axis];
      offset %= tensor.strides[axis];
    }
  return tensor.name + attnrt::formatShape(position);
}

/// What an op did to make a NaN at `element`, as the language spells it.
static std::string describeCause(Operation *op, ArrayRef<TilePtr> operands,
                                 int64_t element) {
  StringRef name = op->getName().stripDialect();
  if (!op->hasTrait<OpTrait::Elementwise>())
    return isa<arith::ConstantOp>(op) ? "a constant"
           : isa<SoftmaxStepOp>(op)   ? "a score of inf in a softmax"
                                      : "an infinity in a " + name.str();
  SmallVector<std::string> values;
  for (const TilePtr &operand : operands)
    if (!operand->reals.empty())
      llvm::raw_string_ostream(values.emplace_back())
          << llvm::format("%g", operand->reals[element]);
  StringRef symbol = isa<arith::AddFOp>(op)   ? " + "
                     : isa<arith::SubFOp>(op) ? " - "
                     : isa<arith::MulFOp>(op) ? " * "
                     : isa<arith::DivFOp>(op) ? " / "
                                              : "";
  return symbol.empty() ? name.str() + "(" + llvm::join(values, ", ") + ")"
                        : llvm::join(values, symbol);
}

namespace {
struct Found {
  std::string message;
};

class NanTracer : public Machine {
public:
  using Machine::Machine;

private:
  /// `key` stands for all NaNs of one cause.
  uint32_t addOrigin(const void *key, function_ref<std::string()> describe);
  void giveOrigins(Operation *op, Tile &result);
  void runOp(Operation *op) override;
  void onNanLoaded(const attn_argument &tensor, const char *address,
                   float &value) override;
  void onNanStored(Operation *op, const attn_argument &tensor,
                   const char *address, float value) override;

  std::vector<std::string> origins{"", "a position that does not exist gives"};
  DenseMap<const void *, uint32_t> numbers;
  /// The origins of the NaNs that temporaries hold.
  DenseMap<const char *, uint32_t> stored;
  Operation *current = nullptr;
};
} // namespace

uint32_t NanTracer::addOrigin(const void *key,
                              function_ref<std::string()> describe) {
  auto [entry, isNew] =
      numbers.try_emplace(key, std::min<size_t>(origins.size(), kOriginMask));
  if (isNew)
    origins.push_back(describeLine(current) + describe());
  return entry->second;
}

void NanTracer::giveOrigins(Operation *op, Tile &result) {
  Tiles operands = getAll(op->getOperands());
  bool isElementwise = op->hasTrait<OpTrait::Elementwise>();
  // The nearest NaN counts: at the same place, in the same row, or anywhere.
  auto inherit = [&](int64_t element) -> uint32_t {
    for (bool isNear : {true, false})
      for (const TilePtr &x : operands) {
        if (x->reals.empty() || (isNear && x->rows != result.rows))
          continue;
        if (uint32_t origin =
                isElementwise ? getOrigin(x->reals[element])
                : isNear
                    ? findOrigin(*x, element / result.cols * x->cols, x->cols)
                    : findOrigin(*x, 0, x->size()))
          return origin;
      }
    return 0;
  };
  for (int64_t i = 0; i < result.size(); ++i) {
    if (!lacksOrigin(result.reals[i]))
      continue;
    uint32_t origin = isa<LoadOp, hopper::FetchOp>(op) ? kMissing : inherit(i);
    result.reals[i] = makeNan(origin ? origin : addOrigin(op, [&] {
      return describeCause(op, operands, i) + " gives";
    }));
  }
}

void NanTracer::runOp(Operation *op) {
  current = op;
  Machine::runOp(op);
  for (Value result : op->getResults())
    if (TilePtr tile = getAll(result)[0];
        tile && llvm::any_of(tile->reals, lacksOrigin)) {
      Tile copy = *tile;
      giveOrigins(op, copy);
      set(result, hold(std::move(copy)));
    }
}

void NanTracer::onNanLoaded(const attn_argument &tensor, const char *address,
                            float &value) {
  uint32_t origin = stored.lookup(address);
  value = makeNan(origin ? origin : addOrigin(current, [&] {
    return "this loads " + describeElement(tensor, address) + ", which is";
  }));
}

void NanTracer::onNanStored(Operation *op, const attn_argument &tensor,
                            const char *address, float value) {
  uint32_t &origin = stored[address];
  if (getOrigin(value) || !origin)
    origin = getOrigin(value) ? getOrigin(value) : addOrigin(op, [] {
      return "a sum of inf and -inf in memory gives";
    });
  // The saved values of a forward pass have reserved names.
  if (call.description.isPublic(call.description.findParameter(tensor.name)) &&
      !StringRef(tensor.name).starts_with("attn_"))
    throw Found{origins[origin] + " a NaN that reaches " +
                describeElement(tensor, address)};
}

std::string attn::findNan(attnrt::Call &call,
                          const InterpreterOptions &options) {
  try {
    NanTracer(call, options).runProgram();
  } catch (const Found &found) {
    return found.message;
  }
  return "";
}
