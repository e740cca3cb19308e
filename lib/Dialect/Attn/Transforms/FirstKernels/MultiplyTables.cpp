//===- MultiplyTables.cpp - Gathers by the column become dots -------------===//
//
//                                     %padded[%rows, 0:64] = %t[%rows, 0:64]
//   forall %rows { for %cols {        %hot[%cols, 0:64] = f(%cols) == 0:64
//     gather %t[%rows, f(%cols)]  =>  forall %rows { for %cols {
//   } }                                 dot %padded[%rows], %hot[%cols].T } }
//
// A scatter to the same places becomes that dot's gradient. The dot is exact,
// unless the table is wider than the padded copy, or has an entry that 0 does
// not cancel. A copy of the kernel, which gathers, then runs in its place.
//
//===----------------------------------------------------------------------===//

#include "FirstKernels.h"
#include "attn/Dialect/Attn/Analysis/Axes.h"
#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "attn/Dialect/Attn/Transforms/TileBuilder.h"

namespace mlir::attn {
#define GEN_PASS_DEF_MULTIPLYTABLESPASS
#include "attn/Dialect/Attn/Transforms/Passes.h.inc"
} // namespace mlir::attn

using namespace mlir;
using namespace mlir::attn;

/// The entries that a dot takes of an axis whose size comes with the call, and
/// the most that it takes of any.
constexpr int64_t kUsualEntries = 64, kMostEntries = 256;
/// The tensor cores round a sum of larger entries otherwise than an addition
/// does, by more than a gradient could bear.
constexpr double kLargestEntry = 0x1p15;
/// The rows that a first kernel takes at a time.
constexpr int64_t kTableRows = 128;
/// What TMA can copy.
constexpr size_t kMostTableAxes = 5;

namespace {
/// A gather of `table[..., own, ..., entry]`, where `own` is the range along
/// one side of the tile, and `entry` is a vector along the other, the `keys`.
struct Lookup {
  static std::optional<Lookup> of(GatherOp gather);
  /// The indices of a tile of all entries.
  Values getPlace(TileBuilder &b);
  Type getElement() { return gather.getType().getElementType(); }

  GatherOp gather;
  Value own, keys, entry;
  /// The numbers of loops that the entries depend on.
  Values numbers;
  int64_t width = 0;
  /// The kernel's inputs from the first kernels.
  Value padded, hot;
};
} // namespace

static Value getVector(Value tile) {
  while (isa_and_nonnull<BroadcastOp, TransposeOp>(tile.getDefiningOp()))
    tile = tile.getDefiningOp()->getOperand(0);
  return tile;
}

/// Whether a first kernel can visit all values of a loop's item.
static bool isEnumerable(Value item) {
  Block scratch;
  ScalarBuilder b(item.getLoc(), item.getContext());
  b.setInsertionPointToEnd(&scratch);
  DomainOp domain = getDomain(item);
  Value low = domain ? emitBound(b, domain.getStart(), false) : Value();
  return low && getConstantNumber(low).value_or(-1) >= 0 &&
         emitBound(b, domain.getStop(), true);
}

/// Whether the entries grow with the position, so that there are as many as the
/// sequence has positions or blocks.
static bool followsPositions(Value entry) {
  return llvm::all_of(
      getSources(entry, [](Value each) { return !isTile(each.getType()); }),
      [](Value source) {
        Operation *op = source.getDefiningOp();
        return !isTile(source.getType()) ||
               isa<IotaOp, BroadcastOp, TransposeOp, arith::ConstantOp,
                   arith::AddIOp, arith::SubIOp, arith::MulIOp>(op) ||
               (isa<DivOp>(op) && getConstantNumber(op->getOperand(1)));
      });
}

/// Whether a loop runs over a size.
static bool isLength(Attribute extent, KernelOp kernel) {
  return llvm::any_of(listOps<DomainOp>(kernel), [&](DomainOp domain) {
    auto size = domain.getStop().getDefiningOp<SizeOp>();
    return size && size.getSizeNameAttr() == extent;
  });
}

