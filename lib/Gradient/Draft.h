//===- Draft.h - A program while it is being derived ------------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_DRAFT_H
#define ATTN_LIB_GRADIENT_DRAFT_H

#include "Editing.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::attn::gradient {

/// Small blocks leave registers for the gradients of their tiles.
constexpr int64_t kGradientBlock = 64;

/// Kernels that share tensors by name. Until `finish`, a kernel may both read
/// and write one, and its arguments do not say which it does.
class Draft {
public:
  explicit Draft(KernelOp source);

  /// A copy of `like`, named after the source and `job`, which runs just before
  /// `next`, or last.
  KernelOp addKernel(KernelOp like, const Twine &job, KernelOp next = {});
  SmallVector<KernelOp> getKernels() {
    return llvm::to_vector(module->getOps<KernelOp>());
  }
  /// Gives the tensor's name: `hint`, with a number added if that is taken.
  StringRef addTensor(const Twine &hint, ViewType type);
  Value getTensor(KernelOp kernel, StringRef name);
  /// The view of tensor `name` that `like` is of its own: paged or not.
  Value getTensorLike(Value like, StringRef name);
  ViewType getType(StringRef name) { return cast<ViewType>(types.at(name)); }
  /// Changes a tensor's elements, in all kernels.
  void retype(StringRef name, Type element);
  /// The extent that stands for `value`, which must be computed at the top of
  /// its kernel.
  Attribute getExtent(Value value);
  /// Fixes the size of an open range in all kernels but the forward one, whose
  /// results must not depend on it.
  void pin(Value item);
  /// Drops the stores that neither a later kernel nor `outputs` needs, and what
  /// serves them.
  void prune(ArrayRef<StringRef> outputs);
  bool isRead(StringRef name);
  /// Makes a program of the kernels.
  OwningOpRef<ModuleOp> finish(ArrayRef<StringRef> inputs,
                               ArrayRef<StringRef> outputs, unsigned replays);
  /// The same between two steps. Whatever is read before it is written becomes
  /// an input too, and whatever is written an output.
  OwningOpRef<ModuleOp> finishAsItIs(ArrayRef<StringRef> inputs);

  /// The tensors that start at zero.
  llvm::StringSet<> zeroed;

private:
  void declareArguments(KernelOp kernel, ArrayRef<StringRef> inputs,
                        ArrayRef<StringRef> outputs);

  KernelOp source;
  OwningOpRef<ModuleOp> module;
  llvm::StringMap<Type> types;
  unsigned extents = 0;
};

/// How many items of its loop come before this one, as if the loop were not
/// reversed.
Value getOrdinal(TileBuilder &b, Value item);

/// Whether the place of `store` can also address what its iteration stashes.
bool canLend(StoreOp store);

/// Stores `value`, where `b` stands, in a new tensor with a place for each run
/// of that code. Gives null if no shape for that is known before the launch.
/// With `mayPin`, it fixes the size of an open range if it must.
StoreOp stash(Draft &draft, TileBuilder &b, Value value, const Twine &name,
              bool mayPin = false);
/// Loads what `store` stored, where `b` stands.
Value reload(TileBuilder &b, StoreOp store, const IRMapping &mapping = {});
/// Makes all that follows a `stash` use the loaded value, and erases the store.
void replaceByLoad(StoreOp store);

} // namespace mlir::attn::gradient

#endif // ATTN_LIB_GRADIENT_DRAFT_H
