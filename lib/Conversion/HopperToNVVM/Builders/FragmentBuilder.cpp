//===- FragmentBuilder.cpp - Elements, indices and masks of one thread ----===//

#include "FragmentBuilder.h"

using namespace mlir;
using namespace mlir::hopper;

Value FragmentBuilder::getRow(int64_t own) {
  return add(add(getFirstRow(), udiv(lane, 4)),
             own / 2 * holding.slabRows + own % 2 * 8);
}

static Value ofRow(const Values &perRow, int64_t row) {
  return perRow[perRow.size() == 1 ? 0 : row];
}

Value FragmentBuilder::at(const Fragment &fragment, int64_t row, int64_t col) {
  int64_t offset = getColumnOffset(col);
  if (fragment.origin)
    return add(add(fragment.origin, widenSigned(ofRow(fragment.values, row))),
               fragment.step * offset);
  if (fragment.form == Fragment::Affine)
    return add(ofRow(fragment.values, row), fragment.step * offset);
  if (fragment.form == Fragment::Bits)
    return ne(andi(registerAt(fragment, row, col / 32), int64_t{1} << col % 32),
              0);
  if (int64_t packing = getPacking(fragment.element); packing > 1)
    return unpack(fragment.element, registerAt(fragment, row, col / packing),
                  fragment.cols == 1 ? 0 : col % packing);
  return registerAt(fragment, row, col);
}

Value FragmentBuilder::registerAt(const Fragment &fragment, int64_t row,
                                  int64_t index) {
  return fragment
      .values[(fragment.rows == 1 ? 0 : row) * fragment.getRegistersInRow() +
              (fragment.cols == 1 ? 0 : index)];
}

Value FragmentBuilder::wordAt(const Fragment &mask, int64_t row, int64_t word) {
  return mask.cols > 1 ? registerAt(mask, row, word)
                       : emit<arith::ExtSIOp>(getI32Type(), at(mask, row, 0));
}

Value FragmentBuilder::bitsAt(const Fragment &fragment, int64_t row,
                              int64_t col) {
  int64_t packing = getPacking(fragment.element);
  return shr(registerAt(fragment, row, col / packing),
             col % packing * 32 / packing);
}

Value FragmentBuilder::fromBits(Type element, Value bits) {
  if (getPacking(element) > 1)
    return unpack(element, bits.getType().isInteger(32) ? bits : toWord(bits),
                  0);
  return element.isInteger(1) ? ne(bits, 0) : bitcast(element, bits);
}

Fragment FragmentBuilder::generate(Type element, int64_t rows, int64_t cols,
                                   Generator generator) {
  Fragment fragment{.element = element, .rows = rows, .cols = cols};
  int64_t packing = getPacking(element);
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t col = 0; col < cols; col += packing) {
      Values values;
      for (int64_t i = col; i < col + packing; ++i)
        values.push_back(i < cols ? generator(row, i) : values.back());
      fragment.values.push_back(packing > 1 ? pack(element, values)
                                            : values[0]);
    }
  return fragment;
}

Fragment FragmentBuilder::generate(Type type, Generator generator) {
  return generate(getElementTypeOrSelf(type), getOwnRows(type),
                  getOwnCols(type), generator);
}

Fragment FragmentBuilder::map(Type element, ArrayRef<Fragment> operands,
                              function_ref<Value(ValueRange)> function) {
  int64_t rows = 1, cols = 1;
  for (const Fragment &operand : operands) {
    rows = std::max(rows, operand.rows);
    cols = std::max(cols, operand.cols);
  }
  return generate(element, rows, cols, [&](int64_t row, int64_t col) {
    return function(llvm::map_to_vector(operands, [&](const Fragment &operand) {
      return at(operand, row, col);
    }));
  });
}

Values FragmentBuilder::flatten(const Fragment &fragment, Type type) {
  if (!isa<RankedTensorType>(type))
    return fragment.values;
  Values registers;
  int64_t packing = getPacking(fragment.element);
  for (int64_t row = 0; row < getOwnRows(type); ++row)
    for (int64_t col = 0; col < getOwnCols(type); col += packing)
      registers.push_back(packing > 1 ? registerAt(fragment, row, col / packing)
                                      : at(fragment, row, col));
  return registers;
}

Value FragmentBuilder::reduceRow(const Fragment &tile, int64_t row,
                                 int64_t cols,
                                 function_ref<Value(Value, Value)> operation) {
  // Two chains hide each other's latency.
  Value chains[2];
  for (int64_t col = 0; col < cols; ++col)
    chains[col % 2] = col < 2 ? at(tile, row, col)
                              : operation(chains[col % 2], at(tile, row, col));
  return cols == 1 ? chains[0] : operation(chains[0], chains[1]);
}

