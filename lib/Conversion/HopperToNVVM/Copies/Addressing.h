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

/// The base of the families that access global memory.
struct Addressing : Lowering {
  Fragment getExists(attn::RangeOp range, const Fragment &positions);
  Values getCoordinates(ValueRange indices);
  /// Whether all rows of a view start at multiples of `bytes`.
  Value isAlignedTo(Value view, int64_t bytes);
  /// These indices are those of the view's storage.
  Access locate(Value view, ArrayRef<Fragment> indices);
  /// These are ranges and scalars, which select a value of `type`.
  Access locate(Value view, ValueRange indices, Type type);
  void followPageTable(attn::PagedOp paging, Fragment &page,
                       Fragment &position);
  Fragment loadElements(Value view, const Access &access, Type result);
};

} // namespace mlir::hopper

#endif // ATTN_LIB_CONVERSION_HOPPERTONVVM_COPIES_ADDRESSING_H
