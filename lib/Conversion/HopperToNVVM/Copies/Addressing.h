//===- Addressing.h - From indices to addresses -----------------*- C++ -*-===//

#ifndef ATTN_LIB_CONVERSION_HOPPERTONVVM_COPIES_ADDRESSING_H
#define ATTN_LIB_CONVERSION_HOPPERTONVVM_COPIES_ADDRESSING_H

#include "../Lowering.h"

namespace mlir::hopper {

/// Copies move so many bytes at a time. TMA writes them even past the end of a
/// row.
constexpr int64_t kPieceBytes = 16;

/// The addresses that an access touches, and which of them to access.
struct Access {
  Fragment addresses, isValid;
};

Fragment getExists(Emitter &b, attn::RangeOp range, const Fragment &positions);
Values getCoordinates(Emitter &b, ValueRange indices);
/// Whether all rows of a view start at multiples of `bytes`.
Value isAlignedTo(Emitter &b, Value view, int64_t bytes);
/// These indices are those of the view's storage.
Access locate(Emitter &b, Value view, ArrayRef<Fragment> indices);
/// These are ranges and scalars, which select a value of `type`, or its
/// transpose.
Access locate(Emitter &b, Value view, ValueRange indices, Type type,
              bool isTransposed = false);
void followPageTable(Emitter &b, attn::PagedOp paging, Fragment &page,
                     Fragment &position);
Fragment loadElements(Emitter &b, Value view, const Access &access,
                      Type result);
/// Leaves out the padding, and all but one of the threads that hold the same
/// element.
Value isOwned(Emitter &b, Type type, int64_t row, int64_t col);

void storeEach(Emitter &b, Value tile, Value view, const Access &access);
/// For floats of 16 or 32 bits in groups of 8 columns, whose rows exist whole
/// or not at all, and start at multiples of 8 bytes.
void storeRows(Emitter &b, Value tile, const Access &access);

/// The elements of a tile, with zeros for those that are not owned.
Fragment getOwnedTerms(Emitter &b, Value tile);
/// Adds the terms to memory, one by one.
void addEach(Emitter &b, const Fragment &terms, const Access &access);
/// Whether the view has all of these columns, and they are multiples of 8 from
/// an even one on.
bool spansWholeSectors(attn::RangeOp range, Value view);
/// For a tile with such columns, so that a row exists whole or not at all.
void addRows(Emitter &b, Value tile, Value view, const Access &access);
/// Like `addEach`, but the warp sums those of each place first, if they have
/// few.
void addByPlace(Emitter &b, Value view, const Fragment &terms,
                ArrayRef<Fragment> indices);
/// For a scatter whose indices are those of diagonals, or the same for all.
void addDiagonalSums(Emitter &b, attn::ScatterOp op, const Fragment &terms);

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_COPIES_ADDRESSING_H