std::optional<Lookup> Lookup::of(GatherOp gather) {
  Lookup lookup{gather};
  ViewType table = gather.getView().getType();
  lookup.entry = getVector(gather.getIndices().back());
  for (Value index : gather.getIndices().drop_back())
    if (!isUniform(getVector(index))) {
      auto iota = getVector(index).getDefiningOp<IotaOp>();
      if (!iota || std::exchange(lookup.own, iota.getRange()))
        return {};
    }
  Type type = gather.getType(), vector = lookup.entry.getType();
  StringAttr axis = getSide(vector, getRows(vector) == 1).axis;
  lookup.keys = findRange(gather, axis);
  if (!lookup.own || !getAxis(lookup.own) || !lookup.keys || isMatrix(vector) ||
      !hasAxis(type, axis) || getAxis(lookup.own) == axis ||
      !isa<Float16Type, BFloat16Type>(lookup.getElement()) ||
      table.getElementType() != lookup.getElement() ||
      gather.getView().getDefiningOp() || !isPortable(lookup.entry))
    return {};
  lookup.numbers = llvm::filter_to_vector<6>(
      getSources(lookup.entry, llvm::IsaPred<BlockArgument>), isLoopNumber);
  std::optional<int64_t> count = table.getStaticExtent(table.getRank() - 1);
  if (!count && (followsPositions(lookup.entry) ||
                 isLength(table.getExtents().back(),
                          gather->getParentOfType<KernelOp>())))
    return {};
  lookup.width = llvm::divideCeilSigned(count.value_or(kUsualEntries), 16) * 16;
  if (lookup.width == 0 || lookup.width > kMostEntries ||
      std::max<size_t>(table.getRank(), lookup.numbers.size() + 2) >
          kMostTableAxes ||
      !llvm::all_of(join(lookup.numbers, lookup.keys), isEnumerable))
    return {};
  return lookup;
}

Values Lookup::getPlace(TileBuilder &b) {
  Values place;
  for (Value index : gather.getIndices().drop_back())
    place.push_back(
        isUniform(getVector(index)) ? emitUniform(b, getVector(index)) : own);
  return join(place, b.wholeRange(b.i64(0), width));
}

/// The output of `first` that `kernel` then takes as an input.
static Value passOn(KernelOp first, Value output, KernelOp kernel) {
  StringRef name = first.getArgumentName(output);
  Value input = kernel.findArgument(name);
  return input ? input
               : kernel.addArgument(name, output.getType(), /*isOutput=*/false);
}

/// Enters a loop over `counts`, of which one is cut into ranges. Gives the
/// items, and then all entries.
static Values enterRows(TileBuilder &b, ValueRange counts, size_t rowAxis,
                        Side rows, int64_t width) {
  auto domains =
      llvm::map_to_vector<6>(llvm::enumerate(counts), [&](auto each) {
        return b.domain(b.i64(0), each.value(),
                        each.index() == rowAxis ? rows : Side());
      });
  Values items = b.enterParallel(domains);
  return join(items, b.wholeRange(b.i64(0), width));
}

static Value addOutput(KernelOp first, const Twine &name, Type element,
                       ArrayRef<Attribute> extents) {
  return first.addArgument(name.str(),
                           ViewType::get(first.getContext(), element, extents),
                           /*isOutput=*/true);
}

/// Adds the kernel that copies the table, and counts the tiles of it that a dot
/// cannot take. Gives the input that holds that count.
static Value padTable(KernelOp kernel, Lookup &lookup) {
  Value view = lookup.gather.getView();
  StringRef name = kernel.getArgumentName(view);
  Location loc = lookup.gather.getLoc();
  KernelOp first = insertFirstKernel(kernel, loc, "_pads_" + name, {});
  TileBuilder b(loc, first.getBody()->getTerminator());
  Value table = first.addArgument(name, view.getType(), /*isOutput=*/false);
  SmallVector<Attribute> extents(cast<ViewType>(view.getType()).getExtents());
  auto counts = llvm::map_to_vector<6>(
      extents, [&](Attribute extent) { return b.getExtent(extent); });
  Value isWide = b.gt(counts.pop_back_val(), lookup.width);
  extents.back() = b.getI64IntegerAttr(lookup.width);
  Value padded = addOutput(first, first.getSymName() + ".padded",
                           lookup.getElement(), extents),
        misfits = addOutput(first, first.getSymName() + ".misfits",
                            b.getF32Type(), b.getI64IntegerAttr(1));
  first.markZeroed(misfits);

  size_t rowAxis = llvm::find_if_not(lookup.gather.getIndices(),
                                     [](Value index) {
                                       return isUniform(getVector(index));
                                     }) -
                   lookup.gather.getIndices().begin();
  Side rows{kTableRows, b.getStringAttr("rows")};
  Values place = enterRows(b, counts, rowAxis, rows, lookup.width);
  // A load would need the table's rows to be aligned for TMA.
  Type type = makeTileType(rows, {lookup.width}, lookup.getElement());
  auto indices = llvm::map_to_vector(place, [&](Value index) {
    return b.spread(isa<RangeType>(index.getType())
                        ? b.positions(index, /*isRow=*/index == place.back())
                        : index,
                    type);
  });
  Value tile = GatherOp::create(b, type, table, indices);
  StoreOp::create(b, tile, padded, place);
  Value size = b.emit<math::AbsFOp>(b.convert(tile, b.getF32Type()));
  Value isLarge = b.fcompare(arith::CmpFPredicate::UGT, size,
                             b.splat(size.getType(), kLargestEntry));
  b.when(b.ori(AnyOp::create(b, isLarge), isWide), [&] {
    StoreOp::create(b, b.f32(1), misfits, b.i64(0), /*adds=*/true);
  });
  lookup.padded = passOn(first, padded, kernel);
  return passOn(first, misfits, kernel);
}

