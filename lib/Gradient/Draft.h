//===- Draft.h - A program while it is being derived ------------*- C++ -*-===//

#ifndef ATTN_LIB_GRADIENT_DRAFT_H
#define ATTN_LIB_GRADIENT_DRAFT_H

#include "Editing.h"
#include "attn/Gradient/Options.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::attn::gradient {

/// Small blocks leave registers for the gradients of their tiles.
constexpr int64_t kGradientBlock = 64;

/// Names of tensors: from each that has a gradient to that gradient.
using Gradients = llvm::MapVector<StringRef, StringRef>;

/// Kernels that share tensors by name. Until `finish`, a kernel may both read
/// and write one, and its arguments do not say which it does.
class Draft {
public:
  Draft(KernelOp source, const GradientOptions &options);

  /// A copy of `like`, named after the source and `job`, which runs last.
  KernelOp addKernel(KernelOp like, const Twine &job);
  /// One that runs just before `like`, and has only the writes to `targets`.
  KernelOp addKernelBefore(KernelOp like, const Twine &job,
                           ArrayRef<StringRef> targets);
  SmallVector<KernelOp> getKernels() { return attn::getKernels(*module); }
  /// Gives the tensor's name: `hint`, with a number added if that is taken.
  StringRef addTensor(const Twine &hint, Type element,
                      ArrayRef<Attribute> extents);
  Value getTensor(KernelOp kernel, StringRef name);
  /// The view of tensor `name` that `like` is of its own: paged or not.
  Value getTensorLike(Value like, StringRef name);
  ViewType getType(StringRef name) { return cast<ViewType>(types.at(name)); }
  /// These change a tensor's elements or its extents, in all kernels.
  void retype(StringRef name, Type element);
  void reshape(StringRef name, ArrayRef<Attribute> extents);
  /// The extent that stands for `value`, which must be computed at the top of
  /// its kernel.
  Attribute getExtent(Value value);
  /// The same as a name, even for a constant.
  StringAttr nameSize(Value value);
  /// Fixes the size of an open range in all kernels but the forward one, whose
  /// results must not depend on it.
  void pin(Value item);
  /// Drops the stores that neither a later kernel nor `outputs` needs, and what
  /// serves them.
  void prune(ArrayRef<StringRef> outputs);
  /// Those of `names` that some kernel reads.
  SmallVector<StringRef> findRead(ArrayRef<StringRef> names);
  /// Makes a program of the kernels.
  OwningOpRef<ModuleOp> finish(ArrayRef<StringRef> inputs,
                               ArrayRef<StringRef> outputs,
                               unsigned replays = 0);
  /// The same between two steps. Whatever is read before it is written becomes
  /// an input too, and whatever is written an output.
  OwningOpRef<ModuleOp> finishAsItIs();

  KernelOp source;
  const GradientOptions &options;
  SmallVector<StringRef> sourceInputs, sourceOutputs;
  /// The gradients of inputs that are asked for, and those of outputs.
  Gradients wanted, given;
  /// The tensors that the forward kernel fills for the others.
  SmallVector<StringRef> saved;
  /// The tensors that start at zero.
  llvm::StringSet<> zeroed;
  bool hasFailed = false;

private:
  void setType(StringRef name, Type element, ArrayRef<Attribute> extents);
  void declareArguments(KernelOp kernel, ArrayRef<StringRef> inputs,
                        ArrayRef<StringRef> outputs);

  OwningOpRef<ModuleOp> module;
  llvm::StringMap<Type> types;
  unsigned extents = 0;
};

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
