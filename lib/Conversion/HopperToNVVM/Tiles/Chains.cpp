//===- Chains.cpp - Finishes a few columns before it starts the next ------===//
//
//   a0 a1 a2  b0 b1 b2  c0 c1 c2     =>     a0 b0 c0  a1 b1 c1  a2 b2 c2
//
// ptxas keeps much of the order that it is given. Op by op, each vector and
// each tile on the way would be in registers whole.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"

#include "attn/Dialect/Attn/Transforms/Utils.h"

#include <map>

using namespace mlir;
using namespace mlir::hopper;

/// One load from a vector gives a thread so many columns.
constexpr int64_t kStripCols = 4;
/// ptxas finds a good order for shorter chains by itself.
constexpr int64_t kFewestLinks = 8;

static bool isLink(Operation *op) {
  return op->hasTrait<OpTrait::Elementwise>() ||
         isa<attn::BroadcastOp, attn::RangeOp, arith::ConstantOp, ReadVectorOp,
             ReadOp, PublishOp, ReleaseOp>(op);
}

void Chain::lower(Operation *op) {
  if (!isLink(op)) {
    finish();
    return b.lowerOp(op);
  }
  if (links.empty())
    before = b.getInsertionPoint() == b.getBlock()->begin()
                 ? nullptr
                 : &*std::prev(b.getInsertionPoint());
  b.lowerOp(op);
  links.push_back(op);
  // A word of bits needs all columns.
  auto hasForm = [&](Fragment::Form form) {
    return [&, form](Value value) {
      return attn::isMatrix(value.getType()) && b.get(value).form == form;
    };
  };
  if (llvm::any_of(op->getResults(), hasForm(Fragment::Bits)) &&
      llvm::any_of(op->getOperands(), hasForm(Fragment::Dense)))
    finish();
}

void Chain::finish() {
  std::multimap<int64_t, Operation *> byStrip;
  int64_t count = 0;
  for (Operation *link : std::exchange(links, {})) {
    if (!link->hasTrait<OpTrait::Elementwise>())
      continue;
    Fragment tile = b.get(link->getResult(0));
    if (tile.form != Fragment::Dense || tile.rows == 1 || tile.cols == 1)
      continue;
    ++count;
    for (auto [i, value] : llvm::enumerate(tile.values))
      byStrip.emplace(static_cast<int64_t>(i) % tile.getRegistersInRow() *
                          getPacking(tile.element) / kStripCols,
                      value.getDefiningOp());
  }
  if (count < kFewestLinks)
    return;
  auto first =
      before ? std::next(before->getIterator()) : b.getBlock()->begin();
  attn::reorder({first, b.getInsertionPoint()},
                llvm::to_vector(llvm::make_second_range(byStrip)));
}