/// Adds the kernel that gives each key a row with a 1 at its entry.
static void markEntries(KernelOp kernel, Lookup &lookup) {
  Location loc = lookup.gather.getLoc();
  KernelOp first = insertFirstKernel(
      kernel, loc, "_marks_" + kernel.getArgumentName(lookup.gather.getView()),
      {});
  TileBuilder b(loc, first.getBody()->getTerminator());
  LazyCopy copy{b};
  importArguments(copy, first,
                  getSources(lookup.entry, llvm::IsaPred<BlockArgument>));
  Values items = join(lookup.numbers, lookup.keys), counts;
  SmallVector<Attribute> extents;
  for (Value item : items) {
    counts.push_back(
        b.clamp(emitBound(b, getDomain(item).getStop(), true), 0, INT32_MAX));
    extents.push_back(b.getStringAttr("axis " + Twine(extents.size()) + " of " +
                                      first.getSymName()));
    DefineOp::create(b, cast<StringAttr>(extents.back()), counts.back());
  }
  extents.push_back(b.getI64IntegerAttr(lookup.width));
  Value hot = addOutput(first, first.getSymName() + ".hot", lookup.getElement(),
                        extents);

  Side keys = getSide(lookup.keys);
  Values place = enterRows(b, counts, items.size() - 1, keys, lookup.width);
  copy.mapping.map(items, place);
  Value entry = copy.get(lookup.entry);
  Type type = makeTileType(keys, {lookup.width}, b.getI64Type());
  Value isOwn =
      b.eq(b.spread(getRows(entry.getType()) == 1 ? b.transposed(entry) : entry,
                    type),
           b.spread(b.positions(place.back(), /*isRow=*/true), type));
  StoreOp::create(b, b.convert(b.count(isOwn), lookup.getElement()), hot,
                  place);
  pinAxis(first, keys.axis, kTableRows);
  first.declareSizes();
  lookup.hot = passOn(first, hot, kernel);
}

/// Has the kernel do its work only if all tables fit, or only if one does not.
static void runOnlyIf(KernelOp kernel, ValueRange misfits, bool mustFit) {
  ForallOp work = *kernel.getOps<ForallOp>().begin();
  TileBuilder b(kernel.getLoc(), work);
  Value fits = b.i1(true);
  for (Value count : misfits) {
    Value own = passOn(cast<KernelOp>(getOwner(count)), count, kernel);
    fits = b.andi(fits,
                  b.equal(b.emit<LoadOp>(b.getF32Type(), own, b.i64(0)), 0.0));
  }
  work->insertOperands(
      0, b.domain(b.i64(0), b.widen(mustFit ? fits : b.invert(fits))));
  work.getBody()->insertArgument(0U, b.getI64Type(), work.getLoc());
}

/// Adds the copy that gathers. Its blocks keep their size, so that it gives the
/// same bits whether or not a gradient is wanted.
static void addFallback(KernelOp kernel, ValueRange misfits) {
  KernelOp place = insertFirstKernel(kernel, kernel.getLoc(), "_gathers", {});
  auto copy = cast<KernelOp>(OpBuilder(place).clone(*kernel));
  copy.setSymName(place.getSymName());
  place.erase();
  copy.removeScheduleAttr();
  copy.setFallback(true);
  for (DomainOp domain : listOps<DomainOp>(copy))
    if (domain.getOpen() == OpenSize::Block && domain.getRangeType())
      pinAxis(copy, domain.getRangeType().getAxis(),
              Schedule::of(kernel).block);
  runOnlyIf(copy, misfits, /*mustFit=*/false);
}

