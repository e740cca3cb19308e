//===- TileOps.cpp - Interprets ops that mix the elements of tiles --------===//

#include "Machine.h"

#include <numeric>

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::interpreter;

/// A tile whose element (row, col) is the one that `pick` names.
template <typename Pick>
static Tile rearrange(Type type, Pick pick) {
  Tile result(type);
  for (int64_t row = 0, i = 0; row < result.rows; ++row)
    for (int64_t col = 0; col < result.cols; ++col, ++i) {
      auto [source, fromRow, fromCol] = pick(row, col);
      if (result.reals.empty())
        result.integers[i] = source->integers[source->locate(fromRow, fromCol)];
      else
        result.reals[i] = source->reals[source->locate(fromRow, fromCol)];
    }
  return result;
}

Tile interpreter::transpose(Type type, const Tile *source) {
  return rearrange(type, [&](int64_t row, int64_t col) {
    return std::tuple(source, col, row);
  });
}

static Tile multiply(Type type, const Tile &lhs, const Tile &rhs,
                     const Tile *acc) {
  Tile result = acc ? *acc : Tile(type);
  for (int64_t row = 0; row < lhs.rows; ++row)
    for (int64_t k = 0; k < lhs.cols; ++k) {
      float *__restrict sums = &result.reals[row * rhs.cols];
      const float *__restrict right = &rhs.reals[k * rhs.cols];
      float left = lhs.reals[row * lhs.cols + k];
      int64_t cols = rhs.cols;
#pragma clang loop vectorize(enable) interleave_count(4)
      for (int64_t col = 0; col < cols; ++col)
        sums[col] += left * right[col];
    }
  return result;
}

static float combine(Combiner combiner, float x, float y) {
  if (combiner == Combiner::Sum || combiner == Combiner::Product)
    return combiner == Combiner::Sum ? x + y : x * y;
  return std::isnan(y)               ? y
         : combiner == Combiner::Max ? std::max(x, y)
                                     : std::min(x, y);
}

static Tile scan(Combiner combiner, Tile tile, bool isReversed) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    float carry = getIdentity(combiner);
    for (int64_t col = 0; col < tile.cols; ++col) {
      float &element =
          tile.reals[tile.locate(row, isReversed ? tile.cols - 1 - col : col)];
      element = carry = combine(combiner, carry, element);
    }
  }
  return tile;
}

/// `type` is a column, or a row that takes the results in the same order.
static Tile reduce(Combiner combiner, Type type, const Tile &tile) {
  Tile scanned = scan(combiner, tile, /*isReversed=*/false);
  return rearrange(type, [&](int64_t row, int64_t col) {
    return std::tuple(&scanned, row + col, scanned.cols - 1);
  });
}

static Tiles step(SoftmaxStepOp op, ArrayRef<const Tile *> operands) {
  Tile state = *operands[0], weights = *operands[1],
       factor(op.getFactor().getType());
  float scale = op.getScale() ? operands[2]->reals[0] : 1;
  attn_type type = getFloatType(op.getWeights().getType().getElementType());
  // The largest weight is 256 in e4m3, unless huge scores would round that up.
  Value cast = op.getWeights();
  if (cast.hasOneUse() && isa<arith::TruncFOp>(*cast.user_begin()))
    cast = cast.user_begin()->getResult(0);
  auto getReference = [&](float score) {
    return isa<Float8E4M3FNType>(getElementTypeOrSelf(cast)) &&
                   std::abs(score) < 1e5F
               ? score - 8 * llvm::numbers::ln2f
               : score;
  };
  for (int64_t row = 0; row < weights.rows; ++row) {
    float &peak = state.reals[2 * row], &sum = state.reals[2 * row + 1];
    float old = peak;
    std::span scores(&weights.reals[row * weights.cols], weights.cols);
    for (auto [col, score] : llvm::enumerate(scores)) {
      score =
          op.getMask() && !operands.back()->integers[row * weights.cols + col]
              ? -INFINITY
              : score * scale;
      peak = std::max(peak, getReference(score));
    }
    factor.reals[row] = peak == old ? 1 : std::exp(old - peak);
    sum *= factor.reals[row];
    for (float &score : scores) {
      score = std::exp(score - (peak == -INFINITY ? 0 : peak));
      sum += score;
      score = attnrt::roundTo(type, score);
    }
  }
  return {hold(std::move(state)), hold(std::move(weights)),
          hold(std::move(factor))};
}

