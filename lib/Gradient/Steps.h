//===- Steps.h - The steps of a derivation, in order ------------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_STEPS_H
#define ATTN_LIB_GRADIENT_STEPS_H

#include "Draft.h"

namespace mlir::attn::gradient {

// A step works on `kernel`, which is the last of the draft.

/// Gives each open range on whose cuts the results may depend the size that the
/// kernel's schedule has for it.
void pinCuts(Draft &draft, KernelOp kernel);

/// Lets the schedule cut the pinned ranges of `item` further, if only their
/// ends are read. Those keep their values.
void unpin(Value item);

/// Where a factor on a softmax's scores is learned, has the forward kernel also
/// sum the rounded weights, and the gradient divide by that sum.
void balanceMeans(Draft &draft, KernelOp kernel);

/// Has the forward kernel store what its loops compute, and adds a copy of it
/// that loads those values instead.
void saveResults(Draft &draft, KernelOp kernel);

/// Brings a kernel into the shape that the later steps assume: all floats are
/// computed inside the parallel loop, each sequential loop has one domain, and
/// invariants are hoisted.
void normalize(Draft &draft, KernelOp kernel);

/// The values that change with the inputs in `wanted`.
ValueSet findVarying(KernelOp kernel, const Gradients &wanted);
/// Whether a loop only adds to this carried value, and never looks at it.
bool isSum(ForOp loop, size_t carried);
/// The one op that adds to it, if it is also zero at first. Null otherwise.
arith::AddFOp findPlainSum(ForOp loop, size_t carried);

/// Each leaves a kernel with the same values and gradients, but whose loops
/// carry plain sums in place of rescaled ones, of maxima and minima, or of
/// softmax states.
void sumTelescopes(Draft &draft, KernelOp kernel);
void freezeExtremes(Draft &draft, KernelOp kernel);
void freezeSoftmax(Draft &draft, KernelOp kernel);
/// Where the extreme lies, if `freezeExtremes` has added the loop to find that.
Value findSearchedPosition(ForOp loop);

/// Has a loop compute `exp(scores - column)` as it would a softmax's weights,
/// if it does not change the column.
void foldWeights(Draft &draft, KernelOp kernel);

/// Has a learned factor on a loop's dot take its gradient from that of the left
/// operand, after the loop.
void factorDots(Draft &draft, KernelOp kernel);

/// Adds a kernel before `kernel` that records what reversing it needs: which
/// store to each place counts, and the carried values of loops whose order
/// matters.
void record(Draft &draft, KernelOp kernel);
/// Tells the user what the finished kernels keep or compute again for that, and
/// what they must add to memory.
void remarkOnLoops(Draft &draft);

/// Turns `kernel` into one that adds to the wanted gradients, from the given
/// ones.
void reverse(Draft &draft, KernelOp kernel);

/// Has a loop skip a block, where a branch on scalars leaves out all its work.
void flattenBranches(Draft &draft, KernelOp kernel);
/// Turns a loop over a list of blocks into one over all blocks, which skips
/// those that a first kernel has not found in the list.
void invertLists(Draft &draft, KernelOp kernel);

/// Splits a reversed kernel into kernels that own what they sum. The options'
/// `sharing` says how it avoids computing a loop's dots in each of them.
void interchange(Draft &draft, KernelOp kernel);
/// In all kernels but the forward one, moves linear work out of sums, and puts
/// each loop's dots in the order that overlaps best.
void polishLoops(Draft &draft, KernelOp kernel);
/// The same for one kernel.
void polish(KernelOp kernel);

/// Gives each gradient its input's element type, by plain stores where one
/// iteration owns each place. With `isDeterministic`, the other sums get a
/// fixed order.
void settleStores(Draft &draft, KernelOp kernel);

/// An f32 temporary that becomes a gradient, in tiles whose rows run along
/// `rowAxis`.
struct Rounding {
  StringRef from, to;
  unsigned rowAxis;
};
/// Adds the kernels that do that, which run last.
SmallVector<KernelOp> addRoundings(Draft &draft, ArrayRef<Rounding> roundings);

/// Lets a call with few tiles share each sum over a group among several.
void spreadGroups(Draft &draft, KernelOp kernel);
/// Wide sums leave no registers for the products that their loop adds to
/// memory. Gives those a kernel of their own, which keeps a tile for the sums.
void splitProducts(Draft &draft, KernelOp kernel);
/// Has the kernels that pass on a kept tile take turns, on as many items at a
/// time as the workspace holds.
void cutPieces(Draft &draft, KernelOp kernel);
/// Cuts the products that are wider than a dot into parts that consumers can
/// hold.
void cutColumns(Draft &draft, KernelOp kernel);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_STEPS_H