Fragment FragmentBuilder::iota(Value first, Type type, bool alongCols) {
  if ((alongCols ? getCols(type) : getRows(type)) == 1)
    return Fragment::ofScalar(first);
  Fragment positions{.element = getI64Type(),
                     .origin = first,
                     .reach = 2 * attn::kMaxTileSide};
  if (alongCols) {
    positions.origin = add(first, widen(getFirstCol()));
    positions.form = Fragment::Affine;
    positions.cols = getOwnCols(type);
    positions.step = 1;
  } else {
    positions.rows = getOwnRows(type);
  }
  for (int64_t row = 0; row < positions.rows; ++row)
    positions.values.push_back(alongCols ? getCol(0) : getRow(row));
  return positions;
}

/// The most that small offsets may add up to.
constexpr int64_t kMaxReach = 1 << 20;

/// Applies `function` to each row, and gives the result a new `step`.
static Fragment mapLinear(const Fragment &x, const Fragment &y, int64_t step,
                          function_ref<Value(int64_t row)> function) {
  Fragment result{
      .element = x.element, .rows = std::max(x.rows, y.rows), .step = step};
  if (step != 0) {
    result.form = Fragment::Affine;
    result.cols = std::max(x.cols, y.cols);
  }
  for (int64_t row = 0; row < result.rows; ++row)
    result.values.push_back(function(row));
  return result;
}

/// `x` as an origin and small offsets, if it is that or one value.
static std::optional<Fragment> splitOrigin(FragmentBuilder &b, Fragment x) {
  if (!x.origin && x.form == Fragment::Dense && x.rows * x.cols == 1)
    x.origin = std::exchange(x.values[0], b.i32(0));
  return x.origin && x.reach < kMaxReach ? std::optional(x) : std::nullopt;
}

Fragment FragmentBuilder::addIndices(const Fragment &x, const Fragment &y,
                                     int64_t sign) {
  auto sum = [&](Value a, Value b) { return sign > 0 ? add(a, b) : sub(a, b); };
  int64_t step = x.step + sign * y.step;
  if (!x.isLinear() || !y.isLinear() || !llvm::isInt<32>(step))
    return map(x.element, {x, y},
               [&](ValueRange v) { return sum(v[0], v[1]); });
  std::optional<Fragment> a = splitOrigin(*this, x), c = splitOrigin(*this, y);
  if (!a || !c || !(x.origin || y.origin))
    return mapLinear(x, y, step, [&](int64_t row) {
      return sum(at(x, row, 0), at(y, row, 0));
    });
  Fragment result = mapLinear(x, y, step, [&](int64_t row) {
    return sum(ofRow(a->values, row), ofRow(c->values, row));
  });
  result.origin = sum(a->origin, c->origin);
  result.reach = x.reach + y.reach;
  return result;
}

Fragment FragmentBuilder::multiplyIndices(const Fragment &x,
                                          const Fragment &y) {
  std::optional<double> factor =
      y.isLinear() && !y.origin && y.rows * y.cols == 1
          ? attn::getConstantNumber(y.values[0])
          : std::nullopt;
  if (x.form == Fragment::Affine && factor &&
      std::abs(*factor * static_cast<double>(x.step)) < INT32_MAX)
    return mapLinear(
        x, y, x.step * static_cast<int64_t>(*factor),
        [&](int64_t row) { return mul(at(x, row, 0), y.values[0]); });
  return map(x.element, {x, y}, [&](ValueRange v) { return mul(v[0], v[1]); });
}

Fragment FragmentBuilder::compareIndices(Predicate predicate, const Fragment &x,
                                         const Fragment &y, bool isNarrow) {
  if (predicate == Predicate::sgt || predicate == Predicate::sge)
    return compareIndices(predicate == Predicate::sgt ? Predicate::slt
                                                      : Predicate::sle,
                          y, x, isNarrow);
  int64_t step = x.step - y.step;
  if ((predicate != Predicate::slt && predicate != Predicate::sle) ||
      !x.isLinear() || !y.isLinear() || std::abs(step) != 1)
    return map(getI1Type(), {x, y},
               [&](ValueRange v) { return compare(predicate, v[0], v[1]); });

  int64_t slack = predicate == Predicate::sle ? 1 : 0;
  // Far enough from every offset that clamping changes nothing, even for
  // extreme bounds.
  auto getGap = [&](Value from, Value to) {
    return add(narrow(clamp(emit<LLVM::SSubSat>(to, from), -8 * kMaxReach,
                            8 * kMaxReach)),
               step > 0 ? slack : 1 - slack);
  };
  const Fragment &moving = step > 0 ? x : y, &limit = step > 0 ? y : x;
  std::optional<Fragment> from = splitOrigin(*this, moving),
                          to = splitOrigin(*this, limit);
  Fragment bounds = mapLinear(x, y, step, [&](int64_t row) {
    if (from && !to && isNarrow && moving.step == 1 && moving.rows == 1 &&
        limit.step == 0) {
      Value before = sub(narrow(from->origin), 1);
      Value gap = emit<arith::MinUIOp>(
          sub(max(narrow(at(limit, row, 0)), before), before),
          i32(8 * kMaxReach));
      return sub(add(gap, step > 0 ? slack - 1 : -slack), from->values[0]);
    }
    if (!from || !to)
      return getGap(at(moving, row, 0), at(limit, row, 0));
    return add(getGap(from->origin, to->origin),
               sub(ofRow(to->values, row), ofRow(from->values, row)));
  });
  Fragment mask = makeBits(bounds.rows, bounds.cols);
  for (Value bound : bounds.values) {
    // Each 8 columns hold two of this lane's elements.
    Value ownBelow = add(mul(emit<arith::ShRSIOp>(bound, i32(3)), 2),
                         min(andi(bound, 7), 2));
    for (int64_t first = 0; first < mask.cols; first += 32) {
      Value above = narrow(emit<arith::ShLIOp>(
          i64(-1), widen(clamp(sub(ownBelow, first), 0, 32))));
      mask.values.push_back(step > 0 ? invert(above) : above);
    }
  }
  return mask;
}