void interpreter::mergeParts(JoinOp op, Tiles &into, ArrayRef<TilePtr> other) {
  Tiles own = into;
  for (unsigned i = 0; i < own.size(); ++i) {
    std::optional<unsigned> softmax = op.getSoftmaxOf(i);
    auto merged = std::make_shared<Tile>(*own[i]);
    for (auto [at, x] : llvm::enumerate(merged->reals)) {
      float y = other[i]->reals[at];
      if (!softmax) {
        x = combine(op.getCombiner(i), x, y);
        continue;
      }
      size_t row = at / merged->cols;
      float first = own[*softmax]->reals[2 * row],
            second = other[*softmax]->reals[2 * row],
            peak = std::max(first, second);
      auto getFactor = [&](float old) {
        return old == peak ? 1 : std::exp(old - peak);
      };
      x = softmax == i && at % 2 == 0
              ? peak
              : x * getFactor(first) + y * getFactor(second);
    }
    into[i] = merged;
  }
}

/// A tile of reals whose element i of a row is `compute(row, i)`, with i
/// counted over the whole tile.
template <typename Compute>
static Tile generate(Type type, Compute compute) {
  Tile result(type);
  for (int64_t i = 0; i < result.size(); ++i)
    result.reals[i] = compute(i / result.cols, i);
  return result;
}

static Tile applyMma(hopper::MmaOp op, ArrayRef<const Tile *> in) {
  Tile lhs = op.getTransposeLhs() ? transpose(op.getLeftTile(), in[0]) : *in[0];
  RankedTensorType type = op.getType().getTile();
  auto first = static_cast<int64_t>(op.getFirstCol().value_or(0));
  Tile rhs = rearrange(
      type.clone({lhs.cols, getCols(type)}), [&](int64_t row, int64_t col) {
        return op.getTranspose() ? std::tuple(in[1], col, first + row)
                                 : std::tuple(in[1], row, first + col);
      });
  Tile acc = generate(type, [&](int64_t row, int64_t i) {
    return !op.getAcc() && !op.getEarlier()
               ? 0
               : in[2]->reals[i] * (op.getFactor() ? in[3]->reals[row] : 1);
  });
  return multiply(type, lhs, rhs, &acc);
}

