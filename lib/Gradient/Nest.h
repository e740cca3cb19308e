//===- Nest.h - Stores that a new kernel will sum ---------------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_NEST_H
#define ATTN_LIB_GRADIENT_NEST_H

#include "Steps.h"

namespace mlir::attn::gradient {

/// Which items of a nest a store's place depends on.
struct Ownership {
  bool operator==(const Ownership &) const = default;

  Values owners;
  /// If set, the place depends on the dividend only through this quotient, as
  /// with grouped heads.
  DivOp group;
  /// If set, the place depends on all ranges. Then only this number is summed
  /// over, a few at a time, and the others stay parallel.
  Value batch;
};

/// The stores of one loop that one new kernel will sum.
struct Nest {
  ForOp loop;
  Ownership ownership;
  SmallVector<StoreOp> stores;
  /// It also adds the terms of the loop's own sums to memory, where these say.
  SmallVector<StoreOp> spills;
  /// Or it keeps their operand for them, with this store.
  StoreOp keeping;
  /// With either, it takes over the rest of the loop: its other writes, and its
  /// sums of rows, which it adds to memory where these say.
  Writes taken;
  SmallVector<StoreOp> rowSums;
  /// Whether its sums need the registers of two warpgroups.
  bool isWide = false;
};

inline Values getItems(ForOp loop) {
  return join(getLoopIndices(loop, /*parallel=*/true), loop.getItems());
}

inline Values findItems(ValueRange roots, ArrayRef<Value> items,
                        Value skipped = {}) {
  ValueSet sources = getSources(roots, [&](Value value) {
    return value == skipped || llvm::is_contained(items, value);
  });
  return llvm::filter_to_vector<6>(
      items, [&](Value item) { return sources.contains(item); });
}

inline Values getBoundItems(ForOp loop) {
  return findItems(loop.getDomains(), getItems(loop));
}

/// What a loop that only adds gives to one of its results in each block.
inline Value getAddend(Value result) {
  return getIncomingValues(result)[1].getDefiningOp()->getOperand(1);
}
inline bool hasOnlyPlainSums(ForOp loop) {
  return llvm::all_of(llvm::seq(loop.getNumResults()),
                      [&](size_t i) { return findPlainSum(loop, i); });
}
/// The results that are sums of products.
inline Values listProducts(ForOp loop) {
  return llvm::filter_to_vector<6>(join(loop.getResults()), [&](Value result) {
    return isMatrix(result.getType()) &&
           findPlainSum(loop, cast<OpResult>(result).getResultNumber()) &&
           isResultOf<DotOp>(getAddend(result));
  });
}

/// Stores the operand of the loop's own products, if that pays, and lets them
/// read it where it has room. Gives the store, which an earlier kernel must
/// take over. `isTransposed` says that its tiles will be.
StoreOp keepOperand(Draft &draft, ForOp loop, bool isTransposed);
/// Whether the nest's kernel and the loop's own have the same parallel numbers,
/// but that the last may be grouped, and then one range each.
bool canShareOutPieces(Nest &nest);
/// The keeping store of a kernel, or null.
StoreOp findKeepingStore(KernelOp kernel);
/// For how many parallel numbers, such as heads, the workspace holds its tiles.
Value countKeptItems(Draft &draft, TileBuilder &b, StoreOp store);
/// In a nest's parallel loop, the domain of a group's members, or null.
DomainOp findGroupDomain(ForallOp work);

/// Adds that kernel just before `source`, which holds the nest's loop.
void buildNest(Draft &draft, KernelOp source, const Nest &nest);

/// Transposes the tiles of a kernel, so that their rows are those of its
/// parallel loop.
void orient(KernelOp kernel);
/// Cuts further the ranges of each `divisible` domain that has become an inner
/// one. They keep their ends.
void divideCuts(KernelOp kernel);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_NEST_H