/// Two entries that are added one after the other can share an accumulator.
static void addEntriesFirst(Value product, const ValueSet &products) {
  auto second = product.hasOneUse()
                    ? dyn_cast<arith::AddFOp>(*product.user_begin())
                    : nullptr;
  auto first = second && second.getRhs() == product
                   ? second.getLhs().getDefiningOp<arith::AddFOp>()
                   : nullptr;
  if (!first || !first->hasOneUse() || !products.contains(first.getRhs()))
    return;
  TileBuilder b(second.getLoc(), second);
  second->setOperands({first.getLhs(), b.plus(first.getRhs(), product)});
}

static Value multiply(Lookup &lookup) {
  GatherOp gather = lookup.gather;
  TileBuilder b(gather.getLoc(), gather);
  auto load = [&](Value view, Value rows, ValueRange place) {
    return b.emit<LoadOp>(
        makeTileType(getSide(rows), {lookup.width}, lookup.getElement()), view,
        place);
  };
  Values place = lookup.getPlace(b);
  Value table = load(lookup.padded, lookup.own, place),
        hot = load(lookup.hot, lookup.keys,
                   join(lookup.numbers, lookup.keys, place.back()));
  bool isUpright = getSide(gather.getType(), 0).axis == getAxis(lookup.own);
  Value product = isUpright ? DotOp::create(b, table, b.transposed(hot))
                            : DotOp::create(b, hot, b.transposed(table));
  for (Operation *user : llvm::to_vector(gather->getUsers()))
    if (isa<arith::ExtFOp>(user))
      IRRewriter(user).replaceOp(user, product);
  if (!gather->use_empty())
    gather.replaceAllUsesWith(b.convert(product, lookup.getElement()));

  // Terms that another dot takes in this type lose nothing more here.
  for (ScatterOp scatter :
       llvm::to_vector(gather->getBlock()->getOps<ScatterOp>())) {
    auto narrowed =
        llvm::find_if(scatter.getValue().getUsers(), [&](Operation *user) {
          return isa<arith::TruncFOp>(user) &&
                 user->getBlock() == scatter->getBlock() &&
                 user->getResultTypes()[0] == gather.getType();
        });
    if (narrowed == scatter.getValue().user_end() || scatter.getOrdered() ||
        !llvm::equal(scatter.getIndices(), gather.getIndices()))
      continue;
    b.setInsertionPoint(scatter->getBlock()->getTerminator());
    Value terms = narrowed->getResult(0);
    StoreOp::create(
        b, DotOp::create(b, isUpright ? terms : b.transposed(terms), hot),
        scatter.getView(), place, /*adds=*/true);
    scatter.erase();
  }
  gather.erase();
  return product;
}

static void multiplyTables(KernelOp kernel) {
  auto isObserved = [](DomainOp domain) { return domain.getObserved(); };
  auto isSplit = [](ForOp loop) { return loop.getSplit().has_value(); };
  if (kernel.getFallback() || kernel.getRuns() ||
      Schedule::of(kernel).prepare ||
      llvm::any_of(listOps<DomainOp>(kernel), isObserved) ||
      llvm::any_of(listOps<ForOp>(kernel), isSplit))
    return;
  SmallVector<Lookup, 0> lookups;
  for (GatherOp gather : listOps<GatherOp>(kernel))
    if (auto loop = gather->getParentOfType<ForOp>();
        loop && containsOp<DotOp>(loop))
      if (std::optional<Lookup> lookup = Lookup::of(gather))
        lookups.push_back(*lookup);
  if (lookups.empty())
    return;
  Values misfits;
  for (Lookup &lookup : lookups) {
    misfits.push_back(padTable(kernel, lookup));
    markEntries(kernel, lookup);
    ViewType table = lookup.gather.getView().getType();
    if (!table.getStaticExtent(table.getRank() - 1))
      emitRemark(lookup.gather.getLoc(), Cost::Fraction)
          << "a call whose table has more than " << kUsualEntries
          << " entries in its last axis reads it score by score, which takes "
             "several times as long; if that size is a compile-time parameter, "
             "up to "
          << kMostEntries << " are fast";
  }
  addFallback(kernel, misfits);
  runOnlyIf(kernel, misfits, /*mustFit=*/true);
  ValueSet products(llvm::from_range, llvm::map_to_vector(lookups, multiply));
  for (Value product : products)
    addEntriesFirst(product, products);
  kernel.declareSizes();
}

namespace {
struct MultiplyTables : attn::impl::MultiplyTablesPassBase<MultiplyTables> {
  void runOnOperation() override {
    if (failed(forEachCandidate(getOperation(), getArgument(), multiplyTables)))
      signalPassFailure();
  }
};
} // namespace