static Tile applySingle(Operation *op, Type type, ArrayRef<const Tile *> in) {
  if (isa<RangeOp>(op))
    return Tile{in[0]->integers[0], in[in.size() == 3 ? 2 : 0]->integers[0],
                in[1]->integers[0]};
  if (isa<IotaOp, ExistsOp>(op)) {
    Tile result(type);
    std::iota(result.integers.begin(), result.integers.end(),
              static_cast<uint64_t>(in[0]->integers[0]));
    for (int64_t &position : result.integers)
      position = isa<IotaOp>(op) ? position
                                 : position >= in[0]->integers[1] &&
                                       position < in[0]->integers[2];
    return result;
  }
  if (auto read = dyn_cast<hopper::ReadOp>(op);
      isa<TransposeOp, hopper::ToColumnOp, hopper::ToRowOp>(op) ||
      (read && read.getTranspose()))
    return transpose(type, in.back());
  if (auto down = dyn_cast<hopper::ScanDownOp>(op)) {
    Tile scanned =
        scan(down.getCombiner(), transpose(getTransposedType(type), in[1]),
             down.getReverse());
    return transpose(type, &scanned);
  }
  if (auto down = dyn_cast<hopper::ReduceDownOp>(op))
    return reduce(
        down.getCombiner(), type,
        transpose(getTransposedType(down.getSource().getType()), in[1]));
  if (isa<BroadcastOp, SliceOp, hopper::ReadOp>(op)) {
    auto slice = dyn_cast<SliceOp>(op);
    auto offset = static_cast<int64_t>(slice ? slice.getOffset() : 0);
    return rearrange(type, [&](int64_t row, int64_t col) {
      return std::tuple(in[0], row, col + offset);
    });
  }
  if (isa<PermuteOp, PickOp, hopper::PickOp>(op)) {
    Tile zero(getElementTypeOrSelf(type));
    auto permute = dyn_cast<PermuteOp>(op);
    return rearrange(type, [&](int64_t row, int64_t col) {
      col = permute ? permute.getColumns()[col]
                    : in[1]->integers[in[1]->locate(row, col)];
      return std::tuple(col >= 0 && col < in[0]->cols ? in[0] : &zero, row,
                        col);
    });
  }
  if (isa<PutOp>(op))
    return generate(cast<RankedTensorType>(type), [&](int64_t row, int64_t i) {
      float sum = 0;
      for (int64_t col = 0; col < in[0]->cols; ++col)
        if (in[1]->integers[in[1]->locate(row, col)] == i % getCols(type))
          sum += in[0]->reals[in[0]->locate(row, col)];
      return sum;
    });
  if (isa<AnyOp, hopper::VoteOp>(op))
    return Tile{llvm::is_contained(in.back()->integers, 1)};
  if (isa<ConcatOp>(op))
    return rearrange(type, [&](int64_t row, int64_t col) {
      return col < in[0]->cols ? std::tuple(in[0], row, col)
                               : std::tuple(in[1], row, col - in[0]->cols);
    });
  if (auto scanOp = dyn_cast<ScanOp>(op))
    return scan(scanOp.getCombiner(), *in[0], scanOp.getReverse());
  if (auto reduceOp = dyn_cast<ReduceOp>(op))
    return reduce(reduceOp.getCombiner(), type, *in[0]);
  if (auto read = dyn_cast<hopper::ReadVectorOp>(op))
    return rearrange(type, [&](int64_t row, int64_t col) {
      return std::tuple(in[0], static_cast<int64_t>(read.getRow()), row + col);
    });
  if (auto mma = dyn_cast<hopper::MmaOp>(op))
    return applyMma(mma, in);
  if (isa<DotOp>(op))
    return multiply(type, *in[0], *in[1], in.size() == 3 ? in[2] : nullptr);
  if (isa<SoftmaxInitOp>(op))
    return generate(
        type, [](int64_t, int64_t i) { return i % 2 == 0 ? -INFINITY : 0; });
  if (isa<SoftmaxRescaleOp>(op))
    return generate(type, [&](int64_t row, int64_t i) {
      return in[0]->reals[i] * in[1]->reals[row];
    });
  if (isa<SoftmaxLseOp>(op))
    return generate(type, [&](int64_t row, int64_t) {
      return in[0]->reals[2 * row] + std::log(in[0]->reals[2 * row + 1]);
    });
  if (isa<SoftmaxNormalizeOp>(op))
    return generate(type, [&](int64_t row, int64_t i) {
      float sum = in[0]->reals[2 * row + 1];
      return sum == 0 ? 0 : in[1]->reals[i] / sum;
    });
  return applyElementwise(op, in);
}

Tiles interpreter::applyTileOp(Operation *op, ArrayRef<const Tile *> operands) {
  if (auto stepOp = dyn_cast<SoftmaxStepOp>(op))
    return step(stepOp, operands);
  if (auto parts = dyn_cast<SoftmaxPartsOp>(op))
    return llvm::map_to_vector(llvm::seq(2), [&](int part) {
      return hold(generate(parts.getSum().getType(), [&](int64_t row, int64_t) {
        return operands[0]->reals[2 * row + part];
      }));
    });
  if (op->getNumResults() != 1)
    failUnknown(op);
  return {hold(applySingle(op, op->getResult(0).getType(), operands))};
}
