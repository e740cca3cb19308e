//===- Parts.h - The kernels that one kernel is cut into --------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_ATTN_TRANSFORMS_RECURRENCES_PARTS_H
#define ATTN_LIB_DIALECT_ATTN_TRANSFORMS_RECURRENCES_PARTS_H

#include "attn/Dialect/Attn/Transforms/Utils.h"

namespace mlir::attn {

/// The one sequential loop directly within the parallel one, or null.
ForOp findOnlyLoop(KernelOp kernel);

/// Moves the work of a kernel with one such loop into earlier kernels.
class Parts {
public:
  explicit Parts(KernelOp rest);

  /// Adds a part, which runs after the others. It does `writes`, and keeps
  /// `values` of the loop for the rest, which loads them from now on.
  void add(StringRef job, const Writes &writes, ValueRange values);
  /// Deletes what no part needs, and gives those that are left.
  ArrayRef<KernelOp> prune();
  /// Adds a copy of a kernel just behind the part `last`.
  KernelOp addCopy(KernelOp kernel, KernelOp last, StringRef job);
  /// A name for a size that no other has.
  StringAttr nameSize(StringRef role);
  /// Puts them in the place of the kernel.
  void finish();

private:
  StoreOp keep(Value value);

  KernelOp rest;
  ProgramOp program;
  std::string stem;
  unsigned sizes = 0;
  SmallVector<KernelOp> kernels;
  SmallVector<StringAttr> temporaries;
  /// The arguments that the kernel takes in any case.
  SmallVector<StringRef> idle;
};

/// Adds a part `behind`, for writes and values that need nothing that `loop`
/// carries. If their tiles crowd an SM, it takes only those that fit, and the
/// result is false.
bool addPortion(Parts &parts, ForOp loop, const Writes &writes,
                ValueRange values);

/// If a kernel stores a tile's transpose to a temporary, has it store the tile,
/// and has the others transpose what they load, which is free.
void transposeTemporaries(ModuleOp module, KernelOp writer);

/// Lets those of the `carriers` that need nothing of each other run at once.
void overlapParts(ProgramOp program, ArrayRef<KernelOp> carriers);

} // namespace mlir::attn

#endif // ATTN_LIB_DIALECT_ATTN_TRANSFORMS_RECURRENCES_PARTS_H