Fragment FragmentBuilder::packMask(const Fragment &mask) {
  if (mask.form == Fragment::Bits || mask.cols == 1)
    return mask;
  Fragment bits = makeBits(mask.rows, mask.cols);
  for (int64_t row = 0; row < mask.rows; ++row)
    for (int64_t col = 0; col < mask.cols; ++col) {
      // LLVM would make two instructions of this.
      Value word = col % 32 == 0 ? i32(0) : bits.values.pop_back_val();
      bits.values.push_back(
          inlinePtx("@$2 add.u32 $0, $0, $3;", "=r,0,b,n", getI32Type(),
                    {word, at(mask, row, col), i32(int64_t{1} << col % 32)},
                    /*hasEffects=*/false)[0]);
    }
  return bits;
}

Fragment
FragmentBuilder::combineMasks(const Fragment &x, const Fragment &y,
                              function_ref<Value(Value, Value)> operation) {
  auto hasWords = [](const Fragment &mask) {
    return mask.form == Fragment::Bits || mask.cols == 1;
  };
  if (!hasWords(x) || !hasWords(y) || x.cols * y.cols == 1)
    return map(getI1Type(), {x, y},
               [&](ValueRange v) { return operation(v[0], v[1]); });
  Fragment mask = makeBits(std::max(x.rows, y.rows), std::max(x.cols, y.cols));
  for (int64_t row = 0; row < mask.rows; ++row)
    for (int64_t word = 0; word < mask.getRegistersInRow(); ++word)
      mask.values.push_back(
          operation(wordAt(x, row, word), wordAt(y, row, word)));
  return mask;
}

Fragment FragmentBuilder::selectPacked(const Fragment &mask, const Fragment &x,
                                       const Fragment &y) {
  Fragment result{.element = x.element,
                  .rows = std::max({mask.rows, x.rows, y.rows}),
                  .cols = std::max({mask.cols, x.cols, y.cols})};
  int64_t packing = getPacking(x.element), bytes = 4 / packing;
  for (int64_t row = 0; row < result.rows; ++row)
    for (int64_t i = 0; i < result.getRegistersInRow(); ++i) {
      Value word = registerAt(x, row, i), other = registerAt(y, row, i);
      if (mask.cols == 1)
        word = select(at(mask, row, 0), word, other);
      for (int64_t part = 0; mask.cols > 1 && part < packing; ++part) {
        // A digit names a byte of the result, and from 4 on one of `other`.
        int64_t selector =
            0x3210 + ((bytes == 2 ? 0x44 : 4) << 4 * bytes * part);
        int64_t col = std::min(i * packing + part, mask.cols - 1);
        // LLVM would test the bit with a shift, which ptxas does one by one.
        Value keeps =
            mask.form == Fragment::Bits
                ? andi(registerAt(mask, row, col / 32), int64_t{1} << col % 32)
                : toWord(at(mask, row, col));
        word = inlinePtx("{.reg .pred p; setp.eq.u32 p, $2, 0; "
                         "@p prmt.b32 $0, $0, $3, $4;}",
                         "=r,0,r,r,n", getI32Type(),
                         {word, keeps, other, i32(selector)},
                         /*hasEffects=*/false)[0];
      }
      result.values.push_back(word);
    }
  return result;
}

Value FragmentBuilder::findBit(const Fragment &mask, int64_t first,
                               bool isSet) {
  Value found = i32(0);
  for (auto [i, word] : llvm::enumerate(mask.values)) {
    auto getOwnBelow = [&, base = static_cast<int64_t>(i) %
                                  mask.getRegistersInRow() * 32](int64_t col) {
      return (int64_t{1} << std::clamp<int64_t>(col - base, 0, 32)) - 1;
    };
    found = ori(found, andi(isSet ? word : invert(word),
                            getOwnBelow(mask.cols) - getOwnBelow(first)));
  }
  return ne(found, 0);
}

Fragment FragmentBuilder::fillPadding(const Fragment &fragment, Type type,
                                      Value fill) {
  int64_t cols = getCols(type);
  if (cols % 8 == 0 || cols == 1)
    return fragment;
  return generate(type, [&](int64_t row, int64_t col) {
    Value element = at(fragment, row, col);
    return select(isColBelow(col, cols), element, fill);
  });
}
