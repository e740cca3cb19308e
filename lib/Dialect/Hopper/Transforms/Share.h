//===- Share.h - What the consumers run, and what their partner -*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_SHARE_H
#define ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_SHARE_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// The part of a sequential program that the consumers run, or their partner.
/// A pass divides the work by marking effects as the partner's. Each side then
/// computes what its own effects need, and reads the other's staged tiles.
class Share {
public:
  Share(Operation *root, bool isPartners);

  bool has(Value value) const { return isAll || values.contains(value); }
  bool runs(Operation *op) const;
  /// A side that reads a ring at all waits for each slot, and releases it.
  bool reads(RingOp ring) const { return isAll || rings.contains(ring); }

  /// What `effects` need, up to where the two sides meet.
  static attn::ValueSet findNeeds(ArrayRef<Operation *> effects,
                                  function_ref<bool(Value)> stopsAt = nullptr);

private:
  bool isPartners, isAll;
  attn::ValueSet values;
  DenseSet<RingOp> rings;
};

} // namespace mlir::hopper

#endif // ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_SHARE_H
